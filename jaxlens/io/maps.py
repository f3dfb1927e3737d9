"""Read HEALPix maps, shear and masks from FITS files."""

import contextlib
import gzip
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Complex, Float

from jaxlens._arrays import _LARGEST_PIXEL, Values, complex_dtype, require
from jaxlens.geometry.faces import is_nested
from jaxlens.geometry.frames import frame_letter
from jaxlens.io._degrade import LARGEST_NSIDE, as_divisor, list_subpixels, sum_subpixels
from jaxlens.io._files import PathName, column_names, numbered_series, open_fits, reading
from jaxlens.survey.catalogue import convention_signs

#: The frame that each value of COORDSYS names.
_COORDSYS = {
    **dict.fromkeys(("C", "Q", "CELESTIAL", "EQUATORIAL", "ICRS", "FK5"), "equatorial"),
    **dict.fromkeys(("G", "GALACTIC"), "galactic"),
    **dict.fromkeys(("E", "ECLIPTIC"), "ecliptic"),
}
_POLCCONV = {"COSMO": "healpix", "IAU": "iau"}


def read_map(
    path: PathName,
    column: int | str | Sequence[int | str] = 0,
    *,
    ordering: str | None = None,
    frame: str | None = None,
    max_gigabytes: Any = 8,
) -> Float[np.ndarray, "*columns npix"]:
    """Read real maps from a full-sky or partial-sky HEALPix FITS file, in RING order.

    Pixels that are UNSEEN, null, not finite or absent from the file become NaN,
    which jaxlens refuses unless a mask, such as `np.isfinite(map)`, excludes it.
    Nothing is rotated, and no sign is changed.

    Args:
        path: The file, which may be gzipped.
        column: The name of the map, or its index among the file's maps. A list of
            them gives a stack, `(len(column), npix)`.
        ordering: "RING" or "NESTED", for a file whose header does not say.
        frame: "equatorial", "galactic" or "ecliptic". A file whose COORDSYS names
            another is refused. None accepts any.
        max_gigabytes: Refuse to allocate more than this.

    Returns:
        A NumPy array in native byte order: float32 if that holds every value of
        the file's type, and otherwise float64.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If the file is damaged or inconsistent; the message names it.
    """
    single = np.ndim(column) == 0
    with _first_table(path) as hdu:
        columns: Any = [column] if single else column
        maps = _read_maps(hdu, columns, ordering, frame, max_gigabytes)
    return maps[0] if single else maps


def read_shear(
    path: PathName,
    columns: Sequence[int | str] | None = None,
    *,
    convention: str | None = None,
    ordering: str | None = None,
    frame: str | None = "equatorial",
    max_gigabytes: Any = 8,
) -> Complex[np.ndarray, "*bins npix"]:
    """Read shear maps from a HEALPix FITS file, as g1 + i g2 in jaxlens's convention.

    A pixel is NaN if either of its components is bad or absent, as in `read_map`.

    Args:
        path: The file.
        columns: The names or indices of g1 and g2, followed by those of any further bins.
            By default they are the columns whose names are alike but for Q and U, or for
            the 1 and 2 of G1, E1 or GAMMA1. Several such pairs must differ only in a
            final number, which orders them.
        convention: The file's signs, named as in a `CatalogueLayout`, such as "healpix" or
            "treecorr". It is required unless the header has POLCCONV, and must agree with it.
        ordering: As for `read_map`.
        frame: As for `read_map`. Shear refers to the axes of its frame.
        max_gigabytes: As for `read_map`.

    Returns:
        `(npix,)` for one pair of columns, and `(bin, npix)` for several.
    """
    with _first_table(path) as hdu:
        sign1, sign2 = _signs(hdu.header, convention)
        columns = _shear_columns(column_names(hdu)) if columns is None else columns
        require(
            not isinstance(columns, str) and len(columns) % 2 == 0,
            f"columns must list g1 and g2 of each bin, not {columns!r}",
        )
        maps = _read_maps(hdu, columns, ordering, frame, max_gigabytes)
    gamma = np.empty(maps[::2].shape, complex_dtype(maps.dtype))
    np.multiply(maps[::2], sign1, out=gamma.real)
    np.multiply(maps[1::2], sign2, out=gamma.imag)
    gamma[np.isnan(gamma)] = complex(np.nan, np.nan)
    return gamma[0] if len(gamma) == 1 else gamma


