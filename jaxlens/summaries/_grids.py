"""What moments and scattering share: masked E modes, and coarser grids for large scales."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Int

from jaxlens._arrays import Values, is_traced, real_dtype, require
from jaxlens.geometry import Geometry, Patch, Sphere
from jaxlens.geometry._weights import apply_mask, as_slices, require_good_where
from jaxlens.geometry.rings import take
from jaxlens.lensing.kaiser_squires import convergence_modes
from jaxlens.summaries.bands import to_device
from jaxlens.summaries.correlation import as_pair_weights

#: Coarsening leaves a patch at least this many pixels a side, and a sphere this nside.
_SHORTEST_SIDE = 8
#: The pixels in work at once: patches stay in the cache, and spheres share their tables.
_CHUNK = {Patch: 2**14, Sphere: 2**21}


class Grid(eqx.Module):
    """A geometry whose pixels are blocks of `factor` by `factor` pixels of a finer one."""

    geometry: Geometry
    factor: int = eqx.field(static=True)
    modes: Int[Array, " modes"] | None = None
    phase: Complex[Array, " modes"] | None = None
    members: Int[Array, "member pixel"] | None = None

    def __init__(self, fine: Any, factor: int) -> None:
        self.geometry, self.factor = fine, factor
        if factor > 1:
            blocks = _sphere_blocks if isinstance(fine, Sphere) else _patch_blocks
            self.geometry, modes, phase, block = blocks(fine, factor)
            members = np.argsort(block, axis=None, kind="stable").reshape(-1, factor**2).T
            self.modes, self.members = jax.device_put((np.int32(modes), np.int32(members)))
            self.phase = to_device(phase, fine)

    def crop(self, modes: Array) -> Array:
        """Keep those of the finer geometry's `(..., modes)` that this one resolves."""
        if self.modes is None:
            return modes
        return times(take(modes, self.modes, modes.ndim - 1), self.phase)

    def pool(self, seen: Array) -> Array:
        """Average `(sample, pixel)` of the finer geometry over the blocks."""
        return seen if self.members is None else take(seen, self.members, 1).mean(1)


def coarsest_factor(geometry: Any, most: float | int) -> int:
    """The largest power of two, up to `most`, by which a geometry can be coarsened."""
    sides = geometry.shape if isinstance(geometry, Patch) else (geometry.nside,)
    most = min(most, min(sides) / _SHORTEST_SIDE)
    return math.gcd(*sides, 2 ** int(math.log2(max(most, 1))))


def _patch_blocks(fine: Patch, factor: int) -> tuple[Any, ...]:
    """The coarse patch, its modes among the fine ones, their phases, and each pixel's block."""
    ny, nx = (n // factor for n in fine.shape)
    coarse = Patch((ny, nx), [side * factor for side in fine.sides_arcmin])
    y, x = np.fft.fftfreq(ny)[:, None], np.fft.rfftfreq(nx)[None]
    modes = np.rint(y * ny) % fine.shape[0] * (fine.shape[1] // 2 + 1) + np.rint(x * nx)
    # Sampling at the blocks' centres, without the lopsided Nyquist modes, commutes with flips.
    phase = np.exp(1j * np.pi * (y + x) * (1 - 1 / factor)) * (np.maximum(abs(y), x) < 0.5 - 1e-9)
    row, column = np.indices(fine.shape) // factor
    return coarse, modes.ravel(), phase.ravel(), row * nx + column


def _sphere_blocks(fine: Sphere, factor: int) -> tuple[Any, ...]:
    """The same on the sphere."""
    import healpy as hp

    coarse = Sphere(fine.nside // factor, fine.lmax // factor, (0,), fine.dtype)
    modes = np.flatnonzero(np.asarray(fine.degree) <= coarse.lmax)
    block = hp.ang2pix(coarse.nside, *hp.pix2ang(fine.nside, np.arange(*fine.pixel_shape)))
    return coarse, modes, np.ones(modes.size, complex), block


def times(modes: Array, table: Any) -> Array:
    """Multiply complex modes by a table that matches their last axes, at their precision."""
    table = table.reshape((1,) * (modes.ndim - table.ndim) + table.shape)
    if jnp.iscomplexobj(table):
        return modes * table.astype(modes.dtype)
    table = table.astype(real_dtype(modes.dtype))
    return jax.lax.complex(modes.real * table, modes.imag * table)


def as_masked(gamma: Values, weights: Values | None, geometry: Geometry) -> tuple[Any, Any]:
    """Check maps `(..., bin, *pixels)` and their weights, and give both one rank."""
    maps = as_slices(gamma, geometry)
    mask = as_pair_weights(weights, maps, geometry)
    require_good_where(maps, mask)
    if not is_traced(mask):
        axes = len(geometry.pixel_shape)
        require(
            np.any(np.all(np.asarray(mask) > 0, -axes - 1), tuple(range(-axes, 0))),
            "weights leaves a sample with no pixel that is observed in every bin",
        )
    return maps, mask


def summarise(
    summary: Callable[[Array, Array], Any],
    maps: Array,
    weights: Array,
    geometry: Geometry,
    iterations: Any,
) -> Any:
    """Apply `summary(modes, seen)` to the samples of `as_masked`, a few at a time.

    It gets the modes `(sample, bin, modes)` of the weighted convergence, and the footprint
    `(sample, pixel)` as 0 and 1. Its results lead with the samples too.
    """
    axis = maps.ndim - len(geometry.pixel_shape) - 1
    batch, bins = maps.shape[:axis], maps.shape[axis]
    count, most = math.prod(batch), _CHUNK[type(geometry)] // math.prod(maps.shape[axis:])
    size = max(n for n in range(1, max(most, 1) + 1) if count % n == 0)
    weights = weights.astype(real_dtype(maps.dtype))
    weights = jnp.broadcast_to(weights, batch + weights.shape[axis:])

    def one_chunk(chunk: tuple[Array, Array]) -> Any:
        maps, weights = chunk
        seen = jnp.sign(weights)
        weights *= seen.sum(2, keepdims=True) / weights.sum(2, keepdims=True)
        maps = apply_mask(maps, weights)
        maps = times(maps, weights) if jnp.iscomplexobj(maps) else maps * weights
        maps = maps.reshape(size, bins, *geometry.pixel_shape)
        if jnp.iscomplexobj(maps):
            modes = convergence_modes(maps, geometry, iterations)[..., 0, :]
        else:
            modes = geometry.to_harmonic(maps, 0, iterations)
        return summary(modes, seen.prod(1).astype(real_dtype(modes.dtype)))

    chunks = tuple(x.reshape(count // size, size, x.shape[axis], -1) for x in (maps, weights))
    results = jax.lax.map(one_chunk, chunks)
    return jax.tree.map(lambda x: x.reshape(batch + x.shape[2:]), results)


def flatten(batch: tuple[int, ...], *parts: Any) -> Array:
    """Join arrays that lead with `batch` into one vector for each sample."""
    return jnp.concatenate([jax.lax.collapse(x, len(batch)) for x in parts], axis=-1)
