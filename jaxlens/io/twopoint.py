"""Read published shear correlation functions from 2point FITS files."""

from typing import Any

import equinox as eqx
import numpy as np

from jaxlens._arrays import Values, require
from jaxlens.io._files import (
    PathName,
    column_names,
    open_fits,
    read_columns,
    reading,
    require_small_table,
)

#: The format's codes for xi+ and xi-.
_QUANTITIES = {"xi+": "G+R", "xi-": "G-R"}
#: The largest tolerated difference of correlation coefficients; KiDS-1000's reaches 0.017.
_ASYMMETRY = 0.05


class PublishedCorrelation(eqx.Module):
    """Measured xi+ and xi-, one row for each point, as NumPy arrays on the host.

    Rows are in the order of `ShearCorrelation.vector`: all of xi+ and then xi-,
    by pair of redshift bins as `numpy.triu_indices`, and then by angle.

    Attributes:
        vector: The values.
        covariance: `(points, points)`: the mean of the file's and its transpose.
        is_minus: Whether a point is of xi-.
        bins: `(points, 2)`: its redshift bins, counted from 0, the lower first.
        angle_arcmin: Its nominal separation.
        edges_arcmin: `(points, 2)`: the limits of its angular bin, or None if the
            file lacks them.
    """

    vector: np.ndarray
    covariance: np.ndarray
    is_minus: np.ndarray
    bins: np.ndarray
    angle_arcmin: np.ndarray
    edges_arcmin: np.ndarray | None

    def select(self, keep: Values) -> "PublishedCorrelation":
        """Apply scale cuts: `keep` is a boolean for each point."""
        rows = np.asarray(keep)
        require(
            rows.dtype == bool and rows.shape == self.vector.shape,
            f"keep must be {self.vector.size} booleans, but is {rows.dtype} of shape {rows.shape}",
        )
        return _take(self, np.flatnonzero(rows))


def read_correlation(path: PathName) -> PublishedCorrelation:
    """Read xi+ and xi- with their covariance and angular bins from a 2point FITS file.

    The tables are found by their QUANT1 and QUANT2, whatever their names, and
    their rows of the covariance by its NAME_i and STRT_i. Other probes are left out.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If the file is damaged or ambiguous; the message names it.
    """
    with reading(path) as file, open_fits(file) as hdus:
        tables = [_find(hdus, label, code) for label, code in _QUANTITIES.items()]
        first, second, values = np.hstack(
            [read_columns(t, "BIN1", "BIN2", "VALUE") for t in tables]
        )
        angles, edges = np.hstack([_arcmin(table, "ANG") for table in tables]), None
        if all({"ANGLEMIN", "ANGLEMAX"} <= set(column_names(table)) for table in tables):
            limits = ("ANGLEMIN", "ANGLEMAX")
            edges = np.hstack([[_arcmin(table, name) for name in limits] for table in tables]).T
        is_minus = np.arange(values.size) >= len(tables[0].data)
        bins = np.sort(np.stack([first, second], axis=1), axis=1).astype(int) - 1
        require(bins >= 0, "its BIN1 and BIN2 must count from 1")
        keys = np.stack([angles, bins[:, 1], bins[:, 0], is_minus])
        require(np.unique(keys, axis=1).shape == keys.shape, "it lists a point more than once")
        data = PublishedCorrelation(
            values, _read_covariance(hdus, tables), is_minus, bins, angles, edges
        )
    return _take(data, np.lexsort(keys))


def _take(data: PublishedCorrelation, rows: np.ndarray) -> PublishedCorrelation:
    return PublishedCorrelation(
        data.vector[rows],
        data.covariance[np.ix_(rows, rows)],
        data.is_minus[rows],
        data.bins[rows],
        data.angle_arcmin[rows],
        None if data.edges_arcmin is None else data.edges_arcmin[rows],
    )


def _find(hdus: Any, label: str, code: str) -> Any:
    found = [hdu for hdu in hdus if hdu.header.get("QUANT1") == hdu.header.get("QUANT2") == code]
    require(
        len(found) == 1,
        f"it must have one table of {label} (QUANT1 = QUANT2 = {code}), "
        f"but has {', '.join(hdu.name for hdu in found) or 'none'}",
    )
    return found[0]


def _arcmin(table: Any, name: str) -> np.ndarray:
    from astropy.units import Unit

    (angles,) = read_columns(table, name)
    unit = table.columns[name].unit or table.columns["ANG"].unit
    require(bool(unit), f"table {table.name} gives no unit for {name}")
    return angles * Unit(unit).to("arcmin")


def _read_covariance(hdus: Any, tables: list[Any]) -> np.ndarray:
    require("COVMAT" in hdus, "it has no covariance, COVMAT")
    header = hdus["COVMAT"].header
    require_small_table("its COVMAT", hdus["COVMAT"].size)
    matrix = np.asarray(hdus["COVMAT"].data)
    require(matrix.ndim == 2 and len(matrix) == len(matrix.T), "its COVMAT is not a square matrix")
    starts = {
        header[key].lower(): header.get(key.replace("NAME", "STRT"), -1) for key in header["NAME_*"]
    }
    rows: list[int] = []
    for table in tables:
        start = starts.get(table.name.lower(), -1)
        require(start >= 0, f"its COVMAT has no block for {table.name}")
        end = min((other for other in starts.values() if other > start), default=len(matrix))
        require(
            end - start == len(table.data) and end <= len(matrix),
            f"its COVMAT has {end - start} rows for the {len(table.data)} points of {table.name}",
        )
        rows += range(start, end)
    covariance = matrix[np.ix_(rows, rows)].astype(float)
    variance = covariance.diagonal()
    asymmetry = (covariance - covariance.T) ** 2
    require(
        (variance > 0) & (asymmetry <= _ASYMMETRY**2 * np.outer(variance, variance)),
        "its COVMAT must be finite and symmetric, with positive variances",
    )
    return (covariance + covariance.T) / 2
