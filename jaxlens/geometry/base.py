"""What the sphere and the flat patch have in common."""

import abc
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex, Float, Inexact

from jaxlens._arrays import Values, as_floating

#: Radians per arcminute.
ARCMIN = math.pi / 10800


def check_spin(spin: Any, *, vectors: bool = False) -> None:
    """Refuse any spin but those of scalars and of shear, and of `vectors` if they are allowed."""
    if spin not in ((0, 1, 2) if vectors else (0, 2)):
        raise ValueError(f"spin must be {'0, 1' if vectors else '0'} or 2, not {spin}")


def require_spin(maps: Any, spin: Any) -> None:
    """Refuse to guess whether complex maps are shear or kappa_E + i kappa_B."""
    if maps.dtype.kind == "c" and spin != 2:
        raise ValueError(
            "maps is complex: pass spin=2 if it is shear. If it is kappa_E + i kappa_B, "
            "pass its real and imaginary parts as real maps"
        )
    if maps.dtype.kind != "c" and spin not in (None, 0):
        raise ValueError(f"spin is {spin}, but maps is real: shear is g1 + 1j * g2")


class Geometry(eqx.Module):
    """A pixelised sky with an orthonormal harmonic basis.

    Code written against this interface runs on `Sphere` and on `Patch`. Modes
    lie along one last axis and are scaled so that their variance is C_ell in
    steradians. The methods are the bare linear maps; `alm_to_map` and
    `map_to_alm` add the input checks.
    """

    @property
    @abc.abstractmethod
    def pixel_shape(self) -> tuple[int, ...]:
        """The trailing axes of a map."""

    @property
    @abc.abstractmethod
    def pixel_area_sr(self) -> float:
        """The solid angle of one pixel."""

    @property
    def quadrature_sr(self) -> Any:
        """The solid angle that each pixel stands for; it broadcasts to `pixel_shape`."""
        return self.pixel_area_sr

    @property
    @abc.abstractmethod
    def band_limit(self) -> float:
        """The largest multipole that is resolved in every direction."""

    @property
    @abc.abstractmethod
    def ell(self) -> Float[Array, " modes"]:
        """The multipole of each mode."""

    @property
    @abc.abstractmethod
    def shear_factor(self) -> Float[Array, " modes"]:
        """The E mode of the shear per mode of the convergence; 0 where there is none."""

    @abc.abstractmethod
    def to_harmonic(
        self, maps: Array, spin: int = 0, iterations: int | None = None
    ) -> Complex[Array, "..."]:
        """Analyse real maps into `(..., modes)`, or others into `(..., 2, modes)`: E, B."""

    @abc.abstractmethod
    def from_harmonic(self, modes: Array, spin: int = 0) -> Inexact[Array, "..."]:
        """Synthesise maps. For spins 1 and 2, `(..., 1, modes)` is a pure E mode."""

    def pair_from_harmonic(self, modes: Array) -> Complex[Array, "..."]:
        """Synthesise two scalar fields `(..., 2, modes)` as the two parts of one complex map."""
        real, imag = jnp.unstack(self.from_harmonic(modes), axis=-1 - len(self.pixel_shape))
        return jax.lax.complex(real, imag)

    @abc.abstractmethod
    def white_modes(self, key: Array, shape: tuple[int, ...], dtype: Any) -> Complex[Array, "..."]:
        """Draw `(*shape, modes)` of real Gaussian fields with C_ell = 1, at real `dtype`."""

    @property
    @abc.abstractmethod
    def spectrum_ell(self) -> Float[Array, " nodes"]:
        """The multipoles at which the three methods below tabulate an isotropic spectrum."""

    @abc.abstractmethod
    def per_mode(self, spectrum: Array) -> Float[Array, "..."]:
        """Spread `(..., nodes)` over `(..., modes)`."""

    @abc.abstractmethod
    def correlation_from_spectrum(self, spectrum: Array) -> Float[Array, "..."]:
        """Turn `(..., nodes)` into a correlation function `(..., lags)`; lag 0 is the variance."""

    @abc.abstractmethod
    def spectrum_from_correlation(self, correlation: Array) -> Float[Array, "..."]:
        """Invert `correlation_from_spectrum`."""

    def as_maps(self, name: str, maps: Values, *, spin: int | None = None) -> Any:
        """Convert an argument to maps on this geometry, or say why it is none.

        Args:
            name: The argument's name, for the message.
            maps: The argument.
            spin: 0 demands real maps and 1 or 2 complex ones.
        """
        array = as_floating(name, maps)
        if array.shape[-len(self.pixel_shape) :] != self.pixel_shape:
            raise ValueError(
                f"{name} has shape {array.shape}, but maps on this "
                f"{type(self).__name__} end in {self.pixel_shape}"
            )
        if spin == 1 and array.dtype.kind != "c":
            raise ValueError(f"{name} must be complex for spin 1, but is {array.dtype}")
        if spin == 2 and array.dtype.kind != "c":
            raise ValueError(f"{name} must be complex, g1 + 1j * g2, but is {array.dtype}")
        if spin == 0 and array.dtype.kind == "c":
            raise ValueError(f"{name} is complex, but a spin-0 map is real; shear has spin=2")
        return array
