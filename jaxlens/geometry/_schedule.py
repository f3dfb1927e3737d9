"""How the steps of a transform are cut up and kept apart, so that a CPU runs them in its cache."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array

part_of = functools.partial(jax.lax.dynamic_slice_in_dim, allow_negative_indices=False)
with_part = functools.partial(jax.lax.dynamic_update_slice_in_dim, allow_negative_indices=False)


def fenced(function: Callable[[Any], Any], x: Any, after: Array | None) -> Any:
    """`function(x)`, compiled apart from its neighbours and run once the scalar `after` is known.

    On a CPU, XLA would fuse a transposition or a gather with the arithmetic before it, and
    would start all zones at once, each in fresh memory. It does neither across a branch that
    depends on data. Other devices need no fence, and give None.
    """
    if after is None:
        return function(x)
    result = jax.eval_shape(function, x)

    def never(x: Any) -> Any:
        # An update of `x` needs no kernels for this branch.
        return x if jax.eval_shape(lambda: x) == result else jax.tree.map(jnp.zeros_like, result)

    always = (after == after) | jnp.isnan(after)
    return jax.lax.cond(always, lambda x: row_major(function(row_major(x))), never, x)


def row_major(tree: Any) -> Any:
    """Keep XLA from turning a transposition into another layout of its input or its result."""
    return jax.tree.map(lambda x: with_layout_constraint(x, Layout(tuple(range(x.ndim)))), tree)


def in_groups(update: Callable[[Any, int, Any], Any], count: int, most: int, state: Any) -> Any:
    """Apply `update(first, size, state)` to equal groups of at most `most` of `count` items.

    The last group may overlap the one before it, so an update must overwrite, not add.
    """
    groups = -(-count // max(most, 1))
    size = -(-count // groups)
    if groups == 1:
        return update(0, size, state)
    return jax.lax.fori_loop(
        0, groups, lambda i, x: update(jnp.minimum(i * size, count - size), size, x), state
    )
