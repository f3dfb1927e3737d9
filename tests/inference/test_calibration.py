import chex
import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.test_util import check_grads
from scipy import stats

from jaxlens.inference import Prior, calibrate, figure_of_merit, gaussian_pit, pit

KEY = jax.random.key(0)
ROWS = 6000
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROWS, 2))
THETA = RNG.normal(X)


class Gaussian:
    """N(x, sigma^2), where the true posterior is N(x, unit^2)."""

    def __init__(self, sigma, unit=1.0, origin=0.0):
        self.sigma, self.rng = sigma * unit, np.random.default_rng(1)
        self.prior = Prior.from_numpyro([dist.Normal(origin, 2**0.5 * unit)] * 2)

    def log_prob(self, theta, x):
        return stats.norm.logpdf(theta, x, self.sigma).sum(axis=-1)

    def sample_with_log_prob(self, key, x, n):
        samples = self.rng.normal(x[:, None], self.sigma, (len(x), n, 2))
        return samples, self.log_prob(samples, x[:, None])


@pytest.mark.parametrize(("sigma", "marginal"), [(1.0, 0.683), (0.5, 0.383)])
def test_coverage_and_scores_of_a_gaussian(sigma, marginal):
    result = calibrate(KEY, Gaussian(sigma), THETA, X)
    levels = np.array([0.683, 0.95])
    np.testing.assert_allclose(result.marginal_coverage(0.683), [marginal] * 2, atol=0.015)
    np.testing.assert_allclose(result.coverage(levels), 1 - (1 - levels) ** sigma**2, atol=0.015)
    error = 1 / sigma**2 / ROWS**0.5
    assert result.log_posterior_error == pytest.approx(error, rel=0.05)
    expected = -np.log(2 * np.pi * sigma**2) - 1 / sigma**2
    assert result.log_posterior == pytest.approx(expected, abs=3 * error)
    assert result.log_prior == pytest.approx(-np.log(4 * np.pi) - 1, abs=0.04)
    assert result.fom.mean() == pytest.approx(1 / sigma**2, rel=0.01)
    np.testing.assert_allclose(result.mean, X, atol=0.25)
    np.testing.assert_allclose(result.covariance.mean(axis=0), sigma**2 * np.eye(2), atol=0.01)
    np.testing.assert_allclose(result.pit, gaussian_pit(THETA, X, sigma), atol=0.11)


def test_units_do_not_matter():
    plain = calibrate(KEY, Gaussian(0.5), THETA[:100], X[:100])
    scaled = calibrate(KEY, Gaussian(0.5, 100, 50), 100 * THETA[:100] + 50, 100 * X[:100] + 50)
    np.testing.assert_allclose(scaled.credibility, plain.credibility, atol=0.003)
    np.testing.assert_allclose(scaled.pit, plain.pit, atol=0.003)


def test_repeated_simulations_do_not_shrink_the_error():
    rows = np.arange(100) % 25
    once = calibrate(KEY, Gaussian(1), THETA[:25], X[:25])
    repeated = calibrate(KEY, Gaussian(1), THETA[rows], X[rows], groups=rows)
    assert repeated.log_posterior_error == pytest.approx(once.log_posterior_error)


def test_pit_by_hand():
    samples = np.tile([[1], [2], [3], [4]], 3)
    np.testing.assert_allclose(pit([0, 3.5, 2], samples), [0.1, 0.7, 0.4], rtol=1e-6)
    np.testing.assert_allclose(gaussian_pit([3, -11], 1, 2), stats.norm.cdf([1, -6]), rtol=1e-5)


def test_figure_of_merit_of_a_thin_degeneracy():
    samples = np.float32(RNG.normal(size=(3, 50, 2)) @ [[0.05, -0.1], [0, 1e-4]] + [0.3, 0.8])
    expected = [np.linalg.det(np.cov(s.T, dtype=float)) ** -0.5 for s in samples]
    np.testing.assert_allclose(figure_of_merit(samples), expected, rtol=1e-3)
    with jax.enable_x64(True):
        check_grads(jax.jit(figure_of_merit), (X[:8],), order=1)


def test_traced_bad_values_give_nan():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def statistics(value):
        samples = value * np.float32(X[:8])
        return pit(THETA[0], samples), gaussian_pit(0, 1, value), figure_of_merit(samples)

    chex.assert_tree_all_finite(statistics(1.0))
    assert all(np.isnan(result).all() for result in statistics(np.nan))
    assert np.isnan(statistics(-1.0)[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: calibrate(KEY, Gaussian(1), THETA, X * np.nan), "x holds NaN"),
        (lambda: calibrate(KEY, Gaussian(1), THETA, X[:5]), "equally many rows"),
        (lambda: calibrate(KEY, Gaussian(1), THETA[:25], X[:25]).coverage(68), "levels"),
        (lambda: pit(THETA[:5], X[:5]), "samples must have shape"),
        (lambda: gaussian_pit(0, 0, -1), "sigma"),
        (lambda: figure_of_merit(X[:2]), "more samples"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
