"""Harmonic transforms and isotropic filters, on either geometry."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex, Inexact

from jaxlens._arrays import Values, as_floating, complex_dtype, real_dtype, require_good_pixels
from jaxlens.geometry.base import Geometry, check_spin, require_spin
from jaxlens.geometry.patch import Patch


@jax.jit
def _ell(geometry: Geometry) -> Array:
    return geometry.ell


def alm_to_map(alm: Values, sky: Geometry, spin: Any = 0) -> Inexact[Array, "..."]:
    """Synthesise maps from harmonic coefficients.

    Args:
        alm: `(..., nalm)` in healpy's packed layout, or `(..., 2, nalm)` holding E
            and B for spins 1 and 2.
        sky: The geometry. On a `Patch` the coefficients are its Fourier modes.
        spin: 0, 1 or 2. Spin 1 needs a `Patch` or `Sphere(..., spins=(0, 1))`.

    Returns:
        Real maps, or for spins 1 and 2 complex ones: Q + iU of healpy's `alm2map_spin`.
        For spin 1, E = sqrt(l (l + 1)) f_lm gives the gradient of f,
        d/dtheta + i d/dphi / sin(theta). On a `Patch`, E = l f gives d/dx + i d/dy, if the
        Nyquist row and column are zero.
    """
    check_spin(spin, vectors=True)
    alm = as_floating("alm", alm)
    expected = ((2,) if spin else ()) + _ell.eval_shape(sky).shape
    if alm.shape[-len(expected) :] != expected:
        raise ValueError(
            f"alm has shape {alm.shape}, but spin {spin} up to multipole "
            f"{sky.band_limit:g} needs it to end in {expected}"
        )
    require_good_pixels("alm", alm)
    return _synthesize(alm, sky, int(spin))


@functools.partial(jax.jit, static_argnums=2)
def _synthesize(alm: Array, sky: Geometry, spin: int) -> Array:
    return sky.from_harmonic(alm.astype(complex_dtype(alm.dtype)), spin)


def map_to_alm(
    maps: Values, sky: Geometry, spin: Any = 0, iterations: Any = None
) -> Complex[Array, "..."]:
    """Analyse maps into harmonic coefficients.

    Args:
        maps: Real maps, or for spins 1 and 2 complex ones, in RING order.
        sky: The geometry. On a `Patch` the coefficients are its Fourier modes.
        spin: 0, 1 or 2. Spin 1 needs a `Patch` or `Sphere(..., spins=(0, 1))`.
        iterations: Jacobi steps on the sphere, as healpy's `iter`. The default, 5,
            recovers a band-limited map to 1e-4 at lmax = 2 nside; 0 is plain
            quadrature. On a `Sphere` from nside 49 on (113 in float64), with lmax up to
            2 nside, a step costs a fraction of a transform; otherwise it costs two.

    Returns:
        `(..., nalm)`, or `(..., 2, nalm)` holding E and B.
    """
    check_spin(spin, vectors=True)
    maps = sky.as_maps("maps", maps, spin=int(spin))
    require_good_pixels("maps", maps)
    return _analyse(maps, sky, int(spin), iterations)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _analyse(maps: Array, sky: Geometry, spin: int, iterations: Any) -> Array:
    return sky.to_harmonic(maps, spin, iterations)


def scale_modes(modes: Array, factor: Array) -> Array:
    """Multiply modes by a real factor per mode, keeping their precision."""
    return modes * jnp.broadcast_to(factor.astype(real_dtype(modes.dtype)), modes.shape)


def filter_maps(
    maps: Values, geometry: Geometry, transfer: Values, iterations: Any = None, *, spin: Any = None
) -> Inexact[Array, "..."]:
    """Multiply each harmonic mode of some maps by a real number.

    Args:
        maps: Real maps are scalars; complex ones are shear, and filtered as spin 2.
        geometry: Where they live. A `Patch` is taken as periodic.
        transfer: One factor for each of `geometry.ell`.
        iterations: As in `map_to_alm`.
        spin: Must be 2 for complex maps on the sphere, to confirm that they are shear.
    """
    maps, transfer = geometry.as_maps("maps", maps), as_floating("transfer", transfer)
    if not isinstance(geometry, Patch):  # where isotropic filters treat both spins alike
        require_spin(maps, spin)
    expected = _ell.eval_shape(geometry).shape
    if transfer.shape != expected or transfer.dtype.kind == "c":
        raise ValueError(
            f"transfer is {transfer.dtype} of shape {transfer.shape}, but must be real "
            f"with the shape of geometry.ell, {expected}"
        )
    require_good_pixels("maps", maps)
    require_good_pixels("transfer", transfer)
    return _filter(maps, geometry, transfer, iterations)


@functools.partial(jax.jit, static_argnums=3)
def _filter(maps: Array, geometry: Geometry, transfer: Array, iterations: Any) -> Array:
    spin = 2 if jnp.iscomplexobj(maps) else 0
    modes = geometry.to_harmonic(maps, spin, iterations)
    return geometry.from_harmonic(scale_modes(modes, transfer), spin)
