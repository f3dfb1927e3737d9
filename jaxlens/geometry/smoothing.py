"""Gaussian smoothing, at one scale or averaged over several, with or without a mask."""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact

from jaxlens._arrays import (
    Values,
    as_floating,
    is_traced,
    nan_unless,
    on_host,
    plainly_good,
    real_dtype,
    require,
    require_good_pixels,
    zero_outside,
)
from jaxlens.geometry._batches import in_slices
from jaxlens.geometry._weights import as_map_weights, as_weights
from jaxlens.geometry.base import ARCMIN, Geometry, require_spin
from jaxlens.geometry.harmonic import filter_maps
from jaxlens.geometry.patch import Patch

#: A long side of a masked patch is smoothed in blocks of about this many pixels.
_BLOCK = 64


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
    maps = geometry.as_maps("maps", maps)
    if mask is not None:
        mask = as_weights("mask", mask, geometry)
        mask = as_map_weights("mask", mask, maps, len(geometry.pixel_shape))
    if mask is None:
        require_good_pixels("maps", maps)
    elif not is_traced(maps, mask) and not plainly_good(maps):
        zero_outside("maps", maps, mask)
    if isinstance(geometry, Patch):
        return PatchSmoother(geometry, sigma_arcmin, maps, mask)(maps, mask)
    require_spin(maps, spin)
    sigma = _as_widths(sigma_arcmin)
    if mask is None:
        return _convolve(maps, geometry, sigma, iterations)
    result, steady = _weighted_mean(maps, geometry, sigma, mask, iterations)
    require(
        steady,
        "sigma_arcmin is too narrow for this mask: cut off at lmax, the kernel rings and "
        "the weights cancel. Widen it, or raise nside",
    )
    return result


def _as_widths(sigma_arcmin: Values) -> Any:
    """A list of widths in arcmin, which are NaN if they are traced and bad."""
    sigma = on_host(as_floating("sigma_arcmin", sigma_arcmin))
    if sigma.ndim > 1 or sigma.size == 0:
        raise ValueError(f"sigma_arcmin must be one width or a list of them, not {sigma_arcmin}")
    good = (sigma >= 0) & (sigma < math.inf)
    valid = require(good, f"need finite sigma_arcmin >= 0: {sigma_arcmin}")
    return (sigma if valid is True else nan_unless(valid, sigma)).reshape(-1)


def _inverse(weight: Array, mask: Array) -> Array:
    return jnp.where(mask == 0, 0, 1 / jnp.where(mask == 0, 1, weight))


@functools.partial(jax.jit, static_argnums=4)
def _weighted_mean(
    maps: Array, sky: Geometry, sigma: Array, mask: Array, iterations: Any
) -> tuple[Array, Array]:
    """The result on a sphere, and whether the kernel's negative lobes left it meaningful."""
    mask = mask.astype(real_dtype(maps.dtype))
    total, weight = (
        _convolve(x, sky, sigma, iterations) for x in (jnp.where(mask != 0, maps, 0) * mask, mask)
    )
    # Under a positive kernel, no pixel weighs less than its own share.
    peak = sky.correlation_from_spectrum(_transfer(sky, sigma, mask))[0] * sky.quadrature_sr
    steady = ~jnp.any((mask > 0) & (weight < 0.5 * jnp.broadcast_to(peak, mask.shape) * mask))
    return total * nan_unless(steady, _inverse(weight, mask)), steady


@functools.partial(jax.jit, static_argnums=3)
def _convolve(maps: Array, sky: Geometry, sigma: Array, iterations: Any) -> Array:
    transfer = sky.per_mode(_transfer(sky, sigma, maps))
    return filter_maps(maps, sky, transfer, iterations, spin=2 * jnp.iscomplexobj(maps))


def _transfer(sky: Geometry, sigma: Array, maps: Array) -> Array:
    ell, sigma = sky.spectrum_ell, sigma.astype(real_dtype(maps.dtype)) * ARCMIN
    squared = jnp.maximum(ell * (ell + 1) - 4 * jnp.iscomplexobj(maps), 0)
    return jnp.exp(-0.5 * jnp.outer(sigma**2, squared)).mean(0)


