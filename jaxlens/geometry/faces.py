"""HEALPix pixels rearranged without loss: into square base faces, and between orderings."""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact, Int

from jaxlens._arrays import Values, as_floating, is_traced, whole_number
from jaxlens.geometry.rings import take


class FacePlan(eqx.Module):
    """Which of the 12 HEALPix base faces to use, and where their pixels lie.

    These are the patches of section 6.3 of *Dark Energy Survey Year 3 results:
    likelihood-free, simulation-based wCDM inference*, arXiv:2403.02314.

    Args:
        nside: The resolution of the maps.
        mask: One RING map, whose positive pixels are the footprint. By default, the full sky.
        count: How many faces to keep. By default, all that the footprint touches.

    Attributes:
        nside: The side of a face.
        faces: The faces' numbers, which are NESTED pixels at nside 1. Those that hold
            most of the footprint come first.
        sky_fraction: The part of the whole sky that the footprint covers in each.
        discarded: The part of the footprint that lies in other faces.
        pixels: The RING pixel at each place of each face.

    Example:
        >>> plan = FacePlan(4, mask=np.arange(192) < 24, count=3)
        >>> plan.faces.tolist(), float(plan.discarded)
        ([0, 1, 2], 0.25)
        >>> to_faces(np.zeros((8, 192)), plan).shape
        (8, 3, 4, 4)
    """

    nside: int = eqx.field(static=True)
    faces: Int[Array, " face"]
    sky_fraction: Float[Array, " face"]
    discarded: Float[Array, ""]
    pixels: Int[Array, "face nside nside"] = eqx.field(repr=False)

    def __init__(self, nside: Any, mask: Values | None = None, count: Any = None) -> None:
        import healpy

        self.nside = nside = whole_number("nside", nside, 1, 8192)
        if is_traced(mask):
            raise ValueError("mask is traced: build the plan outside jit and pass it in")
        face, y, x = np.indices((12, nside, nside), sparse=True)
        pixels = healpy.xyf2pix(nside, x, y, face)
        weights = np.ones(pixels.size) if mask is None else np.asarray(as_floating("mask", mask))
        if weights.shape != (pixels.size,):
            raise ValueError(f"mask has shape {weights.shape}, but {nside=} needs ({pixels.size},)")
        if weights.dtype.kind == "c" or not 0 <= weights.min() <= weights.max() < np.inf:
            raise ValueError("mask must be finite and non-negative")
        covered = np.count_nonzero(weights[pixels], axis=(1, 2))
        touched = np.count_nonzero(covered)
        if not touched:
            raise ValueError("mask is zero everywhere")
        count = touched if count is None else whole_number("count", count, 1, 12)
        if count > touched:
            raise ValueError(f"count is {count}, but mask touches only {touched} faces")
        faces = np.argsort(-covered, kind="stable")[:count]
        self.faces = jax.device_put(faces.astype(np.int32))
        self.sky_fraction = jax.device_put(covered[faces] / pixels.size)
        self.discarded = jax.device_put(1 - covered[faces].sum() / covered.sum())
        self.pixels = jax.device_put(pixels[faces].astype(np.int32))


def to_faces(maps: Values, plan: FacePlan) -> Inexact[Array, "..."]:
    """Lay RING maps out as square images, in which neighbouring pixels are adjacent.

    Values are only moved. None is masked or checked, and shear stays in the
    (theta, phi) basis. Place `[0, 0]` is a face's southern corner; the column grows
    to the north-east and the row to the north-west, as HEALPix's x and y do.

    Args:
        maps: `(..., npix)`, real or complex.
        plan: The faces.

    Returns:
        `(..., face, nside, nside)`.
    """
    array, nside = _as_healpix(maps)
    if nside != plan.nside:
        raise ValueError(f"maps has nside {nside}, but plan has nside {plan.nside}")
    return _gather(array, plan.pixels)


def from_faces(images: Values, plan: FacePlan) -> Inexact[Array, "..."]:
    """Undo `to_faces`: RING maps `(..., npix)`, which are zero in faces that the plan omits."""
    array = as_floating("images", images)
    if array.shape[-3:] != plan.pixels.shape:
        raise ValueError(f"images has shape {array.shape}, but must end in {plan.pixels.shape}")
    return _scatter(array, plan.pixels)


def to_ring(maps: Values, ordering: str) -> Inexact[Array, "..."]:
    """Put HEALPix maps in RING order, which every other function expects.

    Args:
        maps: `(..., npix)`.
        ordering: The order that they have: "RING", "NESTED" or "NEST", in either case.

    Example:
        >>> to_ring(np.arange(48), "nested")[:4].tolist()
        [3.0, 7.0, 11.0, 15.0]
    """
    return _reorder(maps, ordering, inverse=False)


def from_ring(maps: Values, ordering: str) -> Inexact[Array, "..."]:
    """Put RING maps in the given order: the inverse of `to_ring`."""
    return _reorder(maps, ordering, inverse=True)


def is_nested(ordering: str) -> bool:
    """Read the label of a HEALPix ordering, or raise `ValueError` if it names none."""
    label = str(ordering).strip().upper()
    if label not in ("RING", "NESTED", "NEST"):
        raise ValueError(f"ordering must be 'RING' or 'NESTED', not {ordering!r}")
    return label != "RING"


def _reorder(maps: Values, ordering: str, *, inverse: bool) -> Array:
    array, nside = _as_healpix(maps)
    if not is_nested(ordering):
        return jnp.asarray(array)
    if nside & (nside - 1):
        raise ValueError(f"maps has nside {nside}, but NESTED order needs a power of two")
    return _gather(array, _sources(nside, inverse))


@functools.lru_cache(maxsize=2)
def _sources(nside: int, inverse: bool) -> np.ndarray:
    import healpy

    convert = healpy.nest2ring if inverse else healpy.ring2nest
    return convert(nside, np.arange(12 * nside**2)).astype(np.int32)


def _as_healpix(maps: Values) -> tuple[Any, int]:
    """Maps and their nside."""
    array = as_floating("maps", maps)
    nside = math.isqrt(array.shape[-1] // 12) if array.ndim else 0
    if not nside or array.shape[-1] != 12 * nside**2:
        raise ValueError(f"maps has shape {array.shape}, but must end in 12 nside**2 pixels")
    return array, nside


@jax.jit
def _gather(maps: Array, pixels: Array) -> Array:
    return take(maps, pixels, maps.ndim - 1)


@jax.jit
def _scatter(images: Array, pixels: Array) -> Array:
    maps = jnp.zeros((*images.shape[:-3], 12 * pixels.shape[-1] ** 2), images.dtype)
    return maps.at[..., pixels].set(images, unique_indices=True)
