"""Each parameter is N(0, 1), and is measured twice with unit noise, so all is known exactly."""

import dataclasses
import json
from functools import partial

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxlens as jl
from jaxlens.analyses.s8 import InS8, to_s8
from jaxlens.inference.calibration import standard_error

KEY = jax.random.key(0)
PRIOR = jl.Prior.from_numpyro([dist.Normal(0, 1)] * 2)
ROWS = 4000
RNG = np.random.default_rng(0)
THETA = RNG.normal(size=(ROWS, 2))
FIRST, SECOND = RNG.normal(THETA, size=(2, ROWS, 2))
TEST = np.arange(ROWS) >= 1500


class Linear:
    """The linear-Gaussian fit, which is exact here. A third column narrows it by that factor."""

    def __init__(self, key, theta, x, prior, groups):
        self.prior, self.trained_on = prior, theta
        design = np.column_stack([x[:, :2], np.ones(len(x))])
        self.slopes = np.linalg.lstsq(design, theta)[0]
        self.sigma = (theta - design @ self.slopes).std(axis=0)
        self.sigma /= x[0, 2] if x.shape[1] > 2 else 1

    def mean(self, x):
        return x[..., :2] @ self.slopes[:2] + self.slopes[2]

    def log_prob(self, theta, x):
        return stats.norm.logpdf(theta, self.mean(x), self.sigma).sum(axis=-1)

    def sample_with_log_prob(self, key, x, n):
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        samples = rng.normal(self.mean(x)[:, None], self.sigma, (len(x), n, 2))
        return samples, self.log_prob(samples, x[:, None])


def narrowed(x, factor):
    return np.column_stack([x, np.full(len(x), factor)])


def compare(summaries, theta=THETA, prior=PRIOR, **options):
    options = {"held_out": TEST, "fit": Linear, "seeds": 1, "n_samples": 256} | options
    return jl.compare_summaries(KEY, theta, summaries, prior, **options)


def exact(theta, mean, variance, groups=None, fom=1.0):
    """The calibration of N(mean, variance), in closed form."""
    chi_squared = np.sum((theta - mean) ** 2, axis=1) / variance
    log_prob = -chi_squared / 2 - np.log(2 * np.pi * variance)
    error = standard_error(log_prob, np.arange(len(theta)) if groups is None else groups)
    unused, credibility = np.zeros(0), 1 - np.exp(-chi_squared / 2)
    rows = log_prob, credibility, unused, mean, unused, np.full(len(theta), fom / variance)
    log_prior = stats.norm.logpdf(theta).sum(axis=1).mean()
    return jl.Calibration(*rows, log_prob.mean(), error, log_prior, unused)


@pytest.fixture(scope="module")
def comparison():
    both = FIRST + SECOND
    return compare({"lossy": FIRST, "sufficient": both, "overconfident": narrowed(both, 1.25)})


def test_scores_and_gains_have_their_closed_forms(comparison):
    for name, precision in {"lossy": 2, "sufficient": 3}.items():
        scores = comparison[name]
        expected = np.log(precision / (2 * np.pi)) - 1
        assert scores.log_posterior.value == pytest.approx(expected, abs=0.06)
        assert scores.log_posterior.error == pytest.approx(2500**-0.5, rel=0.1)
        assert scores.median_fom.value == pytest.approx(precision, rel=0.06)
        assert scores.calibrated
        assert scores.allowed == (0.03, 0.03)
    gain = comparison.gain("sufficient")
    assert gain.value == pytest.approx(1.5, abs=3 * gain.error)
    assert gain.value * comparison.gain("lossy", "sufficient").value == pytest.approx(1)
    assert comparison.fom_ratio("sufficient").value == pytest.approx(1.5, rel=0.06)


def test_an_overconfident_summary_fails_and_is_never_best(comparison):
    scores, gain = comparison["overconfident"], comparison.gain("overconfident", "sufficient")
    assert gain.value == pytest.approx(1.25**2 * np.exp(1 - 1.25**2), abs=3 * gain.error)
    assert scores.coverage_68.value == pytest.approx(1 - 0.32**0.64, abs=0.03)
    assert comparison.fom_ratio("overconfident", "sufficient").value == pytest.approx(1.25**2)
    assert comparison.gain("overconfident").value > 1
    assert comparison.ranking == ["sufficient", "lossy", "overconfident"]
    assert comparison.best == "sufficient"
    lines = str(comparison).splitlines()[1:4]
    assert ["FAILED" in line for line in lines] == [False, False, True]
    assert lines[1].startswith("sufficient *")
    alone = jl.compare_calibrations({"only": comparison.calibrations["overconfident"]})
    assert alone.best is None


