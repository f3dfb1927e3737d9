import runpy
import threading
from functools import partial
from pathlib import Path

import chex
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxlens import produce_mocks
from jaxlens.networks import Compressor, RowSubset, _feed, initialise, train
from jaxlens.networks.rows import prefetch

FOLDER, KEY, RNG = Path(__file__).parent, jax.random.key(0), np.random.default_rng(0)
FITS = runpy.run_path(str(FOLDER / "scripts" / "fit.py"))["FITS"]
X, Y = RNG.normal(size=(74, 3)).astype(np.float32), RNG.normal(size=74).astype(np.float32)


def error(model, batch, key, context):
    x, y = batch
    return jnp.mean((model(x + 0.1 * jax.random.normal(key, x.shape))[:, 0] - y) ** 2)


def fit(x, y=Y, **options):
    model = initialise(KEY, nnx.Linear, in_features=3, out_features=1)
    sets = [(RowSubset(x, rows), y[rows]) for rows in (slice(64), slice(64, None))]
    return model, train(KEY, model, error, *sets, batch_size=8, max_epochs=3, **options)


@pytest.fixture(autouse=True)
def several_groups_in_an_epoch(monkeypatch):
    monkeypatch.setattr(_feed, "_MOST_BATCHES", 3)


@pytest.fixture(params=["column", "memmap", "hdf5"])
def on_disk(request, tmp_path):
    def store(array):
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        if request.param == "column":
            rows = np.arange(len(array))
            return produce_mocks(KEY, path, keep, rows, load=array.__getitem__, batch_size=32)["x"]
        if request.param == "memmap":
            array.tofile(path)
            return np.memmap(path, array.dtype, "r", shape=array.shape)
        return file.create_dataset(f"x{len(file)}", data=array)

    with h5py.File(tmp_path / "set.h5", "w") as file:
        yield store


def keep(key, row, loaded):
    return {"x": loaded}


def test_training_reads_a_batch_at_a_time(recorded):
    x = recorded(X)
    chex.assert_trees_all_equal(fit(x, resident_bytes=0), fit(X))
    assert x.reads == 3 * (9 * [8] + [2])


def test_a_set_that_fits_is_read_once_and_a_larger_one_is_streamed(recorded):
    for spare, rows in [(0, 64 + 10), (-1, 3 * 64 + 10)]:
        x = recorded(X)
        fit(x, jnp.asarray(Y), resident_bytes=X[:64].nbytes + spare)
        assert sum(x.reads) == rows


def test_files_give_the_bits_that_memory_gives(on_disk):
    x, expected = on_disk(X), fit(X)
    for limit in (0, 1e9):
        chex.assert_trees_all_equal(fit(x, resident_bytes=limit), expected)


def test_a_compressor_is_applied_to_files(on_disk):
    compressor = Compressor.load(FOLDER / "references" / "mlp_compressor_v1.npz")
    example = np.load(FOLDER / "references" / "mlp_compressor_v1_output.npz")["x"]
    x = np.float32(example[0] * RNG.uniform(0.9, 1.1, (70, 1)))
    np.testing.assert_array_equal(compressor.summarise(on_disk(x)), compressor.summarise(x))


@pytest.mark.slow
@pytest.mark.parametrize("name", FITS)
def test_every_fit_streams_from_files_and_resumes(name, on_disk, interrupted):
    streamed, _ = interrupted(partial(FITS[name], on_disk, resident_bytes=0), after=[3])
    chex.assert_trees_all_equal(*map(jax.tree.leaves, (streamed, FITS[name](np.asarray))))


def test_the_reader_keeps_two_ahead_and_its_errors_arrive_in_order():
    started = [threading.Event() for _ in range(9)]

    def read(item):
        started[item].set()
        return 12 // (4 - item)

    items = prefetch(read, range(9))
    assert next(items) == 3
    assert started[2].wait(60)
    assert not started[3].is_set()
    assert [next(items) for _ in range(3)] == [4, 6, 12]
    with pytest.raises(ZeroDivisionError):
        next(items)


def test_the_reader_keeps_the_callers_precision():
    with jax.enable_x64():
        assert next(prefetch(jnp.asarray, [np.zeros(1)])).dtype == np.float64


def test_masked_values_are_refused():
    for limit in (0, 1e9):
        with pytest.raises(ValueError, match="masked values"):
            fit(np.ma.masked_greater(X, 1), resident_bytes=limit)


def test_a_subset_is_indexed_as_numpy_would(recorded):
    rows = RNG.integers(-74, 74, 30)
    subset = RowSubset(recorded(X), rows)
    for index in (3, -1, slice(20, 2, -3), slice(0), [[4, 4], [9, 0]], np.arange(30) % 3 == 0):
        np.testing.assert_array_equal(subset[index], X[rows][index], strict=True)
    np.testing.assert_array_equal(RowSubset(subset, slice(5)), X[rows[:5]])
    for bad in ([74], 3, [0.5], [True, False]):
        with pytest.raises(ValueError, match="rows must"):
            RowSubset(X, bad)