def read_mask(
    path: PathName,
    nside: Any = None,
    *,
    column: int | str = 0,
    ordering: str | None = None,
    frame: str | None = "equatorial",
    max_gigabytes: Any = 8,
) -> Float[np.ndarray, " npix"]:
    """Read a footprint as the covered fraction of each pixel: float32, in RING order.

    The file's values must lie from 0 to 1. Its bad and absent pixels are uncovered.

    Args:
        path: A HEALPix FITS file.
        nside: The resolution to degrade to, a divisor of the native one, which is the default.
        column: As for `read_map`.
        ordering: As for `read_map`.
        frame: As for `read_map`. The default is that of galaxy catalogues.
        max_gigabytes: As for `read_map`.
    """
    mask = read_map(path, column, ordering=ordering, frame=frame, max_gigabytes=max_gigabytes)
    with reading(path):
        return degrade_mask(np.nan_to_num(mask, copy=False), nside)


def degrade_mask(mask: Values, nside: Any = None) -> Float[np.ndarray, " npix"]:
    """The covered fraction of each pixel at a coarser resolution, in float32 on the host.

    Args:
        mask: A RING map of any real type, with values from 0 to 1. The masked
            entries of a masked array are uncovered.
        nside: A divisor of the mask's nside, which is the default.

    Example:
        >>> degrade_mask(np.arange(48) < 4, 1)[:5].tolist()
        [0.25, 0.25, 0.25, 0.25, 0.0]
    """
    values = np.ma.filled(np.asanyarray(mask), 0)
    native = math.isqrt(values.size // 12)
    require(
        native > 0 and values.shape == (12 * native**2,) and values.dtype.kind in "biuf",
        f"mask must be one real HEALPix map, but is {values.dtype} of shape {values.shape}",
    )
    require(
        values.min() >= 0 and values.max() <= 1,
        f"mask must lie from 0 to 1, but spans {values.min()} to {values.max()}",
    )
    nside = native if nside is None else as_divisor(nside, native, "mask")
    covered = sum_subpixels(values, list_subpixels(native, nside))
    covered /= (native // nside) ** 2
    return covered.astype(np.float32)


@contextlib.contextmanager
def _first_table(path: PathName) -> Iterator[Any]:
    with reading(path) as file, open_fits(file) as hdus:
        hdu = next((hdu for hdu in hdus if column_names(hdu)), None)
        require(hdu is not None, "it has no table, so is truncated or is not a HEALPix map")
        yield hdu
        if hdus.fileinfo(0)["file"].compression == "gzip":
            # astropy stops short of the checksum, which is at the end.
            with gzip.open(file) as stream:
                stream.seek(0, os.SEEK_END)


def _read_maps(
    hdu: Any, columns: Sequence[int | str], ordering: str | None, frame: str | None, limit: Any
) -> np.ndarray:
    """Some columns of a table, as the rows of an array in RING order."""
    import healpy

    header, names = hdu.header, column_names(hdu)
    nested, nside = _is_nested(header, ordering), header.get("NSIDE")
    require(
        isinstance(nside, int) and 1 <= nside <= LARGEST_NSIDE,
        f"its header's NSIDE must be an integer from 1 to {LARGEST_NSIDE}, not {nside}",
    )
    require(not (nested and nside & (nside - 1)), f"NESTED order has no NSIDE {nside}")
    if frame is not None:
        _require_frame(header, frame)
    npix, partial = 12 * nside**2, header.get("INDXSCHM") == "EXPLICIT" or names[0] == "PIXEL"
    indices = [_column_index(names[partial:], column) + partial for column in columns]
    require(0 < len(set(indices)) == len(indices), f"choose each column once, unlike {columns}")
    # The table, two copies of each map in float64, and pixel numbers.
    gigabytes = (header["NAXIS1"] * header["NAXIS2"] + (16 * len(indices) + 8) * npix) / 1e9
    require(
        gigabytes <= limit,
        f"nside {nside} needs {gigabytes:.3g} GB: raise max_gigabytes from {limit}",
    )
    maps = []
    for index in indices:
        values = _read_values(hdu, index)
        if partial:
            values = _scatter(values, np.ravel(hdu.data.field(0)), npix)
        require(values.size == npix, f"it has {values.size} pixels, but NSIDE {nside} needs {npix}")
        maps.append(healpy.reorder(values, n2r=True) if nested else values)
    return np.stack(maps)


def _require_frame(header: Any, frame: str) -> None:
    """Refuse another frame. Most files name none, and are taken at the caller's word."""
    frame_letter(frame)
    label = str(header.get("COORDSYS") or "").strip().upper()
    if label in ("", "UNKNOWN"):
        return
    require(label in _COORDSYS, f"its COORDSYS, {label!r}, is unknown: pass frame=None to read it")
    require(
        _COORDSYS[label] == frame,
        f"it is in {_COORDSYS[label]} coordinates, not {frame}: read it with "
        f"frame={_COORDSYS[label]!r}, and rotate it with regrid_maps",
    )


def _signs(header: Any, convention: str | None) -> tuple[int, int]:
    """What takes a file's two components to the (theta, phi) basis."""
    # Some of Planck's files spell the keyword with one C.
    label = str(header.get("POLCCONV") or header.get("POLCONV") or "").strip().upper()
    stated = _POLCCONV.get(label, convention)
    require(
        stated is not None,
        "its header has no POLCCONV of COSMO or IAU, so convention must name its signs, "
        "such as 'healpix', 'iau' or 'treecorr'",
    )
    require(
        convention_signs(convention or stated) == convention_signs(stated),
        f"convention is {convention!r}, but its POLCCONV is {label}. If the header is wrong, "
        "read the two columns with read_map",
    )
    return convention_signs(stated)


def _shear_columns(names: list[str]) -> list[str]:
    """The columns that name two components alike, in the order of their bins' numbers."""
    pairs = {}
    for name in names:
        second = re.sub(r"^(G|E|GAMMA)(_?)1(?=_|$)", r"\g<1>\g<2>2", re.sub("^Q(?=_|$)", "U", name))
        if second != name and second in names:
            pairs[name] = second
    # G1_ERR beside G1 is no second bin.
    firsts = numbered_series(pairs)
    require(bool(firsts), f"columns must say which of {names} are g1 and g2")
    return [name for first in firsts for name in (first, pairs[first])]


def _is_nested(header: Any, ordering: str | None) -> bool:
    labels = [label for label in (header.get("ORDERING"), ordering) if label is not None]
    require(bool(labels), "its header has no ORDERING: pass ordering='RING' or 'NESTED'")
    nested = {is_nested(label) for label in labels}
    require(len(nested) == 1, f"ordering is {ordering!r}, but its header says {labels[0]!r}")
    return nested.pop()


def _column_index(names: list[str], column: int | str) -> int:
    if isinstance(column, str) and column.upper() in names:
        return names.index(column.upper())
    require(column in range(len(names)), f"column {column!r} is none of its maps: {names}")
    return int(column)


def _read_values(hdu: Any, index: int) -> np.ndarray:
    stored = np.ravel(hdu.data.field(index))
    require(stored.dtype.kind in "biuf", f"its column holds {stored.dtype}, not real numbers")
    values = stored.astype(np.promote_types(stored.dtype, np.float32))
    bad = ~(abs(values) < _LARGEST_PIXEL)
    column = hdu.columns[index]
    # A null is a stored integer, and astropy has scaled those.
    null = None if column.null is None else column.null * (column.bscale or 1) + (column.bzero or 0)
    for marker in (hdu.header.get("BAD_DATA"), null):
        if marker is not None:
            bad |= values == values.dtype.type(marker)
    values[bad] = np.nan
    return values


def _scatter(values: np.ndarray, pixels: np.ndarray, npix: int) -> np.ndarray:
    """Place a partial map's values on the whole sky."""
    require(
        pixels.dtype.kind in "iu" and pixels.shape == values.shape,
        "its first column must hold one integer pixel number for each value",
    )
    require(
        pixels.min(initial=0) >= 0 and int(pixels.max(initial=0)) < npix,
        f"its pixel numbers must lie from 0 to {npix - 1}",
    )
    listed = np.zeros(npix, bool)
    listed[pixels] = True
    require(listed.sum() == pixels.size, "it lists a pixel more than once")
    whole = np.full(npix, np.nan, values.dtype)
    whole[pixels] = values
    return whole
