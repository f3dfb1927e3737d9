"""Open FITS files, HDF5 files and text tables, with errors that name the file and the cause."""

import contextlib
import csv
import os
import re
import tarfile
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxlens._arrays import require

type PathName = str | os.PathLike[str]

#: A comment, unless it is a spreadsheet's error, such as #N/A or #REF!.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")
#: How a row of numbers starts, even a damaged one.
_ROW_START = re.compile(r"\S?[.,]\d|[-+]?\d|$")
_QUOTED = re.compile(r'"[^"]*"')
_NUMBER = re.compile(r"[-+]?\.?\d[-+.\deE]*")
#: The memory that one table may take while it is read.
_TABLE_GIGABYTES = 2
#: What a byte of text can grow to, as Python's lines, lists and numbers.
_BYTES_PER_CHARACTER = 50
#: What the libraries that read binary files raise when one is damaged.
_DAMAGE = (
    EOFError,
    KeyError,
    OSError,
    ValueError,
    tarfile.TarError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def existing(path: PathName) -> Path:
    """A file or folder that exists, as an absolute path that keeps the names of links."""
    found = Path(os.path.abspath(Path(path).expanduser()))
    if not found.exists():
        raise FileNotFoundError(f"path {found} does not exist")
    return found


@contextlib.contextmanager
def naming(label: PathName) -> Iterator[None]:
    """Put a name before every `ValueError`."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{label}: {error}") from error


@contextlib.contextmanager
def intact(label: PathName) -> Iterator[None]:
    """Report any failure to read a binary file as damage to it."""
    try:
        yield
    except PermissionError:
        raise
    except _DAMAGE as error:
        raise ValueError(f"{label} is truncated or damaged: {error}") from error


@contextlib.contextmanager
def open_hdf5(file: Path) -> Iterator[Any]:
    """An HDF5 file, in which anything that is absent counts as damage."""
    import h5py

    require(file.is_file(), f"{file} is missing")
    with intact(file), h5py.File(file, "r") as opened:
        yield opened


@contextlib.contextmanager
def reading(path: PathName) -> Iterator[Path]:
    """Check that a file exists, and put its name before every `ValueError`."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"path {file} is not a file")
    with naming(file):
        yield file


def is_fits(file: Path) -> bool:
    """Whether a file starts as FITS does, or is compressed, as FITS files often are."""
    with file.open("rb") as stream:
        return stream.read(9).startswith((b"SIMPLE  =", b"\x1f\x8b"))


@contextlib.contextmanager
def open_fits(file: Path) -> Iterator[Any]:
    """The HDUs of a file, whose data are read when they are first used."""
    from astropy.io import fits

    try:
        with fits.open(file) as hdus:
            yield hdus
    except (OSError, EOFError, TypeError, fits.VerifyError, zlib.error) as error:
        raise ValueError(f"it is truncated, or is not a FITS file ({error})") from error


def column_names(hdu: Any) -> list[str]:
    """The columns of a FITS table in upper case; an image has none."""
    return [name.upper() for name in hdu.columns.names] if hasattr(hdu, "columns") else []


def numbered_series(names: Iterable[str]) -> list[str]:
    """Names that differ only in their last number, in its order; otherwise nothing.

    Example:
        >>> numbered_series(["bin_10", "bin_2"]), numbered_series(["low", "high"])
        (['bin_2', 'bin_10'], [])
    """
    parts = {name: re.split(r"(\d+)(?=\D*$)", name) for name in names}
    if len({tuple(part[::2]) for part in parts.values()}) != 1:
        return []
    return sorted(parts, key=lambda name: ([int(n) for n in parts[name][1::2]], name))


def require_small_table(what: str, nbytes: int) -> None:
    """Refuse a table before `nbytes` are allocated for it."""
    require(
        nbytes <= 1e9 * _TABLE_GIGABYTES,
        f"{what} would need {nbytes / 1e9:.3g} GB, but a table may take {_TABLE_GIGABYTES} GB",
    )


def read_columns(hdu: Any, *names: str) -> np.ndarray:
    """Finite columns of a FITS table, as the rows of a float64 array."""
    absent = [name for name in names if name not in column_names(hdu)]
    require(not absent, f"table {hdu.name} has no column {', '.join(absent)}")
    rows, row_bytes = hdu.header["NAXIS2"], hdu.header["NAXIS1"] + 8 * len(names)
    require_small_table(f"the {rows} rows of {hdu.name}", rows * row_bytes)
    columns = np.array([hdu.data[name] for name in names], float)
    require(np.isfinite(columns), f"table {hdu.name} holds NaN or infinite values")
    return columns


def read_table(file: Path) -> np.ndarray:
    """The numbers in a text file, without its comments, blank rows and leading titles."""
    return parse_table(_contents(file))


def parse_table(data: bytes) -> np.ndarray:
    """`read_table`, for the contents of a file."""
    rows: list[list[float]] = []
    title = ""
    for number, line in _lines(data):
        content = _COMMENT.sub("", line).strip().rstrip(",; \t")
        cells = _cells(content, _separator(_QUOTED.sub("", content), ";,"))
        while cells and not cells[-1]:
            cells.pop()
        if not cells or (not rows and _is_title(cells)):
            title = line.lstrip("# ") or title
            continue
        try:
            row = [float(cell) for cell in cells]
        except ValueError:
            raise ValueError(
                f"line {number}, {line[:60]!r}, is not a row of numbers: write decimal points, "
                "no thousands separators and no words, fill every cell, use one separator, "
                "and start other lines with #"
            ) from None
        require(np.isfinite(row), f"line {number} holds NaN or infinite values")
        if not rows:
            _require_filled(number, line, title)
        width = len(rows[0] if rows else row)
        require(len(row) == width, f"line {number} has {len(row)} columns, but the first {width}")
        rows.append(row)
    require(bool(rows), "it has no rows that start with a number")
    return np.array(rows)


def read_named_table(
    file: Path, is_header: Callable[[list[str]], bool]
) -> tuple[list[str], dict[int, list[str]]]:
    """The column names of a text file, if it has any, and the cells below them by line number.

    The names are the first row that `is_header` accepts, which may follow a `#`.
    """
    lines = _lines(_contents(file))
    for _, line in lines:
        separator = _separator(line.strip(), ";,\t")
        names = _cells(line.lstrip("# "), separator)
        if is_header(names):
            break
    else:
        return [], {}
    while not names[-1]:
        names.pop()
    rows = {}
    for number, line in lines:
        cells = _cells(line.partition(" # ")[0], separator)
        if not any(cells) or line.lstrip().startswith("#") or cells[: len(names)] == names:
            continue
        require(
            len(cells) >= len(names) and not any(cells[len(names) :]),
            f"line {number}, {line[:60]!r}, has {len(cells)} cells under {len(names)} names: "
            "write decimal points, use one separator, keep each row on one line, "
            "and start other lines with #",
        )
        rows[number] = cells[: len(names)]
    return names, rows


def _contents(file: Path) -> bytes:
    size = file.stat().st_size
    require_small_table(f"its {size / 1e6:.0f} MB of text", size * _BYTES_PER_CHARACTER)
    return file.read_bytes()


def _require_filled(number: int, line: str, title: str) -> None:
    """Refuse a named column that is empty, which would pass for a trailing separator."""
    separator = _separator(line, ";,\t")
    names, cells = _cells(title, separator), _cells(line, separator)
    require(
        len(names) != len(cells) or cells.count("") <= names.count(""),
        f"line {number} has an empty cell under {title[:60]!r}: fill it, or delete its column",
    )


def _lines(data: bytes) -> Iterator[tuple[int, str]]:
    text = data.decode("utf-8-sig", errors="replace")
    require("\0" not in text, "it is binary or UTF-16: save it as UTF-8 text")
    return enumerate(text.replace("\N{MINUS SIGN}", "-").splitlines(), 1)


def _separator(line: str, marks: str) -> str:
    """The first of `marks` that a line holds, or a space."""
    return next((mark for mark in marks if mark in line), " ")


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = " ".join(line.split())
    if '"' not in line:
        return [cell.strip() for cell in line.split(separator)]
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _is_title(cells: list[str]) -> bool:
    """Whether a row above the numbers is words, and not numbers with one cell spoilt."""
    first, *rest = cells
    numbers_follow = bool(rest) and all(map(_NUMBER.fullmatch, rest))
    # Whole numbers after a word label bins or count rows, as in "z 1 2 3".
    labels = all(cell.isdigit() for cell in rest) and first[:1].isalpha() and first[-1:].isalpha()
    missing = first.lower() in ("nan", "na", "n/a", "inf", "null", "none")
    return not (_ROW_START.match(first) or missing or (numbers_follow and not labels))
