"""Training at scale: what checkpoints and streaming cost.

The arguments `streaming` and `compressor` measure how time and memory grow with the set instead.
They need Linux, and write 2.3 GB to a temporary folder. The files are then in the page cache, so
the times are those of the software and not of a disk.
"""

import re
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxlens as jl
from benchmarks.harness import compare, peak_error, timed
from jaxlens.networks import RowSubset, _feed, _steps

FEATURES, ROWS, EACH, BATCH = 1024, 50_000, 100, 128
#: On the process's own memory, which the larger set would not fit in.
LIMIT_BYTES = 1_200_000_000


class Network(nnx.Module):
    def __init__(self, *, width, rngs):
        self.first = nnx.Linear(FEATURES, width, rngs=rngs)
        self.last = nnx.Linear(width, 1, rngs=rngs)


def error(model, batch, key, context):
    x, theta = batch
    return jnp.mean((model.last(jax.nn.relu(model.first(x)))[:, 0] - theta) ** 2)


def simulate(key, theta):
    return {"x": theta + jax.random.uniform(key, (EACH, FEATURES), minval=-9, maxval=9)}


def opened(folder):
    mocks = jl.MockSet(folder)
    return mocks["x"].merged(), np.repeat(mocks.parameters, EACH)


def fit(x, theta, width=16, max_epochs=1, **options):
    key, edge = jax.random.key(0), len(theta) * 9 // 10
    model = jl.initialise(key, Network, width=width)
    sets = [(RowSubset(x, rows), theta[rows]) for rows in (slice(edge), slice(edge, None))]
    options |= {"batch_size": BATCH, "max_epochs": max_epochs, "patience": None}
    return jl.train(key, model, error, *sets, **options).validation_loss


def limited_epoch(x, theta):
    resource.setrlimit(resource.RLIMIT_DATA, (LIMIT_BYTES, LIMIT_BYTES))
    fit(x, theta, resident_bytes=0)


def compressor_epoch(x, theta):
    options = {"members": 1, "max_epochs": 1, "resident_bytes": 0}
    jl.fit_mlp_compressor(jax.random.key(0), theta, x, **options)


def measure(work, folder):
    x, theta = opened(folder)
    _, seconds = timed(partial(work, x, theta))
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    return f"  {x.nbytes / 1e9:5.2f} GB of rows: {seconds:5.1f} s, peak RSS {peak / 1e9:.2f} GB"


def growth(title, work, make):
    print(f"{title}, in a new process, with compilation")
    for rows in (ROWS, 10 * ROWS):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            print(pool.submit(measure, work, make(rows)).result(), flush=True)


class Distant:
    """Rows that take 1 ms for each read, as on a network file system."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, rows):
        time.sleep(0.001)
        return self.array[rows]


def overheads(folder):
    column, theta = opened(folder)
    column, theta = RowSubset(column, slice(20_000)), theta[:20_000]
    x, run = column[:], partial(fit, theta=theta, width=256, max_epochs=2)

    def saved(**options):
        with tempfile.TemporaryDirectory() as checkpoint:
            return run(x, checkpoint=checkpoint, **options)

    def without_thread(rows):
        with mock.patch.object(_feed, "prefetch", map):
            return run(rows, resident_bytes=0)

    def without_overlap(rows, descend=_steps.descend):
        with mock.patch.object(_steps, "descend", lambda *a: jax.block_until_ready(descend(*a))):
            return without_thread(rows)

    timing = partial(compare, error=peak_error, rounds=3, budget_s=4)
    saves = {
        "our checkpoints": saved,
        "our checkpoints at each epoch": partial(saved, checkpoint_seconds=0),
    }
    timing("Two epochs of training on 82 MB in memory, 260,000 weights", partial(run, x), saves)
    for name, rows in [("a column", column), ("reads of 1 ms", Distant(x))]:
        rivals = {
            "our loop with no reading thread": partial(without_thread, rows),
            "our loop reading, then computing": partial(without_overlap, rows),
        }
        timing(
            f"Two epochs of training on 82 MB streamed from {name}",
            partial(run, rows, resident_bytes=0),
            rivals,
        )


def main(parts=("overheads",)):
    with tempfile.TemporaryDirectory() as scratch:

        def make(rows):
            theta = np.random.default_rng(0).uniform(-1, 1, rows // EACH).astype(np.float32)
            return jl.produce_mocks(jax.random.key(0), f"{scratch}/{rows}", simulate, theta).folder

        if "streaming" in parts:
            growth(f"One epoch under a limit of {LIMIT_BYTES / 1e9} GB", limited_epoch, make)
        if "compressor" in parts:
            growth("fit_mlp_compressor for one epoch", compressor_epoch, make)
        if "overheads" in parts:
            overheads(make(ROWS))


if __name__ == "__main__":
    main(sys.argv[1:]) if sys.argv[1:] else main()
