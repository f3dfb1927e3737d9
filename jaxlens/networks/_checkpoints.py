"""The file that lets a killed training go on.

It is of kind "training_checkpoint". Its arrays are `state/<i>` and `best/<i>`, the leaves of
the latest and of the best `State`; `records`, the fields of `History` for each finished epoch;
`losses`, those of the steps taken since; and `skipped`, the count of steps that were not finite.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxlens import storage
from jaxlens._arrays import require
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

    def open(self, fingerprint: Callable[[], bytes], like: State) -> dict[str, Any] | None:
        """What the training with this fingerprint last saved, if anything."""
        if self.folder is None:
            return None
        folder = Path(self.folder)

        def read() -> dict[str, np.ndarray]:
            folder.mkdir(parents=True, exist_ok=True)
            self.path = folder / f"training-{fingerprint().hex()[:32]}.npz"
            return _read(self.path, like) if self.path.exists() else {}

        arrays = self.team.from_leader(read)
        self.saved_at = time.monotonic()
        if not arrays:
            return None
        states = {name: _as_state(arrays, name, like) for name in ("state", "best")}
        return arrays | self.team.replicate(states)

    def due(self) -> bool:
        """Whether this process should save now."""
        return self.path is not None and time.monotonic() - self.saved_at >= self.seconds

    def save(self, state: State, best: State, **progress: Any) -> None:
        """Replace the file in one step."""
        if self.path is not None:
            arrays = _as_arrays("state", state) | _as_arrays("best", best) | progress
            storage.save(self.path, _KIND, arrays, overwrite=True)
            self.saved_at = time.monotonic()


def _read(path: Path, like: State) -> dict[str, np.ndarray]:
    advice = "Delete it, and that training starts again"
    try:
        arrays = storage.load(path, _KIND).arrays
    except ValueError as error:
        raise ValueError(f"the checkpoint {error}. {advice}") from error
    expected = _as_arrays("state", like) | _as_arrays("best", like)
    require(
        arrays.keys() == expected.keys() | {"records", "losses", "skipped"}
        and all(arrays[name].shape == values.shape for name, values in expected.items()),
        f"the checkpoint {path} is that of another model. {advice}",
    )
    return arrays


def _as_arrays(name: str, state: State) -> dict[str, np.ndarray]:
    leaves = map(to_numpy, jax.tree.leaves(state))
    # Files cannot hold bfloat16, and float32 holds all its values.
    return {
        f"{name}/{i}": a.astype("f4") if a.dtype.kind == "V" else a for i, a in enumerate(leaves)
    }


def _as_state(arrays: dict[str, np.ndarray], name: str, like: State) -> State:
    leaves, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(
        structure,
        [
            from_numpy(arrays[f"{name}/{i}"].astype(to_numpy(a).dtype), a)
            for i, a in enumerate(leaves)
        ],
    )
