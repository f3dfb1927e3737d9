"""Adaptive importance sampling of one posterior of a few parameters.

The proposal is a mixture of Student-t distributions in the stretched space. It starts as the
prior and is refitted to its own weighted nodes, as in "Adaptive Importance Sampling in General
Mixture Classes", arXiv:0710.4242. The target is annealed just enough to leave sufficient nodes
to fit, so the proposal closes in on all its modes by degrees. If a few components cannot follow
the target, the search is repeated with many. Like any sampler, it can miss a mode whose basin
is far smaller than those of the others.

A target is a function from parameters (node, parameter) to unnormalised log densities. The
loops' bodies only call compiled functions, so they run as well from the host as under `jit`.
From the host, a new target costs no compilation but its own.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import logsumexp, softmax
from jaxtyping import Array

from jaxlens._arrays import on_host
from jaxlens.inference.prior import Prior, bound, log_stretch
from jaxlens.inference.proposal import Mixture, degrees_of_freedom, log_components, refit
from jaxlens.inference.quasi_random import unit_cube
from jaxlens.inference.sampling import prior_extent

#: The most samples that one call of `resample` gives.
CHUNK = 512

#: The most batches of nodes in an integral or a draw.
_BATCHES = 32
#: The least share of a batch that is effective for it to count as fitted.
_KEEP = 1 / 8
#: The standard error of the evidence at which to stop, were the nodes random.
_TOLERANCE = 0.015
#: The error above which a second attempt is made.
_RETRY = 0.02
_MOST_REPEATED = 0.02


class _Effort(NamedTuple):
    """How hard an attempt tries to adapt.

    Attributes:
        clusters: The components that are fitted to parts of the target.
        steps: The most batches.
        ripeness: The score at which to stop sooner; an efficient batch gives 4.
        anneal: The share of a batch that annealing leaves effective.
        keep: The share that is effective in a refit.
    """

    clusters: int
    steps: int
    ripeness: int
    anneal: float
    keep: float


_FIRST = _Effort(8, _BATCHES, 4, _KEEP, _KEEP)
#: Cautious annealing would linger at the mouth of a funnel, and an early stop miss its neck.
_SECOND = _Effort(64, 64, 48, 1 / 256, 1 / 16)


class Evidence(NamedTuple):
    """The integral of a target, and what is left from finding it.

    Attributes:
        log_value: The logarithm of the integral.
        error: Its standard error for random nodes, which overstates that of these ones.
        proposal: The adapted proposal.
        theta: Some of the last nodes.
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
    """The number of nodes that a target is given at once, except in a second attempt."""
    return 512 if dimensions <= 3 else 2048 if dimensions <= 7 else 4096


@cache
def standard_nodes(dimensions: int, dtype: np.dtype) -> np.ndarray:
    """Sobol points (batch, node, 1 + parameter): a uniform number, then a standard Student-t."""
    from scipy.special import chdtri, ndtri

    freedom = degrees_of_freedom(dimensions)
    cube = unit_cube(np.random.default_rng(0), _BATCHES * batch_size(dimensions), dimensions + 2)
    deviates = ndtri(cube[:, 1:-1]) * np.sqrt(freedom / chdtri(freedom, cube[:, -1:]))
    return np.hstack([cube[:, :1], deviates]).reshape(_BATCHES, -1, dimensions + 1).astype(dtype)


def integrate(
    target: Callable, prior: Prior, nodes: Any, traced: bool, retry: bool = True
) -> Evidence:
    """Adapt a proposal to a target, starting from the prior, and integrate the target.

    Without `retry`, the first attempt is returned however poor it is.
    """

    def attempt(effort: _Effort, propose: Callable) -> Evidence:
        def adapt(state: tuple) -> tuple:
            batch = propose(state[-1], state[1])
            return _adapt(state, batch, target(batch.theta), effort)

        def add(state: tuple) -> tuple:
            batch = propose(state[-1].proposal, state[1])
            return _accumulate(state, batch, target(batch.theta))

        adapting, adding = _initial_states(prior, nodes, effort)
        proposal = _loop(adapt, adapting, traced)[-1]
        return _loop(add, (*adding[:-1], adding[-1]._replace(proposal=proposal)), traced)[-1]

    found = attempt(_FIRST, lambda proposal, step: _propose(prior, proposal, nodes[step]))
    if traced:
        found = found._replace(proposal=padded(found.proposal))
    # A loop of one turn, since under vmap a conditional would always make the second attempt.
    second = partial(attempt, _SECOND, partial(_propose_many, prior))
    again = retry & (on_host(found.error) > _RETRY)
    return _loop(lambda _: (False, second()), (again, found), traced)[-1]


