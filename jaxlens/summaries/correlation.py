"""Tomographic shear correlation functions."""

import functools
import math
import warnings
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxlens._arrays import Values, as_floating, is_traced, nan_unless, on_host, require
from jaxlens.geometry import Geometry, Patch, Sphere
from jaxlens.geometry._batches import in_slices
from jaxlens.geometry._weights import as_slices, as_weights, fits, require_good_where
from jaxlens.geometry.base import ARCMIN
from jaxlens.summaries._pair_sums import PatchPairSums
from jaxlens.summaries._sphere_pair_sums import NARROWEST, NEAREST, SpherePairSums


class CorrelationPlan(eqx.Module):
    """The angular bins of `shear_correlation`, tabulated for one geometry.

    A plan does not depend on the mask or on the number of redshift bins. Build it
    with float64 enabled, and on a float64 `Sphere`, to use it on float64 maps.

    A sphere's band limit resolves the bins that start from 8 / lmax radians and are
    1.5 / lmax wide or more: 3.9 and 0.73 pixels by default. The plan warns of any
    others, and their results are NaN.

    Args:
        geometry: A `Patch`, or a `Sphere` with both spins.
        edges_arcmin: Increasing edges of the bins [lo, hi), along great circles on the
            sphere. On a patch, a separation within one part in a million of an edge
            counts as on it, so rounding in the edges moves no pair. A pixel is never
            paired with itself.

    Example:
        >>> plan = CorrelationPlan(Patch((64, 64), 6.0), np.geomspace(6, 120, 6))
        >>> shear_correlation(np.ones((8, 64, 64), complex), plan).vector.shape
        (360,)
    """

    geometry: Geometry
    edges_arcmin: Float[Array, " edges"]
    sums: PatchPairSums | SpherePairSums

    def __init__(self, geometry: Geometry, edges_arcmin: Values) -> None:
        if is_traced(edges_arcmin):
            raise ValueError("edges_arcmin is traced: build the plan outside jit and pass it in")
        edges = np.asarray(as_floating("edges_arcmin", edges_arcmin))
        if edges.ndim != 1 or edges.size < 2 or edges.dtype.kind == "c":
            raise ValueError(f"edges_arcmin must list two or more real angles, not {edges}")
        if not (np.all(np.isfinite(edges)) and edges[0] >= 0 and np.all(np.diff(edges) > 0)):
            raise ValueError(f"edges_arcmin must be finite, non-negative and increasing: {edges}")
        self.geometry = geometry
        self.edges_arcmin = jnp.asarray(edges)
        if isinstance(geometry, Patch):
            self.sums = PatchPairSums(geometry, edges.astype(float))
        elif isinstance(geometry, Sphere):
            self.sums = SpherePairSums(geometry, edges.astype(float))
            _report_unresolved(np.asarray(self.sums.resolved), geometry.lmax)
        else:
            raise ValueError(f"geometry must be a Patch or a Sphere, not {geometry!r}")

    @property
    def resolved(self) -> Bool[Array, " angle"]:
        """Which bins can be measured: on a patch, all."""
        if isinstance(self.sums, SpherePairSums):
            return self.sums.resolved
        return jnp.ones(len(self.edges_arcmin) - 1, bool)


def data_vector(xi_plus: Array, xi_minus: Array) -> Array:
    """Flatten two of `(..., pair, angle)` in the order that data and theory share."""
    both = jnp.concatenate([xi_plus, xi_minus], axis=-2)
    return both.reshape(*both.shape[:-2], math.prod(both.shape[-2:]))


def _report_unresolved(resolved: np.ndarray, lmax: int) -> None:
    unit = 1 / (max(lmax, 1) * ARCMIN)
    message = (
        f"{lmax=} cannot resolve bins {np.flatnonzero(~resolved).tolist()} of edges_arcmin: a bin "
        f"must start from {NEAREST * unit:.4g} arcmin and be {NARROWEST * unit:.4g} arcmin wide"
    )
    require(resolved.any(), message)
    if not resolved.all():
        warnings.warn(f"{message}. Their results are NaN", stacklevel=4)


class ShearCorrelation(eqx.Module):
    """Correlation functions, each `(..., pair, angle)`.

    Pairs of redshift bins are ordered as `numpy.triu_indices`. Every field is zero
    in an angular bin that holds no pair.

    Attributes:
        xi_plus: <tt> + <xx>.
        xi_minus: <tt> - <xx>.
        weight: The sum of w w' over pairs of pixels. As in TreeCorr, an
            auto-correlation counts each pair once, and a cross-correlation counts
            it twice, once for each way of giving the pixels to the two bins.
        separation_arcmin: The weighted mean separation of the pairs.
    """

    xi_plus: Array
    xi_minus: Array
    weight: Array
    separation_arcmin: Array

    @property
    def vector(self) -> Float[Array, "..."]:
        """All of xi+, pair by pair, and then all of xi-: `(..., 2 * pair * angle)`."""
        return data_vector(self.xi_plus, self.xi_minus)

    def pool(self, axis: int = -1) -> "ShearCorrelation":
        """Combine separate fields by adding their pair sums.

        Args:
            axis: The batch axis that lists the fields. Negative values count
                from the last batch axis.
        """
        batch_axes = self.weight.ndim - 2
        if not -batch_axes <= axis < batch_axes:
            raise ValueError(f"axis is {axis}, but the result has {batch_axes} batch axes")
        return _pool(self, axis % batch_axes)


