import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy import stats

from benchmarks.harness import peak_error
from benchmarks.reference import survey as reference
from jaxlens.cosmology import RedshiftDistribution
from jaxlens.survey import (
    Survey,
    csst_survey,
    deconvolve_photoz,
    photoz_probability,
    scatter_photoz,
)

Z = np.arange(0.005, 4, 0.01)
CELLS = np.linspace(0, 4, 401)
PARENT = Z**2 * np.exp(-Z / 0.3)
TRUTH = 0.01 * (0.6 * stats.norm.pdf(Z, 0.6, 0.12) + 0.4 * stats.norm.pdf(Z, 1.2, 0.2))
NZ = RedshiftDistribution([0.5, 1.0], np.eye(2))


def test_probability_matches_scipy_into_both_tails():
    expected = reference.photoz_probability(Z, CELLS)
    assert peak_error(photoz_probability(Z, CELLS), expected) < 1e-4
    tails = photoz_probability([1.0], [0.2, 0.3, 1.7, 1.8])[::2, 0]
    np.testing.assert_allclose(tails, stats.norm.sf(7) - stats.norm.sf(8), rtol=1e-4)


def test_scatter_has_the_stated_width():
    photoz = scatter_photoz(RedshiftDistribution(Z, np.eye(400)[[100, 200]]))
    np.testing.assert_allclose(photoz.mean_z, Z[[100, 200]], rtol=1e-5)
    variance = np.sum(np.asarray(photoz.weights) * (Z - Z[[100, 200], None]) ** 2, axis=1)
    np.testing.assert_allclose(variance**0.5, 0.05 * (1 + Z[[100, 200]]), rtol=1e-3)


def test_deconvolution_recovers_a_known_truth():
    observed = reference.photoz_probability(Z, CELLS) @ TRUTH
    result = deconvolve_photoz(RedshiftDistribution(Z, observed))
    assert peak_error(observed, TRUTH) > 0.1
    assert peak_error(result.weights[0], TRUTH) < 0.015
    longer = deconvolve_photoz(RedshiftDistribution(Z, observed), iterations=300)
    assert peak_error(longer.weights[0], TRUTH) < 0.005
    assert result.weights.min() >= 0
    assert result.mean_z[0] == pytest.approx(0.84, abs=1e-4)


def test_deconvolution_matches_numpy():
    result = deconvolve_photoz(RedshiftDistribution(Z, PARENT))
    assert peak_error(result.weights[0], reference.deconvolve_photoz(Z, PARENT)) < 1e-4
    assert peak_error(scatter_photoz(result).weights[0], PARENT / PARENT.sum()) < 0.015


def true_mean(weights, sigma_z):
    return deconvolve_photoz(RedshiftDistribution(Z[:160:8], weights), sigma_z).mean_z


def test_vmap_without_retrace_and_bad_traced_scatter():
    means = jax.jit(jax.vmap(chex.assert_max_traces(true_mean, 1), (None, 0)))
    for sigma_z in (0.05, 0.1):
        result = means(PARENT[:160:8], np.array([sigma_z, -0.05]))
        np.testing.assert_allclose(result[0], true_mean(PARENT[:160:8], sigma_z), rtol=1e-5)
        assert np.isnan(result[1]).all()


def test_derivatives_in_both_modes():
    with jax.enable_x64():
        inputs = jnp.asarray(1 + 100 * TRUTH[:160:8]), jnp.asarray(0.05)
        check_grads(jax.jit(true_mean), inputs, order=1, eps=1e-6)


def test_default_survey():
    survey = csst_survey()
    assert (survey.bins, survey.subsets, survey.nz.weights.shape) == (4, 8, (32, 23))
    density = np.reshape(survey.density_arcmin2, (4, 8))
    np.testing.assert_allclose(density.T, [26 / 8 * np.array([9, 8, 7, 6]) / 30] * 8, rtol=1e-5)
    np.testing.assert_allclose(survey.sigma_e, 0.288)
    assert np.all(np.diff(survey.nz.mean_z) > 0)
    assert survey.nz.weights.min() >= 0


@pytest.mark.parametrize("z_max", [None, 1.309, 0.5])
def test_slices_match_a_sorted_catalogue(z_max):
    rng = np.random.default_rng(0)
    true = rng.choice(Z, 400_000, p=TRUTH / TRUTH.sum()) + rng.uniform(-0.005, 0.005, 400_000)
    true = true[true < (z_max or np.inf)]
    slices = np.array_split(true[np.argsort(rng.normal(true, 0.05 * (1 + true)))], 6)
    photoz = RedshiftDistribution(Z, reference.photoz_probability(Z, CELLS) @ TRUTH)
    survey = csst_survey(2, 3, z_max, z=Z[::2], photoz=photoz, bin_fractions=[1, 1])
    mean = np.asarray(survey.nz.mean_z)
    spread = np.sqrt(np.asarray(survey.nz.weights) @ np.asarray(survey.nz.z) ** 2 - mean**2)
    np.testing.assert_allclose(mean, [part.mean() for part in slices], atol=0.003)
    np.testing.assert_allclose(spread, [part.std() for part in slices], atol=0.003)
    np.testing.assert_allclose(survey.density_arcmin2, 26 / 6 * len(true) / 400_000, rtol=0.015)


def test_cut_survey_ends_at_z_max():
    survey = csst_survey(4, 4, 1.309)
    assert survey.nz.z[-1] == np.float32(1.309)
    assert survey.density_arcmin2.sum() == pytest.approx(26 * stats.gamma.cdf(1.309 / 0.3, 3), 0.01)
    assert survey.density_arcmin2.min() > 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: photoz_probability(Z, [1, 0.5]), "photoz_edges must increase"),
        (lambda: photoz_probability([-1.0], CELLS), "z must be"),
        (lambda: photoz_probability(Z, CELLS, 0), "sigma_z"),
        (lambda: deconvolve_photoz(NZ, iterations=0), "iterations"),
        (lambda: deconvolve_photoz(RedshiftDistribution([0, 1], [-0.01, 1])), "negative"),
        (lambda: scatter_photoz(RedshiftDistribution([1], [1])), "two redshift nodes"),
        (lambda: Survey(NZ, [1, 2, 3], 0.3), "density_arcmin2"),
        (lambda: Survey(NZ, 0, 0.3), "density_arcmin2"),
        (lambda: Survey(NZ, 1, np.nan), "sigma_e"),
        (lambda: Survey(NZ, 1, 0.3, bins=3), "bins must divide"),
        (lambda: csst_survey(subsets=0), "subsets"),
        (lambda: csst_survey(z_max=0), "z_max"),
        (lambda: csst_survey(z=[0.5, 1.0]), "beyond it"),
        (lambda: csst_survey(z=[4.0, 1.0]), "increasing"),
        (lambda: csst_survey(photoz=NZ), "one distribution"),
        (lambda: csst_survey(bin_fractions=[1, 1]), "bin_fractions"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