def resample(
    key: Array, label: Any, target: Callable, prior: Prior, proposal: Mixture, n: int, traced: bool
) -> tuple[Array, Array, Array]:
    """Draw from a target: `CHUNK` points, of which the first `n` count, and their densities.

    Fresh random nodes are added until systematic resampling would hardly repeat any, when it
    is as good as rejection sampling. The nodes' effective number is returned too. Each
    `label` gives other draws from the same key.
    """

    def add(state: tuple) -> tuple:
        nodes, offset = _random_nodes(key, label, state[1], proposal, batch_size(prior.dimensions))
        batch = _propose(prior, proposal, nodes)
        return _extend(state, batch, target(batch.theta), offset, n)

    return _choose(_loop(add, _empty_pool(proposal), traced), n)


def _loop(body: Callable, state: tuple, traced: bool) -> tuple:
    """Repeat while the state's first entry is true."""
    if traced:
        return jax.lax.while_loop(lambda state: state[0], body, state)
    while state[0]:
        state = body(state)
    return state


def padded(proposal: Mixture) -> Mixture:
    """The same density, with as many components as a second attempt has."""
    index, count = np.arange(_SECOND.clusters + 3), len(proposal.shares)
    shares, centres, roots = (part[index % count] for part in proposal)
    return Mixture(shares * (index < count), centres, roots)


@partial(jax.jit, static_argnums=2)
def _initial_states(prior: Prior, nodes: Array, effort: _Effort) -> tuple[tuple, tuple]:
    """The adaptation takes batches from the last, and the integration from the first."""
    count, zeros = effort.clusters + 3, jnp.zeros_like(nodes[0])
    parts = jnp.array(1 / count), *prior_extent(prior)
    start = Mixture(*(jnp.broadcast_to(a, (count, *a.shape)).astype(nodes.dtype) for a in parts))
    nothing = Evidence(zeros[0, 0], zeros[0, 0], start, zeros[:, 1:], zeros[:, 0])
    go, zero = jnp.array(True), jnp.int32(0)
    return (go, zero + effort.steps - 1, zero, start), (go, zero, zeros[0, :2] - jnp.inf, nothing)


@jax.jit
def _propose(prior: Prior, proposal: Mixture, nodes: Array) -> _Batch:
    component = jnp.sum(nodes[:, :1] > jnp.cumsum(proposal.shares)[None, :-1], axis=1)
    # A sum along a short last axis would take longer than all the rest.
    terms = proposal.roots[component].transpose(2, 0, 1) * nodes.T[1:, :, None]
    points = proposal.centres[component] + terms.sum(axis=0)
    parts = log_components(proposal, points) + log_stretch(prior, points)[None]
    return _Batch(points, bound(prior, points), logsumexp(parts, axis=0), parts[0])


@jax.jit
def _propose_many(prior: Prior, proposal: Mixture, step: Array) -> _Batch:
    """A batch large enough to fit many clusters, and the same in every call."""
    count = max(8192, 4 * batch_size(prior.dimensions))
    nodes, _ = _random_nodes(jax.random.key(0, impl="threefry2x32"), 0, step, proposal, count)
    return _propose(prior, proposal, nodes)


def _log_weights(batch: _Batch, density: Array) -> Array:
    return (density - batch.log_proposal).astype(batch.points.dtype)


@partial(jax.jit, static_argnums=3)
def _adapt(state: tuple, batch: _Batch, density: Array, effort: _Effort) -> tuple:
    _, step, ripeness, proposal = state
    log_weights, size = _log_weights(batch, density), batch.points.shape[1]
    start = batch.log_start - batch.log_proposal
    annealed, efficiency = _temper(start, log_weights, size, effort.anneal)
    # If that leaves too few nodes to fit, move only part of the way from the proposal.
    weights = softmax(_temper(jnp.zeros_like(annealed), annealed, size, effort.keep)[0])
    ripeness += (efficiency > _KEEP) + jnp.int32(3) * (efficiency > 0.3)
    go = (step > 0) & (ripeness < effort.ripeness) & ~jnp.isnan(efficiency)
    return go, step - 1, ripeness, refit(proposal, batch.points, weights)


