"""Random deviates that cost little on a CPU.

Shape noise needs billions of deviates, and on a CPU JAX takes sines one at a time. Here a
Box-Muller transform is plain arithmetic, as is the hash, so that both compile into one
vectorised pass with their consumer.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens.simulate._threefry import threefry


def uniform_pair(key: Array, shape: tuple[int, ...], dtype: Any) -> tuple[Array, Array]:
    """Draw two arrays of independent deviates in (0, 1], in steps of 2^-31.

    An element depends on its flat index and on the last axis's length alone, so
    lengthening the first axis leaves the earlier entries as they were.
    """
    rows = (math.prod(shape[:-1]), shape[-1])
    counters = (jax.lax.broadcasted_iota(np.uint32, rows, axis).reshape(shape) for axis in (0, 1))
    hashed = threefry(jax.random.bits(key, (2,), np.uint32), *counters)
    u, v = (((word >> 1).astype(np.int32).astype(dtype) + 0.5) * 2.0**-31 for word in hashed)
    return u, v


def normal_pair(key: Array, shape: tuple[int, ...], dtype: Any) -> tuple[Array, Array]:
    """Draw two arrays of independent unit normals, which reach out to 6.6."""
    u, v = uniform_pair(key, shape, dtype)
    return direction(v, jnp.sqrt(-2 * jnp.log(u)))


def direction(turn: Array, radius: Array) -> tuple[Array, Array]:
    """The points of a given radius at an angle of `turn` - 1/2 whole turns."""
    half_angle = np.pi * (turn - 0.5)
    cos, sin = _taylor(half_angle**2, 0), half_angle * _taylor(half_angle**2, 1)
    return radius * (cos - sin) * (cos + sin), 2 * radius * sin * cos


def _taylor(square: Array, parity: int) -> Array:
    """cos(x) for parity 0, or sin(x) / x for parity 1, to 1e-8 for x within pi / 2."""
    total = jnp.ones_like(square)
    for n in range(12 + parity, 1, -2):
        total = 1 - square * total * (1 / (n * (n - 1)))
    return total
