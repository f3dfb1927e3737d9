import jax
import numpy as np
import numpyro.distributions as dist
import pytest

from benchmarks.reference import likelihoods as survey
from jaxlens.inference import (
    ExtrapolationWarning,
    LikelihoodPosterior,
    calibrate,
    fit_nle,
    fit_npe,
    quasi_random_design,
)
from jaxlens.inference.baseline import fit_baseline
from jaxlens.inference.region import Region, excludes

KEY = jax.random.key(0)
BOX, NORMAL = dist.Uniform(survey.LOW, survey.HIGH), dist.Normal(np.zeros(3), 1)
#: Four noise draws of as many simulations as Gower Street has, so that fits share programs.
GROUPS = np.repeat(np.arange(791), 4)
ROWS = len(GROUPS)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.filterwarnings("ignore::jaxlens.inference.ExtrapolationWarning")
@pytest.mark.parametrize("density", ["maf", pytest.param("mdn", marks=pytest.mark.slow)])
def test_the_gower_street_design_leaves_no_bias(data_dir, rng, density, tmp_path):
    design = survey.gower_street_design(data_dir)
    x = survey.simulate(rng, design[GROUPS])
    fit_nle(KEY, design[GROUPS], x, BOX, GROUPS, density=density).save(tmp_path / "fit.npz")
    posterior = LikelihoodPosterior.load(tmp_path / "fit.npz")
    nodes = quasi_random_design(KEY, BOX, 2**14)
    observed = survey.simulate(rng, nodes[:64])
    samples = np.asarray(posterior.sample(KEY, observed, 512))
    mean, width = survey.exact_moments(nodes, observed)
    offsets = (samples.mean(axis=1) - mean) / width
    np.testing.assert_allclose(offsets.mean(axis=0), 0, atol=0.1)
    assert offsets.std(axis=0).max() < 0.2
    np.testing.assert_allclose(np.mean(samples.std(axis=1) / width, axis=0), 1, atol=0.08)
    # The design, taken for the prior, would fail this test.
    naive = survey.exact_moments(design[design[:, 2] >= -1], observed)[0]
    assert abs(np.mean((naive - mean) / width, axis=0)).max() > 0.3


def test_npe_refuses_the_gower_street_design(data_dir):
    design = survey.gower_street_design(data_dir)[GROUPS]
    inside = design[np.all((design > survey.LOW) & (design < survey.HIGH), axis=1)]
    for theta, message in [(design, "outside the prior"), (inside, "does not follow the prior")]:
        with pytest.raises(ValueError, match=f"{message}.*proposal.*fit_nle"):
            fit_npe(KEY, theta, theta, BOX)


def test_later_fits_reuse_the_programs(rng, programs):
    def compiled(seed, observations):
        theta, key = rng.normal(size=(791, 3))[GROUPS], jax.random.key(seed)
        x = rng.normal(theta)
        posterior = fit_nle(key, theta, x, NORMAL, GROUPS, max_epochs=1 + 5 * seed)
        posterior.sample(key, np.zeros((observations, 3)), 10 + seed)
        return {name for name, *_ in programs()}

    compiled(0, 1)
    assert not compiled(1, 3)


def test_the_prior_applies_and_omitted_parameters_are_marginalised(rng):
    """The design is N(1, 1.5^2), and a nuisance parameter adds to every datum."""
    theta = rng.normal(1, 1.5, (791, 3))[GROUPS]
    x = theta + rng.normal(size=(ROWS, 1)) + 0.5 * rng.normal(size=(ROWS, 3))
    posterior = fit_nle(KEY, theta, x, NORMAL, GROUPS)
    precision = np.linalg.inv(1 + 0.25 * np.eye(3))
    covariance, observed = np.linalg.inv(precision + np.eye(3)), np.array([1.0, 0.0, 0.5])
    samples = np.asarray(posterior.sample(KEY, observed, 10_000))
    np.testing.assert_allclose(samples.mean(axis=0), covariance @ precision @ observed, atol=0.06)
    np.testing.assert_allclose(np.cov(samples.T), covariance, atol=0.04)

    truth = rng.normal(size=(200, 3))
    x = truth + rng.normal(size=(200, 1)) + 0.5 * rng.normal(size=(200, 3))
    result = calibrate(KEY, posterior, truth, x, 100)
    np.testing.assert_allclose(result.coverage([0.68, 0.95]), [0.68, 0.95], atol=0.08)

    sizes = np.asarray(posterior.networks.active[...])
    np.testing.assert_array_equal(sizes[:, :, 0].sum(axis=1), [3, 5, 5, 6])
    np.testing.assert_array_equal(sizes[:, 0].sum(axis=1), [50, 40, 50, 40])


