"""Degrade and rotate HEALPix maps by averaging pixels, which suits masks and noise."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Inexact, Int

from jaxlens._arrays import (
    Values,
    as_floating,
    complex_dtype,
    real_dtype,
    require,
    require_good_pixels,
    whole_number,
    zero_outside,
)
from jaxlens.geometry._weights import as_map_weights, as_non_negative
from jaxlens.geometry.base import require_spin
from jaxlens.geometry.frames import as_rotation
from jaxlens.geometry.rings import take

#: Points tabulated at once.
_CHUNK = 2**16
#: Points along an old pixel's side, where the two grids do not line up.
_OVERSAMPLING = 3


class RegridPlan(eqx.Module):
    """Which old pixels lie under each new one; the plan of `regrid_maps`.

    Each new pixel is sampled at the centres of `samples` by `samples` equal parts.
    Build the plan with float64 enabled to get float64 accuracy for shear.

    Args:
        nside: The resolution of the maps, which are in RING order.
        new_nside: That of the result: the same, by default, or lower.
        rotation: As for `RotationPlan`. By default there is none.
        samples: By default `nside / new_nside` if the grids line up, which takes each old
            pixel exactly once, and otherwise three times that. 1 takes the nearest pixel.
        memory_gb: Refuse to build larger tables than this. A point takes 12 bytes.

    Example:
        >>> regrid_maps(np.arange(48) < 4, RegridPlan(2, 1))[:5].tolist()
        [0.25, 0.25, 0.25, 0.25, 0.0]
    """

    nside: int = eqx.field(static=True)
    pixels: Int[Array, "new points"] = eqx.field(repr=False)
    #: What carries shear from the centre of each old pixel to that of the new one.
    phases: Complex[Array, "new points"] = eqx.field(repr=False)

    def __init__(
        self,
        nside: Any,
        new_nside: Any = None,
        *,
        rotation: Any = None,
        samples: Any = None,
        memory_gb: float | int = 3.8,
    ) -> None:
        self.nside = nside = whole_number("nside", nside, 1, 8192)
        new = whole_number("new_nside", nside if new_nside is None else new_nside, 1, nside)
        matrix = np.eye(3) if rotation is None else as_rotation(rotation).as_matrix()
        if samples is None:
            aligned = rotation is None and nside % new == 0
            samples = math.ceil(nside * (1 if aligned else _OVERSAMPLING) / new)
        samples = whole_number("samples", samples, 1, 2**16)
        shape, dtype = (12 * new**2, samples**2), jax.dtypes.canonicalize_dtype(complex)
        gigabytes = math.prod(shape) * (4 + dtype.itemsize) / 1e9
        require(
            gigabytes <= memory_gb,
            f"new_nside={new} with {samples=} needs {gigabytes:.3g} GB, but {memory_gb=}: "
            "raise it, or degrade before rotating",
        )
        pixels, phases = np.empty(shape, np.int32), np.empty(shape, dtype)
        rows = max(_CHUNK // samples**2, 1)
        for start in range(0, len(pixels), rows):
            chunk = np.arange(start, min(start + rows, len(pixels)))
            pixels[chunk], phases[chunk] = _tabulate(chunk, nside, new, samples, matrix)
        self.pixels, self.phases = jax.device_put((pixels, phases))


def regrid_maps(
    maps: Values, plan: RegridPlan, weights: Values | None = None, *, spin: Any = None
) -> Inexact[Array, "..."]:
    """Degrade or rotate maps: each new pixel is the weighted mean of what it covers.

    Shear is parallel-transported to the new pixel's centre before it is averaged.
    Nothing rings, and nothing leaks out of a mask. The new mask, or mean weight,
    is `regrid_maps(weights, plan)`.

    Degrading keeps noise independent between pixels. Rotating at one resolution smooths by
    about a pixel and correlates neighbours, so treat mocks alike, or degrade as you rotate.

    Args:
        maps: `(..., npix)` in RING order. Real maps are scalars, and complex ones shear.
        plan: The resolutions and the rotation.
        weights: Non-negative weights: one map, or an array that has every axis of `maps`
            and broadcasts against it. Pixels of zero weight may hold anything.
        spin: Must be 2 for complex maps, to confirm that they are shear.

    Returns:
        `(..., 12 new_nside**2)`, zero where all the weight is.
    """
    maps = _as_maps("maps", maps, plan)
    require_spin(maps, spin)
    if weights is None:
        require_good_pixels("maps", maps)
        return _mean(maps, plan)
    weights = as_non_negative("weights", _as_maps("weights", weights, plan))
    weights = as_map_weights("weights", weights, maps, 1)
    return _weighted_mean(zero_outside("maps", maps, weights), weights, plan)


def _as_maps(name: str, maps: Values, plan: RegridPlan) -> Any:
    array, npix = as_floating(name, maps), 12 * plan.nside**2
    require(
        array.shape[-1:] == (npix,),
        f"{name} has shape {array.shape}, but the plan's nside {plan.nside} has {npix} pixels",
    )
    return array


@jax.jit
def _mean(maps: Array, plan: RegridPlan) -> Array:
    values = take(maps, plan.pixels, maps.ndim - 1)
    if jnp.iscomplexobj(maps):
        values *= jnp.broadcast_to(plan.phases.astype(complex_dtype(maps.dtype)), values.shape)
    return values.mean(-1)


@jax.jit
def _weighted_mean(maps: Array, weights: Array, plan: RegridPlan) -> Array:
    weights = weights.astype(real_dtype(maps.dtype))
    total = _mean(weights, plan)
    return _mean(maps * weights, plan) / jnp.where(total == 0, 1, total)


def _tabulate(
    chunk: np.ndarray, nside: int, new: int, samples: int, matrix: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The old pixels under some new ones, and their phases."""
    import healpy

    x, y, face = healpy.pix2xyf(new, chunk[:, None])
    dx, dy = np.indices((samples, samples)).reshape(2, -1)
    parts = healpy.xyf2pix(new * samples, x * samples + dx, y * samples + dy, face)
    points = np.tensordot(matrix.T, healpy.pix2vec(new * samples, parts), 1)
    pixels = healpy.vec2pix(nside, *points)
    target = np.tensordot(matrix.T, _basis(*healpy.pix2vec(new, chunk[:, None])), 1)
    # The product of two bases has the phase by which they differ after parallel transport.
    turn = (target * _basis(*healpy.pix2vec(nside, pixels)).conj()).sum(0)
    return pixels, turn / turn.conj()


def _basis(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """e_theta + i e_phi at some unit vectors, times sin(theta)."""
    return np.stack([z * x - 1j * y, z * y + 1j * x, -(x * x + y * y)])
