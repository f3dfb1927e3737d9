"""Gadget-4's mass maps, which are also the input of DORIAN (arXiv:2406.08540)."""

import functools
import re
from pathlib import Path

import numpy as np

from jaxlens._arrays import require
from jaxlens.cosmology import Cosmology, comoving_distance, redshift_at_distance
from jaxlens.io._files import naming, open_hdf5
from jaxlens.io._npy import Header
from jaxlens.io._parameters import AGREEMENT, Lookup, require_agreement
from jaxlens.io.run import Maps, Run, Source, join_edges, pad_edges, shared_nside

_FOLDER_NAME = re.compile(r"mapsdir_(\d+)")
_BOUNDS = ("AscaleEnd", "AscaleStart", "ComDistEnd", "ComDistStart")
#: Stored redshifts are kept if they give the stored distances to within this fraction.
_SAME_DISTANCE = 2e-4
#: Radiation and neutrinos, which our background lacks, change no distance by this fraction.
_SIMILAR_DISTANCE = 0.02


def claims(path: Path, names: list[str]) -> bool:
    """Whether a folder that holds `names` is meant to be such a run."""
    return any(map(_FOLDER_NAME.fullmatch, names))


def open_run(path: Path, lookup: Lookup) -> Run:
    """Check every part of every map. Map 0 is the farthest."""
    last = max(int(m[1]) for file in path.iterdir() if (m := _FOLDER_NAME.fullmatch(file.name)))
    parts, headers, bounds = zip(*(_survey(path, n) for n in range(last, -1, -1)), strict=True)
    scale_near, scale_far, chi_near, chi = np.array(bounds).T
    require(
        chi_near[0] <= _SAME_DISTANCE * chi[0],
        f"{path / f'mapsdir_{last + 1:03d}'} is missing: the nearest map starts at "
        f"{chi_near[0]:g} Mpc/h, not at the observer",
    )
    with naming(path):
        require(np.minimum(scale_near, scale_far) > 0, "its scale factors must be positive")
        edges = join_edges(1 / scale_near - 1, 1 / scale_far - 1)

    file = parts[-1][0]
    with open_hdf5(file) as opened:
        settings = opened["Parameters"].attrs
        matter, dark, h = (float(settings[k]) for k in ("Omega0", "OmegaLambda", "HubbleParam"))
        baryons = float(settings.get("OmegaBaryon", 0))
    require(abs(matter + dark - 1) <= AGREEMENT, f"{file}: Omega0 + OmegaLambda must be 1")
    stored = {"Omega_m": matter, "h": h}
    known = stored | ({"Omega_b": baryons} if baryons else {})
    cosmology = lookup.given or lookup.cosmology(path, file, known, lookup.text_table(path))
    require_agreement(stored, file, {"Omega_m": cosmology.Omega_m, "h": cosmology.h}, "cosmology")
    with naming(path):
        edges[1:] = _true_redshifts(cosmology, pad_edges(edges[1:]), pad_edges(chi))[: len(chi)]
    source = Source(functools.partial(_load, list(parts)), range(len(parts)))
    return Run(path, "gadget", cosmology, edges, shared_nside(headers), source)


def _true_redshifts(cosmology: Cosmology, z: np.ndarray, chi: np.ndarray) -> np.ndarray:
    """The redshifts of the stored distances.

    Particles are binned by distance. DORIAN derives its redshifts from those
    distances for w = -1, whatever the run's w.
    """

    def mismatch(background: Cosmology) -> float:
        return float(abs(chi / np.asarray(comoving_distance(background, z)) - 1).max())

    own = mismatch(cosmology)
    if own <= _SAME_DISTANCE:
        return z
    constant = Cosmology(Omega_m=cosmology.Omega_m, Omega_b=cosmology.Omega_b)
    require(
        min(own, mismatch(constant)) <= _SIMILAR_DISTANCE,
        f"its maps reach {chi[-1]:g} Mpc/h at z = {z[-1]:g}, and their distances fit neither "
        f"w = {cosmology.w0:g} nor w = -1: check w0, and that the unit of length is Mpc/h",
    )
    return np.asarray(redshift_at_distance(cosmology, chi))


def _survey(path: Path, number: int) -> tuple[list[Path], Header, list[float]]:
    """The files of one map, their joint header, and the map's `_BOUNDS`."""
    folder = path / f"mapsdir_{number:03d}"
    parts: list[Path] = []
    size, count = 0, 1
    while len(parts) < count:
        parts.append(folder / f"maps_{number:03d}.{len(parts)}.hdf5")
        with open_hdf5(parts[-1]) as opened:
            # NpixLocal is wrong in some files, so the datasets are measured.
            mass = opened["Maps/Mass"]
            (length,), dtype = mass.shape, mass.dtype
            size += length
            if len(parts) == 1:
                header = opened["Header"].attrs
                count, expected = int(header["NumFiles"]), int(header["NpixTotal"])
                bounds = [float(header[name]) for name in _BOUNDS]
    require(size == expected, f"{folder} holds {size} pixels, but NpixTotal is {expected}")
    return parts, Header(str(folder), (size,), dtype), bounds


def _load(parts: list[list[Path]], wanted: list[int]) -> Maps:
    for shell in wanted:
        yield shell, str(parts[shell][0].parent), np.concatenate(list(map(_mass, parts[shell])))


def _mass(file: Path) -> np.ndarray:
    with open_hdf5(file) as opened:
        return opened["Maps/Mass"][:]
