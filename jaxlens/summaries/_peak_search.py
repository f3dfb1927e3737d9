"""Which pixels can be peaks, and the search for those that are."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlens.geometry import Geometry, Sphere
from jaxlens.geometry.rings import take


def neighbourhoods(geometry: Geometry, footprint: np.ndarray) -> np.ndarray:
    """Flat indices `(9, candidate)`: each pixel whose neighbours are all observed, then those.

    A patch wraps round its edges. Where a pixel has under eight neighbours, one is repeated.
    """
    pixels = np.flatnonzero(footprint)
    if isinstance(geometry, Sphere):
        import healpy

        around = healpy.get_all_neighbours(geometry.nside, pixels)
        around = np.where(around < 0, around.max(0), around)
    else:
        y, x = np.nonzero(footprint)
        dy, dx = np.delete(np.indices((3, 3)).reshape(2, 9, 1) - 1, 4, axis=1)
        around = np.ravel_multi_index((y + dy, x + dx), footprint.shape, mode="wrap")
    return np.vstack([pixels, around])[:, footprint.ravel()[around].all(0)].astype(np.int32)


def peak_heights(
    values: Float[Array, "row map"], rows: Int[Array, "9 candidate"]
) -> Float[Array, "candidate map"]:
    """The value of each candidate that exceeds all its neighbours, and -inf for the others."""
    # On a CPU, one gather and a reduction take forty times as long.
    centre, *around = (take(values, row, 0) for row in rows)
    return jnp.where(centre > functools.reduce(jnp.maximum, around), centre, -jnp.inf)


def widest_range(heights: np.ndarray, bins: int, least: Any) -> np.ndarray:
    """The ends of equal bins that hold the most of `heights`, with `least` or more in each.

    Where no range fills every bin so, each needs a quarter of an equal share. Where
    that fails too, the range spans all the heights.
    """
    heights = np.sort(heights).astype(float)
    if heights.size < 2 or heights[0] == heights[-1]:
        return np.array([-1, 1]) * (2 * abs(heights).max(initial=0) or 1)
    # Ends lie midway between peaks, so that rounding moves no peak across them.
    gaps = np.diff(heights)
    cuts = np.concatenate([heights[:1] - gaps[0] / 2, heights + np.append(gaps, gaps[-1]) / 2])
    dropped = np.unique(np.geomspace(1, heights.size / 2, 96).astype(int)) - 1
    low, high = (x.ravel() for x in np.meshgrid(cuts[dropped], cuts[-1 - dropped]))
    counts = np.diff(np.searchsorted(heights, np.linspace(low, high, bins + 1)), axis=0)
    fewest = counts.min(0)
    needed = least if fewest.max() >= least else min(least, heights.size / (4 * bins))
    best = np.argmax(counts.sum(0) * (fewest >= needed))
    return np.array([low[best], high[best]])
