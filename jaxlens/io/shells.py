"""Find and open N-body runs, whatever their layout."""

import os
import re
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxlens._arrays import Values, require
from jaxlens.cosmology import Cosmology
from jaxlens.io import _cosmogrid, _gadget, _gower_street, arrays
from jaxlens.io._files import PathName, existing
from jaxlens.io._parameters import Lookup
from jaxlens.io.run import Run, Shells

_LAYOUTS = (_cosmogrid, _gower_street, _gadget, arrays)
_EXPECTED = (
    "the folder of one Gower Street run (*.lightcone.npy) or its sim*.tar.gz, a CosmoGrid run "
    "(compressed_shells.npz and the like), Gadget-4 maps (mapsdir_*), or arrays (z_edges with "
    "counts or delta)"
)
_DIGITS = re.compile(r"(\d+)")


def open_run(
    path: PathName,
    *,
    variant: str | None = None,
    cosmology: Cosmology | None = None,
    table: PathName | None = None,
) -> Run:
    """Recognise a run, read its redshifts and cosmology, and check that its shells are whole.

    No map is read, except from a Gower Street `sim*.tar.gz`, which has no index and so
    is decompressed once. The layouts are:

    - Gower Street: `control.par`, which is parsed and never executed, `z_values.txt` and
      `<name>.<step>.lightcone.npy`. The farthest, `incomplete`, shell is left out. Every
      shell nearer than it must be present; without it, the run ends at the farthest file.
      Unless a table gives them, Omega_b h^2 is 0.02237, the centre of Gower Street's
      prior, and `m_nu` is 0. Runs that start from CLASS (193 onwards) need the table.
    - CosmoGridV1: a folder with one of the files under `variant`, or that file.
      `params.yml` is beside it or in the cosmology's folder. Its `m_nu` is tripled.
    - Gadget-4 and DORIAN: `mapsdir_*`. sigma8 and w0 come from `cosmology` or `table`.
      If the stored redshifts are not those of the stored distances for this w0, as
      when DORIAN wrote them, they are recomputed from the distances.
    - Arrays: a `.npz` file, or a folder of `.npy` files, with `z_edges`, either `counts`
      or `delta` (see `run_from_arrays`), and the parameters as scalars.

    Omega_m, sigma8 and w0 have no default. The other parameters change no shell and no
    distance in Mpc/h; where nothing gives them, they are the defaults of `Cosmology`.

    Args:
        path: The run's folder or file.
        variant: For CosmoGrid, `"nside512"` (`shells_nside=512.npz`), `"raw"`
            (`compressed_shells.npz` or `.h5`), `"baryonified"` (`baryonified_shells.npz`),
            `"<tag>_baryonified"` or `"<tag>_plain"` (`baryonified_shells_<tag>.h5`).
            The default is the first of these that is present.
        cosmology: Replaces the one in the run's files.
        table: CosmoGrid's metainfo file, or a text table with a row for each run. Its
            column `run` holds a run's name, the end of its path, or the number in its name.
            It must agree with the run's own files, and fills in what they lack. The default
            is `parameters.csv` or `gower_street_runs.csv` beside the run, or
            `CosmoGridV1_metainfo.h5` in any folder above it.

    Raises:
        FileNotFoundError: If `path` or `table` does not exist.
        ValueError: If a file is missing, damaged or inconsistent; the message names it.
    """
    found = existing(path)
    layout = _layout(found, _list(found))
    if layout is None:
        raise ValueError(f"path {found} is not a run: give {_EXPECTED}. For many, use find_runs")
    return _open(found, layout, Lookup(found.parent, cosmology, table), variant)


