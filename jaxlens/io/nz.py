"""Read redshift distributions from text tables, 2point FITS files and sacc files."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxlens._arrays import require
from jaxlens.cosmology import RedshiftDistribution
from jaxlens.io._files import (
    PathName,
    column_names,
    is_fits,
    open_fits,
    read_columns,
    read_table,
    reading,
)
from jaxlens.io._sacc_tracers import combine, fits_tracers, hdf5_tracers

_REALISATION = re.compile(r"(.+)_reali[sz]ation_(\d+)")
#: No sample of source galaxies reaches this; a first column that does holds something else.
_HIGHEST_REDSHIFT = 20
#: Steps this close count as equal, since redshifts are often written to few decimals.
_EVEN_STEPS = 0.05


def read_nz(
    path_or_paths: PathName | Sequence[PathName],
    z_column: str | None = None,
    *,
    name: str | None = None,
    density: bool | None = None,
    tracers: Sequence[str] | None = None,
) -> RedshiftDistribution:
    """Read n(z) from a 2point FITS file, a sacc file or text, and normalise each bin.

    The format is told from the contents, not the name. sacc files may be FITS or
    HDF5, in the present layout or the old one. They hold dn/dz, on any grids.

    A text file has redshifts in its first column and one bin in each other column.
    Several text files with the same redshifts give their bins in the order listed.

    Args:
        path_or_paths: One FITS or HDF5 file, or one or more text files.
        z_column: Whether the redshifts in text are each cell's "centre", as from
            DES, or its "lower_edge", as from KiDS. The files do not say, so this
            is required. Other formats do not use it.
        name: The table of a 2point file to read, if several are marked NZDATA.
        density: Whether text holds dn/dz, or else the number in each cell. It
            matters, and is required, only if the redshifts are unevenly spaced.
        tracers: The names of a sacc file's tracers, in the order of the bins. By
            default they are those marked as shear, ordered by the number in their
            names; if that is ambiguous, the error lists the names.

    Raises:
        FileNotFoundError: If a file does not exist.
        ValueError: If a file is damaged or ambiguous, or a table would take over 2 GB of
            memory, as 40 MB of text may. The message names the file.
    """
    paths = [path_or_paths] if isinstance(path_or_paths, str | os.PathLike) else path_or_paths
    require(len(paths) > 0, "path_or_paths lists no files")
    require(
        z_column in (None, "centre", "lower_edge"),
        f"z_column must be 'centre' or 'lower_edge', not {z_column!r}",
    )
    parts: list[RedshiftDistribution] = []
    for path in paths:
        with reading(path) as file:
            if is_fits(file) or _is_hdf5(file):
                require(len(paths) == 1, "a FITS or HDF5 file holds all its bins, so give it alone")
                return _read_binary(file, name, density, tracers)
            require(name is None and tracers is None, "it is text, so has no tables to choose")
            parts.append(_read_text(file, z_column, density))
            require(_same_redshifts(parts[0], parts[-1]), f"its redshifts differ from {paths[0]}'s")
    weights = np.concatenate([part.weights for part in parts])
    return RedshiftDistribution(parts[0].z, weights, cells=parts[0].cells)


def read_nz_realisations(path: PathName, name: str | None = None) -> list[RedshiftDistribution]:
    """Read the tables `<name>_realisation_0`, `_1`, ... that hyperrank draws n(z) from.

    Args:
        path: A 2point FITS file.
        name: The sample, such as "nz_source", if several have realisations.

    Returns:
        The realisations in order, each normalised.
    """
    with reading(path) as file, open_fits(file) as hdus:
        _require_whole(hdus)
        samples: dict[str, list[tuple[int, Any]]] = {}
        for hdu in hdus:
            if match := _REALISATION.fullmatch(hdu.name.lower()):
                samples.setdefault(match[1], []).append((int(match[2]), hdu))
        require(bool(samples), "it has no table named <name>_realisation_<number>")
        tables = sorted(samples[_choose(list(samples), name)], key=lambda table: table[0])
        require(
            [number for number, _ in tables] == list(range(len(tables))),
            f"its {len(tables)} realisations must be numbered from 0 to {len(tables) - 1}",
        )
        return [_from_table(hdu) for _, hdu in tables]


def _choose(names: list[str], name: str | None) -> str:
    if name is None and len(names) == 1:
        return names[0]
    require(
        str(name).lower() in names,
        f"name must choose one of its n(z), {', '.join(names)}, but is {name!r}",
    )
    return str(name).lower()


def _is_hdf5(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(8) == b"\x89HDF\r\n\x1a\n"


def _read_binary(
    file: Path, name: str | None, density: bool | None, tracers: Sequence[str] | None
) -> RedshiftDistribution:
    if is_fits(file):
        with open_fits(file) as hdus:
            _require_whole(hdus)
            if not any("SACCTYPE" in hdu.header for hdu in hdus):
                require(tracers is None, "it is not a sacc file, so has no tracers: use name")
                require(not density, "a 2point file holds the number in each cell, not dn/dz")
                return _read_two_point(hdus, name)
            found = fits_tracers(hdus)
    else:
        found = hdf5_tracers(file)
    require(name is None, "it is a sacc file, so choose its bins with tracers, not name")
    require(density in (None, True), "a sacc file holds dn/dz, not the number in each cell")
    return combine(found, tracers)


def _require_whole(hdus: Any) -> None:
    """Refuse a file cut within a table, of which astropy would give the earlier ones."""
    last = hdus.fileinfo(len(hdus) - 1)
    last["file"].seek(last["datLoc"] + last["datSpan"] - 1)
    tail = last["file"].read(2881)
    require(tail and not tail[1:].strip(b"\0"), "it is truncated, or damaged at its end")


def _read_two_point(hdus: Any, name: str | None) -> RedshiftDistribution:
    tables = [hdu for hdu in hdus if hdu.header.get("NZDATA") in (True, "T")]
    if not tables:
        wanted = sorted({hdu.header["KERNEL_1"] for hdu in hdus if "KERNEL_1" in hdu.header})
        hint = f", although its data refer to {', '.join(wanted)}" if wanted else ""
        raise ValueError(f"it holds no n(z): no table is marked NZDATA{hint}")
    names = [hdu.name.lower() for hdu in tables]
    if name is None or name.lower() not in names:
        samples = [other for other in names if not _REALISATION.fullmatch(other)]
        require(bool(samples), "it holds only realisations: use read_nz_realisations")
        name = _choose(samples, name)
    require(names.count(name.lower()) == 1, f"several of its tables are named {name}")
    return _from_table(tables[names.index(name.lower())])


def _from_table(hdu: Any) -> RedshiftDistribution:
    count = sum(bool(re.fullmatch(r"BIN\d+", name)) for name in column_names(hdu))
    bins = [f"BIN{i + 1}" for i in range(max(count, 1))]
    low, z, high, *weights = read_columns(hdu, "Z_LOW", "Z_MID", "Z_HIGH", *bins)
    return RedshiftDistribution(z, weights, cells=[low, high])


def _read_text(file: Path, z_column: str | None, density: bool | None) -> RedshiftDistribution:
    table = read_table(file)
    require(
        z_column is not None,
        "it is text, so z_column must say whether its redshifts are each cell's "
        "'centre' (as from DES) or 'lower_edge' (as from KiDS)",
    )
    require(min(table.shape) > 1, f"it needs two rows and two columns, but has {table.shape}")
    z, weights = np.split(table[np.argsort(table[:, 0])].T, [1])
    z, steps = z[0], np.diff(z[0])
    require(
        z[0] >= 0 and z[-1] <= _HIGHEST_REDSHIFT,
        f"its first column spans {z[0]:g} to {z[-1]:g}, so does not hold redshifts: put them first",
    )
    require(steps > 0, f"it lists z = {z[np.argmin(steps)]:g} twice")
    require(steps.min() < 1, "its first column counts rows, or has steps of 1 or more in redshift")
    tracks_z = np.all(abs(np.diff(weights) / steps - 1) < _EVEN_STEPS, axis=1)
    require(
        ~tracks_z | (z.size < 4),
        f"its column {np.argmax(tracks_z) + 2} holds redshifts: only the first may",
    )
    uneven = abs(steps / np.median(steps) - 1) > _EVEN_STEPS
    require(
        density is not None or not uneven.any(),
        f"its redshifts are unevenly spaced after {z[np.argmax(uneven)]:g}. If no row is missing, "
        "pass density=True for dn/dz, or density=False for the number in each cell",
    )
    if z_column == "centre":
        cells = RedshiftDistribution(z, np.ones_like(z)).cells
    else:
        cells = np.stack([z, z + np.append(steps, steps[-1])])
        z = cells.mean(0)
    # Weights in any unit fit float32 once scaled.
    weights = weights / abs(weights).max(1, keepdims=True).clip(np.finfo(float).tiny)
    widths = cells[1] - cells[0] if density and uneven.any() else 1
    return RedshiftDistribution(z, weights * widths, cells=cells)


def _same_redshifts(first: RedshiftDistribution, second: RedshiftDistribution) -> bool:
    return first.z.shape == second.z.shape and np.allclose(first.z, second.z, rtol=0, atol=1e-4)