def test_a_gap_in_a_design_is_no_part_of_its_region(rng):
    """The parameters span the prior one by one, but lie near its diagonal."""
    theta = np.clip(rng.uniform(size=(791, 1)) + rng.normal(0, 0.03, (791, 3)), 0, 1)[GROUPS]
    with pytest.warns(ExtrapolationWarning, match=r"9\d% of the prior"):
        fit_nle(KEY, theta, rng.normal(theta), [dist.Uniform(0, 1)] * 3, GROUPS, max_epochs=1)


def test_a_chosen_split_is_shared_by_all_members(rng):
    theta = rng.normal(size=(791, 3))[GROUPS]
    x, held_out = rng.normal(theta), GROUPS < 79
    posterior = fit_nle(KEY, theta, x, NORMAL, GROUPS, validation_rows=held_out, max_epochs=3)
    losses = [-np.mean(posterior.member(k).log_likelihood(theta, x)[:316]) for k in range(4)]
    offset = float(posterior.baseline.log_jacobian)
    np.testing.assert_allclose(losses, posterior.history.best_loss - offset, atol=1e-5)


@pytest.mark.slow
def test_one_parameter_can_have_two_modes(rng):
    theta = rng.uniform(-1, 1, ROWS)
    posterior = fit_nle(KEY, theta, rng.normal(theta**2, 0.02), dist.Uniform(-1, 1))
    samples = np.asarray(posterior.sample(KEY, 0.49, 10_000))
    assert 0.4 < np.mean(samples > 0) < 0.6
    assert np.mean(abs(samples) < 0.3) < 0.05
    assert np.mean(abs(abs(samples) - 0.7) < 0.02 / 1.4) == pytest.approx(0.683, abs=0.07)


@pytest.mark.parametrize("density", ["maf", pytest.param("mdn", marks=pytest.mark.slow)])
def test_one_feature_need_not_be_gaussian(rng, density):
    theta = rng.uniform(-3, 3, ROWS)
    x = rng.normal(theta + rng.choice([-1, 1], ROWS), 0.2)
    posterior = fit_nle(KEY, theta, x, dist.Uniform(-3, 3), density=density, members=[(2, 16)])
    left, middle, right = np.exp(posterior.log_likelihood([[-1], [0], [1]], 0))
    np.testing.assert_allclose([left, right], 0.5 / (0.2 * np.sqrt(2 * np.pi)), rtol=0.2)
    assert middle < 0.02


@pytest.mark.slow
def test_wide_data_give_the_exact_posterior(rng):
    """300 strongly correlated features of size 1e-8, linear in three normal parameters."""
    response, mixing = rng.normal(0, 0.3, (3, 300)), np.triu(np.ones((300, 300)))
    theta = rng.normal(size=(5000, 3))
    x = 1e-8 * rng.normal(theta @ response) @ mixing
    posterior = fit_nle(KEY, theta[:4000], x[:4000], NORMAL)
    result = calibrate(KEY, posterior, theta[4000:], x[4000:], 200)
    information = np.linalg.slogdet(np.eye(3) + response @ response.T)[1] / 2
    assert result.log_posterior - result.log_prior == pytest.approx(information - 0.1, abs=0.15)
    np.testing.assert_allclose(result.coverage([0.68, 0.95]), [0.68, 0.95], atol=0.04)


def test_the_baseline_ignores_redundant_features_and_outliers(rng):
    theta = rng.normal(size=(2000, 1))
    signal = theta + 0.3 * theta**2 + 0.1 * rng.normal(size=(2000, 2))
    x = np.column_stack([np.full(2000, 0.1), 1e-10 * signal, signal.sum(axis=1)])
    x[0, 1:] *= 1e6
    rows = np.arange(2000)
    _, values, _ = fit_baseline(theta, x, rows, rows[:1500], 32)
    np.testing.assert_allclose(np.cov(values[1500:].T), np.eye(2), atol=0.15)
    assert abs(values).max() < 30


