"""The density of a subset of the parameters, for `calibrate`."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import require
from jaxlens.inference.prior import Prior, unbound
from jaxlens.inference.prior_mixture import log_excess


def as_subset(name: str, indices: Sequence[int] | np.ndarray, dimensions: int) -> list[int]:
    """Check the indices of some of the parameters."""
    array = np.asarray(indices)
    require(
        array.ndim == 1
        and array.dtype.kind in "iu"
        and 0 < len(set(array)) == len(array)
        and set(array) <= set(range(dimensions)),
        f"{name} must hold distinct indices from 0 to {dimensions - 1}, not {indices}",
    )
    return array.tolist()


def quadrature(
    theta: np.ndarray, keep: list[int], mean: np.ndarray, covariance: np.ndarray, prior: Prior
) -> tuple[np.ndarray, np.ndarray]:
    """Nodes that integrate a density over the parameters not in `keep`, at each row of `theta`.

    Each dropped parameter in turn follows a Cauchy distribution, cut to the prior's edges
    and placed by regression on the earlier ones. Its tails reach whatever the density's
    `mean` and `covariance` misjudge.

    Returns:
        The nodes, (row, node, parameter), and their log weights, (row, node).
    """
    from scipy.stats import qmc

    dropped = [k for k in range(theta.shape[1]) if k not in keep]
    order, kept = keep + dropped, len(keep)
    count = 4 ** min(2 + len(dropped), 5) if dropped else 1
    uniform = qmc.Sobol(len(dropped), scramble=False).random(count) + 0.5 / count
    # A sampler that has collapsed is to be scored, not to stop the test.
    floor = 1e-5 * covariance + (1e-7 * mean[:, None].astype(float)) ** 2 + 1e-100
    root = np.linalg.cholesky((covariance + floor * np.eye(len(order)))[:, order][:, :, order])
    white = np.zeros((len(theta), count, len(order)))
    offsets = (theta - mean)[:, keep, None]
    white[..., :kept] = np.linalg.solve(root[:, :kept, :kept], offsets).swapaxes(1, 2)
    nodes = np.repeat(theta[:, None], count, axis=1)
    log_weights = np.full((len(theta), count), -np.log(count))
    for step, (k, position) in enumerate(zip(dropped, uniform.T, strict=True), kept):
        low, high, scale = float(prior.low[k]), float(prior.high[k]), root[:, step, step, None]
        expected = mean[:, k, None] + (white * root[:, None, step]).sum(axis=-1)
        centre = np.clip(expected, low, high)
        start, end = np.arctan((low - centre) / scale), np.arctan((high - centre) / scale)
        deviate = np.tan(start + (end - start) * position)
        nodes[..., k] = centre + scale * deviate
        white[..., step] = (centre - expected) / scale + deviate
        log_weights += np.log(scale * (end - start) * (1 + deviate**2))
    return nodes, log_weights


def marginal_log_prior(theta: np.ndarray, keep: list[int], prior: Prior) -> np.ndarray:
    """The log prior density of the parameters in `keep`, at each row of `theta`."""
    from scipy.special import logsumexp

    if prior.mixture is not None:
        excess = log_excess(prior.mixture.select(keep), np.asarray(unbound(prior, theta))[:, keep])
        return marginal_log_prior(theta, keep, replace(prior, mixture=None)) + np.asarray(excess)
    low, high, centre, whitening = (
        np.asarray(a, float) for a in (prior.low, prior.high, prior.centre, prior.whitening)
    )
    covariance = np.linalg.inv(whitening.T @ whitening + np.diag(4 / (high - low) ** 2))
    nodes, log_weights = quadrature(theta, keep, centre[None], covariance[None], prior)
    return logsumexp(np.asarray(prior.log_prob(nodes)) + log_weights, axis=1)


@jax.jit
def kernel_densities(theta: Array, samples: Array) -> Array:
    """Relative densities of each truth and then of its samples, (row, 1 + sample).

    The truth is treated as one more sample. So its rank is exactly uniform under a
    calibrated posterior, however the kernel blurs the density.
    """
    points = jnp.concatenate([theta[:, None], samples], axis=1)
    count, dimensions = points.shape[1:]
    width = count ** (-1 / (dimensions + 4))
    centred = points - points.mean(axis=1, keepdims=True)
    root = jnp.linalg.qr(centred, mode="r")
    white = jax.lax.linalg.triangular_solve(root, centred) * (count / 2) ** 0.5 / width
    squares = sum((axis[:, None] - axis[..., None]) ** 2 for axis in jnp.moveaxis(white, -1, 0))
    # A point does not count itself, nor the copies that resampling or a chain makes of it.
    sums = jnp.where(squares > 1e-10, jnp.exp(-jnp.minimum(squares, 60)), 0).sum(axis=-1)
    # Points with no neighbours are ranked by their distance from the mean.
    sums += 1e-15 / (1 + (white**2).sum(axis=-1))
    # The part of each kernel within the points' range, which ends at any hard edge.
    scaled = centred / (width * 2**0.5 * centred.std(axis=1, keepdims=True))
    inside = jax.lax.erf(scaled.max(axis=1, keepdims=True) - scaled)
    inside += jax.lax.erf(scaled - scaled.min(axis=1, keepdims=True))
    return sums / inside.prod(axis=-1)
