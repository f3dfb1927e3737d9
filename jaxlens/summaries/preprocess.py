"""From noisy redshift slices to the input of a network or a correlation function."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Inexact

from jaxlens._arrays import Values, as_floating
from jaxlens.geometry import Geometry, Patch, smooth
from jaxlens.geometry._batches import in_slices
from jaxlens.geometry._weights import apply_mask, as_slice_mask, as_slices
from jaxlens.geometry.harmonic import scale_modes
from jaxlens.geometry.smoothing import PatchSmoother
from jaxlens.summaries.pca import require_components, truncate

#: The paper's Fourier widths of 10, 20 and 40 modes, on its 12.8 degree blocks.
SMOOTHING_ARCMIN = (12.2, 6.1, 3.1)


def reduce_redshift(
    gamma: Values, geometry: Geometry, factor: int | np.integer = 2
) -> Inexact[Array, "..."]:
    """Average each run of `factor` adjacent redshift slices, with equal weights.

    Args:
        gamma: Maps, `(..., slice, *pixels)`.
        geometry: The sphere or patch of the maps.
        factor: A divisor of the number of slices.

    Returns:
        Maps, `(..., slice / factor, *pixels)`.
    """
    maps = as_slices(gamma, geometry)
    axis = maps.ndim - len(geometry.pixel_shape) - 1
    _require_divisor("factor", factor, maps.shape[axis], "slices of gamma")
    return _average_runs(maps, axis, int(factor))


def denoise_shear(
    gamma: Values,
    geometry: Geometry,
    mask: Values | None = None,
    *,
    bins: int | np.integer = 4,
    sigma_arcmin: Values | None = SMOOTHING_ARCMIN,
    n_components: int | np.integer | None = 2,
    reduction: int | np.integer = 2,
) -> Inexact[Array, "..."]:
    """Mask, smooth, denoise and average the slices of a photometric survey.

    This is section 4.1 of *The Shear-to-Cosmology Paradigm I*, arXiv:2511.22851,
    except that the mask comes first, as it must for real data. The steps are
    `smooth`, `pca_denoise` within each photo-z bin, and `reduce_redshift`.

    Args:
        gamma: Noisy complex shear, `(..., slice, *pixels)`, bin after bin. Sky
            blocks are a leading axis, and each is denoised on its own.
        geometry: The sphere or patch of the maps.
        mask: `(..., *pixels)`, shared by the slices. Pixels where it is zero may
            hold anything, and come back as zero.
        bins: The number of photo-z bins, each with the same number of slices.
        sigma_arcmin: Gaussian widths whose kernels are averaged, or None not to smooth.
        n_components: Principal components kept in each bin, or None for the
            paper's "Avg" maps, which skip that step.
        reduction: How many adjacent slices are averaged; it divides those of a bin.

    Returns:
        Maps, `(..., slice / reduction, *pixels)`.
    """
    maps = as_slices(gamma, geometry)
    axis = maps.ndim - len(geometry.pixel_shape) - 1
    _require_divisor("bins", bins, maps.shape[axis], "slices of gamma")
    subsets = maps.shape[axis] // int(bins)
    _require_divisor("reduction", reduction, subsets, "slices of each bin")
    mask = as_slice_mask(mask, maps, geometry)
    if n_components is None:
        # Averaging commutes with smoothing, and leaves fewer maps to smooth.
        maps = _average_runs(maps, axis, int(reduction))
    else:
        require_components(n_components, subsets)
    smoother = None
    if sigma_arcmin is not None and isinstance(geometry, Patch):
        smoother = PatchSmoother(geometry, sigma_arcmin, maps, mask)
    elif sigma_arcmin is not None:
        maps = smooth(maps, geometry, sigma_arcmin, mask, spin=2 * (maps.dtype.kind == "c"))
    if n_components is None:
        return _smooth_or_mask(maps, mask, smoother)
    return _denoise(maps, mask, smoother, axis, int(bins), int(n_components), int(reduction))


def shear_to_channels(gamma: Values) -> Float[Array, "*batch 2 slice block ny nx"]:
    """Lay complex `(..., block, slice, ny, nx)` out as the paper's real input.

    Returns:
        `(..., 2, slice, block, ny, nx)`, with g1 before g2.

    Example:
        >>> shear_to_channels(np.zeros((1, 4, 16, 64, 64), complex)).shape
        (1, 2, 16, 4, 64, 64)
    """
    maps = as_floating("gamma", gamma)
    if maps.ndim < 4 or maps.dtype.kind != "c":
        raise ValueError(
            f"gamma must be complex (..., block, slice, ny, nx), not {maps.dtype} {maps.shape}"
        )
    return jnp.stack([maps.real, maps.imag], axis=-5).swapaxes(-4, -3)


def shear_from_channels(channels: Values) -> Complex[Array, "*batch block slice ny nx"]:
    """Invert `shear_to_channels`."""
    maps = as_floating("channels", channels)
    if maps.ndim < 5 or maps.shape[-5] != 2 or maps.dtype.kind == "c":
        raise ValueError(
            f"channels must be real (..., 2, slice, block, ny, nx), not {maps.dtype} {maps.shape}"
        )
    return jax.lax.complex(*jnp.unstack(jnp.asarray(maps), axis=-5)).swapaxes(-4, -3)


def _require_divisor(name: str, value: Any, total: int, things: str) -> None:
    if value not in range(1, total + 1) or total % value:
        raise ValueError(f"{name} must divide the {total} {things}, but is {value}")


@functools.partial(jax.jit, static_argnums=(1, 2))
def _average_runs(maps: Array, axis: int, factor: int) -> Array:
    runs = maps.reshape(*maps.shape[:axis], -1, factor, *maps.shape[axis + 1 :])
    return runs.mean(axis + 1)


def _smooth_or_mask(maps: Any, mask: Any, smoother: PatchSmoother | None) -> Any:
    if smoother is not None:
        return smoother(maps, mask)
    return maps if mask is None else apply_mask(maps, mask)


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _denoise(
    maps: Array,
    mask: Array | None,
    smoother: PatchSmoother | None,
    axis: int,
    bins: int,
    n_components: int,
    reduction: int,
) -> Array:
    pixels = maps.shape[axis + 1 :]

    def truncated(maps: Array) -> Array:
        kept = truncate(jax.lax.collapse(maps, axis + 2), n_components, reduction)
        return kept.reshape(*kept.shape[:-1], *pixels)

    def denoise(maps: Array, mask: Array | None) -> Array:
        if smoother is None or mask is not None or not jnp.iscomplexobj(maps):
            return truncated(_smooth_or_mask(maps, mask, smoother))
        # Modes have the components of their maps, and once averaged are fewer to transform.
        return jnp.fft.ifft2(truncated(scale_modes(jnp.fft.fft2(maps), smoother.transfer)))

    maps = maps.reshape(*maps.shape[:axis], bins, -1, *pixels)
    mask = None if mask is None else jnp.expand_dims(mask, axis)
    kept = in_slices(denoise, maps, mask, axes=len(pixels) + 1, most_bytes=2**22)
    return jax.lax.collapse(kept, axis, axis + 2)
