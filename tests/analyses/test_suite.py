"""How a folder of runs is split, and which priors it supports."""

import jax
import numpy as np
import pytest

import jaxlens as jl
from benchmarks.reference import layouts
from jaxlens.analyses import des
from jaxlens.analyses.config import Runs
from jaxlens.analyses.des.design import Design
from jaxlens.analyses.lightcone import edges_through, shell_edges, shell_model
from jaxlens.analyses.suite import Suite

KEY = jax.random.key(0)


def write(folder, repeats, depths=None):
    """Runs whose first pixel tells their number, at w = -1."""
    rng, runs = np.random.default_rng(0), []
    for times, depth in zip(repeats, depths or [1.0] * len(repeats), strict=True):
        p = {"Omega_m": round(rng.uniform(0.2, 0.4), 5), "sigma8": round(rng.uniform(0.6, 1), 5)}
        for _ in range(times):
            counts = np.full((2, 48), 1000)
            counts[:, 0] += len(runs)
            counts[:, 1] -= len(runs)
            runs.append((counts, [0, depth / 2, depth], p | {"w0": -1.0}))
    layouts.write_suite(folder, "arrays", runs)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("runs"), [30] + [2] * 129)


@pytest.fixture(scope="module")
def suite(folder):
    return Suite(KEY, folder, Runs(), {})


def test_no_cosmology_serves_two_purposes_or_outweighs_the_rest(suite):
    points = [{tuple(row) for row in suite.parameters[rows, :2]} for rows in suite.parts.values()]
    assert list(map(len, points)) == [45, 45, 40]
    assert len(set.union(*points)) == 130
    assert (suite.found, len(suite.runs)) == (288, 260)
    assert (suite.nside(512), suite.depth) == (2, 1.0)


def test_each_row_gets_its_own_runs_shells_and_parameters(suite):
    rows = suite.parts["tests"][[5, 0, 5]]
    load = suite.reading(rows, 2, [0, 0.25, 1.0])["load"]
    design = Design.fiducial(3).of_runs(suite, rows)
    for row, index in enumerate(rows):
        number, cosmo = int(suite.names[index].removeprefix("run_")), suite.runs[index].cosmology
        np.testing.assert_allclose(load(row)[:, 0], (number - 1) / 1000, atol=1e-6)
        assert design.row(row)["S8"] == pytest.approx(cosmo.sigma8 * (cosmo.Omega_m / 0.3) ** 0.5)
    assert design.groups[0] == design.groups[-1] != design.groups[4]
    assert suite.nearest({"Omega_m": float(suite["Omega_m"][rows[0]]), "w0": 0.0}) in rows[0] - [
        0,
        1,
    ]


def test_priors_stay_within_the_runs(suite):
    priors = des.Config().distributions(4, suite)
    assert priors["w0"] == -1.0
    assert (priors["Omega_m"].low, priors["Omega_m"].high) == pytest.approx((0.2, 0.4), abs=0.005)
    for tables, message in (
        ({"Omega_m": [0.15, 0.4]}, "the runs span Omega_m = 0.2"),
        ({"w0": [-1.1, -0.9], "h": [0.6, 0.8]}, "the runs decide h, w0"),
    ):
        with pytest.raises(ValueError, match=message):
            des.Config.read({"priors": tables}).distributions(4, suite)


def test_too_few_cosmologies_are_refused(folder):
    with pytest.raises(ValueError, match=r"cosmologies within \[priors\], but .* need 120"):
        Suite(KEY, folder, Runs(), {"Omega_m": [0.2, 0.3]})


def test_one_shallow_run_does_not_cut_the_others_short(tmp_path):
    with pytest.raises(ValueError, match=r"run_120 ends at z = 0\.3"):
        Suite(KEY, write(tmp_path / "a", [1] * 120, [1.0] * 119 + [0.3]), Runs(), {})
    # Gower Street's first runs are this much shallower than its others.
    assert (
        Suite(KEY, write(tmp_path / "b", [1] * 120, [49.0] * 119 + [1.48]), Runs(), {}).depth
        == 1.48
    )


@pytest.mark.parametrize("reach", [0.01, 0.7, 2.2, 2.85, 2.999])
def test_an_edge_lies_where_the_runs_end(reach):
    edges, near = edges_through(8, 3.0, reach)
    assert edges[near] == min(reach, 2.6)
    assert np.all(np.diff(edges) > 0)
    assert np.sum(edges != shell_edges(8, 3.0)) == 1
    assert edges_through(8, 3.0, 3.5)[1] == 8


def test_baryonified_shells_are_tested_if_the_runs_have_them(tmp_path):
    counts, rng = np.full((2, 48), 1000), np.random.default_rng(0)
    runs = [(counts, [0, 0.5, 1], {"Omega_m": x}) for x in rng.uniform(0.2, 0.4, 120).tolist()]
    layouts.write_suite(tmp_path, "cosmogrid", runs)
    suite = Suite(KEY, tmp_path, Runs(), {})
    counts[:, :2] += [100, -100]
    path, parameters = suite.runs[3].path, vars(suite.runs[3].cosmology)
    layouts.write_cosmogrid(path, counts, [0, 0.5, 1], parameters, variant="baryonified")
    assert [suite.other_variant(run, None, 2) for run in (3, 4)] == ["baryonified", None]
    with pytest.raises(ValueError, match="baryonified"):
        suite.other_variant(4, "baryonified", 2)
    load = suite.reading(np.array([3]), 2, [0, 1], "baryonified")["load"]
    assert load(0)[0, 0] == pytest.approx(0.1)


@pytest.mark.recipe
def test_a_corner_of_a_suite_keeps_its_spectra():
    cosmo, z_edges = jl.Cosmology(0.1, 1.45, -2.0, 0.6, 0.06, 1.1), shell_edges(32, 3.1)
    sky = jl.Sphere(64, spins=())
    with pytest.raises(ValueError, match="no lognormal field"):
        jl.lognormal_model(cosmo, z_edges, sky)
    spectra = jl.lognormal_spectra(shell_model(cosmo, z_edges, sky), sky)
    expected = jl.shell_spectra(cosmo, np.arange(2.0, 86), z_edges)
    # The model is within 3% of a target that is interpolated through these strong wiggles.
    np.testing.assert_allclose(spectra[:, 2:86], expected, rtol=0.05)

    # In a batch, the corner is widened alone.
    both = jax.tree.map(lambda *x: np.stack(x), cosmo, jl.Cosmology())
    shifts = jax.vmap(shell_model, (0, None, None))(both, z_edges, sky).shift
    np.testing.assert_allclose(shifts[0], shell_model(cosmo, z_edges, sky).shift, rtol=1e-4)
    np.testing.assert_allclose(
        shifts[1], shell_model(jl.Cosmology(), z_edges, sky).shift, rtol=1e-4
    )
