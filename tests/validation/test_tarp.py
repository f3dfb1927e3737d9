import jax
import numpy as np
import pytest
from scipy import stats

from benchmarks.reference import validation as toy
from jaxlens.validation import tarp_coverage

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
THETA, X, _ = toy.simulate(RNG, 600)
SAMPLES = toy.EdgedGaussian().sample(KEY, X, 100)
RANDOM = toy.simulate(RNG, 600)[0]


def test_agrees_with_the_tarp_package():
    tarp = pytest.importorskip("tarp")
    samples = toy.EdgedGaussian(0.5).sample(KEY, X, 100)
    unit = (RANDOM - THETA.min(axis=0)) / np.ptp(THETA, axis=0)
    expected, levels = tarp.get_tarp_coverage(samples.swapaxes(0, 1), THETA, unit, norm=True)
    ours = tarp_coverage(KEY, THETA, samples, references=RANDOM)
    np.testing.assert_allclose(ours.coverage(levels), expected, atol=1e-12)

    ours = tarp_coverage(KEY, THETA, samples, X)
    scaled = (array / ours.scale for array in (samples.swapaxes(0, 1), THETA, ours.references))
    expected, levels = tarp.get_tarp_coverage(*scaled)
    np.testing.assert_allclose(ours.coverage(levels), expected, atol=1e-12)


def test_agrees_with_loops():
    result = tarp_coverage(KEY, THETA, SAMPLES, references=RANDOM)
    np.testing.assert_array_equal(result.credibility, toy.tarp_credibility(THETA, SAMPLES, RANDOM))


@pytest.mark.parametrize("factor", [100.0, np.array([1e-6, 1e3, -2])])
def test_units_do_not_matter(factor):
    theta, samples, points = (factor * (a + 0.5) for a in (THETA, SAMPLES, RANDOM))
    plain = tarp_coverage(KEY, THETA, SAMPLES, references=RANDOM)
    scaled = tarp_coverage(KEY, theta, samples, references=points)
    np.testing.assert_allclose(scaled.credibility, plain.credibility, atol=0.011)
    plain = tarp_coverage(KEY, THETA, SAMPLES, X)
    theta, samples = (abs(factor) * (a + 0.5) for a in (THETA, SAMPLES))
    scaled = tarp_coverage(KEY, theta, samples, 7 * X - 3)
    np.testing.assert_allclose(scaled.credibility, plain.credibility, atol=0.021)


def test_half_the_width_covers_38_percent_at_68():
    x = RNG.normal(size=(4000, 1))
    samples = RNG.normal(x[:, None], 0.5, (4000, 200, 1))
    result = tarp_coverage(KEY, RNG.normal(x), samples, references=x)
    assert result.coverage(0.683) == pytest.approx(0.383, abs=0.02)
    assert result.deviation > result.limit
    assert not result.passed


def test_the_prior_fails_unless_the_references_ignore_the_data():
    samples = toy.simulate(RNG, 60000)[0].reshape(600, 100, 3)
    assert tarp_coverage(KEY, THETA, samples, references=RANDOM).passed
    result = tarp_coverage(KEY, THETA, samples, X)
    assert result.deviation > 0.6
    assert result.p_value == 0.001


def test_an_error_in_the_best_measured_parameter_shows():
    mean = SAMPLES.mean(axis=1, keepdims=True)
    assert tarp_coverage(KEY, THETA, SAMPLES, X).passed
    assert not tarp_coverage(KEY, THETA, mean + (SAMPLES - mean) * [1, 0.4, 1], X).passed


def test_references_do_not_learn_the_truth_from_rows_of_its_simulation():
    groups = np.repeat(np.arange(40), 5)
    theta, useless = RNG.normal(size=(40, 2))[groups], RNG.normal(size=(40, 60))[groups]
    samples = RNG.normal(size=(200, 100, 2))
    assert tarp_coverage(KEY, theta, samples, useless, groups=groups).passed
    assert tarp_coverage(KEY, theta, samples, useless).passed
    assert not tarp_coverage(KEY, theta, samples, useless, groups=np.arange(200)).passed


def test_p_values_are_uniform_when_rows_share_simulations():
    rng, groups = np.random.default_rng(1), np.repeat(np.arange(50), 4)
    p_values = []
    for key in jax.random.split(KEY, 300):
        theta, samples = rng.normal(size=(50, 1))[groups], rng.normal(size=(200, 10, 1))
        test = tarp_coverage(key, theta, samples, references=0 * theta, groups=groups)
        p_values.append(test.p_value)
    assert np.sum(np.array(p_values) <= 0.01) <= 8
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": None}, "give either"),
        ({"references": RANDOM}, "give either"),
        ({"x": None, "references": RANDOM[:, :2]}, "references must"),
        ({"x": X[1:]}, "equally many rows"),
        ({"samples": SAMPLES.swapaxes(0, 1)}, "samples must have shape"),
        ({"samples": SAMPLES * np.nan}, "samples holds NaN"),
        ({"theta": THETA * [1, 1, 0]}, "never varies"),
        ({"groups": np.arange(600) % 39}, "at least 40 simulations"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        tarp_coverage(KEY, **{"theta": THETA, "samples": SAMPLES, "x": X} | change)
