"""Power spectra in bands of multipoles, with no correction for the mask."""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlens._arrays import Values, complex_dtype, is_traced, real_dtype, require
from jaxlens.cosmology.parameters import as_real
from jaxlens.geometry import Geometry, Patch, Sphere
from jaxlens.geometry._weights import as_slices, require_good_where
from jaxlens.summaries._cross_spectra import group_products
from jaxlens.summaries.correlation import as_pair_weights

SCALAR, CROSS, SHEAR = ("tt",), ("te", "tb"), ("ee", "eb", "be", "bb")
#: The most modes in one matrix product.
_GROUP = 1024


class BandPlan(eqx.Module):
    """The multipole bands of `band_powers`, tabulated for one geometry.

    A band power is the mean of C_ell over the band's multipoles on the sphere, and
    over its Fourier modes on a patch, as in NaMaster. Build the plan of a `Patch`
    with float64 enabled to get float64 results.

    Args:
        geometry: A `Sphere` or a `Patch`.
        ell_edges: Increasing edges of the bands [lo, hi), up to `lmax + 1` on the
            sphere. A multipole within one part in a million of an edge counts as on it.

    Attributes:
        ell: The mean multipole of each band.

    Example:
        >>> BandPlan(Sphere(8, spins=()), [2, 6, 17]).ell.tolist()
        [3.5, 11.0]
    """

    geometry: Geometry
    ell_edges: tuple[float, ...] = eqx.field(static=True)
    ell: Float[Array, " band"]
    index: Int[Array, "group size"] = eqx.field(repr=False)
    amplitude: Float[Array, "group size"] = eqx.field(repr=False)
    membership: Float[Array, "group band"] = eqx.field(repr=False)

    def __init__(self, geometry: Geometry, ell_edges: Values) -> None:
        self.geometry, self.ell_edges = geometry, _as_ell_edges(ell_edges, geometry)
        ell, weight = _modes(geometry)
        band, bands = band_of(ell, self.ell_edges), len(self.ell_edges) - 1
        members = [np.flatnonzero(band == b) for b in range(bands)]
        for modes, lo, hi in zip(members, self.ell_edges, self.ell_edges[1:], strict=False):
            require(modes.size, f"no mode has {lo:g} <= ell < {hi:g}: widen that band of ell_edges")
        size = min(_GROUP, math.ceil(sum(map(len, members)) / (2 * bands)))
        groups = [np.pad(x, (0, -len(x) % size), constant_values=-1) for x in members]
        index = np.concatenate(groups).reshape(-1, size)
        membership = band[index[:, :1]] == np.arange(bands)
        share = np.where(index < 0, 0, weight[index])
        share /= (membership @ (share.sum(1) @ membership))[:, None]
        tables = (share * ell[index]).sum(1) @ membership, np.sqrt(share), membership
        self.ell, self.amplitude, self.membership = (to_device(x, geometry) for x in tables)
        self.index = jax.device_put(np.maximum(index, 0).astype(np.int32))


def _component(name: str) -> property:
    def get(self: "Spectra") -> Array:
        if name not in self.names:
            raise AttributeError(f"these spectra are {', '.join(self.names)}, not {name}")
        return self.values[..., self.names.index(name), :, :]

    return property(get, doc=f"The {name.upper()} spectra, `(..., pair, band)`.")


class Spectra(eqx.Module):
    """Band powers in steradians.

    Shear has `ee`, `eb`, `be` and `bb`, real maps have `tt`, and the two together
    have `te` and `tb`. Pairs of bins (i, j) are ordered as `numpy.triu_indices`, and
    `eb` is E of bin i with B of bin j.

    Attributes:
        values: `(..., component, pair, band)`.
        names: The name of each component.
    """

    values: Array
    names: tuple[str, ...] = eqx.field(static=True)

    ee, eb, be, bb = map(_component, SHEAR)
    tt, te, tb = map(_component, SCALAR + CROSS)


def band_powers(
    gamma: Values,
    plan: BandPlan,
    weights: Values | None = None,
    iterations: Any = None,
    *,
    rescale: bool = False,
) -> Spectra:
    """Measure the spectra of masked maps, without undoing the mask's coupling of modes.

    Nothing is tabulated for the mask, so it may be traced and differ from sample to
    sample. That suits simulation-based inference, where data and mocks are treated
    alike. To compare with theory, use `pseudo_cl`.

    Args:
        gamma: Complex shear or real maps, `(..., bin, *pixels)`. Pixels of zero weight
            may hold anything.
        plan: The geometry and the bands.
        weights: A mask, or non-negative weights, that multiply the maps and broadcast
            to `gamma`, as in `shear_correlation`.
        iterations: As in `map_to_alm`.
        rescale: Divide each pair by the mean over the pixels of the product of its
            weights. This f_sky correction is exact for white noise only.

    Example:
        >>> plan = BandPlan(Patch((8, 8), 10.0), [200, 500, 1000])
        >>> band_powers(np.ones((4, 8, 8), complex), plan).ee.shape
        (10, 2)
    """
    maps = as_slices(gamma, plan.geometry)
    mask = None if weights is None else as_pair_weights(weights, maps, plan.geometry)
    require_good_where(maps, np.ones((1,) * maps.ndim, np.float32) if mask is None else mask)
    return _band_powers(maps, mask, plan, iterations, rescale)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _band_powers(
    maps: Array, mask: Array | None, plan: BandPlan, iterations: Any, rescale: bool
) -> Spectra:
    spectra = auto_spectra(masked_modes(maps, mask, plan.geometry, iterations), plan)
    if mask is None or not rescale:
        return spectra
    axis = maps.ndim - len(plan.geometry.pixel_shape)
    flat = jax.lax.collapse(mask, axis).astype(spectra.values.dtype)
    overlap = jnp.mean(flat[..., :, None, :] * flat[..., None, :, :], axis=-1)
    first, second = np.triu_indices(flat.shape[-2])
    return Spectra(spectra.values / overlap[..., None, first, second, None], spectra.names)


