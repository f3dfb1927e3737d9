"""Adaptive importance sampling of one posterior of a few parameters.

The proposal is a mixture of Student-t distributions in the stretched space. It starts as the
prior and is refitted to its own weighted nodes, as in "Adaptive Importance Sampling in General
Mixture Classes", arXiv:0710.4242. The weights are raised to the largest power that leaves
enough nodes to fit, so it closes in on every mode by degrees ("Adaptive Importance Sampling
meets Mirror Descent", arXiv:2110.15590).

A target is a function from stretched parameters (node, parameter) to log densities.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import logsumexp, softmax
from jaxtyping import Array

from jaxlens.inference.quasi_random import unit_cube

#: The most samples that one call of `resample` gives.
CHUNK = 256

#: No loop takes more than this many batches of nodes.
_BATCHES = 32
_CLUSTERS = 8
_POWERS = np.append(2.0 ** -np.arange(0, 24, 0.5), 0)
#: The standard error of the evidence at which to stop, were the nodes random.
_TOLERANCE = 0.015
_MOST_REPEATED = 0.02


class Mixture(NamedTuple):
    """The share, centre and Cholesky factor of each component of a proposal."""

    shares: Any
    centres: Any
    roots: Any


class Evidence(NamedTuple):
    """The integral of a target, and what is left from finding it.

    Attributes:
        log_value: The logarithm of the integral.
        error: Its standard error for random nodes, which overstates that of these ones.
        proposal: The adapted proposal.
        points: The last batch of nodes.
        weights: Their normalised weights.
    """

    log_value: Any
    error: Any
    proposal: Mixture
    points: Any
    weights: Any


def _batch_size(dimensions: int) -> int:
    return 512 if dimensions <= 3 else 2048 if dimensions <= 7 else 4096


def _freedom(dimensions: int) -> int:
    """Tails as heavy as costs a Gaussian target little."""
    return 4 + 2 * dimensions


@cache
def standard_nodes(dimensions: int, dtype: np.dtype) -> np.ndarray:
    """Sobol points (batch, node, 1 + parameter): a uniform number, then a standard Student-t."""
    from scipy.special import chdtri, ndtri

    freedom = _freedom(dimensions)
    cube = unit_cube(np.random.default_rng(0), _BATCHES * _batch_size(dimensions), dimensions + 2)
    deviates = ndtri(cube[:, 1:-1]) * np.sqrt(freedom / chdtri(freedom, cube[:, -1:]))
    return np.hstack([cube[:, :1], deviates]).reshape(_BATCHES, -1, dimensions + 1).astype(dtype)


def integrate(target: Callable, centre: Array, root: Array, nodes: Array) -> Evidence:
    """Adapt a proposal to a target, starting from the prior's extent, and integrate it."""
    count, size = _CLUSTERS + 3, nodes.shape[1]
    start = Mixture(
        jnp.full(count, 1 / count, nodes.dtype),
        jnp.broadcast_to(centre, (count, *centre.shape)).astype(nodes.dtype),
        jnp.broadcast_to(root, (count, *root.shape)).astype(nodes.dtype),
    )

    def adapt(state: tuple) -> tuple:
        step, ripeness, proposal = state
        points, _, log_weights = _weigh(target, proposal, nodes[_BATCHES - 1 - step])
        weights, efficiency = _temper(log_weights)
        # One efficient batch is enough, or several that needed no tempering.
        ripeness += jnp.select([efficiency > 0.3, efficiency > 1 / 8], [4, 1], 0)
        return step + 1, ripeness, _refit(start, points, weights)

    *_, proposal = jax.lax.while_loop(
        lambda state: (state[0] < _BATCHES) & (state[1] < 4), adapt, (0, 0, start)
    )

    def error(step: Array, log_sums: Array) -> Array:
        return jnp.sqrt(abs(jnp.exp(log_sums[1] - 2 * log_sums[0]) - 1 / (step * size)))

    def add(state: tuple) -> tuple:
        step, log_sums, *_ = state
        points, _, log_weights = _weigh(target, proposal, nodes[step])
        batch_sums = logsumexp(jnp.stack([log_weights, 2 * log_weights]), axis=1)
        return step + 1, jnp.logaddexp(log_sums, batch_sums), points, softmax(log_weights)

    empty = 0, jnp.full(2, -jnp.inf, nodes.dtype), nodes[0, :, 1:], nodes[0, :, 0]
    steps, log_sums, *last = jax.lax.while_loop(
        lambda state: (state[0] < 2) | (state[0] < _BATCHES) & (error(*state[:2]) > _TOLERANCE),
        add,
        empty,
    )
    log_value = (log_sums[0] - jnp.log(steps * size)).astype(nodes.dtype)
    return Evidence(log_value, error(steps, log_sums), proposal, *last)


