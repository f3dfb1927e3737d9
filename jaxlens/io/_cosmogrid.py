"""The CosmoGridV1 layouts (*CosmoGridV1: a simulated wCDM theory prediction*, arXiv:2209.04662)."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from jaxlens._arrays import require
from jaxlens.cosmology import Cosmology
from jaxlens.io._files import naming, open_hdf5, reading
from jaxlens.io._npy import Arrays, Header
from jaxlens.io._parameters import Lookup, as_number, standard_parameters
from jaxlens.io.run import Maps, Run, Source, join_edges, shared_nside, stacked_nside

PARAMETERS_NAME = "params.yml"
_METAINFO_PATTERN = "CosmoGridV1*_metainfo.h5"
#: The variant in each file, in order of preference.
_FILES = {
    "shells_nside=512.npz": "nside512",
    "compressed_shells.npz": "raw",
    "compressed_shells.h5": "raw",
    "baryonified_shells.npz": "baryonified",
}
_TAGGED_NAME = re.compile(r"baryonified_shells_(.+)\.h5")
_RUN_NAME = re.compile(r"run_\d+")
#: CosmoGrid's `m_nu` is the mass of each of these.
_NEUTRINO_SPECIES = 3
#: The summed neutrino mass in eV, per unit of Omega_nu h^2.
_NEUTRINO_MASS = 93.14


class Metainfo:
    """`CosmoGridV1_metainfo.h5`: each cosmology's parameters and shells, by its folder's name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with open_hdf5(path) as file:
            records = file["parameters/all"][:]
            folders = [
                PurePosixPath(name.decode().removesuffix(PARAMETERS_NAME))
                for name in records["path_par"]
            ]
        self._entries = {f.name: (f, record) for f, record in zip(folders, records, strict=True)}

    def row(self, folder: Path) -> tuple[str, dict[str, float]] | None:
        """Where a cosmology is listed, and its parameters."""
        if folder.name not in self._entries:
            return None
        label = f"{self.path}, {folder.name}"
        with naming(label):
            return label, _translate(_fields(self._entries[folder.name][1]))

    def shell_info(self, folder: Path) -> np.ndarray:
        """A cosmology's shells, in the order of their numbers."""
        require(folder.name in self._entries, f"{self.path} has no row for {folder}")
        listed = self._entries[folder.name][0].parts[-2:]
        with open_hdf5(self.path) as file:
            sets = file["shell_info/CosmoGrid"]
            info = sets["/".join(("raw" if "raw" in sets else "bary", *listed))][:]
            return info[np.argsort(info["shell_id"])]


def variants(names: list[str]) -> dict[str, str]:
    """The file of each variant among `names`, in order of preference."""
    found: dict[str, str] = {}
    for name, variant in _FILES.items():
        if name in names:
            found.setdefault(variant, name)
    for match in filter(None, map(_TAGGED_NAME.fullmatch, sorted(names))):
        found[f"{match[1]}_baryonified"] = found[f"{match[1]}_plain"] = match[0]
    return found


def claims(path: Path, names: list[str]) -> bool:
    """Whether a file, or a folder that holds `names`, is meant to be such a run."""
    return bool(variants([path.name] if path.is_file() else names))


def defers_to_runs(folder: Path, names: list[str], variant: str | None) -> bool:
    """Whether a cosmology's own shells give way to those in its `run_*` folders."""
    for name in filter(_RUN_NAME.fullmatch, names):
        found = variants([file.name for file in (folder / name).glob("*")])
        if variant in found or (found and variant is None):
            return True
    return False


