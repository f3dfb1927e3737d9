"""Read the lightcone shells of an N-body run."""

import math
import os
from pathlib import Path
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import require
from jaxlens.cosmology import Cosmology
from jaxlens.io import _gower_street
from jaxlens.io._degrade import LARGEST_NSIDE, as_divisor, list_subpixels, sum_subpixels


class Shells(eqx.Module):
    """A lightcone, near to far.

    Attributes:
        delta: The overdensity against each shell's own mean, float32, in RING order.
            It is an average over pixels, so it carries their window.
        z_edges: The shells' redshift edges, from 0.
        cosmology: The run's cosmology.
        native_nside: The resolution of the files.
    """

    delta: Float[np.ndarray | Array, "shell npix"]
    z_edges: Float[np.ndarray | Array, " edge"]
    cosmology: Cosmology
    native_nside: int = eqx.field(static=True)

    @property
    def nside(self) -> int:
        """The resolution of `delta`."""
        return math.isqrt(self.delta.shape[-1] // 12)


def read_shells(
    path: str | os.PathLike[str],
    nside: Any = None,
    *,
    cosmology: Cosmology | None = None,
    max_nside: int | None = None,
    max_gigabytes: Any = 8,
) -> Shells:
    """Read a run in the Gower Street layout, one shell at a time.

    The folder holds `control.par`, which is parsed and never executed,
    `z_values.txt`, and particle counts in `<name>.<step>.lightcone.npy`. The
    farthest, `incomplete`, shell is left out. Every shell nearer than it must
    be present; without it, the lightcone ends at the farthest file.

    Args:
        path: The run's folder.
        nside: The resolution to degrade to, a divisor of the native one, which is the default.
        cosmology: Replaces the one in `control.par`. Runs that start from a CLASS file
            (193 onwards) do not store theirs, and need it. The others store all but
            two parameters: Omega_b h^2 is taken to be 0.02237, the centre of Gower
            Street's prior, and `m_nu` to be 0. Neither affects distances or ray tracing.
        max_nside: Without `nside`, degrade a finer run to the highest divisor up to this.
        max_gigabytes: Refuse to allocate more than this.

    Returns:
        The shells, as NumPy arrays on the host.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If a file is missing, damaged or inconsistent; the message names it.
    """
    folder = Path(path).expanduser()
    if not folder.exists():
        raise FileNotFoundError(f"path {folder} does not exist")
    files, z_edges = _gower_street.list_shells(folder)
    if cosmology is None:
        cosmology = _gower_street.read_cosmology(folder)

    native = _shared_nside(files)
    if nside is None:
        highest = native if max_nside is None else min(native, max_nside)
        require(highest >= 1, f"max_nside must be positive, not {max_nside}")
        nside = next(n for n in range(highest, 0, -1) if native % n == 0)
    nside = as_divisor(nside, native, "run")
    # The result, one shell in float64, and the table of subpixels.
    gigabytes = 12 * ((4 * len(files) + 8) * nside**2 + 4 * native**2) / 1e9
    require(
        gigabytes <= max_gigabytes,
        f"{len(files)} shells at nside {nside} need {gigabytes:.3g} GB: "
        f"pass a lower nside, or raise max_gigabytes from {max_gigabytes}",
    )

    subpixels = list_subpixels(native, nside)
    delta = np.empty((len(files), 12 * nside**2), np.float32)
    for shell, file in zip(delta, files, strict=True):
        shell[:] = _overdensity(file, subpixels)
    return Shells(delta, z_edges, cosmology, native)


def _open_counts(file: Path) -> np.ndarray:
    """Map a shell into memory, which checks its header against its size and reads nothing."""
    try:
        counts = np.lib.format.open_memmap(file, mode="r")
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{file} is truncated or is not a .npy array: {error}") from error
    nside = math.isqrt(counts.size // 12)
    require(
        counts.shape == (12 * nside**2,) and 1 <= nside <= LARGEST_NSIDE,
        f"{file} has shape {counts.shape}, not a HEALPix map's at nside 1 to {LARGEST_NSIDE}",
    )
    require(counts.dtype.kind in "iuf", f"{file} holds {counts.dtype}, not particle counts")
    return counts


def _shared_nside(files: list[Path]) -> int:
    """Check every file before any is read."""
    sizes = [_open_counts(file).size for file in files]
    usual = max(sizes, key=sizes.count)
    for file, size in zip(files, sizes, strict=True):
        require(size == usual, f"{file} has {size} pixels, but other shells have {usual}")
    return math.isqrt(usual // 12)


def _overdensity(file: Path, subpixels: list[np.ndarray] | None) -> np.ndarray:
    counts = _open_counts(file)
    require(counts.min() >= 0, f"{file} holds negative or NaN values, so not particle counts")
    density = sum_subpixels(counts, subpixels)
    mean = density.mean()
    require(0 < mean < math.inf, f"{file} has a mean count of {mean:g}, so no overdensity")
    density -= mean
    density /= mean
    return density
