"""Limits, blinding, exports and figures of one posterior's samples."""

import pickle

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from benchmarks.reference import validation as toy
from jaxlens import plot
from jaxlens.inference.nuts import Chains
from jaxlens.validation import Interval, blind, credible_intervals, to_arviz, to_getdist
from jaxlens.validation.intervals import marginal_density

RNG = np.random.default_rng(0)
SAMPLES = toy.EdgedGaussian().sample(jax.random.key(0), np.array([0.25, 0.7, -1.0]), 8000)
CHAINS = Chains(SAMPLES.reshape(4, -1, 3), np.ones(3), np.ones(3), np.array(0), np.array(True))
FIDUCIAL = [0.3, 0.8, -0.7]
#: Between 0 and 1: symmetric, skewed, against each edge, near one, flat, and with two modes.
SHAPES = np.column_stack(
    [
        *(RNG.beta(a, b, 20000) for a, b in [(30, 30), (3, 12), (1, 5), (4, 1)]),
        stats.truncnorm.rvs(-1.5, 8.5, 0.15, 0.1, 20000, random_state=RNG),
        RNG.uniform(size=20000),
        RNG.normal(RNG.choice([0.3, 0.6], 20000), 0.04),
    ]
)


@pytest.mark.parametrize(("index", "level"), [(0, 0.68), (1, 0.95)])
def test_limits_agree_with_getdist(index, level):
    pytest.importorskip("getdist")
    names = list("abcdefg")
    theirs = to_getdist(SHAPES, names, dist.Uniform(0, 1).expand([7])).getMargeStats()
    kinds = set()
    for name, ours in zip(names, credible_intervals(SHAPES, level), strict=True):
        limit = theirs.parWithName(name).limits[index]
        kinds.add(limit.limitTag())
        assert (ours.lower is None, ours.upper is None) == toy.GETDIST_OPEN_ENDS[limit.limitTag()]
        for end, expected in [(ours.lower, limit.lower), (ours.upper, limit.upper)]:
            assert end is None or end == pytest.approx(expected, abs=0.04 * ours.sigma)
    assert len(kinds) == 4


def test_limits_of_closed_forms():
    quantiles = (np.arange(20000) + 0.5) / 20000
    samples = np.column_stack([stats.gamma.ppf(quantiles, 3), stats.halfnorm.ppf(quantiles)])
    skewed, edged = credible_intervals(samples)
    assert np.ptp(stats.gamma.cdf([skewed.lower, skewed.upper], 3)) == pytest.approx(0.68, abs=0.01)
    assert np.ptp(stats.gamma.pdf([skewed.lower, skewed.upper], 3)) < 0.008
    assert (edged.lower, edged.upper) == (None, pytest.approx(0.9945, abs=1e-3))


def test_intervals_print_as_in_a_table():
    assert str(Interval(0.352, 0.045, 0.299, 0.387)) == "0.352 +0.035 -0.053"
    assert str(Interval(-0.7, 0.15, None, -0.661)) == "< -0.66"
    assert str(Interval(300.0, 150.0, 200.4, None)) == "> 200"
    assert str(Interval(0.5, 0.3, None, None)) == "unconstrained"


def test_densities_keep_their_height_at_an_edge():
    even = stats.qmc.Sobol(2, scramble=False).random(2**15) + 2.0**-16
    points = np.column_stack([stats.norm.ppf(even[:, 0]), stats.expon.ppf(even[:, 1])])
    (grid,), density = marginal_density(points[:, 1:])
    np.testing.assert_allclose(density, np.exp(-grid), atol=0.01)
    (across, up), density = marginal_density(points)
    np.testing.assert_allclose(density, np.outer(stats.norm.pdf(across), np.exp(-up)), atol=0.01)


def test_contours_hold_their_mass_and_reach_the_edge():
    figure = plot.corner({"a": SAMPLES, "b": CHAINS}, toy.NAMES, truth=[0.25, 0.7, -1])
    lines = next(c for c in figure.axes[6].collections if not c.filled)
    for path, mass in zip(lines.get_paths(), (0.95, 0.68), strict=True):
        assert path.vertices[:, 1].min() == pytest.approx(-1, abs=1e-3)
        assert path.contains_points(SAMPLES[:, [0, 2]]).mean() == pytest.approx(mass, abs=0.015)
    grid, density = plot.marginals({"a": SAMPLES[:, 2:]}, ["w"]).axes[0].lines[0].get_data()
    assert np.trapezoid(density, grid) == pytest.approx(1)
    assert density[0] > 0.9 * density.max()


