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


def zone_rings(nside: int, spin: int) -> list[np.ndarray]:
    """Split the rings 1 to 2 nside, pole to equator, into at most eight zones."""
    # Spin 0 has half as many numbers to a ring, so its zones are twice as wide.
    parts = min(4, -(-nside // (64 if spin else 128)))
    cap = np.arange(1, nside + 1)
    return np.array_split(cap, parts) + np.array_split(cap + nside, parts)


def colatitude(nside: int, ring: np.ndarray) -> np.ndarray:
    """Theta of northern rings, numbered from 1."""
    polar = 2 * np.arcsin(ring / (nside * np.sqrt(6)))
    return np.where(ring <= nside, polar, np.arccos(np.minimum(4 / 3 - ring / (1.5 * nside), 1)))


class Cap(eqx.Module):
    """What a polar zone needs beyond an FFT.

    Attributes:
        kernel: The transformed chirp that each ring is convolved with.
        pack: Per hemisphere, the place of each pixel in the padded rings.
        unpack: Per hemisphere, the pixel at each place in the padded rings.
    """

    kernel: Complex[Array, "ring size"]
    pack: Int[Array, "2 pixel"]
    unpack: Int[Array, "2 ring longest"]


class Rings(eqx.Module):
    """Fourier transforms along a zone's rings, for orders from `mmax` down to `-mmax`.

    Attributes:
        before: What multiplies each order. Where the belt has more orders than
            pixels, this is for the first of those that alias.
        alias: What the other one is multiplied by in addition.
        after: What multiplies each pixel; 0 past the end of a ring.
        cap: None in the equatorial belt.
        mmax: The highest order.
        spans: The zone's pixels `(start, stop)` in the north and in the south. The
            equator belongs to the north.
    """

    before: Complex[Array, "ring order"]
    alias: Float[Array, " ring"]
    after: Complex[Array, "#ring longest"]
    cap: Cap | None
    mmax: int = eqx.field(static=True)
    spans: tuple[tuple[int, int], tuple[int, int]] = eqx.field(static=True)

    def fold(self, orders: Array) -> Array:
        """Add up the orders `(2 mmax + 1, ..., ring)` that a ring cannot tell apart."""
        kept = self.before.shape[1]
        if kept == len(orders):
            return orders
        extra = orders[kept:] * jnp.broadcast_to(self.alias, orders[kept:].shape)
        return orders[:kept] + pad_axis(extra, 0, kept)

    def unfold(self, orders: Array) -> Array:
        """The transpose of `fold`."""
        extra = orders[: 2 * self.mmax + 1 - len(orders)]
        return jnp.concatenate([orders, extra * jnp.broadcast_to(self.alias, extra.shape)])

    def synthesize(self, orders: Array) -> Array:
        """Sum folded `(signal, ring, order)` into `(signal, ring, pixel)`."""
        pixels = self._convolve(orders * self.before[None])
        return pixels[..., : self.after.shape[1]] * self.after[None]

    def transpose(self, pixels: Array) -> Array:
        """The transpose of `synthesize`, with no conjugation."""
        orders = self._convolve(pixels * self.after[None])
        return orders[..., : self.before.shape[1]] * self.before[None]

    def _convolve(self, x: Array) -> Array:
        """Apply the symmetric matrix along the last axis of `(signal, ring, ...)`."""
        if self.cap is None:
            return jnp.fft.fft(pad_axis(x, 2, self.after.shape[1]))
        x = jnp.fft.fft(pad_axis(x, 2, self.cap.kernel.shape[1]))
        return jnp.fft.fft(x * self.cap.kernel[None])

    def write(self, maps: Array, rings: Array, hemisphere: int, first: Any) -> Array:
        """Put `(map, ring, pixel)` in their place in `(map, npix)`, from map `first` on."""
        start, stop = self.spans[hemisphere]
        if self.cap is not None:
            pixels = take(rings.reshape(len(rings), -1), self.cap.pack[hemisphere], 1)
        elif hemisphere == 0:
            pixels = rings.reshape(len(rings), -1)
        else:
            pixels = rings[:, : (stop - start) // rings.shape[2]][:, ::-1].reshape(len(rings), -1)
        return jax.lax.dynamic_update_slice(
            maps, pixels, (first, 0 * first + start), allow_negative_indices=False
        )

    def read(self, maps: Array, hemisphere: int) -> Array:
        """The transpose of `write`, given that `transpose` ignores the padding."""
        if self.cap is not None:
            return take(maps, self.cap.unpack[hemisphere], 1)
        (start, stop), length = self.spans[hemisphere], self.after.shape[1]
        rings = maps[:, start:stop].reshape(len(maps), (stop - start) // length, length)
        return pad_axis(rings[:, ::-1], 1, self.alias.size) if hemisphere else rings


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
        return (ring.size * (2 * min(orders, longest) + 1) + 2 * longest) * dtype.itemsize
    numbers = 2 * (orders + longest + _smooth_size(orders + longest - 1)) + 1
    return ring.size * (numbers * dtype.itemsize + 8 * longest) + 32 * int(ring.sum())


def build_rings(nside: int, ring: np.ndarray, mmax: int, dtype: np.dtype) -> Rings:
    """Tabulate the transforms of one of `zone_rings`, for orders up to `mmax`."""
    npix, polar, ring = 12 * nside**2, ring[-1] <= nside, ring[:, None]
    length = 4 * np.minimum(ring, nside)
    first = 2 * ring * (ring - 1) if polar else 2 * nside * (2 * ring - nside - 1)
    start, stop = int(first[0, 0]), int((first + length)[-1, 0])
    # Polar rings, and every other ring of the belt, start half a pixel east of phi = 0.
    shifted = np.ones_like(ring) if polar else (ring - nside + 1) % 2
    u, j = np.arange(2 * mmax + 1), np.arange(length.max())
    before, after = _half_turns((mmax - u) * shifted, length), _half_turns(2 * mmax * j, length)

    def on_device(x: np.ndarray) -> Array:
        kinds = {"c": complex_dtype(dtype), "f": dtype, "i": np.dtype(np.int32)}
        return jax.device_put(x.astype(kinds[x.dtype.kind]))

    if polar:
        # With u = mmax - m, -2 u j = u^2 + j^2 - (u + j)^2 makes the sum a convolution.
        inside, size = j < length, _smooth_size(u.size + j.size - 1)
        before, after = (
            before * _half_turns(u**2, length),
            after * _half_turns(j**2, length) * inside,
        )
        kernel = np.fft.ifft(_half_turns(-(np.arange(size) ** 2), length))
        place = np.arange(inside.size).reshape(inside.shape)
        pack = np.stack([place[inside], place[::-1][inside[::-1]]])
        unpack = np.stack([first, npix - first - length]) + j * inside
        cap = Cap(on_device(kernel), on_device(pack), on_device(unpack))
    else:
        before, after, cap = before[:, : j.size], after[:1], None
    spans = ((start, stop), (max(npix - stop, stop), npix - start))
    alias = on_device(1.0 - 2 * shifted[:, 0])
    return Rings(on_device(before), alias, on_device(after), cap, mmax, spans)
