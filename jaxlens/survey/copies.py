"""Several copies of a survey's footprint on one simulated sky."""

import functools
import itertools
import math
import warnings
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact

from jaxlens._arrays import Values, as_floating, require
from jaxlens.geometry import Geometry, Sphere
from jaxlens.geometry._weights import as_one_mask

#: Quarter turns about the pole, each with or without a half turn about the x axis.
_ROTATIONS = tuple(itertools.product((False, True), range(4)))
_MOST_OVERLAP = 0.02
#: The pixels of a run, in a `Cover`.
_RUN = 16


class Footprints(eqx.Module):
    """Cuts copies of a footprint from a sky, and moves each to the survey's own place.

    The copies are related by the eight rotations that take HEALPix pixels to pixels.
    Nothing is interpolated, and those rotations leave shear unchanged in the (theta, phi)
    basis, so scalars and shear move alike and exactly. The rotations of least overlap
    are chosen; the first copy is the footprint itself.

    Args:
        geometry: A `Sphere`; or a `Patch`, which holds one copy.
        mask: The footprint is where this is above zero. By default, everywhere.
        count: The number of copies, from 1 to 8.

    Attributes:
        overlap: `(copy, copy)`, the share of the footprint's area that two copies have in
            common. It is zero on the diagonal. Copies that overlap are not independent,
            and more than 2% warns.

    Example:
        >>> north = np.arange(48) < 20
        >>> Footprints(Sphere(2), north, 2).overlap.tolist()
        [[0.0, 0.0], [0.0, 0.0]]
    """

    overlap: np.ndarray | Array
    pixels: Any = eqx.field(repr=False)
    pixel_shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, geometry: Geometry, mask: Values | None = None, count: Any = 1) -> None:
        most = len(_ROTATIONS) if isinstance(geometry, Sphere) else 1
        if not isinstance(count, int | np.integer) or not 1 <= count <= most:
            raise ValueError(
                f"a {type(geometry).__name__} holds from 1 to {most} footprints, not {count!r}"
            )
        inside = as_one_mask(mask, geometry) > 0
        require(inside.any(), "mask is empty")
        own = np.flatnonzero(inside)
        copies = own[None] if count == 1 else _rotated(own, inside.size)
        shared = _shared(copies, inside.size)
        choices = ([0, *rest] for rest in itertools.combinations(range(1, len(copies)), count - 1))
        best = min(choices, key=lambda chosen: shared[np.ix_(chosen, chosen)].sum())
        self.overlap = shared[np.ix_(best, best)]
        if self.overlap.max() > _MOST_OVERLAP:
            message = (
                f"{count} footprints do not fit: two share {self.overlap.max():.0%} of their area"
            )
            warnings.warn(message, stacklevel=3)
        self.pixels, self.pixel_shape = jax.device_put(copies[best].astype(np.int32)), inside.shape

    def cut(self, maps: Values) -> Inexact[Array, "..."]:
        """Turn `(..., *pixels)` into `(..., copy, *pixels)`, zero outside the footprint."""
        array = jnp.asarray(as_floating("maps", maps))
        if array.shape[-len(self.pixel_shape) :] != self.pixel_shape:
            raise ValueError(f"maps has shape {array.shape}, but must end in {self.pixel_shape}")
        return _cut(self, array)

    def gather(self, maps: Array) -> Array:
        """The values in each copy, `(..., copy, n)`, in the order of the footprint's pixels."""
        values = _take_from_each(maps.reshape(-1, math.prod(self.pixel_shape)), self.pixels)
        return values.reshape(maps.shape[: -len(self.pixel_shape)] + self.pixels.shape)

    def spread(self, values: Array) -> Array:
        """Turn values `(..., n)` in the footprint's pixels into maps."""
        rows, size = values.reshape(-1, values.shape[-1]), math.prod(self.pixel_shape)

        def scatter(row: Array, own: Array) -> Array:
            return jnp.zeros(size, row.dtype).at[own].set(row, unique_indices=True)

        # With one index for all rows, XLA would transpose the maps.
        maps = jax.vmap(scatter)(rows, jnp.broadcast_to(self.pixels[0], rows.shape))
        return maps.reshape(values.shape[:-1] + self.pixel_shape)


@jax.jit
def _cut(footprints: Footprints, maps: Array) -> Array:
    return footprints.spread(footprints.gather(maps))


class Cover(eqx.Module):
    """Short runs of pixels that cover some footprints: far cheaper to gather than single pixels."""

    runs: Array = eqx.field(repr=False)
    places: Array = eqx.field(repr=False)
    length: int = eqx.field(static=True)

    def __init__(self, footprints: Footprints) -> None:
        self.length = math.gcd(math.prod(footprints.pixel_shape), _RUN)
        run, offset = np.divmod(np.asarray(footprints.pixels), self.length)
        runs = np.flatnonzero(np.bincount(run.ravel()))
        places = np.searchsorted(runs, run) * self.length + offset
        self.runs, self.places = (jax.device_put(x.astype(np.int32)) for x in (runs, places))

    @property
    def pixels(self) -> Array:
        """The flat index of each covered pixel."""
        offsets = jnp.arange(self.length, dtype=self.runs.dtype)
        return (self.runs[:, None] * self.length + offsets[None]).ravel()

    def gather(self, maps: Array) -> Array:
        """Turn `(map, *pixels)` into `(map, covered pixel)`."""
        rows = maps.reshape(len(maps), -1, self.length)
        return _take_from_each(rows, self.runs).reshape(len(maps), -1)

    def cut(self, values: Array) -> Array:
        """Turn `(map, covered pixel)` into `(copy, map, n)`, for the n pixels of a footprint."""
        return _take_from_each(values, self.places).swapaxes(0, 1)


def _take_from_each(maps: Array, index: Array) -> Array:
    """`maps[:, index]`, which XLA would write with the first axis last, and then transpose."""
    take = functools.partial(jnp.take, axis=0, mode="clip")
    return jax.vmap(take)(maps, jnp.broadcast_to(index, (len(maps), *index.shape)))


def _rotated(pixels: np.ndarray, npix: int) -> np.ndarray:
    import healpy

    nside = math.isqrt(npix // 12)
    theta, phi = healpy.pix2ang(nside, pixels)
    return np.stack(
        [
            healpy.ang2pix(
                nside, np.pi - theta if flip else theta, (-phi if flip else phi) + turns * np.pi / 2
            )
            for flip, turns in _ROTATIONS
        ]
    )


def _shared(copies: np.ndarray, npix: int) -> np.ndarray:
    covered = np.zeros((len(copies), npix), bool)
    np.put_along_axis(covered, copies, True, axis=1)
    return np.stack([row[copies].mean(1) for row in covered]) - np.eye(len(copies))
