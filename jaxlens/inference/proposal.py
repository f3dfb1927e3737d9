"""The proposal of importance sampling: a mixture of Student-t distributions, and its fit."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import logsumexp, softmax
from jaxtyping import Array

#: This many clusters start far apart.
_SCOUTS = 8


class Mixture(NamedTuple):
    """The share, centre and Cholesky factor of each component of a proposal."""

    shares: Any
    centres: Any
    roots: Any


def degrees_of_freedom(dimensions: int) -> int:
    """Tails as heavy as costs a Gaussian target little."""
    return 4 + 2 * dimensions


def _whitened(mixture: Mixture, points: Array) -> Array:
    """In each component's own coordinates: (component, parameter, node)."""
    identity = jnp.broadcast_to(jnp.eye(points.shape[1], dtype=points.dtype), mixture.roots.shape)
    inverses = jax.lax.linalg.triangular_solve(mixture.roots, identity, left_side=True, lower=True)
    return jnp.matmul(inverses, points.T[None] - mixture.centres[..., None], precision="highest")


def log_components(mixture: Mixture, points: Array) -> Array:
    """Each component's share times its density: (component, node)."""
    size, freedom = points.shape[1], degrees_of_freedom(points.shape[1])
    constant = math.lgamma((freedom + size) / 2) - math.lgamma(freedom / 2)
    constant -= size / 2 * math.log(freedom * math.pi)
    heights = jnp.log(mixture.shares) - jnp.log(jnp.diagonal(mixture.roots, 0, 1, 2)).sum(axis=1)
    distances = (_whitened(mixture, points) ** 2).sum(axis=1)
    return constant + heights[:, None] - (freedom + size) / 2 * jnp.log(1 + distances / freedom)


def _fit_clusters(points: Array, masses: Array, guess: Any, floor: Array) -> Mixture:
    """Moments of points with masses (cluster, node); a guessed covariance counts as a few more."""
    size, masses = points.shape[1], masses + 1e-12
    shares = masses.sum(axis=1)
    centres = jnp.matmul(masses, points, precision="highest") / shares[:, None]
    offsets = points.T[None] - centres[..., None]
    scatter = jnp.einsum("kin,kjn->kij", offsets * masses[:, None], offsets, precision="highest")
    borrowed = ((size + 1) * (masses**2).sum(axis=1) / shares)[:, None, None]
    covariances = (scatter + borrowed * guess) / (shares[:, None, None] + borrowed)
    identity = jnp.eye(size, dtype=points.dtype)[None]
    covariances += identity * (1e-5 * covariances + floor)
    return Mixture(shares / shares.sum(), centres, jnp.linalg.cholesky(covariances))


def refit(old: Mixture, points: Array, weights: Array) -> Mixture:
    """Clusters, one component for the whole, and for safety a wider one and the prior."""
    size, count = points.shape[1], len(old.shares) - 3
    floor = 1e-14 * old.roots[:1] ** 2  # in the units of the prior
    whole = _fit_clusters(points, weights[None], 0.0, floor)
    # In the units of the whole, separate modes would lie no further apart than their widths.
    white = _whitened(Mixture(*(p[:1] for p in old)), points)[0]

    def seed(nearest: Array, _: None) -> tuple[Array, Array]:
        # The heaviest point that is far from the seeds so far: so every mode gets one.
        index = jnp.argmax(weights * nearest)
        return jnp.minimum(nearest, ((white - white[:, index, None]) ** 2).sum(axis=0)), index

    _, seeds = jax.lax.scan(seed, jnp.full_like(weights, 1e6), length=_SCOUTS)
    # Any further clusters go where the mass is.
    quantiles = np.linspace(0, 1, count - len(seeds) + 2, dtype=weights.dtype)[1:-1]
    seeds = jnp.concatenate([seeds, jnp.searchsorted(jnp.cumsum(weights), quantiles)])
    # Each takes the shape of the old cluster in which it lies, so that shapes go on improving.
    parents = Mixture(*(part[3:] for part in old))
    roots = parents.roots[log_components(parents, points[seeds]).argmax(axis=0)]
    first = Mixture(jnp.full_like(parents.shares, 1 / count), points[seeds], roots)
    guess = jnp.matmul(roots, roots.mT, precision="highest")

    def improve(state: tuple, _: None) -> tuple:
        clusters = _fit_clusters(points, softmax(state[1], axis=0) * weights[None], guess, floor)
        return (clusters, log_components(clusters, points)), None

    (clusters, parts), _ = jax.lax.scan(improve, (first, log_components(first, points)), length=3)

    # Clusters fitted to noise would gain this much, so they are trusted for gaining more.
    chance = (count - 1) * (size + 1) * (size + 2) / 4 * (weights**2).sum()
    gain = (weights * (logsumexp(parts, axis=0) - log_components(whole, points)[0])).sum()
    trust = jnp.clip(1 - chance / jnp.maximum(gain, chance) / 1.25, 0.2, 0.9)
    shares = 0.92 * trust * (0.8 * clusters.shares + 0.2 / count)
    safety = jnp.array([0.02, 0.06], points.dtype)
    return Mixture(
        jnp.concatenate([safety, 0.92 * (1 - trust)[None], shares]),
        jnp.concatenate([old.centres[:1], whole.centres, whole.centres, clusters.centres]),
        jnp.concatenate([old.roots[:1], 1.6 * whole.roots, whole.roots, clusters.roots]),
    )
