"""Random crops and masks of flat patches."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Inexact

from jaxlens._arrays import Values, as_floating, on_host, require
from jaxlens.geometry import Patch
from jaxlens.survey._deviates import uniform_pair

#: The default range of a masked circle's radius, in units of the patch's side.
_RADII = (0.03, 0.1)


def random_crop(key: Array, maps: Values, shape: Sequence[Any]) -> Inexact[Array, "..."]:
    """Cut a window at a uniformly random place out of each block.

    Args:
        key: A JAX random key.
        maps: `(..., slice, ny, nx)`, or one map `(ny, nx)`. The slices of a block
            share a window; each index of the leading axes gets its own.
        shape: The rows and columns of the window, which never wraps round an edge.

    Returns:
        Maps, `(..., slice, *shape)`.
    """
    array = as_floating("maps", maps)
    if array.ndim < 2:
        raise ValueError(f"maps has shape {array.shape}, but must end in (ny, nx)")
    if len(shape) != 2 or any(
        n not in range(1, m + 1) for n, m in zip(shape, array.shape[-2:], strict=True)
    ):
        raise ValueError(
            f"shape must be two positive integers within the maps' {array.shape[-2:]}, not {shape}"
        )
    return _random_crop(key, array, (int(shape[0]), int(shape[1])))


def random_mask(
    key: Array,
    patch: Patch,
    batch_shape: Sequence[int] = (),
    *,
    circles: int | np.integer = 12,
    radius_arcmin: Values | None = None,
) -> Bool[Array, "... ny nx"]:
    """Draw masks of circular holes, which may overlap.

    This is the augmentation of section 2.1.1 of *The Shear-to-Cosmology Paradigm I*,
    arXiv:2511.22851, which gives no sizes. Centres are uniform, and holes continue
    across the opposite edge, so every pixel is equally likely to be hidden. The
    defaults hide 16% of a patch on average, with a scatter of 3%.

    Args:
        key: A JAX random key.
        patch: The patch to mask.
        batch_shape: The leading axes; each index gets its own mask.
        circles: The number of holes in each mask.
        radius_arcmin: The smallest and largest radius, between which radii are
            uniform. By default, 3% and 10% of the square root of the patch's area.
            Booleans cannot be NaN, so a bad traced range hides every pixel.

    Returns:
        `(*batch_shape, ny, nx)`, true where the sky is observed.
    """
    if circles < 0:
        raise ValueError(f"circles must not be negative, but is {circles}")
    if radius_arcmin is None:
        radius_arcmin = np.multiply(_RADII, math.sqrt(math.prod(patch.shape)) * patch.pixel_arcmin)
    radii = on_host(as_floating("radius_arcmin", radius_arcmin))
    message = f"radius_arcmin must be finite (smallest, largest), from 0 up, not {radius_arcmin}"
    require(radii.shape == (2,), message)
    valid = require((radii[0] >= 0) & (radii[0] <= radii[1]) & (radii[1] < np.inf), message)
    return _random_mask(key, radii, valid, patch, tuple(batch_shape), int(circles))


@functools.partial(jax.jit, static_argnums=2)
def _random_crop(key: Array, maps: Array, shape: tuple[int, int]) -> Array:
    blocks = maps.reshape(-1, *maps.shape[-3:])
    places = np.subtract(maps.shape[-2:], shape) + 1
    draws, _ = uniform_pair(key, (len(blocks), 2), np.float32)
    corners = jnp.ceil(draws * places[None]).astype(np.int32) - 1

    def crop(block: Array, corner: Array) -> Array:
        start = jnp.pad(corner, (block.ndim - 2, 0))
        return jax.lax.dynamic_slice(block, tuple(start), block.shape[:-2] + shape)

    return jax.vmap(crop)(blocks, corners).reshape(maps.shape[:-2] + shape)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _random_mask(
    key: Array,
    radii_arcmin: Array,
    valid: Any,
    patch: Patch,
    batch_shape: tuple[int, ...],
    circles: int,
) -> Array:
    draws, _ = uniform_pair(key, (*batch_shape, circles, 3, 1, 1), np.float32)
    smallest, largest = radii_arcmin / patch.pixel_arcmin
    grids = np.indices((1,) * len(batch_shape) + patch.shape, np.float32, sparse=True)[-2:]

    def punch(mask: Array, circle: Array) -> tuple[Array, None]:
        *centre, size = jnp.unstack(circle, axis=-3)
        offsets = (abs(grid - grid.size * at) for grid, at in zip(grids, centre, strict=True))
        dy, dx = (jnp.minimum(d, n - d) for d, n in zip(offsets, patch.shape, strict=True))
        return mask & (dy**2 + dx**2 >= (smallest + (largest - smallest) * size) ** 2), None

    whole = jnp.full(batch_shape + patch.shape, valid)
    return jax.lax.scan(punch, whole, jnp.moveaxis(draws, -4, 0))[0]