class PatchSmoother(eqx.Module):
    """The kernel of `smooth` on a patch, for maps and a mask that are already checked.

    Attributes:
        spans: Along y and x, how many pixels the Gaussians about a block's pixels reach.
    """

    patch: Patch
    sigma_arcmin: Any
    spans: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, patch: Patch, sigma_arcmin: Values, maps: Any, mask: Any) -> None:
        dtype, span = real_dtype(maps.dtype), math.inf
        sigma = _as_widths(sigma_arcmin).astype(dtype)
        if mask is not None and not is_traced(sigma):
            # Beyond this a Gaussian underflows. Rounded up, similar widths share a program.
            reach = float(sigma.max()) * math.sqrt(-2 * math.log(np.finfo(dtype).tiny))
            span = _BLOCK * (2 + 2 * reach / patch.pixel_arcmin // _BLOCK)
        self.patch, self.sigma_arcmin = patch, sigma
        self.spans = tuple(int(span) if span < 0.6 * n else n for n in patch.shape)

    @property
    def transfer(self) -> Array:
        """The periodic kernel's factor at each of the patch's `wavevectors`."""
        sigma = self.sigma_arcmin * ARCMIN
        y, x = (
            jnp.exp(-0.5 * jnp.outer(sigma, ell.astype(sigma.dtype)) ** 2)
            for ell in self.patch.wavevectors
        )
        return jnp.matmul(y.T, x / len(x), precision="highest")

    def __call__(self, maps: Any, mask: Any) -> Array:
        """Smooth periodically if `mask` is None, and otherwise take the weighted mean."""
        return _periodic(maps, self) if mask is None else _bounded_mean(maps, mask, self)


@jax.jit
def _periodic(maps: Array, smoother: PatchSmoother) -> Array:
    return smoother.patch.multiply_modes(maps, smoother.transfer)


@jax.jit
def _bounded_mean(maps: Array, mask: Array, smoother: PatchSmoother) -> Array:
    """Nothing wraps round: a Gaussian is a matrix on rows times one on columns."""
    ny, nx = smoother.patch.shape
    widths = jnp.maximum(smoother.sigma_arcmin / smoother.patch.pixel_arcmin, 0.01)
    (tops, rows), (lefts, columns) = (
        _blocks(widths, n, span) for n, span in zip((ny, nx), smoother.spans, strict=True)
    )
    matmul = functools.partial(jnp.matmul, precision="highest")

    def convolve(maps: Array) -> Array:
        # With y first and x last, neither product needs anything transposed.
        x = maps.reshape(-1, ny, nx).swapaxes(0, 1).reshape(ny, -1)
        bands, terms = jnp.stack([x[k : k + rows.shape[3]] for k in tops]), []
        for down, across in zip(rows, columns, strict=True):
            x = matmul(down, bands).reshape(-1, nx)
            strips = jnp.stack([x[:, k : k + columns.shape[3]] for k in lefts])
            terms.append(matmul(strips, across.mT))
        total = functools.reduce(jnp.add, terms).swapaxes(0, 1)
        total = total.reshape(len(tops) * rows.shape[2], -1, len(lefts) * columns.shape[2])
        return total[:ny, :, :nx].swapaxes(0, 1).reshape(maps.shape)

    def mean(maps: Array, mask: Array, inverse: Array) -> Array:
        parts = (maps.real, maps.imag) if jnp.iscomplexobj(maps) else (maps,)
        means = [convolve(jnp.where(mask != 0, x, 0) * mask) * inverse for x in parts]
        return jax.lax.complex(*means) if len(means) == 2 else means[0]

    mask, options = mask.astype(widths.dtype), {"axes": 2, "most_bytes": 2**21}
    inverse = _inverse(in_slices(convolve, mask, **options), mask)
    return in_slices(mean, maps, mask, inverse, **options)


def _blocks(widths: Array, n: int, span: int) -> tuple[np.ndarray, Array]:
    """Where each block's span starts, and its matrices `(width, block, pixel, span)`."""
    count = 1 if span == n else -(-n // _BLOCK)
    pixels = np.minimum(np.arange(count * -(-n // count)), n - 1).reshape(count, -1)
    starts = np.clip(pixels[:, 0] - (span - _BLOCK) // 2, 0, n - span)
    widths = widths[:, None, None, None]

    def gaussian(lags: Array | np.ndarray) -> Array:
        return jnp.exp(-0.5 * (lags.astype(widths.dtype) / widths) ** 2)

    # The sum over an endless row: a wide Gaussian's is its integral.
    total = 2 * gaussian(jnp.arange(n)[None, None, None]).sum(3, keepdims=True) - 1
    lags = (pixels - starts[:, None])[None, :, :, None] - jnp.arange(span)[None, None, None]
    return starts, gaussian(lags) / jnp.maximum(total, math.sqrt(2 * math.pi) * widths)
