import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxlens as jl
from benchmarks.reference import likelihoods as survey
from jaxlens.inference.design import prepare_simulations, unlike_prior
from jaxlens.inference.marginal import marginal_log_prior
from jaxlens.inference.prior import from_quantiles, to_quantiles

KEY = jax.random.key(0)
#: CosmoGrid's two boxes in Omega_m, sigma8, w0, n_s, Omega_b and H0, each with half its runs.
WIDE = np.array([[0.1, 0.4, -2, 0.87, 0.03, 64], [0.5, 1.4, -0.333, 1.07, 0.06, 82]])
NARROW = np.array([[0.15, 0.5, -1.25, 0.93, 0.04, 65], [0.45, 1.3, -0.75, 1.0, 0.05, 75]])


def nested(rng, runs, columns=slice(None)):
    low, high = np.stack([WIDE, NARROW], axis=1)[:, np.arange(runs) % 2]
    return rng.uniform(low, high)[:, columns]


def nested_log_density(theta):
    inside = np.all((theta >= NARROW[0]) & (theta <= NARROW[1]), axis=1)
    return np.log(0.5 / np.ptp(WIDE, axis=0).prod() + 0.5 * inside / np.ptp(NARROW, axis=0).prod())


THETA = nested(np.random.default_rng(0), 1000, [2, 3])


@pytest.fixture(scope="module")
def prior():
    return jl.design_prior(THETA)


@pytest.fixture(scope="module")
def cells(prior):
    """The edges of 240 cells along each axis, their centres, and the mass of each."""
    edges = np.linspace(prior.low, prior.high, 241).T
    centres = np.stack(np.meshgrid(*(edges[:, 1:] + edges[:, :-1]) / 2, indexing="ij"), axis=-1)
    return edges, centres, np.exp(prior.log_prob(centres)) * np.diff(edges)[:, 0].prod()


def test_the_density_is_normalised_and_samples_follow_it(prior, cells):
    edges, _, mass = cells
    assert mass.sum() == pytest.approx(1, abs=1e-3)
    assert mass.max() > 4 * np.median(mass)
    counts = np.histogram2d(*prior.sample(KEY, 20_000).T, edges[:, ::24])[0].ravel()
    expected = mass.reshape(10, 24, 10, 24).sum(axis=(1, 3), dtype=float).ravel()
    assert stats.chisquare(counts, 20_000 * expected / expected.sum()).pvalue > 0.01
    assert prior.log_prob(prior.high + 0.01) == -np.inf
    assert np.isfinite(prior.log_prob(prior.high))


def test_marginals_are_sums_of_the_density(prior, cells):
    edges, centres, mass = cells
    found = np.exp(marginal_log_prior(centres[0], [1], prior)) * np.diff(edges)[1]
    np.testing.assert_allclose(found, mass.sum(axis=0), rtol=0.01)
    below = to_quantiles(prior, np.column_stack([edges[0, 1:], centres[0, :, 1]]))[:, 0]
    np.testing.assert_allclose(below, mass.sum(axis=1).cumsum(), atol=1e-3)
    np.testing.assert_allclose(from_quantiles(prior, to_quantiles(prior, THETA)), THETA, atol=1e-6)


def test_other_parameters_can_have_priors_of_their_own(prior):
    joint = jl.Prior.from_numpyro([dist.Normal(1, 2), prior, dist.Uniform(-3, 3)])
    drawn = joint.sample(KEY, 2000)
    parts = stats.norm(1, 2).logpdf(drawn[:, 0]) + prior.log_prob(drawn[:, 1:3]) - np.log(6)
    np.testing.assert_allclose(joint.log_prob(drawn), parts, atol=1e-4)
    for column, other in (0, stats.norm(1, 2).cdf), (1, THETA[:, 0]), (3, stats.uniform(-3, 6).cdf):
        assert stats.kstest(drawn[:, column], other).pvalue > 0.001
    with pytest.raises(ValueError, match="only one design_prior"):
        jl.Prior.from_numpyro([prior, prior])


def test_a_repeated_cosmology_counts_once(prior):
    theta = np.vstack([THETA, np.tile(THETA[0], (200, 1))])
    np.testing.assert_array_equal(jl.design_prior(theta).mixture.centres, prior.mixture.centres)
    weights = prepare_simulations(theta, theta, prior, None, None).weights
    assert weights[0] + weights[1000:].sum() == pytest.approx(weights[1], rel=1e-4)