def shear_correlation(
    gamma: Values, plan: CorrelationPlan, weights: Values | None = None
) -> ShearCorrelation:
    """Measure xi+ and xi- for every pair of redshift bins.

    These are eqs. 2 and 3 of *The Shear-to-Cosmology Paradigm I*, arXiv:2511.22851:
    weighted means over all pairs of pixel centres. On a patch there is no
    approximation, and no wrapping round the edges.

    The sums are taken in Fourier space, so rounding errors scale with the whole
    map's weight. An angular bin with less than about a millionth of that weight
    in float32 (2e-15 in float64) cannot be told from an empty one and is reported
    as empty. Use float64 if a few pixels outweigh the rest by 1,000 or more.

    On the sphere the sums are taken over multipoles, and the band limit blurs the bins'
    edges by about pi / lmax. Noise that is independent between pixels adds no bias, but
    the result differs from sharp pair sums by a fraction of that noise, and signal
    beyond lmax is not measured. A bin whose weight is lost in the ringing of the
    blur, as near a footprint's diameter, is reported as empty.

    Args:
        gamma: Complex shear, `(..., bin, *pixels)`. Pixels of zero weight may hold
            anything.
        plan: The geometry and angular bins.
        weights: Non-negative pixel weights, or a mask, that broadcast to `gamma`:
            one map for all, `(bin, *pixels)` for each bin, `(..., 1, *pixels)`
            for each batch entry. Weights shared by the bins are faster.

    Returns:
        The correlation functions, pair weights and mean separations. Their `pool`
        method combines blocks, and `vector` lists them as the paper does.
    """
    maps = as_slices(gamma, plan.geometry, spin=2)
    if maps.dtype.itemsize > 2 * plan.sums.dtype.itemsize:
        raise ValueError("gamma is complex128, but plan was built without float64 tables")
    weights = as_pair_weights(weights, maps, plan.geometry)
    require_good_where(maps, weights)
    return _shear_correlation(maps, weights, plan)


def as_pair_weights(weights: Values | None, gamma: Any, geometry: Geometry) -> Any:
    """Weights with the rank of `gamma`."""
    axes = len(geometry.pixel_shape)
    if weights is None:
        return np.ones((1,) * (gamma.ndim - axes) + geometry.pixel_shape, np.float32)
    maps = as_weights("weights", weights, geometry)
    if not fits(maps.shape, gamma.shape):
        raise ValueError(
            f"weights has shape {maps.shape}, which does not broadcast to gamma's {gamma.shape}; "
            f"one map per batch entry needs a bin axis, as in weights[..., None{', :' * axes}]"
        )
    if math.prod(maps.shape[:-axes]) > 1 and fits(maps.shape[:-axes], gamma.shape[: -axes - 1]):
        raise ValueError(
            f"weights has shape {maps.shape}, which could be one map per bin or one per batch "
            f"entry of gamma, {gamma.shape}: give it as many axes as gamma"
        )
    # Sums of products of two weights must neither underflow nor overflow float32.
    largest = on_host(maps).max(axis=tuple(range(-axes, 0)))
    valid = require(
        (largest == 0) | ((largest > 1e-10) & (largest < 1e12)),
        "the largest of weights must lie between 1e-10 and 1e12 in each map: rescale them",
    )
    maps = maps if valid is True else nan_unless(valid, maps)
    return maps.reshape((1,) * (gamma.ndim - maps.ndim) + maps.shape)


@jax.jit
def _shear_correlation(gamma: Array, weights: Array, plan: CorrelationPlan) -> ShearCorrelation:
    measure = functools.partial(_measure, plan)
    if isinstance(plan.geometry, Patch):
        return in_slices(measure, gamma, weights, axes=3, most_bytes=2**21)
    return measure(gamma, weights)


def _measure(plan: CorrelationPlan, gamma: Array, weights: Array) -> ShearCorrelation:
    weights, sums = weights.astype(gamma.real.dtype), plan.sums
    seen = (jnp.where(weights != 0, part, 0) for part in (gamma.real, gamma.imag))
    plus, minus = sums.of_shear(jax.lax.complex(*seen), weights)
    weight, separation = (jnp.broadcast_to(x, plus.shape) for x in sums.of_weights(weights))
    first, second = np.triu_indices(gamma.shape[-len(plan.geometry.pixel_shape) - 1])
    repeats = np.where(first == second, 2, 1).astype(weights.dtype)[:, None]
    plus, minus, separation = (_ratio(x, weight) for x in (plus, minus, separation))
    fields = plus, minus, weight / jnp.broadcast_to(repeats, weight.shape), separation
    # Unlike a factor of NaN, this leaves the other bins' derivatives finite.
    resolved = jnp.broadcast_to(plan.resolved, weight.shape)
    return ShearCorrelation(*(jnp.where(resolved, x, jnp.nan) for x in fields))


@functools.partial(jax.jit, static_argnums=1)
def _pool(fields: ShearCorrelation, axis: int) -> ShearCorrelation:
    weight = fields.weight.sum(axis)
    plus, minus, separation = (
        _ratio((x * fields.weight).sum(axis), weight)
        for x in (fields.xi_plus, fields.xi_minus, fields.separation_arcmin)
    )
    return ShearCorrelation(plus, minus, weight, separation)


def _ratio(total: Array, weight: Array) -> Array:
    empty = weight == 0
    return jnp.where(empty, 0, total / jnp.where(empty, 1, weight))
