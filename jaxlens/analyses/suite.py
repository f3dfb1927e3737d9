"""A folder of N-body runs, split into those for compressors, posteriors and tests."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Array

from jaxlens import io
from jaxlens._arrays import require
from jaxlens.analyses.config import Runs
from jaxlens.cosmology import Cosmology
from jaxlens.io._files import existing
from jaxlens.networks.data import host_rng
from jaxlens.validation._inputs import FEWEST_SIMULATIONS

PARAMETERS = tuple(field.name for field in dataclasses.fields(Cosmology))

_TEST_SHARE = 0.2
#: The most draws of noise on one sky. More add little to what its cosmic variance allows.
_MOST_DRAWS = 8


class Suite:
    """Runs that share Omega_m and sigma8 are one cosmology, which serves one purpose alone.

    By default a cosmology keeps no more runs than the median one has, so that the hundreds of runs
    at a suite's fiducial point do not dominate the training.

    Args:
        key: Decides the split.
        folder: As for `io.find_runs`.
        options: How to read it.
        limits: The `[low, high]` of some parameters. Runs outside them are left out.

    Attributes:
        runs: Those that are used, cosmology after cosmology.
        names: Their paths within the folder.
        parameters: `(run, parameter)`, in the order of `PARAMETERS`.
        labels: The number of each run's cosmology.
        parts: The indices of the runs for the "compressors", "posteriors" and "tests".
        depth: The redshift that every run reaches.
    """

    def __init__(
        self, key: Array, folder: str | Path, options: Runs, limits: Mapping[str, Sequence[float]]
    ) -> None:
        self.folder, self.options = existing(folder), options
        runs = io.find_runs(self.folder, variant=options.variant, table=options.table)
        table = np.array([[getattr(r.cosmology, n) for n in PARAMETERS] for r in runs], np.float32)
        inside = np.ones(len(runs), bool)
        for name, ends in limits.items():
            (low, high), values = np.array(ends, np.float32), table[:, PARAMETERS.index(name)]
            inside &= (low <= values) & (values <= high)
        points, labels = np.unique(table[inside, :2], axis=0, return_inverse=True)
        require(
            len(points) >= 3 * FEWEST_SIMULATIONS,
            f"{self.folder} has {len(points)} cosmologies{' within [priors]' * bool(limits)}, but "
            f"training and testing need {3 * FEWEST_SIMULATIONS}. With fewer, train on lognormal "
            "mocks and check them on a run with --observe, or see fine_tune_npe",
        )
        most = options.per_cosmology or math.ceil(np.median(np.bincount(labels)))
        order = host_rng(key).permutation(len(points))
        members = [np.flatnonzero(inside)[labels == label][:most] for label in order]
        used = np.concatenate(members)
        self.found, self.runs, self.parameters = len(runs), [runs[i] for i in used], table[used]
        self.names = [str(Path(run.path or "").relative_to(self.folder)) for run in self.runs]
        self.labels = np.repeat(np.arange(len(points)), list(map(len, members)))

        trained = len(points) - max(FEWEST_SIMULATIONS, round(_TEST_SHARE * len(points)))
        parts = np.split(np.arange(len(used)), self.labels.searchsorted([trained // 2, trained]))
        self.parts = dict(zip(("compressors", "posteriors", "tests"), parts, strict=True))

        depths = np.array([run.z_edges[-1] for run in self.runs])
        self.depth = float(depths.min())
        require(
            self.depth >= min(np.median(depths) / 2, 1),
            f"{self.runs[depths.argmin()].path} ends at z = {self.depth:.3g}, but most runs reach "
            f"{np.median(depths):.3g}, and all would be cut there: complete it, or move it away",
        )

    def __getitem__(self, name: str) -> np.ndarray:
        """One parameter of every run; S8 is one too."""
        if name == "S8":
            return self["sigma8"] * np.sqrt(self["Omega_m"] / np.float32(0.3))
        return self.parameters[:, PARAMETERS.index(name)]

    def nside(self, most: int) -> int:
        """The highest power of two, up to `most`, to which every run can be degraded."""
        return math.gcd(2 ** int(math.log2(most)), *(run.native_nside for run in self.runs))

    def draws(self, part: str, wanted: int | float) -> int:
        """The draws of noise on each run of a part that come nearest to so many in all."""
        return int(np.clip(round(wanted / len(self.parts[part])), 1, _MOST_DRAWS))

    def nearest(self, point: Mapping[str, float]) -> int:
        """The held-out run that is most like some parameters."""
        varied = [name for name in point if np.ptp(self[name]) > 0]
        distance = np.sum([((self[n] - point[n]) / self[n].std()) ** 2 for n in varied], axis=0)
        return int(min(self.parts["tests"], key=lambda index: distance[index]))

    def reading(
        self, rows: np.ndarray, nside: int, z_edges: Any, variant: str | None = None
    ) -> dict[str, Any]:
        """The options of `draw_mocks` that give each row the shells of its run."""
        edges = np.asarray(z_edges, float)

        @functools.lru_cache(1)
        def read(index: int) -> np.ndarray:
            run = self.runs[index] if variant is None else self._variant(index, variant)
            return np.asarray(run.read(nside, edges).delta)

        def load(row: int) -> np.ndarray:
            return read(int(rows[row]))

        return {"load": load, "batch_size": 1, "threads": self.options.threads}

    def origins(self, rows: np.ndarray) -> dict[str, list[str]]:
        """The metadata of a set, which name the run of each row."""
        return {"runs": [self.names[index] for index in rows]}

    def other_variant(self, index: int, wanted: str | None, nside: int) -> str | None:
        """The wanted variant, which a run must have; or else its baryonified one, if it has one."""
        try:
            run = self._variant(index, wanted or "baryonified")
            require(run.native_nside % nside == 0, f"{run.path} is too coarse as {run.variant!r}")
            require(run.variant != self.runs[index].variant, "runs.test_variant is runs.variant")
        except ValueError:
            if wanted:
                raise
            return None
        return run.variant

    def _variant(self, index: int, variant: str) -> io.Run:
        path = self.folder / self.names[index]
        return io.open_run(path, variant=variant, table=self.options.table)

    def describe(self, z_max: float, band_limit: Any) -> dict[str, Any]:
        """The entry `runs` of `results.json`, given how far the mocks are those of the runs."""
        first = self.runs[0]
        counts = {name: len(np.unique(self.labels[rows])) for name, rows in self.parts.items()}
        entry: dict[str, Any] = {
            "layout": first.layout,
            "variant": first.variant,
            "cosmologies": counts,
        }
        entry |= {"found": self.found, "used": len(self.runs)}
        return entry | {"z_max": z_max, "band_limit": band_limit}
