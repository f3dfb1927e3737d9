"""What every sampling of the whole sphere shares: its modes, in healpy's packed layout."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Int

from jaxlens._arrays import complex_dtype
from jaxlens.geometry.base import Geometry


class Spherical(Geometry):
    """The spherical harmonics up to `lmax`; a subclass adds pixels and transforms."""

    lmax: int = eqx.field(static=True)
    degree: Int[Array, " nalm"] = eqx.field(repr=False)
    polynomials: Float[Array, "ell lag"] = eqx.field(repr=False)
    lag_weights: Float[Array, " lag"] = eqx.field(repr=False)

    @property
    def dtype(self) -> np.dtype:
        """The precision of the tables."""
        return self.polynomials.dtype

    @property
    def nbytes(self) -> int:
        """The memory that the plan holds."""
        return sum({id(leaf): leaf.nbytes for leaf in jax.tree.leaves(self)}.values())

    @property
    def band_limit(self) -> float:
        """`lmax`."""
        return float(self.lmax)

    @property
    def ell(self) -> Float[Array, " modes"]:
        """The degree of each coefficient."""
        return self.degree.astype(self.dtype)

    @property
    def shear_factor(self) -> Float[Array, " modes"]:
        """sqrt((l + 2)(l - 1) / (l (l + 1))), and 0 below l = 2."""
        ell = jnp.maximum(self.ell, 1)
        return jnp.sqrt((ell + 2) * (ell - 1) / (ell * (ell + 1)))

    def white_modes(self, key: Array, shape: tuple[int, ...], dtype: Any) -> Complex[Array, "..."]:
        """Draw the coefficients of real Gaussian fields with C_ell = 1."""
        z = jax.random.normal(key, shape + self.degree.shape, complex_dtype(dtype))
        return jnp.where(jnp.broadcast_to(self._m_is_zero, z.shape), math.sqrt(2) * z.real, z)

    @property
    def spectrum_ell(self) -> Float[Array, " nodes"]:
        """0 to `lmax`."""
        return jnp.arange(self.lmax + 1, dtype=self.dtype)

    def per_mode(self, spectrum: Array) -> Float[Array, "..."]:
        """Repeat each C_ell for its orders."""
        if spectrum.shape[-1] != self.lmax + 1:
            raise ValueError(
                f"spectrum has {spectrum.shape[-1]} multipoles, but lmax = {self.lmax} "
                f"needs {self.lmax + 1}"
            )
        return spectrum[..., self.degree]

    def correlation_from_spectrum(self, spectrum: Array) -> Float[Array, "..."]:
        """The correlation at zero lag and at Gauss-Legendre nodes in cos(theta)."""
        modes = (2 * self.spectrum_ell + 1) / (4 * math.pi)
        weighted = spectrum * jnp.broadcast_to(modes, spectrum.shape)
        return jnp.matmul(weighted, self.polynomials, precision="highest").astype(spectrum.dtype)

    def spectrum_from_correlation(self, correlation: Array) -> Float[Array, "..."]:
        """Project on to Legendre polynomials; power up to 3 lmax does not alias."""
        weighted = correlation * jnp.broadcast_to(self.lag_weights, correlation.shape)
        spectrum = jnp.matmul(weighted, self.polynomials.T, precision="highest")
        return spectrum.astype(correlation.dtype)

    @property
    def _m_is_zero(self) -> Array:
        return jnp.arange(self.degree.size) <= self.lmax


def as_spins(spins: Any, known: tuple[int, ...] = (0, 2)) -> list[int]:
    """Check which spins to prepare, and put the highest first."""
    if np.ndim(spins) != 1 or not set(spins) <= set(known):
        raise ValueError(f"spins must be a sequence drawn from {known}, not {spins}")
    return sorted(set(spins), reverse=True)


def as_precision(dtype: Any) -> np.dtype:
    """Check the type of a plan's tables."""
    dtype = np.dtype(dtype)
    if dtype not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {dtype}")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError("dtype is float64, but JAX is in 32-bit mode: enable jax_enable_x64")
    return dtype


def mode_tables(lmax: int, dtype: np.dtype) -> tuple[Array, Array, Array]:
    """The `degree`, `polynomials` and `lag_weights` of a `Spherical`."""
    polynomials, weights = (x.astype(dtype) for x in _gauss_legendre(lmax))
    degree = np.triu_indices(lmax + 1)[1].astype(np.int32)
    with jax.ensure_compile_time_eval():
        return jax.device_put((degree, polynomials, weights))


def mode_tables_nbytes(lmax: int, dtype: np.dtype) -> int:
    """The memory that `mode_tables` keeps."""
    return 2 * (lmax + 1) * (lmax + 2) * (dtype.itemsize + 1)


def _gauss_legendre(lmax: int) -> tuple[np.ndarray, np.ndarray]:
    """P_ell at zero lag and at 2 lmax + 1 nodes, and the weights over the sphere."""
    from scipy.special import roots_legendre

    nodes, weights = roots_legendre(2 * lmax + 1)
    polynomials = np.polynomial.legendre.legvander(np.append(1.0, nodes[::-1]), lmax)
    return np.ascontiguousarray(polynomials.T), 2 * np.pi * np.append(0.0, weights[::-1])
