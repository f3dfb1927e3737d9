"""Gaussian and lognormal shells: a stand-in for N-body lightcones."""

import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import Values, is_traced, nan_unless, require
from jaxlens.cosmology.limber import check_shells, require_covered
from jaxlens.cosmology.parameters import Cosmology, as_real, common_precision
from jaxlens.cosmology.table import PowerTable
from jaxlens.geometry.base import Geometry
from jaxlens.simulate._threefry import unrolled
from jaxlens.simulate.gaussian import (
    as_shape,
    as_spectra,
    filtered,
    gaussian_from_white,
    safe_sqrt,
    synthesise,
)
from jaxlens.simulate.lognormal import exponentiated, gaussian_spectra, pixel_variance
from jaxlens.simulate.targets import physical_shift, shell_targets

#: How far spectra may miss their target, up to two thirds of the band limit.
_TOLERANCE = 0.03


class LognormalModel(eqx.Module):
    """Everything about lognormal shells but their phases; see `lognormal_model`.

    A shell is delta = shift (exp(g - variance / 2) - 1), for a Gaussian field g.

    Attributes:
        amplitude: The square root of the spectrum of g, `(shell, nodes)`.
        variance: The variance of g in a pixel, `(shell,)`.
        shift: Minus the lowest value of delta, `(shell,)`.
        window: A filter on delta, `(nodes,)`, or None.
        grid: The shape, pixel area and band limit of the geometry that this is for.
    """

    amplitude: Any
    variance: Any
    shift: Any
    window: Any
    grid: tuple[Any, ...] = eqx.field(static=True)


class LognormalStream(eqx.Module):
    """A function from the index of a shell, which may be traced, to its overdensity."""

    key: Array
    model: LognormalModel
    geometry: Geometry

    def __len__(self) -> int:
        return len(self.model.shift)

    def __call__(self, index: Any) -> Float[Array, "..."]:
        """Draw one shell; NaN beyond the last."""
        model = self.model
        amplitude, variance, shift = (
            jnp.take(x, jnp.reshape(index, 1), axis=0, mode="fill")
            for x in (model.amplitude, model.variance, model.shift)
        )
        shell = LognormalModel(amplitude, variance, shift, model.window, model.grid)
        return _draw_lognormal(jax.random.fold_in(self.key, index), shell, self.geometry, ())[0]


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

    The spectra of the pixels, aliasing included, are within 3% of their target
    up to two thirds of the band limit. If no lognormal field can do that, as for
    shells only a few Mpc/h thick, this raises, or gives NaN when traced.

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
    model, covered, missed = _lognormal_model(cosmo, z_edges, geometry, power, window, shift, valid)
    require_covered(power, covered)
    if not is_traced(missed) and np.any(missed):
        raise ValueError(
            f"no lognormal field has the spectrum of shells {np.flatnonzero(missed)} to "
            f"{_TOLERANCE:.0%}: widen them in z_edges, or give a larger shift"
        )
    return model


def lognormal_spectra(model: LognormalModel, geometry: Geometry) -> Float[Array, "shells nodes"]:
    """The mean spectra of `draw_lognormal` at `geometry.spectrum_ell`, window included."""
    _check_model(model, geometry)
    return _lognormal_spectra(model, geometry)


def draw_lognormal(
    key: Array, model: LognormalModel, geometry: Geometry, shape: Sequence[int] = ()
) -> Float[Array, "..."]:
    """Draw independent realisations of a `lognormal_model`.

    Returns:
        `(shell, *shape, *pixels)`: shells come first, as `born_convergence` takes them.
    """
    _check_model(model, geometry)
    return _draw_lognormal(key, model, geometry, as_shape(shape))


def stream_lognormal(key: Array, model: LognormalModel, geometry: Geometry) -> LognormalStream:
    """Draw a `lognormal_model` one shell at a time, so that no lightcone is ever held.

    Returns:
        Shells for `mock_shear`. Their phases are not those of `draw_lognormal` for the key.
    """
    _check_model(model, geometry)
    return LognormalStream(key, model, geometry)


