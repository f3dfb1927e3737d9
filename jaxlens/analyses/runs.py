"""What the recipes share: their shells, their loop over mocks, and their folder."""

import dataclasses
import json
import threading
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from tqdm.auto import tqdm

from jaxlens.inference.sampling import in_threads


def shell_edges(count: int, depth: float) -> np.ndarray:
    """Thinner shells nearby keep the spectra of the lowest bin close to Limber's."""
    steps = np.expm1(np.linspace(0, 1, count + 1) ** 1.3 * np.log1p(depth))
    return np.append(steps[:-1], depth)


def stack_batches(
    make: Callable[[np.ndarray], Any],
    count: int,
    batch: int,
    label: str | None,
    *,
    threads: int = 1,
    allocate: Callable[[tuple[int, ...], Any], np.ndarray] = np.empty,
) -> Any:
    """Call `make` on equal batches of the row numbers, and stack its pytrees on the host.

    Args:
        make: Gives arrays whose first axis is that of the row numbers that it is handed.
        count: The number of rows. The last is repeated to fill the last batch.
        batch: Rows in a call.
        label: Names the progress bar; None shows none.
        threads: The most calls at a time. Small maps keep only one core busy.
        allocate: Makes each result, from its shape and type.
    """
    stacked, slots = None, threading.Semaphore(threads)

    def fill(start: int) -> None:
        nonlocal stacked
        rows = np.minimum(np.arange(start, start + batch), count - 1)
        with slots:
            made = jax.device_get(make(rows))
        if start == 0:
            stacked = jax.tree.map(lambda x: allocate((count, *x.shape[1:]), x.dtype), made)
        for whole, part in zip(jax.tree.leaves(stacked), jax.tree.leaves(made), strict=True):
            whole[rows] = part
        bar.update(min(batch, count - start))

    with tqdm(total=count, desc=label, unit="sky", disable=label is None) as bar:
        in_threads(fill, range(0, count, batch))
    return stacked


def empty_folder(out: str | Path) -> Path:
    """Make the folder, and refuse one that holds anything."""
    out = Path(out)
    out.mkdir(parents=True, exist_ok=True)
    if any(out.iterdir()):
        raise FileExistsError(f"{out} is not empty: choose another folder, or clear it")
    return out


def save_results(out: Path, results: dict[str, Any], key: Array, size: Any) -> dict[str, Any]:
    """Write `results.json`, with what is needed to repeat the run, and return its contents."""
    results = results | {
        "size": dataclasses.asdict(size),
        "key": jax.random.key_data(key).tolist(),
        "version": version("jaxlens-wl"),
    }
    (out / "results.json").write_text(json.dumps(results, indent=2, allow_nan=False) + "\n")
    return results
