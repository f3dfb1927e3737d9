import dataclasses
import json
import subprocess
import sys

import jax
import numpy as np
import numpyro.distributions as dist
import pytest

import jaxlens as jl
from jaxlens.analyses import cli, report
from jaxlens.analyses.csst import FIDUCIAL, PRIOR, SIZES, Mocks
from jaxlens.analyses.csst.skies import draw_parameters
from jaxlens.analyses.s8 import InS8

TINY = dataclasses.replace(
    SIZES["quick"],
    crop_pixels=16,
    field_pixels=32,
    training=128,
    validation=16,
    hybrid=256,
    flow=384,
    test=128,
)
FIGURES = [
    "corner.png",
    "loss_hybrid.png",
    "loss_transformer.png",
    "maps.png",
    "pit.png",
    "predictions.png",
]
SUMMARIES = ["cl", "cl_moments", "hybrid", "transformer", "xi"]
MODELS = ["hybrid.npz", "transformer.npz", *(f"posterior_{name}.npz" for name in SUMMARIES)]


def run(out, *options):
    cli.main(["run", "csst", "--out", str(out), *options])
    return json.loads((out / "results.json").read_text())


def test_the_full_size_has_the_papers_shapes():
    sample = jax.eval_shape(Mocks.draw, Mocks(SIZES["full"]), jax.random.key(0), np.array(FIDUCIAL))
    assert sample.maps.shape == (2, 16, 4, 64, 64)
    assert sample.fixed["xi"].shape == (360,)


def test_all_six_parameters_fill_the_prior():
    parameters = draw_parameters(jax.random.key(0), 2000)
    extremes = np.stack([parameters.min(0), parameters.max(0)], axis=1)
    np.testing.assert_allclose(extremes, list(PRIOR.values()), rtol=0.01)


def test_the_density_in_s8_is_normalised():
    prior = InS8(jl.Prior.from_numpyro(dist.Uniform(np.array([0.15, 0.5]), np.array([0.45, 1.3]))))
    omega, s8 = np.meshgrid(np.arange(0.1505, 0.45, 0.001), np.arange(0.2, 1.8, 0.002))
    mass = np.exp(prior.log_prob(np.stack([omega, s8], axis=-1))) * 0.001 * 0.002
    np.testing.assert_allclose(mass.sum(), 1, rtol=1e-3)
    mean_root = (0.45**1.5 - 0.15**1.5) / (1.5 * 0.3 * 0.3**0.5)
    np.testing.assert_allclose((mass * s8).sum(), 0.9 * mean_root, rtol=1e-3)


@pytest.mark.recipe
@pytest.mark.timeout(900)
@pytest.mark.filterwarnings("ignore::jaxlens.inference.OutOfRangeWarning")
def test_the_command_runs_every_stage(tmp_path, monkeypatch, capsys, programs):
    monkeypatch.setitem(SIZES, "quick", TINY)
    jax.clear_caches()
    results = run(tmp_path)
    names, keys, _ = zip(*programs(), strict=True)
    # The shear, its observation, its signal and the networks, and six that only pass arrays on.
    assert names.count("jit__over_rows") == 10
    assert sorted(p.name for p in tmp_path.iterdir()) == sorted(
        [*FIGURES, *MODELS, "job.npz", "results.json"]
    )
    assert results["parameters"] == ["Omega_m", "S8"]
    np.testing.assert_allclose(results["truth"], [0.3062, 0.7615 * (0.3062 / 0.3) ** 0.5], 1e-6)
    assert report.table(results) in capsys.readouterr().out
    assert results["summaries"]["xi"]["gain"] == 1
    assert "OUT OF DISTRIBUTION" not in report.table(results)
    results["summaries"]["hybrid"]["typical"] = False
    assert "OUT OF DISTRIBUTION" in report.table(results)
    for summary in results["summaries"].values():
        assert summary["log_posterior"] > summary["log_prior"] + 0.5
        np.testing.assert_allclose(
            summary["fom"], np.linalg.det(summary["covariance"]) ** -0.5, 1e-3
        )

    # The saved models analyse new mocks, each of which depends on its row alone.
    network = jl.ShearTransformer.load(tmp_path / "transformer.npz")
    posterior = jl.NeuralPosterior.load(tmp_path / "posterior_transformer.npz")
    parameters, mocks = draw_parameters(jax.random.key(1), 40), Mocks(TINY)
    maps, fewer = (
        jl.draw_mocks(jax.random.key(2), jax.tree_util.Partial(Mocks.draw, mocks), rows).maps
        for rows in (parameters, parameters[:19])
    )
    np.testing.assert_array_equal(maps[:19], fewer)
    scores = posterior.log_prob(parameters[:, :2], network(maps).features)
    assert np.median(scores) > -np.log(0.3 * 0.8) + 0.5

    # Another seed needs the same programs, and finds them all stored.
    programs()
    jax.clear_caches()
    assert run(tmp_path / "again", "--seed", "1")["prior"] != results["prior"]
    assert [name for name, key, stored in programs() if not (stored and key in keys)] == []


