"""Adaptive importance sampling of one posterior of a few parameters.

The proposal is a mixture of Student-t distributions in the stretched space. It starts as the
prior and is refitted to its own weighted nodes, as in "Adaptive Importance Sampling in General
Mixture Classes", arXiv:0710.4242. The target is annealed just enough to leave sufficient nodes
to fit, so the proposal closes in on all its modes by degrees. Like any sampler, it can miss
a mode whose basin is far smaller than those of the others.

A target is a function from parameters (node, parameter) to unnormalised log densities. The
loops' bodies only call compiled functions, so they run as well from the host as under `jit`.
From the host, a new target costs no compilation but its own.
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

from jaxlens.inference.prior import Prior, bound, log_stretch
from jaxlens.inference.quasi_random import unit_cube
from jaxlens.inference.sampling import prior_extent

#: The most samples that one call of `resample` gives.
CHUNK = 512

#: No loop takes more than this many batches of nodes.
_BATCHES = 32
_CLUSTERS = 8
#: The least share of a batch that is effective when the proposal is refitted.
_KEEP = 1 / 8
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
        theta: The last batch of nodes.
        weights: Their normalised weights.
    """

    log_value: Any
    error: Any
    proposal: Mixture
    theta: Any
    weights: Any


class _Batch(NamedTuple):
    """Nodes in the stretched space and as parameters, and log densities of the parameters.

    `log_start` is that of the proposal's first component, which always spans the prior.
    """

    points: Any
    theta: Any
    log_proposal: Any
    log_start: Any


def batch_size(dimensions: int) -> int:
    """The number of nodes that a target is given at once."""
    return 512 if dimensions <= 3 else 2048 if dimensions <= 7 else 4096


def _freedom(dimensions: int) -> int:
    """Tails as heavy as costs a Gaussian target little."""
    return 4 + 2 * dimensions


@cache
def standard_nodes(dimensions: int, dtype: np.dtype) -> np.ndarray:
    """Sobol points (batch, node, 1 + parameter): a uniform number, then a standard Student-t."""
    from scipy.special import chdtri, ndtri

    freedom = _freedom(dimensions)
    cube = unit_cube(np.random.default_rng(0), _BATCHES * batch_size(dimensions), dimensions + 2)
    deviates = ndtri(cube[:, 1:-1]) * np.sqrt(freedom / chdtri(freedom, cube[:, -1:]))
    return np.hstack([cube[:, :1], deviates]).reshape(_BATCHES, -1, dimensions + 1).astype(dtype)


def integrate(target: Callable, prior: Prior, nodes: Any, traced: bool) -> Evidence:
    """Adapt a proposal to a target, starting from the prior, and integrate the target."""

    def adapt(state: tuple) -> tuple:
        _, step, _, proposal = state
        batch = _propose(prior, proposal, nodes, step)
        return _adapt(state, batch, target(batch.theta))

    def add(state: tuple) -> tuple:
        _, step, _, found = state
        batch = _propose(prior, found.proposal, nodes, step)
        return _accumulate(state, batch, target(batch.theta))

    adapting, adding = _initial_states(prior, nodes)
    proposal = _loop(adapt, adapting, traced)[-1]
    return _loop(add, (*adding[:-1], adding[-1]._replace(proposal=proposal)), traced)[-1]


def resample(
    key: Array, label: Any, target: Callable, prior: Prior, proposal: Mixture, n: int, traced: bool
) -> tuple[Array, Array, Array]:
    """Draw from a target: `CHUNK` points, of which the first `n` count, and their densities.

    Fresh random nodes are added until systematic resampling would hardly repeat any, when it
    is as good as rejection sampling. The nodes' effective number is returned too. Each
    `label` gives other draws from the same key.
    """

    def add(state: tuple) -> tuple:
        nodes, offset = _random_nodes(key, label, state[1], proposal)
        batch = _propose(prior, proposal, nodes, 0)
        return _extend(state, batch, target(batch.theta), offset, n)

    return _choose(_loop(add, _empty_pool(proposal), traced), n)


def _loop(body: Callable, state: tuple, traced: bool) -> tuple:
    """Repeat while the state's first entry is true."""
    if traced:
        return jax.lax.while_loop(lambda state: state[0], body, state)
    while state[0]:
        state = body(state)
    return state