def test_summaries_of_wide_data_do_not_flatter_the_training_rows(rng):
    groups = np.repeat(np.arange(600), 2)
    theta = rng.normal(size=(600, 1))[groups]
    x = 0.3 * theta + rng.normal(size=(600, 200))[groups]
    _, values, _ = fit_baseline(theta, x, groups, np.arange(600), 32)
    assert values[600:].std() == pytest.approx(values[:600].std(), rel=0.12)


@pytest.mark.parametrize(("features", "draws"), [(6, 1), (20, 2)])
def test_few_simulations_leave_new_rows_no_wider_than_the_baseline(rng, features, draws):
    groups, variances = np.repeat(np.arange(600), draws), []
    for _ in range(8):
        theta, response = rng.normal(size=(600, 3)), rng.normal(size=(3, features))
        x = rng.normal(rng.normal(theta @ response)[groups], 0.5)
        _, values, _ = fit_baseline(theta[groups], x, groups, np.arange(100 * draws), 6)
        variances.append(values[100 * draws :].var())
    assert 0.8 < np.mean(variances) < 1.03


@pytest.mark.slow
@pytest.mark.parametrize(("features", "skies", "draws"), [(30, 791, 1), (200, 200, 4)])
def test_many_features_for_each_simulation_still_cover(rng, features, skies, draws):
    """The draws of one sky share 81% of their variance, and no groups say so."""
    response = rng.normal(0, 12 / features**0.5, (3, features))
    sky = np.append(np.repeat(np.arange(skies), draws), skies + np.arange(800))
    theta = rng.uniform(-1, 1, (skies + 800, 3))
    x = rng.normal(rng.normal(theta @ response, 0.9)[sky], 0.19**0.5)
    posterior = fit_nle(KEY, theta[sky[:-800]], x[:-800], [dist.Uniform(-1, 1)] * 3)
    result = calibrate(KEY, posterior, theta[-800:], x[-800:], 128)
    np.testing.assert_allclose(result.coverage([0.68, 0.95]), [0.68, 0.95], atol=0.06)


@pytest.mark.parametrize("simulations", [100, 256, 400])
def test_a_small_design_covers_the_prior_that_it_was_drawn_from(rng, simulations):
    theta, others = np.split(rng.random((simulations + 1024, 3), "f4"), [simulations])
    assert np.mean(excludes(Region.around(theta), others)) < 0.05


THETA = np.random.default_rng(1).normal(size=(40, 3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.where(THETA > 1.5, np.nan, THETA)}, "NaN .* biases .* drop_failed"),
        ({"x": np.ones((40, 2))}, "x never varies"),
        ({"x": THETA[:5]}, "one row for each"),
        ({"theta": THETA[:, [0, 1, 0]]}, "linear function"),
        ({"groups": np.arange(40) % 5}, "at least 16 simulations"),
        ({"theta": THETA[np.arange(40) % 8]}, "not 7.*groups=numpy.arange"),
        ({"validation_rows": np.arange(40) // 30}, "mask must be boolean"),
        ({"density": "nsf"}, "density must be"),
        ({"members": [3, 50]}, "members must be pairs"),
        ({"validation_rows": [40]}, "validation_rows must index"),
        ({"validation_rows": [0], "groups": np.arange(40) // 2}, "splits a simulation"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        fit_nle(KEY, **{"theta": THETA, "x": THETA[::-1], "prior": NORMAL} | arguments)


def test_dropped_rows_and_discrete_features_are_reported(rng):
    theta = rng.normal(size=(792, 3))[np.append(GROUPS, 791)]
    x = np.maximum(rng.normal(theta), [0, -9, -9])
    x[-1] = np.nan
    with pytest.warns(UserWarning, match="dropped 1 of|repeats one value") as caught:
        fit_nle(KEY, theta, x, NORMAL, np.append(GROUPS, 791), drop_failed=True, max_epochs=1)
    assert "biased" in str(caught[0].message)
    assert "columns [0]" in str(caught[1].message)