@jax.jit
def _accumulate(state: tuple, batch: _Batch, density: Array) -> tuple:
    _, step, log_sums, found = state
    log_weights = _log_weights(batch, density)
    count = (step + 1).astype(log_sums.dtype) * len(log_weights)
    batch_sums = logsumexp(jnp.stack([log_weights, 2 * log_weights]), axis=1)
    log_sums = jnp.logaddexp(log_sums, batch_sums)
    error = jnp.sqrt(abs(jnp.exp(log_sums[1] - 2 * log_sums[0]) - 1 / count))
    last = batch.theta[: len(found.theta)], softmax(log_weights[: len(found.theta)])
    found = Evidence(log_sums[0] - jnp.log(count), error, found.proposal, *last)
    return (step == 0) | (step < _BATCHES - 1) & (error > _TOLERANCE), step + 1, log_sums, found


@partial(jax.jit, static_argnums=4)
def _random_nodes(key: Array, label: Any, step: Array, proposal: Mixture, count: int) -> tuple:
    """One batch like those of `standard_nodes`, and a further uniform number."""
    size, key = proposal.centres.shape[1], jax.random.fold_in(key, label * _BATCHES + step)
    # Drawn in rows, the same numbers would compile and run much more slowly.
    total = count * (2 + size + degrees_of_freedom(size) // 2)
    draws = jax.random.uniform(key, (total,), proposal.centres.dtype, 2.0**-24).reshape(count, -1)
    offset, choice, normal, radial = jnp.split(draws, [1, 2, 2 + size], axis=1)
    half_chi_squared = -jnp.log(radial).sum(axis=1, keepdims=True)
    deviates = jax.lax.erf_inv(2 * normal - 1) * jnp.sqrt(
        degrees_of_freedom(size) / half_chi_squared
    )
    return jnp.hstack([choice, deviates]), offset[0, 0]


@jax.jit
def _empty_pool(proposal: Mixture) -> tuple:
    """The pool holds log weights, log targets and then each parameter, as (batch, node)."""
    size = proposal.centres.shape[1]
    pool = jnp.full((2 + size, _BATCHES, batch_size(size)), -jnp.inf, proposal.centres.dtype)
    return jnp.array(True), jnp.int32(0), pool, pool[0, 0, 0]


@partial(jax.jit, donate_argnums=0)
def _extend(state: tuple, batch: _Batch, density: Array, offset: Array, n: Array) -> tuple:
    _, step, pool, _ = state
    rows = jnp.vstack([_log_weights(batch, density), density, batch.theta.T])
    pool = pool.at[:, step].set(rows.astype(pool.dtype))
    # However few samples are wanted, too few nodes would bias them towards the proposal.
    repeated = jnp.maximum(softmax(pool[0].ravel()) - 1 / jnp.maximum(n, 128), 0).sum()
    return (step < _BATCHES - 1) & (repeated > _MOST_REPEATED), step + 1, pool, offset


@jax.jit
def _choose(state: tuple, n: Array) -> tuple[Array, Array, Array]:
    *_, pool, offset = state
    weights = softmax(pool[0].ravel())
    totals = jnp.cumsum(weights)
    quantiles = jnp.clip((jnp.arange(CHUNK) + offset) / n, 0, 1 - 1e-6)
    chosen = pool.reshape(len(pool), -1).T[jnp.searchsorted(totals, quantiles * totals[-1])]
    return chosen[:, 2:], chosen[:, 1], 1 / (weights**2).sum()


def _temper(easy: Array, hard: Array, dimensions: int, keep: float) -> tuple[Array, Array]:
    """Log weights as far from `easy` to `hard` as keeps enough nodes; the efficiency of `hard`."""
    powers = 2 ** -np.arange(0, 24, min(0.5, 2 / dimensions), dtype=hard.dtype)
    path = easy[None] + powers[:, None] * jnp.maximum(hard - hard.max() - easy, -1e30)[None]
    efficiency = 1 / (len(hard) * (softmax(path, axis=1) ** 2).sum(axis=1))
    return path[jnp.argmax(efficiency >= jnp.minimum(keep, efficiency.max() / 2))], efficiency[0]
