"""A pass through shells, a few at a time, whether they are an array or a stream."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sized
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.tree_util import Partial
from jaxtyping import Array

from jaxlens._arrays import as_callable_tree, require, require_good_pixels
from jaxlens.geometry.base import Geometry

#: The most shells, and the most pixels, in memory and in one transform at a time.
_SHELLS_AT_ONCE = 8
_PIXELS_AT_ONCE = 2**25
_KEPT = "kept"


class Pass(NamedTuple):
    """What is done with the shells. Each function is at the top level of a module.

    Attributes:
        start: From the context and the shells' dtype to the first state.
        add: From the state, a group of shells, their weights and the context to the next.
        finish: From the last state and the context to the result.
    """

    start: Callable[..., Any]
    add: Callable[..., Any]
    finish: Callable[..., Any]


def keep(maps: Array) -> Array:
    """Mark maps of `Pass.add` that a gradient stores, if the shells are all in memory anyway."""
    return checkpoint_name(maps, _KEPT)


def is_stream(shells: Any) -> bool:
    """Whether shells come one at a time."""
    return callable(shells) or isinstance(shells, Iterator | np.memmap)


def pass_through(
    steps: Pass, name: str, shells: Any, weights: Any, context: Any, geometry: Geometry
) -> Any:
    """Check the shells and add them up, near to far.

    Args:
        steps: What to do.
        name: That of the argument which holds the shells, for messages.
        shells: An array; a function from a traced index to a map; or an iterator over maps
            or a `numpy.memmap`, which are read on the host.
        weights: A tree of arrays with the shells along their first axis. The last group is
            filled with repeated shells whose weights are all zero.
        context: Any tree.
        geometry: Where the shells live.
    """
    if callable(shells):
        shell = jax.eval_shape(shells, np.int32(0))
        _as_shells(name, jax.ShapeDtypeStruct((1, *shell.shape), shell.dtype), geometry)
        if isinstance(shells, Sized):
            _require_count(name, len(shells), weights)
        stream = as_callable_tree(shells)
    elif is_stream(shells):
        return _on_host(steps, name, iter(shells), weights, context, geometry)
    else:
        delta = _as_shells(name, shells, geometry)
        _require_count(name, len(delta), weights)
        stream = Partial(_pick, delta)
    return _on_device(steps, geometry.pixel_shape, not callable(shells), stream, weights, context)


def _pick(delta: Array, index: Array) -> Array:
    return jnp.take(delta, index, axis=0, mode="clip")


def _as_shells(name: str, shells: Any, geometry: Geometry) -> Any:
    if not isinstance(shells, jax.ShapeDtypeStruct):
        shells = geometry.as_maps(name, shells, spin=0)
        require_good_pixels(name, shells)
    if shells.shape[1:] != geometry.pixel_shape or shells.dtype.kind != "f":
        raise ValueError(
            f"each of {name} must be one real map of shape {geometry.pixel_shape}, "
            f"not {shells.dtype} of shape {shells.shape[1:]}: map over batches with jax.vmap"
        )
    return shells


def _count(weights: Any) -> int:
    return len(jax.tree.leaves(weights)[0])


def _require_count(name: str, count: int, weights: Any) -> None:
    expected = _count(weights)
    require(count == expected, f"{name} holds {count} maps, but z_edges bounds {expected} shells")


def _grouped(weights: Any, pixel_shape: tuple[int, ...]) -> tuple[Any, int, int]:
    """Split the shells into equal groups; also give their number and size."""
    count, most = _count(weights), max(_PIXELS_AT_ONCE // math.prod(pixel_shape), 1)
    groups = math.ceil(count / min(most, _SHELLS_AT_ONCE))
    size = math.ceil(count / groups)

    def split(x: Array) -> Array:
        padding = [(0, groups * size - count)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(groups, size, *x.shape[1:])

    return jax.tree.map(split, weights), groups, size


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _on_device(
    steps: Pass, pixel_shape: tuple[int, ...], held: bool, stream: Any, weights: Any, context: Any
) -> Any:
    grouped, groups, size = _grouped(weights, pixel_shape)
    indices = np.minimum(np.arange(groups * size, dtype=np.int32), _count(weights) - 1)

    # A gradient then stores the state before each group and, of a stream, none of the maps.
    policy = jax.checkpoint_policies.save_only_these_names(_KEPT) if held else None

    @functools.partial(jax.checkpoint, prevent_cse=False, policy=policy)
    def step(state: Any, group: Any) -> tuple[Any, None]:
        return steps.add(state, jax.vmap(stream)(group[0]), group[1], context), None

    start = steps.start(context, jax.eval_shape(stream, indices[0]).dtype)
    state, _ = jax.lax.scan(step, start, (indices.reshape(groups, size), grouped))
    return steps.finish(state, context)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _add_in_place(steps: Pass, state: Any, delta: Array, weights: Any, context: Any) -> Any:
    return steps.add(state, delta, weights, context)


def _on_host(
    steps: Pass, name: str, shells: Iterator[Any], weights: Any, context: Any, geometry: Geometry
) -> Any:
    (grouped, groups, size), state, count = _grouped(weights, geometry.pixel_shape), None, 0
    for group in range(groups):
        # A reader may reuse its buffer, and JAX's own copy may not be made until later.
        maps = [_as_shells(name, x[None], geometry).copy() for x in itertools.islice(shells, size)]
        count += len(maps)
        if not maps:
            break
        delta = jnp.concatenate(maps + maps[-1:] * (size - len(maps)))
        state = state or jax.jit(steps.start, static_argnums=1)(context, delta.dtype)
        own = jax.tree.map(operator.itemgetter(group), grouped)
        state = _add_in_place(steps, state, delta, own, context)
    _require_count(name, count + sum(1 for _ in shells), weights)
    return jax.jit(steps.finish)(state, context)
