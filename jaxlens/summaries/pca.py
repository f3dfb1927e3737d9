"""Denoising by principal components along redshift."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact

from jaxlens._arrays import Values
from jaxlens.geometry import Geometry
from jaxlens.geometry._weights import apply_mask, as_slice_mask, as_slices

_matmul = functools.partial(jnp.matmul, precision="highest")


def pca_denoise(
    gamma: Values,
    geometry: Geometry,
    n_components: int | np.integer = 2,
    mask: Values | None = None,
) -> Inexact[Array, "..."]:
    """Keep the leading principal components of a stack of redshift slices.

    Lensing varies smoothly with source redshift and shape noise does not, so a
    few components hold most of the signal (eq. 11 of *The Shear-to-Cosmology
    Paradigm I*, arXiv:2511.22851). They are the eigenvectors of one real,
    uncentred slice-by-slice covariance, summed over both shear components and the
    unmasked pixels. The result therefore commutes with rotations of the shear.
    Slices are not rescaled, so they should have similar noise.

    First derivatives are finite in both modes whichever eigenvalues repeat. If a
    kept eigenvalue ties with a discarded one, as for all-zero input, the
    truncation has no derivative, and the mixing of those two is left out.

    Args:
        gamma: Complex shear, or real maps, `(..., slice, *pixels)`. Each leading
            index gets its own components.
        geometry: The sphere or patch of the maps.
        n_components: How many components to keep, from 1 to the number of slices.
        mask: `(..., *pixels)`, shared by the slices. Pixels where it is zero may
            hold anything, and come back as zero; all others count equally.

    Returns:
        Maps with the shape of `gamma`.

    Example:
        >>> from jaxlens.geometry import Patch
        >>> slices = np.diag([3.0, 2.0, 1.0]).reshape(3, 1, 3)
        >>> [round(float(kept.sum())) for kept in pca_denoise(slices, Patch((1, 3), 6.0))]
        [3, 2, 0]
    """
    maps = as_slices(gamma, geometry)
    pixel_axes = len(geometry.pixel_shape)
    require_components(n_components, maps.shape[-pixel_axes - 1])
    mask = as_slice_mask(mask, maps, geometry)
    return _pca_denoise(maps, mask, pixel_axes, int(n_components))


def require_components(n_components: Any, slices: int) -> None:
    """Raise unless `slices` slices have `n_components` components."""
    if n_components not in range(1, slices + 1):
        raise ValueError(
            f"n_components must be an integer from 1 to the {slices} slices "
            f"that are denoised together, not {n_components}"
        )


@functools.partial(jax.jit, static_argnums=(2, 3))
def _pca_denoise(maps: Array, mask: Array | None, pixel_axes: int, n_components: int) -> Array:
    if mask is not None:
        maps = apply_mask(maps, mask)
    rows = maps.reshape(*maps.shape[:-pixel_axes], math.prod(maps.shape[-pixel_axes:]))
    return truncate(rows, n_components).reshape(maps.shape)


def truncate(rows: Array, n_components: int, average: int = 1) -> Array:
    """Project `(..., slice, pixel)` on its leading components; average runs of slices."""
    parts = (rows.real, rows.imag) if jnp.iscomplexobj(rows) else (rows,)
    # A product with `part.mT` would cost a transposed copy.
    products = (jnp.einsum("...ip,...jp->...ij", part, part, precision="highest") for part in parts)
    projector = _projector(sum(products), n_components)
    *batch, slices, _ = rows.shape
    averaged = projector.reshape(*batch, slices // average, average, slices).mean(-2)
    kept = [_matmul(averaged, part) for part in parts]
    return jax.lax.complex(*kept) if len(kept) == 2 else kept[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _projector(covariance: Array, rank: int) -> Array:
    """The projector on the eigenvectors of the `rank` largest eigenvalues."""
    kept = jnp.linalg.eigh(covariance).eigenvectors[..., -rank:]
    return _matmul(kept, kept.mT)


@_projector.defjvp
def _projector_jvp(rank: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """First-order perturbation theory: only mixing of kept with discarded vectors matters."""
    values, vectors = jnp.linalg.eigh(primals[0])
    kept, discarded = vectors[..., -rank:], vectors[..., :-rank]
    gap = values[..., None, -rank:] - values[..., :-rank, None]
    tied = gap <= 4 * jnp.finfo(gap.dtype).eps * values[..., -1:, None]
    inverse_gap = jnp.where(tied, 0, 1 / jnp.where(tied, 1, gap))
    mixing = _matmul(discarded.mT, _matmul(tangents[0], kept)) * inverse_gap
    half = _matmul(_matmul(discarded, mixing), kept.mT)
    return _matmul(kept, kept.mT), half + half.mT