def test_blinding_is_a_shift_that_leaves_no_edge():
    hidden = blind(SAMPLES, FIDUCIAL, toy.PRIOR)
    assert hidden.unblind() is SAMPLES
    np.testing.assert_allclose(np.mean(hidden, axis=0), FIDUCIAL)
    assert np.ptp(hidden.samples[:, :2] - SAMPLES[:, :2], axis=0).max() < 1e-12
    np.testing.assert_allclose(hidden.samples.std(axis=0), SAMPLES.std(axis=0))
    assert stats.normaltest(hidden.samples[:, 2]).pvalue > 0.5
    assert credible_intervals(SAMPLES)[2].lower is None
    assert credible_intervals(hidden)[2].lower is not None
    assert blind(CHAINS, FIDUCIAL, toy.PRIOR).samples.shape == CHAINS.samples.shape
    assert credible_intervals(blind(CHAINS, FIDUCIAL, toy.PRIOR))[2].lower is not None


def test_nothing_shown_depends_on_the_location():
    both = [blind(SAMPLES + np.array([d, -d, 0]), FIDUCIAL, toy.PRIOR) for d in (0, 0.1)]
    assert repr(both[0]) == str(both[1]) == "Blinded(shape=(8000, 3))"
    np.testing.assert_allclose(*both, atol=1e-12)
    limits = [[ax.get_xlim() for ax in plot.marginals({"": b}, toy.NAMES).axes] for b in both]
    np.testing.assert_allclose(*limits)
    with pytest.raises(TypeError, match="real samples"):
        pickle.dumps(both[0])


def test_export_to_getdist():
    pytest.importorskip("getdist")
    exported = to_getdist(CHAINS, toy.NAMES, toy.PRIOR, label="toy")
    np.testing.assert_array_equal(exported.samples, SAMPLES)
    assert list(exported.chain_offsets) == [0, 2000, 4000, 6000, 8000]
    assert exported.getInlineLatex("w") == f"w < {credible_intervals(CHAINS)[2].upper:.3f}"
    assert (exported.getLower("w"), exported.getLower("S8")) == (-1, None)
    assert (exported.label, exported.parLabel("S8")) == ("toy", "S_8")
    hidden = to_getdist(blind(SAMPLES, FIDUCIAL, toy.PRIOR), toy.NAMES, toy.PRIOR)
    np.testing.assert_allclose(hidden.getMeans(), FIDUCIAL)
    assert hidden.getLower("w") is None
    with pytest.raises(ValueError, match="outside the prior"):
        to_getdist(SAMPLES[:, ::-1], toy.NAMES, toy.PRIOR)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_export_to_arviz():
    arviz = pytest.importorskip("arviz")
    exported = to_arviz(CHAINS, toy.NAMES)
    assert dict(exported.sizes) == {"chain": 4, "draw": 2000}
    np.testing.assert_array_equal(exported["S8"], CHAINS.samples[..., 1])
    assert float(arviz.rhat(exported)["w"]) < 1.01
    hidden = to_arviz(blind(SAMPLES, FIDUCIAL, toy.PRIOR), toy.NAMES)
    assert float(hidden["w"].mean()) == pytest.approx(-0.7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: credible_intervals(SAMPLES, 68), "level"),
        (lambda: credible_intervals(SAMPLES.T), "samples must be"),
        (lambda: credible_intervals(SAMPLES[:50]), "at least 100"),
        (lambda: credible_intervals(SAMPLES * [1, 0, 1]), "never varies"),
        (lambda: credible_intervals(CHAINS.samples[None]), "one observation"),
        (lambda: credible_intervals(CHAINS.samples), "one observation"),
        (lambda: blind(CHAINS.samples, FIDUCIAL, toy.PRIOR), "one observation"),
        (lambda: blind(SAMPLES, [0.3], toy.PRIOR), "fiducial"),
        (lambda: blind(SAMPLES, FIDUCIAL, dist.Normal()), "prior must"),
        (lambda: blind(blind(SAMPLES, FIDUCIAL, toy.PRIOR), FIDUCIAL, toy.PRIOR), "already"),
        (lambda: plot.corner({"a": SAMPLES}, ["a", "b"]), "names must"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
