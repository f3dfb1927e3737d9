"""Make a set of mocks, in memory or in a folder that a killed job resumes."""

import os
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxlens import storage
from jaxlens._arrays import require
from jaxlens.production import sets
from jaxlens.production.pipeline import Pipeline, as_rows
from jaxlens.production.sets import MockSet

#: Another kind of device may change any value by this share, and a few, such as counts, by more.
_ROUNDING, _FLIPPED = 2e-3, 0.02


def produce_mocks(
    key: Array,
    folder: str | os.PathLike,
    simulate: Callable,
    parameters: Any,
    *,
    load: Callable[[int], Any] | None = None,
    then: Sequence[Callable] = (),
    batch_size: int | None = None,
    devices: Sequence[Any] | None = None,
    threads: int = 2,
    metadata: Mapping[str, Any] | None = None,
    allow_nan: bool = False,
    progress: bool | str = False,
) -> MockSet:
    """Simulate each row of `parameters`, and keep the results in a folder.

    Row i is `simulate(jax.random.fold_in(key, i), parameters[i])`, whatever the batch size and
    the number of devices or hosts: exactly on a CPU, and up to rounding on an accelerator.
    Each batch is written in one step, so the job may be killed at any moment, and the same call
    then makes only what is missing. It first makes one stored batch again, and refuses to go on
    if that differs by more than rounding: a changed survey or function never joins an old set.

    The rows are sharded over the devices. After `jax.distributed.initialize`, every process
    makes the same call, with a folder that all of them see. Each makes its share, and all return
    when the set is whole.

    Args:
        key: Decides every mock.
        folder: A new or empty folder, or that of the same set.
        simulate: A pure function of a key and one row, which gives arrays by name. Bind plans
            with `jax.tree_util.Partial`, or use a method of an `equinox.Module`: a closure's
            arrays are compiled in as constants, anew in every call.
        parameters: An array with one row for each mock, or a dict of them.
        load: Reads what else row i needs, such as its N-body shells. It runs on the host, in
            threads, while other rows are simulated. Its result, of the same shapes for every
            row, is a third argument of `simulate`.
        then: Pure functions that are applied in turn to each result, such as summaries. Each is
            compiled apart, so sets that share a `Partial` compile it once. Only the last result
            is kept.
        batch_size: Rows in a file, and on an accelerator at a time. By default, up to 64 that
            fit in 64 MB, or in a hundredth of an accelerator's memory.
        devices: By default, all.
        threads: Batches in progress on each device. With two, reading and writing overlap with
            the simulation, in twice the memory.
        metadata: JSON values to store, such as the survey's configuration.
        allow_nan: Whether a mock that is not finite is stored. Otherwise it raises.
        progress: Whether to show a progress bar, or its label.

    Raises:
        FileExistsError: The folder holds other files, or another set. Nothing in it is changed.
        OSError: The disk has no room for the missing mocks. None is made.

    Example:
        >>> import tempfile
        >>> def simulate(key, sigma):
        ...     return {"x": sigma * jax.random.normal(key, (3,))}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     mocks = produce_mocks(jax.random.key(0), folder, simulate, np.ones(10))
        ...     mocks["x"].shape, mocks["x"][[7, 2]].shape
        ((10, 3), (2, 3))
    """
    folder = Path(folder)
    pipeline = Pipeline(key, simulate, as_rows(parameters), load, then, batch_size, devices)
    pipeline.parameters = sets.claim(folder, key, pipeline.parameters, metadata or {})
    parts = sets.list_parts(folder)
    if parts:
        _require_repeatable(pipeline, *parts[0])

    def store(rows: range, made: Any) -> None:
        arrays = _named(made)
        if not allow_nan:
            _require_finite(rows, arrays)
        sets.write_part(folder, rows.start, rows.stop, arrays)

    done = sets.covered(parts, pipeline.count)
    if not done.all():
        _require_room(folder, int(np.sum(~done)) * pipeline.row_bytes[-1])
    share = pipeline.batches()[jax.process_index() :: jax.process_count()]
    missing = [rows for rows in share if not done[rows.start : rows.stop].all()]
    pipeline.run(missing, store, threads, progress)
    # A collective would time out, where hosts can finish hours apart.
    while jax.process_count() > 1 and not sets.covered(sets.list_parts(folder), len(done)).all():
        time.sleep(1)
    storage.remove_drafts(folder)
    return MockSet(folder)


def draw_mocks(
    key: Array,
    simulate: Callable,
    parameters: Any,
    *,
    load: Callable[[int], Any] | None = None,
    then: Sequence[Callable] = (),
    batch_size: int | None = None,
    devices: Sequence[Any] | None = None,
    threads: int = 2,
    progress: bool | str = False,
) -> Any:
    """The mocks of `produce_mocks` in memory, as NumPy arrays; the result may be any pytree.

    Each process makes all of them, on its own devices.
    """
    pipeline = Pipeline(key, simulate, as_rows(parameters), load, then, batch_size, devices)
    stacked = None

    def store(rows: range, made: Any) -> None:
        nonlocal stacked
        if rows.start == 0:  # The first batch runs alone.
            stacked = jax.tree.map(
                lambda x: np.empty((pipeline.count, *x.shape[1:]), x.dtype), made
            )
        for whole, part in zip(jax.tree.leaves(stacked), jax.tree.leaves(made), strict=True):
            whole[rows.start : rows.stop] = part

    pipeline.run(pipeline.batches(), store, threads, progress)
    return stacked


def _named(made: Any) -> dict[str, np.ndarray]:
    require(
        isinstance(made, dict) and bool(made) and all(hasattr(x, "shape") for x in made.values()),
        f"a mock must be a dict of arrays, not {jax.tree.structure(made)}",
    )
    return made


def _require_room(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"the mocks that {folder} lacks need {needed / 1e9:.3g} GB, "
            f"but its disk has {free / 1e9:.3g} GB free"
        )


def _require_finite(rows: range, arrays: dict[str, np.ndarray]) -> None:
    for name, values in arrays.items():
        if not (good := np.isfinite(values).reshape(len(rows), -1).all(1)).all():
            raise ValueError(
                f"{name!r} is not finite in mock {rows[good.argmin()]}. Call simulate on that row "
                "outside jit, where a bad value raises with its cause, or pass allow_nan=True"
            )


def _require_repeatable(pipeline: Pipeline, start: int, stop: int, path: Path) -> None:
    rows = range(start, min(stop, start + pipeline.batch_size))
    new = _named(pipeline.make([rows])[0])
    old = {name: values[: len(rows)] for name, values in sets.read_part(path).items()}
    changed = sorted(old.keys() ^ new.keys()) or [n for n in old if not _alike(old[n], new[n])]
    if changed:
        raise FileExistsError(
            f"{path.parent} holds a set that was simulated differently ({', '.join(changed)} of "
            f"mock {start} cannot be repeated): restore the functions and their inputs, or "
            "choose another folder"
        )


def _alike(old: np.ndarray, new: np.ndarray) -> bool:
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return False
    old, new = (np.nan_to_num(x.astype(np.result_type(x, np.float32))) for x in (old, new))
    used = (old != 0) | (new != 0)
    if not used.any():
        return True
    old, new = old[used], new[used]
    # The lower decile stands for the rounding of values that are small by chance.
    allowed = _ROUNDING * np.maximum(abs(old), np.quantile(abs(old), 0.1))
    return bool(np.mean(abs(new - old) > allowed) <= _FLIPPED)
