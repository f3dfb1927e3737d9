"""Lagrange interpolation of HEALPix maps, along the rings and then across them."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Inexact, Int, UInt32

from jaxlens._arrays import real_dtype
from jaxlens.geometry.rings import colatitude, take

#: Longitudes are integers in units of one turn / 2^32. They wrap by themselves, and
#: fix the position within a pixel far better than float32 would.
_TURN = 2.0**32
#: The rings nearest a pole have too few pixels to interpolate along. This many are
#: resampled to `_POLAR_LENGTH` points each, by a spline through twice as many rings.
_POLAR_RINGS = 4
_POLAR_LENGTH = 32


def fixed_longitude(phi: np.ndarray) -> np.ndarray:
    """Radians as the integers that `RingStencil.interpolate` takes."""
    return (np.rint(phi / (2 * np.pi) % 1 * _TURN) % _TURN).astype(np.uint32)


def _polar_splines(nside: int) -> tuple[np.ndarray, np.ndarray]:
    """Matrices from the first pixels to the resampled polar rings, for scalars and shear."""
    from scipy.interpolate import RBFInterpolator

    def plane(lengths: list[int]) -> np.ndarray:
        radii = nside * np.tan(colatitude(nside, np.arange(len(lengths)) + 1) / 2)
        rings = zip(radii, lengths, strict=True)
        return np.concatenate([r * np.exp(2j * np.pi * (np.arange(n) + 0.5) / n) for r, n in rings])

    known = plane([4 * (ring + 1) for ring in range(2 * _POLAR_RINGS)])
    wanted = plane([_POLAR_LENGTH] * _POLAR_RINGS)
    spline = RBFInterpolator(
        np.c_[known.real, known.imag], np.eye(len(known)), kernel="quintic", degree=7
    )
    scalar = spline(np.c_[wanted.real, wanted.imag])
    # Shear is smooth across the pole in the axes of the plane.
    return scalar, scalar * np.exp(2j * (np.angle(known) - np.angle(wanted)[:, None]))


class RingStencil(eqx.Module):
    """The rings that a meridian crosses, continued over both poles.

    A stencil has `order` pixels on each of about `order / 2` rings, since rings
    lie about twice as close together as the pixels on them.
    """

    first_pixel: Int[Array, " rings"]
    length: Int[Array, " rings"]
    #: The longitude of the first pixel, in pixels; half a turn more beyond a pole.
    origin: Float[Array, " rings"]
    cos_theta: Float[Array, " rings"]
    #: None where the polar rings are used as they are: bilinear stencils and tiny grids.
    polar: tuple[Float[Array, "new old"], Complex[Array, "new old"]] | None
    nside: int = eqx.field(static=True)
    order: int = eqx.field(static=True)

    def __init__(self, nside: int, order: int) -> None:
        self.nside, self.order = nside, order
        self.polar = None
        if order > 2 and nside >= 2 * _POLAR_RINGS:
            self.polar = jax.tree.map(jnp.asarray, _polar_splines(nside))
        first_pixel, length, origin, theta = self._rings()
        self.first_pixel = jnp.asarray(first_pixel, jnp.int32)
        self.length = jnp.asarray(length, jnp.int32)
        self.origin = jnp.asarray(origin)
        self.cos_theta = jnp.asarray(np.cos(theta))

    @property
    def width(self) -> int:
        """The number of rings in a stencil."""
        return max(2 * math.ceil(self.order / 4), min(self.order, 4))

    def _rings(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        nside, count = self.nside, 4 * self.nside - 1
        from_pole = 2 * nside - abs(np.arange(count) + 1 - 2 * nside)
        length = 4 * np.minimum(from_pole, nside)
        if self.polar is not None:
            length[from_pole <= _POLAR_RINGS] = _POLAR_LENGTH
        shifted = (from_pole <= nside) | ((from_pole - nside) % 2 == 0)
        poles_crossed, ring = np.divmod(np.arange(-self.width, count + self.width), count)
        far_side = poles_crossed % 2
        polar = colatitude(nside, from_pole[ring])
        theta = np.pi * poles_crossed + np.where(ring < 2 * nside, polar, np.pi - polar)
        ring = np.where(far_side, count - 1 - ring, ring)
        origin = (shifted[ring] + far_side * length[ring]) / 2
        return (np.cumsum(length) - length)[ring], length[ring], origin, theta

    def across_rings(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first ring and the `(width, *theta.shape)` weights of concrete colatitudes."""
        nodes = self._rings()[3]
        first = np.searchsorted(nodes, theta) - self.width // 2
        weights = np.ones((self.width, *theta.shape))
        for i, j in zip(*np.nonzero(1 - np.eye(self.width)), strict=True):
            weights[i] *= (theta - nodes[first + j]) / (nodes[first + i] - nodes[first + j])
        return first.astype(np.int32), weights

    def prepare(self, maps: Inexact[Array, "maps npix"]) -> Inexact[Array, "samples maps"]:
        """Resample the polar rings, and put the maps last so that a tap reads adjacent memory."""
        columns = maps.T
        if self.polar is None:
            return columns
        spline = self.polar[maps.dtype.kind == "c"].astype(maps.dtype)
        known, replaced = spline.shape[1], 2 * _POLAR_RINGS * (_POLAR_RINGS + 1)
        # Read backwards, the southern cap is the northern one turned over.
        north, south = (
            jnp.matmul(spline, cap.T, precision="highest")
            for cap in (maps[:, :known], maps[:, -known:][:, ::-1])
        )
        return jnp.concatenate([north, columns[replaced:-replaced], south[::-1]])

    def interpolate(
        self,
        maps: Inexact[Array, "samples maps"],
        first_ring: Int[Array, " points"],
        ring_weights: Float[Array, "width points"],
        longitude: UInt32[Array, " points"],
    ) -> tuple[Inexact[Array, "samples maps"], Inexact[Array, "points maps"]]:
        """Evaluate the result of `prepare`; complex maps are shear in the (theta, phi) basis.

        The maps come back too, for a caller's loop to carry. A gradient then accumulates in one
        array, where for a constant it would fill and add a map of zeros at every step.
        """

        def add_ring(state: Any, taps: tuple[Array, Array]) -> tuple[Any, None]:
            maps, total = state
            # Written out, the taps fuse into one pass: three times faster than a reduction.
            for pixel, weight in zip(*taps, strict=True):
                total += weight[:, None] * take(maps, pixel, 0)
            # The copy costs nothing, and stops the scan from taking the maps for a constant.
            return (maps.copy(), total), None

        @jax.checkpoint  # The weights are cheaper to recompute than to keep for a gradient.
        def add_rings(maps: Array) -> tuple[Array, Array]:
            # Outside the loop they are computed in vectors, and not within each gather.
            rings = first_ring[None] + jnp.arange(self.width)[:, None]
            pixels, weights = jax.vmap(lambda x: self._along_ring(x, longitude, maps.dtype))(rings)
            weights *= ring_weights.astype(real_dtype(maps.dtype))[:, None]
            total = jnp.zeros((len(longitude), maps.shape[1]), maps.dtype)
            return jax.lax.scan(add_ring, (maps, total), (pixels, weights))[0]

        return add_rings(maps)

    def _along_ring(self, ring: Array, longitude: Array, dtype: np.dtype) -> tuple[Array, Array]:
        """The `(order, points)` pixels and weights, on one ring for each point."""
        real = real_dtype(dtype)
        length = self.length[ring]
        # The wrapped product is exactly the fractional part of the position in pixels.
        fraction = (longitude * length.astype(jnp.uint32)).astype(real) / _TURN
        whole = jnp.rint(longitude.astype(real) / _TURN * length.astype(real) - fraction)
        origin = self.origin[ring].astype(real)
        fraction -= origin - jnp.floor(origin)
        whole += jnp.floor(fraction) - jnp.floor(origin)
        fraction -= jnp.floor(fraction)

        steps = np.arange(self.order, dtype=np.int32) - (self.order // 2 - 1)
        # A division of integers is several times slower, and these floats are exact.
        pixels, period = whole[None] + steps[:, None].astype(real), length.astype(real)[None]
        pixels = (pixels - period * jnp.floor((pixels + 0.5) / period)).astype(jnp.int32)
        others = np.nonzero(1 - np.eye(self.order))[1].reshape(self.order, -1)
        norm = (steps[others] - steps[:, None]).astype(float).prod(1, keepdims=True)
        weights = (steps[others, None].astype(real) - fraction[None, None]).prod(1)
        weights /= norm.astype(real)
        if dtype.kind == "c":
            # Carried along a ring, a vector turns by cos(theta) per unit of longitude
            # against the local basis; along a meridian it does not turn.
            rate = 4 * np.pi * self.cos_theta.astype(real) / self.length.astype(real)
            turns = _phase(steps[:, None].astype(real) * rate[None])
            weights = weights * take(turns, ring, 1) * _phase(-rate[ring] * fraction)[None]
        return self.first_pixel[ring][None] + pixels, weights


def _phase(angle: Array) -> Array:
    return jax.lax.complex(jnp.cos(angle), jnp.sin(angle))
