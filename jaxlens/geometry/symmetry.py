"""The flips and quarter turns of a patch."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact

from jaxlens._arrays import Values, as_floating, is_traced, nan_unless, on_host, require
from jaxlens.geometry.base import require_spin


def apply_symmetry(maps: Values, index: Values, *, spin: Any = None) -> Inexact[Array, "..."]:
    """Flip or turn patches about their centre.

    Real maps move as scalars; masks do too, and come back as 0.0 and 1.0. Complex
    maps are shear: a flip negates g2, and a quarter turn negates both components.
    E modes then move like a scalar, and B modes change sign under reflections, but for
    those at the Nyquist frequency, which have no one direction.

    Args:
        maps: `(..., ny, nx)`. All are treated alike; use `jax.vmap` for one index each.
        index: 0 to 7, which may be traced. Bit 0 reverses x, bit 1 reverses y, and
            bit 2 then exchanges x and y. So 0 is the identity, 3 the half turn, 5
            and 6 the quarter turns, and the rest are reflections. A patch that
            is not square has only 0 to 3.
        spin: Must be 2 for complex maps, to confirm that they are shear.

    Example:
        >>> apply_symmetry([[1, 2], [3, 4]], 5).tolist()
        [[2.0, 4.0], [1.0, 3.0]]
    """
    maps, count = _with_symmetry_count(maps, spin)
    number = on_host(index)
    require(
        not np.shape(index) and number.dtype.kind in "iu",
        f"index must be one integer, not {number.dtype} of shape {np.shape(index)}",
    )
    if not is_traced(number):
        require(
            0 <= number < count,
            f"index must be 0 to {count - 1} for patches of shape {maps.shape[-2:]}, not {index}",
        )
    return _apply(maps, number, count)


def random_symmetry(key: Array, maps: Values, *, spin: Any = None) -> Inexact[Array, "..."]:
    """Apply one of the symmetries that keep the patch's shape, drawn uniformly.

    The draw depends only on the key and on whether the patch is square, so one
    key moves a map and its mask together. See `apply_symmetry`.

    Args:
        key: A random key. Use `jax.vmap` over keys for one draw per sample.
        maps: `(..., ny, nx)`.
        spin: Must be 2 for complex maps, to confirm that they are shear.
    """
    maps, count = _with_symmetry_count(maps, spin)
    return _apply(maps, jax.random.randint(key, (), 0, count, jnp.int32), count)


def _with_symmetry_count(maps: Values, spin: Any) -> tuple[Any, int]:
    array = as_floating("maps", maps)
    require(array.ndim >= 2, f"maps must end in (ny, nx), but has shape {array.shape}")
    require_spin(array, spin)
    return array, 8 if array.shape[-1] == array.shape[-2] else 4


@jax.jit
def _apply(maps: Array, index: Array, count: Array) -> Array:
    ny, nx = maps.shape[-2:]
    flip_x, flip_y, exchange = (index & bit > 0 for bit in (1, 2, 4))
    y, x = jnp.indices((ny, nx))
    y, x = jnp.where(exchange, x, y), jnp.where(exchange, y, x)
    source = jnp.where(flip_y, ny - 1 - y, y) * nx + jnp.where(flip_x, nx - 1 - x, x)
    moved = jnp.take(maps.reshape(*maps.shape[:-2], ny * nx), source, axis=-1, mode="clip")
    unit = nan_unless((index >= 0) & (index < count), jnp.ones((), maps.real.dtype))
    if maps.dtype.kind != "c":
        return moved * unit
    return jax.lax.complex(
        moved.real * jnp.where(exchange, -unit, unit),
        moved.imag * jnp.where(flip_x ^ flip_y, -unit, unit),
    )
