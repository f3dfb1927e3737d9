"""The Gower Street layout (*Dark Energy Survey Year 3 results*, arXiv:2403.02314)."""

import contextlib
import functools
import gzip
import re
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxlens._arrays import require
from jaxlens.cosmology import Cosmology
from jaxlens.io._files import intact, naming, parse_table
from jaxlens.io._npy import Header, open_npy, read_header, read_values
from jaxlens.io._parameters import Lookup
from jaxlens.io._pkdgrav import Parameters
from jaxlens.io.run import Maps, Run, Source, shared_nside

_TABLE_NAME = "gower_street_runs.csv"
#: The centre of Gower Street's narrow prior on Omega_b h^2, which its runs do not store.
_BARYON_DENSITY = 0.02237
#: Redshifts are written to six decimals.
_ROUNDING = 2e-6
_SHELL_NAME = re.compile(r"([^.].*)\.(\d+)\.(lightcone|incomplete)\.npy")
_ARCHIVE_NAME = re.compile(r"sim\d+\.tar\.gz")
_TEXTS = ("control.par", "z_values.txt", "run.log")
_SETTINGS = {"Omega_m": "dOmega0", "sigma8": "dSigma8", "w0": "w0", "h": "h", "n_s": "dSpectral"}


def claims(path: Path, names: list[str]) -> bool:
    """Whether a file, or a folder that holds `names`, is meant to be such a run."""
    if path.is_file():
        return bool(_ARCHIVE_NAME.fullmatch(path.name))
    return "z_values.txt" in names or any(map(_SHELL_NAME.fullmatch, names))


def open_run(path: Path, lookup: Lookup) -> Run:
    """Check a run's folder, or its archive, which takes one pass through all of that."""
    texts, headers = _survey_folder(path) if path.is_dir() else _survey_archive(path)
    for name in _TEXTS[:2]:
        require(name in texts, f"{path / name} is missing")
    settings = Parameters(path / "control.par", texts["control.par"])
    with naming(path / "z_values.txt"):
        edges = _parse_edges(texts["z_values.txt"])
    steps, expected = len(edges) - 1, settings.number("nSteps")
    require(
        steps == expected,
        f"{path / 'z_values.txt'} has {steps} steps, but control.par has nSteps = {expected:g}",
    )
    edges = _refine(edges, path / "run.log", texts.get("run.log", b""))
    names = _complete_shells(path, list(headers), steps)
    native = shared_nside(header for name in names if (header := headers[name]))
    cosmology = lookup.given or _cosmology(path, settings, lookup)
    if path.is_dir():
        source = Source(functools.partial(_load_folder, path, names), range(len(names)))
    else:
        order = [names.index(name) for name in headers if name in names]
        source = Source(functools.partial(_load_archive, path, names), order)
    return Run(path, "gower_street", cosmology, edges[: len(names) + 1], native, source)


def _survey_folder(folder: Path) -> tuple[dict[str, bytes], dict[str, Header | None]]:
    """A run's text files, and the headers of its shells; incomplete ones have none."""
    texts, headers = {}, {}
    for file in sorted(folder.iterdir()):
        if file.name in _TEXTS:
            texts[file.name] = file.read_bytes()
        elif match := _SHELL_NAME.fullmatch(file.name):
            headers[file.name] = _header(file) if match[3] == "lightcone" else None
    return texts, headers


def _header(file: Path) -> Header:
    with open_npy(file) as (_, header):
        return header


def _survey_archive(path: Path) -> tuple[dict[str, bytes], dict[str, Header | None]]:
    texts, headers = {}, {}
    for name, stream, size in _members(path):
        require(name not in texts and name not in headers, f"{path} holds {name} twice")
        if name in _TEXTS:
            with intact(path):
                texts[name] = stream.read()
        elif match := _SHELL_NAME.fullmatch(name):
            complete = match[3] == "lightcone"
            headers[name] = read_header(str(path / name), stream, size) if complete else None
    return texts, headers


def _members(path: Path) -> Iterator[tuple[str, Any, int]]:
    """Each file of an archive in turn, with its name and size. Nothing is written to disk."""
    with intact(path), gzip.open(path) as unzipped, tarfile.open(None, "r:", unzipped) as archive:
        for member in archive:
            if member.isfile():
                yield Path(member.name).name, archive.extractfile(member), member.size
        # gzip tests its checksum at the end.
        while unzipped.read(2**20):
            pass


