import chex
import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.test_util import check_grads
from scipy import stats

from benchmarks.reference import validation as toy
from jaxlens.inference import (
    ConvergenceError,
    ConvergenceWarning,
    Prior,
    calibrate,
    figure_of_merit,
    gaussian_pit,
    pit,
)
from jaxlens.inference.marginal import kernel_densities, quadrature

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


def test_a_rare_failed_row_counts_as_the_prior_and_more_raise():
    class Failing(Gaussian):
        def log_prob(self, theta, x):
            if np.any(x == 9):
                raise ConvergenceError("no result")
            return super().log_prob(theta, x)

    x, posterior = X[:100].copy(), Failing(1.0)
    expected = posterior.log_prob(THETA[:100], x)
    x[3], expected[3] = 9, posterior.prior.log_prob(THETA[3])
    with pytest.warns(ConvergenceWarning, match=r"rows \[3\]"):
        result = calibrate(KEY, posterior, THETA[:100], x)
    np.testing.assert_allclose(result.log_prob, expected, rtol=1e-5)
    np.testing.assert_allclose(result.covariance[3], 2 * np.eye(2), atol=0.1)
    x[70] = 9
    with pytest.raises(ConvergenceError, match=r"over 1% of the rows failed: \[3, 70\]"):
        calibrate(KEY, posterior, THETA[:100], x)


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
        (lambda: calibrate(KEY, Gaussian(1), THETA, X, marginal=[0, 0]), "marginal must"),
        (lambda: calibrate(KEY, Gaussian(1), THETA, X, groups=[0]), "groups must"),
        (lambda: pit(THETA[:5], X[:5]), "samples must have shape"),
        (lambda: gaussian_pit(0, 0, -1), "sigma"),
        (lambda: figure_of_merit(X[:2]), "more samples"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("width", "keep"), [(1.0, [0, 1]), (0.6, [0, 1]), (0.6, [2, 0]), (1.0, [1]), (1.0, [2, 0, 1])]
)
def test_marginals_match_closed_forms_at_a_hard_edge(width, keep):
    theta, x, _ = toy.simulate(np.random.default_rng(0), 400)
    posterior = toy.EdgedGaussian(width)
    joint = calibrate(KEY, posterior, theta, x, marginal=keep)
    result, exact = joint.marginal, posterior.log_prob(theta[:, keep], x, keep)
    np.testing.assert_allclose(joint.log_prob, posterior.log_prob(theta, x), atol=1e-3)
    np.testing.assert_allclose(result.log_prob, exact, atol=0.02)
    log_prior = np.column_stack(
        [stats.norm.logpdf(theta[:, :2], toy.CENTRE, toy.SPREAD), np.full(400, np.log(1.5))]
    )
    assert result.log_prior == pytest.approx(log_prior[:, keep].sum(axis=1).mean(), abs=0.01)
    np.testing.assert_array_equal(result.samples, joint.samples[..., keep])
    np.testing.assert_allclose(result.fom, figure_of_merit(result.samples), rtol=1e-4)
    ranks = np.mean(posterior.log_prob(result.samples, x[:, None], keep) > exact[:, None], axis=1)
    for level in (0.68, 0.95):
        assert result.coverage(level) == pytest.approx(np.mean(ranks <= level), abs=0.025)


def test_quadrature_follows_a_curved_degeneracy():
    a, noise = np.random.default_rng(0).normal(size=(2, 300))
    theta = np.column_stack([a, a**2 + 0.3 * noise])
    moments = theta.mean(axis=0)[None], np.cov(theta.T)[None]
    nodes, log_weights = quadrature(theta, [0], *moments, Gaussian(1).prior)
    conditional = stats.norm.pdf(nodes[..., 1], nodes[..., 0] ** 2, 0.3)
    errors = np.log(np.sum(conditional * np.exp(log_weights), axis=1))
    assert abs(errors.mean()) < 0.02
    assert np.quantile(abs(errors), 0.9) < 0.01


def test_a_collapsed_sampler_covers_nothing():
    class Stuck(Gaussian):
        def sample_with_log_prob(self, key, x, n):
            return np.repeat(x[:, None], n, axis=1), np.zeros((len(x), n))

    assert calibrate(KEY, Stuck(1), THETA[:25], X[:25], marginal=[0]).marginal.coverage(0.95) == 0


def test_repeated_samples_do_not_lower_the_truth_s_rank():
    points = np.float32(np.random.default_rng(0).normal(size=(600, 51, 2)))
    densities = kernel_densities(points[:, 0], np.repeat(points[:, 1:], 3, axis=1))
    assert np.mean(densities[:, 1:] > densities[:, :1]) == pytest.approx(0.5, abs=0.04)


def test_a_truth_of_zero_density_is_in_no_region():
    class Cut(Gaussian):
        def log_prob(self, theta, x):
            return super().log_prob(theta, x) - (np.inf if theta.ndim == 2 else 0)

    result = calibrate(KEY, Cut(1), THETA[:25], X[:25])
    assert (result.credibility > 0.99).all()
    assert result.log_posterior == -np.inf
