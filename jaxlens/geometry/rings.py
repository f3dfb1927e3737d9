"""The Fourier step of the HEALPix transform, on a zone of rings and its southern mirror.

Equatorial rings have one length and share one FFT. Polar rings all differ, so
a zone of them shares one chirp-z convolution, which also takes care of aliasing.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Int

from jaxlens._arrays import complex_dtype


def zone_rings(nside: int) -> list[np.ndarray]:
    """Split the rings 1 to 2 nside, pole to equator, into at most eight zones."""
    parts = min(4, -(-nside // 64))
    cap = np.arange(1, nside + 1)
    return np.array_split(cap, parts) + np.array_split(cap + nside, parts)


def colatitude(nside: int, ring: np.ndarray) -> np.ndarray:
    """Theta of northern rings, numbered from 1."""
    polar = 2 * np.arcsin(ring / (nside * np.sqrt(6)))
    return np.where(ring <= nside, polar, np.arccos(np.minimum(4 / 3 - ring / (1.5 * nside), 1)))


class Chirps(eqx.Module):
    """What a polar zone needs beyond an FFT.

    Attributes:
        kernel: The transformed chirp that each ring is convolved with.
        after: The chirp that multiplies each pixel; 0 past the end of a ring.
        pack: Per hemisphere, the place of each pixel in the padded rings.
        unpack: Per hemisphere, the pixel at each place in the padded rings.
    """

    kernel: Complex[Array, "ring size"]
    after: Complex[Array, "ring longest"]
    pack: Int[Array, "2 pixel"]
    unpack: Int[Array, "2 ring longest"]


class Rings(eqx.Module):
    """Fourier transforms along a zone's rings.

    Attributes:
        phases: What multiplies the orders +m and -m before the FFT.
        chirps: None in the equatorial belt.
        size: The length of the FFT.
        spans: The zone's pixels `(start, stop)` in the north and in the south. The
            equator belongs to the north.
    """

    phases: Complex[Array, "2 ring m"]
    chirps: Chirps | None
    size: int = eqx.field(static=True)
    spans: tuple[tuple[int, int], tuple[int, int]] = eqx.field(static=True)

    def synthesize(self, plus: Array, minus: Array) -> Array:
        """Sum the orders +m and -m, each `(signal, ring, m)`, into `(signal, ring, pixel)`."""
        spare = self.size - plus.shape[-1]
        minus = (minus * self.phases[1][None])[..., :0:-1]
        spectrum = _pad(plus * self.phases[0][None], 0, spare) + _pad(minus, spare + 1, 0)
        if self.chirps is None:
            return jnp.fft.ifft(spectrum)
        convolved = jnp.fft.ifft(jnp.fft.fft(spectrum) * self.chirps.kernel[None])
        return convolved[..., : self.chirps.after.shape[-1]] * self.chirps.after[None]

    def adjoint(self, signals: Array) -> tuple[Array, Array]:
        """The adjoint of `synthesize`."""
        if self.chirps is None:
            spectrum, scale = jnp.fft.fft(signals), 1 / self.size
        else:
            padded = _pad(signals * self.chirps.after.conj()[None], 0, self.size - signals.shape[2])
            spectrum = jnp.fft.ifft(jnp.fft.fft(padded) * self.chirps.kernel.conj()[None])
            scale = 1.0
        phases = self.phases.conj()[:, None] * scale
        orders = phases.shape[-1]
        minus = _pad(spectrum[..., :-orders:-1], 1, 0)
        return spectrum[..., :orders] * phases[0], minus * phases[1]

    def write(self, maps: Array, rings: Array, hemisphere: int) -> Array:
        """Put `(map, ring, pixel)` in their place in `(map, npix)`."""
        start, stop = self.spans[hemisphere]
        if self.chirps is not None:
            pixels = _take(rings.reshape(len(maps), -1), self.chirps.pack[hemisphere])
        elif hemisphere == 0:
            pixels = rings.reshape(len(maps), -1)
        else:
            pixels = rings[:, : (stop - start) // self.size][:, ::-1].reshape(len(maps), -1)
        return jax.lax.dynamic_update_slice_in_dim(maps, pixels, start, axis=1)

    def read(self, maps: Array, hemisphere: int) -> Array:
        """The adjoint of `write`, given that `adjoint` ignores the padding."""
        if self.chirps is not None:
            return _take(maps, self.chirps.unpack[hemisphere])
        start, stop = self.spans[hemisphere]
        rings = maps[:, start:stop].reshape(len(maps), (stop - start) // self.size, self.size)
        if hemisphere == 0:
            return rings
        equator = self.phases.shape[1] - rings.shape[1]
        return jnp.pad(rings[:, ::-1], ((0, 0), (0, equator), (0, 0)))


def _pad(x: Array, before: int, after: int) -> Array:
    return jax.lax.pad(x, jnp.zeros((), x.dtype), ((0, 0, 0), (0, 0, 0), (before, after, 0)))


def _take(x: Array, index: Array) -> Array:
    return x.at[:, index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _smooth_size(least: int) -> int:
    """The first FFT length from `least` on that is a power of two times a small odd number."""
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15))


def _half_turns(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """exp(i pi numerator / denominator), with the integers reduced exactly first."""
    return np.exp(1j * np.pi * (numerator % (2 * denominator)) / denominator)


def build_rings(nside: int, ring: np.ndarray, mmax: int, dtype: np.dtype) -> Rings:
    """Tabulate the transforms of one of `zone_rings`, for orders up to `mmax`."""
    dtype, npix, polar = complex_dtype(dtype), 12 * nside**2, ring[-1] <= nside
    ring = ring[:, None]
    length = 4 * np.minimum(ring, nside)
    first = 2 * ring * (ring - 1) if polar else 2 * nside * (2 * ring - nside - 1)
    start, stop = int(first[0, 0]), int((first + length)[-1, 0])
    spans = ((start, stop), (max(npix - stop, stop), npix - start))
    m = np.array([1, -1])[:, None, None] * np.arange(mmax + 1)
    if not polar:
        # Every other ring starts half a pixel east of phi = 0.
        phases = _half_turns(m * ((ring - nside + 1) % 2), length) * length
        return Rings(jax.device_put(phases.astype(dtype)), None, 4 * nside, spans)

    # 2 m j = m^2 + j^2 - (j - m)^2 turns the sum over m into a convolution.
    j = np.arange(length.max())
    size = _smooth_size(j.size + 2 * mmax)
    lag = (np.arange(size) + mmax) % size - mmax
    inside = j < length
    place = np.arange(inside.size).reshape(inside.shape)
    pack = np.stack([place[inside], place[::-1][inside[::-1]]])
    unpack = np.stack([first, npix - first - length]) + j * inside
    chirps = Chirps(
        kernel=jax.device_put(np.fft.fft(_half_turns(-(lag**2), length)).astype(dtype)),
        after=jax.device_put((_half_turns(j**2, length) * inside).astype(dtype)),
        pack=jax.device_put(pack.astype(np.int32)),
        unpack=jax.device_put(unpack.astype(np.int32)),
    )
    phases = _half_turns(m * (m + 1), length)
    return Rings(jax.device_put(phases.astype(dtype)), chirps, size, spans)
