"""A flat, periodic rectangle of pixels."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Inexact

from jaxlens.geometry.base import ARCMIN, Geometry


class Patch(Geometry):
    """A flat patch of sky, periodic as far as harmonic transforms are concerned.

    x grows with the column and y with the row. Modes are those of
    `numpy.fft.rfft2`, flattened.

    Args:
        shape: Rows and columns, `(ny, nx)`.
        pixel_arcmin: The side of a pixel. Oblong pixels, `(dy, dx)`, serve for harmonic
            transforms and spectra; whatever needs square ones refuses them.

    Example:
        >>> Patch((128, 128), 6.0).band_limit
        1800.0
    """

    shape: tuple[int, int] = eqx.field(static=True)
    sides_arcmin: tuple[float, float] = eqx.field(static=True)

    def __init__(self, shape: Sequence[Any] | np.ndarray, pixel_arcmin: Any) -> None:
        if np.shape(shape) != (2,) or any(n != int(n) or n < 1 for n in shape):
            raise ValueError(f"shape must be two positive integers (ny, nx), not {shape}")
        sides = np.asarray(pixel_arcmin, float)
        if sides.shape not in ((), (2,)) or not np.all((sides > 0) & (sides < math.inf)):
            raise ValueError(f"pixel_arcmin must be positive and finite, not {pixel_arcmin}")
        self.shape = (int(shape[0]), int(shape[1]))
        self.sides_arcmin = (float(sides.flat[0]), float(sides.flat[-1]))

    @property
    def pixel_arcmin(self) -> float:
        """The side of a square pixel."""
        if len(set(self.sides_arcmin)) > 1:
            raise ValueError(f"this needs square pixels, but the Patch's are {self.sides_arcmin}")
        return self.sides_arcmin[0]

    @property
    def pixel_shape(self) -> tuple[int, ...]:
        """`(ny, nx)`."""
        return self.shape

    @property
    def pixel_area_sr(self) -> float:
        """The solid angle of one pixel."""
        return math.prod(side * ARCMIN for side in self.sides_arcmin)

    @property
    def band_limit(self) -> float:
        """The Nyquist multipole; the corners of the Fourier plane lie beyond it."""
        return 10800 / max(self.sides_arcmin)

    @property
    @jax.jit
    def wavevectors(self) -> tuple[Float[Array, "ny 1"], Float[Array, "1 nx"]]:
        """`(ell_y, ell_x)` over the whole plane of `numpy.fft.fft2`."""
        y, x = (
            21600 / side * jnp.fft.fftfreq(n)
            for n, side in zip(self.shape, self.sides_arcmin, strict=True)
        )
        return y[:, None], x[None, :]

    @property
    @jax.jit
    def spin_phase(self) -> Complex[Array, "ny nx"]:
        """exp(2i phi) of each wavevector of the whole plane, and 1 for the mean."""
        ell_y, ell_x = self.wavevectors
        # XLA recomputes this for every map of a batch, so it must need no trigonometry.
        ell_x = jnp.where((ell_y == 0) & (ell_x == 0), 1, ell_x)
        norm = ell_x**2 + ell_y**2
        return jax.lax.complex((ell_x**2 - ell_y**2) / norm, 2 * ell_x * ell_y / norm)

    @property
    @jax.jit
    def ell(self) -> Float[Array, " modes"]:
        """The multipole of each mode."""
        return self._half_plane(jnp.hypot(*self.wavevectors))

    @property
    @jax.jit
    def shear_factor(self) -> Float[Array, " modes"]:
        """1, but 0 for the mean."""
        return jnp.sign(self.ell)

    def to_harmonic(
        self, maps: Array, spin: int = 0, iterations: int | None = None
    ) -> Complex[Array, "..."]:
        """Analyse maps. The FFT is exact, so `iterations` has no effect."""
        if spin == 0:
            return self._half_plane(jnp.fft.rfft2(maps)) * self._scale
        plane = jnp.fft.fft2(maps)
        plane *= jnp.broadcast_to(self._phase(spin).conj().astype(plane.dtype), plane.shape)
        mirror = jnp.roll(plane[..., ::-1, ::-1], (1, 1), (-2, -1)).conj()
        e_and_b = jnp.stack([plane + mirror, 1j * (mirror - plane)], axis=-3)
        return self._half_plane(e_and_b) * (self._scale / 2)

    def from_harmonic(self, modes: Array, spin: int = 0) -> Inexact[Array, "..."]:
        """Synthesise maps."""
        ny, nx = self.shape
        half = modes.reshape(*modes.shape[:-1], ny, nx // 2 + 1) / self._scale
        if spin == 0:
            return jnp.fft.irfft2(half, self.shape)
        mirror = jnp.roll(half[..., ::-1, (nx - 1) // 2 : 0 : -1], 1, axis=-2).conj()
        both = jnp.concatenate([half, mirror], axis=-1)
        plane = both[..., 0, :, :]
        if both.shape[-3] == 2:
            plane += 1j * both[..., 1, :, :]
        phase = jnp.broadcast_to(self._phase(spin).astype(plane.dtype), plane.shape)
        return jnp.fft.ifft2(plane * phase)

    def multiply_modes(self, maps: Array, factor: Inexact[Array, "ny nx"]) -> Inexact[Array, "..."]:
        """Multiply the modes of maps that are not checked by a factor at each of `wavevectors`.

        Real maps stay real under a real factor, which must then be the same at opposite ones.
        """
        real = not (jnp.iscomplexobj(maps) or jnp.iscomplexobj(factor))
        modes = jnp.fft.rfft2(maps) if real else jnp.fft.fft2(maps)
        modes *= jnp.broadcast_to(factor[:, : modes.shape[-1]].astype(modes.dtype), modes.shape)
        return jnp.fft.irfft2(modes, self.shape) if real else jnp.fft.ifft2(modes)

    def turn_modes(self, maps: Array, *, back: bool = False) -> Complex[Array, "..."]:
        """Turn convergence that is not checked into shear, or `back`. The mean is lost."""
        phase = self.spin_phase.at[0, 0].set(0)
        return self.multiply_modes(maps, phase.conj() if back else phase)

    def white_modes(self, key: Array, shape: tuple[int, ...], dtype: Any) -> Complex[Array, "..."]:
        """Draw the modes of real Gaussian fields with C_ell = 1."""
        noise = jax.random.normal(key, shape + self.shape, dtype)
        return self.to_harmonic(noise) / math.sqrt(self.pixel_area_sr)

    @property
    @jax.jit
    def spectrum_ell(self) -> Float[Array, " nodes"]:
        """The multipoles of one quadrant of the Fourier plane: a square grid is not isotropic."""
        rows, columns = self._quadrant
        return jnp.hypot(*self.wavevectors)[:rows, :columns].ravel()

    def per_mode(self, spectrum: Array) -> Float[Array, "..."]:
        """Mirror the quadrant over the half plane."""
        quadrant = spectrum.reshape(*spectrum.shape[:-1], *self._quadrant)
        mirror = quadrant[..., (self.shape[0] - 1) // 2 : 0 : -1, :]
        return self._half_plane(jnp.concatenate([quadrant, mirror], axis=-2))

    def correlation_from_spectrum(self, spectrum: Array) -> Float[Array, "..."]:
        """The correlation at one quadrant of pixel lags, flattened."""
        return self._cosine_sums(spectrum) / (self.pixel_area_sr * math.prod(self.shape))

    def spectrum_from_correlation(self, correlation: Array) -> Float[Array, "..."]:
        """Invert `correlation_from_spectrum`."""
        return self._cosine_sums(correlation) * self.pixel_area_sr

    def _phase(self, spin: int) -> Array:
        """What multiplies E + iB: `spin_phase`, or i exp(i phi) for the gradient."""
        if spin == 2:
            return self.spin_phase
        ell_y, ell_x = self.wavevectors
        mean = (ell_y == 0) & (ell_x == 0)
        norm = jnp.where(mean, 1, jnp.sqrt(ell_x**2 + ell_y**2))
        return jax.lax.complex(jnp.where(mean, 1, -ell_y / norm), ell_x / norm)

    @property
    def _quadrant(self) -> tuple[int, int]:
        return self.shape[0] // 2 + 1, self.shape[1] // 2 + 1

    def _cosine_sums(self, values: Array) -> Array:
        """The Fourier transform of a function that is even in x and in y."""
        quadrant = values.reshape(-1, *self._quadrant)
        for n in self.shape[::-1]:
            i = np.arange(n // 2 + 1)
            copies = np.where(2 * i % n == 0, 1, 2)[:, None]
            matrix = (copies * np.cos(2 * np.pi * np.outer(i, i) / n)).astype(values.dtype)
            quadrant = jnp.matmul(quadrant, matrix, precision="highest").swapaxes(1, 2)
        return quadrant.reshape(values.shape)

    @property
    def _scale(self) -> float:
        """Orthonormal modes per raw FFT mode."""
        return math.sqrt(self.pixel_area_sr / math.prod(self.shape))

    def _half_plane(self, plane: Array) -> Array:
        ny, nx = self.shape
        return plane[..., : nx // 2 + 1].reshape(*plane.shape[:-2], ny * (nx // 2 + 1))
