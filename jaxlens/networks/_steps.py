"""The compiled parts of training. Each is written for one model and vmapped for an ensemble."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

Loss = Callable[[Any, Any, Any, Any], Any]

_ADAM = optax.scale_by_adam(b2=0.99)


class State(NamedTuple):
    """Weights are one vector: the optimiser then costs the same to compile for any model."""

    weights: Any
    averaged: Any
    moments: Any
    buffers: Any


def _each(stacked: bool, function: Callable) -> Callable:
    return jax.vmap(function) if stacked else function


@partial(jax.jit, static_argnums=0)
def start(stacked: bool, params: Any, buffers: Any) -> State:
    """The state before the first step."""

    def one(params: Any, buffers: Any) -> State:
        weights, _ = ravel_pytree(params)
        return State(weights, weights, _ADAM.init(weights), buffers)

    return _each(stacked, one)(params, buffers)


@jax.jit
def unravel(like: Any, weights: Array) -> Any:
    """Weights in the structure of `like`."""
    return _each(weights.ndim > 1, lambda like, w: ravel_pytree(like)[1](w))(like, weights)


@jax.jit
def choose(members: Array, chosen: State, otherwise: State) -> State:
    """One state for the `members` that are true, and another for the rest."""
    return jax.tree.map(partial(jax.vmap(jnp.where), members), chosen, otherwise)


@partial(jax.jit, static_argnums=(0, 1))
def descend(
    loss: Loss,
    graph: Any,
    like: Any,
    state: State,
    data: Any,
    batches: Array,
    rates: Array,
    settings: Array,
    key: Array,
    context: Any,
) -> tuple[State, Array]:
    """Take one step for each batch. The loss of a skipped step is NaN."""
    weight_decay, max_norm, average_steps = settings
    stacked = state.weights.ndim > 1
    first = jax.tree.map(lambda p: p[0], like) if stacked else like
    decays, _ = ravel_pytree(jax.tree.map(lambda p: jnp.full_like(p, p.ndim > 1), first))

    def update(batch: Any, key: Array, state: State, rate: Array) -> tuple[State, Array]:
        def objective(params: Any) -> tuple[Array, Any]:
            model = nnx.merge(graph, params, state.buffers, copy=True)
            return loss(model, batch, key, context), nnx.state(model, nnx.Not(nnx.Param))

        params = unravel(first, state.weights)
        (value, buffers), gradients = jax.value_and_grad(objective, has_aux=True)(params)
        gradient, _ = ravel_pytree(gradients)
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

    def step(state: State, inputs: tuple[Array, Array]) -> tuple[State, Array]:
        rows, rate = inputs
        shared = _take(data, rows), jax.random.fold_in(key, 2 * state.moments.count.max())
        return _each(stacked, partial(update, *shared))(state, rate)

    return jax.lax.scan(step, state, (batches, rates))


@partial(jax.jit, static_argnums=(0, 1))
def validate(
    loss: Loss,
    graph: Any,
    like: Any,
    state: State,
    key: Array,
    context: Any,
    data: Any,
    batches: Array,
    labels: Array,
) -> Array:
    """The loss of each batch, whose label sets its key. Training has the even keys."""
    params = unravel(like, state.averaged)

    def score(batch: Any, key: Array, params: Any, buffers: Any) -> Array:
        return loss(nnx.merge(graph, params, buffers, copy=True), batch, key, context)

    def evaluate(inputs: tuple[Array, Array]) -> Array:
        rows, label = inputs
        shared = _take(data, rows), jax.random.fold_in(key, 2 * label + 1)
        return _each(state.weights.ndim > 1, partial(score, *shared))(params, state.buffers)

    return jax.lax.map(evaluate, (batches, labels))


def _take(data: Any, rows: Array) -> Any:
    return jax.tree.map(lambda a: a.at[rows].get(mode="promise_in_bounds"), data)