def test_the_numbers_are_json(comparison):
    results = json.loads(json.dumps(comparison.to_dict(), allow_nan=False))
    entry, gain = results["summaries"]["sufficient"], comparison.gain("sufficient")
    assert (results["best"], results["baseline"]) == ("sufficient", "lossy")
    assert (entry["gain"], entry["gain_error"], entry["gain_spread"]) == (
        gain.value,
        gain.error,
        None,
    )


def test_errors_match_the_scatter_of_test_sets_whose_rows_share_simulations():
    rng, groups, found, passes = np.random.default_rng(1), np.repeat(np.arange(100), 4), [], []
    for _ in range(300):
        theta = rng.normal(size=(100, 2))[groups]
        shared, own = rng.normal(size=(2, 100, 2))[:, groups], rng.normal(size=(2, 400, 2))
        first, second = theta + 0.9**0.5 * shared + 0.1**0.5 * own
        fom = np.exp(0.3 * first[:, 0])
        runs = {
            "lossy": exact(theta, first / 2, 1 / 2, groups),
            "sufficient": exact(theta, (first + second) / 3, 1 / 3, groups, fom),
        }
        result = jl.compare_calibrations(runs, groups)
        s = result["sufficient"]
        estimates = result.gain("sufficient"), s.log_posterior, s.coverage_68, s.median_fom
        found.append([(estimate.value, estimate.error) for estimate in estimates])
        passes.append(s.calibrated)
    values, errors = np.moveaxis(found, -1, 0)
    np.testing.assert_allclose(values.mean(0), [1.5, np.log(1.5 / np.pi) - 1, 0.68, 3], rtol=0.015)
    np.testing.assert_allclose(errors.mean(0), values.std(0), rtol=0.12)
    # Within 3 points, half of these exact posteriors would fail.
    assert np.mean(passes) > 0.96
    assert "With so few simulations" in str(result)
    with pytest.raises(ValueError, match="groups is needed"):
        jl.compare_calibrations(runs)


def test_seeds_give_the_median_and_the_spread():
    mean, variances = (FIRST + SECOND) / 3, np.array([1 / 3, 0.02, 0.345])
    seeds = [exact(THETA, mean, variance) for variance in variances]
    result = jl.compare_calibrations({"lossy": exact(THETA, FIRST / 2, 0.5), "seeds": seeds})
    scores, gain = result["seeds"], result.gain("seeds")
    assert scores.log_posterior.value == pytest.approx(seeds[2].log_posterior)
    assert scores.median_fom.value == pytest.approx(3)
    assert scores.median_fom.spread == pytest.approx(np.std(1 / variances, ddof=1))
    assert gain.value == pytest.approx(np.median(gain.seeds))
    assert scores.calibrated


def test_seeds_that_fail_in_opposite_ways_do_not_pass_together():
    seeds = [exact(THETA, (FIRST + SECOND) / 3, variance) for variance in (0.26, 0.44)]
    scores = jl.compare_calibrations({"seeds": seeds})["seeds"]
    assert abs(scores.coverage_68.value - 0.68) < 0.03
    assert not scores.calibrated


def test_a_truth_of_zero_density_ranks_last():
    good = exact(THETA, FIRST / 2, 0.5)
    bad = dataclasses.replace(good, log_prob=np.append(good.log_prob[1:], -np.inf))
    result = jl.compare_calibrations({"good": good, "bad": [bad, bad]})
    assert (result.best, result.gain("bad").value) == ("good", 0)
    assert result.to_dict()["summaries"]["bad"]["log_posterior"] is None


def test_no_simulation_that_trained_a_compressor_reaches_its_posterior():
    groups, trained = np.arange(ROWS) // 2, np.arange(1001)
    leaky = np.where(np.arange(ROWS)[:, None] < 1002, THETA, FIRST)
    summaries = {
        "fixed": FIRST,
        "whole": jl.LearntSummary([leaky, leaky], trained),
        "part": [jl.LearntSummary(leaky[1001:], np.arange(ROWS) < 1001)] * 2,
    }
    result = compare(summaries, groups=groups, seeds=2, held_out=None)
    test = result.held_out.rows
    assert test.min() >= 1002
    assert len(test) == pytest.approx(2998 / 5, abs=2)
    for name, first in {"fixed": 0, "whole": 1002, "part": 1002}.items():
        expected = THETA[np.setdiff1d(np.arange(first, ROWS), test)]
        np.testing.assert_allclose(result.posteriors[name][1].trained_on, expected, rtol=1e-6)
        assert result.gain(name).value == pytest.approx(1, abs=0.01)