def resample(
    key: Array, target: Callable, proposal: Mixture, n: Array
) -> tuple[Array, Array, Array]:
    """Draw from a target: `CHUNK` points, of which the first `n` count, and their densities.

    Fresh random nodes are added until systematic resampling would hardly repeat any, when it
    is as good as rejection sampling. The nodes' effective number is returned too.
    """
    dimensions, dtype = proposal.centres.shape[1], proposal.centres.dtype
    size, freedom = _batch_size(dimensions), _freedom(dimensions)

    def is_short(state: tuple) -> Array:
        weights = softmax(state[3].ravel())
        repeated = jnp.maximum(weights - 1 / jnp.maximum(n, CHUNK // 2), 0).sum()
        return (state[0] == 0) | (state[0] < _BATCHES) & (repeated > _MOST_REPEATED)

    def add(state: tuple) -> tuple:
        step, *pool, _ = state
        shape = size, 2 + dimensions + freedom // 2
        draws = jax.random.uniform(jax.random.fold_in(key, step), shape, dtype, 2.0**-24)
        offset, choice, normal, radial = jnp.split(draws, [1, 2, 2 + dimensions], axis=1)
        chi_squared = -2 * jnp.log(radial).sum(axis=1, keepdims=True)
        deviates = jax.lax.erf_inv(2 * normal - 1) * jnp.sqrt(2 * freedom / chi_squared)
        new = _weigh(target, proposal, jnp.hstack([choice, deviates]))
        return step + 1, *(a.at[step].set(b) for a, b in zip(pool, new, strict=True)), offset[0, 0]

    nothing = jnp.full((_BATCHES, size), -jnp.inf, dtype)
    empty = 0, jnp.zeros((_BATCHES, size, dimensions), dtype), nothing, nothing, nothing[0, 0]
    _, points, densities, log_weights, offset = jax.lax.while_loop(is_short, add, empty)
    weights = softmax(log_weights.ravel())
    chosen = _pick(weights, (jnp.arange(CHUNK) + offset) / n)
    return points.reshape(-1, dimensions)[chosen], densities.ravel()[chosen], 1 / (weights**2).sum()


def _pick(weights: Array, quantiles: Array) -> Array:
    """The entry of non-zero weight at each quantile."""
    totals = jnp.cumsum(weights)
    return jnp.searchsorted(totals, jnp.minimum(quantiles, 1 - 1e-6) * totals[-1])


def _weigh(target: Callable, proposal: Mixture, nodes: Array) -> tuple[Array, Array, Array]:
    """Standard nodes as points of the proposal, their log target and their log weight."""
    component = jnp.sum(nodes[:, :1] > jnp.cumsum(proposal.shares)[None, :-1], axis=1)
    points = proposal.centres[component] + (proposal.roots[component] * nodes[:, None, 1:]).sum(2)
    density = target(points)
    return points, density, density - logsumexp(_log_components(proposal, points), axis=0)


def _distances(centres: Array, roots: Array, points: Array) -> Array:
    """Squared, in each component's own metric: (component, node)."""
    identity = jnp.broadcast_to(jnp.eye(points.shape[1], dtype=points.dtype), roots.shape)
    inverses = jax.lax.linalg.triangular_solve(roots, identity, left_side=True, lower=True)
    offsets = points.T[None] - centres[..., None]
    return (jnp.matmul(inverses, offsets, precision="highest") ** 2).sum(axis=1)


def _log_components(mixture: Mixture, points: Array) -> Array:
    """Each component's share times its density: (component, node)."""
    size, freedom = points.shape[1], _freedom(points.shape[1])
    constant = math.lgamma((freedom + size) / 2) - math.lgamma(freedom / 2)
    constant -= size / 2 * math.log(freedom * math.pi)
    heights = jnp.log(mixture.shares) - jnp.log(jnp.diagonal(mixture.roots, 0, 1, 2)).sum(axis=1)
    distances = _distances(mixture.centres, mixture.roots, points)
    return constant + heights[:, None] - (freedom + size) / 2 * jnp.log(1 + distances / freedom)


def _temper(log_weights: Array) -> tuple[Array, Array]:
    """The sharpest power of the weights that keeps an eighth of the nodes; the raw efficiency."""
    relative = jnp.maximum(log_weights - log_weights.max(), -1e30)
    weights = softmax(_POWERS.astype(relative.dtype)[:, None] * relative[None], axis=1)
    efficiency = 1 / (len(relative) * (weights**2).sum(axis=1))
    return weights[jnp.argmax(efficiency > 1 / 8)], efficiency[0]


def _fit_clusters(points: Array, weights: Array, membership: Array) -> Mixture:
    """Moments of weighted points, with each cluster's covariance shrunk towards their mean."""
    size, masses = points.shape[1], membership * weights[None] + 1e-12
    shares = masses.sum(axis=1)
    centres = jnp.matmul(masses, points, precision="highest") / shares[:, None]
    offsets = points.T[None] - centres[..., None]
    scatter = jnp.einsum("kin,kjn->kij", offsets * masses[:, None], offsets, precision="highest")
    borrowed = (size + 1) * (weights**2).sum()
    covariances = (scatter + borrowed * scatter.sum(0)[None]) / (shares + borrowed)[:, None, None]
    identity = jnp.eye(size, dtype=points.dtype)[None]
    covariances += identity * (1e-5 * covariances + 1e-14)
    return Mixture(shares / shares.sum(), centres, jnp.linalg.cholesky(covariances))


def _refit(start: Mixture, points: Array, weights: Array) -> Mixture:
    """Clusters, one component for the whole, and for safety a wider one and the prior."""
    size = points.shape[1]
    whole = _fit_clusters(points, weights, jnp.ones_like(weights)[None])
    seeds = points[_pick(weights, (jnp.arange(_CLUSTERS, dtype=points.dtype) + 0.5) / _CLUSTERS)]
    roots = jnp.broadcast_to(whole.roots, (_CLUSTERS, size, size))

    def improve(state: tuple, _: None) -> tuple:
        clusters = _fit_clusters(points, weights, softmax(state[1], axis=0))
        return (clusters, _log_components(clusters, points)), None

    first = Mixture(start.shares[3:], seeds, roots), -8 * _distances(seeds, roots, points)
    (clusters, parts), _ = jax.lax.scan(improve, first, length=3)

    # Clusters fitted to noise would gain this much, so they are trusted for gaining more.
    chance = (_CLUSTERS - 1) * (size + 1) * (size + 2) / 4 * (weights**2).sum()
    gain = (weights * (logsumexp(parts, axis=0) - _log_components(whole, points)[0])).sum()
    trust = jnp.clip(1 - chance / jnp.maximum(gain, chance) / 1.25, 0.2, 0.9)
    safety = jnp.array([0.02, 0.06], points.dtype)
    return Mixture(
        jnp.concatenate([safety, 0.92 * (1 - trust)[None], 0.92 * trust * clusters.shares]),
        jnp.concatenate([start.centres[:1], whole.centres, whole.centres, clusters.centres]),
        jnp.concatenate([start.roots[:1], 1.6 * whole.roots, whole.roots, clusters.roots]),
    )
