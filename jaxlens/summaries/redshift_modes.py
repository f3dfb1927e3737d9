"""The few combinations of redshift slices that hold nearly all of the lensing signal."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Inexact

from jaxlens._arrays import Values, is_traced, real_dtype, require, whole_number
from jaxlens.cosmology import Cosmology, convergence_spectra
from jaxlens.geometry import Geometry
from jaxlens.geometry._weights import as_slices
from jaxlens.geometry.base import ARCMIN
from jaxlens.survey import Survey
from jaxlens.survey._deviates import normal_pair


class RedshiftModes(eqx.Module):
    """The signal-to-noise eigenmodes of a survey's slices, best first.

    This is the compression of Alonso, *Science-driven 3D data compression* (arXiv:1707.08950),
    at one multipole. Unlike `pca_denoise` it is linear and the same for every sample, so a
    wrong `cosmo` costs a little information and biases nothing. The shape noise of the modes
    is independent, and in each as large as that of all the galaxies together.

    The modes are chosen for lensing alone. Intrinsic alignments need more of them.

    Args:
        cosmo: A fiducial cosmology.
        survey: The slices, and their noise.
        count: How many modes to keep.
        ell: The multipole at which they are optimal.

    Attributes:
        weights: The weight of each slice in each mode. It is positive for the last slice.
        signal_to_noise: The signal's power over the noise's at `ell`, for every mode, kept or not.
        noise_power: The spectrum of the noise in a mode's E or B, in steradians.

    Example:
        >>> from jaxlens.survey import csst_survey
        >>> modes = RedshiftModes(Cosmology(), csst_survey(subsets=2))
        >>> modes.weights.shape, float(modes.signal_to_noise[4:].sum()) < 0.02
        ((4, 8), True)
    """

    weights: Float[Array, "mode slice"]
    signal_to_noise: Float[Array, " slice"]
    noise_power: Float[Array, ""]

    def __init__(
        self, cosmo: Cosmology, survey: Survey, count: int = 4, ell: float | int = 300.0
    ) -> None:
        require(not is_traced(cosmo, survey), "build RedshiftModes outside jit")
        count = whole_number("count", count, 1, survey.slices)
        noise = np.asarray(survey.sigma_e**2 / survey.density_arcmin2, float) * ARCMIN**2
        require(noise > 0, "survey must have shape noise in every slice")
        signal = np.zeros((survey.slices, survey.slices))
        with jax.ensure_compile_time_eval():
            spectra = convergence_spectra(cosmo, np.array([ell], float), survey.nz)
        signal[np.triu_indices(survey.slices)] = np.asarray(spectra)[:, 0]
        ratios, vectors = np.linalg.eigh(signal / np.sqrt(np.outer(noise, noise)), "U")
        total = 1 / np.sum(1 / noise)
        weights = vectors.T[::-1][:count] * np.sqrt(total / noise)[None]
        weights *= np.copysign(1, weights[:, -1:])
        self.weights, self.signal_to_noise, self.noise_power = jax.device_put(
            (weights, np.maximum(ratios[::-1], 0), np.asarray(total))
        )

    def project(self, gamma: Values, geometry: Geometry) -> Inexact[Array, "..."]:
        """Turn maps `(..., slice, *pixels)` into `(..., mode, *pixels)`, pixel by pixel."""
        return _project(self.weights, self._checked(gamma, geometry, "slices"), geometry)

    def add_noise(self, key: Array, gamma: Values, geometry: Geometry) -> Complex[Array, "..."]:
        """Add shape noise to the modes of noise-free shear, `(..., mode, *pixels)`.

        It costs one deviate for each mode, not each slice. It is the projection of the noise of
        `add_shape_noise` at zero shear, which a shear g would lower by a share of about g^2.
        """
        maps = self._checked(geometry.as_maps("gamma", gamma, spin=2), geometry, "modes")
        return _add_noise(key, maps, self.noise_power / geometry.pixel_area_sr)

    def _checked(self, gamma: Values, geometry: Geometry, kind: str) -> Any:
        maps, wanted = as_slices(gamma, geometry), self.weights.shape[kind == "slices"]
        if maps.shape[-len(geometry.pixel_shape) - 1] != wanted:
            raise ValueError(f"gamma has shape {maps.shape}, but needs {wanted} {kind}")
        return maps


@jax.jit
def _project(weights: Array, maps: Array, geometry: Geometry) -> Array:
    rows = jax.lax.collapse(maps, maps.ndim - len(geometry.pixel_shape))
    weights = weights.astype(real_dtype(maps.dtype))
    mix = functools.partial(jnp.einsum, "ms,...sx->...mx", weights, precision="highest")
    modes = jax.lax.complex(mix(rows.real), mix(rows.imag)) if maps.dtype.kind == "c" else mix(rows)
    return modes.reshape(*modes.shape[:-1], *geometry.pixel_shape)


@jax.jit
def _add_noise(key: Array, gamma: Array, variance: Array) -> Array:
    dtype = real_dtype(gamma.dtype)
    # Stacked, the deviates are drawn in a vectorised pass of their own.
    noise = jnp.stack(normal_pair(key, gamma.shape, dtype)) * jnp.sqrt(variance).astype(dtype)
    return gamma + jax.lax.complex(*noise)
