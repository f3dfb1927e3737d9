"""Readers of other people's file formats."""

from jaxlens.io.maps import degrade_mask, read_map, read_mask
from jaxlens.io.nz import read_nz, read_nz_realisations
from jaxlens.io.shells import Shells, read_shells
from jaxlens.io.twopoint import PublishedCorrelation, read_correlation

__all__ = [
    "PublishedCorrelation",
    "Shells",
    "degrade_mask",
    "read_correlation",
    "read_map",
    "read_mask",
    "read_nz",
    "read_nz_realisations",
    "read_shells",
]
