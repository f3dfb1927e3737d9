"""The Gower Street layout (*Dark Energy Survey Year 3 results*, arXiv:2403.02314)."""

import re
from pathlib import Path

import numpy as np

from jaxlens._arrays import require
from jaxlens.cosmology import Cosmology
from jaxlens.io._pkdgrav import Parameters

#: The centre of Gower Street's narrow prior on Omega_b h^2, which its runs do not store.
_BARYON_DENSITY = 0.02237
#: Redshifts are written to six decimals.
_ROUNDING = 2e-6
_SHELL_NAME = re.compile(r"([^.].*)\.(\d+)\.(lightcone|incomplete)\.npy")


def list_shells(folder: Path) -> tuple[list[Path], np.ndarray]:
    """The files of a run's complete shells and their redshift edges, near to far."""
    for name in ("control.par", "z_values.txt"):
        require(
            (folder / name).is_file(),
            f"path {folder} has no {name}; give the unpacked folder of one Gower Street run, "
            "with control.par, z_values.txt and *.lightcone.npy",
        )
    edges = _read_edges(folder / "z_values.txt")
    steps = len(edges) - 1
    expected = Parameters(folder / "control.par").number("nSteps")
    require(
        steps == expected,
        f"{folder / 'z_values.txt'} has {steps} steps, but control.par has nSteps = {expected:g}",
    )

    found = [match for path in folder.iterdir() if (match := _SHELL_NAME.fullmatch(path.name))]
    complete = [int(match[2]) for match in found if match[3] == "lightcone"]
    require(bool(complete), f"path {folder} has no *.lightcone.npy files")
    runs = sorted({match[1] for match in found})
    require(len(runs) == 1, f"path {folder} mixes the shells of several runs: {', '.join(runs)}")
    for match in found:
        require(1 <= int(match[2]) <= steps, f"{folder / match[0]} has no row in z_values.txt")

    # The incomplete shell, where it has been kept, shows how deep the run went.
    incomplete = [int(match[2]) for match in found if match[3] == "incomplete"]
    farthest = min(max(incomplete) + 1 if incomplete else min(complete), steps)
    files = [
        folder / f"{runs[0]}.{step:05d}.lightcone.npy" for step in range(steps, farthest - 1, -1)
    ]
    for file in files:
        require(file.is_file(), f"{file} is missing, which would leave a gap in the lightcone")
    return files, edges[: len(files) + 1]


def read_cosmology(folder: Path) -> Cosmology:
    """The cosmology in `control.par`, if all of it is there."""
    settings = Parameters(folder / "control.par")
    absent = [key for key in ("dOmega0", "dSigma8", "w0", "h", "dSpectral") if key not in settings]
    advice = "pass cosmology=, from the run's row in the table of Gower Street runs"
    require(not absent, f"{settings.path} does not set {', '.join(absent)}: {advice}")
    require(
        not settings.number("bClass", 0.0),
        f"{settings.path} takes its cosmology from a CLASS file: {advice}",
    )
    matter, h = settings.number("dOmega0"), settings.number("h")
    require(0 < h < 2, f"{settings.path} has h = {h:g}, which is not H0 / (100 km/s/Mpc)")
    require(
        abs(matter + settings.number("dOmegaDE", 1 - matter) - 1) < 1e-3
        and not settings.number("wa", 0.0),
        f"{settings.path} is not flat wCDM: dOmega0 + dOmegaDE must be 1, and wa 0",
    )
    sigma8, w0, n_s = (settings.number(key) for key in ("dSigma8", "w0", "dSpectral"))
    try:
        return Cosmology(
            Omega_m=matter, sigma8=sigma8, w0=w0, h=h, Omega_b=_BARYON_DENSITY / h**2, n_s=n_s
        )
    except ValueError as error:
        raise ValueError(f"{settings.path}: {error}") from error


def _read_edges(path: Path) -> np.ndarray:
    """Every step's redshift edges, near to far. The file's distances ignore w, so are unused."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
        rows = [line for line in lines if line.partition("#")[0].strip(", \t")]
        require(bool(rows), "it has no rows")
        table = np.loadtxt(rows, delimiter=",", quotechar='"', ndmin=2)
    except ValueError as error:
        raise ValueError(f"{path} is not a comma-separated table of numbers: {error}") from error
    require(table.shape[1] in (10, 12), f"{path} has {table.shape[1]} columns, not 10 or 12")
    step, far, near, width = table[np.argsort(table[:, 0]), :4].T
    require(
        step == np.arange(len(step)) + 1,
        f"{path} must have one row for each step from 1 on, with the step first",
    )
    adjoining = abs(near - np.append(far[1:], 0)) <= _ROUNDING
    consistent = adjoining & (far > near) & (abs(far - near - width) <= _ROUNDING)
    require(
        consistent,
        f"{path}, step {np.argmin(consistent) + 1}: z_near must be z_far - delta_z, and be "
        "the next step's z_far, or 0 in the last step",
    )
    return np.append(0.0, far[::-1])
