"""Counts of the peaks of smoothed convergence maps and of their cross maps."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxlens._arrays import (
    Values,
    has_bad_pixels,
    is_traced,
    nan_unless,
    plainly_good,
    require,
    zero_outside,
)
from jaxlens._device import on_cpu
from jaxlens.geometry import Geometry, Sphere
from jaxlens.geometry._sampling import RingSampler
from jaxlens.lensing.kaiser_squires import convergence_modes
from jaxlens.summaries._peak_search import (
    cell_heights,
    grid_peaks,
    histogram,
    interior,
    neighbourhoods,
    peak_heights,
    widest_range,
)
from jaxlens.summaries.peak_plan import PeakPlan, as_footprint, as_ranges


def peak_counts(
    maps: Values, plan: PeakPlan, *, noise: Values | None = None, iterations: Any = None
) -> Float[Array, "... pair radius bin"]:
    """Histogram the heights of peaks, for each redshift bin, cross map and radius.

    This is section 6.2 of *Dark Energy Survey Year 3 results: likelihood-free,
    simulation-based wCDM inference*, arXiv:2403.02314. Each map is smoothed once by
    the top-hat of eq. 17, or on a patch by 2 J1(l theta) / (l theta).

    A cross map's modes are the products of two bins' modes (eq. 18), with no
    conjugate and no normalisation, so its heights are tiny. The bins' means take no
    part in it. It depends on the frame: on the sphere, move every footprint to the
    same place first, ideally about longitude 0, as the product doubles longitudes. On
    a patch it is the convolution of the two maps about the footprint's centre.

    Counts are whole numbers, so their derivatives are zero.

    Args:
        maps: `(..., bin, *pixels)`; masked pixels may hold anything. Complex maps are
            shear, which is zeroed there and turned into the Kaiser-Squires E mode.
            Real ones are convergence, which is filled there with its mean.
        plan: The footprint, radii and bins. Peaks beyond its ranges are not counted.
        noise: Noise-only maps like `maps`, whose counts are subtracted.
        iterations: As in `map_to_alm`. Use 0 for mocks, and for the data beside them.

    Returns:
        `(..., pair, radius, bins)`, with pairs as in `numpy.triu_indices`: pair (i, i)
        is bin i itself. The defaults give the paper's 1,120 numbers for four bins.

    Example:
        >>> from jaxlens import Patch
        >>> mocks = np.random.default_rng(0).normal(size=(5, 4, 32, 32))
        >>> plan = fit_peak_ranges(mocks, PeakPlan(Patch((32, 32), 15.0)))
        >>> peak_counts(mocks[0], plan).shape
        (10, 8, 14)
    """
    arrays = [_as_bins("maps", maps, plan)]
    if noise is not None:
        arrays.append(_as_bins("noise", noise, plan))
        if len({(x.shape, x.dtype.kind) for x in arrays}) > 1:
            kinds = " and ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)
            raise ValueError(f"maps and noise must be alike in shape and kind, but are {kinds}")
    pairs = math.comb(arrays[0].shape[-plan.footprint.ndim - 1] + 1, 2)
    if plan.ranges is not None and plan.ranges.shape[:-2] not in ((), (pairs,)):
        raise ValueError(f"maps has {pairs} pairs of bins, but plan's ranges {len(plan.ranges)}")
    return _peak_counts(arrays, plan, iterations)


@jax.jit
def peak_counts_of_modes(modes: Array, plan: PeakPlan) -> Float[Array, "... pair radius bin"]:
    """`peak_counts` of shear on a sphere, from the convergence's E modes `(..., bin, modes)`.

    They must be those of the shear after it was zeroed outside the footprint.
    """

    def count(modes: Array, plan: PeakPlan) -> Array:
        return _count(modes, jnp.zeros(len(modes), modes.real.dtype), modes, plan)

    return _one_by_one(count, modes, 2, plan)


def fit_peak_ranges(
    mocks: Values, plan: PeakPlan, *, least: Any = 10, iterations: Any = None
) -> PeakPlan:
    """Choose each histogram's range in advance, from mocks of a fiducial cosmology.

    A range holds as many peaks as it can while each bin has at least `least` a mock,
    on average. A small footprint has too few for that at a large radius. Each bin
    then has at least a quarter of an equal share or, if the peaks are too few even
    for that, the range spans them all. `peak_counts` of the mocks shows the outcome.

    Args:
        mocks: Noisy maps `(..., bin, *pixels)`, as in `peak_counts`. Ten are plenty.
        plan: The plan to complete; any ranges that it has are ignored.
        least: The mean count that each bin should reach.
        iterations: As in `peak_counts`; give both the same.

    Returns:
        A copy of `plan` with ranges.
    """
    if is_traced(mocks, plan):
        raise ValueError("mocks or plan is traced: choose the ranges outside jit")
    require(0 < least < math.inf, f"least must be positive and finite, not {least}")
    array = _as_bins("mocks", mocks, plan)
    array = array.reshape(-1, *array.shape[-plan.footprint.ndim - 1 :])
    found = []
    for mock in array:
        heights = np.asarray(_all_heights(mock, plan, iterations))
        found.append([x[x > -np.inf] for x in heights.reshape(-1, heights.shape[-1])])
    ranges = [
        widest_range(np.concatenate(peaks), plan.bins, least * len(array))
        for peaks in zip(*found, strict=True)
    ]
    chosen = as_ranges(np.reshape(ranges, (*heights.shape[:2], 2)), len(plan.windows))
    return eqx.tree_at(lambda p: p.ranges, plan, chosen, is_leaf=lambda x: x is None)


def find_peaks(maps: Values, geometry: Geometry, mask: Values | None = None) -> Bool[Array, "..."]:
    """Mark the peaks of real maps `(..., *pixels)` as they are, with no smoothing.

    Peaks and `mask` are as in `PeakPlan`. The mask must not be traced.
    """
    footprint, padded = as_footprint(mask, geometry)
    array = geometry.as_maps("maps", maps, spin=0)
    _require_good("maps", array, footprint)
    if isinstance(geometry, Sphere):
        return _sphere_peaks(array, neighbourhoods(geometry, footprint))
    return _patch_peaks(array, interior(footprint, padded))


def _as_bins(name: str, maps: Values, plan: PeakPlan) -> Any:
    array = plan.geometry.as_maps(name, maps)
    if array.ndim == plan.footprint.ndim or array.size == 0:
        raise ValueError(
            f"{name} has shape {array.shape}, but needs an axis of one or more redshift "
            f"bins before its pixels: use {name}[None] for a single map"
        )
    _require_good(name, array, plan.footprint)
    return array


def _require_good(name: str, maps: Any, footprint: Any) -> None:
    if not is_traced(maps, footprint) and not plainly_good(maps):
        zero_outside(name, maps, footprint)


def _over_radii(
    reduce: Callable[..., Array], modes: Array, means: Array, plan: PeakPlan, *extras: Array
) -> Array:
    """Apply `reduce` to one mock's peak heights, a few radii at once.

    Those are `(row, pair, radius, column)`. `extras` and the result are `(pair, radius, ...)`.
    """
    first, second = np.triu_indices(len(modes))
    partners = modes[second] * plan.recentre[None].astype(modes.dtype)
    modes = modes[first] * jnp.where((first == second)[:, None], 1, partners)
    means = jnp.where(first == second, means[first], 0)
    windows = plan.field.per_mode(plan.windows).astype(means.dtype)

    def measure(windows: Array, modes: Array, means: Array, *extras: Array) -> Array:
        if plan.sampler is None:
            ny, nx = plan.footprint.shape
            values = plan.field.from_harmonic(modes * windows)[:, :ny, :nx]
            heights = cell_heights(values, plan.candidates).swapaxes(0, 1)[:, :, None]
        else:
            smoothed = modes.T[:, :, None] * windows.T[:, None, :]
            values = plan.sampler(jax.lax.collapse(smoothed, 1), plan.field).astype(means.dtype)
            heights = peak_heights(values, plan.candidates).reshape(-1, len(modes), len(windows), 1)
        return reduce(heights + means[None, :, None, None], *extras)

    if isinstance(plan.sampler, RingSampler):
        return measure(windows, modes, means, *extras)

    def one_radius(group: tuple[Array, ...]) -> Array:
        # Inside a loop, an FFT keeps to one core of a CPU. Two independent ones use two.
        halve = plan.sampler is None and len(modes) > 1 and on_cpu()
        cuts = [len(modes) // 2] if halve else []
        parts = zip(*(jnp.split(x, cuts) for x in (modes, means, *group[1:])), strict=True)
        return jnp.concatenate([measure(group[0], *part) for part in parts])

    # Whole maps are large, so only one radius is held at a time.
    singly = (windows[:, None], *(x.swapaxes(0, 1)[:, :, None] for x in extras))
    return jax.lax.map(one_radius, singly)[:, :, 0].swapaxes(0, 1)


def _bin_modes(maps: Array, plan: PeakPlan, iterations: Any) -> tuple[Array, Array]:
    """The convergence's modes, `(bin, modes)`, and the means that they lack."""
    seen, pixel_axes = plan.footprint[None], tuple(range(1, maps.ndim))
    widths = [(0, n - m) for n, m in zip(plan.padded_shape, maps.shape[1:], strict=True)]
    mean = jnp.zeros((len(maps), *[1] * len(pixel_axes)), maps.real.dtype)
    if not jnp.iscomplexobj(maps):
        # Measured from one of its values, a constant map leaves no rounding to make peaks of.
        top = maps.max(pixel_axes, keepdims=True, where=seen, initial=-jnp.inf)
        mean = top + (maps - top).mean(pixel_axes, keepdims=True, where=seen)
    maps = jnp.pad(jnp.where(seen, maps - mean, 0), [(0, 0), *widths])
    if jnp.iscomplexobj(maps):
        modes = convergence_modes(maps, plan.field, iterations)[:, 0]
    else:
        modes = plan.field.to_harmonic(maps, 0, iterations)
    return modes, mean.ravel().astype(modes.real.dtype)


