"""Time a kernel and its rivals in turn, and print one row for each rival."""

import importlib
import os
import time

import jax
import numpy as np

THREADS = os.cpu_count() or 1


def optional(module):
    """Import a peer, or report it as skipped and return None."""
    try:
        return importlib.import_module(module)
    except ImportError:
        print(f"  {module}: skipped, not installed")
        return None


def timed(call):
    """The result of one call, and its seconds."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - start


def peak_error(actual, expected):
    """The largest difference, as a fraction of the largest expected value."""
    return float(np.max(np.abs(np.asarray(actual) - expected)) / np.max(np.abs(expected)))


def compare(title, ours, rivals, *, error=peak_error, rounds=7, budget_s=20):
    """Print the median time of `ours()` and of each rival, and the error against each.

    The calls take turns, so that a busy machine slows them alike. Rounds stop
    once `budget_s` is spent. The first call of ours includes compilation.
    """
    result, first_s = timed(ours)
    errors = {name: error(result, call()) for name, call in rivals.items()}
    calls = {"jaxlens": ours, **rivals}
    seconds = {name: [] for name in calls}
    start = time.perf_counter()
    for _ in range(rounds):
        for name, call in calls.items():
            seconds[name].append(timed(call)[1])
        if time.perf_counter() - start > budget_s:
            break
    median = {name: float(np.median(values)) for name, values in seconds.items()}
    print(f"{title}: {1e3 * median['jaxlens']:.4g} ms (first call {first_s:.2g} s)")
    for name in rivals:
        print(
            f"  {name:<24}{1e3 * median[name]:>10.4g} ms"
            f"{median[name] / median['jaxlens']:>9.3g}x   difference {errors[name]:.1e}",
            flush=True,
        )
    return median
