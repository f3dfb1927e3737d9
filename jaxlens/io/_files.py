"""Open FITS files and text tables, with errors that name the file and the cause."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from jaxlens._arrays import require

PathName: TypeAlias = str | os.PathLike[str]

#: A comment, unless it is a spreadsheet's error, such as #N/A or #REF!.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")
#: How a row of numbers starts, even a damaged one.
_ROW_START = re.compile(r"\S?[.,]\d|[-+]?\d|$")
_NUMBER = re.compile(r"[-+]?\.?\d[-+.\deE]*")


@contextlib.contextmanager
def reading(path: PathName) -> Iterator[Path]:
    """Check that a file exists, and put its name before every `ValueError`."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"path {file} is not a file")
    try:
        yield file
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from error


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
    except (OSError, EOFError, TypeError, fits.VerifyError) as error:
        raise ValueError(f"it is truncated, or is not a FITS file ({error})") from error


def column_names(hdu: Any) -> list[str]:
    """The columns of a FITS table in upper case; an image has none."""
    return [name.upper() for name in hdu.columns.names] if hasattr(hdu, "columns") else []


def read_columns(hdu: Any, *names: str) -> np.ndarray:
    """Finite columns of a FITS table, as the rows of a float64 array."""
    absent = [name for name in names if name not in column_names(hdu)]
    require(not absent, f"table {hdu.name} has no column {', '.join(absent)}")
    columns = np.array([hdu.data[name] for name in names], float)
    require(np.isfinite(columns), f"table {hdu.name} holds NaN or infinite values")
    return columns


def read_table(file: Path) -> np.ndarray:
    """The numbers in a text file, without its comments, blank rows and leading titles."""
    text = file.read_text("utf-8-sig", errors="replace")
    require("\0" not in text, "it is binary or UTF-16: save it as UTF-8 text")
    rows: list[list[float]] = []
    for number, line in enumerate(text.splitlines(), 1):
        content = _COMMENT.sub("", line).replace('"', "").strip().rstrip(",; \t")
        if not content:
            continue
        separator = next((mark for mark in ";," if mark in content), None)
        cells = [cell.strip() for cell in content.split(separator)]
        if not rows and _is_title(cells):
            continue
        try:
            row = [float(cell) for cell in cells]
        except ValueError:
            raise ValueError(
                f"line {number}, {line[:60]!r}, is not a row of numbers: write decimal points, "
                "fill every cell, use one separator, and start other lines with #"
            ) from None
        require(np.isfinite(row), f"line {number} holds NaN or infinite values")
        width = len(rows[0] if rows else row)
        require(len(row) == width, f"line {number} has {len(row)} columns, but others {width}")
        rows.append(row)
    require(bool(rows), "it has no rows that start with a number")
    return np.array(rows)


def _is_title(cells: list[str]) -> bool:
    """Whether a row above the numbers is words, and not numbers with one cell spoilt."""
    first, *rest = cells
    numbers_follow = bool(rest) and all(map(_NUMBER.fullmatch, rest))
    # Whole numbers after a word label bins or count rows, as in "z 1 2 3".
    labels = all(cell.isdigit() for cell in rest) and first[:1].isalpha() and first[-1:].isalpha()
    missing = first.lower() in ("nan", "na", "n/a", "inf", "null", "none")
    return not (_ROW_START.match(first) or missing or (numbers_follow and not labels))
