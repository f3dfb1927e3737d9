"""Convergence to shear and back, on the sphere and on patches."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex

from jaxlens._arrays import Values, require_good_pixels
from jaxlens.geometry.base import Geometry
from jaxlens.geometry.harmonic import scale_modes
from jaxlens.geometry.patch import Patch


def shear_from_convergence(
    kappa: Values, geometry: Geometry, iterations: Any = None
) -> Complex[Array, "..."]:
    """The shear of a convergence field.

    On the sphere E_lm = sqrt((l + 2)(l - 1) / (l (l + 1))) kappa_lm, so the
    monopole and dipole are lost. On a patch, which is taken as periodic, each
    Fourier mode turns by exp(2i phi) and the mean is lost.

    Args:
        kappa: Real maps `(..., *pixels)`, or complex ones, kappa_E + i kappa_B.
        geometry: Where they live.
        iterations: As in `map_to_alm`. Use 0 for mocks.

    Returns:
        g1 + i g2, of the same shape.
    """
    kappa = geometry.as_maps("kappa", kappa)
    require_good_pixels("kappa", kappa)
    return _shear(kappa, geometry, iterations)


@functools.partial(jax.jit, static_argnums=2)
def _shear(kappa: Array, geometry: Geometry, iterations: Any) -> Array:
    if isinstance(geometry, Patch):
        return geometry.turn_modes(kappa)
    fields = [kappa.real, kappa.imag] if jnp.iscomplexobj(kappa) else [kappa]
    modes = geometry.to_harmonic(jnp.stack(fields, -1 - len(geometry.pixel_shape)), 0, iterations)
    return geometry.from_harmonic(scale_modes(modes, geometry.shear_factor), 2)


def convergence_from_shear(
    gamma: Values, geometry: Geometry, iterations: Any = None
) -> Complex[Array, "..."]:
    """Kaiser-Squires mass mapping: the inverse of `shear_from_convergence`.

    Args:
        gamma: g1 + i g2, `(..., *pixels)`, with masked pixels set to zero.
        geometry: Where it lives.
        iterations: As in `map_to_alm`.

    Returns:
        kappa_E + i kappa_B, of the same shape, without the modes that shear lacks.
        Take `.real` before smoothing or cutting it: other complex maps are shear.
    """
    gamma = geometry.as_maps("gamma", gamma, spin=2)
    require_good_pixels("gamma", gamma)
    return _convergence(gamma, geometry, iterations)


def convergence_modes(gamma: Array, geometry: Geometry, iterations: Any) -> Complex[Array, "..."]:
    """The E and B modes of the convergence, `(..., 2, modes)`, from shear that is not checked."""
    factor = geometry.shear_factor
    inverse = jnp.where(factor > 0, 1 / jnp.where(factor > 0, factor, 1), 0)
    return scale_modes(geometry.to_harmonic(gamma, 2, iterations), inverse)


@functools.partial(jax.jit, static_argnums=2)
def _convergence(gamma: Array, geometry: Geometry, iterations: Any) -> Array:
    if isinstance(geometry, Patch):
        return geometry.turn_modes(gamma, back=True)
    return geometry.pair_from_harmonic(convergence_modes(gamma, geometry, iterations))
