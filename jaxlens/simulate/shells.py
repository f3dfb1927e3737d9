"""Gaussian and lognormal shells: a stand-in for N-body lightcones."""

import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxlens._arrays import Values, nan_unless, require
from jaxlens.cosmology.limber import check_shells, require_covered
from jaxlens.cosmology.parameters import Cosmology, as_real, common_precision
from jaxlens.cosmology.table import PowerTable
from jaxlens.geometry.base import Geometry
from jaxlens.simulate.gaussian import as_shape, as_spectra, filtered, safe_sqrt, synthesise
from jaxlens.simulate.targets import shell_targets


class LognormalModel(eqx.Module):
    """Everything about lognormal shells but their phases; see `lognormal_model`.

    A shell is delta = shift (exp(g - variance / 2) - 1), for a Gaussian field g.

    Attributes:
        amplitude: The square root of the spectrum of g, `(shell, nodes)`.
        variance: The variance of g in a pixel, `(shell,)`.
        shift: Minus the lowest value of delta, `(shell,)`.
        window: A filter on delta, `(nodes,)`, or None.
        pixels: The pixel shape and area of the geometry that this was made for.
    """

    amplitude: Any
    variance: Any
    shift: Any
    window: Any
    pixels: tuple[tuple[int, ...], float] = eqx.field(static=True)


def lognormal_model(
    cosmo: Cosmology,
    z_edges: Values,
    geometry: Geometry,
    *,
    power: PowerTable | None = None,
    window: Values | None = None,
    shift: Values | None = None,
) -> LognormalModel:
    """Prepare lognormal shells for one cosmology, for any number of `draw_lognormal`.

    The shells are independent, with the spectra of `shell_spectra` and no pixel
    window. The Gaussian correlation is log(1 + xi / shift^2), as in Xavier,
    Abdalla and Joachimi, "Improving lognormal models for cosmological fields"
    (arXiv:1602.08503). The mean of a patch fluctuates, as that of a piece of a
    larger sky does, with the power at half the fundamental multipole.

    Args:
        cosmo: The cosmology.
        z_edges: The edges of the shells, near to far. Shells of zero width are zero.
        geometry: A `Sphere` or a `Patch`.
        power: A spectrum to use in place of halofit.
        window: A multiplier on the field at each `geometry.spectrum_ell`, such as
            a pixel window or a band limit; spectra scale by its square. It acts
            on the finished field, at the cost of two more transforms in each draw.
        shift: Minus the lowest overdensity, for all shells or for each. By default
            it gives the tree-level skewness of a disc with a pixel's area,
            S3 = 36/7 + 1.5 dln(variance)/dln(R), and is at most 1.
    """
    z_edges, valid = check_shells(cosmo, z_edges, power)
    if window is not None:
        window, valid_window = as_spectra("window", window, geometry)
        valid &= valid_window
        if window.ndim != 1:
            raise ValueError(f"window must be a vector, but has shape {window.shape}")
    if shift is not None:
        shift = as_real("shift", shift)
        valid &= require((shift > 0) & (shift < jnp.inf), "shift must be positive and finite")
        if shift.shape not in ((), (z_edges.size - 1,)):
            raise ValueError(f"shift has shape {shift.shape}, for {z_edges.size - 1} shells")
    model, covered = _lognormal_model(cosmo, z_edges, geometry, power, window, shift, valid)
    require_covered(power, covered)
    return model


def draw_lognormal(
    key: Array, model: LognormalModel, geometry: Geometry, shape: Sequence[int] = ()
) -> Float[Array, "..."]:
    """Draw independent realisations `(*shape, shell, *pixels)` of a `lognormal_model`."""
    if model.pixels != _pixels(geometry):
        raise ValueError(
            f"model was made for pixels of (shape, area) {model.pixels}, "
            f"but geometry has {_pixels(geometry)}"
        )
    return _draw_lognormal(key, model, geometry, as_shape(shape))


