"""Large batches of maps, worked through in slices that stay in a CPU's cache."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxlens._device import on_cpu


def in_slices(function: Callable[..., Any], *arrays: Any, axes: int, most_bytes: int) -> Any:
    """`function(*arrays)`, for a function that treats each entry of a batch on its own.

    Large temporaries are mapped anew at each call, which can cost more than the arithmetic.

    Args:
        function: Gives arrays that lead with the batch axes of the first array.
        arrays: The others have the rank of the first and broadcast to its batch, or are None.
        axes: How many trailing axes are not batch axes.
        most_bytes: The size of a slice of the first array, unless one entry is larger.
    """
    shape, size = arrays[0].shape, arrays[0].size * arrays[0].dtype.itemsize
    long = [axis for axis, n in enumerate(shape[:-axes]) if n > 1]
    if size <= most_bytes or not long or not on_cpu():
        return function(*arrays)
    axis, count = long[0], shape[long[0]]
    most = max(most_bytes * count // size, 1)
    # A remainder costs a second program and a copy of the result.
    length = next((n for n in range(most, most // 2, -1) if count % n == 0), most)
    whole = count - count % length

    def cut(start: int, stop: int) -> list[Array | None]:
        return [
            None
            if x is None or x.shape[axis] == 1
            else jax.lax.slice_in_dim(x, start, stop, 1, axis)
            for x in arrays
        ]

    def apply(parts: list[Array | None]) -> Any:
        filled = (x if part is None else part for x, part in zip(arrays, parts, strict=True))
        return in_slices(function, *filled, axes=axes, most_bytes=most_bytes)

    slices = jax.tree.map(
        lambda x: x.reshape(-1, *shape[:axis], length, *x.shape[axis + 1 :]), cut(0, whole)
    )
    results = jax.tree.map(
        lambda x: x.reshape(*shape[:axis], whole, *x.shape[axis + 2 :]), jax.lax.map(apply, slices)
    )
    if whole == count:
        return results
    return jax.tree.map(lambda *x: jnp.concatenate(x, axis), results, apply(cut(whole, count)))
