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
from jaxlens.geometry.base import ARCMIN, Geometry
from jaxlens.geometry.harmonic import filter_maps
from jaxlens.geometry.patch import Patch


def smooth(
    maps: Values,
    geometry: Geometry,
    sigma_arcmin: Values,
    mask: Values | None = None,
    *,
    iterations: Any = None,
) -> Inexact[Array, "..."]:
    """Convolve maps with a Gaussian, or with the mean of several.

    Several widths give the multi-scale smoothing of eqs. 8-10 of *The
    Shear-to-Cosmology Paradigm I* (arXiv:2511.22851). The transfer function is
    exp(-l^2 sigma^2 / 2) on a patch, and healpy's `gauss_beam` on the sphere.

    Args:
        maps: Real maps are scalars; complex ones are shear, and smoothed as spin 2.
        geometry: Where they live.
        sigma_arcmin: One standard deviation (FWHM / 2.355) or a sequence of them.
        mask: Non-negative weights that broadcast against `maps`. The result is then
            the weighted mean under the kernel, and zero where the weight is zero;
            those pixels may hold anything. With a mask a patch ends at its edges,
            and without one it is periodic.
        iterations: As in `map_to_alm`.
    """
    maps, sigma = geometry.as_maps("maps", maps), as_floating("sigma_arcmin", sigma_arcmin)
    if sigma.ndim > 1 or sigma.size == 0:
        raise ValueError(f"sigma_arcmin must be one width or a list of them, not {sigma_arcmin}")
    sigma = on_host(sigma)
    valid = require((sigma >= 0) & (sigma < math.inf), f"need finite sigma_arcmin >= 0: {sigma}")
    if mask is None:
        require_good_pixels("maps", maps)
        return _smooth(maps, geometry, sigma, None, valid, iterations)
    mask = on_host(geometry.as_maps("mask", mask, spin=0))
    if mask.ndim > maps.ndim or any(
        m not in (1, n) for m, n in zip(mask.shape[::-1], maps.shape[::-1], strict=False)
    ):
        raise ValueError(f"mask has shape {mask.shape}, which does not fit maps, {maps.shape}")
    valid &= require((mask >= 0) & (mask < math.inf), "mask must be finite and not negative")
    return _smooth(zero_outside("maps", maps, mask), geometry, sigma, mask, valid, iterations)


@functools.partial(jax.jit, static_argnums=5)
def _smooth(
    maps: Array, geometry: Geometry, sigma: Array, mask: Array | None, valid: Any, iterations: Any
) -> Array:
    sigma = nan_unless(valid, sigma.reshape(-1).astype(real_dtype(maps.dtype)) * ARCMIN)

    def convolve(x: Array) -> Array:
        if isinstance(geometry, Patch) and mask is not None:
            return _convolve_bounded(x, geometry, sigma)
        return filter_maps(x, geometry, _transfer(geometry, sigma, x), iterations)

    if mask is None:
        return convolve(maps)
    mask = mask.astype(sigma.dtype).reshape((1,) * (maps.ndim - mask.ndim) + mask.shape)
    weight = convolve(mask)
    inside = (mask > 0) & ~(weight <= 0)
    return convolve(maps * mask) * jnp.where(inside, 1 / jnp.where(inside, weight, 1), 0)


def _transfer(geometry: Geometry, sigma: Array, maps: Array) -> Array:
    ell = geometry.spectrum_ell
    if isinstance(geometry, Patch):
        squared = ell**2
    else:
        squared = jnp.maximum(ell * (ell + 1) - 4 * jnp.iscomplexobj(maps), 0)
    return geometry.per_mode(jnp.exp(-0.5 * jnp.outer(sigma**2, squared)).mean(0))


def _convolve_bounded(maps: Array, patch: Patch, sigma: Array) -> Array:
    """Convolve without wrapping round: a Gaussian is a matrix on rows times one on columns."""

    def matrices(n: int) -> Array:
        # On twice the length, no pixel reaches the far side of the patch.
        ell = 2 * patch.band_limit * jnp.fft.rfftfreq(2 * n, dtype=sigma.dtype)
        kernel = jnp.fft.irfft(jnp.exp(-0.5 * jnp.outer(sigma, ell) ** 2), 2 * n)
        return kernel[:, abs(jnp.arange(n)[:, None] - jnp.arange(n)[None, :])]

    rows, columns = (matrices(n) for n in patch.shape)

    def convolve(x: Array) -> Array:
        return jnp.einsum("sij,...jk,skl->...il", rows, x, columns, precision="highest") / len(rows)

    if jnp.iscomplexobj(maps):
        return jax.lax.complex(convolve(maps.real), convolve(maps.imag))
    return convolve(maps)
