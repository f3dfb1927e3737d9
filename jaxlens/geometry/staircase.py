"""The triangle of (l, m) as a staircase of rectangles, which matrix products can use."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlens.geometry.rings import take

#: Stairs begin and end at multiples of this many orders.
CHUNK = 16
#: XLA shares independent products among CPU threads only when more than eight are ready.
_STAIRS = 12

#: The order and the degree of each `(m, parity, degree)` of a rectangle.
Grid = tuple[np.ndarray, np.ndarray]


def packed_place(lmax: int, ell: np.ndarray, m: np.ndarray) -> np.ndarray:
    """The index of a coefficient in healpy's packed order."""
    return m * (2 * lmax + 1 - m) // 2 + ell


def first_ell(m: np.ndarray, depth: int, lmax: int) -> np.ndarray:
    """Where each order's row starts: at its own parity, so that it ends at lmax or lmax + 1."""
    return lmax + 1 - 2 * depth + (lmax + 1 - m) % 2


def stairs(lmax: int, most: int = _STAIRS) -> list[np.ndarray]:
    """Split the orders into runs of about equal area, padded to multiples of `CHUNK`."""
    chunks = np.arange((lmax // CHUNK + 1) * CHUNK).reshape(-1, CHUNK)
    count = min(most, _STAIRS if lmax >= 256 else 1 + lmax // 144)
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
        packed: The place of each coefficient among all the rectangles, flattened; one past
            the end if it is in none. It ends with the last order that they hold.
        steps: None if the functions are stored. Else the offset, slope and carry of their
            recurrence, which all zones share, and the part of the offset that is odd in the spin.
    """

    rectangles: tuple[Int[Array, "..."], ...]
    packed: Int[Array, " place"]
    steps: Float[Array, "step 4 order 1"] | None

    def __init__(self, lmax: int, grids: Sequence[Grid], steps: Array | None = None) -> None:
        places = [
            np.where((m <= ell) & (ell <= lmax), packed_place(lmax, ell, m), -1) for m, ell in grids
        ]
        index = np.concatenate(places, axis=None)
        size = index.max() + 1
        order = np.full(size + 1, index.size, np.int32)
        order[index] = np.arange(index.size)
        rectangles = tuple(np.int32(x % (size + 1)) for x in places)
        self.rectangles, self.packed = jax.device_put((rectangles, order[:size]))
        self.steps = steps

    def spread(self, columns: Array) -> list[Array]:
        """Turn `(column, place)` and a last zero into rectangles `(m, parity, column, degree)`."""
        axes = jax.lax.GatherDimensionNumbers((2,), (1,), (1,))
        return [
            jax.lax.gather(
                columns, index[..., None], axes, (len(columns), 1), mode="promise_in_bounds"
            )
            for index in self.rectangles
        ]

    def collect(self, rectangles: list[Array]) -> Array:
        """Turn rectangles `(m, parity, degree, column)` into `(place, column)`."""
        rows = [jax.lax.collapse(x, 0, 3) for x in rectangles]
        return take(jnp.concatenate([*rows, jnp.zeros_like(rows[0][:1])]), self.packed, 0)
