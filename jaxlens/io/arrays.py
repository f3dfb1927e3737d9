"""Shells as plain arrays, in files or in memory."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from jaxlens._arrays import Values, require
from jaxlens.cosmology import Cosmology
from jaxlens.cosmology.parameters import check_cosmology
from jaxlens.geometry.faces import is_nested
from jaxlens.io._files import naming
from jaxlens.io._npy import Arrays, Header
from jaxlens.io._parameters import Lookup, is_parameter, standard_parameters
from jaxlens.io.run import Maps, Run, Source, stacked_nside

_NAMES = {"z_edges", "counts", "delta"}


def run_from_arrays(
    cosmology: Cosmology,
    z_edges: Values,
    *,
    counts: Values | None = None,
    delta: Values | None = None,
) -> Run:
    """Treat arrays in memory as a run. They are not copied; their values are checked when read.

    Args:
        cosmology: The run's cosmology.
        z_edges: The shells' redshift edges, near to far, from 0.
        counts: Particles or mass in each pixel, `(shell, npix)`, in RING order.
        delta: In place of `counts`, the overdensity, whose mean is left as it is.

    Example:
        >>> run = run_from_arrays(Cosmology(), [0.0, 0.1], counts=[[1, 3] * 6])
        >>> run.read().delta[0, :2].tolist()
        [-0.5, 0.5]
    """
    check_cosmology(cosmology)
    require((counts is None) != (delta is None), "pass either counts or delta")
    name: Any = "counts" if delta is None else "delta"
    given: Any = counts if delta is None else delta
    require(not np.ma.is_masked(given), f"{name} has masked pixels, but must cover the whole sky")
    maps, edges = np.asarray(given), lightcone_edges(z_edges)
    native = stacked_nside(Header(name, maps.shape, maps.dtype), len(edges) - 1)
    source = Source(functools.partial(_load_memory, name, maps), range(len(maps)), name)
    return Run(None, "arrays", cosmology, edges, native, source)


def claims(path: Path, names: list[str]) -> bool:
    """Whether a file, or a folder that holds `names`, is meant to be such a run."""
    if path.is_file():
        return path.suffix == ".npz" and bool(Arrays(path).names & _NAMES)
    return any(f"{name}.npy" in names for name in ("counts", "delta"))


def open_run(path: Path, lookup: Lookup) -> Run:
    """Check a `.npz` file, or a folder with a `.npy` file for each array."""
    arrays = Arrays(path)
    name: Any = arrays.one_of("counts", "delta")
    header, z_edges = arrays.header(name), arrays.record("z_edges")
    ordering = arrays.record("ordering") if "ordering" in arrays.names else np.array("RING")
    nest = any(arrays.record(flag).any() for flag in arrays.names & {"nest", "nested"})
    with naming(path):
        require(len(header.shape) != 3, "it holds flat planes: use read_planes")
        nest = nest or is_nested(ordering.astype(str).item())
        require(not nest, "its maps must be in RING order: see healpy.reorder")
        edges = lightcone_edges(z_edges)
    native = stacked_nside(header, len(edges) - 1)
    source = Source(functools.partial(_load_file, path, name), range(len(edges) - 1), name)
    return Run(path, "arrays", stored_cosmology(arrays, lookup), edges, native, source)


def stored_cosmology(arrays: Arrays, lookup: Lookup) -> Cosmology:
    """The cosmology in the scalars among some arrays, and in any table."""
    if lookup.given:
        return lookup.given
    named = [(name, arrays.record(name)) for name in sorted(arrays.names) if is_parameter(name)]
    with naming(arrays.path):
        stored = standard_parameters((name, value.squeeze().tolist()) for name, value in named)
    return lookup.cosmology(arrays.path, arrays.path, stored, lookup.text_table(arrays.path))


def lightcone_edges(z_edges: Values) -> np.ndarray:
    """Check the edges of a whole lightcone, and keep all their digits."""
    edges = np.array(z_edges, float)
    require(
        edges.ndim == 1 and edges.size > 1 and edges[0] == 0 and edges[-1] < np.inf,
        f"z_edges must be a list of redshifts that starts at 0, but is {edges}",
    )
    require(np.diff(edges) >= 0, "z_edges must never decrease: order the shells near to far")
    return edges


def _load_file(path: Path, name: str, _: list[int]) -> Maps:
    for shell, row in enumerate(Arrays(path).rows(name)):
        yield shell, f"{path}, {name}[{shell}],", row


def _load_memory(name: str, maps: np.ndarray, wanted: list[int]) -> Maps:
    return ((shell, f"{name}[{shell}]", maps[shell]) for shell in wanted)
