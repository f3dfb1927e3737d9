"""JAX's own random numbers, at a third of their cost on a CPU.

On a CPU, JAX runs its Threefry hash as a loop over whole arrays. Here the same hash (Salmon et
al., *Parallel Random Numbers: As Easy as 1, 2, 3*, 2011) is plain arithmetic, which compiles
into one vectorised pass with its consumer.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl, threefry_prng_impl
from jaxtyping import Array

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def threefry(words: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """Hash the counters `(x, y)` under two key words, by Threefry-2x32 with 20 rounds."""
    schedule = (words[0], words[1], words[0] ^ words[1] ^ _PARITY)
    x, y = x + schedule[0], y + schedule[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = ((y << bits) | (y >> (32 - bits))) ^ x
        x, y = x + schedule[group % 3], y + (schedule[(group + 1) % 3] + group)
    return x, y


def unrolled(key: Array) -> Array:
    """A key that draws what `key` draws, but sooner."""
    if jax.random.key_impl(key) != "threefry2x32" or not jax.threefry_partitionable.value:
        return key
    return jax.random.wrap_key_data(jax.random.key_data(key), impl=_UNROLLED)


def _bits(words: Array, width: int, shape: Any) -> Array:
    if width != 32 or math.prod(shape) >= 2**32:
        return threefry_prng_impl.random_bits(words, width, shape)
    counter = jax.lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    return jnp.bitwise_xor(*threefry(words, jnp.zeros_like(counter), counter))


_UNROLLED = define_prng_impl(
    key_shape=threefry_prng_impl.key_shape,
    seed=threefry_prng_impl.seed,
    split=threefry_prng_impl.split,
    fold_in=threefry_prng_impl.fold_in,
    random_bits=_bits,
)
