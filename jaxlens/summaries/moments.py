"""Moments of the convergence, smoothed at several scales."""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import Values, is_traced, require
from jaxlens.cosmology.parameters import as_real
from jaxlens.geometry import Geometry, Patch
from jaxlens.geometry.base import ARCMIN
from jaxlens.summaries._grids import Grid, as_masked, coarsest_factor, flatten, summarise, times
from jaxlens.summaries.bands import fourier_plane, to_device


class MomentPlan(eqx.Module):
    """The smoothing scales of `map_moments`, tabulated for one geometry.

    The kernels are the Gaussians of `smooth`. A patch is periodic, and on the sphere
    the maps end at `lmax`. Build the plan of a `Patch` with float64 enabled to get
    float64 accuracy.

    Args:
        geometry: A `Sphere` or a `Patch`. Shear on a sphere needs both its spins.
        scales_arcmin: Increasing standard deviations (FWHM / 2.355); 0 is no smoothing.
            Octaves from half a pixel upwards are a good choice.
        coarsen: Average each scale on a grid that is coarser by a power of two, as long
            as its band limit stays above pi / scale. This is faster, and moves a moment
            by a small part of its scatter between skies. False sums over every pixel.
    """

    geometry: Geometry
    scales_arcmin: tuple[float, ...] = eqx.field(static=True)
    grids: tuple[Grid, ...] = eqx.field(repr=False)
    #: For each grid, the windows of its own scales, and of the next one if there is any.
    windows: tuple[Array, ...] = eqx.field(repr=False)

    def __init__(self, geometry: Geometry, scales_arcmin: Values, *, coarsen: bool = True) -> None:
        self.geometry, self.scales_arcmin = geometry, _as_scales(scales_arcmin, geometry)
        sigma = np.array(self.scales_arcmin) * ARCMIN
        most = coarsen * sigma * geometry.band_limit / math.pi * (1 + 1e-6)
        factors, starts = np.unique([coarsest_factor(geometry, x) for x in most], return_index=True)
        self.grids = tuple(Grid(geometry, int(factor)) for factor in factors)
        self.windows = tuple(
            to_device(np.exp(-np.outer(sigma[lo : hi + 1] ** 2, _squared_ell(grid)) / 2), geometry)
            for grid, lo, hi in zip(self.grids, starts, [*starts[1:], sigma.size], strict=True)
        )


class Moments(eqx.Module):
    """Means over the footprint of products of the smoothed convergence k.

    Pairs i <= j are ordered as `numpy.triu_indices`, and triples i <= j <= l as
    `itertools.combinations_with_replacement`.

    Attributes:
        absolute: The mean of abs(k_i), `(..., bin, scale)`.
        second: Of k_i k_j, `(..., pair, scale)`.
        third: Of k_i k_j k_l, `(..., triple, scale)`.
        fourth: Of k_i**4, `(..., bin, scale)`, with its Gaussian part.
        squeezed: Of k_i k_j at one scale times k_l at the next larger one,
            `(..., pair, bin, scale - 1)`.
    """

    absolute: Float[Array, "... bin scale"]
    second: Float[Array, "... pair scale"]
    third: Float[Array, "... triple scale"]
    fourth: Float[Array, "... bin scale"]
    squeezed: Float[Array, "... pair bin scale-1"]

    @property
    def vector(self) -> Float[Array, "*batch feature"]:
        """The five fields, each flattened, joined in that order."""
        return flatten(self.second.shape[:-2], *jax.tree.leaves(self))


def map_moments(
    gamma: Values, plan: MomentPlan, weights: Values | None = None, iterations: Any = None
) -> Moments:
    """Measure the moments of smoothed mass maps, within and between redshift bins.

    This extends the second and third moments of Gatti et al., *Dark Energy Survey Year 3
    results: cosmology with moments of weak lensing mass maps* (arXiv:2110.10141), who
    smooth with top-hats. The maps are weighted, turned into E-mode convergence if they
    are shear, smoothed, and averaged over the pixels that every bin observes.

    The moments are about zero: subtract the mean of real maps if it is not wanted. Neither
    noise nor the mask's effect is removed, so compare with mocks that are treated alike.
    Leading axes are worked through in turn, which suits a CPU; on a GPU use `jax.vmap`.

    Args:
        gamma: Complex shear or real maps, `(..., bin, *pixels)`. Pixels of zero weight
            may hold anything.
        plan: The geometry and the scales.
        weights: A mask, or non-negative weights, that broadcast to `gamma` as in
            `band_powers`. They may be traced and differ between samples. They multiply
            the maps, after division by their mean over the unmasked pixels.
        iterations: As in `map_to_alm`. Use 0 for mocks and the data that they model.

    Example:
        >>> plan = MomentPlan(Patch((8, 8), 10.0), [5, 10])
        >>> moments = map_moments(np.full((3, 8, 8), 2.0), plan)
        >>> moments.third.shape, round(float(moments.third[0, 0]), 3), moments.vector.shape
        ((10, 2), 8.0, (62,))
    """
    return _map_moments(*as_masked(gamma, weights, plan.geometry), plan, iterations)