@jax.jit
def _initial_states(prior: Prior, nodes: Array) -> tuple[tuple, tuple]:
    """The adaptation takes batches from the last, and the integration from the first."""
    count, zeros = _CLUSTERS + 3, jnp.zeros_like(nodes[0])
    parts = jnp.array(1 / count), *prior_extent(prior)
    start = Mixture(*(jnp.broadcast_to(a, (count, *a.shape)).astype(nodes.dtype) for a in parts))
    nothing = Evidence(zeros[0, 0], zeros[0, 0], start, zeros[:, 1:], zeros[:, 0])
    go, zero = jnp.array(True), jnp.int32(0)
    return (go, zero + _BATCHES - 1, zero, start), (go, zero, zeros[0, :2] - jnp.inf, nothing)


@jax.jit
def _propose(prior: Prior, proposal: Mixture, nodes: Array, index: Array) -> _Batch:
    nodes = nodes[index]
    component = jnp.sum(nodes[:, :1] > jnp.cumsum(proposal.shares)[None, :-1], axis=1)
    points = proposal.centres[component] + (proposal.roots[component] * nodes[:, None, 1:]).sum(2)
    parts = _log_components(proposal, points) + log_stretch(prior, points)[None]
    return _Batch(points, bound(prior, points), logsumexp(parts, axis=0), parts[0])


def _log_weights(batch: _Batch, density: Array) -> Array:
    return (density - batch.log_proposal).astype(batch.points.dtype)


@jax.jit
def _adapt(state: tuple, batch: _Batch, density: Array) -> tuple:
    _, step, ripeness, proposal = state
    log_weights, size = _log_weights(batch, density), batch.points.shape[1]
    annealed, efficiency = _temper(batch.log_start - batch.log_proposal, log_weights, size)
    # If even that leaves too few nodes to fit, move only part of the way from the proposal.
    weights = softmax(_temper(jnp.zeros_like(annealed), annealed, size)[0])
    # One efficient batch is enough, or several that needed no tempering.
    ripeness += (efficiency > _KEEP) + jnp.int32(3) * (efficiency > 0.3)
    go = (step > 0) & (ripeness < 4) & ~jnp.isnan(efficiency)
    return go, step - 1, ripeness, _refit(proposal, batch.points, weights)


@jax.jit
def _accumulate(state: tuple, batch: _Batch, density: Array) -> tuple:
    _, step, log_sums, found = state
    log_weights = _log_weights(batch, density)
    count = (step + 1).astype(log_sums.dtype) * len(log_weights)
    batch_sums = logsumexp(jnp.stack([log_weights, 2 * log_weights]), axis=1)
    log_sums = jnp.logaddexp(log_sums, batch_sums)
    error = jnp.sqrt(abs(jnp.exp(log_sums[1] - 2 * log_sums[0]) - 1 / count))
    last = batch.theta, jnp.exp(log_weights - batch_sums[0])
    found = Evidence(log_sums[0] - jnp.log(count), error, found.proposal, *last)
    return (step == 0) | (step < _BATCHES - 1) & (error > _TOLERANCE), step + 1, log_sums, found


@jax.jit
def _random_nodes(key: Array, label: Array, step: Array, proposal: Mixture) -> tuple[Array, Array]:
    """One batch like those of `standard_nodes`, and a further uniform number."""
    size, key = proposal.centres.shape[1], jax.random.fold_in(key, label * _BATCHES + step)
    shape = batch_size(size), 2 + size + _freedom(size) // 2
    draws = jax.random.uniform(key, shape, proposal.centres.dtype, 2.0**-24)
    offset, choice, normal, radial = jnp.split(draws, [1, 2, 2 + size], axis=1)
    half_chi_squared = -jnp.log(radial).sum(axis=1, keepdims=True)
    deviates = jax.lax.erf_inv(2 * normal - 1) * jnp.sqrt(_freedom(size) / half_chi_squared)
    return jnp.hstack([choice, deviates])[None], offset[0, 0]


@jax.jit
def _empty_pool(proposal: Mixture) -> tuple:
    """Each node's row is its log weight, its log target and its parameters."""
    size = proposal.centres.shape[1]
    pool = jnp.full((_BATCHES, batch_size(size), 2 + size), -jnp.inf, proposal.centres.dtype)
    return jnp.array(True), jnp.int32(0), pool, pool[0, 0, 0]


@jax.jit
def _extend(state: tuple, batch: _Batch, density: Array, offset: Array, n: Array) -> tuple:
    _, step, pool, _ = state
    rows = jnp.column_stack([_log_weights(batch, density), density, batch.theta])
    pool = pool.at[step].set(rows.astype(pool.dtype))
    # However few samples are wanted, too few nodes would bias them towards the proposal.
    repeated = jnp.maximum(softmax(pool[..., 0].ravel()) - 1 / jnp.maximum(n, 128), 0).sum()
    return (step < _BATCHES - 1) & (repeated > _MOST_REPEATED), step + 1, pool, offset


