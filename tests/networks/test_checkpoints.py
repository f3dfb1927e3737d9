from concurrent.futures import ThreadPoolExecutor
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxlens import storage
from jaxlens.networks import RowSubset, _feed, initialise, initialise_ensemble, train

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = RNG.normal(size=(56, 3)).astype(np.float32)
Y = X @ np.float32([1, -2, 0.5])
DATA, VALIDATION = (X[:40], Y[:40]), (X[40:], Y[40:] / 3)
LINE = {"in_features": 3, "out_features": 1}


class Stateful(nnx.Module):
    """Has running statistics and a random stream, which must be saved too."""

    def __init__(self, *, rngs):
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
        self.drop, self.line = nnx.Dropout(0.2, rngs=rngs), nnx.Linear(**LINE, rngs=rngs)

    def __call__(self, x):
        return self.line(self.drop(self.norm(x)))


def line(key=KEY):
    return initialise(key, nnx.Linear, **LINE)


def error(model, batch, key, noise):
    x, y = batch
    return jnp.mean((model(x + noise * jax.random.normal(key, x.shape))[:, 0] - y) ** 2)


def fit(key=KEY, build=line, loss=error, data=DATA, validation=VALIDATION, **options):
    defaults = {"batch_size": 8, "learning_rate": 0.1, "max_epochs": 3, "context": np.float32(0.1)}
    model = build()
    history = train(key, model, loss, data, validation, **defaults | options)
    return storage.module_arrays(model), history


def test_a_stop_after_any_step_changes_no_bit(interrupted, monkeypatch):
    monkeypatch.setattr(_feed, "_MOST_BATCHES", 2)
    spoilt = DATA[0], np.where(np.arange(40) == 5, np.nan, DATA[1])
    build = partial(initialise, KEY, Stateful)
    run = partial(fit, build=build, data=spoilt, resident_bytes=0, average_epochs=1)
    with pytest.warns(RuntimeWarning, match="3 training steps were skipped"):
        expected = run()
    with pytest.warns(RuntimeWarning, match="3 training steps were skipped"):
        actual, saves = interrupted(run, after=range(1, 10))
    assert saves == 9
    chex.assert_trees_all_equal(actual, expected)


def test_members_resume_with_their_own_rates_and_stops(interrupted):
    build = partial(initialise_ensemble, KEY, 4, nnx.Linear, **LINE)
    run = partial(fit, build=build, stacked=True, max_epochs=30, patience=3, plateau_patience=1)
    expected = run()
    stops = np.isfinite(expected[1].learning_rate).sum(axis=1)
    assert stops.min() < stops.max() < 30
    actual, saves = interrupted(run, after=range(1, stops.max() + 1))
    assert saves == stops.max()
    chex.assert_trees_all_equal(actual, expected)


def test_a_run_may_resume_within_an_epoch_with_more_memory(interrupted, monkeypatch):
    monkeypatch.setattr(_feed, "_MOST_BATCHES", 2)
    limits = iter([0, 1e9])
    actual, _ = interrupted(lambda **options: fit(resident_bytes=next(limits), **options), [4])
    chex.assert_trees_all_equal(actual, fit())


def weighted(weights):
    return lambda model, batch, *rest: error(model, (batch[0] * weights[None], batch[1]), *rest)


def test_no_other_training_is_resumed(tmp_path, recorded, monkeypatch):
    nudged = np.where(np.arange(40) == 39, np.nextafter(DATA[1], np.inf), DATA[1])
    named, other = recorded(X), recorded(X[::-1])
    named.digest, other.digest = "one", "another"
    changes = [
        {},
        {"key": jax.random.key(1)},
        {"build": partial(line, jax.random.key(1))},
        {"data": (DATA[0], nudged)},
        {"data": (recorded(DATA[0][::-1]), DATA[1])},
        {"data": (recorded(-DATA[0]), DATA[1])},
        {"data": (RowSubset(named, slice(40)), DATA[1])},
        {"data": (RowSubset(named, slice(1, 41)), DATA[1])},
        {"data": (RowSubset(other, slice(40)), DATA[1])},
        {"validation": (X[40:], Y[40:])},
        {"context": np.float32(0.2)},
        {"learning_rate": 0.2},
        {"max_epochs": 2},
        {"schedule": "cosine"},
        {"patience": None},
        {"loss": weighted(np.float32([1, 1, 2]))},
        {"loss": weighted(np.float32([1, 1, 3]))},
        {"validation_loss": lambda *arguments: -error(*arguments)},
    ]
    for count, change in enumerate(changes, 1):
        chex.assert_trees_all_equal(fit(checkpoint=tmp_path, **change), fit(**change))
        assert len(list(tmp_path.iterdir())) == count
    monkeypatch.setattr(storage, "release", lambda: "99")
    fit(checkpoint=tmp_path)
    assert len(list(tmp_path.iterdir())) == len(changes) + 1


def test_a_finished_training_returns_without_reading_a_named_set(interrupted, recorded):
    x = recorded(DATA[0])
    x.digest = "contents"
    first, _ = interrupted(partial(fit, data=(x, DATA[1])))
    x.reads.clear()
    again, saves = interrupted(partial(fit, data=(x, DATA[1])))
    assert (saves, x.reads) == (0, [])
    chex.assert_trees_all_equal(again, first)


def test_damaged_and_misnamed_files_are_replaced(tmp_path):
    expected = fit(checkpoint=tmp_path)
    fit(jax.random.key(1), checkpoint=tmp_path / "other")
    (path,), (other,) = tmp_path.glob("*.npz"), tmp_path.glob("other/*")
    good = path.read_bytes()
    kernel = expected[0]["kernel"].tobytes()
    for contents in (b"", good[:-100], good.replace(kernel, kernel[::-1]), other.read_bytes()):
        path.write_bytes(contents)
        with pytest.warns(RuntimeWarning, match=f"starting again.*{path.name}"):
            chex.assert_trees_all_equal(fit(checkpoint=tmp_path), expected)
        assert path.read_bytes() == good


def test_threads_share_a_folder_even_for_one_training(tmp_path):
    keys = [jax.random.key(seed % 3) for seed in range(6)]
    run = partial(fit, checkpoint=tmp_path / "new" / "folder", checkpoint_seconds=0)
    with ThreadPoolExecutor(6) as pool:
        chex.assert_trees_all_equal(list(pool.map(run, keys)), list(map(fit, keys)))
    assert len(list(tmp_path.glob("new/folder/*"))) == 3
