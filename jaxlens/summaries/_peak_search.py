"""Which pixels can be peaks, and the search for those that are."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxlens._device import on_cpu
from jaxlens.geometry import Sphere
from jaxlens.geometry.rings import take

#: Candidates are counted in up to this many runs, so that a byte holds each partial count.
_RUNS = 255

_STEPS = [(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x]


def neighbourhoods(sky: Sphere, footprint: np.ndarray) -> np.ndarray:
    """Indices `(9, candidate)`: each pixel whose neighbours are all observed, then those.

    Where a pixel has seven neighbours, one is repeated.
    """
    import healpy

    pixels = np.flatnonzero(footprint)
    around = healpy.get_all_neighbours(sky.nside, pixels)
    around = np.where(around < 0, around.max(0), around)
    return np.vstack([pixels, around])[:, footprint[around].all(0)].astype(np.int32)


def interior(footprint: np.ndarray, padded: np.ndarray) -> np.ndarray:
    """The pixels of a patch whose neighbours are all observed, round the edges of `padded`."""
    for axis in (0, 1):
        padded = padded & np.roll(padded, 1, axis) & np.roll(padded, -1, axis)
    return padded[: footprint.shape[0], : footprint.shape[1]]


def grid_peaks(maps: Float[Array, "map ny nx"], inside: Bool[Array, "ny nx"]) -> Array:
    """Which pixels of the `interior` exceed all their neighbours."""
    ny, nx = inside.shape
    frame = jnp.concatenate([maps[:, -1:], maps, maps[:, :1]], 1)
    frame = jnp.concatenate([frame[..., -1:], frame, frame[..., :1]], 2)
    above = (maps > frame[:, 1 + y : 1 + y + ny, 1 + x : 1 + x + nx] for y, x in _STEPS)
    return functools.reduce(jnp.logical_and, above, inside[None])


def cell_heights(maps: Float[Array, "map ny nx"], inside: Bool[Array, "ny nx"]) -> Array:
    """The height of the peak in each 2 x 2 cell, which holds one at most, or else -inf."""
    heights = jnp.where(grid_peaks(maps, inside), maps, -jnp.inf)
    heights = jnp.pad(
        heights, [(0, 0), *((0, n % 2) for n in inside.shape)], constant_values=-np.inf
    )
    # A reduction keeps XLA from fusing the search with the strided step, which is slow.
    heights = heights.reshape(len(maps), -1, 2, heights.shape[2]).max(2)
    return jnp.maximum(heights[..., 0::2], heights[..., 1::2])


def peak_heights(
    values: Float[Array, "row map"], rows: Int[Array, "9 candidate"]
) -> Float[Array, "candidate map"]:
    """The value of each candidate that exceeds all its neighbours, and -inf for the others."""

    # On a CPU, a loop takes a quarter of the time of separate gathers, and far less than one.
    def higher(top: Array, row: Array) -> tuple[Array, None]:
        return jnp.maximum(top, take(values, row, 0)), None

    centre = take(values, rows[0], 0)
    top, _ = jax.lax.scan(higher, take(values, rows[1], 0), rows[2:], unroll=not on_cpu())
    return jnp.where(centre > top, centre, -jnp.inf)


def histogram(
    heights: Float[Array, "row pair radius column"], edges: Float[Array, "pair radius edge"]
) -> Float[Array, "pair radius bin"]:
    """Count the heights of all rows and columns into half-open bins."""
    count = _reaching_in_runs if on_cpu() else _reaching
    above = count(heights, edges.transpose(2, 0, 1)[:, None, ..., None]).transpose(1, 2, 0)
    return above[..., :-1] - above[..., 1:]


def _reaching(heights: Array, edges: Array) -> Array:
    """How many heights reach each edge."""
    return (heights[None] >= edges).sum((1, 4), dtype=heights.dtype)


def _reaching_in_runs(heights: Array, edges: Array) -> Array:
    """Adding runs of rows elementwise is several times faster than a reduction on a CPU."""
    run = -(-len(heights) // _RUNS)
    whole = (len(heights) - 1) // run * run
    shape = (len(edges), run, *heights.shape[1:])
    tiled = jax.lax.collapse(jnp.broadcast_to(edges, shape), 1)
    last = heights[whole:].reshape(1, -1)
    last = jnp.pad(last, [(0, 0), (0, tiled.shape[1] - last.size)], constant_values=-jnp.inf)
    above, _ = jax.lax.scan(
        lambda total, x: (total + (x >= tiled), None),
        (last >= tiled).astype(np.uint8),
        heights[:whole].reshape(-1, *last.shape),
    )
    return above.reshape(shape).sum((1, 4), dtype=heights.dtype)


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
