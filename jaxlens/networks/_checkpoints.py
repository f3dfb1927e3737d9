"""The temporary files that let a killed training go on.

They are no format to keep. Their names depend on the release, so another release never opens
them and starts afresh. `training-<name>.npz` holds `state/<i>` and `best/<i>`, the leaves of the
latest and of the best `State`; `records`, the fields of `History` for each finished epoch;
`losses`, those of the steps taken since; and `skipped`, the count of steps that were not finite.
`start-<name>.npz` holds what a fit measured before its training.
"""

import os
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxlens import storage
from jaxlens._arrays import require
from jaxlens.networks._identity import digest
from jaxlens.networks._steps import State
from jaxlens.networks.devices import Team, from_numpy, to_numpy

_KIND = "training_checkpoint"


class Checkpoint:
    """One training's file in a folder of many. Only the leader of a team touches it."""

    def __init__(self, folder: str | os.PathLike | None, seconds: float | int, team: Team) -> None:
        require(seconds >= 0, f"checkpoint_seconds must be zero or positive, not {seconds}")
        self.folder, self.seconds, self.team = folder, seconds, team
        self.path: Path | None = None
        self.saved_at = time.monotonic()

    def open(self, identity: Callable[[], Any], like: State) -> dict[str, Any] | None:
        """What the training with this identity last saved, if anything."""
        if (folder := self.folder) is None:
            return None

        def read() -> dict[str, np.ndarray]:
            self.path = _path(folder, "training", identity())
            return _read(self.path)

        arrays = self.team.from_leader(read)
        self.saved_at = time.monotonic()
        if not arrays:
            return None
        states = {name: _as_tree(arrays, name, like) for name in ("state", "best")}
        return arrays | self.team.replicate(states)

    def due(self) -> bool:
        """Whether this process should save now."""
        return self.path is not None and time.monotonic() - self.saved_at >= self.seconds

    def save(self, state: State, best: State, **progress: Any) -> None:
        """Replace the file in one step."""
        if self.path is not None:
            _write(self.path, _as_arrays("state", state) | _as_arrays("best", best) | progress)
            self.saved_at = time.monotonic()


def adapt_once(
    modules: tuple[nnx.Module, ...],
    adapt: Callable[[], Any],
    identity: Callable[[], Any],
    training: Mapping[str, Any],
) -> Any:
    """Call `adapt`, which sets the starting point of a fit, in one process and in one run.

    Its last digits depend on the hardware and on the number of threads. Were it repeated, hosts
    would start from different weights, and a job that moved would not know its checkpoint.

    Args:
        modules: What it changes. They end alike in every process and run.
        adapt: Gives an array or None, which is returned.
        identity: Gives a pytree of all that decides the modules and that array.
        training: The options of `train`.
    """
    folder, team = training.get("checkpoint"), Team(training.get("devices"))
    if folder is None and team.alone:
        return adapt()

    def compute() -> dict[str, np.ndarray]:
        arrays = {} if (result := adapt()) is None else {"result": result}
        return arrays | _as_arrays("modules", nnx.state(modules))

    def read() -> dict[str, np.ndarray]:
        if folder is None:
            return compute()
        path = _path(folder, "start", identity())
        return _read(path) or _write(path, compute())

    arrays = team.from_leader(read)
    nnx.update(modules, jax.device_put(_as_tree(arrays, "modules", nnx.state(modules))))
    return arrays.get("result")


def _path(folder: str | os.PathLike, stage: str, identity: Any) -> Path:
    Path(folder).mkdir(parents=True, exist_ok=True)
    return Path(folder) / f"{stage}-{digest([storage.release(), identity]).hex()[:32]}.npz"


def _read(path: Path) -> dict[str, np.ndarray]:
    if not path.exists():
        return {}
    try:
        arrays, metadata, _ = storage.load(path, _KIND)
        require(metadata.get("name") == path.name, f"{path} is that of another training")
    except ValueError as error:
        warnings.warn(f"starting again, because the checkpoint {error}", RuntimeWarning, 2)
        return {}
    return arrays


def _write(path: Path, arrays: dict[str, Any]) -> dict[str, Any]:
    storage.save(path, _KIND, arrays, {"name": path.name}, overwrite=True)
    return arrays


def _as_arrays(name: str, tree: Any) -> dict[str, np.ndarray]:
    leaves = map(to_numpy, jax.tree.leaves(tree))
    # Files cannot hold bfloat16, and float32 holds all its values.
    return {
        f"{name}/{i}": a.astype("f4") if a.dtype.kind == "V" else a for i, a in enumerate(leaves)
    }


def _as_tree(arrays: dict[str, np.ndarray], name: str, like: Any) -> Any:
    def restore(index: int, leaf: Any) -> Any:
        stored, dtype = arrays[f"{name}/{index}"], to_numpy(leaf).dtype
        return from_numpy(stored.astype(dtype) if dtype.kind == "V" else stored, leaf)

    leaves, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(structure, map(restore, range(len(leaves)), leaves))
