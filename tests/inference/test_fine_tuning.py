from dataclasses import replace

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy.stats import multivariate_normal

from jaxlens.inference import NeuralPosterior, calibrate, fine_tune_npe, fit_npe
from jaxlens.inference.design import Simulations
from jaxlens.inference.domain_gap import about_mocks, corrected_mocks
from jaxlens.inference.prior import Prior

KEY = jax.random.key(0)
PRIOR = dist.Normal(np.zeros(2), 1)
AFFINE = {"bins": 0, "layers": 1, "blocks": 1, "width": 16}
FEATURES = 20
RESPONSE = np.random.default_rng(0).normal(size=(2, FEATURES)) * [[1.5], [0.7]]
OFFSET = 0.3 * RESPONSE[0] - 0.5 * RESPONSE[1] + np.cos(np.arange(FEATURES))

pytestmark = pytest.mark.filterwarnings("ignore::jaxlens.inference.OutOfRangeWarning")


def model(gap):
    """The response, offset and noise of linear data. The mocks have no gap."""
    return (1 - 0.2 * gap) * RESPONSE, gap * OFFSET, 1 + 0.2 * gap


def simulate(rng, runs, rows, gap, place=lambda theta: theta):
    """Parameters, data and runs. A fifth of the variance is shared by the rows of a run."""
    groups, (response, offset, noise) = np.arange(runs * rows) // rows, model(gap)
    theta = place(rng.normal(size=(runs, 2)))[groups]
    shared, own = rng.normal(size=(runs, FEATURES)), rng.normal(size=(len(groups), FEATURES))
    scatter = noise * (0.2**0.5 * shared[groups] + 0.8**0.5 * own)
    return theta, theta @ response + offset + scatter, groups


def shortfall(posterior, gap):
    """The mean log posterior less the exact one, and the coverage at 68% and 95%."""
    theta, x, _ = simulate(np.random.default_rng(99), 1000, 1, gap)
    response, offset, noise = model(gap)
    covariance = np.linalg.inv(np.eye(2) + response @ response.T / noise**2)
    errors = theta - (x - offset) @ response.T @ covariance / noise**2
    exact = multivariate_normal(cov=covariance).logpdf(errors).mean()
    tested = calibrate(KEY, posterior, theta, x, 100)
    return tested.log_posterior - exact, *tested.coverage([0.68, 0.95])


@pytest.fixture(scope="module")
def mocks():
    return simulate(np.random.default_rng(1), 2000, 1, 0)[:2]


@pytest.fixture(scope="module")
def pretrained(mocks):
    return fit_npe(KEY, *mocks, PRIOR, flow=AFFINE)


def tuned_shortfalls(pretrained, mocks, seeds, runs, gap, rows=32, **options):
    sets = (simulate(np.random.default_rng(s), runs, rows, gap, **options) for s in seeds)
    return np.array([shortfall(fine_tune_npe(KEY, pretrained, *s, *mocks), gap) for s in sets])


def test_eight_runs_mend_a_gap_that_the_pretrained_posterior_misses(pretrained, mocks):
    missed, covered, _ = shortfall(pretrained, 1)
    assert missed < -3
    assert covered < 0.3
    lost, *coverage = tuned_shortfalls(pretrained, mocks, range(3), 8, 1).mean(axis=0)
    assert lost > -0.4
    assert 0.63 < coverage[0] < 0.8
    assert coverage[1] > 0.92


@pytest.mark.slow
def test_many_runs_reach_the_exact_posterior(pretrained, mocks):
    lost, *coverage = tuned_shortfalls(pretrained, mocks, [0], 200, 1, rows=8)[0]
    assert lost > -0.08
    np.testing.assert_allclose(coverage, shortfall(pretrained, 0)[1:], atol=0.04)


@pytest.mark.slow
def test_runs_need_not_follow_the_prior(pretrained, mocks):
    aside = tuned_shortfalls(pretrained, mocks, range(3), 16, 1, place=lambda t: 0.4 * t + 0.8)
    lost, *coverage = aside.mean(axis=0)
    assert lost > -0.4
    assert np.all(np.array(coverage) > [0.63, 0.92])


def test_without_a_gap_nothing_is_lost(pretrained, mocks):
    lost = tuned_shortfalls(pretrained, mocks, range(2), 8, 0)[:, 0]
    assert lost.min() > shortfall(pretrained, 0)[0] - 0.1


