"""Read HEALPix maps and masks from FITS files."""

import math
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxlens._arrays import _LARGEST_PIXEL, Values, require
from jaxlens.geometry.faces import is_nested
from jaxlens.io._degrade import LARGEST_NSIDE, as_divisor, list_subpixels, sum_subpixels
from jaxlens.io._files import PathName, column_names, open_fits, reading


def read_map(
    path: PathName,
    column: int | str = 0,
    *,
    ordering: str | None = None,
    max_gigabytes: Any = 8,
) -> Float[np.ndarray, " npix"]:
    """Read one column of a full-sky or partial-sky HEALPix FITS file, in RING order.

    Pixels that are UNSEEN, null, not finite or absent from the file become NaN,
    which jaxlens refuses unless a mask, such as `np.isfinite(map)`, excludes it.
    Nothing is rotated, and no sign is changed.

    Args:
        path: The file, which may be gzipped.
        column: The name of the map, or its index among the file's maps.
        ordering: "RING" or "NESTED", for a file whose header does not say.
        max_gigabytes: Refuse to allocate more than this.

    Returns:
        A NumPy array in native byte order: float32 if that holds every value of
        the file's type, and otherwise float64.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If the file is damaged or inconsistent; the message names it.
    """
    import healpy

    with reading(path) as file, open_fits(file) as hdus:
        hdu = next((hdu for hdu in hdus if column_names(hdu)), None)
        if hdu is None:
            raise ValueError("it has no table, so is not a HEALPix map")
        header, names = hdu.header, column_names(hdu)
        nested, nside = _is_nested(header, ordering), header.get("NSIDE")
        require(
            isinstance(nside, int) and 1 <= nside <= LARGEST_NSIDE,
            f"its header's NSIDE must be an integer from 1 to {LARGEST_NSIDE}, not {nside}",
        )
        require(not (nested and nside & (nside - 1)), f"NESTED order has no NSIDE {nside}")
        npix = 12 * nside**2
        # The table, two copies of a map in float64, and pixel numbers.
        gigabytes = (header["NAXIS1"] * header["NAXIS2"] + 24 * npix) / 1e9
        require(
            gigabytes <= max_gigabytes,
            f"nside {nside} needs {gigabytes:.3g} GB: raise max_gigabytes from {max_gigabytes}",
        )
        partial = header.get("INDXSCHM") == "EXPLICIT" or names[0] == "PIXEL"
        values = _read_values(hdu, _column_index(names[partial:], column) + partial)
        if partial:
            values = _scatter(values, np.ravel(hdu.data.field(0)), npix)
        require(values.size == npix, f"it has {values.size} pixels, but NSIDE {nside} needs {npix}")
    return healpy.reorder(values, n2r=True) if nested else values


def read_mask(
    path: PathName,
    nside: Any = None,
    *,
    column: int | str = 0,
    ordering: str | None = None,
    max_gigabytes: Any = 8,
) -> Float[np.ndarray, " npix"]:
    """Read a footprint as the covered fraction of each pixel: float32, in RING order.

    The file's values must lie from 0 to 1. Its bad and absent pixels are uncovered.

    Args:
        path: A HEALPix FITS file.
        nside: The resolution to degrade to, a divisor of the native one, which is the default.
        column: As for `read_map`.
        ordering: As for `read_map`.
        max_gigabytes: As for `read_map`.
    """
    mask = read_map(path, column, ordering=ordering, max_gigabytes=max_gigabytes)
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
    for marker in (hdu.header.get("BAD_DATA"), hdu.columns[index].null):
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
