"""Turn lists of row numbers, sorted or not, into a label for each row, in bounded memory."""

import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlens._arrays import require

#: Rows are labelled this many at a time.
WINDOW = 2**20
#: Lists are sorted in runs of this many entries.
_RUN = 2**18


class RowLabels:
    """Which of several lists names each row of a table.

    The lists are cut into runs. A run that is out of order is sorted into a temporary
    file, and the others stay where they are. Each window of rows is a slice of every run.

    Args:
        lists: Sliceable arrays of row numbers, by name.
        rows: The length of the table.
    """

    def __init__(self, lists: Mapping[str, Any], rows: int) -> None:
        self.names, self.lists = list(lists), list(lists.values())
        self.dtype = np.min_scalar_type(rows)
        self.scratch = tempfile.TemporaryFile()  # noqa: SIM115
        #: The label, whether the run is in `scratch`, and where each window starts in it.
        self.runs: list[tuple[int, bool, np.ndarray]] = []
        edges = np.arange(0, rows + WINDOW, WINDOW)
        for label, (name, numbers) in enumerate(lists.items()):
            for start in range(0, len(numbers), _RUN):
                run = _checked(name, numbers[start : start + _RUN], start, rows)
                if moved := bool(np.any(run[1:] < run[:-1])):
                    run = np.sort(run.astype(self.dtype))
                    start = self.scratch.tell() // run.itemsize
                    self.scratch.write(run.tobytes())
                self.runs.append((label, moved, start + np.searchsorted(run, edges)))

    def window(self, index: int) -> np.ndarray:
        """The labels of `WINDOW` rows, from row `index * WINDOW`; -1 where no list names one."""
        labels = np.full(WINDOW, -1, np.int8)
        for label, moved, bounds in self.runs:
            start, stop = bounds[index : index + 2].tolist()
            if start == stop:
                continue
            numbers = self._sorted(start, stop) if moved else self.lists[label][start:stop]
            rows = numbers.astype(int) - index * WINDOW
            again = labels[rows] >= 0
            again[1:] |= rows[1:] == rows[:-1]
            if again.any():
                raise ValueError(
                    f"{self.names[label]} lists row {numbers[again][0]}, which is listed "
                    "already: bins must hold row numbers, each once, and not masks"
                )
            labels[rows] = label
        return labels

    def close(self) -> None:
        """Delete the temporary file."""
        self.scratch.close()

    def _sorted(self, start: int, stop: int) -> np.ndarray:
        self.scratch.seek(start * self.dtype.itemsize)
        return np.frombuffer(self.scratch.read((stop - start) * self.dtype.itemsize), self.dtype)


def _checked(name: str, run: np.ndarray, start: int, rows: int) -> np.ndarray:
    require(
        run.dtype.kind in "iu" and run.ndim == 1,
        f"{name} must be a vector of integer row numbers, not {run.dtype} in {run.ndim} dimensions",
    )
    if run.min() < 0 or run.max() >= rows:
        entry = np.argmax((run < 0) | (run >= rows))
        raise ValueError(f"{name}[{start + entry}] is {run[entry]}, but the table has {rows} rows")
    return run
