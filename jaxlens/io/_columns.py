"""Read columns of FITS, HDF5 and Parquet tables a few rows at a time.

Nothing is memory-mapped, because mapped pages count towards a job's memory.
"""

import contextlib
import difflib
import gzip
import re
import zlib
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxlens._arrays import require
from jaxlens.io._files import column_names, is_fits, open_fits
from jaxlens.io._row_numbers import WINDOW, RowLabels

#: FITS stores whole rows, so a wide table is read in fewer rows at a time.
_FITS_BYTES = 2**25
#: Each compressed HDF5 column keeps two chunks of any size, so that none is decompressed twice.
_HDF5_CACHE = {"rdcc_nslots": 2, "rdcc_nbytes": 2**31}
_ELEMENT = re.compile(r"(.+)\[(\d+)\]")

type Columns = dict[str, np.ndarray]


class Chunk(NamedTuple):
    """Consecutive rows of a table.

    Attributes:
        start: The number of the first, from 0.
        columns: Numerical vectors, in which nulls are masked.
        labels: For each set of index arrays, which of them lists each row, or -1.
    """

    start: int
    columns: Columns
    labels: dict[Any, np.ndarray]


def read_chunks(
    file: Path, table: Any, names: Sequence[str], indices: Mapping[Any, Sequence[str]], rows: int
) -> Iterator[Chunk]:
    """Yield a table's named columns, at most `rows` rows at a time.

    Args:
        file: Its first bytes give its format.
        table: The FITS HDU, or the HDF5 group or compound dataset.
        names: Columns; `"e[0]"` is one element of a vector column.
        indices: Sets of HDF5 datasets of row numbers.
        rows: The most rows in a chunk.
    """
    import h5py

    parts = {name: _split(name) for name in names}
    stored = list(dict.fromkeys(column for column, _ in parts.values()))
    with file.open("rb") as stream:
        magic = stream.read(4)
    if h5py.is_hdf5(file):
        source = _hdf5(file, table, stored, indices, rows)
    else:
        require(not indices, "it is not HDF5, so it cannot hold the index arrays of bin_index")
        require(magic == b"PAR1" or is_fits(file), "it is not a FITS, HDF5 or Parquet file")
        source = (_parquet if magic == b"PAR1" else _fits)(file, table, stored, rows)
    start = 0
    try:
        for raw, labels in source:
            columns = {name: _vector(raw, *part) for name, part in parts.items()}
            yield Chunk(start, columns, labels)
            start += len(raw[stored[0]])
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"it is truncated or damaged, from row {start} on ({error})") from error


def _split(name: str) -> tuple[str, int | None]:
    match = _ELEMENT.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, None)


def _with_masks(names: list[str], present: Container[str]) -> list[str]:
    """Add the columns in which Astropy says which values of another are masked."""
    return names + [f"{name}.mask" for name in names if f"{name}.mask" in present]


def _vector(raw: Columns, name: str, element: int | None) -> np.ndarray:
    """One number for each row, in native byte order."""
    values = raw[name]
    if f"{name}.mask" in raw:
        values = np.ma.masked_array(values, raw[f"{name}.mask"])
    require(values.dtype.kind in "biuf", f"column {name} holds {values.dtype}, not real numbers")
    values = values.reshape(len(values), -1)
    width = values.shape[1]
    require(
        width == 1 if element is None else element < width,
        f"column {name} has {width} values in each row: name one, from {name}[0]",
    )
    return values[:, element or 0].astype(values.dtype.newbyteorder("="), copy=False)


def _absent(name: str, present: Sequence[str]) -> ValueError:
    lower = {column.lower(): column for column in present}
    nearest = difflib.get_close_matches(name.lower(), lower, 12, 0)
    return ValueError(f"it has no column {name}; the nearest are {[lower[n] for n in nearest]}")


