"""Readers of other people's file formats."""

from jaxlens.io.arrays import run_from_arrays
from jaxlens.io.catalogue import CatalogueMaps, read_catalogue
from jaxlens.io.catalogue_layouts import CatalogueLayout, catalogue_layout
from jaxlens.io.map_export import write_map
from jaxlens.io.maps import degrade_mask, read_map, read_mask, read_shear
from jaxlens.io.nz import read_nz, read_nz_realisations
from jaxlens.io.planes import Planes, read_planes
from jaxlens.io.run import Run, Shells
from jaxlens.io.sacc_export import write_sacc
from jaxlens.io.shells import find_runs, open_run, read_shells
from jaxlens.io.twopoint import PublishedCorrelation, read_correlation

__all__ = [
    "CatalogueLayout",
    "CatalogueMaps",
    "Planes",
    "PublishedCorrelation",
    "Run",
    "Shells",
    "catalogue_layout",
    "degrade_mask",
    "find_runs",
    "open_run",
    "read_catalogue",
    "read_correlation",
    "read_map",
    "read_mask",
    "read_nz",
    "read_nz_realisations",
    "read_planes",
    "read_shear",
    "read_shells",
    "run_from_arrays",
    "write_map",
    "write_sacc",
]
