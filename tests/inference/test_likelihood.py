"""The behaviour of a likelihood's posterior, on a stored one that lies against an edge."""

from dataclasses import replace
from pathlib import Path

import chex
import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.test_util import check_grads
from scipy import stats
from scipy.spatial.distance import cdist, pdist
from scipy.special import logsumexp

from jaxlens.inference import (
    ConvergenceError,
    ConvergenceWarning,
    ExtrapolationWarning,
    LikelihoodPosterior,
    OutOfRangeWarning,
    importance,
    propose_simulations,
    quasi_random_design,
)
from jaxlens.inference.nuts import require_reach

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FILE = Path(__file__).parent / "references" / "likelihood_v1.npz"
KEY = jax.random.key(0)
POINTS = np.float32([[0.3, 0.8, -1.0], [0.25, 0.75, -0.9], [0.35, 0.85, -0.8]])
OBSERVED = np.float32([3e-7, 8e-7, -1e-6])
STORED = [46.6458740234375, 44.98497772216797, 44.71131896972656]
STORED_POSTERIOR = [6.0720672607421875, 4.536170959472656, 3.76251220703125]
BATCH = OBSERVED * np.float32([[1], [0.8], [0.9]])


@pytest.fixture(scope="module")
def posterior():
    return LikelihoodPosterior.load(FILE)


def test_first_format_still_gives_its_densities(posterior):
    np.testing.assert_allclose(posterior.log_likelihood(POINTS, OBSERVED), STORED, rtol=1e-6)
    np.testing.assert_allclose(posterior.log_prob(POINTS, OBSERVED), STORED_POSTERIOR, atol=0.01)


def test_saving_again_loses_nothing(posterior, tmp_path):
    posterior.save(tmp_path / "again.npz")
    chex.assert_trees_all_equal(LikelihoodPosterior.load(tmp_path / "again.npz"), posterior)
    with pytest.raises(ValueError, match="of kind 'npe_posterior'"):
        LikelihoodPosterior.load(FILE.with_name("posterior_v1.npz"))


@pytest.mark.parametrize(
    "prior", [None, [dist.Uniform(0.2, 0.3), dist.Normal(0.7, 0.01), dist.Uniform(-1.2, -0.5)]]
)
def test_batched_samples_follow_the_normalised_density(posterior, prior):
    posterior = posterior if prior is None else posterior.with_prior(prior)
    nodes = quasi_random_design(KEY, posterior.prior, 2**15)
    mass = np.exp(posterior.log_prob(nodes, BATCH[:, None]))
    mass /= np.exp(np.asarray(posterior.prior.log_prob(nodes))) * len(nodes)
    np.testing.assert_allclose(mass.sum(axis=1), 1, atol=0.01)

    samples, log_prob = map(np.asarray, posterior.sample_with_log_prob(KEY, BATCH, 10_000))
    mass /= mass.sum(axis=1, keepdims=True)
    mean = mass @ nodes
    width = np.sqrt(mass @ nodes**2 - mean**2)
    np.testing.assert_allclose((samples.mean(axis=1) - mean) / width, 0, atol=0.035)
    np.testing.assert_allclose(samples.std(axis=1), width, rtol=0.03)
    np.testing.assert_allclose(posterior.log_prob(samples, BATCH[:, None]), log_prob, atol=1e-4)
    assert abs(np.corrcoef(samples[:, :, 0])[0, 1]) < 0.04
    assert abs(np.corrcoef(samples[0, 1:, 0], samples[0, :-1, 0])[0, 1]) < 0.05


def test_results_repeat_whatever_the_batch(posterior):
    fresh = LikelihoodPosterior.load(FILE)
    assert fresh.log_evidence(BATCH[2]) == np.asarray(posterior.log_evidence(BATCH))[2]
    samples = np.asarray(posterior.sample(KEY, BATCH[None], 7))
    assert samples.shape == (1, 3, 7, 3)
    np.testing.assert_array_equal(fresh.sample(KEY, BATCH[0], 7), samples[0, 0])


