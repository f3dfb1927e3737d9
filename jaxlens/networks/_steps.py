"""The compiled parts of training. Each is written for one model and vmapped for an ensemble."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh
from jaxtyping import Array

from jaxlens.networks.devices import keep_whole, split_batch

Loss = Callable[[Any, Any, Any, Any], Any]

_ADAM = optax.scale_by_adam(b2=0.99)


class State(NamedTuple):
    """Weights are one vector: the optimiser then costs the same to compile for any model."""

    weights: Any
    averaged: Any
    moments: Any
    buffers: Any


class Program(NamedTuple):
    """What is compiled in: a loss, and the structure of the model that it is given."""

    loss: Any
    graph: Any


class Batches(NamedTuple):
    """Several batches for one dispatch.

    Attributes:
        data: A whole set; or if it is streamed, just these batches as `(batch, row, ...)`, with
            rows added to give every device an equal share.
        rows: Their row numbers, `(batch, row)`.
        count: If streamed, how many of the batches are to be used. Otherwise None.
    """

    data: Any
    rows: Any
    count: Any


def _each(stacked: bool, function: Callable) -> Callable:
    return jax.vmap(function) if stacked else function


@partial(jax.jit, static_argnums=0)
def start(stacked: bool, params: Any, buffers: Any) -> State:
    """The state before the first step."""

    def one(params: Any, buffers: Any) -> State:
        weights, _ = ravel_pytree(params)
        return State(weights, weights, _ADAM.init(weights), buffers)

    return _each(stacked, one)(params, buffers)


def unravel(like: Any, weights: Any) -> Any:
    """Weights in the structure of `like`. For a NumPy array, this compiles nothing."""
    leaves, structure = jax.tree.flatten(like)
    edges = np.cumsum([0, *map(np.size, leaves)]) // np.prod(weights.shape[:-1], dtype=int)
    parts = [
        weights[..., first:last].reshape(np.shape(leaf)).astype(jnp.result_type(leaf))
        for leaf, (first, last) in zip(leaves, pairwise(edges), strict=True)
    ]
    return jax.tree.unflatten(structure, parts)


@jax.jit
def choose(members: Array, chosen: State, otherwise: State) -> State:
    """One state for the `members` that are true, and another for the rest."""
    return jax.tree.map(partial(jax.vmap(jnp.where), members), chosen, otherwise)


@partial(jax.jit, static_argnums=(0, 1))
def descend(
    program: Program,
    mesh: Mesh | None,
    like: Any,
    key: Array,
    context: Any,
    state: State,
    batches: Batches,
    rates: Array,
    settings: Array,
) -> tuple[State, Array]:
    """Take one step for each batch. The loss of a skipped step is NaN."""
    (loss, graph), (weight_decay, max_norm, average_steps) = program, settings
    stacked = state.weights.ndim > 1
    first = jax.tree.map(lambda p: p[0], like) if stacked else like
    decays, _ = ravel_pytree(jax.tree.map(lambda p: jnp.full_like(p, p.ndim > 1), first))

    def update(batch: Any, key: Array, state: State, rate: Array) -> tuple[State, Array]:
        def objective(params: Any) -> tuple[Array, Any]:
            model = nnx.merge(graph, params, state.buffers, copy=True)
            return loss(model, batch, key, context), nnx.state(model, nnx.Not(nnx.Param))

        params = unravel(first, state.weights)
        (value, buffers), gradients = jax.value_and_grad(objective, has_aux=True)(params)
        gradient, _ = ravel_pytree(keep_whole(mesh, gradients))
        norm = jnp.sqrt(gradient @ gradient)
        good = jnp.isfinite(value + norm)
        gradient = jnp.where(good, gradient * jnp.minimum(max_norm / norm, 1), 0)
        direction, moments = _ADAM.update(gradient, state.moments)
        direction += weight_decay * decays * state.weights
        weights = state.weights - jnp.where(good, rate, 0) * direction
        # Early on, the average spans only the latest quarter of the steps.
        share = jnp.maximum(1 / average_steps, 4 / (state.moments.count + 4))
        averaged = (1 - share) * state.averaged + share * weights
        buffers = jax.tree.map(partial(jnp.where, good), buffers, state.buffers)
        state = State(weights, averaged.astype(weights.dtype), moments, buffers)
        return state, jnp.where(good, value, jnp.nan)

    def step(state: State, batch: Any, rate: Array) -> tuple[State, Array]:
        shared = batch, jax.random.fold_in(key, 2 * state.moments.count.max())
        return _each(stacked, partial(update, *shared))(state, rate)

    return _scan(mesh, step, state, batches, rates)


@partial(jax.jit, static_argnums=(0, 1))
def validate(
    program: Program,
    mesh: Mesh | None,
    like: Any,
    key: Array,
    context: Any,
    state: State,
    batches: Batches,
) -> Array:
    """The loss of each batch, whose first row sets its key. Training has the even keys."""
    (loss, graph), params = program, unravel(like, state.averaged)

    def score(batch: Any, key: Array, params: Any, buffers: Any) -> Array:
        return loss(nnx.merge(graph, params, buffers, copy=True), batch, key, context)

    def evaluate(_: None, batch: Any, label: Array) -> tuple[None, Array]:
        shared = batch, jax.random.fold_in(key, 2 * label + 1)
        return None, _each(state.weights.ndim > 1, partial(score, *shared))(params, state.buffers)

    return _scan(mesh, evaluate, None, batches, batches.rows[:, 0])[1]


def _scan(mesh: Mesh | None, step: Callable, carry: Any, batches: Batches, inputs: Array) -> Any:
    """Scan `step(carry, batch, input)`, with the rows of each batch split between the devices."""
    data, rows, count = batches

    def advance(carry: Any, batch: Any, value: Array) -> Any:
        return keep_whole(mesh, step(carry, split_batch(mesh, batch), value))

    def resident(carry: Any, pair: tuple[Array, Array]) -> Any:
        own = split_batch(mesh, pair[0])
        batch = jax.tree.map(lambda a: a.at[own].get(mode="promise_in_bounds"), data)
        return advance(carry, batch, pair[1])

    @jax.jit
    def streamed(carry: Any, index: Array) -> Any:
        return advance(
            carry, jax.tree.map(lambda a: a[index, : rows.shape[1]], data), inputs[index]
        )

    def record(index: Array, pair: tuple[Any, Array]) -> tuple[Any, Array]:
        carry, result = streamed(pair[0], index)
        return carry, pair[1].at[index].set(result)

    with _within(mesh):
        if count is None:
            return keep_whole(mesh, jax.lax.scan(resident, carry, (rows, inputs)))
        result = streamed.eval_shape(carry, count)[1]
        results = jnp.zeros((len(rows), *result.shape), result.dtype)
        return keep_whole(mesh, jax.lax.fori_loop(np.int32(0), count, record, (carry, results)))


def _within(mesh: Mesh | None) -> AbstractContextManager:
    """Let `share_rows` find the devices."""
    return nullcontext() if mesh is None else jax.sharding.use_abstract_mesh(mesh.abstract_mesh)