def test_a_view_changes_the_fom_but_not_the_gain():
    centre, width = np.array([0.3, 0.8]), 0.01
    theta, prior = centre + width * THETA, dist.TruncatedNormal(centre, width, low=0.1, high=1.0)
    plain = compare({"lossy": FIRST, "sufficient": FIRST + SECOND}, theta, prior)
    viewed = plain.rescore(KEY, view=InS8, n_samples=256)
    assert viewed.gain("sufficient").value == pytest.approx(plain.gain("sufficient").value, 1e-4)
    before, after = (c.calibrations["lossy"][0] for c in (plain, viewed))
    np.testing.assert_allclose(after.mean, to_s8(before.mean), atol=0.004)
    jacobian = np.sqrt(theta[TEST, 0] / 0.3)
    np.testing.assert_allclose(after.log_prob, before.log_prob - np.log(jacobian), atol=1e-3)


def test_a_marginal_is_scored_in_place_of_the_whole():
    summaries = {"lossy": FIRST, "sufficient": FIRST + SECOND}
    result = compare(summaries, marginal=[1], held_out=np.arange(3400, ROWS))
    gain = result.gain("sufficient")
    assert result["lossy"].median_fom.value == pytest.approx(2**0.5, rel=0.04)
    assert gain.value == pytest.approx(1.5**0.5, abs=3 * gain.error)


@pytest.mark.parametrize(
    ("summary", "options", "message"),
    [
        (FIRST[1:], {}, "3999 rows"),
        ([FIRST, FIRST], {"seeds": 3}, "2 arrays, but seeds is 3"),
        (np.where(TEST[:, None], np.nan, FIRST), {}, "held-out part of 'x' holds NaN"),
        (jl.LearntSummary(FIRST, np.arange(1501)), {}, "was trained on"),
        (jl.LearntSummary(FIRST, ~TEST), {}, "no rows of 'x' are left"),
        (FIRST, {"groups": np.arange(ROWS) // 7}, "splits a simulation"),
        (FIRST, {"held_out": TEST.astype(int)}, "must be boolean"),
        (FIRST, {"held_out": 500}, "must list indices"),
        (FIRST, {"held_out": [ROWS]}, "must index the 4000 rows"),
        (FIRST, {"held_out": np.arange(39)}, "at least 40"),
        (FIRST, {"held_out": THETA[:, 0] > 0}, "does not follow the prior"),
        (FIRST, {"baseline": "y"}, "baseline must be one of"),
        (FIRST, {"view": InS8, "marginal": [0]}, "not both"),
        (FIRST, {"tolerance": 3}, "fraction"),
    ],
)
def test_bad_input_raises(summary, options, message):
    with pytest.raises(ValueError, match=message):
        compare({"x": summary}, **options)


def test_calibrations_of_other_test_sets_are_refused():
    one, other = (exact(THETA[rows], FIRST[rows] / 2, 0.5) for rows in (np.s_[:99], np.s_[-99:]))
    with pytest.raises(ValueError, match="differ in their test rows"):
        jl.compare_calibrations({"one": one, "other": other})
    with pytest.raises(ValueError, match="equally many"):
        jl.compare_calibrations({"one": [one] * 2, "other": [one] * 3})
    with pytest.raises(ValueError, match="needs the posteriors"):
        jl.compare_calibrations({"one": one}).rescore(KEY)


def test_test_sets_of_one_size_and_one_mean_prior_are_told_apart():
    posterior, rows = Linear(KEY, THETA, FIRST, PRIOR, None), (THETA[:99], FIRST[:99])
    one = jl.calibrate(KEY, posterior, *rows, 256)
    for theta, x in [(-a for a in rows), (a[::-1] for a in rows)]:
        other = jl.calibrate(KEY, posterior, theta, x, 256)
        assert other.log_prior == pytest.approx(one.log_prior)
        with pytest.raises(ValueError, match="differ in their test rows"):
            jl.compare_calibrations({"one": one, "other": other})
    same = jl.calibrate(KEY, posterior, np.float32(rows[0]), SECOND[:99], 256)
    assert len(jl.compare_calibrations({"one": one, "same": same}).groups) == 99


def test_a_small_suite_is_tested_on_forty_of_its_runs():
    groups = np.repeat(np.arange(200), 8)
    learnt = jl.LearntSummary(FIRST[groups], groups < 80)
    result = compare({"learnt": learnt}, THETA[groups], held_out=None)
    assert len(set(groups[result.held_out.rows])) == 40
    assert len(result.posteriors["learnt"][0].trained_on) == 80 * 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fit", "rows"), [(jl.fit_npe, 1000), (partial(jl.fit_nle, members=[(2, 16)], bins=0), 256)]
)
def test_neural_posteriors_reach_the_exact_gain(fit, rows):
    summaries = {"lossy": FIRST, "sufficient": FIRST + SECOND}
    result = compare(summaries, fit=fit, seeds=2, held_out=np.arange(ROWS - rows, ROWS))
    gain = result.gain("sufficient")
    assert gain.value == pytest.approx(1.5, abs=3 * gain.error)
    assert 0 < gain.spread < 0.05
    assert result.best == "sufficient"
