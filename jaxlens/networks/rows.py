"""Reading rows from arrays that may be on disk and larger than memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values, require
from jaxlens._device import memory_budget

#: By default a set is put on the device if it fits in these bytes, or this share of its memory.
_RESIDENT = 2**30, 1 / 3
#: Sets are read, and sent to the device, in pieces of about this size.
PIECE_BYTES = 2**23
#: HDF5 is slow to select more scattered rows than this at once.
_MOST_ROWS_READ = 1024
_PIECES_AHEAD = 2
#: On a CPU, JAX adopts a buffer whose address is a multiple of this, and copies any other.
_ALIGNMENT = 64


class RowSubset:
    """Some rows of an array, which are read only when they are indexed.

    Use it to split a set that is on disk into the `data` and `validation` of `train`. An
    integer, a slice, a mask or integers in any order index its first axis, and give a NumPy
    array. `numpy.asarray` reads all of it.

    Args:
        array: A column of a `MockSet`, a `numpy.memmap`, an HDF5 data set, or anything else
            that has a `shape` and `dtype`, and that slices and increasing integers can index.
        rows: A slice, a boolean mask, or indices in any order.

    Example:
        >>> odd = RowSubset(np.arange(10) ** 2, slice(1, None, 2))
        >>> odd.shape, odd[[2, 0]].tolist()
        ((5,), [25, 1])
    """

    def __init__(self, array: Any, rows: Values | slice | range) -> None:
        count = count_rows("array", array)
        try:
            self.array, self.rows = array, np.arange(count)[rows]  # type: ignore[index]
        except IndexError as error:
            raise ValueError(f"rows must index the {count} rows of array: {error}") from error
        require(self.rows.ndim == 1, "rows must be a slice, a mask or a list of indices")
        self.shape, self.ndim = (len(self.rows), *array.shape[1:]), len(array.shape)

    @property
    def dtype(self) -> Any:
        """The type of the rows that indexing gives."""
        return row_dtype(self.array)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            raise IndexError("a RowSubset is indexed along its first axis only")
        return read_rows(self.array, np.asarray(self.rows[index]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def count_rows(name: str, data: Any) -> int:
    """The length that the arrays of a pytree share."""
    shapes = [getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(data)]
    lengths = {shape[0] if shape else 0 for shape in shapes}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(f"{name} must be arrays with equally many rows, not of shapes {shapes}")
    return int(lengths.pop())


def source(array: Any) -> Any:
    """The array that holds the rows of a `RowSubset`; any other is its own."""
    return source(array.array) if isinstance(array, RowSubset) else array


def on_disk(array: Any) -> bool:
    """Whether reading this may have to wait for a file."""
    return not (isinstance(source(array), Array) or type(source(array)) is np.ndarray)


def native(array: Any) -> Any:
    """An array in the byte order that JAX accepts."""
    if isinstance(array, Array):
        return array
    require(not np.ma.is_masked(array), "the rows hold masked values: fill them")
    return np.asarray(array, array.dtype.newbyteorder("="))


def row_dtype(array: Any) -> Any:
    """The type of what `read_rows` gives."""
    if isinstance(array, Array):
        return array.dtype
    return (array if hasattr(array, "dtype") else array[np.arange(1)]).dtype.newbyteorder("=")


def row_bytes(data: Any) -> int:
    """What one row of a pytree takes."""
    sizes = [np.prod(a.shape[1:]) * row_dtype(a).itemsize for a in jax.tree.leaves(data)]
    return max(int(sum(sizes)), 1)


def read_rows(array: Any, rows: np.ndarray) -> Any:
    """`array[rows]` for indices of any shape. What is on disk is read in increasing order."""
    if isinstance(array, np.ndarray | Array | RowSubset):
        return native(array[rows])
    increasing, places = np.unique(rows, return_inverse=True)
    adjacent = increasing.size and increasing[-1] - increasing[0] < increasing.size
    values = native(array[slice(increasing[0], increasing[-1] + 1) if adjacent else increasing])
    return values if np.array_equal(increasing, rows) else values[places.reshape(rows.shape)]


def select_rows(data: Any, rows: np.ndarray) -> Any:
    """The given rows of a pytree, for `train`. Only what is on the device is copied."""
    return jax.tree.map(lambda a: a[rows] if isinstance(a, Array) else RowSubset(a, rows), data)


def fits_device(data: Any, most_bytes: float | int | None) -> bool:
    """Whether what is not on the device yet is small enough to be put there."""
    most_bytes = memory_budget(*_RESIDENT) if most_bytes is None else most_bytes
    outside = [leaf for leaf in jax.tree.leaves(data) if not isinstance(leaf, Array)]
    return not outside or row_bytes(outside) * outside[0].shape[0] <= most_bytes


def abstract(array: Any) -> jax.ShapeDtypeStruct:
    """The shape and type that all of an array would have on the device."""
    dtype = jax.dtypes.canonicalize_dtype(row_dtype(array), allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(array.shape, dtype)


def load(array: Any) -> Any:
    """All of an array, in memory that a CPU device can use without a second copy."""
    if isinstance(array, Array) or type(array) is np.ndarray:
        return native(array)
    dtype = abstract(array).dtype
    size = int(np.prod(array.shape)) * dtype.itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    whole = buffer[-buffer.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(array.shape)
    for rows, piece in pieces(array):
        whole[rows] = piece
    return whole


def pieces(array: Any) -> Iterator[tuple[np.ndarray, Any]]:
    """Yield the row numbers and the values of all of an array, in order."""
    count, size = array.shape[0], max(PIECE_BYTES // row_bytes(array), 1)
    size = min(size, _MOST_ROWS_READ) if on_disk(array) else size
    for start in range(0, count, size):
        rows = np.arange(start, min(start + size, count))
        yield rows, read_rows(array, rows)


def prefetch(read: Callable[[Any], Any], items: Iterable) -> Iterator[Any]:
    """Yield `read(item)` for each item, while a thread reads the next two.

    An error in `read` is raised here, when its item is due.
    """
    # A thread does not inherit `with jax.enable_x64()`.
    read = jax.enable_x64(jax.config.read("jax_enable_x64"))(read)
    pool = ThreadPoolExecutor(1, "jaxlens-prefetch")
    waiting: deque[Future] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(read, item))
            if len(waiting) > _PIECES_AHEAD:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
