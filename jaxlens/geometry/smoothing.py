"""Gaussian smoothing, at one scale or averaged over several, with or without a mask."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact

from jaxlens._arrays import (
    Values,
    as_floating,
    nan_unless,
    on_host,
    real_dtype,
    require,
    require_good_pixels,
    zero_outside,
)
from jaxlens.geometry._weights import as_map_weights, as_weights
from jaxlens.geometry.base import ARCMIN, Geometry, require_spin
from jaxlens.geometry.harmonic import filter_maps
from jaxlens.geometry.patch import Patch


def smooth(
    maps: Values,
    geometry: Geometry,
    sigma_arcmin: Values,
    mask: Values | None = None,
    *,
    iterations: Any = None,
    spin: Any = None,
) -> Inexact[Array, "..."]:
    """Convolve maps with a Gaussian, or with the mean of several.

    Several widths give the multi-scale smoothing of eqs. 8-10 of *The
    Shear-to-Cosmology Paradigm I* (arXiv:2511.22851). The transfer function is
    exp(-l^2 sigma^2 / 2) on a patch, and healpy's `gauss_beam` on the sphere.

    Args:
        maps: Real maps are scalars; complex ones are shear, and smoothed as spin 2.
        geometry: Where they live.
        sigma_arcmin: One standard deviation (FWHM / 2.355) or a sequence of them.
        mask: Non-negative weights: one map, or an array that has every axis of `maps`
            and broadcasts against it. The result is then the weighted mean under the
            kernel, and zero where the weight is zero; those pixels may hold anything.
            Without a mask a patch is periodic. With one it ends at its edges, and
            the Gaussian is sampled at the pixels, so that no weight is negative. On
            the sphere, a kernel so narrow that its ringing spoils the mean is an error.
        iterations: As in `map_to_alm`.
        spin: Must be 2 for complex maps on the sphere, to confirm that they are shear.
    """
    maps, sigma = geometry.as_maps("maps", maps), as_floating("sigma_arcmin", sigma_arcmin)
    if sigma.ndim > 1 or sigma.size == 0:
        raise ValueError(f"sigma_arcmin must be one width or a list of them, not {sigma_arcmin}")
    if not isinstance(geometry, Patch):
        require_spin(maps, spin)
    sigma = on_host(sigma)
    valid = require((sigma >= 0) & (sigma < math.inf), f"need finite sigma_arcmin >= 0: {sigma}")
    if mask is None:
        require_good_pixels("maps", maps)
        return _convolve(maps, geometry, sigma, valid, iterations, bounded=False)
    mask = as_weights("mask", mask, geometry)
    mask = as_map_weights("mask", mask, maps, len(geometry.pixel_shape))
    maps = zero_outside("maps", maps, mask)
    result, steady = _weighted_mean(maps, geometry, sigma, mask, valid, iterations)
    require(
        steady,
        "sigma_arcmin is too narrow for this mask: cut off at lmax, the kernel rings and "
        "the weights cancel. Widen it, or raise nside",
    )
    return result


@functools.partial(jax.jit, static_argnums=5)
def _weighted_mean(
    maps: Array, geometry: Geometry, sigma: Array, mask: Array, valid: Any, iterations: Any
) -> tuple[Array, Array]:
    """The result, and whether the kernel's negative lobes left it meaningful."""
    mask, bounded = mask.astype(real_dtype(maps.dtype)), isinstance(geometry, Patch)
    total, weight = (
        _convolve(x, geometry, sigma, valid, iterations, bounded) for x in (maps * mask, mask)
    )
    steady = jnp.array(True)
    if not bounded:
        # Under a positive kernel, no pixel weighs less than its own share.
        transfer = _transfer(geometry, sigma.reshape(-1) * ARCMIN, mask)
        peak = geometry.correlation_from_spectrum(transfer)[0] * geometry.quadrature_sr
        steady = ~jnp.any((mask > 0) & (weight < 0.5 * jnp.broadcast_to(peak, mask.shape) * mask))
    inverse = jnp.where(mask > 0, 1 / jnp.where(mask > 0, weight, 1), 0)
    return total * nan_unless(valid & steady, inverse), steady


@functools.partial(jax.jit, static_argnames=("iterations", "bounded"))
def _convolve(
    maps: Array, geometry: Any, sigma: Array, valid: Any, iterations: Any, bounded: bool
) -> Array:
    sigma = nan_unless(valid, sigma.reshape(-1).astype(real_dtype(maps.dtype)) * ARCMIN)
    if bounded:
        return _convolve_bounded(maps, geometry, sigma)
    transfer = geometry.per_mode(_transfer(geometry, sigma, maps))
    return filter_maps(maps, geometry, transfer, iterations, spin=2 * jnp.iscomplexobj(maps))


def _transfer(geometry: Geometry, sigma: Array, maps: Array) -> Array:
    ell = geometry.spectrum_ell
    if isinstance(geometry, Patch):
        squared = ell**2
    else:
        squared = jnp.maximum(ell * (ell + 1) - 4 * jnp.iscomplexobj(maps), 0)
    return jnp.exp(-0.5 * jnp.outer(sigma**2, squared)).mean(0)


def _convolve_bounded(maps: Array, patch: Patch, sigma: Array) -> Array:
    """Convolve without wrapping round: a Gaussian is a matrix on rows times one on columns."""

    def matrices(n: int) -> Array:
        width = jnp.maximum(sigma / (patch.pixel_arcmin * ARCMIN), 0.01)[:, None]
        kernel = jnp.exp(-0.5 * (jnp.arange(n, dtype=sigma.dtype)[None] / width) ** 2)
        # The sum over an endless row: a wide Gaussian's is its integral.
        total = 2 * kernel.sum(1, keepdims=True) - 1
        kernel /= jnp.maximum(total, math.sqrt(2 * math.pi) * width)
        return kernel[:, abs(jnp.arange(n)[:, None] - jnp.arange(n)[None, :])]

    rows, columns = (matrices(n) for n in patch.shape)

    def convolve(x: Array) -> Array:
        return jnp.einsum("sij,...jk,skl->...il", rows, x, columns, precision="highest") / len(rows)

    if jnp.iscomplexobj(maps):
        return jax.lax.complex(convolve(maps.real), convolve(maps.imag))
    return convolve(maps)
