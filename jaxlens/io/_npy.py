"""Read NumPy's files a row at a time, from folders and from compressed archives."""

import contextlib
import functools
import io
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxlens._arrays import require
from jaxlens.io._files import intact

#: Bytes decompressed at once, few enough to stay in the processor's cache.
_PIECE = 2**19
#: No list of redshifts or parameters is larger than this, in bytes.
_LARGEST_RECORD = 2**26


class Header(NamedTuple):
    """What a file says of an array, and how errors name it."""

    label: str
    shape: tuple[int, ...]
    dtype: np.dtype


def read_header(label: str, stream: Any, size: int) -> Header:
    """Read up to an array's values, and check that a file of `size` bytes holds them all."""
    with intact(label):
        length = stream.read(2 if np.lib.format.read_magic(stream) == (1, 0) else 4)
        text = stream.read(min(int.from_bytes(length, "little"), _PIECE))
        shape, by_column, dtype = _parse_header(length, text)
    require(not dtype.hasobject, f"{label} holds pickled objects, which are never loaded")
    require(
        not by_column or sum(n > 1 for n in shape) < 2,
        f"{label} is in Fortran order: save numpy.ascontiguousarray of it",
    )
    needed = stream.tell() + math.prod(shape) * dtype.itemsize
    require(size >= needed, f"{label} is truncated: it has {size} bytes of {needed}")
    return Header(label, shape, dtype)


@functools.lru_cache(maxsize=32)
def _parse_header(length: bytes, text: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Parsing is slow, and the thousands of shells in a suite have the same header."""
    npy = np.lib.format
    read = npy.read_array_header_1_0 if len(length) == 2 else npy.read_array_header_2_0
    return read(io.BytesIO(length + text))


def read_values(stream: Any, header: Header, shape: tuple[int, ...]) -> np.ndarray:
    """The next values of a stream."""
    values = np.empty(math.prod(shape), header.dtype)
    buffer = values.view(np.uint8)
    with intact(header.label):
        for start in range(0, buffer.size, _PIECE):
            piece = buffer[start : start + _PIECE]
            require(stream.readinto(piece.data) == piece.size, "it ends early")
    return values.reshape(shape)


@contextlib.contextmanager
def open_npy(file: Path) -> Iterator[tuple[Any, Header]]:
    """A `.npy` file, positioned at its values."""
    require(file.is_file(), f"{file} is missing")
    with file.open("rb") as stream:
        yield stream, read_header(str(file), stream, file.stat().st_size)


class Arrays:
    """The named arrays of a `.npz` file, or of a folder of `.npy` files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.is_dir():
            files = [file.name for file in path.iterdir()]
        else:
            with intact(path), zipfile.ZipFile(path) as archive:
                files = archive.namelist()
        self.names = {file.removesuffix(".npy") for file in files if file.endswith(".npy")}

    def one_of(self, *names: str) -> str:
        """Which of several alternatives is present."""
        present = [name for name in names if name in self.names]
        require(
            len(present) == 1,
            f"{self.path} must hold one array named {' or '.join(names)}, "
            f"but holds {', '.join(sorted(self.names))}",
        )
        return present[0]

    def header(self, name: str) -> Header:
        """An array's shape and type."""
        with self._open(name) as (_, header):
            return header

    def record(self, name: str) -> np.ndarray:
        """The whole of a small array."""
        with self._open(name) as (stream, header):
            size = math.prod(header.shape) * header.dtype.itemsize
            require(size <= _LARGEST_RECORD, f"{header.label} has the absurd shape {header.shape}")
            return read_values(stream, header, header.shape)

    def rows(self, name: str) -> Iterator[np.ndarray]:
        """An array along its first axis. An archive's checksum is tested with the last row."""
        with self._open(name) as (stream, header):
            for _ in range(header.shape[0]):
                yield read_values(stream, header, header.shape[1:])

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[tuple[Any, Header]]:
        member = f"{self.one_of(name)}.npy"
        with contextlib.ExitStack() as stack:
            if self.path.is_dir():
                yield stack.enter_context(open_npy(self.path / member))
                return
            with intact(self.path):
                archive = stack.enter_context(zipfile.ZipFile(self.path))
                stream = stack.enter_context(archive.open(member))
            size = archive.getinfo(member).file_size
            yield stream, read_header(f"{self.path}, array {name},", stream, size)