def _fits(file: Path, table: Any, names: list[str], rows: int) -> Iterator[tuple[Columns, dict]]:
    with open_fits(file) as hdus:
        hdu = _fits_table(hdus, table, names[0])
        for name in names:
            if name.upper() not in column_names(hdu):
                raise _absent(name, hdu.columns.names)
        columns = {name: hdu.columns[name] for name in _with_masks(names, hdu.columns.names)}
        record, total = hdu.columns.dtype.newbyteorder(">"), hdu.header["NAXIS2"]
        require(record.itemsize == hdu.header["NAXIS1"], "its columns do not fill NAXIS1 bytes")
        offset = hdu.fileinfo()["datLoc"]
    rows = max(1, min(rows, _FITS_BYTES // record.itemsize))
    with file.open("rb") as plain:
        stream: Any = gzip.GzipFile(fileobj=plain) if plain.peek(2)[:2] == b"\x1f\x8b" else plain
        stream.seek(offset)
        for start in range(0, total, rows):
            size = min(rows, total - start) * record.itemsize
            if len(data := stream.read(size)) < size:
                last = start + len(data) // record.itemsize
                raise ValueError(f"it is truncated at row {last} of {total}")
            block = np.frombuffer(data, record)
            yield {name: _physical(block[c.name], c) for name, c in columns.items()}, {}
        # A compressed file's checksum is verified only at its end.
        while stream is not plain and stream.read(_FITS_BYTES):
            pass


def _fits_table(hdus: Any, table: Any, first: str) -> Any:
    from astropy.io import fits

    tables = {n: hdu for n, hdu in enumerate(hdus) if isinstance(hdu, fits.BinTableHDU)}
    require(bool(tables), "it has no binary table, or is truncated")
    if table is not None:
        found = [h for n, h in tables.items() if str(table).upper() in (str(n), h.name.upper())]
    else:
        found = [h for h in tables.values() if first.upper() in column_names(h)]
        found = found or list(tables.values())
    listed = {n: hdu.name for n, hdu in tables.items()}
    require(len(found) == 1, f"table={table!r} must pick one of its tables, {listed}, with {first}")
    return found[0]


def _physical(stored: np.ndarray, column: Any) -> np.ndarray:
    """Apply a FITS column's TNULL, TSCAL and TZERO."""
    code = column.format.format
    require(code in "LBIJKED", f"column {column.name} has format {column.format}, not numbers")
    if code == "L":
        return np.ma.masked_array(stored == ord("T"), stored == 0)
    values = stored.astype(stored.dtype.newbyteorder("="))
    scale, zero = 1 if column.bscale is None else column.bscale, column.bzero or 0
    if code in "BIJK" and scale == 1 and zero and zero == int(zero):
        # FITS stores unsigned integers so, and flags must keep every bit.
        values = values.astype(np.uint64 if zero == 2**63 else np.int64) + int(zero)
    elif (scale, zero) != (1, 0):
        values = values.astype(float) * scale + zero
    if code in "ED" or column.null is None:
        return values
    return np.ma.masked_array(values, stored == column.null)


def _hdf5(
    file: Path, table: Any, names: list[str], indices: Mapping[Any, Sequence[str]], rows: int
) -> Iterator[tuple[Columns, dict]]:
    import h5py

    with contextlib.ExitStack() as stack:
        root = stack.enter_context(h5py.File(file, "r", **_HDF5_CACHE))
        node = root.get(str(table or "/"))
        require(
            node is not None,
            f"it has no table {table}, or that links to a file that is missing; "
            f"its root holds {list(root)[:12]}",
        )
        if isinstance(node, h5py.Dataset):
            names = _with_masks(names, node.dtype.names or ())
        columns = {name: _hdf5_column(root, node, name) for name in names}
        lengths = {name: len(column) for name, column in columns.items()}
        require(len(set(lengths.values())) == 1, f"its columns differ in length: {lengths}")
        total = lengths[names[0]]
        labellers = {}
        for key, group in indices.items():
            arrays = {name: _hdf5_column(root, node, name) for name in group}
            labellers[key] = stack.enter_context(contextlib.closing(RowLabels(arrays, total)))
        for window, first in enumerate(range(0, total, WINDOW)):
            labels = {key: labeller.window(window) for key, labeller in labellers.items()}
            size = min(WINDOW, total - first)
            for start in range(0, size, rows):
                stop = min(start + rows, size)
                yield (
                    {name: data[first + start : first + stop] for name, data in columns.items()},
                    {key: label[start:stop] for key, label in labels.items()},
                )


def _hdf5_column(root: Any, node: Any, name: str) -> Any:
    import h5py

    parent = root if name.startswith("/") else node
    if isinstance(parent, h5py.Dataset):
        if name not in (parent.dtype.names or ()):
            raise _absent(name, parent.dtype.names or ())
        return parent.fields(name)
    column = parent.get(name)
    if not isinstance(column, h5py.Dataset) or not column.shape:
        raise _absent(name, list(parent))
    return column


def _parquet(file: Path, table: Any, names: list[str], rows: int) -> Iterator[tuple[Columns, dict]]:
    import pyarrow
    from pyarrow import parquet

    require(table is None, f"a Parquet file is one table, so table={table!r} has no meaning")
    try:
        # With a buffer, pages are read as they are needed, and not a whole row group at once.
        with parquet.ParquetFile(
            file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        ) as source:
            for name in names:
                if name not in source.schema_arrow.names:
                    raise _absent(name, source.schema_arrow.names)
            names = _with_masks(names, source.schema_arrow.names)
            for group in range(source.num_row_groups):
                for batch in source.iter_batches(rows, [group], names, use_threads=False):
                    yield {name: _from_arrow(name, batch[name]) for name in names}, {}
    except pyarrow.ArrowException as error:
        raise OSError(error) from error


def _from_arrow(name: str, array: Any) -> np.ndarray:
    from pyarrow import types

    if hasattr(array, "value_lengths"):
        widths = array.value_lengths().to_numpy(zero_copy_only=False)
        require(widths == widths[0], f"column {name} holds null lists, or lists of many lengths")
        return _from_arrow(name, array.flatten()).reshape(len(array), -1)
    if types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if array.null_count and (types.is_integer(array.type) or types.is_boolean(array.type)):
        filled = array.fill_null(False if types.is_boolean(array.type) else 0)
        return np.ma.masked_array(_from_arrow(name, filled), _from_arrow(name, array.is_null()))
    return array.to_numpy(zero_copy_only=False)