def _count(modes: Array, means: Array, source: Array, plan: PeakPlan) -> Array:
    """The counts of one mock, or NaN if the `source` of its modes holds a bad value."""
    shape = (math.comb(len(modes) + 1, 2), len(plan.windows), plan.bins + 1)
    counts = _over_radii(histogram, modes, means, plan, jnp.broadcast_to(plan.edges, shape))
    return nan_unless(~has_bad_pixels(source), counts)


def _one_by_one(count: Callable[..., Array], mocks: Array, axes: int, plan: PeakPlan) -> Array:
    """One mock at a time stays in cache and bounds the memory, under the caller's vmap too."""
    mocks, plan = jax.lax.stop_gradient((mocks, plan))
    count = jax.custom_batching.sequential_vmap(count)
    counts = jax.lax.map(lambda mock: count(mock, plan), mocks.reshape(-1, *mocks.shape[-axes:]))
    return counts.reshape(mocks.shape[:-axes] + counts.shape[1:])


@functools.partial(jax.jit, static_argnums=2)
def _peak_counts(arrays: list[Array], plan: PeakPlan, iterations: Any) -> Array:
    """The counts of the first array, less those of the second if there is one."""

    def count(maps: Array, plan: PeakPlan) -> Array:
        seen = jnp.where(plan.footprint[None], maps, 0)
        return _count(*_bin_modes(maps, plan, iterations), seen, plan)

    counts = _one_by_one(count, jnp.stack(arrays), plan.footprint.ndim + 1, plan)
    return counts[0] - counts[1:].sum(0)


@functools.partial(jax.jit, static_argnums=2)
def _all_heights(maps: Array, plan: PeakPlan, iterations: Any) -> Array:
    def listed(heights: Array) -> Array:
        return jax.lax.collapse(jnp.moveaxis(heights, 0, 2), 2)

    return _over_radii(listed, *_bin_modes(maps, plan, iterations), plan)


@jax.jit
def _patch_peaks(maps: Array, inside: Array) -> Array:
    return grid_peaks(maps.reshape(-1, *inside.shape), inside).reshape(maps.shape)


@jax.jit
def _sphere_peaks(maps: Array, rows: Array) -> Array:
    flat = maps.reshape(-1, maps.shape[-1])
    found = -jnp.inf < peak_heights(flat.T, rows).T
    return jnp.zeros(flat.shape, bool).at[:, rows[0]].set(found).reshape(maps.shape)
