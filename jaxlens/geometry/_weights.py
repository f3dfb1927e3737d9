"""Checks on maps in redshift slices, and on their masks and weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import (
    Values,
    is_traced,
    on_host,
    plainly_good,
    real_dtype,
    require,
    require_good_pixels,
)
from jaxlens.geometry.base import Geometry


def as_slices(gamma: Values, geometry: Geometry, *, spin: int | None = None) -> Any:
    """Convert `gamma` to maps `(..., slice, *pixels)`, or say why it is none."""
    maps = geometry.as_maps("gamma", gamma, spin=spin)
    if maps.ndim == len(geometry.pixel_shape) or maps.size == 0:
        raise ValueError(
            f"gamma has shape {maps.shape}, but needs an axis of one or more redshift "
            "slices before its pixels: use gamma[None] for a single map"
        )
    return maps


def fits(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether `shape` broadcasts to `target` without enlarging it."""
    return len(shape) <= len(target) and all(
        n in (1, m) for n, m in zip(shape[::-1], target[::-1], strict=False)
    )


def as_weights(name: str, weights: Values, geometry: Geometry) -> Any:
    """Convert to real maps; negative or infinite values raise, or become NaN if traced."""
    return as_non_negative(name, geometry.as_maps(name, weights, spin=0))


def as_non_negative(name: str, maps: Any) -> Any:
    """The check of `as_weights`, for an array whose shape is known to be right."""
    require(maps.dtype.kind == "f", f"{name} must be real")
    values = on_host(maps)
    good = (values >= 0) & (values < np.inf)
    require(good, f"{name} must be finite and non-negative")
    return jnp.where(good, maps, jnp.nan) if is_traced(maps) else maps


def as_map_weights(name: str, weights: Any, maps: Any, pixel_axes: int) -> Any:
    """Give one map of weights the rank of `maps`; several must have it already."""
    if weights.ndim == pixel_axes:
        weights = weights.reshape((1,) * (maps.ndim - pixel_axes) + weights.shape)
    if weights.ndim != maps.ndim or not fits(weights.shape, maps.shape):
        raise ValueError(
            f"{name} has shape {weights.shape}, but must be one map or have every axis of "
            f"maps, {maps.shape}: use length 1 for those that share a mask"
        )
    return weights


def as_one_mask(mask: Values | None, geometry: Geometry) -> np.ndarray:
    """One concrete map of weights on the host; all ones for None."""
    if mask is None:
        return np.ones(geometry.pixel_shape)
    weights = np.asarray(as_weights("mask", mask, geometry), float)
    require(weights.shape == geometry.pixel_shape, f"mask must be one map, not {weights.shape}")
    return weights


def as_slice_mask(mask: Values | None, gamma: Any, geometry: Geometry) -> Any:
    """Give a mask shared by the slices of `gamma` its rank, and check the unmasked pixels."""
    if mask is None:
        require_good_pixels("gamma", gamma)
        return None
    maps = as_weights("mask", mask, geometry)
    axis = -len(geometry.pixel_shape) - 1
    target = gamma.shape[:axis] + geometry.pixel_shape
    if not fits(maps.shape, target):
        raise ValueError(
            f"mask has shape {maps.shape}, but must broadcast to {target}: "
            f"the shape of gamma, {gamma.shape}, without its slice axis"
        )
    batch = maps.shape[: axis + 1]
    maps = maps.reshape((1,) * (len(target) - maps.ndim) + batch + (1, *geometry.pixel_shape))
    require_good_where(gamma, maps)
    return maps


def require_good_where(gamma: Any, weights: Any) -> None:
    """Raise if a concrete `gamma` holds a bad pixel that has weight."""
    if not is_traced(gamma, weights) and not plainly_good(gamma):
        with jax.ensure_compile_time_eval():
            require_good_pixels("gamma", apply_mask(gamma, weights))


@jax.jit
def apply_mask(maps: Array, mask: Array) -> Array:
    """Zero the pixels where `mask` is zero, whatever they hold; NaN in it gives NaN."""
    return jnp.where(mask != 0, maps, 0) * jnp.sign(mask).astype(real_dtype(maps.dtype))