def masked_modes(
    maps: Array, mask: Array | None, geometry: Geometry, iterations: Any, *, weighted: bool = False
) -> Array:
    """The modes `(..., bin, field, modes)` of maps times a mask, unless already `weighted`."""
    if mask is not None:
        mask = jnp.broadcast_to(mask.astype(real_dtype(maps.dtype)), maps.shape)
        maps = jnp.where(mask != 0, maps, 0)
        if not weighted and jnp.iscomplexobj(maps):
            maps = jax.lax.complex(maps.real * mask, maps.imag * mask)
        elif not weighted:
            maps = maps * mask
    if jnp.iscomplexobj(maps):
        return geometry.to_harmonic(maps, 2, iterations)
    return geometry.to_harmonic(maps, 0, iterations)[..., None, :]


def band_products(modes: Array, plan: BandPlan) -> Array:
    """Turn `(..., field, modes)` into band powers `(..., field, field, band)`."""
    products = group_products(modes, plan.index, plan.amplitude)
    dtype = min(products.dtype, plan.membership.dtype)
    return jnp.tensordot(products, plan.membership, 1, precision="highest").astype(dtype)


def auto_spectra(modes: Array, plan: BandPlan) -> Spectra:
    """The spectra of all pairs of bins of `(..., bin, field, modes)`."""
    bins, fields = modes.shape[-3:-1]
    products = band_products(jax.lax.collapse(modes, -3, -1), plan)
    first, second = np.array(np.triu_indices(bins)) * fields
    a, b = np.indices((fields, fields)).reshape(2, -1, 1)
    return Spectra(products[..., first + a, second + b, :], SHEAR if fields == 2 else SCALAR)


def to_device(table: np.ndarray, geometry: Geometry) -> Array:
    """Cast to the precision of a sphere's tables, or for a patch to JAX's default."""
    precision = geometry.dtype if isinstance(geometry, Sphere) else np.dtype(float)
    return jax.device_put(
        table.astype(complex_dtype(precision) if table.dtype.kind == "c" else precision)
    )


def band_of(ell: np.ndarray, edges: tuple[float, ...]) -> np.ndarray:
    """The band of each multipole; -1 or the number of bands where it has none."""
    return np.searchsorted(edges, ell * (1 + 1e-6), side="right") - 1


def fourier_plane(patch: Patch) -> tuple[np.ndarray, np.ndarray]:
    """The multipole and exp(2i phi) over the plane of `numpy.fft.fft2`, on the host."""
    with jax.ensure_compile_time_eval():
        y, x = (np.asarray(k, float) for k in _wavevectors(patch))
    return np.hypot(y, x), np.exp(2j * np.arctan2(y, x))


@jax.jit
def _wavevectors(patch: Patch) -> tuple[Array, Array]:
    return patch.wavevectors


def _modes(geometry: Geometry) -> tuple[np.ndarray, np.ndarray]:
    """The multipole of each mode, and its weight within a band."""
    if isinstance(geometry, Patch):
        nx = geometry.shape[1]
        ell = fourier_plane(geometry)[0][:, : nx // 2 + 1]
        copies = np.where(2 * np.arange(nx // 2 + 1) % nx == 0, 1.0, 2.0)
        return ell.ravel(), np.broadcast_to(copies, ell.shape).ravel()
    m, ell = np.triu_indices(int(geometry.band_limit) + 1)
    return ell, np.where(m == 0, 1, 2) / (2 * ell + 1)


def _as_ell_edges(ell_edges: Values, geometry: Geometry) -> tuple[float, ...]:
    if is_traced(ell_edges, geometry):
        raise ValueError("ell_edges or geometry is traced: build the plan outside jit")
    edges = np.asarray(as_real("ell_edges", ell_edges), float)
    require(
        edges.ndim == 1 and edges.size > 1 and np.isfinite(edges).all(),
        f"ell_edges must list two or more finite multipoles, not {edges}",
    )
    require(
        edges[0] >= 0 and np.all(np.diff(edges) > 0),
        f"ell_edges must be non-negative and increasing, not {edges}",
    )
    if isinstance(geometry, Sphere) and edges[-1] > (geometry.lmax + 1) * (1 + 1e-6):
        raise ValueError(
            f"ell_edges reaches {edges[-1]:g}, but this Sphere has lmax = {geometry.lmax}: "
            f"end at {geometry.lmax + 1} or below, or raise lmax"
        )
    return tuple(edges.tolist())