def test_the_likelihood_is_the_weighted_mean_of_normalised_members(posterior):
    each = np.array([posterior.member(k).log_likelihood(POINTS, OBSERVED) for k in (0, 1)])
    assert np.all(each[0] != each[1])
    np.testing.assert_allclose(logsumexp(each, 0, posterior.weights[:, None]), STORED, rtol=1e-6)
    best = np.exp(-posterior.history.best_loss)
    np.testing.assert_allclose(posterior.weights, best / best.sum(), rtol=1e-6)

    near = [dist.Normal(3e-7, 9e-8), dist.Normal(8e-7, 8e-8), dist.Normal(-1e-6, 3e-7)]
    x = quasi_random_design(KEY, near, 2**13)
    log_proposal = stats.norm.logpdf(x, OBSERVED, [9e-8, 8e-8, 3e-7]).sum(axis=1)
    with pytest.warns(OutOfRangeWarning):
        ratio = np.exp(np.asarray(posterior.log_likelihood(POINTS[0], x)) - log_proposal)
    assert ratio.mean() == pytest.approx(1, abs=0.005)


def test_nuts_agrees_with_importance_sampling(posterior):
    chains = posterior.nuts(KEY, BATCH[:2], 1500)
    assert chains.samples.shape == (2, 4, 1500, 3)
    assert chains.r_hat.max() < 1.01
    assert chains.ess.min() > 2000
    samples = np.asarray(posterior.sample(KEY, BATCH[:2], 10_000))
    assert stats.ks_2samp(chains.pooled, samples, axis=1).statistic.max() < 0.04
    assert chains.converged.all()

    samples = samples.copy()
    samples[1, :2000, 0] += 0.5
    with pytest.warns(ConvergenceWarning, match="separate mode"):
        assert require_reach(chains, samples).converged.tolist() == [True, False]


def test_a_remote_observation_finishes_inside_the_prior(posterior):
    box = posterior.with_prior(dist.Uniform(np.array([0.1, 0.5, -1]), np.array([0.5, 1, -0.3])))
    with pytest.warns(OutOfRangeWarning, match="far outside"):
        samples = box.sample(KEY, [50, 50, 50], 1000)
    assert np.isfinite(box.prior.log_prob(samples)).all()
    assert np.all(box.log_prob([[0.6, 0.8, -1], [0.3, np.inf, -1]], OBSERVED) == -np.inf)


def test_reaching_beyond_the_simulations_is_reported(posterior):
    with pytest.warns(ExtrapolationWarning, match="of the prior lies away"):
        wide = posterior.with_prior(dist.Uniform(np.array([0.1, 0.5, -5]), np.array([0.5, 1, 0])))
    wide.sample(KEY, OBSERVED * [1, 1, 0.6], 10)
    with pytest.warns(ExtrapolationWarning, match=r"posterior lies away .* 1 of 2"):
        wide.sample(KEY, OBSERVED * [[1, 1, 0.6], [1, 1, 1.4]], 10)


def test_a_failed_integral_raises_unless_remote_samples_are_wanted(posterior, monkeypatch):
    """This likelihood is far narrower than float32 resolves, so a second attempt is spared."""
    monkeypatch.setattr(importance, "_RETRY", np.inf)
    baseline = posterior.baseline
    sharp = {name: 1e9 * getattr(baseline, name) for name in ("projection", "regression")}
    failing = replace(posterior, baseline=replace(baseline, **sharp))
    with pytest.raises(ConvergenceError, match="did not converge for 1 of 1"):
        failing.log_prob(POINTS, OBSERVED)
    for method in (failing.sample, failing.sample_with_log_prob):
        with pytest.raises(ConvergenceError, match="evidence is uncertain"):
            method(KEY, OBSERVED, 10)

    remote = replace(failing, x_range=failing.x_range + 1)
    with pytest.warns(OutOfRangeWarning), pytest.warns(ConvergenceWarning):
        samples = remote.sample(KEY, OBSERVED, 1000)
    assert np.isfinite(remote.prior.log_prob(samples)).all()


@pytest.mark.slow
def test_a_second_attempt_agrees_with_the_first(posterior, monkeypatch):
    monkeypatch.setattr(importance, "_RETRY", 0.0)
    jax.clear_caches()
    fresh = LikelihoodPosterior.load(FILE)
    second = fresh.log_prob(POINTS, OBSERVED)
    np.testing.assert_allclose(second, STORED_POSTERIOR, atol=0.02)
    assert np.all(second == LikelihoodPosterior.load(FILE).log_prob(POINTS, OBSERVED))
    traced = jax.jit(LikelihoodPosterior.log_prob)(fresh, POINTS, OBSERVED)
    np.testing.assert_allclose(traced, STORED_POSTERIOR, atol=0.02)
    jax.clear_caches()


