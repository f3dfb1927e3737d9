"""From the spectrum of a lognormal field to that of its Gaussian field, and back.

The lognormal field here is exp(g) / mean(exp(g)), with a shift of 1.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens.cosmology.background import gauss_legendre
from jaxlens.geometry.base import Geometry
from jaxlens.geometry.sphere import Sphere

_CORRECTIONS = 4

#: In pixels: the scale of the taper on lags that alias, and the longest of them.
_TAPER, _REACH = 2.0, 7


def pixel_variance(spectra: Array, geometry: Geometry) -> Array:
    """The correlation at zero lag, by one transform for any number of spectra."""
    weights = jax.grad(lambda spectrum: geometry.correlation_from_spectrum(spectrum)[0])(
        jnp.zeros(spectra.shape[-1], spectra.dtype)
    )
    return jnp.matmul(spectra, weights, precision="highest")


def exponentiated(gaussian: Array, geometry: Geometry) -> Array:
    """The expected spectra of the pixels of lognormal fields."""
    xi = geometry.correlation_from_spectrum(gaussian)
    spectra = gaussian + geometry.spectrum_from_correlation(jnp.expm1(xi) - xi)
    if not isinstance(geometry, Sphere):
        return spectra
    to_lags, to_spectrum = (
        jnp.asarray(table, gaussian.dtype) for table in _aliasing(geometry.nside, geometry.lmax)
    )
    xi = jnp.matmul(gaussian, to_lags, precision="highest")
    return spectra + jnp.matmul(jnp.expm1(xi) - xi, to_spectrum, precision="highest")


def gaussian_spectra(spectra: Array, geometry: Geometry) -> tuple[Array, Array]:
    """Invert `exponentiated` as nearly as spectra that are not negative can.

    Returns:
        The Gaussian spectra, `(fields, nodes)`, and the excess in `exponentiated` of them.
    """

    def logarithm(aim: Array) -> Array:
        xi = geometry.correlation_from_spectrum(aim)
        # A correlation below -1 is unattainable; the floor turns that into a large excess.
        return aim + geometry.spectrum_from_correlation(jnp.log1p(jnp.maximum(xi, -0.999)) - xi)

    if not isinstance(geometry, Sphere):
        # A patch has as many modes as pixels, so only negative power spoils the logarithm.
        exact = logarithm(spectra)
        gaussian = jnp.maximum(exact, 0)
        # To first order, power added to g also raises the whole spectrum by its variance.
        added = gaussian - exact
        return gaussian, added + spectra * pixel_variance(added, geometry)[:, None]

    # The band limit cuts the Gaussian field, and the pixels alias its exponential.
    def correct(aim: Array, _: Any) -> tuple[Array, tuple[Array, Array]]:
        gaussian = jnp.maximum(logarithm(aim), 0)
        achieved = exponentiated(gaussian, geometry)
        return aim * (spectra / jnp.where(achieved > 0, achieved, 1)), (gaussian, achieved)

    _, (gaussian, achieved) = jax.lax.scan(correct, spectra, length=_CORRECTIONS + 1)
    return gaussian[-1], achieved[-1] - spectra


@functools.cache
def _aliasing(nside: int, lmax: int) -> tuple[np.ndarray, np.ndarray]:
    """Matrices from a spectrum to short lags, and from those to the power that pixels alias.

    That power is a sum over the pixel lattice, taken as locally flat and square,
    less the integral over the plane. Only the cusp at short lags tells them apart.
    """
    from scipy.special import j0

    steps = np.arange(-_REACH, _REACH + 1) ** 2
    squares, counts = np.unique(np.add.outer(steps, steps), return_counts=True)
    t, dt = gauss_legendre(12 * _REACH)
    lag = np.append(np.sqrt(squares), _REACH * t)
    area = np.append(counts, -2 * np.pi * _REACH**2 * t * dt) * np.exp(-((lag / _TAPER) ** 2))
    side = math.sqrt(math.pi / 3) / nside
    nu = np.arange(lmax + 1)[:, None] + 0.5
    bessel = j0(nu * side * lag)
    return bessel * nu / (2 * np.pi), (bessel * area * side**2).T
