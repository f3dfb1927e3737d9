"""Importance sampling of targets whose integrals and moments have closed forms."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import logsumexp

from benchmarks import sbibm
from benchmarks.reference.likelihoods import slcp_log_evidence
from jaxlens.inference import Prior, importance


def run(log_density, dimensions=3, chunks=4):
    """The evidence and samples for a target in the box from -1 to 1."""
    prior = Prior.from_numpyro(dist.Uniform(-np.ones(dimensions), np.ones(dimensions)))

    def target(theta):
        return np.float32(log_density(np.asarray(theta, float)))

    nodes = importance.standard_nodes(dimensions, np.dtype("float32"))
    found = importance.integrate(target, prior, nodes, traced=False)
    arguments = target, prior, found.proposal, importance.CHUNK, False
    draws = [importance.resample(jax.random.key(0), k, *arguments)[0] for k in range(chunks)]
    return found, np.concatenate(draws)


def gaussian(rng, width, dimensions=3, elongation=3):
    axes = stats.ortho_group.rvs(dimensions, random_state=rng)
    covariance = axes * (width * np.geomspace(1, 1 / elongation, dimensions)) ** 2 @ axes.T
    return stats.multivariate_normal(rng.uniform(-1, 1, dimensions) * (1 - 5 * width), covariance)


@pytest.mark.parametrize("seed", range(4))
def test_gaussians_cut_by_the_edges(seed):
    centre, width = np.random.default_rng(seed).uniform(-1.2, 1.2, 3), np.array([0.1, 0.05, 1])
    centre[1] = -1.1
    found, samples = run(lambda theta: stats.norm.logpdf(theta, centre, width).sum(axis=1))
    limits = (-1 - centre) / width, (1 - centre) / width
    mass = stats.norm.sf(limits[0]) - stats.norm.sf(limits[1])
    assert found.log_value == pytest.approx(np.log(mass).sum(), abs=0.01)
    quantiles = stats.truncnorm.cdf(samples, *limits, centre, width)
    assert stats.kstest(quantiles, "uniform").statistic.max() < 0.045
    assert len(np.unique(samples, axis=0)) > 0.97 * len(samples)


def test_a_normal_prior_on_a_tiny_parameter():
    centre, width = np.array([2e-9, 0, 0]), np.array([2e-10, 1, 1e6])
    prior = Prior.from_numpyro(dist.Normal(centre, width))

    def target(theta):
        return np.float32(stats.norm.logpdf(theta, centre + width, width / 10).sum(axis=1))

    nodes = importance.standard_nodes(3, np.dtype("float32"))
    found = importance.integrate(target, prior, nodes, traced=False, retry=False)
    assert found.error < 0.015
    assert found.log_value == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("shares", "width"), [([0.8, 0.2], 0.003), ([0.1, 0.2, 0.3, 0.4], 0.03)], ids=["two", "four"]
)
def test_every_narrow_mode_gets_its_share(shares, width, seed):
    rng = np.random.default_rng(seed)
    modes = [gaussian(rng, width) for _ in shares]

    def parts(theta):
        return np.array([mode.logpdf(theta) for mode in modes]) + np.log(shares)[:, None]

    found, samples = run(lambda theta: logsumexp(parts(theta), axis=0))
    assert found.log_value == pytest.approx(0, abs=0.015)
    np.testing.assert_allclose(np.bincount(parts(samples).argmax(0)) / 2048, shares, atol=0.04)


@pytest.mark.parametrize("dimensions", [3, pytest.param(2, marks=pytest.mark.slow)])
def test_two_moons(dimensions):
    def coordinates(theta):
        return abs(theta[:, 0] + theta[:, 1]) / 2**0.5 - 0.25, (theta[:, 0] - theta[:, 1]) / 2**0.5

    def log_density(theta):
        u, v = coordinates(theta)
        radius = np.hypot(u, v)
        return np.where(u > 0, stats.norm.logpdf(radius, 0.1, 0.01) - np.log(radius), -np.inf)

    found, samples = run(log_density, dimensions)
    assert found.log_value == pytest.approx(np.log(np.pi * 2 ** (dimensions - 1)), abs=0.02)
    u, v = coordinates(samples)
    assert np.mean(samples[:, 0] + samples[:, 1] > 0) == pytest.approx(0.5, abs=0.04)
    assert stats.kstest(np.hypot(u, v), stats.norm(0.1, 0.01).cdf).statistic < 0.045
    assert stats.kstest(np.arctan2(v, u) / np.pi + 0.5, "uniform").statistic < 0.045


def test_four_thin_curved_funnels():
    """A few clusters cannot follow these. Each is Gaussian in curved coordinates."""

    def white(theta):
        length, width = np.log(abs(theta[:, 1]) / 0.2) / 0.35, theta[:, 1] ** 4
        bend = (abs(theta[:, 2]) - 0.5 - 0.2 * np.sin(length)) / 0.02
        return np.array([(theta[:, 0] - theta[:, 2] ** 2 / 2) / width, length, bend])

    def log_density(theta):
        shares = np.where(theta[:, 1] > 0, 0.7, 0.3) / 2
        volume = 0.35 * 0.02 * abs(theta[:, 1]) ** 5 + 1e-300
        return stats.norm.logpdf(white(theta).clip(-1e9, 1e9)).sum(axis=0) + np.log(shares / volume)

    found, samples = run(log_density)
    assert len(found.proposal.shares) > 11
    assert found.log_value == pytest.approx(0, abs=0.03)
    shares = np.bincount((samples[:, 1:] > 0) @ [2, 1]) / len(samples)
    np.testing.assert_allclose(shares, [0.15, 0.15, 0.35, 0.35], atol=0.03)
    assert stats.kstest(white(samples).T, "norm").statistic.max() < 0.045


@pytest.mark.slow
def test_slcp_has_its_evidence_and_four_equal_modes():
    x = np.array([0.52, -1.1, 0.31, -0.75, 0.66, -1.29, 0.45, -0.96])
    found, samples = sbibm.sample_exact_slcp(x, chunks=8)
    assert len(found.proposal.shares) > 11
    assert found.log_value == pytest.approx(slcp_log_evidence(x), abs=0.03)
    np.testing.assert_allclose(sbibm.mode_shares(samples), 0.25, atol=0.025)
    assert len(np.unique(samples, axis=0)) > 0.97 * len(samples)


@pytest.mark.slow
def test_slcp_matches_its_reference_samples(data_dir):
    files = "observation.csv", "reference_posterior_samples.csv.bz2"
    for x, exact in zip(*(sbibm.read("slcp", file) for file in files), strict=True):
        _, samples = sbibm.sample_exact_slcp(x, chunks=20)
        assert stats.ks_2samp(samples, exact).statistic.max() < 0.03


@pytest.mark.slow
def test_a_target_that_cannot_be_resolved_ends_with_a_large_error():
    found, _ = run(lambda theta: -1e8 * np.sin(1e4 * theta.sum(axis=1)) ** 2, chunks=1)
    assert found.error > 0.05


@pytest.mark.slow
def test_sixteen_parameters():
    exact = gaussian(np.random.default_rng(0), 0.15, 16, elongation=30)
    found, samples = run(exact.logpdf, 16)
    assert found.log_value == pytest.approx(0, abs=0.01)
    white = np.linalg.solve(np.linalg.cholesky(exact.cov), (samples - exact.mean).T)
    np.testing.assert_allclose(np.cov(white), np.eye(16), atol=0.12)
