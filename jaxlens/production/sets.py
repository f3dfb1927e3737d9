"""The folder of a set of mocks: `set.npz`, which describes it, and a file for each batch."""

import functools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens import storage
from jaxlens.production.columns import Column, Piece

_DESCRIPTION = "set.npz"
_PART = re.compile(r"rows_(\d+)_(\d+)\.npz")


class MockSet(Mapping[str, Column]):
    """A finished folder of `produce_mocks`: `mocks[name]` is a `Column`.

    Args:
        folder: The set's folder, which may have been moved or copied.

    Attributes:
        folder: That folder.
        parameters: Those of each row: an array, or arrays by name.
        key: Row i was drawn with `jax.random.fold_in(key, i)`.
        metadata: What was given to `produce_mocks`.
        rows: The number of rows.

    Raises:
        ValueError: The set is unfinished, or one of its files is damaged.
    """

    def __init__(self, folder: str | os.PathLike) -> None:
        self.folder = Path(folder)
        stored = storage.load(self.folder / _DESCRIPTION, "mock_set")
        words = jnp.array(stored.metadata["key"], np.uint32)
        self.key = jax.random.wrap_key_data(words, impl=stored.metadata["generator"])
        self.parameters, self.metadata = _parameters(stored), stored.metadata["user"]
        self.rows = len(jax.tree.leaves(self.parameters)[0])
        self._parts = list_parts(self.folder)
        if (absent := np.flatnonzero(~covered(self._parts, self.rows))).size:
            raise ValueError(
                f"{self.folder} lacks {absent.size} of its {self.rows} mocks, from row "
                f"{absent[0]} on: run its production again, which resumes"
            )

    @functools.cached_property
    def _columns(self) -> dict[str, Column]:
        pieces: dict[str, list[Piece]] = {}
        reached = 0
        for start, stop, path in self._parts:
            # Files overlap if production was resumed with another batch size.
            if stop > reached:
                located = storage.locate(path, "mock_rows")
                lengths = {array.shape[0] for array in located.values()}
                if lengths != {stop - start} or (pieces and located.keys() != pieces.keys()):
                    raise ValueError(f"{path} does not belong to this set")
                for name, array in located.items():
                    pieces.setdefault(name, []).append(Piece(path, start, array))
                reached = stop
        return {name: Column(name, column) for name, column in pieces.items()}

    def __getitem__(self, name: str) -> Column:
        if name not in self._columns:
            raise KeyError(f"{self.folder} holds {list(self._columns)}, not {name!r}")
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        return f"MockSet({str(self.folder)!r}, rows={self.rows})"


def claim(folder: Path, key: Array, parameters: Any, metadata: Mapping[str, Any]) -> Any:
    """Start a set in a new or empty folder, or check that the folder's set is this one.

    Returns:
        The stored parameters. Those computed on another device may differ in their last digits.
    """
    arrays = {"parameters": parameters}
    if isinstance(parameters, dict):
        arrays = {f"parameters/{name}": values for name, values in parameters.items()}
    entries = {
        "key": jax.random.key_data(key),
        "generator": str(jax.random.key_impl(key)),
        "user": metadata,
    }
    return _parameters(storage.claim_folder(folder / _DESCRIPTION, "mock_set", arrays, entries))


def _parameters(stored: storage.Stored) -> Any:
    named = {name.removeprefix("parameters/"): values for name, values in stored.arrays.items()}
    return stored.arrays.get("parameters", named)


def list_parts(folder: Path) -> list[tuple[int, int, Path]]:
    """The first row, the end and the path of each finished file, in order."""
    matches = filter(None, map(_PART.fullmatch, os.listdir(folder)))
    return sorted((int(match[1]), int(match[2]), folder / match[0]) for match in matches)


def covered(parts: list[tuple[int, int, Path]], rows: int) -> np.ndarray:
    """Which rows are in some file."""
    done = np.zeros(rows, bool)
    for start, stop, path in parts:
        if stop > rows:
            raise ValueError(f"{path} does not belong to this set of {rows} mocks")
        done[start:stop] = True
    return done


def write_part(folder: Path, start: int, stop: int, arrays: Mapping[str, np.ndarray]) -> None:
    """Store the rows from `start` to `stop`."""
    storage.save(folder / f"rows_{start:08d}_{stop:08d}.npz", "mock_rows", arrays)


def read_part(path: Path) -> dict[str, np.ndarray]:
    """The arrays of `write_part`."""
    return storage.load(path, "mock_rows").arrays
