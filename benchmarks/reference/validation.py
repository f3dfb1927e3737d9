"""A posterior with a hard edge and closed-form marginals, and TARP by loops."""

import jax
import numpy as np
import numpyro.distributions as dist
from scipy import stats

from jaxlens.inference import Prior

NAMES = ("Omega_m", "S8", "w")
EDGES = np.array([-1.0, -1 / 3])
CENTRE, SPREAD = np.array([0.3, 0.8]), np.array([0.1, 0.15])
SIGMA = np.array([0.03, 0.02, 0.2])
NOISE = np.outer(SIGMA, SIGMA) * np.array([[1, -0.5, 0.8], [-0.5, 1, -0.3], [0.8, -0.3, 1]])
PRIOR = Prior.from_numpyro([dist.Normal(CENTRE, SPREAD), dist.Uniform(*EDGES)])
#: Whether the lower and the upper limit are missing, for each of GetDist's tags.
GETDIST_OPEN_ENDS = {
    "two": (False, False),
    ">": (True, False),
    "<": (False, True),
    "none": (True, True),
}


def simulate(rng, simulations, repeats=1, shared=0.0):
    """theta, x = theta + noise, and groups. A simulation's rows share that much variance."""
    groups = np.repeat(np.arange(simulations), repeats)
    theta = np.column_stack(
        [rng.normal(CENTRE, SPREAD, (simulations, 2)), rng.uniform(*EDGES, simulations)]
    )[groups]
    common, own = rng.multivariate_normal(np.zeros(3), NOISE, (2, len(groups)))
    return theta, theta + shared**0.5 * common[groups] + (1 - shared) ** 0.5 * own, groups


class EdgedGaussian:
    """The exact posterior of `simulate`, unless its width is scaled or its data are offset."""

    prior = PRIOR

    def __init__(self, width=1.0, offset=0.0):
        precision = np.diag([*SPREAD**-2, 0])
        covariance = np.linalg.inv(np.linalg.inv(NOISE) + precision)
        self.gain = covariance @ np.linalg.inv(NOISE)
        self.origin = covariance @ precision @ [*CENTRE, 0] + self.gain @ (offset * SIGMA)
        self.covariance = width**2 * covariance

    def peak(self, x):
        return self.origin + np.asarray(x, float) @ self.gain.T

    def sample(self, key, x, n):
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        peak, c = self.peak(x)[..., None, :], self.covariance
        shape, sigma = (*peak.shape[:-2], n), c[2, 2] ** 0.5
        low, high = (stats.norm.cdf(edge, peak[..., 2], sigma) for edge in EDGES)
        w = stats.norm.ppf(rng.uniform(low, high, shape))[..., None] * sigma
        slope = c[:2, 2] / c[2, 2]
        rest = rng.multivariate_normal([0, 0], c[:2, :2] - np.outer(slope, c[2, :2]), shape)
        return peak + np.concatenate([rest + w * slope, w], axis=-1)

    def sample_with_log_prob(self, key, x, n):
        samples = self.sample(key, x, n)
        return samples, self.log_prob(samples, x[..., None, :])

    def log_prob(self, theta, x, keep=(0, 1, 2)):
        """The marginal of the parameters in `keep`, which are the columns of `theta`."""
        keep, peak, c = list(keep), self.peak(x), self.covariance
        offsets, block = theta - peak[..., keep], c[np.ix_(keep, keep)]
        white = offsets @ np.linalg.inv(np.linalg.cholesky(block)).T
        density = -((white**2).sum(-1) + np.linalg.slogdet(2 * np.pi * block)[1]) / 2
        density -= _log_mass(peak[..., 2], c[2, 2])
        if 2 in keep:
            w = theta[..., keep.index(2)]
            return np.where((w >= EDGES[0] - 1e-7) & (w <= EDGES[1] + 1e-7), density, -np.inf)
        slope = np.linalg.solve(block, c[keep, 2])
        return density + _log_mass(peak[..., 2] + offsets @ slope, c[2, 2] - slope @ c[keep, 2])


def _log_mass(mean, variance):
    """The log probability that a normal lies between the edges."""
    distance, half = abs(mean - EDGES.mean()), np.ptp(EDGES) / 2
    near, far = (stats.norm.logsf(distance + s * half, scale=variance**0.5) for s in (-1, 1))
    return near + np.log1p(-np.exp(far - near))


def tarp_credibility(theta, samples, references):
    scale = theta.max(axis=0) - theta.min(axis=0)
    return np.array(
        [
            np.mean(
                np.linalg.norm((drawn - point) / scale, axis=1)
                < np.linalg.norm((truth - point) / scale)
            )
            for truth, drawn, point in zip(theta, samples, references, strict=True)
        ]
    )
