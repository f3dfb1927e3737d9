"""The Fourier step of the HEALPix transform, on a zone of rings and its southern mirror.

Equatorial rings have one length and share one FFT. Polar rings all differ, so
a zone of them shares one chirp-z convolution, which also takes care of aliasing.
Either is a symmetric matrix between two diagonal ones, so it is easy to transpose.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Int

from jaxlens._arrays import complex_dtype

Spans = tuple[tuple[int, int], tuple[int, int]]


def zone_rings(nside: int) -> list[np.ndarray]:
    """Split the rings 1 to 2 nside, pole to equator, into at most eight zones."""
    parts, cap = min(4, -(-nside // 64)), np.arange(1, nside + 1)
    return np.array_split(cap, parts) + np.array_split(cap + nside, parts)


def colatitude(nside: int, ring: np.ndarray) -> np.ndarray:
    """Theta of northern rings, numbered from 1."""
    polar = 2 * np.arcsin(ring / (nside * np.sqrt(6)))
    return np.where(ring <= nside, polar, np.arccos(np.minimum(4 / 3 - ring / (1.5 * nside), 1)))


class Belt(eqx.Module):
    """Fourier transforms along a zone of equatorial rings, which have one length.

    Attributes:
        before: What multiplies each order, in the order of `arrange`. Where two orders alias,
            this is for the negative one.
        alias: What the positive one is multiplied by in addition.
        reciprocals: 1 / sin(theta) and 1 / cos(theta).
        mmax: The highest order.
        spans: The zone's pixels `(start, stop)` in the north and in the south. The
            equator belongs to the north.
    """

    before: Complex[Array, "order ring"]
    alias: Float[Array, " ring"]
    reciprocals: Float[Array, "2 ring"]
    mmax: int = eqx.field(static=True)
    spans: Spans = eqx.field(static=True)

    @property
    def length(self) -> int:
        """The length of the FFTs."""
        return len(self.before)

    def arrange(self, plus: Array, minus: Array) -> Array:
        """Join the orders m and -m, each `(m, signal, ring)` from m = 0, for `synthesize`."""
        plus, gap = plus[:0:-1], self.length - 2 * self.mmax - 1
        if gap >= 0:
            return jnp.concatenate([minus, jnp.zeros((gap, *plus.shape[1:]), plus.dtype), plus])
        both = minus[gap:] + plus[:-gap] * self.alias[None, None]
        return jnp.concatenate([minus[:gap], both, plus[-gap:]])

    def separate(self, orders: Array) -> tuple[Array, Array]:
        """The transpose of `arrange`."""
        plus, shared = orders[self.length - self.mmax :], max(2 * self.mmax + 1 - self.length, 0)
        parts = [plus[:shared] * self.alias[None, None], plus[shared:], jnp.zeros_like(orders[:1])]
        return jnp.concatenate(parts)[::-1], orders[: self.mmax + 1]

    def synthesize(self, orders: Array) -> Array:
        """Sum `(signal, ring, order)`, arranged and times `before`, into the pixels."""
        return jnp.fft.fft(orders)

    def transpose(self, pixels: Array) -> Array:
        """The transpose of `synthesize`, with no conjugation."""
        return jnp.fft.fft(pixels)

    def pack(self, rings: Array, hemisphere: int) -> Array:
        """Turn `(map, ring, pixel)` into the pixels of a span."""
        start, stop = self.spans[hemisphere]
        rings = rings[:, : (stop - start) // self.length]
        return jax.lax.collapse(rings[:, ::-1] if hemisphere else rings, 1)

    def unpack(self, pixels: Array, hemisphere: int) -> Array:
        """The transpose of `pack`."""
        rings = pixels.reshape(len(pixels), pixels.shape[1] // self.length, self.length)
        return pad_axis(rings[:, ::-1], 1, self.alias.size) if hemisphere else rings


class Cap(eqx.Module):
    """Fourier transforms along a zone of polar rings, with the methods of `Belt`.

    Attributes:
        before: What multiplies each order, from `mmax` down to `-mmax`.
        kernel: The transformed chirp that each ring is convolved with.
        after: What multiplies each pixel; 0 past the end of a ring.
        reciprocals: 1 / sin(theta) and 1 / cos(theta).
        places: Per hemisphere, the place of each pixel in the padded rings.
        pixels: Per hemisphere, the pixel at each place in the padded rings.
        mmax: The highest order.
        spans: The zone's pixels `(start, stop)` in the north and in the south.
    """

    before: Complex[Array, "order ring"]
    kernel: Complex[Array, "ring size"]
    after: Complex[Array, "ring longest"]
    reciprocals: Float[Array, "2 ring"]
    places: Int[Array, "2 pixel"]
    pixels: Int[Array, "2 ring longest"]
    mmax: int = eqx.field(static=True)
    spans: Spans = eqx.field(static=True)

    @property
    def length(self) -> int:
        """The length of the FFTs."""
        return self.kernel.shape[1]

    def arrange(self, plus: Array, minus: Array) -> Array:
        """Join the orders m and -m."""
        return jnp.concatenate([plus[:0:-1], minus])

    def separate(self, orders: Array) -> tuple[Array, Array]:
        """The transpose of `arrange`."""
        return pad_axis(orders[: self.mmax], 0, self.mmax + 1)[::-1], orders[self.mmax :]

    def synthesize(self, orders: Array) -> Array:
        """Sum the orders into rings, which are padded to the longest."""
        return self._convolve(orders)[..., : self.after.shape[1]] * self.after[None]

    def transpose(self, pixels: Array) -> Array:
        """The transpose of `synthesize`, with no conjugation."""
        return self._convolve(pixels * self.after[None])[..., : len(self.before)]

    def _convolve(self, x: Array) -> Array:
        return jnp.fft.fft(jnp.fft.fft(pad_axis(x, 2, self.length)) * self.kernel[None])

    def pack(self, rings: Array, hemisphere: int) -> Array:
        """Turn `(map, ring, pixel)` into the pixels of a span."""
        return take(jax.lax.collapse(rings, 1), self.places[hemisphere], 1)

    def unpack(self, pixels: Array, hemisphere: int) -> Array:
        """The transpose of `pack`, given that `transpose` ignores the padding."""
        return take(pixels, self.pixels[hemisphere], 1)


Rings = Belt | Cap


def pad_axis(x: Array, axis: int, size: int) -> Array:
    """Append zeros along an axis, or cut it, to the given size."""
    widths = [(0, (size - n) * (i == axis), 0) for i, n in enumerate(x.shape)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), widths)


def take(x: Array, index: Array, axis: int) -> Array:
    """Index one axis with indices that are known to be valid."""
    where = (slice(None),) * axis + (index,)
    return x.at[where].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _smooth_size(least: int) -> int:
    """The first FFT length from `least` on that is a power of two times a small odd number."""
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15))


def _half_turns(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """exp(i pi numerator / denominator), with the integers reduced exactly first."""
    return np.exp(1j * np.pi * (numerator % (2 * denominator)) / denominator)


def rings_nbytes(nside: int, ring: np.ndarray, mmax: int, dtype: np.dtype) -> int:
    """The memory that `build_rings` keeps."""
    longest, orders = 4 * min(int(ring[-1]), nside), 2 * mmax + 1
    if ring[-1] > nside:
        return ring.size * (2 * longest + 3) * dtype.itemsize
    numbers = 2 * (orders + longest + _smooth_size(orders + longest - 1)) + 2
    return ring.size * (numbers * dtype.itemsize + 8 * longest) + 32 * int(ring.sum())


def build_rings(nside: int, ring: np.ndarray, mmax: int, dtype: np.dtype) -> Rings:
    """Tabulate the transforms of one of `zone_rings`, for orders up to `mmax`."""
    npix, polar, ring = 12 * nside**2, ring[-1] <= nside, ring[:, None]
    length = 4 * np.minimum(ring, nside)
    first = 2 * ring * (ring - 1) if polar else 2 * nside * (2 * ring - nside - 1)
    start, stop = int(first[0, 0]), int((first + length)[-1, 0])
    spans = ((start, stop), (max(npix - stop, stop), npix - start))
    j, theta = np.arange(length.max()), colatitude(nside, ring[:, 0])
    reciprocals = 1 / np.array([np.sin(theta), np.cos(theta)])

    def on_device(kind: Any, *tables: np.ndarray) -> Rings:
        kinds = {"c": complex_dtype(dtype), "f": dtype, "i": np.dtype(np.int32)}
        return kind(*jax.device_put([x.astype(kinds[x.dtype.kind]) for x in tables]), mmax, spans)

    # Polar rings, and every other ring of the belt, start half a pixel east of phi = 0.
    if not polar:
        shifted, m = (ring - nside + 1) % 2, np.where(j <= mmax, -j, j.size - j)
        before, alias = _half_turns(m * shifted, length), 1.0 - 2 * shifted[:, 0]
        return on_device(Belt, before.T, alias, reciprocals)
    # With u = mmax - m, -2 u j = u^2 + j^2 - (u + j)^2 makes the sum a convolution.
    u, inside = np.arange(2 * mmax + 1), j < length
    before = _half_turns(mmax - u + u**2, length)
    kernel = np.fft.ifft(_half_turns(-(np.arange(_smooth_size(u.size + j.size - 1)) ** 2), length))
    after = _half_turns(2 * mmax * j + j**2, length) * inside
    place = np.arange(inside.size).reshape(inside.shape)
    places = np.stack([place[inside], place[::-1][inside[::-1]]])
    pixels = np.stack([first - start, stop - first - length]) + j * inside
    return on_device(Cap, before.T, kernel, after, reciprocals, places, pixels)
