"""The n(z) tracers of sacc files, in FITS and in both HDF5 layouts."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxlens._arrays import require
from jaxlens.cosmology import RedshiftDistribution
from jaxlens.cosmology.redshift import cells_between
from jaxlens.io._files import naming, numbered_series, open_hdf5, read_columns, require_small_table

#: How sacc 1 and 2, and the old HDF5 layout, mark a sample of sources.
_SHEAR = re.compile(r"galaxy_shear|galaxy_convergence|spin2")


class Tracer(NamedTuple):
    """A sample's name, what is measured of it, and its rows z and dn/dz."""

    name: str
    quantity: str
    table: np.ndarray


def fits_tracers(hdus: Any) -> list[Tracer]:
    """The n(z) tracers among some HDUs."""
    return [
        Tracer(
            str(hdu.header.get("SACCNAME")),
            str(hdu.header.get("SACCQTTY")),
            read_columns(hdu, "Z", "NZ"),
        )
        for hdu in hdus
        if _is_nz(hdu.header)
    ]


def hdf5_tracers(file: Path) -> list[Tracer]:
    """The n(z) tracers of an HDF5 file."""
    with open_hdf5(file) as groups:
        rows = sum(dataset.size for *_, dataset, _ in _datasets(groups))
    # Both columns as they are stored, and in float64.
    require_small_table(f"its {rows} rows of n(z)", 32 * rows)
    with open_hdf5(file) as groups:
        return [
            Tracer(str(name), str(quantity), np.array([dataset["z"], dataset[column]], float))
            for name, quantity, dataset, column in _datasets(groups)
        ]


def combine(found: list[Tracer], names: str | Sequence[str] | None) -> RedshiftDistribution:
    """One bin for each chosen tracer. Those on different grids keep their own nodes."""
    require(bool(found), "it holds no n(z): it has no sacc tracer of class NZ")
    if names is None:
        names = _numbered_sources(found)
    names = [names] if isinstance(names, str) else list(names)
    require(len(set(names)) == len(names) > 0, f"tracers must name each bin once, not {names}")
    bins = [_one_bin(found, name) for name in names]
    if all(np.array_equal(one.z, bins[0].z) for one in bins):
        weights = np.concatenate([one.weights for one in bins])
        return RedshiftDistribution(bins[0].z, weights, cells=bins[0].cells)
    own = np.eye(len(bins))[:, :, None]
    z = np.concatenate([one.z for one in bins])
    weights = np.hstack([rows * one.weights for rows, one in zip(own, bins, strict=True)])
    cells, order = np.hstack([one.cells for one in bins]), np.argsort(z)
    return RedshiftDistribution(z[order], weights[:, order], cells=cells[:, order])


def density_cells(z: np.ndarray) -> np.ndarray:
    """The cells that samples of dn/dz stand for; there are no galaxies below z = 0."""
    return np.maximum(cells_between(z), 0)


def _is_nz(keys: Any) -> bool:
    return (keys.get("SACCTYPE"), keys.get("SACCCLSS")) == ("tracer", "NZ")


def _datasets(groups: Any) -> Iterator[tuple[Any, Any, Any, str]]:
    """The name, quantity, dataset and column of each n(z), in the new layout and the old."""
    for dataset in groups.get("tracer", {}).values():
        if _is_nz(dataset.attrs):
            yield dataset.attrs["SACCNAME"], dataset.attrs.get("SACCQTTY"), dataset, "nz"
    for name, dataset in groups.get("tracers", {}).items():
        if "Nz" in (dataset.dtype.names or ()):
            yield name, dataset.attrs.get("type"), dataset, "Nz"


def _listed(found: list[Tracer]) -> str:
    return ", ".join(sorted({repr(tracer.name) for tracer in found}))


def _numbered_sources(found: list[Tracer]) -> list[str]:
    """The shear tracers, if their names differ only in a number, which then orders them."""
    names = numbered_series(tracer.name for tracer in found if _SHEAR.search(tracer.quantity))
    require(
        bool(names),
        "it does not mark one numbered series of tracers as shear, so tracers must list "
        f"the bins in order, from {_listed(found)}",
    )
    return names


def _one_bin(found: list[Tracer], name: str) -> RedshiftDistribution:
    tables = [tracer.table for tracer in found if tracer.name == name]
    require(bool(tables), f"tracer {name!r} is none of its n(z): {_listed(found)}")
    with naming(f"tracer {name!r}"):
        require(np.isfinite(tables[0]), "it holds NaN or infinite values")
        require(
            all(np.array_equal(table, tables[0]) for table in tables),
            "it is stored more than once, with different values",
        )
        z, density = tables[0]
        require(z.size > 1 and np.all(np.diff(z) > 0), "it needs two or more increasing redshifts")
        cells = density_cells(z)
        # Densities in any unit fit float32 once scaled.
        density = density / max(abs(density).max(), np.finfo(float).tiny)
        return RedshiftDistribution(z, density * (cells[1] - cells[0]), cells=cells)