@jax.jit
def _choose(state: tuple, n: Array) -> tuple[Array, Array, Array]:
    *_, pool, offset = state
    weights = softmax(pool[..., 0].ravel())
    totals = jnp.cumsum(weights)
    quantiles = jnp.clip((jnp.arange(CHUNK) + offset) / n, 0, 1 - 1e-6)
    chosen = pool.reshape(len(weights), -1)[jnp.searchsorted(totals, quantiles * totals[-1])]
    return chosen[:, 2:], chosen[:, 1], 1 / (weights**2).sum()


def _whitened(mixture: Mixture, points: Array) -> Array:
    """In each component's own coordinates: (component, parameter, node)."""
    identity = jnp.broadcast_to(jnp.eye(points.shape[1], dtype=points.dtype), mixture.roots.shape)
    inverses = jax.lax.linalg.triangular_solve(mixture.roots, identity, left_side=True, lower=True)
    return jnp.matmul(inverses, points.T[None] - mixture.centres[..., None], precision="highest")


def _log_components(mixture: Mixture, points: Array) -> Array:
    """Each component's share times its density: (component, node)."""
    size, freedom = points.shape[1], _freedom(points.shape[1])
    constant = math.lgamma((freedom + size) / 2) - math.lgamma(freedom / 2)
    constant -= size / 2 * math.log(freedom * math.pi)
    heights = jnp.log(mixture.shares) - jnp.log(jnp.diagonal(mixture.roots, 0, 1, 2)).sum(axis=1)
    distances = (_whitened(mixture, points) ** 2).sum(axis=1)
    return constant + heights[:, None] - (freedom + size) / 2 * jnp.log(1 + distances / freedom)


def _temper(easy: Array, hard: Array, dimensions: int) -> tuple[Array, Array]:
    """Log weights as far from `easy` to `hard` as keeps enough nodes; the efficiency of `hard`."""
    powers = 2 ** -np.arange(0, 24, min(0.5, 2 / dimensions), dtype=hard.dtype)
    path = easy[None] + powers[:, None] * jnp.maximum(hard - hard.max() - easy, -1e30)[None]
    efficiency = 1 / (len(hard) * (softmax(path, axis=1) ** 2).sum(axis=1))
    return path[jnp.argmax(efficiency >= jnp.minimum(_KEEP, efficiency.max() / 2))], efficiency[0]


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


def _refit(old: Mixture, points: Array, weights: Array) -> Mixture:
    """Clusters, one component for the whole, and for safety a wider one and the prior."""
    size = points.shape[1]
    whole = _fit_clusters(points, weights, jnp.ones_like(weights)[None])
    # In the units of the whole, separate modes would lie no further apart than their widths.
    white = _whitened(old, points)[0]

    def seed(nearest: Array, _: None) -> tuple[Array, Array]:
        # The heaviest point that is far from the seeds so far: so every mode gets one.
        distances = ((white - white[:, jnp.argmax(weights * nearest), None]) ** 2).sum(axis=0)
        return jnp.minimum(nearest, distances), distances

    _, distances = jax.lax.scan(seed, jnp.full_like(weights, 1e6), length=_CLUSTERS)
    is_nearest = distances == distances.min(axis=0, keepdims=True)

    def improve(state: tuple, _: None) -> tuple:
        clusters = _fit_clusters(points, weights, softmax(state[1], axis=0))
        return (clusters, _log_components(clusters, points)), None

    first = Mixture(*(part[3:] for part in old)), jnp.log(is_nearest.astype(points.dtype))
    (clusters, parts), _ = jax.lax.scan(improve, first, length=3)

    # Clusters fitted to noise would gain this much, so they are trusted for gaining more.
    chance = (_CLUSTERS - 1) * (size + 1) * (size + 2) / 4 * (weights**2).sum()
    gain = (weights * (logsumexp(parts, axis=0) - _log_components(whole, points)[0])).sum()
    trust = jnp.clip(1 - chance / jnp.maximum(gain, chance) / 1.25, 0.2, 0.9)
    safety = jnp.array([0.02, 0.06], points.dtype)
    return Mixture(
        jnp.concatenate([safety, 0.92 * (1 - trust)[None], 0.92 * trust * clusters.shares]),
        jnp.concatenate([old.centres[:1], whole.centres, whole.centres, clusters.centres]),
        jnp.concatenate([old.roots[:1], 1.6 * whole.roots, whole.roots, clusters.roots]),
    )