def test_the_cheap_observation_is_distributed_as_the_full_one():
    mocks, keys = Mocks(TINY), jax.random.split(jax.random.key(0), 300)
    gamma = np.broadcast_to(np.arange(16)[:, None, None] * (1e-3 + 5e-4j), (4, 16, 16, 16))
    gamma = jax.numpy.asarray(gamma * np.cos(np.arange(16)))

    def both(key):
        noisy, mask = mocks.noisy(key, gamma)
        full = mocks.observer.summaries.cl(mocks.observer.masked_modes(noisy, mask), mask)
        return full, mocks.observe_signal(key, mocks.signal(gamma))[1]

    full, cheap = map(np.asarray, jax.lax.map(both, keys))
    np.testing.assert_array_less(abs(full.mean(0) - cheap.mean(0)), 4 * full.std(0) / 150**0.5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxlens.inference.OutOfRangeWarning")
def test_training_on_ever_new_mocks(tmp_path, monkeypatch):
    monkeypatch.setitem(SIZES, "full", dataclasses.replace(TINY, keep_maps=False, subsets=8))
    summary = run(tmp_path, "--size", "full")["summaries"]["transformer"]
    assert summary["log_posterior"] > summary["log_prior"] + 0.5


@pytest.mark.recipe
def test_mocks_have_the_correlations_of_the_nbody_sky(data_dir):
    shells = jl.io.read_shells(data_dir / "nbody" / "run_a")
    mocks = Mocks(SIZES["quick"], shells)
    assert (mocks.band_limit, round(float(mocks.z_edges[-1]), 2)) == (192, 1.31)

    def correlate(gamma):
        return jl.shear_correlation(
            gamma.mean(-3, keepdims=True), mocks.observer.summaries.correlations
        ).pool()

    truth = np.array([0.3, 0.8, -1, 0.7, 0.047, 0.965])
    keys = jax.random.split(jax.random.key(0), 200)
    expected = jax.lax.map(lambda key: correlate(mocks.shear(key, truth)), keys)
    observed = correlate(mocks.shear_of_shells(jax.random.key(1), shells))
    assert observed.xi_plus.shape == (27, 1, 5)
    for name in ("xi_plus", "xi_minus"):
        sky, mock = (np.asarray(getattr(xi, name)) for xi in (observed, expected))
        error = np.hypot(sky.std(0) / 27**0.5, mock.std(0) / 200**0.5)
        np.testing.assert_array_less(abs(sky.mean(0) - mock.mean(0)), 3 * error)


def test_results_are_never_overwritten(tmp_path, capsys):
    (tmp_path / "results.json").write_text("earlier")
    with pytest.raises(SystemExit) as stop:
        run(tmp_path)
    assert stop.value.code == 1
    assert "is not empty" in capsys.readouterr().err
    assert (tmp_path / "results.json").read_text() == "earlier"


def test_a_missing_run_is_named_without_a_traceback(tmp_path):
    command = [sys.executable, "-m", "jaxlens", "run", "csst", "--observe", "nowhere"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert result.stderr.endswith(f"jaxlens: path {tmp_path / 'nowhere'} does not exist\n")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("nbody", [False, True])
def test_the_quick_size_is_calibrated_and_informative(tmp_path, request, nbody):
    folder = request.getfixturevalue("data_dir") / "nbody" / "run_a" if nbody else None
    results = run(tmp_path, *(["--observe", str(folder)] if nbody else []))
    for summary in results["summaries"].values():
        assert abs(summary["coverage_68"] - 0.68) < 0.05
        assert abs(summary["coverage_95"] - 0.95) < 0.05
        assert summary["log_posterior"] > summary["log_prior"] + 1
        assert summary["fom"] > 3 * results["prior"]["fom"]
        if nbody:
            assert sum(group["credibility"] < 0.95 for group in summary["groups"]) >= 23
