"""One array of a set of mocks, which stays in its files until rows are asked for."""

import hashlib
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxlens import storage


class Piece(NamedTuple):
    """The rows of a column that one file holds, from row `start` on."""

    path: Path
    start: int
    located: storage.Located


class Column:
    """An array on disk, with one row for each mock. `MockSet` makes these.

    `column[rows]` reads those rows alone, for an integer, a slice, an array of integers or a
    mask, and `numpy.asarray(column)` reads all of it. `train` and the compressors stream it.
    Each file's checksum is verified when it is first read.

    Attributes:
        shape: That of the whole array.
        dtype: Its type.
        digest: Identifies the contents, from the files' checksums.
    """

    def __init__(self, name: str, pieces: Sequence[Piece]) -> None:
        first, last = pieces[0].located, pieces[-1]
        for piece in pieces:
            if (piece.located.shape[1:], piece.located.dtype) != (first.shape[1:], first.dtype):
                raise ValueError(f"{piece.path} and {pieces[0].path} disagree about {name!r}")
        self._name, self._pieces = name, pieces
        self._starts = np.array([piece.start for piece in pieces])
        self._verified: set[int] = set()
        self.shape = (last.start + last.located.shape[0], *first.shape[1:])
        self.dtype = first.dtype
        contents = self.shape, [(piece.start, piece.located.checksum) for piece in pieces]
        self.digest = hashlib.sha256(repr(contents).encode()).hexdigest()

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that all of it would take."""
        return math.prod(self.shape) * self.dtype.itemsize

    def merged(self) -> "Column":
        """Join the first two axes, where each simulation gave several mocks."""
        if self.ndim < 2:
            raise ValueError(f"{self._name!r} has shape {self.shape}, so no second axis")

        def merge(piece: Piece) -> Piece:
            rows, each, *rest = piece.located.shape
            located = piece.located._replace(shape=(rows * each, *rest))
            return Piece(piece.path, piece.start * each, located)

        return Column(self._name, list(map(merge, self._pieces)))

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"Column({self._name!r}, shape={self.shape}, dtype={self.dtype})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, index: Any) -> Any:
        rows = self._rows(index)
        flat = rows.ravel()
        values = np.empty((flat.size, *self.shape[1:]), self.dtype)
        owner = np.searchsorted(self._starts, flat, "right") - 1
        # Consecutive rows of one file are read together.
        breaks = np.flatnonzero((np.diff(flat) != 1) | (np.diff(owner) != 0)) + 1
        bounds = [0, *breaks, flat.size] if values.size else []
        for begin, end in itertools.pairwise(bounds):
            self._read(int(owner[begin]), int(flat[begin]), values[begin:end])
        return values.reshape(rows.shape + self.shape[1:])[()]

    def _rows(self, index: Any) -> np.ndarray:
        if isinstance(index, slice):
            return np.arange(*index.indices(len(self)))
        if not isinstance(index, tuple):
            rows = np.asarray(index)
            if rows.dtype == bool and rows.shape == (len(self),):
                return np.flatnonzero(rows)
            if rows.dtype.kind in "iu" or rows.size == 0:
                rows = rows.astype(int)
                if np.any((rows < -len(self)) | (rows >= len(self))):
                    raise IndexError(f"{self._name!r} has only {len(self)} rows")
                return np.asarray(rows % len(self))
        raise IndexError("a column is indexed by its rows alone: use column[rows][:, ...]")

    def _read(self, owner: int, row: int, into: np.ndarray) -> None:
        path, start, located = self._pieces[owner]
        if owner not in self._verified:
            storage.verify(path, self._name)
            self._verified.add(owner)
        with path.open("rb") as file:
            file.seek(located.offset + (row - start) * (into.nbytes // len(into)))
            if file.readinto(into.reshape(-1).view(np.uint8).data) != into.nbytes:
                raise ValueError(f"{path} has been truncated")