def _load_folder(folder: Path, names: list[str], wanted: list[int]) -> Maps:
    for shell in wanted:
        with open_npy(folder / names[shell]) as (stream, header):
            yield shell, header.label, read_values(stream, header, header.shape)


def _load_archive(path: Path, names: list[str], wanted: list[int]) -> Maps:
    shells = {names[shell]: shell for shell in wanted}
    for name, stream, size in _members(path):
        if name in shells:
            header = read_header(str(path / name), stream, size)
            yield shells[name], header.label, read_values(stream, header, header.shape)


def _complete_shells(path: Path, names: list[str], steps: int) -> list[str]:
    """The files of a run's complete shells, near to far."""
    found = [match for name in names if (match := _SHELL_NAME.fullmatch(name))]
    complete = [int(match[2]) for match in found if match[3] == "lightcone"]
    require(bool(complete), f"path {path} has no *.lightcone.npy files")
    runs = sorted({match[1] for match in found})
    require(len(runs) == 1, f"path {path} mixes the shells of several runs: {', '.join(runs)}")
    for match in found:
        require(1 <= int(match[2]) <= steps, f"{path / match[0]} has no row in z_values.txt")

    # The incomplete shell, where it has been kept, shows how deep the run went.
    incomplete = [int(match[2]) for match in found if match[3] == "incomplete"]
    farthest = min(max(incomplete) + 1 if incomplete else min(complete), steps)
    files = [f"{runs[0]}.{step:05d}.lightcone.npy" for step in range(steps, farthest - 1, -1)]
    for name in files:
        if name not in names:
            raise ValueError(f"{path / name} is missing, which would leave a gap in the lightcone")
    return files


def _cosmology(path: Path, settings: Parameters, lookup: Lookup) -> Cosmology:
    """From `control.par` and any table. In a run that starts from CLASS, most are dummies."""
    require(not settings.number("wa", 0.0), f"{settings.path} is not flat wCDM: wa must be 0")
    names, label = list(_SETTINGS), str(settings.path)
    if settings.number("bClass", 0.0):
        names, label = ["n_s"], f"{label}, which starts from CLASS,"
    values = {
        name: settings.number(_SETTINGS[name]) for name in names if _SETTINGS[name] in settings
    }
    if "Omega_m" in values:
        matter, h = values["Omega_m"], settings.number("h")
        require(0 < h < 2, f"{settings.path} has h = {h:g}, which is not H0 / (100 km/s/Mpc)")
        # pkdgrav3 has a constant, dLambda, apart from the dark energy that w0 describes.
        constant = settings.number("dLambda", 0.0)
        dark = settings.number("dOmegaDE", 0.0 if constant else 1 - matter)
        if constant and not dark:
            values["w0"] = -1.0
        require(
            abs(matter + dark + constant - 1) < 1e-3 and (not constant or values.get("w0") == -1),
            f"{settings.path} is not flat wCDM: dOmega0 + dOmegaDE, or + dLambda, must be 1",
        )
    return lookup.cosmology(path, label, values, lookup.text_table(path, _TABLE_NAME), _baryons)


def _baryons(values: Mapping[str, float]) -> dict[str, float]:
    return {"Omega_b": _BARYON_DENSITY / values["h"] ** 2} if values.get("h") else {}


def _parse_edges(content: bytes) -> np.ndarray:
    """Every step's redshift edges, near to far. The file's distances ignore w, so are unused."""
    table = parse_table(content)
    require(table.shape[1] in (10, 12), f"it has {table.shape[1]} columns, not 10 or 12")
    step, far, near, width = table[np.argsort(table[:, 0]), :4].T
    require(
        step == np.arange(len(step)) + 1,
        "it must have one row for each step from 1 on, with the step first",
    )
    adjoining = abs(near - np.append(far[1:], 0)) <= _ROUNDING
    consistent = adjoining & (far > near) & (abs(far - near - width) <= _ROUNDING)
    require(
        consistent,
        f"in step {np.argmin(consistent) + 1}, z_near must be z_far - delta_z, and be "
        "the next step's z_far, or 0 in the last step",
    )
    return np.append(0.0, far[::-1])


def _refine(edges: np.ndarray, log: Path, content: bytes) -> np.ndarray:
    """The log's redshifts, which have more digits, if it lists each edge once."""
    logged = np.empty(0)
    with contextlib.suppress(ValueError, IndexError):
        logged = parse_table(content)[::-1, 1]
    if logged.shape != edges.shape:
        return edges
    require(abs(logged - edges) <= _ROUNDING, f"{log} and z_values.txt list different redshifts")
    return np.append(0.0, logged[1:])
