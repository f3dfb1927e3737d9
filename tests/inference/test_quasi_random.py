import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from jaxlens.inference import quasi_random_design

KEY = jax.random.key(0)


@pytest.mark.parametrize("method", ["sobol", "halton"])
def test_marginals_are_far_closer_to_the_prior_than_random_draws(method):
    pairs = [
        (dist.Uniform(0.15, 0.52), stats.uniform(0.15, 0.37)),
        (dist.Normal(0.9649, 0.0063), stats.norm(0.9649, 0.0063)),
        (dist.TruncatedNormal(-1, 1 / 3, low=-1, high=-1 / 3), stats.truncnorm(0, 2, -1, 1 / 3)),
        (dist.LogUniform(0.06, 0.14), stats.loguniform(0.06, 0.14)),
    ]
    prior = [pair[0] for pair in pairs]
    theta = quasi_random_design(KEY, prior, 791, method=method)
    for column, (_, exact) in zip(theta.T, pairs, strict=True):
        assert stats.kstest(column, exact.cdf).statistic < 0.007  # 0.03 for random draws
    assert abs(np.corrcoef(theta.T) - np.eye(4)).max() < 0.02
    np.testing.assert_array_equal(quasi_random_design(KEY, prior, 5, method=method), theta[:5])
    assert np.all(quasi_random_design(jax.random.key(1), prior, 5, method=method) != theta[:5])


def test_correlated_blocks_keep_their_covariance():
    covariance = np.array([[1.0, 0.9], [0.9, 4.0]])
    block = dist.MultivariateNormal(np.ones(2), scale_tril=np.linalg.cholesky(covariance))
    theta = quasi_random_design(KEY, [dist.Uniform(0, 1).expand([2]), block], 4096)
    np.testing.assert_allclose(theta.mean(axis=0), [0.5, 0.5, 1, 1], atol=2e-3)
    np.testing.assert_allclose(np.cov(theta[:, 2:].T), covariance, atol=0.01)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="method"):
        quasi_random_design(KEY, dist.Uniform(0, 1), 4, method="latin")
    with pytest.raises(ValueError, match="n must be"):
        quasi_random_design(KEY, dist.Uniform(0, 1), 0)
    with pytest.raises(ValueError, match="prior"):
        quasi_random_design(KEY, dist.Exponential(1.0), 4)
