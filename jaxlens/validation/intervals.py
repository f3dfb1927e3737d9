"""Marginal densities that stay right at a hard edge, and credible intervals from them."""

import math
from typing import Any

import equinox as eqx
import numpy as np

from jaxlens._arrays import require
from jaxlens.validation._inputs import pooled


class Interval(eqx.Module):
    """A parameter's credible limits. As a string, it is the entry of a table.

    Attributes:
        mean: The posterior mean.
        sigma: The posterior standard deviation.
        lower: The lower limit, or None if the interval reaches the prior's edge.
        upper: The upper limit, likewise.
    """

    mean: float
    sigma: float
    lower: float | None
    upper: float | None

    def __str__(self) -> str:
        digits = max(0, 1 - math.floor(math.log10(self.sigma)))
        if self.lower is None:
            return "unconstrained" if self.upper is None else f"< {self.upper:.{digits}f}"
        if self.upper is None:
            return f"> {self.lower:.{digits}f}"
        above, below = self.upper - self.mean, self.lower - self.mean
        return f"{self.mean:.{digits}f} {above:+.{digits}f} {below:+.{digits}f}"


def credible_intervals(samples: Any, level: float | int | np.floating = 0.68) -> list[Interval]:
    """The marginal limits of each parameter, by the rules of GetDist.

    The limits are the ends of the highest-density region. If that reaches a hard edge, there
    is one limit, with `level` of the samples on the edge's side. If the equal-tailed limits
    differ in density by under 5% of the peak, they are used, being less noisy. Edges are
    seen in the samples themselves, so derived parameters need no prior.

    Args:
        samples: (sample, parameter), `Chains` or `Blinded`.
        level: The posterior mass within the limits.

    Example:
        >>> print(*credible_intervals(-1 + 0.3 * np.linspace(0, 1, 2001)[:, None] ** 2))
        < -0.861
    """
    points = pooled(samples)
    require(0 < level < 1, f"level must lie between 0 and 1, not {level}")
    require(len(points) >= 100, f"samples must number at least 100, not {len(points)}")
    return [
        Interval(float(values.mean()), float(values.std()), *_limits(values, float(level)))
        for values in points.T
    ]


def _limits(values: np.ndarray, level: float) -> tuple[float | None, float | None]:
    from scipy.special import ndtri

    (grid,), density = marginal_density(values[:, None])
    density = density / density.max()
    # A normal's density at its own limits, which both ends of a flat posterior exceed.
    if min(density[0], density[-1]) > math.exp(-(ndtri((1 - level) / 2) ** 2) / 2):
        return None, None
    inside = density >= density_level(density, level)
    if inside[0] or inside[-1]:
        lower, upper = np.quantile(values, [1 - level, level]).tolist()
        return None if inside[0] else lower, None if inside[-1] else upper
    limits = np.quantile(values, [(1 - level) / 2, (1 + level) / 2])
    if np.ptp(np.interp(limits, grid, density)) >= 0.05:
        limits = grid[inside][[0, -1]] + np.array([-0.5, 0.5]) * (grid[1] - grid[0])
    return float(limits[0]), float(limits[1])


def density_level(density: np.ndarray, mass: float) -> float:
    """The height above which a density on an even grid holds the fraction `mass`."""
    ranked = np.sort(density, axis=None)[::-1]
    return float(np.interp(mass * ranked.sum(), ranked.cumsum(), ranked))


def marginal_density(points: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """The density of (sample, 1 or 2) points, on a grid that spans them.

    The kernel is locally linear, so it loses nothing across the ends of the grid, where any
    hard edge lies. A second pass, over the counts divided by the first, undoes most of the
    broadening.

    Returns:
        The grid along each axis, and the density there.
    """
    count, dimensions = points.shape
    ordered = np.sort(points, axis=0)
    ends = ordered[[count // 4000, -1 - count // 4000]].T
    require(ends[:, 1] > ends[:, 0], "samples has a parameter that never varies")
    # The narrowest 40% of a normal spans 1.05 sigma; this finds the width of a single mode.
    span = math.ceil(0.4 * count)
    sigma = np.minimum(points.std(axis=0), (ordered[span:] - ordered[:-span]).min(axis=0) / 1.05)
    thinness = math.sqrt(abs(np.linalg.det(np.atleast_2d(np.corrcoef(points.T)))))
    cells = 512 if dimensions == 1 else 128
    sizes = np.ptp(ends, axis=1) / cells
    widths = np.maximum(0.9 * sigma * thinness * count ** (-1 / (8 + dimensions)) / sizes, 1)
    counts, grids = np.histogramdd(points, cells, ends.tolist())
    centres, nodes = np.arange(cells) + 0.5, np.arange(cells + 1.0)
    ratios = counts / np.maximum(_smooth(counts, widths, centres), 1e-300)
    density = _smooth(counts, widths, nodes) * _smooth(ratios, widths, nodes)
    integral: Any = density
    for grid in grids:
        integral = np.trapezoid(integral, grid, axis=0)
    return list(grids), density / integral


def _smooth(cells: np.ndarray, widths: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """A local linear fit along each axis, with widths and positions in cells."""
    plain = linear = cells
    for width in widths:
        offsets = (np.arange(len(cells))[:, None] + 0.5 - positions) / width
        kernel = np.exp(-np.minimum(offsets**2 / 2, 100))
        kernel /= kernel.sum(axis=0)
        first, second = (kernel * offsets).sum(axis=0), (kernel * offsets**2).sum(axis=0)
        plain = np.tensordot(plain, kernel, (0, 0))
        linear = np.tensordot(
            linear, kernel * (second - first * offsets) / (second - first**2), (0, 0)
        )
    return np.maximum(linear, plain / 4)
