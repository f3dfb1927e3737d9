"""Bringing batches to the devices: from a set that lives there, or streamed from the host."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxlens.networks._steps import Batches
from jaxlens.networks.devices import Team
from jaxlens.networks.rows import (
    PIECE_BYTES,
    fits_device,
    load,
    on_disk,
    prefetch,
    read_rows,
    row_bytes,
)

#: Enough to hide the cost of a dispatch, and few enough to leave occasions for checkpoints.
_MOST_BATCHES = 256


class Feed:
    """The rows of one set."""

    def __init__(self, data: Any, team: Team, resident_bytes: float | int | None) -> None:
        self.resident, self.team = fits_device(data, resident_bytes), team
        self.data = team.replicate(jax.tree.map(load, data)) if self.resident else data

    def visit(self, order: np.ndarray, first: int = 0) -> Iterator[tuple[Batches, np.ndarray]]:
        """Yield the batches `order[first:]` in groups, each with its indices into `order`.

        Streamed groups all have one length, so that they share a program. The last is filled
        with repeats, which its `count` leaves out.
        """
        if self.resident:
            yield Batches(self.data, order[first:], None), np.arange(first, len(order))
            return
        fitting = PIECE_BYTES // (row_bytes(self.data) * order.shape[1])
        length = max(min(fitting, _MOST_BATCHES, len(order)), 1)
        own = self.team.own_rows(order.shape[1])

        def read(start: int) -> tuple[Any, np.ndarray]:
            steps = np.minimum(np.arange(start, start + length), len(order) - 1)
            rows = order[start : start + length][:, own]
            return jax.tree.map(lambda array: _read_group(array, rows, length), self.data), steps

        for shares, steps in prefetch(read, range(first, len(order), length)):
            values = jax.tree.map(self.team.distribute, shares)
            yield Batches(values, order[steps], np.int32(steps[-1] - steps[0] + 1)), steps


def _read_group(array: Any, rows: np.ndarray, length: int) -> Any:
    """Read `(batch, device, row)` a batch at a time, into `(device, length, row, ...)`."""
    spare = length - len(rows)
    if not on_disk(array):
        return read_rows(array, np.pad(rows, [(0, spare), (0, 0), (0, 0)], "edge").swapaxes(0, 1))
    batches = [read_rows(array, batch) for batch in rows]
    return np.stack(batches + spare * batches[-1:], axis=1)
