import chex
import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from benchmarks.power.small_suites import measure
from benchmarks.reference.small_suite import TOYS
from jaxlens.inference import NeuralPosterior, Prior, fit_nle, fit_npe, nle, npe
from jaxlens.inference.design import prepare_simulations
from jaxlens.inference.few_runs import moved_mocks

KEY = jax.random.key(0)
PRIOR = Prior.from_numpyro(dist.Uniform(0, 1).expand([2]))
RNG = np.random.default_rng(0)
THETA, X, GROUPS = TOYS["sevenfold scatter"].simulate(RNG, 80, 8)
DISTINCT = np.float32(RNG.uniform(size=(640, 2)))
GRID = np.float32(np.indices((20, 20)).reshape(2, -1).T + 0.5) / 20

pytestmark = pytest.mark.filterwarnings("ignore::jaxlens.inference.OutOfRangeWarning")


class ReachedError(Exception):
    """Carries the arguments of the call that would have trained."""


def reach(*arguments, **options):
    raise ReachedError(*arguments)


def test_moved_mocks_follow_the_prior_the_mean_and_the_scatter():
    toy, rows = TOYS["sevenfold scatter"], prepare_simulations(THETA, X, PRIOR, None, None)
    (theta, x, groups, weights), _ = moved_mocks(np.random.default_rng(0), rows, PRIOR)
    assert len(np.unique(theta, axis=0)) == len(theta) > 8000
    assert np.ptp(np.bincount(groups)) == 0
    np.testing.assert_allclose(weights, 1)
    assert all(stats.kstest(column, "uniform").statistic < 0.06 for column in theta.T)
    pulls = (x - toy.mean(theta)) / toy.sigma(theta)
    for part in theta[:, 0] < 0.25, theta[:, 0] > 0.75:
        assert abs(pulls[part].mean(axis=0)).max() < 0.4
        assert 0.95 < pulls[part].std() < 1.35


def test_moved_mocks_keep_the_weights_of_a_proposal():
    theta = np.repeat(stats.norm.ppf((np.arange(200) + 0.5) / 200, 0.7), 4)
    prior = Prior.from_numpyro(dist.Normal(0, 1))
    rows = prepare_simulations(theta, theta + RNG.normal(size=800), prior, None, dist.Normal(0.7))
    moved, _ = moved_mocks(np.random.default_rng(0), rows, prior)
    assert moved.theta.mean() > 0.5
    assert np.average(moved.theta[:, 0], weights=moved.weights) == pytest.approx(0, abs=0.05)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("theta", "groups", "treated"),
    [
        (THETA, None, True),
        (THETA, np.arange(640), True),
        (DISTINCT[:80], None, False),
        (DISTINCT, GROUPS, False),
        (GRID, None, False),
        (np.repeat(DISTINCT[:500], 2, axis=0), None, False),
    ],
)
def test_only_few_runs_with_repeated_parameters_are_treated(monkeypatch, theta, groups, treated):
    x = np.float32(np.random.default_rng(0).normal(theta, 0.1))
    monkeypatch.setattr(npe, "fit_posterior", reach)
    with pytest.raises(ReachedError) as caught:
        fit_npe(KEY, theta, x, PRIOR, groups)
    key, rows, *_ = caught.value.args
    assert key is KEY
    assert (np.array_equal(rows.theta, theta) and np.array_equal(rows.x, x)) != treated

    monkeypatch.setattr(nle, "_initialise", lambda *_: None)
    monkeypatch.setattr(nle, "train_ensemble", reach)
    with pytest.raises(ReachedError) as caught:
        fit_nle(KEY, theta, x, PRIOR, groups)
    assert (caught.value.args[2] is nle._loss) != treated


def test_rows_that_share_only_some_parameters_are_reported(monkeypatch):
    monkeypatch.setattr(npe, "fit_posterior", reach)
    theta = np.column_stack([THETA[:, 0], DISTINCT[:, 0]])
    with pytest.warns(UserWarning, match="80 runs.*move_mocks=True"), pytest.raises(ReachedError):
        fit_npe(KEY, theta, X, PRIOR, GROUPS)


def test_too_few_runs_are_refused():
    with pytest.raises(ValueError, match="at least 14 simulations"):
        fit_npe(KEY, THETA[:80], X[:80], PRIOR)


def test_eighty_runs_with_wide_data_cover():
    lost, _, inner, outer, *_ = measure(TOYS["40 features"], "npe", 80, 1, rows=1000)[0]
    assert lost < 1
    assert 63 < inner < 82
    assert outer > 92


@pytest.mark.slow
def test_units_and_redundant_features_do_not_matter_and_the_result_is_stored(tmp_path):
    def padded(x):
        return np.column_stack([1e-8 * x, np.full(len(x), 0.1), 1e5 * x[:, 0]])

    posterior = fit_npe(KEY, THETA, padded(X), PRIOR)
    posterior.save(tmp_path / "few.npz")
    chex.assert_trees_all_equal(NeuralPosterior.load(tmp_path / "few.npz"), posterior)
    toy = TOYS["sevenfold scatter"]
    theta, x, _ = toy.simulate(np.random.default_rng(1), 500)
    assert np.mean(toy.posterior(theta, x)[1] - posterior.log_prob(theta, padded(x))) < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("method", ["npe", "nle"])
@pytest.mark.parametrize(("runs", "suites"), [(80, 5), (791, 2)])
@pytest.mark.parametrize("toy", TOYS)
def test_no_toy_covers_five_points_too_little(toy, runs, suites, method):
    inner, outer = measure(TOYS[toy], method, runs, suites).mean(axis=0)[2:4]
    assert 63 < inner < 78
    assert outer > 90