def test_proposals_keep_their_distance_and_seek_disagreement(posterior):
    theta = propose_simulations(KEY, posterior, OBSERVED, 30, exclusion=0.15)
    assert theta.shape == (30, 3)
    assert np.isfinite(posterior.prior.log_prob(theta)).all()
    metric = {"metric": "mahalanobis", "VI": np.linalg.inv(np.cov(posterior.design.T))}
    assert min(pdist(theta, **metric).min(), cdist(theta, posterior.design, **metric).min()) > 0.149

    def disagreement(theta):
        each = [posterior.member(k).log_likelihood(theta, OBSERVED) for k in (0, 1)]
        return np.median(abs(np.subtract(*each)))

    chosen = propose_simulations(KEY, posterior, OBSERVED, 200, exclusion=0)
    assert disagreement(chosen) > 1.3 * disagreement(posterior.sample(KEY, OBSERVED, 2000))
    assert len(np.unique(propose_simulations(KEY, posterior, OBSERVED, 50), axis=0)) == 50
    with pytest.raises(ValueError, match="lower exclusion"):
        propose_simulations(KEY, posterior, OBSERVED, 30, exclusion=2)
    with pytest.raises(ValueError, match="two members"):
        propose_simulations(KEY, posterior.member(0), OBSERVED, 30)


@pytest.mark.slow
def test_traced_calls_match_and_give_nan_for_nan(posterior):
    @jax.jit
    @chex.assert_max_traces(n=1)
    def both(posterior, key, theta, x):
        return jax.vmap(posterior.log_prob)(theta, x), posterior.sample(key, x, 600)

    log_prob, samples = both(posterior, KEY, POINTS, BATCH)
    np.testing.assert_allclose(log_prob, posterior.log_prob(POINTS, BATCH), atol=2e-3)
    expected = np.asarray(posterior.sample(KEY, BATCH, 600))
    np.testing.assert_allclose(np.mean(samples, axis=1), expected.mean(axis=1), atol=0.01)
    log_prob, samples = both(posterior, KEY, POINTS, BATCH * np.float32([[1], [np.nan], [np.inf]]))
    np.testing.assert_array_equal(np.isnan(log_prob), [False, True, True])
    np.testing.assert_array_equal(np.isnan(samples).mean(axis=(1, 2)), [0, 1, 1])
    assert jax.jit(lambda key: posterior.sample(key, OBSERVED, 3))(KEY).shape == (3, 3)


@pytest.mark.slow
def test_derivatives(posterior):
    inside = POINTS[1:].astype(float)
    with jax.enable_x64(True):
        x = OBSERVED.astype(float)
        assert posterior.sample(KEY, x, 2).dtype == np.float64
        check_grads(jax.jit(lambda t: posterior.log_prob(t, x)), (inside,), order=1, eps=1e-6)
    slope = jax.grad(lambda scale: posterior.log_evidence(scale * OBSERVED))(1.0)
    ends = np.asarray(posterior.log_evidence(OBSERVED * np.float32([[0.97], [1.03]])))
    assert slope == pytest.approx((ends[1] - ends[0]) / 0.06, rel=0.05)
    with pytest.raises(TypeError, match="no derivative"):
        jax.grad(lambda scale: posterior.sample(KEY, scale * OBSERVED, 2).sum())(1.0)


def test_bad_input_is_named(posterior):
    for method in (posterior.sample, posterior.nuts):
        with pytest.raises(ValueError, match="x_observed holds NaN"):
            method(KEY, [np.nan, 0, 0], 10)
        with pytest.raises(ValueError, match="n must be"):
            method(KEY, OBSERVED, 0)
    with pytest.raises(ValueError, match="do not broadcast"):
        posterior.log_prob(POINTS[:2], BATCH)
    with pytest.raises(ValueError, match="prior has 1 parameters, not 3"):
        posterior.with_prior(dist.Uniform(0, 1))