def find_runs(
    folder: PathName, *, variant: str | None = None, table: PathName | None = None
) -> list[Run]:
    """Open every run below a folder, in the order of their paths, with `run_2` before `run_10`.

    A broken run is an error, and so is a folder without shells that is named like its
    neighbours. All runs must have one layout and one variant. Links are followed.
    An archive that has been unpacked beside itself counts once. Shells in the folder of a
    CosmoGrid cosmology are one run, unless its `run_*` folders have shells of their own.

    Args:
        folder: Where to look, at any depth.
        variant: As for `open_run`.
        table: As for `open_run`. The default may lie anywhere from `folder` down to the run.
    """
    top = existing(folder)
    found = _search(top, variant, ())
    require(bool(found), f"path {top} holds no runs; each should be {_EXPECTED}")
    lookup = Lookup(top.parent if found[0][0] == top else top, None, table)
    runs: list[Run] = []
    for path, layout in found:
        runs.append(_open(path, layout, lookup, variant))
        first, run = runs[0], runs[-1]
        require(
            run.layout == first.layout,
            f"{first.path} has the layout {first.layout}, but {path} has {run.layout}: "
            "give a folder that holds one suite",
        )
        require(
            run.variant == first.variant,
            f"{first.path} would be read as {first.variant!r}, but {path} as {run.variant!r}: "
            "pass a variant= that every run has",
        )
    return runs


def read_shells(
    path: PathName,
    nside: Any = None,
    *,
    z_edges: Values | None = None,
    variant: str | None = None,
    cosmology: Cosmology | None = None,
    table: PathName | None = None,
    max_nside: int | None = None,
    max_gigabytes: Any = 8,
) -> Shells:
    """Read a run in any layout of `open_run`, one shell at a time.

    Args:
        path: The run's folder or file.
        nside: The resolution to degrade to, a divisor of the native one, which is the default.
        z_edges: Edges to rebin to, as `rebin_shells` does, within the run's own.
        variant: As for `open_run`.
        cosmology: As for `open_run`.
        table: As for `open_run`.
        max_nside: Without `nside`, degrade a finer run to the highest divisor up to this.
        max_gigabytes: Refuse to allocate more than this.

    Returns:
        The shells, as NumPy arrays on the host.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If a file is missing, damaged or inconsistent; the message names it.
    """
    run = open_run(path, variant=variant, cosmology=cosmology, table=table)
    if nside is None and max_nside is not None:
        require(max_nside >= 1, f"max_nside must be positive, not {max_nside}")
        native = run.native_nside
        nside = next(n for n in range(min(native, max_nside), 0, -1) if native % n == 0)
    return run.read(nside, z_edges, max_gigabytes=max_gigabytes)


def _open(path: Path, layout: ModuleType, lookup: Lookup, variant: str | None) -> Run:
    if layout is _cosmogrid:
        return _cosmogrid.open_run(path, lookup, variant)
    require(variant is None, f"{path} has no variant {variant!r}: only CosmoGrid runs have any")
    return layout.open_run(path, lookup)


def _layout(path: Path, names: list[str]) -> ModuleType | None:
    return next((layout for layout in _LAYOUTS if layout.claims(path, names)), None)


def _list(path: Path) -> list[str]:
    """A folder's visible names, with numbers in order. A file has none."""

    def place(name: str) -> tuple[list[Any], str]:
        return [int(x) if i % 2 else x for i, x in enumerate(_DIGITS.split(name))], name

    names = os.listdir(path) if path.is_dir() else []
    return sorted((name for name in names if not name.startswith(".")), key=place)


def _search(
    path: Path, variant: str | None, above: tuple[Path, ...]
) -> list[tuple[Path, ModuleType]]:
    """The runs at or below a path. `above` holds the folders that lead to it."""
    names = _list(path)
    layout = _layout(path, names)
    if layout is _cosmogrid and _cosmogrid.defers_to_runs(path, names, variant):
        names = [name for name in names if (path / name).is_dir()]
    elif layout is not None:
        return [(path, layout)]
    if not names or (real := path.resolve()) in above:
        return []
    listed, unpacked = set(names), {f"{name}.tar.gz" for name in names}
    below = {n: _search(path / n, variant, (*above, real)) for n in names if n not in unpacked}
    patterns = {_DIGITS.sub("0", name) for name, runs in below.items() if runs}
    for name, runs in below.items():
        like_a_run = _DIGITS.sub("0", name) in patterns or f"{name}.tar.gz" in listed
        require(
            bool(runs) or not like_a_run, f"{path / name} is named like a run, but has no shells"
        )
    found = [run for runs in below.values() for run in runs]
    for name in (_cosmogrid.PARAMETERS_NAME, "control.par"):
        require(bool(found) or name not in names, f"{path} has a run's {name}, but no shells")
    return found