def test_as_a_proposal_it_restores_a_prior_that_it_covers(prior):
    box = jl.Prior.from_numpyro(dist.Uniform(*WIDE[:, 2:4]))
    rows = prepare_simulations(THETA, THETA, box, None, prior)
    inner = np.all((NARROW[0, 2:4] <= THETA) & (NARROW[1, 2:4] >= THETA), axis=1)
    assert inner.mean() > 0.5
    assert np.average(inner, weights=rows.weights) == pytest.approx(0.105, abs=0.04)
    wider = jl.Prior.from_numpyro(dist.Uniform(WIDE[0, 2:4], WIDE[1, 2:4] + [0.3, 0]))
    with pytest.raises(ValueError, match="does not cover the prior"):
        prepare_simulations(THETA, THETA, wider, None, prior)


def test_nested_boxes_like_cosmogrid():
    rng = np.random.default_rng(1)
    prior, new = jl.design_prior(nested(rng, 2500), low=WIDE[0], high=WIDE[1]), nested(rng, 2500)
    exact, flat = nested_log_density(new), -np.log(np.ptp(WIDE, axis=0)).sum()
    lost = np.mean(exact - prior.log_prob(new))
    assert 0 < lost < (exact.mean() - flat) / 3
    assert not unlike_prior(new, np.full(2500, 1 / 2500), prior, None)


def test_the_gower_street_runs(data_dir):
    design = survey.gower_street_design(data_dir)
    whole, order = jl.design_prior(design), np.random.default_rng(0).permutation(791)
    fitted, new = design[order[:600]], design[order[600:]]
    prior = jl.design_prior(fitted, low=whole.low, high=whole.high)
    gain = np.mean(prior.log_prob(new)) + np.log(whole.high - whole.low).sum()
    assert gain > 0.8
    for drawn, real in zip(prior.sample(KEY, 2000).T, new.T, strict=True):
        assert stats.kstest(drawn, real).pvalue > 0.001

    file = data_dir / "gower_street" / "gower_street_runs.csv"
    table = np.loadtxt(file, delimiter=",", skiprows=2, usecols=range(3, 10))
    prior = jl.design_prior(table)
    prepare_simulations(table, table, prior, None, None)
    # A quarter of the runs have the least neutrino mass.
    drawn, levels = prior.sample(KEY, 2000)[:, 6], [0.1, 0.25, 0.5, 0.75]
    np.testing.assert_allclose(*(np.quantile(m, levels) for m in (drawn, table[:, 6])), atol=0.003)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"theta": THETA[np.arange(100) % 10]}, "at least 20 runs"),
        ({"groups": np.arange(1000) % 10}, "at least 20 runs"),
        ({"theta": THETA * [1, np.nan]}, "NaN"),
        ({"theta": THETA * [1, 0]}, "never varies"),
        ({"theta": THETA[:, [0, 0]]}, "linear function"),
        ({"theta": np.c_[THETA[:100, 0], np.arange(100) % 2]}, "no smooth density"),
        ({"low": [-1, 0]}, "beyond low"),
        ({"high": [2]}, "2 finite edges"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        jl.design_prior(**{"theta": THETA} | arguments)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxlens.inference.ExtrapolationWarning")
def test_posteriors_cover_on_held_out_gower_street_runs(data_dir):
    design, rng = survey.gower_street_design(data_dir), np.random.default_rng(0)
    prior, groups = jl.design_prior(design), np.repeat(np.arange(791), 4)
    theta, test = rng.permutation(design)[groups], groups >= 591
    x = survey.simulate(rng, theta)
    comparison = jl.compare_summaries(
        KEY, theta, {"x": x}, prior, held_out=test, seeds=1, marginal=[0, 1], n_samples=200
    )
    assert comparison["x"].calibrated

    # Bayes' rule on draws of the prior gives the exact posterior means.
    joint = comparison.calibrations["x"][0]
    mean, width = survey.exact_moments(jl.quasi_random_design(KEY, prior, 2**13), x[test])
    assert np.std((joint.mean - mean) / width) < 0.3

    box = dist.Uniform(survey.LOW, survey.HIGH)
    likelihood = jl.fit_nle(KEY, theta[~test], x[~test], prior).with_prior(box)
    held_out = KEY, likelihood, theta[test][::2], x[test][::2]
    report = jl.validate(*held_out, names=["Omega_m", "S8", "w"], design=prior, n_samples=100)
    assert report.passed
    exact = (report.calibration.mean - mean[::2]) / width[::2]
    assert np.std(exact) < 0.3
    with pytest.raises(ValueError, match="design_prior"):
        jl.validate(*held_out, names=["Omega_m", "S8", "w"])
