import chex
import jax
import numpy as np
import pytest
from jax.test_util import check_grads

from benchmarks.reference.cosmology import bin_averaged_correlation
from jaxlens.summaries.theory import TheoryCorrelationPlan, theory_correlation

EDGES = np.array([60.0, 75.0, 250.0, 1200.0, 6000.0, 10800.0])


@pytest.fixture(scope="module")
def plan():
    return TheoryCorrelationPlan(EDGES)


def smooth_spectra(ell):
    return np.array([ell / (ell + 10) ** 2, 1 / ell**2]) * np.exp(-((ell / 100) ** 2))


def test_curved_sky_matches_the_sum_over_every_multipole(plan):
    plus, minus = bin_averaged_correlation(smooth_spectra(np.arange(2.0, 450)), EDGES, angles=160)
    xi = theory_correlation(smooth_spectra(np.float64(plan.ell)), plan)
    np.testing.assert_allclose(xi.xi_plus, plus, rtol=1e-4, atol=1e-7 * plus.max())
    np.testing.assert_allclose(xi.xi_minus, minus, rtol=1e-4, atol=1e-7 * minus.max())
    np.testing.assert_array_equal(xi.vector, np.ravel([xi.xi_plus, xi.xi_minus]))


def test_small_angles_match_the_hankel_transform():
    # The integrals of J0 and J4 are 1, so C = 1 / ell gives 1 / (2 pi theta) for both.
    edges = np.array([2.5, 3.0, 8.0])
    plan = TheoryCorrelationPlan(edges, ells_per_decade=6)
    xi = theory_correlation(1 / (plan.ell + 0.5), plan)
    expected = 1 / (np.pi * np.radians((edges[1:] + edges[:-1]) / 60))
    np.testing.assert_allclose(xi.xi_minus, expected, rtol=1e-4)
    # xi+ lacks the monopole and dipole, and the spin factor's deficit, which sums to 1 / (2 pi).
    np.testing.assert_allclose(xi.xi_plus, expected - 3 / (2 * np.pi), rtol=1e-4)


def test_transformations(plan):
    spectra = np.random.default_rng(0).random((3, 2, plan.ell.size))
    batched = jax.jit(jax.vmap(chex.assert_max_traces(theory_correlation, 1), (0, None)))
    expected = theory_correlation(spectra.astype(">f8"), plan).vector
    assert expected.shape == (3, 20)
    for scale in (1, 2):
        actual = batched(scale * spectra, plan).vector
        np.testing.assert_allclose(actual, scale * expected, atol=1e-5 * abs(expected).max())
    with jax.enable_x64():
        assert theory_correlation(spectra, plan).xi_plus.dtype == np.float64
        check_grads(lambda x: theory_correlation(x, plan).vector, (spectra,), 1)


@pytest.mark.parametrize("edges", [[0, 10], [10], [20, 10], [10, np.nan], [10, 2e4], [[1, 2]]])
def test_bad_edges(edges):
    with pytest.raises(ValueError, match="edges_arcmin must"):
        TheoryCorrelationPlan(edges)


def test_bad_spectra(plan):
    with pytest.raises(ValueError, match=r"multipoles of plan\.ell"):
        theory_correlation(np.ones((3, 1000)), plan)
    with pytest.raises(ValueError, match="NaN"):
        theory_correlation(np.full(plan.ell.shape, np.nan), plan)
