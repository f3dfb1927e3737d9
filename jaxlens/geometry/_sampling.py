"""The values of many scalar fields at some of a geometry's pixels."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Int

from jaxlens.geometry import legendre
from jaxlens.geometry.base import Geometry
from jaxlens.geometry.rings import take
from jaxlens.geometry.sphere import Sphere
from jaxlens.geometry.staircase import depth_from

#: The most pixels times orders that `RingSampler` tabulates, in about 100 MB.
_MOST_WAVES = 10_000_000
#: Each step is cut into this many products, which need less padding and share CPU threads.
_PARTS = 9


class MapSampler(eqx.Module):
    """Synthesises whole maps, and picks the pixels from them."""

    pixels: Int[Array, " row"]

    def __call__(self, modes: Complex[Array, "modes field"], geometry: Geometry) -> Array:
        """The fields' values, `(row, field)`."""
        maps = geometry.from_harmonic(modes.T)
        return take(maps.reshape(len(maps), -1), self.pixels, 1).T


class RingSampler(eqx.Module):
    """Sums over degrees on the pixels' rings alone, and then over orders at each pixel.

    Both steps are matrix products. On a survey's footprint at low resolution they
    are several times faster than a whole transform.

    Attributes:
        places: For each run of orders, the packed place of each `(order, degree)`.
        functions: Its Legendre functions, `(order, ring, degree)`.
        waves: For each run of rings, the cosines and sines `(ring, pixel, order x 2)`.
    """

    places: tuple[Int[Array, "..."], ...]
    functions: tuple[Float[Array, "..."], ...]
    waves: tuple[Float[Array, "..."], ...]

    def __call__(self, modes: Complex[Array, "modes field"], geometry: Geometry) -> Array:
        """The fields' values, `(row, field)`. Some rows are padding."""
        columns = jnp.concatenate([modes.real, modes.imag], axis=1)
        sums = [
            jnp.matmul(table, take(columns, index, 0), precision="highest")
            for table, index in zip(self.functions, self.places, strict=True)
        ]
        rings = jnp.concatenate(sums).swapaxes(0, 1).reshape(sums[0].shape[1], -1, modes.shape[1])
        parts = jnp.split(rings, np.cumsum([len(table) for table in self.waves[:-1]], dtype=int))
        values = [
            jnp.matmul(table, part, precision="highest").reshape(-1, modes.shape[1])
            for table, part in zip(self.waves, parts, strict=True)
        ]
        return jnp.concatenate(values)


def build_sampler(
    geometry: Geometry, pixels: np.ndarray
) -> tuple[MapSampler | RingSampler, np.ndarray]:
    """A sampler of some increasing flat pixel indices, and the row that it gives each."""
    if not isinstance(geometry, Sphere) or pixels.size * geometry.lmax > _MOST_WAVES:
        return MapSampler(jax.device_put(pixels.astype(np.int32))), np.arange(pixels.size)
    import healpy

    theta, phi = healpy.pix2ang(geometry.nside, pixels)
    theta, lengths = np.unique(theta, return_counts=True)
    m = np.arange(geometry.lmax + 1)
    places, functions = zip(*(_legendre(geometry, theta, run) for run in _parts(m)), strict=True)
    used = [np.arange(part.max()) < part[:, None] for part in _parts(lengths)]
    waves = [np.zeros((*x.shape, 2 * m.size), geometry.dtype) for x in used]
    starts = np.cumsum([x.sum() for x in used])[:-1]
    for table, where, angles in zip(waves, used, np.split(phi, starts), strict=True):
        table[where] = (np.exp(-1j * np.outer(angles, m)) * np.where(m > 0, 2, 1)).view(float)
    sampler = RingSampler(*jax.device_put((places, functions, tuple(waves))))
    return sampler, np.flatnonzero(np.concatenate(used, axis=None))


def _parts(values: np.ndarray) -> list[np.ndarray]:
    return np.array_split(values, min(_PARTS, 1 + values.size // 10))


def _legendre(sky: Sphere, theta: np.ndarray, m: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The packed places of a run of orders' coefficients, and their functions on the rings."""
    import healpy

    shape = legendre.BlockShape(theta, m, depth_from(int(m[0]), sky.lmax), 0, sky.lmax)
    table = legendre.tabulate(shape, sky.dtype)
    ell = shape.first_ell[:, None] + np.arange(2 * shape.depth).reshape(-1, 2).T.ravel()
    exists = (m[:, None] <= ell) & (ell <= sky.lmax)
    places = healpy.Alm.getidx(sky.lmax, ell, m[:, None]) * exists
    table = table.reshape(*ell.shape, theta.size).swapaxes(1, 2) * exists[:, None]
    return places.astype(np.int32), np.ascontiguousarray(table)
