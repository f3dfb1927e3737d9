from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from jax.test_util import check_grads

from benchmarks.reference import cosmology as reference
from jaxlens.cosmology import (
    Cosmology,
    PowerTable,
    RedshiftDistribution,
    alignment_amplitude,
    alignment_spectra,
    convergence_spectra,
)
from jaxlens.summaries.theory import TheoryCorrelationPlan, theory_correlation

CCL = np.load(Path(__file__).parent / "references" / "ccl_alignments.npz")
ELL, COSMO = CCL["ell"], Cosmology(w0=-0.7)
NZ = RedshiftDistribution(CCL["z"], CCL["nz"]).shift(CCL["dz"])
CASES = [
    (Cosmology(*row), {"A_IA": float(A_IA), "eta_IA": float(eta_IA)})
    for row, (A_IA, eta_IA) in zip(CCL["parameters"], CCL["alignments"], strict=True)
]
POWER_LAW = PowerTable([0.01, 1], [0, 4], [[1e4, 100], [400, 4]], extrapolate=True)
EDGES = np.linspace(0.2, 1.0, 41)
TOP_HATS = RedshiftDistribution.from_histogram(EDGES, [np.arange(40) < 25, np.arange(40) >= 10])


def test_amplitude_is_the_papers_equation():
    z = np.array([0, 0.62, 2.0])
    expected = reference.alignment_amplitude(COSMO, z, 2, -3)
    np.testing.assert_allclose(alignment_amplitude(COSMO, z, 2, -3), expected, rtol=1e-5)
    # In Einstein-de Sitter, 1 / D = 1 + z.
    actual = alignment_amplitude(Cosmology(Omega_m=1), z, 1, -1)
    np.testing.assert_allclose(actual, -0.01388 * 1.62, rtol=1e-5)


def test_amplitude_under_transformations():
    def amplitude(p):
        return alignment_amplitude(Cosmology(w0=p[0]), p[1], p[2], p[3])

    rows = np.array([[-0.7, 0.5, 1.0, 2.0], [-0.7, 0.5, 1.0, np.nan]])
    batched = jax.jit(jax.vmap(chex.assert_max_traces(amplitude, 1)))
    np.testing.assert_array_equal(np.isnan([batched(rows), batched(rows[::-1])]), [[0, 1], [1, 0]])
    with jax.enable_x64():
        check_grads(jax.jit(amplitude), (rows[0],), 1)


@pytest.mark.parametrize("case", [0, 1])
def test_each_term_matches_ccl(case):
    cosmo, alignments = CASES[case]
    parts = alignment_spectra(cosmo, ELL, NZ, **alignments)
    for name in ("gg", "gi", "ii"):
        np.testing.assert_allclose(getattr(parts, name), CCL[name][case], rtol=0.01, err_msg=name)


def test_correlation_functions_match_ccl():
    plan = TheoryCorrelationPlan(CCL["edges_arcmin"])
    for (cosmo, alignments), expected in zip(CASES, CCL["flat_xi"], strict=True):
        xi = theory_correlation(convergence_spectra(cosmo, plan.ell, NZ, **alignments), plan)
        np.testing.assert_allclose(xi.vector, expected.ravel(), rtol=0.01)


@pytest.mark.parametrize("z_range", [(0, 1.0), (0.3, 0.6)])
def test_sharp_bins_match_a_direct_integral(z_range):
    def aligned(z):
        density = np.array([((z > 0.2) & (z < 0.7)) / 0.5, ((z > 0.4) & (z < 1.01)) / 0.6])
        return density * reference.alignment_amplitude(COSMO, z, -3, 1)

    def power(k, z):
        return 100 / (k * (1 + z) ** 2)

    nodes, weights = np.float64(TOP_HATS.z), TOP_HATS.weights
    expected = reference.convergence_spectra(COSMO, ELL, nodes, weights, power, z_range, aligned)
    options = {"z_range": z_range, "power": POWER_LAW, "A_IA": -3, "eta_IA": 1}
    total = convergence_spectra(COSMO, ELL, TOP_HATS, **options)
    np.testing.assert_allclose(total, expected, rtol=3e-3)
    np.testing.assert_allclose(
        alignment_spectra(COSMO, ELL, TOP_HATS, **options).total, total, 1e-5
    )


def test_shifts_move_the_cells_and_keep_their_widths():
    moved = TOP_HATS.shift([0.005, -0.25]).truncate(0.9)
    for weights, expected in zip(moved.weights, ([0.205, 0.705], [0.15, 0.75]), strict=True):
        low, high = moved.cells[:, weights > 0]
        np.testing.assert_allclose([low.min(), high.max()], expected, rtol=1e-5)
        np.testing.assert_allclose(high - low, 0.02, rtol=1e-4)
    uneven = RedshiftDistribution([0, 0.1, 0.4], [1, 1, 1])
    np.testing.assert_allclose(uneven.cells, [[-0.05, 0.05, 0.25], [0.05, 0.25, 0.55]], rtol=1e-6)


def total_power(p):
    nz = TOP_HATS.shift(p[3:])
    options = {"power": POWER_LAW, "A_IA": p[1], "eta_IA": p[2], "nodes": 32}
    return 1e8 * convergence_spectra(Cosmology(Omega_m=p[0]), ELL[2], nz, **options)


def test_traced_parameters_batch_without_retracing():
    rows = np.array([[0.3, 0, 1, 0, 0], [0.3, 1, 1, 0, 0], [0.3, 2, 1, 0, 0], [0.3, 1e3, 1, 0, 0]])
    batched = jax.jit(jax.vmap(chex.assert_max_traces(total_power, 1)))
    none, once, twice, bad = batched(rows)
    np.testing.assert_allclose(
        batched(rows * [1, -1, 1, 1, 1])[1], 3 * none - 3 * once + twice, 1e-4
    )
    assert np.isnan(bad).all()


@pytest.mark.slow
@pytest.mark.parametrize("dz", [(0.0, 0.001), (0.013, -0.021)])
def test_gradients(dz):
    with jax.enable_x64():
        check_grads(jax.jit(total_power), (np.array([0.3, 1.5, -1.0, *dz]),), 1, eps=1e-7)


@pytest.mark.parametrize(
    "planes", [[0.5, 1.0], RedshiftDistribution([0.5, 1], [1, 1]), RedshiftDistribution([1], [1])]
)
def test_source_planes_are_refused(planes):
    with pytest.raises(ValueError, match="holds planes"):
        convergence_spectra(COSMO, ELL, planes, A_IA=1)


def test_bad_arguments():
    thin = RedshiftDistribution(
        TOP_HATS.z, TOP_HATS.weights, cells=np.add.outer([0, 1e-4], TOP_HATS.z)
    )
    with pytest.raises(ValueError, match="spikes too narrow"):
        convergence_spectra(COSMO, ELL, thin, power=POWER_LAW, A_IA=1)
    with pytest.raises(ValueError, match="A_IA must be one number"):
        alignment_spectra(COSMO, ELL, NZ, A_IA=[1, 2])
    with pytest.raises(ValueError, match="eta_IA must lie"):
        alignment_amplitude(COSMO, 1, 1, np.nan)
    with pytest.raises(ValueError, match="nodes must be"):
        convergence_spectra(COSMO, ELL, NZ, nodes=0)
    with pytest.raises(ValueError, match="cells must"):
        RedshiftDistribution([1], [1], cells=[[1.1], [0.9]])
