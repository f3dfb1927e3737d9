"""A finished analysis, applied to the shear of the catalogue that it was trained for."""

import abc
import dataclasses
import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from tqdm.auto import tqdm

from jaxlens import io, plot, storage
from jaxlens._arrays import require
from jaxlens.analyses import report
from jaxlens.analyses.catalogue import require_e_modes, require_same_noise
from jaxlens.analyses.job import RESULTS, Folder, Job
from jaxlens.cosmology import RedshiftDistribution
from jaxlens.inference import ConvergenceError
from jaxlens.validation import assess_typicality

FILE, KIND = "analysis.npz", "analysis"

#: How far a summary may move on another device or release, in its scatter over the tests.
_DRIFT = 0.02


def save_trained(
    job: Job,
    layout: io.CatalogueLayout,
    nz: Any,
    arrays: Mapping[str, Any],
    probe: Mapping[str, Any],
    tests: Mapping[str, Any],
    groups: np.ndarray,
) -> None:
    """Store what `Trained` needs besides the models.

    Args:
        job: The analysis.
        layout: That of its catalogue.
        nz: The redshifts of the bins.
        arrays: The recipe's own, with "variance", that of the noise, and "probe", the shear of
            one mock.
        probe: That mock's summaries, which must be found again wherever the file is loaded.
        tests: Those of the held-out mocks.
        groups: The simulation behind each of those.
    """
    stored = {**arrays, "groups": groups} | {f"nz/{n}": x for n, x in vars(nz).items()}
    stored |= {f"probe/{n}": x for n, x in probe.items()}
    stored |= {f"tests/{n}": x for n, x in tests.items()}
    # As text, because an edge may be infinite.
    metadata = job.settings | {"layout": json.dumps(dataclasses.asdict(layout))}
    storage.save(job.path / FILE, KIND, stored, metadata, overwrite=True)


def recipe_of(folder: str | Path) -> str:
    """The name of the analysis in a folder, if it can be applied to a catalogue."""
    folder = Path(folder)
    require((folder / RESULTS).exists(), f"{folder} holds no finished run of jaxlens")
    require(
        (folder / FILE).exists(),
        f"{folder} was trained without a catalogue's footprint and noise: "
        "run again with [catalogue] in the file of --config",
    )
    return storage.describe(folder / FILE)["metadata"]["analysis"]


class Trained(abc.ABC):
    """The folder of a run whose configuration had a catalogue. Each recipe completes it.

    Attributes:
        geometry: The pixels.
        share: The weight of each.
    """

    geometry: Any
    share: np.ndarray

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.arrays, self.settings, _ = storage.load(self.folder / FILE, KIND)
        self.results = Folder(folder).results()
        self.layout = io.CatalogueLayout(**json.loads(self.settings["layout"]))
        z, weights, cells = (self.arrays[f"nz/{name}"] for name in ("z", "weights", "cells"))
        self.nz = RedshiftDistribution(z, weights, cells=cells)

    def size(self, default: Any) -> Any:
        """The run's `Size`, with a default for any field that was not recorded."""
        stored = self.settings["size"].items()
        return dataclasses.replace(default, **{name: storage.as_tuples(x) for name, x in stored})

    @abc.abstractmethod
    def read(self, files: Sequence[str | Path]) -> io.CatalogueMaps:
        """A catalogue in the pixels of the analysis."""

    @abc.abstractmethod
    def prepare(self, maps: io.CatalogueMaps) -> Array:
        """The shear as it is measured: masked, and without its mean."""

    @abc.abstractmethod
    def summarise(self, gamma: Any) -> dict[str, Any]:
        """The data of each posterior, for one observation."""

    @abc.abstractmethod
    def sample(self, key: Array, name: str, x: np.ndarray) -> dict[str, np.ndarray]:
        """Draw `(sample, parameter)` from one summary's posterior, under "", and any others."""

    @abc.abstractmethod
    def export(self, folder: Path, maps: io.CatalogueMaps) -> None:
        """Write the measurements in other programs' formats."""

    def infer(
        self, key: Array, files: Sequence[str | Path], out: str | Path, *, progress: bool = True
    ) -> dict[str, Any]:
        """Find the posterior of each summary of a catalogue.

        Args:
            key: Draws the samples.
            files: The catalogue, with the layout, footprint and depth of that in the training.
            out: A new or empty folder for the results.
            progress: Whether to show a progress bar.

        Returns:
            The contents of its `results.json`.
        """
        folder, keys = Folder(out), jax.random.split(key)
        storage.require_empty(folder.path)
        self._require_repeatable()
        maps = self.read(files)
        require_same_noise(maps, self.share, self.arrays["variance"])
        require_e_modes(self.prepare(maps), self.share, self.geometry)

        entries: dict[str, Any] = {}
        samples: dict[str, np.ndarray] = {}
        unconverged = []
        observed = self.summarise(maps.gamma).items()
        for name, x in tqdm(observed, "sampling", unit="summary", disable=not progress):
            try:
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always", UserWarning)
                    # Those about the compilation cache say nothing of the posterior.
                    warnings.filterwarnings("ignore", module=r"jax\._src\.compiler")
                    drawn = self.sample(keys[0], name, x)
            except ConvergenceError as error:
                if name == self.results["default"]:
                    raise
                unconverged.append(f"{name} is left out: {error}")
                continue
            samples |= {f"{name}/{part}".rstrip("/"): values for part, values in drawn.items()}
            tests, groups = self.arrays[f"tests/{name}"], self.arrays["groups"]
            typicality = assess_typicality(keys[1], x, tests, groups=groups)
            entries[name] = report.describe_observation(drawn)
            entries[name]["warnings"] = [
                str(w.message) for w in caught if issubclass(w.category, UserWarning)
            ]
            entries[name] |= report.describe_typicality(typicality.p_value, groups)
            entries[name] |= report.held_out_scores(self.results["summaries"][name])
        results = {name: self.results[name] for name in report.SHARED if name in self.results}
        results["caveats"] = self.results.get("caveats", []) + unconverged
        results |= {"summaries": entries, "galaxies": maps.galaxies.tolist()}
        results |= {"catalogue": [Path(file).name for file in files], "trained": self.settings}

        folder.path.mkdir(parents=True, exist_ok=True)
        names = results["parameters"]
        storage.save(folder.path / "samples.npz", "samples", samples, {"parameters": names})
        maps.save(folder.path / "maps.npz")
        self.export(folder.path, maps)
        folder.figure("corner", plot.corner({name: samples[name] for name in entries}, names))
        return folder.conclude(results, key)

    def _require_repeatable(self) -> None:
        for name, x in self.summarise(self.arrays["probe"]).items():
            scatter = self.arrays[f"tests/{name}"].std(0)
            require(
                abs(x - self.arrays[f"probe/{name}"]) <= _DRIFT * scatter + 1e-6 * abs(x),
                f"the summary {name} of a stored mock cannot be repeated: the files in "
                f"{self.folder} do not belong together",
            )
