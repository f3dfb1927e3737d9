import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from jaxlens.inference import ConvergenceWarning, sample_nuts
from jaxlens.inference.nuts import _diagnose

pytestmark = pytest.mark.filterwarnings("error::jaxlens.inference.ConvergenceWarning")

KEY = jax.random.key(0)
PRIOR = [dist.Uniform(-1, 1), dist.Normal(0, 2)]


def log_likelihood(theta, curvature, x):
    """The first datum measures the first parameter, or with curvature 1 its square."""
    first = theta[0] + curvature * (theta[0] ** 2 - theta[0])
    return -(((x[0] - first) / 0.05) ** 2) / 2 - (x[1] - theta[1]) ** 2 / 2


def sample(x, n=1000, curvature=0.0, key=KEY, **options):
    return sample_nuts(key, log_likelihood, PRIOR, n, context=curvature, x_observed=x, **options)


def test_a_batch_matches_closed_forms_at_and_beyond_an_edge():
    x = np.array([[0.2, 1.0], [-1.0, -2.0], [-1.1, 0.0]])
    chains = sample(x)
    assert chains.samples.shape == (3, 4, 1000, 2)
    assert chains.converged.all()
    assert np.all(chains.ess > 1000)
    for (first, second), samples in zip(x, chains.pooled, strict=True):
        cut = stats.truncnorm((-1 - first) / 0.05, (1 - first) / 0.05, first, 0.05)
        assert stats.kstest(samples[:, 0], cut.cdf).statistic < 0.04
        assert stats.kstest(samples[:, 1], stats.norm(0.8 * second, 0.8**0.5).cdf).statistic < 0.04
    np.testing.assert_array_equal(sample(x[0]).samples, chains.samples[0])
    assert np.mean(sample(x[0], key=jax.random.key(1)).samples == chains.samples[0]) < 0.01


def test_separate_modes_and_short_chains_are_reported():
    with pytest.warns(ConvergenceWarning, match="1 of 2 observations: R-hat"):
        chains = sample([[0.49, 0], [-0.1, 0]], curvature=1.0)
    np.testing.assert_array_equal(chains.converged, [False, True])
    assert chains.r_hat[0, 0] > 1.3
    with pytest.warns(ConvergenceWarning):
        assert not sample([0, 0], n=10).converged


def test_diagnostics_match_arviz_and_see_unequal_widths():
    arviz = pytest.importorskip("arviz")
    draws = np.random.default_rng(0).normal(size=(4, 2000, 2))
    for step in range(1, 2000):
        draws[:, step, 0] += 0.8 * draws[:, step - 1, 0]
    draws[0, :, 1] *= 3
    r_hat, ess = _diagnose(draws)
    np.testing.assert_allclose(r_hat, [arviz.rhat(draws[..., k]) for k in (0, 1)], atol=1e-6)
    np.testing.assert_allclose(ess, [arviz.ess(draws[..., k]) for k in (0, 1)], rtol=0.05)
    assert r_hat[1] > 1.1


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
def test_sixteen_correlated_parameters_need_only_a_short_warm_up(x64):
    rng = np.random.default_rng(0)
    response = np.logspace(-1, 2.5, 16)[:, None] * stats.ortho_group.rvs(16, random_state=rng)
    data = response @ rng.normal(size=16) + rng.normal(size=16)
    covariance = np.linalg.inv(np.eye(16) + response.T @ response)

    def gaussian(theta, context):
        return -jnp.sum((context[0] @ theta - context[1]) ** 2) / 2

    with jax.enable_x64(x64):
        options = {"context": (response, data), "warmup": 100, "vectorise": False}
        chains = sample_nuts(KEY, gaussian, dist.Normal(np.zeros(16), 1), 250, **options)
    assert chains.samples.dtype == (np.float64 if x64 else np.float32)
    assert chains.ess.min() > 500
    offsets = chains.pooled - covariance @ response.T @ data
    white = np.linalg.solve(np.linalg.cholesky(covariance), offsets.T)
    np.testing.assert_allclose(white.mean(axis=1), 0, atol=0.13)
    np.testing.assert_allclose(np.cov(white), np.eye(16), atol=0.22)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": [np.nan, 0]}, "x_observed"),
        ({"n": 0}, "n must be"),
        ({"chains": 1}, "chains must be"),
        ({"target_acceptance": 1.5}, "target_acceptance"),
        ({"start": np.zeros((2, 2))}, "start must have shape"),
        ({"start": np.full((8, 2), 3)}, "start lies outside"),
        ({"curvature": np.nan}, "not finite"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        sample(**{"x": [0, 0]} | options)