def lognormal_shells(
    key: Array,
    cosmo: Cosmology,
    z_edges: Values,
    geometry: Geometry,
    *,
    power: PowerTable | None = None,
    window: Values | None = None,
    shift: Values | None = None,
) -> Float[Array, "shells ..."]:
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
) -> Float[Array, "shells ..."]:
    """Draw Gaussian shells with the spectra and, for one key, the phases of `lognormal_shells`."""
    z_edges, valid = check_shells(cosmo, z_edges, power)
    delta, covered = _gaussian_shells(key, cosmo, z_edges, geometry, power, valid)
    require_covered(power, covered)
    return delta


def _grid(geometry: Geometry) -> tuple[Any, ...]:
    return geometry.pixel_shape, geometry.pixel_area_sr, geometry.band_limit


def _check_model(model: LognormalModel, geometry: Geometry) -> None:
    if model.grid != _grid(geometry):
        raise ValueError(
            f"model was made for a (shape, pixel area, band limit) of {model.grid}, "
            f"but geometry has {_grid(geometry)}"
        )
    if model.shift.ndim != 1:
        raise ValueError("model is a batch of models: map over it with jax.vmap")


@jax.jit
def _lognormal_model(
    cosmo: Cosmology,
    z_edges: Array,
    geometry: Geometry,
    power: PowerTable | None,
    window: Array | None,
    shift: Array | None,
    valid: Any,
) -> tuple[LognormalModel, Array, Array]:
    cosmo, z_edges, power = common_precision(cosmo, z_edges, power)
    dtype = z_edges.dtype
    spectra, skewed, covered = shell_targets(cosmo, z_edges, geometry, power)
    shift = physical_shift(skewed) if shift is None else jnp.broadcast_to(shift, skewed.shape)
    window = None if window is None else window.astype(dtype)
    model, missed = match_lognormal(spectra, shift.astype(dtype), geometry, window, valid & covered)
    return model, covered, missed


def match_lognormal(
    spectra: Array, shift: Array, geometry: Geometry, window: Array | None = None, valid: Any = True
) -> tuple[LognormalModel, Array]:
    """The model of shells with given spectra and shifts, and which of them it misses."""
    spectra /= shift[:, None] ** 2
    gaussian, excess = gaussian_spectra(spectra, geometry)
    promised = (geometry.spectrum_ell <= 2 / 3 * geometry.band_limit)[None]
    missed = (promised & (abs(excess) > _TOLERANCE * spectra)).any(-1)
    model = LognormalModel(
        amplitude=safe_sqrt(gaussian),
        variance=pixel_variance(gaussian, geometry),
        shift=nan_unless(valid & ~missed, shift),
        window=window,
        grid=_grid(geometry),
    )
    return model, missed


@jax.jit
def _lognormal_spectra(model: LognormalModel, geometry: Geometry) -> Array:
    spectra = exponentiated(model.amplitude**2, geometry) * model.shift[:, None] ** 2
    return spectra if model.window is None else spectra * model.window[None] ** 2


@functools.partial(jax.jit, static_argnames="shape")
def _draw_lognormal(
    key: Array, model: LognormalModel, geometry: Geometry, shape: tuple[int, ...]
) -> Array:
    white = geometry.white_modes(unrolled(key), shape + model.shift.shape, model.amplitude.dtype)
    return lognormal_from_white(white, model, geometry)


def lognormal_from_white(white: Array, model: LognormalModel, geometry: Geometry) -> Array:
    """Turn modes of unit power, `(*shape, shell, modes)`, into `(shell, *shape, *pixels)`."""
    field, shape = gaussian_from_white(white, model.amplitude, geometry), white.shape[:-2]
    per_shell = (1,) * len(shape) + model.shift.shape + (1,) * len(geometry.pixel_shape)
    delta = model.shift.reshape(per_shell) * jnp.expm1(
        field - model.variance.reshape(per_shell) / 2
    )
    delta = jnp.moveaxis(delta, len(shape), 0)
    if model.window is None:
        return delta
    modes = geometry.to_harmonic(delta, iterations=0)
    return geometry.from_harmonic(filtered(modes, model.window, geometry))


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
