"""Write HEALPix FITS files."""

import gzip
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxlens._arrays import _LARGEST_PIXEL, Values, require
from jaxlens.geometry._weights import as_map_weights, as_non_negative
from jaxlens.geometry.base import require_spin
from jaxlens.geometry.faces import is_nested
from jaxlens.geometry.frames import frame_letter
from jaxlens.io._files import PathName
from jaxlens.storage import atomic

#: Keywords that describe the table or the maps, and would change how they are read.
_RESERVED = re.compile(
    r"(NAXIS|T(TYPE|FORM|UNIT|NULL|SCAL|ZERO|DIM|DISP|BCOL))\d*|SIMPLE|XTENSION|BITPIX|[PG]COUNT"
    r"|TFIELDS|THEAP|BSCALE|BZERO|BLANK|END|CONTINUE|PIXTYPE|ORDERING|NSIDE|INDXSCHM|OBJECT"
    r"|(FIRST|LAST)PIX|BAD_DATA|COORDSYS|POLAR|POLC?CONV"
)
#: FITS allows 999 columns, and one may hold pixel numbers.
_MOST_COLUMNS = 998


def write_map(
    path: PathName,
    maps: Values,
    *,
    spin: Any = None,
    mask: Values | None = None,
    partial: bool = False,
    names: Sequence[str] | None = None,
    frame: str | None = "equatorial",
    ordering: str = "RING",
    header: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> None:
    """Write RING maps as a HEALPix FITS table, with one column for each real map.

    Shear takes two columns, Q and U, in healpy's convention: POLCCONV is COSMO. NaN,
    infinite and masked pixels are written as UNSEEN. Values are float32 if that holds
    every value of their type, and otherwise float64.

    Args:
        path: The file, which is compressed if it ends in `.gz`.
        maps: `(npix,)`, or a stack `(bin, npix)`.
        spin: Must be 2 for complex maps, to confirm that they are shear.
        mask: One map, or one for each bin. Where it is zero, UNSEEN is written.
        partial: List only the pixels that some map has, with their numbers.
        names: The name of each column. By default they are MAP, or Q and U; those of a
            stack are MAP_1, MAP_2, ..., or Q_1, U_1, Q_2, ...
        frame: "equatorial", "galactic" or "ecliptic", for COORDSYS; None leaves it out.
        ordering: That of the file: "RING" or "NESTED".
        header: More keywords, with numbers, booleans or ASCII text.
        overwrite: Whether an existing file may be replaced.

    Raises:
        FileExistsError: The file exists and `overwrite` is false.
        ValueError: Something cannot be stored faithfully.
    """
    import healpy
    from astropy.io import fits

    array = np.asanyarray(maps)
    nside = math.isqrt(array.shape[-1] // 12) if array.ndim in (1, 2) and array.size else 0
    require(
        nside and array.shape[-1] == 12 * nside**2 and array.dtype.kind in "biufc",
        f"maps must be numbers of shape (npix,) or (bin, npix), with npix = 12 nside**2, "
        f"but is {array.dtype} of shape {array.shape}",
    )
    require_spin(array, spin)
    nested, shear = is_nested(ordering), array.dtype.kind == "c"
    require(not (nested and nside & (nside - 1)), f"NESTED order has no nside {nside}")
    names, cards = _column_names(names, array), _user_cards(header or {})

    values, seen = _real_maps(array, mask)
    if nested:
        order = healpy.nest2ring(nside, np.arange(seen.size))
        values, seen = values[:, order], seen[order]
    columns = dict(zip(names, values[:, seen] if partial else values, strict=True))
    if partial:
        columns = {"PIXEL": np.flatnonzero(seen).astype(np.int32), **columns}
    arrays, fields = list(columns.values()), [(name, x.dtype) for name, x in columns.items()]
    table = fits.BinTableHDU(np.rec.fromarrays(arrays, dtype=fields))
    table.header.update(
        PIXTYPE="HEALPIX",
        ORDERING="NESTED" if nested else "RING",
        NSIDE=nside,
        INDXSCHM="EXPLICIT" if partial else "IMPLICIT",
        OBJECT="PARTIAL" if partial else "FULLSKY",
        BAD_DATA=healpy.UNSEEN,
        **({} if partial else {"FIRSTPIX": 0, "LASTPIX": seen.size - 1}),
        **({} if frame is None else {"COORDSYS": frame_letter(frame)}),
        **({"POLAR": True, "POLCCONV": "COSMO"} if shear else {}),
    )
    table.header.extend(cards)
    path = Path(path).expanduser()
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with atomic(path, overwrite=overwrite) as draft, opener(draft, "wb") as stream:
        table.writeto(stream)


def _card(key: str, value: Any) -> Any:
    """The FITS card of a keyword, if reading it would give back the same value."""
    from astropy.io import fits

    value = value.item() if isinstance(value, np.generic) else value
    problem = (
        f"{key} = {value!r} cannot be stored in a FITS header, which holds booleans, finite "
        "numbers and printable ASCII text with no trailing space"
    )
    require(isinstance(value, str | int | float), problem)
    try:
        card = fits.Card(key if len(key) <= 8 else f"HIERARCH {key}")
        card.value = value
        stored = fits.Header.fromstring(card.image)[key]
    except (KeyError, ValueError, fits.VerifyError) as error:
        raise ValueError(problem) from error
    close = isinstance(value, float) and math.isclose(stored, value, rel_tol=1e-13)
    require(stored == value or close, problem)
    return card


def _user_cards(header: Mapping[str, Any]) -> list[Any]:
    keys = [str(key).upper() for key in header]
    for key in keys:
        require(
            re.fullmatch(r"[A-Z0-9_-]+", key) and keys.count(key) == 1,
            f"header's keywords must differ, and be of letters, digits, _ and -, unlike {key!r}",
        )
        require(not _RESERVED.fullmatch(key), f"header cannot set {key}, which describes the maps")
    return list(map(_card, keys, header.values()))


def _column_names(names: Sequence[str] | None, maps: np.ndarray) -> list[str]:
    stems = ["Q", "U"] if maps.dtype.kind == "c" else ["MAP"]
    ends = [f"_{i + 1}" for i in range(len(maps))] if maps.ndim == 2 else [""]
    default = [stem + end for end in ends for stem in stems]
    require(len(default) <= _MOST_COLUMNS, f"maps needs more than {_MOST_COLUMNS} columns")
    chosen = default if names is None else [names] if isinstance(names, str) else list(names)
    require(
        all(isinstance(name, str) and re.fullmatch(r"\w{1,68}", name, re.A) for name in chosen)
        and len({name.upper() for name in chosen} - {"PIXEL"}) == len(chosen) == len(default),
        f"names must be {len(default)} different words of letters, digits and _, "
        f"other than PIXEL, not {names!r}",
    )
    return chosen


def _real_maps(maps: np.ndarray, mask: Values | None) -> tuple[np.ndarray, np.ndarray]:
    """The columns, with UNSEEN in bad pixels, and which pixels are good in some map."""
    import healpy

    values = np.ma.getdata(maps).astype(np.promote_types(maps.dtype, np.float32))
    good = (abs(values) < _LARGEST_PIXEL) & ~np.ma.getmaskarray(maps)
    if mask is not None:
        weights = as_non_negative("mask", np.ma.filled(np.ma.asarray(mask, float), 0))
        require(weights.shape[-1:] == maps.shape[-1:], f"mask must have {maps.shape[-1]} pixels")
        good &= as_map_weights("mask", weights, maps, 1) > 0
    parts = [values.real, values.imag] if values.dtype.kind == "c" else [values]
    columns = np.stack([np.where(good, part, healpy.UNSEEN) for part in parts], axis=-2)
    seen = np.logical_or.reduce(np.atleast_2d(good))
    return columns.reshape(-1, maps.shape[-1]), seen
