"""The triangle of (l, m) as a staircase of rectangles, which matrix products can use."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlens.geometry.rings import pad_axis, take

#: Stairs begin and end at multiples of this many orders.
CHUNK = 16
#: XLA shares independent products among CPU threads only when more than eight are ready.
_STAIRS = 12


def first_ell(m: np.ndarray, depth: int, lmax: int) -> np.ndarray:
    """Where each order's row starts: at its own parity, so that it ends at lmax or lmax + 1."""
    return lmax + 1 - 2 * depth + (lmax + 1 - m) % 2


def stairs(lmax: int) -> list[np.ndarray]:
    """Split the orders into runs of about equal area, padded to multiples of `CHUNK`."""
    chunks = np.arange((lmax // CHUNK + 1) * CHUNK).reshape(-1, CHUNK)
    count = _STAIRS if lmax >= 256 else 1 + lmax // 144
    cuts = np.unique(np.ceil(len(chunks) * (1 - np.sqrt(1 - np.arange(1, count) / count))))
    return [run.ravel() for run in np.split(chunks, cuts[cuts < len(chunks)].astype(int))]


def depth_from(lowest: int, lmax: int) -> int:
    """How many degrees of each parity reach from the band limit down to `lowest`."""
    return (lmax - lowest + 3) // 2


class Layout(eqx.Module):
    """Moves coefficients between healpy's packed order and the rectangles of the products.

    Attributes:
        rectangles: For each run of orders, the packed place of each `(m, parity,
            degree)`; one past the end for padding.
        packed: The place of each coefficient among all the rectangles, flattened.
        steps: None if the functions are stored. Else the offset, slope and carry of their
            recurrence, which all zones share, and the part of the offset that is odd in the spin.
    """

    rectangles: tuple[Int[Array, "..."], ...]
    packed: Int[Array, " nalm"]
    steps: Float[Array, "step 4 order 1"] | None

    def __init__(
        self,
        lmax: int,
        grids: Sequence[tuple[np.ndarray, np.ndarray]],
        steps: np.ndarray | None = None,
    ) -> None:
        nalm = (lmax + 1) * (lmax + 2) // 2
        rectangles = tuple(
            np.int32(np.where((m <= ell) & (ell <= lmax), m * (2 * lmax + 1 - m) // 2 + ell, nalm))
            for m, ell in grids
        )
        index, order = np.concatenate(rectangles, axis=None), np.empty(nalm + 1, np.int32)
        order[index] = np.arange(index.size)
        tables = rectangles, order[:nalm], steps
        self.rectangles, self.packed, self.steps = jax.device_put(tables)

    def spread(self, columns: Array) -> list[Array]:
        """Turn `(nalm, column)` into rectangles `(m, parity, degree, column)`."""
        columns = pad_axis(columns, 0, len(columns) + 1)
        return [take(columns, index, 0) for index in self.rectangles]

    def collect(self, rectangles: list[Array]) -> Array:
        """The transpose of `spread`."""
        rows = jnp.concatenate([jax.lax.collapse(x, 0, 3) for x in rectangles])
        return take(rows, self.packed, 0)


def staircase(lmax: int) -> Layout:
    """The layout for stored functions."""
    grids = []
    for run in stairs(lmax):
        m, depth = run[:, None, None], depth_from(int(run[0]), lmax)
        grids.append((m, first_ell(m, depth, lmax) + np.arange(2 * depth).reshape(-1, 2).T))
    return Layout(lmax, grids)
