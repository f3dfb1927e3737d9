import warnings

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from jaxlens.inference import Prior, quasi_random_design
from jaxlens.inference.design import prepare_simulations

RNG = np.random.default_rng(0)
COVARIANCE = np.array([[1.0, 0.9], [0.9, 4.0]])
POINTS = RNG.uniform(0.1, 0.9, (5, 2))
BOX = Prior.from_numpyro([dist.Uniform(0, 1)] * 2)
UNIFORM = RNG.uniform(size=(2000, 2))


def prepare(theta, prior=BOX, proposal=None, x=None, groups=None):
    return prepare_simulations(theta, theta if x is None else x, prior, groups, proposal)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: dist.Uniform(np.array([0, -2]), np.array([1, 2])).to_event(1), -np.log(4)),
        (lambda: dist.Normal(1, 3).expand([2]), stats.norm.logpdf(POINTS, 1, 3).sum(1)),
        (
            lambda: dist.MultivariateNormal(np.ones(2), scale_tril=np.linalg.cholesky(COVARIANCE)),
            stats.multivariate_normal.logpdf(POINTS, [1, 1], COVARIANCE),
        ),
        (
            lambda: [dist.Uniform(0, 2), dist.TruncatedNormal(2.0, 0.5, low=0.0, high=1.0)],
            stats.truncnorm.logpdf(POINTS[:, 1], -4, -2, 2, 0.5) - np.log(2),
        ),
    ],
)
def test_density_matches_scipy(build, expected):
    np.testing.assert_allclose(Prior.from_numpyro(build()).log_prob(POINTS), expected, atol=1e-5)


def test_edges_are_inside_and_beyond_them_is_not():
    points = [[0, 1], [1, 0.5], [-1e-6, 0.5], [0.5, 1.00001], [np.inf, 0.5]]
    np.testing.assert_array_equal(BOX.log_prob(points), [0, 0, -np.inf, -np.inf, -np.inf])


@pytest.mark.parametrize(
    "build",
    [
        lambda: dist.Exponential(1.0),
        lambda: dist.TruncatedNormal(0.0, 1.0, low=0.0),
        lambda: dist.Uniform(1, 0, validate_args=False),
        lambda: dist.Normal(0, -1, validate_args=False),
        lambda: dist.Normal(np.zeros((2, 2)), 1),
        lambda: (0, 1),
        list,
    ],
)
def test_unusable_priors_raise(build):
    with pytest.raises(ValueError, match="prior"):
        Prior.from_numpyro(build())


def test_draws_from_the_prior_pass_in_silence():
    mixed = [
        dist.MultivariateNormal(np.ones(2), scale_tril=np.linalg.cholesky(COVARIANCE)),
        dist.TruncatedNormal(2.0, 0.5, low=0.0, high=1.0),
    ]
    correlated = RNG.multivariate_normal([1, 1], COVARIANCE, 2000)
    truncated = stats.truncnorm.ppf(UNIFORM[:, 0], -4, -2, 2, 0.5)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        prepare(np.column_stack([correlated, truncated]), Prior.from_numpyro(mixed))
        prepare(np.repeat(UNIFORM[:20], 100, axis=0))


def test_honest_designs_are_never_refused():
    rng, wide = np.random.default_rng(1), [dist.Normal(0.9, 0.4), dist.Uniform(0, 1)]
    rows = 200
    for seed in range(40):
        cosmologies = np.repeat(rng.uniform(size=rows), 12)
        prepare(np.column_stack([cosmologies, rng.uniform(size=12 * rows)]))
        prepare(np.repeat(rng.uniform(size=(rows, 2)), rng.integers(1, 9, rows), axis=0))
        prepare(np.column_stack([rng.normal(0.9, 0.4, rows), rng.random(rows)]), proposal=wide)
        rounded = np.column_stack([cosmologies.round(2), rng.uniform(size=12 * rows)])
        prepare(rounded, groups=np.arange(12 * rows) // 12)
        prepare(rng.uniform(size=(rows, 2)).round(1 + seed % 3))
        method = ("sobol", "halton")[seed % 2]
        prepare(quasi_random_design(jax.random.key(seed), BOX, rows, method=method))


@pytest.mark.parametrize(
    "theta",
    [
        UNIFORM**1.3,
        0.9 * UNIFORM,
        UNIFORM[:, [0, 0]],
        np.column_stack([UNIFORM[:, 0], (np.arange(2000) % 3 + 0.5) / 3]),
        np.vstack([UNIFORM, np.full((1000, 2), 0.3)]),
        np.column_stack([UNIFORM[:, 0], np.resize(np.linspace(0.03, 0.4, 10), 2000)]),
        np.column_stack([UNIFORM[:, 0], np.resize(np.geomspace(0.1, 0.5, 10), 2000)]),
        np.column_stack([UNIFORM[:, 0], stats.norm.ppf(UNIFORM[:, 1], 0.5, 0.08).round(2)]),
        0.1 + (0.4 * UNIFORM[:, ::-1] // 0.05) * 0.05,
    ],
)
def test_other_draws_are_refused(theta):
    with pytest.raises(ValueError, match=r"does not follow the prior.*fit_nle"):
        prepare(theta)


def test_rows_with_equal_parameters_are_one_simulation_unless_groups_say_otherwise():
    sky = np.tile(np.arange(500), 4)
    np.testing.assert_array_equal(prepare(UNIFORM[sky]).groups, sky)
    np.testing.assert_array_equal(prepare(UNIFORM[sky], groups=sky // 2).groups, sky // 2)


def test_weights_are_prior_over_proposal():
    theta = np.column_stack([RNG.normal(0.5, 0.4, 2000), UNIFORM[:, 1]])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        kept = prepare(theta, proposal=[dist.Normal(0.5, 0.4), dist.Uniform(0, 1)])
    expected = 1 / stats.norm.pdf(theta[abs(theta[:, 0] - 0.5) < 0.5, 0], 0.5, 0.4)
    np.testing.assert_allclose(kept.weights, expected / expected.mean(), rtol=1e-5)
    with pytest.raises(ValueError, match="must cover the prior"):
        prepare(UNIFORM / 2, proposal=[dist.Uniform(0, 0.5)] * 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"theta": UNIFORM + 0.1}, "outside the prior"),
        ({"theta": UNIFORM[:, :1]}, "2 parameters"),
        ({"theta": UNIFORM * [1, 0]}, "never varies"),
        ({"theta": UNIFORM * [1, np.nan]}, "theta holds NaN"),
        ({"x": UNIFORM[:5]}, "one row for each"),
        ({"x": UNIFORM[..., None]}, "x must be real"),
        ({"x": UNIFORM * np.nan}, "every row"),
        ({"groups": [1, 2]}, "groups"),
        ({"proposal": dist.Normal(0, 1)}, "proposal must describe 2"),
        ({"proposal": [dist.Uniform(0, 0.5)] * 2}, "outside the proposal"),
    ],
)
def test_bad_simulations_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        prepare(**{"theta": UNIFORM} | arguments)