def test_the_input_is_unchanged_and_the_result_is_stored(pretrained, mocks, tmp_path):
    theta, x, groups = simulate(np.random.default_rng(0), 32, 8, 1)
    before = jax.tree.map(np.array, jax.tree.leaves(pretrained))
    tuned = fine_tune_npe(KEY, pretrained, theta, x.astype(">f8"), list(groups), *mocks)
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(pretrained), before)
    assert np.any(tuned.flow.exit.kernel[...] != pretrained.flow.exit.kernel[...])
    tuned.save(tmp_path / "tuned.npz")
    loaded = NeuralPosterior.load(tmp_path / "tuned.npz")
    np.testing.assert_array_equal(loaded.log_prob(theta, x), tuned.log_prob(theta, x))
    assert loaded.log_prob(theta, x).mean() > pretrained.log_prob(theta, x).mean() + 1


def test_corrected_mocks_have_the_mean_and_scatter_of_the_runs():
    """The gap is a curve, the noise grows with the signal, and one feature is constant."""
    rng, units = np.random.default_rng(0), np.array([1e-9, 1, 1e4])

    def draw(theta, gain):
        power = gain * np.exp(theta) * (1 + 0.1 * gain * rng.normal(size=(len(theta), 2)))
        return np.column_stack([power, np.ones(len(theta))]) * units

    theta, runs = rng.uniform(-1, 1, (4000, 1)), rng.triangular(-1, -0.8, 1, (300, 1))
    mocks = Simulations(theta, draw(theta, 1), np.arange(4000), np.ones(4000))
    labels = np.arange(1200) // 4
    residuals = about_mocks(mocks, runs[labels], draw(runs[labels], 1.3))
    moved = corrected_mocks(rng, residuals, labels, np.ones(1200, bool)) / units
    np.testing.assert_allclose(moved[:, 2], 1, atol=1e-6)
    for part in np.split((moved[:, :2] / np.exp(theta))[theta[:, 0].argsort()], 4):
        assert part.mean() == pytest.approx(1.3, rel=0.02)
        assert part.std() == pytest.approx(0.169, rel=0.12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"groups": a["groups"] % 7}, "at least 8 runs .* not 7"),
        (lambda a: {"theta": a["theta"][a["groups"] % 3 * 4]}, "at least 8 runs .* not 3"),
        (lambda a: {"theta": a["theta"][:, [0, 0]]}, "spreads only 0%"),
        (lambda a: {"theta": 0.05 * a["theta"]}, "spreads only"),
        (lambda a: {"theta": a["theta"][:, :1]}, "prior's 2 parameters"),
        (lambda a: {"x": a["x"][:, 1:]}, "^x must have the posterior's 20 features"),
        (lambda a: {"x": a["x"][1:]}, "theta has 48 rows, but x has 47"),
        (lambda a: {"x": a["x"] * np.nan}, "x holds NaN"),
        (lambda a: {"groups": a["groups"][1:]}, "groups must have shape"),
        (lambda a: {"groups": np.arange(48)}, "splits rows of equal theta"),
        (lambda a: {"mock_x": a["mock_x"][:, 1:]}, "mock_x must have the posterior's"),
        (lambda a: {"mock_theta": a["mock_theta"] + 1}, "mocks, theta does not follow the prior"),
        (lambda a: {k: a[k][:99] for k in ("mock_theta", "mock_x")}, "at least 200 rows"),
    ],
)
def test_bad_input_is_named(pretrained, mocks, change, message):
    names = "theta", "x", "groups", "mock_theta", "mock_x"
    given = dict(zip(names, simulate(np.random.default_rng(0), 12, 4, 1) + mocks, strict=True))
    with pytest.raises(ValueError, match=message):
        fine_tune_npe(KEY, pretrained, **given | change(given))


def test_runs_outside_the_prior_are_refused(pretrained, mocks):
    narrow = replace(pretrained, prior=Prior.from_numpyro(dist.Uniform(-np.ones(2), 1)))
    with pytest.raises(ValueError, match="theta lies outside the prior"):
        fine_tune_npe(KEY, narrow, *simulate(np.random.default_rng(0), 12, 4, 1), *mocks)


@pytest.mark.slow
def test_coverage_over_many_sets_of_runs_beats_training_from_scratch(pretrained, mocks):
    for runs, rows, most in [(8, 1, 0.8), (8, 32, 0.3), (32, 32, 0.12)]:
        lost, *coverage = tuned_shortfalls(pretrained, mocks, range(20, 28), runs, 1, rows).mean(0)
        assert lost > -most
        assert np.all(np.array(coverage) > [0.64, 0.925])
        if rows > 1:
            sets = (simulate(np.random.default_rng(seed), runs, rows, 1) for seed in range(20, 28))
            # Eight runs are too few to move their mocks.
            options = {"flow": AFFINE, "move_mocks": False if runs == 8 else None}
            fits = (fit_npe(KEY, theta, x, PRIOR, groups, **options) for theta, x, groups in sets)
            assert lost > np.mean([shortfall(posterior, 1)[0] for posterior in fits])
