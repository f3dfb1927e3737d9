"""The folder of one analysis, which a killed job resumes and several hosts share."""

import dataclasses
import json
import shutil
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from jaxlens import storage
from jaxlens.analyses.config import Config
from jaxlens.analyses.lightcone import FINE_SHELLS
from jaxlens.analyses.suite import Suite
from jaxlens.io import Shells
from jaxlens.production import MockSet, draw_mocks, produce_mocks

DESCRIPTION, RESULTS = "job.npz", "results.json"


def read_inputs(
    key: Array,
    config: Config,
    size: Any,
    runs: str | Path | None,
    shells: Shells | None,
    limits: Mapping[str, Any] | None = None,
) -> tuple[Any, Suite | None]:
    """The size that a configuration asks for, and the suite of any runs within some limits."""
    config.require_fit(has_runs=runs is not None, has_shells=shells is not None)
    size = config.resize(size, FINE_SHELLS if runs or config.catalogue else 0)
    if runs is None:
        return size, None
    # No stage draws from this key.
    return size, Suite(jax.random.fold_in(key, 2**31), runs, config.runs, limits or {})


def apply_stages(stages: Sequence[Callable], rows: Any) -> Any:
    """Pass each row of some arrays through stages of a set of mocks, in the same programs."""
    indices = np.arange(len(jax.tree.leaves(rows)[0]))
    return draw_mocks(jax.random.key(0), Partial(_row, rows), indices, then=stages)


def _row(rows: Any, key: Array, index: Array) -> Any:
    return jax.tree.map(lambda x: x[index], rows)


class Folder:
    """Writes each result in one step. Until `results.json` exists, the others may be redone."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def figure(self, name: str, figure: Any) -> None:
        """Write `name.png`, on the first process."""
        if jax.process_index() > 0:
            return
        with storage.atomic(self.path / f"{name}.png", overwrite=True) as draft:
            figure.savefig(draft, format="png")

    def text(self, name: str, text: str) -> None:
        """Write a text file."""
        with storage.atomic(self.path / name, overwrite=name != RESULTS) as draft:
            draft.write_text(text + "\n", "utf-8")

    def conclude(self, results: Mapping[str, Any], key: Array) -> dict[str, Any]:
        """Write `results.json`, and return its contents."""
        origin = {"key": jax.random.key_data(key).tolist(), "version": storage.release()}
        self.text(RESULTS, json.dumps({**results, **origin}, indent=2, allow_nan=False))
        return self.results()

    def results(self) -> dict[str, Any]:
        """The contents of `results.json`."""
        return json.loads((self.path / RESULTS).read_text("utf-8"))


class Job(Folder):
    """Starts an analysis in a new or empty folder, or checks that the folder's is the same.

    Every process of `jax.distributed` makes the mocks and trains the compressors. The first
    alone fits the posteriors and writes the results.

    Args:
        out: The folder.
        recipe: The name of the analysis.
        key: That of the whole analysis.
        size: Its `Size`.
        config: Its configuration.
        survey: What was read of the configuration's files: arrays by name, or None.
        source: The runs that it trains on, or the shells that it observes, if any.
        progress: Whether to show progress bars.
    """

    def __init__(
        self,
        out: str | Path,
        recipe: str,
        key: Array,
        size: Any,
        config: Config,
        survey: Mapping[str, Any],
        source: Suite | Shells | None,
        progress: bool,
    ) -> None:
        super().__init__(out)
        self.key, self.progress, self.keeps_mocks = key, progress, isinstance(source, Suite)
        self.leads = jax.process_index() == 0
        # The number of threads changes no result, so it may change between attempts.
        sizes = {name: x for name, x in dataclasses.asdict(size).items() if name != "threads"}
        tables = config.model_dump(exclude_unset=True, exclude={"size": True, "runs": {"threads"}})
        # An infinite edge of a catalogue's bins becomes text.
        tables = json.loads(json.dumps({k: v for k, v in tables.items() if v}), parse_constant=str)
        self.settings = {
            "analysis": recipe,
            "key": jax.random.key_data(key).tolist(),
            "size": sizes,
            "config": tables,
        }
        arrays = {name: np.asarray(x) for name, x in survey.items() if x is not None}
        contents: dict[str, Any] = {}
        if isinstance(source, Suite):
            contents, arrays["cosmologies"] = {"runs": source.names}, source.parameters
        elif source is not None:
            contents = {"observed shells": zlib.crc32(np.ascontiguousarray(source.delta).data)}
        # No mock or compressor depends on these, so a job whose posteriors failed may change them.
        self._lasting = self.settings | {"size": {k: v for k, v in sizes.items() if k != "nle"}}
        storage.claim_folder(self.path / DESCRIPTION, "job", arrays, self._lasting | contents)
        if self.finished and self.results()["size"] != storage.as_json("size", sizes):
            raise FileExistsError(f"{out} holds the results of another size.nle")

    @property
    def finished(self) -> bool:
        """Whether there are results."""
        return (self.path / RESULTS).exists()

    def label(self, text: str) -> bool | str:
        """The `progress` of a stage."""
        return self.progress and self.leads and text

    def mocks(
        self, name: str, key: Array, metadata: Mapping[str, Any] | None = None, **options: Any
    ) -> MockSet:
        """`produce_mocks` in `mocks/name`."""
        folder, label = self.path / "mocks" / name.replace(" ", "_"), self.label(f"mocks: {name}")
        metadata = {**self._lasting, **(metadata or {})}
        return produce_mocks(key, folder, metadata=metadata, progress=label, **options)

    def training(self, name: str, *, shared: bool = False) -> dict[str, Any]:
        """The options of `train` that resume it and, if `shared`, spread it over all devices."""
        devices = jax.devices() if shared and jax.device_count() > 1 else None
        options = {"checkpoint": self.path / "checkpoints", "devices": devices}
        return options | {"progress": self.label(f"training: {name}")}

    def compressor(self, name: str, kind: Any, fit: Callable[[], Any], names: Any) -> Any:
        """Load `name.npz`, after fitting it on every process if it is not there.

        Later mocks are stored compressed, so a compressor is never fitted twice.
        """
        path = self.path / f"{name}.npz"
        if not path.exists():
            fitted = fit()
            if self.leads:
                self.save(name, fitted, names)
        _wait_for(path)
        return kind.load(path)

    def save(self, name: str, model: Any, names: Any) -> None:
        """Write `name.npz`, with the names of the parameters and the settings of the job."""
        metadata = self.settings | {"parameters": list(names)}
        model.save(self.path / f"{name}.npz", overwrite=True, metadata=metadata)

    def finish(self, results: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Write the results and remove what only a resumption needs; or else wait for them."""
        if results is not None:
            self.conclude({**results, **self.settings}, self.key)
            storage.remove_drafts(self.path)
            for name in ["checkpoints"] + ["mocks"] * (not self.keeps_mocks):
                if (self.path / name).exists():
                    shutil.rmtree(self.path / name)
        _wait_for(self.path / RESULTS)
        return self.results()


def _wait_for(path: Path) -> None:
    # A collective would time out.
    while not path.exists():
        time.sleep(1)