@functools.partial(jax.jit, static_argnums=3)
def _map_moments(maps: Array, weights: Array, plan: MomentPlan, iterations: Any) -> Moments:
    def summary(modes: Array, seen: Array) -> list[Array]:
        parts = []
        for grid, windows in zip(plan.grids, plan.windows, strict=True):
            # The gradient of a broadcast would be a reduction, many times slower than these sums.
            cropped = grid.crop(modes)
            smoothed = jnp.stack([times(cropped, window) for window in windows])
            fields = jax.lax.collapse(grid.geometry.from_harmonic(smoothed), 3)
            own = len(windows) - (grid is not plan.grids[-1])
            parts.append(_means(fields, own, grid.pool(seen)))
        *plain, squeezed = (
            jnp.moveaxis(jnp.concatenate(x), 0, -1) for x in zip(*parts, strict=True)
        )
        return [*plain, squeezed[..., :-1]]

    return Moments(*summarise(summary, maps, weights, plan.geometry, iterations))


def _means(fields: Array, own: int, seen: Array) -> list[Array]:
    """The fields of `Moments` for the first `own` of `(scale, sample, bin, pixel)`."""
    _, samples, bins, _ = fields.shape
    first, second = np.triu_indices(bins)
    pair, last = np.nonzero(second[:, None] <= np.arange(bins))
    areas = (seen / seen.sum(1, keepdims=True))[:, None]

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one(maps: tuple[Array, Array, Array]) -> tuple[Array, ...]:
        small, large, sample = maps
        weighted = small * areas[sample]
        left = jnp.concatenate([weighted, *(weighted[i, None] * small[i:] for i in range(bins))])
        sums = jnp.einsum("ax,bx->ab", left, jnp.concatenate([small, large]), precision="highest")
        return (
            abs(weighted).sum(1),
            sums[first, second],
            sums[bins + pair, last],
            (weighted * small**3).sum(1),
            sums[bins:, bins:],
        )

    # One scale of one sample at a time stays in the cache.
    larger = jnp.concatenate([fields[1:], fields[-1:]])
    pairs = (jax.lax.collapse(x[:own], 0, 2) for x in (fields, larger))
    means = jax.lax.map(one, (*pairs, np.tile(np.arange(samples), own)))
    return [x.reshape(own, samples, *x.shape[1:]) for x in means]


def _squared_ell(grid: Grid) -> np.ndarray:
    """Minus the Laplacian of each mode."""
    if isinstance(grid.geometry, Patch):
        return fourier_plane(grid.geometry)[0][:, : grid.geometry.shape[1] // 2 + 1].ravel() ** 2
    ell = np.triu_indices(int(grid.geometry.band_limit) + 1)[1]
    return ell * (ell + 1.0)


def _as_scales(scales_arcmin: Values, geometry: Geometry) -> tuple[float, ...]:
    if is_traced(scales_arcmin, geometry):
        raise ValueError("scales_arcmin or geometry is traced: build the plan outside jit")
    scales = np.atleast_1d(as_real("scales_arcmin", scales_arcmin)).astype(float)
    most = 5400
    if isinstance(geometry, Patch):
        most = min(np.multiply(geometry.shape, geometry.sides_arcmin)) / 2
    require(
        scales.ndim == 1 and scales.size and np.all((scales >= 0) & (scales <= most)),
        f"scales_arcmin must list widths from 0 to {most:g}, not {scales}",
    )
    require(np.diff(scales) > 0, f"scales_arcmin must be increasing, not {scales}")
    return tuple(scales.tolist())