def open_run(path: Path, lookup: Lookup, variant: str | None) -> Run:
    """Check a run's folder, or one of its files of shells."""
    folder = path if path.is_dir() else path.parent
    found = variants([file.name for file in path.iterdir()] if path.is_dir() else [path.name])
    variant = next(iter(found)) if variant is None else variant
    require(variant in found, f"{path} has no variant {variant!r}, only {', '.join(found)}")
    file = folder / found[variant]
    home = folder.parent if _RUN_NAME.fullmatch(folder.name) else folder
    metainfo = _metainfo(folder, lookup)
    stored = None
    if file.suffix == ".npz":
        edges, native, source = _open_npz(file)
    elif variant == "raw":
        edges, native, source = _open_hdf5(file)
    else:
        if metainfo is None:
            raise ValueError(
                f"{file} does not store its redshifts: put CosmoGridV1_metainfo.h5 "
                "in a folder above it, or pass that as table="
            )
        info = lookup.once(metainfo.shell_info, home)
        edges, native, source, stored = _open_tagged(file, info, variant.endswith("_baryonified"))
    if variant.endswith("baryonified"):
        source = source._replace(holds="displaced counts")
    cosmology = lookup.given or _cosmology(file, home, stored, metainfo, lookup)
    return Run(path, "cosmogrid", cosmology, edges, native, source, variant)


def _cosmology(file: Path, home: Path, record: Any, metainfo: Any, lookup: Lookup) -> Cosmology:
    """From `params.yml`, beside the shells or in their cosmology's folder, and any table."""
    label, stored = f"{file}, which has no {PARAMETERS_NAME},", {}
    candidates = [folder / PARAMETERS_NAME for folder in (file.parent, home)]
    if yml := next(filter(Path.is_file, candidates), None):
        label, stored = str(yml), lookup.once(_read_yml, yml)
    elif record is not None:
        with naming(file):
            label, stored = str(file), _translate(_fields(record))
    text_given = lookup.table is not None and lookup.table.suffix != ".h5"
    table = metainfo if metainfo and not text_given else lookup.text_table(home)
    return lookup.cosmology(home, label, stored, table)


def _metainfo(folder: Path, lookup: Lookup) -> Metainfo | None:
    if lookup.table is not None and lookup.table.suffix == ".h5":
        return lookup.once(Metainfo, lookup.table)
    for parent in (folder, *folder.parents):
        if files := lookup.once(_list_metainfo, parent):
            return lookup.once(Metainfo, files[0])
    return None


def _list_metainfo(folder: Path) -> list[Path]:
    return sorted(folder.glob(_METAINFO_PATTERN))