def lognormal_shells(
    key: Array,
    cosmo: Cosmology,
    z_edges: Values,
    geometry: Geometry,
    *,
    power: PowerTable | None = None,
    window: Values | None = None,
    shift: Values | None = None,
) -> Float[Array, "shells *pixels"]:
    """Draw the overdensity of a lognormal lightcone; the arguments are `lognormal_model`'s.

    For a fixed key the result is differentiable in the cosmology.

    Example:
        >>> from jaxlens.geometry import Patch
        >>> patch = Patch((8, 8), 10.0)
        >>> lognormal_shells(jax.random.key(0), Cosmology(), [0.0, 0.3, 0.6], patch).shape
        (2, 8, 8)
    """
    model = lognormal_model(cosmo, z_edges, geometry, power=power, window=window, shift=shift)
    return draw_lognormal(key, model, geometry)


def gaussian_shells(
    key: Array,
    cosmo: Cosmology,
    z_edges: Values,
    geometry: Geometry,
    *,
    power: PowerTable | None = None,
) -> Float[Array, "shells *pixels"]:
    """Draw Gaussian shells with the spectra and, for one key, the phases of `lognormal_shells`."""
    z_edges, valid = check_shells(cosmo, z_edges, power)
    delta, covered = _gaussian_shells(key, cosmo, z_edges, geometry, power, valid)
    require_covered(power, covered)
    return delta


def _pixels(geometry: Geometry) -> tuple[tuple[int, ...], float]:
    return geometry.pixel_shape, geometry.pixel_area_sr


def _variance(spectra: Array, geometry: Geometry) -> Array:
    """The correlation at zero lag, by one transform for any number of spectra."""
    weights = jax.grad(lambda spectrum: geometry.correlation_from_spectrum(spectrum)[0])(
        jnp.zeros(spectra.shape[-1], spectra.dtype)
    )
    return jnp.matmul(spectra, weights, precision="highest")


def _gaussian_spectra(spectra: Array, geometry: Geometry) -> Array:
    """The spectra of the fields g for which exp(g) / mean(exp(g)) has the given ones."""
    xi = geometry.correlation_from_spectrum(spectra)
    return jnp.maximum(spectra + geometry.spectrum_from_correlation(jnp.log1p(xi) - xi), 0)


@jax.jit
def _lognormal_model(
    cosmo: Cosmology,
    z_edges: Array,
    geometry: Geometry,
    power: PowerTable | None,
    window: Array | None,
    shift: Array | None,
    valid: Any,
) -> tuple[LognormalModel, Array]:
    cosmo, z_edges, power = common_precision(cosmo, z_edges, power)
    dtype = z_edges.dtype
    spectra, physical, covered = shell_targets(cosmo, z_edges, geometry, power)
    shift = physical if shift is None else jnp.broadcast_to(shift, physical.shape).astype(dtype)
    shift = nan_unless(valid & covered, shift)
    gaussian = _gaussian_spectra(spectra / shift[:, None] ** 2, geometry)
    model = LognormalModel(
        amplitude=safe_sqrt(gaussian),
        variance=_variance(gaussian, geometry),
        shift=shift,
        window=None if window is None else window.astype(dtype),
        pixels=_pixels(geometry),
    )
    return model, covered


@functools.partial(jax.jit, static_argnames="shape")
def _draw_lognormal(
    key: Array, model: LognormalModel, geometry: Geometry, shape: tuple[int, ...]
) -> Array:
    field = synthesise(key, model.amplitude, geometry, shape)
    per_shell = (1,) * len(shape) + model.shift.shape + (1,) * len(geometry.pixel_shape)
    delta = model.shift.reshape(per_shell) * jnp.expm1(
        field - model.variance.reshape(per_shell) / 2
    )
    if model.window is None:
        return delta
    return geometry.from_harmonic(filtered(geometry.to_harmonic(delta), model.window, geometry))


@jax.jit
def _gaussian_shells(
    key: Array,
    cosmo: Cosmology,
    z_edges: Array,
    geometry: Geometry,
    power: PowerTable | None,
    valid: Any,
) -> tuple[Array, Array]:
    cosmo, z_edges, power = common_precision(cosmo, z_edges, power)
    spectra, _, covered = shell_targets(cosmo, z_edges, geometry, power)
    return synthesise(key, nan_unless(valid & covered, safe_sqrt(spectra)), geometry, ()), covered
