"""Time a kernel and its rivals in turn, print the row and record it."""

import dataclasses
import importlib
import json
import os
import threading
import time

import jax
import numpy as np
import psutil

THREADS = os.cpu_count() or 1
#: If this variable names a file, every row is added to it as one line of JSON.
ROWS_FILE = "JAXLENS_BENCHMARK_ROWS"
#: Rivals whose names start so are our own code, and count as no peer.
OURS = "our "
#: A quicker call is repeated for this long in each of its turns.
TURN_S = 0.03


@dataclasses.dataclass(frozen=True)
class Rival:
    """Another way to do the work of a row."""

    seconds: float
    difference: float | None = None


@dataclasses.dataclass(frozen=True)
class Row:
    """One piece of work. `targets` holds the ratio wanted over rivals, by how their names start."""

    title: str
    seconds: float
    first_s: float | None = None
    plan_s: float | None = None
    peak_mb: float | None = None
    rivals: dict[str, Rival] = dataclasses.field(default_factory=dict)
    targets: dict[str, float] = dataclasses.field(default_factory=dict)


def record(entry):
    """Keep a dictionary for the report, if one is being made."""
    if path := os.environ.get(ROWS_FILE):
        with open(path, "a") as file:
            print(json.dumps(entry), file=file)


def report(row):
    """Print a row and record it."""
    extras = (
        ("plan", row.plan_s, "s"),
        ("first call", row.first_s, "s"),
        ("peak", row.peak_mb, "MB"),
    )
    notes = ", ".join(f"{name} {x:.3g} {unit}" for name, x, unit in extras if x is not None)
    print(f"{row.title}: {1e3 * row.seconds:.4g} ms ({notes})", flush=True)
    for name, rival in row.rivals.items():
        difference = "" if rival.difference is None else f"   difference {rival.difference:.1e}"
        ratio = rival.seconds / row.seconds
        print(f"  {name:<24}{1e3 * rival.seconds:>10.4g} ms{ratio:>9.3g}x{difference}", flush=True)
    record(dataclasses.asdict(row))


def optional(module):
    """Import a peer, or report it as skipped and return None."""
    try:
        return importlib.import_module(module)
    except ImportError:
        print(f"  {module}: skipped, not installed")
        record({"skipped": module})
        return None


def timed(call):
    """The result of one call, and its seconds."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - start


def peak_mb(call):
    """How far this process's resident memory rises in one call, sampled each millisecond."""
    process, done = psutil.Process(), threading.Event()
    levels = [process.memory_info().rss]

    def watch():
        while not done.wait(1e-3):
            levels.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        result = jax.block_until_ready(call())
        levels.append(process.memory_info().rss)
        del result
    finally:
        done.set()
    watcher.join()
    return (max(levels) - levels[0]) / 1e6


def peak_error(actual, expected):
    """The largest difference, as a fraction of the largest expected value."""
    return float(np.max(np.abs(np.asarray(actual) - expected)) / np.max(np.abs(expected)))


def steady(call):
    """The median seconds of calls in a row, for at least `TURN_S`, as in a user's loop."""
    seconds, stop = [], time.perf_counter() + TURN_S
    while not seconds or time.perf_counter() < stop:
        seconds.append(timed(call)[1])
    return np.median(seconds)


def take_turns(calls, rounds, budget_s):
    """The median seconds of each call. They take turns, so a busy machine slows them alike."""
    seconds, start = {name: [] for name in calls}, time.perf_counter()
    for _ in range(rounds):
        for name, call in calls.items():
            seconds[name].append(steady(call))
        if time.perf_counter() - start > budget_s:
            break
    return {name: float(np.median(values)) for name, values in seconds.items()}


def compare(
    title, ours, rivals, *, error=peak_error, rounds=7, budget_s=5, plan_s=None, targets=None
):
    """Report the median time of `ours()` and of each rival, and our difference from each.

    Rounds stop once `budget_s` is spent. The first call of ours includes compilation.
    `error=None` is for rivals that compute something else, such as a gradient's forward pass.
    """
    result, first_s = timed(ours)
    errors = {}
    for name, call in rivals.items():
        theirs = jax.block_until_ready(call())
        errors[name] = error and float(error(result, theirs))
    result = theirs = None
    memory = peak_mb(ours)
    median = take_turns({"jaxlens": ours, **rivals}, rounds, budget_s)
    others = {name: Rival(median[name], errors[name]) for name in rivals}
    report(Row(title, median["jaxlens"], first_s, plan_s, memory, others, targets or {}))
    return median