def _read_yml(path: Path) -> dict[str, float]:
    import yaml

    with reading(path):
        try:
            # Composing builds no objects, and keeps a name that is repeated.
            root = yaml.compose(path.read_bytes(), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise ValueError(f"it is not YAML: {error}") from error
        require(isinstance(root, yaml.MappingNode), "it must have one 'name: value' on each line")
        fields: dict[str, Any] = {}
        for key, node in root.value:
            name = str(key.value)
            require(fields.setdefault(name, node.value) == node.value, f"it sets {name} twice")
        return _translate(fields)


def _fields(record: np.void) -> dict[str, Any]:
    return dict(zip(record.dtype.names or (), record.item(), strict=True))


def _translate(fields: Mapping[str, Any]) -> dict[str, float]:
    """Fields of `Cosmology`, from CosmoGrid's."""

    def number(name: str) -> float:
        require(name in fields, f"it does not set {name}")
        return as_number(name, fields[name])

    values = standard_parameters(
        [(name, number(name)) for name in ("H0", "Ob", "ns", "w0")]
        + [("sigma8", number("s8")), ("wa", fields.get("wa", 0))]
    )
    matter = number("Om") if "Om" in fields else sum(map(number, ("O_cdm", "Ob", "O_nu")))
    require("Ol" not in fields or abs(matter + number("Ol") - 1) < 3e-3, "Om + Ol must be 1")
    if "m_nu" in fields:
        mass = _NEUTRINO_SPECIES * number("m_nu")
    else:
        mass = _NEUTRINO_MASS * number("O_nu") * (number("H0") / 100) ** 2
    return values | {"Omega_m": matter, "m_nu": mass}


def _sort_shells(file: Path, info: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """The edges, and the row of `shell_info` for each shell from near to far."""
    with naming(file):
        require(
            info.ndim == 1 and {"lower_z", "upper_z"} <= set(info.dtype.names or ()),
            "its shell_info must have one record for each shell, with lower_z and upper_z",
        )
        rows = np.argsort(info["lower_z"])
        near, far = (info[name][rows].astype(float) for name in ("lower_z", "upper_z"))
        return join_edges(near, far), rows.tolist()


def _open_npz(file: Path) -> tuple[np.ndarray, int, Source]:
    arrays = Arrays(file)
    info = arrays.record("shell_infos" if "shell_infos" in arrays.names else "shell_info")
    edges, rows = _sort_shells(file, info[0] if info.ndim == 2 and len(info) else info)
    order = np.argsort(rows).tolist()
    native = stacked_nside(arrays.header("shells"), len(rows))
    return edges, native, Source(functools.partial(_load_npz, file, order), order)


def _load_npz(file: Path, order: list[int], _: list[int]) -> Maps:
    rows = Arrays(file).rows("shells")
    for row, shell in enumerate(order):
        yield shell, f"{file}, row {row},", next(rows)


def _open_hdf5(file: Path) -> tuple[np.ndarray, int, Source]:
    with open_hdf5(file) as opened:
        info = opened["shell_info"][:]
        numbers = info["shell_id"]
        keys = [f"shells/{row}" for row in range(len(info))]
        keys = [key if key in opened else f"shells/{row:03d}" for row, key in enumerate(keys)]
    require(
        np.diff(numbers) > 0,
        f"{file} does not list shell_info by shell_id, so shells/<i> could mean a row or an id",
    )
    return _open_datasets(file, info, keys, [])


def _open_tagged(
    file: Path, info: np.ndarray, baryonified: bool
) -> tuple[np.ndarray, int, Source, Any]:
    """A file of version 1.1, and the parameters that it may store."""
    groups = ["diff_shell_inds", "diff_shell_vals"] if baryonified else []
    keys = [f"nobaryon_shells/shell{row:03d}" for row in range(len(info))]
    with open_hdf5(file) as opened:
        record = opened["sim_params"][...].flat[0] if "sim_params" in opened else None
    return (*_open_datasets(file, info, keys, groups), record)


def _open_datasets(
    file: Path, info: np.ndarray, keys: list[str], groups: list[str]
) -> tuple[np.ndarray, int, Source]:
    """Shells in one dataset for each row of `info`, with those of `groups` to be added."""
    edges, rows = _sort_shells(file, info)
    shells = [[keys[row], *(f"{group}/shell{row:03d}" for group in groups)] for row in rows]
    with open_hdf5(file) as opened:
        absent = [key for shell in shells for key in shell if key not in opened]
        require(not absent, f"it has no {', '.join(absent[:3])}")
        count = len(opened[keys[0]].parent)
        require(count == len(keys), f"it has {count} shells, but redshifts for {len(keys)}")
        headers = [Header(f"{file}, {key},", opened[key].shape, opened[key].dtype) for key in keys]
    load = functools.partial(_load_datasets, file, shells)
    return edges, shared_nside(headers), Source(load, range(len(shells)))


def _load_datasets(file: Path, shells: list[list[str]], wanted: list[int]) -> Maps:
    for shell in wanted:
        yield shell, f"{file}, {shells[shell][0]},", _read_datasets(file, shells[shell])


def _read_datasets(file: Path, keys: list[str]) -> np.ndarray:
    with open_hdf5(file) as opened:
        counts, *changes = (opened[key][:] for key in keys)
        if changes:
            pixels, added = changes
            require(
                pixels.shape == added.shape and np.all((pixels >= 0) & (pixels < counts.size)),
                f"{keys[1]} must name one of the map's pixels for each value",
            )
            counts = counts.astype(float)
            np.add.at(counts, pixels.astype(np.intp), added.astype(float))
    return counts
