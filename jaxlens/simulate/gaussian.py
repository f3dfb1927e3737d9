"""Gaussian random fields with given spectra."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import Values, is_traced, nan_unless, on_host, require
from jaxlens.cosmology.parameters import as_real
from jaxlens.geometry.base import Geometry
from jaxlens.simulate._threefry import unrolled

#: How far rounding may take a correlation matrix from symmetric and semi-definite.
_ROUNDING = 1e-4


def gaussian_fields(
    key: Array, spectra: Values, geometry: Geometry, shape: Sequence[int] = ()
) -> Float[Array, "..."]:
    """Draw independent Gaussian fields.

    Args:
        key: The random key.
        spectra: C_ell in steradians at `geometry.spectrum_ell`, `(..., nodes)`.
        geometry: A `Sphere` or a `Patch`.
        shape: Further leading axes of independent realisations.

    Returns:
        Maps of shape `(*shape, ..., *pixels)`.

    Example:
        >>> from jaxlens.geometry import Patch
        >>> patch = Patch((8, 8), 10.0)
        >>> gaussian_fields(jax.random.key(0), 1e-6 / (1 + patch.spectrum_ell), patch).shape
        (8, 8)
    """
    spectra, valid = as_spectra("spectra", spectra, geometry)
    valid &= require(spectra >= 0, "spectra must not be negative")
    return _gaussian_fields(key, spectra, geometry, valid, as_shape(shape))


def correlated_gaussian_fields(
    key: Array, covariance: Values, geometry: Geometry, shape: Sequence[int] = ()
) -> Float[Array, "..."]:
    """Draw Gaussian fields with given auto- and cross-spectra.

    Args:
        key: The random key.
        covariance: C_ell in steradians at `geometry.spectrum_ell`, `(fields, fields,
            nodes)`. Each matrix must be symmetric and positive semi-definite; it
            may be singular.
        geometry: A `Sphere` or a `Patch`.
        shape: Leading axes of independent realisations.

    Returns:
        Maps of shape `(*shape, fields, *pixels)`.
    """
    covariance, valid = as_spectra("covariance", covariance, geometry)
    if covariance.ndim != 3 or covariance.shape[0] != covariance.shape[1]:
        raise ValueError(f"covariance must be (fields, fields, nodes), not {covariance.shape}")
    with jax.ensure_compile_time_eval():
        factor, definite = _factorise(covariance)
    message = ""
    if not is_traced(definite):
        node = np.argmin(np.asarray(definite))
        message = f"covariance is not symmetric and positive semi-definite at node {node}"
        if not is_traced(ell := geometry.spectrum_ell):
            message += f", ell = {np.asarray(ell)[node]:g}"
    valid &= require(on_host(definite), message)
    return _correlated_fields(key, factor, geometry, valid, as_shape(shape))


def as_spectra(name: str, spectra: Values, geometry: Geometry) -> tuple[Any, Any]:
    """Convert values at `geometry.spectrum_ell`, and say whether they are finite."""
    spectra = as_real(name, spectra)
    nodes = _spectrum_ell.eval_shape(geometry).shape
    if spectra.shape[-1:] != nodes:
        raise ValueError(
            f"{name} has shape {spectra.shape}, but its last axis must match the "
            f"{nodes[0]} multipoles of geometry.spectrum_ell"
        )
    return spectra, require(abs(spectra) < np.inf, f"{name} must be finite")


def as_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Convert the leading axes of a draw to a tuple."""
    if np.ndim(shape) != 1 or any(n != int(n) or n < 1 for n in shape):
        raise ValueError(f"shape must be a sequence of positive integers, not {shape}")
    return tuple(int(n) for n in shape)


def safe_sqrt(x: Array) -> Array:
    """The square root, with no gradient at 0; NaN stays NaN."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def synthesise(key: Array, amplitude: Array, geometry: Geometry, shape: tuple[int, ...]) -> Array:
    """Draw `(*shape, ..., *pixels)` from the square roots `(..., nodes)` of spectra."""
    white = geometry.white_modes(unrolled(key), shape + amplitude.shape[:-1], amplitude.dtype)
    return gaussian_from_white(white, amplitude, geometry)


def gaussian_from_white(white: Array, amplitude: Array, geometry: Geometry) -> Array:
    """Turn modes of unit power into maps, given the square roots of their spectra."""
    return geometry.from_harmonic(filtered(white, amplitude, geometry))


def filtered(modes: Array, multiplier: Array, geometry: Geometry) -> Array:
    """Multiply modes by values at `geometry.spectrum_ell`."""
    return modes * jnp.broadcast_to(geometry.per_mode(multiplier), modes.shape)


@jax.jit
def _spectrum_ell(geometry: Geometry) -> Array:
    return geometry.spectrum_ell


@jax.custom_jvp
def _matrix_root(matrices: Array) -> Array:
    """The symmetric square roots of correlation matrices, less their null spaces."""
    roots, vectors = _root_eigensystem(matrices)
    return jnp.einsum("nik,nk,njk->nij", vectors, roots, vectors, precision="highest")


@_matrix_root.defjvp
def _matrix_root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Solve S dS + dS S = dC, which unlike eigh's own rule allows equal eigenvalues."""
    roots, vectors = _root_eigensystem(*primals)
    sums = roots[:, :, None] + roots[:, None]
    change = jnp.einsum("nki,nkl,nlj->nij", vectors, *tangents, vectors, precision="highest")
    change /= jnp.where(sums > 0, sums, jnp.inf)
    change = jnp.einsum("nik,nkl,njl->nij", vectors, change, vectors, precision="highest")
    return _matrix_root(*primals), change


def _root_eigensystem(matrices: Array) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(matrices)
    noise = 4 * jnp.finfo(values.dtype).eps * values[:, -1:]
    return safe_sqrt(jnp.where(values > noise, values, 0)), vectors


@jax.jit
def _factorise(covariance: Array) -> tuple[Array, Array]:
    """A factor F of C = F F^T, and whether each matrix has one."""
    matrices = jnp.moveaxis(covariance, -1, 0)
    sigma = safe_sqrt(abs(jnp.diagonal(matrices, axis1=1, axis2=2)))
    scale = sigma[:, :, None] * sigma[:, None]
    factor = sigma[:, :, None] * _matrix_root(matrices / jnp.where(scale > 0, scale, 1))
    error = jnp.einsum("nik,njk->nij", factor, factor, precision="highest") - matrices
    return jnp.moveaxis(factor, 0, -1), (abs(error) <= _ROUNDING * scale).all((1, 2))


@functools.partial(jax.jit, static_argnames="shape")
def _gaussian_fields(
    key: Array, spectra: Array, geometry: Geometry, valid: Any, shape: tuple[int, ...]
) -> Array:
    return synthesise(key, nan_unless(valid, safe_sqrt(spectra)), geometry, shape)


@functools.partial(jax.jit, static_argnames="shape")
def _correlated_fields(
    key: Array, factor: Array, geometry: Geometry, valid: Any, shape: tuple[int, ...]
) -> Array:
    white = geometry.white_modes(unrolled(key), (*shape, 1, len(factor)), factor.dtype)
    white = jnp.broadcast_to(white, shape + factor.shape[:2] + white.shape[-1:])
    return geometry.from_harmonic(filtered(white, nan_unless(valid, factor), geometry).sum(-2))
