import json
import zipfile

import chex
import jax
import numpy as np
import pytest
from flax import nnx

from jaxlens import storage

ARRAYS = {
    "a/b": np.arange(6, dtype=">f8").reshape(2, 3),
    "flags": np.array([True, False]),
    "scalar": np.complex64(1 + 2j),
    "empty": np.zeros((0, 3), np.int16),
    "special": np.float32([np.nan, np.inf]),
}


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "thing.npz"
    storage.save(path, "thing", ARRAYS, {"n": np.int64(3), "shape": (1, 2.5), "name": "κ"})
    return path


class Stack(nnx.Module):
    def __init__(self, widths, *, rngs):
        assert isinstance(widths, tuple)
        self.layers = nnx.List([nnx.Linear(2, n, use_bias=False, rngs=rngs) for n in widths])
        self.dropout = nnx.Dropout(0.5, rngs=rngs)


def test_contents_survive(file):
    stored = storage.load(file, "thing")
    assert stored.metadata == {"n": 3, "shape": [1, 2.5], "name": "κ"}
    assert list(stored.arrays) == list(ARRAYS)
    for name, expected in ARRAYS.items():
        native = np.asarray(expected, expected.dtype.newbyteorder("="))
        np.testing.assert_array_equal(stored.arrays[name], native, strict=True)


def test_numpy_alone_opens_the_documented_layout(file):
    with np.load(file, allow_pickle=False) as archive:
        header = json.loads(archive["header.json"])
        assert archive["arrays/a/b"].dtype.str == "<f8"
    assert (header["format"], header["format_version"], header["kind"]) == ("jaxlens", 1, "thing")


def test_overwriting_must_be_asked_for(file):
    with pytest.raises(FileExistsError, match="overwrite=True"):
        storage.save(file, "other", {})
    storage.save(file, "other", {}, overwrite=True)
    assert storage.load(file, "other").arrays == {}


@pytest.mark.parametrize(
    ("arrays", "metadata"),
    [
        ({"good": np.ones(2), "bad": np.array([{}])}, {}),
        ({"bad": np.ma.masked_equal([1, 2], 1)}, {}),
        ({}, {"bad": np.nan}),
        ({}, {"bad": {1: 2}}),
        ({}, {"bad": print}),
    ],
)
def test_failed_write_changes_nothing(file, arrays, metadata):
    before = file.read_bytes()
    with pytest.raises(ValueError, match="'bad'"):
        storage.save(file, "thing", arrays, metadata, overwrite=True)
    assert file.read_bytes() == before
    assert list(file.parent.iterdir()) == [file]


def test_wrong_kind_and_newer_versions_are_named(file):
    with pytest.raises(ValueError, match="kind 'thing', not 'other'"):
        storage.load(file, "other")
    storage.save(file, "thing", {}, version=2, overwrite=True)
    assert storage.load(file, "thing", version=3).version == 2
    with pytest.raises(ValueError, match=r"newer jaxlens \(thing version 2"):
        storage.load(file, "thing")
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("header.json", '{"format": "jaxlens", "format_version": 2}')
    with pytest.raises(ValueError, match=r"newer jaxlens \(format version 2"):
        storage.load(file, "thing")


def test_damage_is_noticed(file):
    whole = file.read_bytes()
    flipped = whole.replace(np.float64(5).tobytes(), np.float64(6).tobytes())
    for content in [flipped, *(whole[:size] for size in range(0, len(whole), 97))]:
        file.write_bytes(content)
        with pytest.raises(ValueError, match="truncated, damaged"):
            storage.load(file, "thing")
    np.savez(file, a=np.ones(2))
    with pytest.raises(ValueError, match="not a jaxlens file"):
        storage.load(file, "thing")
    with pytest.raises(FileNotFoundError):
        storage.load(file.with_name("absent"), "thing")


def test_module_survives_with_its_random_state(tmp_path):
    model = Stack((2,) * 12, rngs=nnx.Rngs(7))
    storage.save_module(tmp_path / "model", "stack", model, {"widths": (2,) * 12})
    loaded = storage.load_module(tmp_path / "model", "stack", Stack)
    for ours, theirs in zip(loaded.layers, model.layers, strict=True):
        chex.assert_trees_all_equal(ours.kernel[...], theirs.kernel[...])
    keys = [jax.random.key_data(m.dropout.rngs()) for m in (loaded, model)]
    chex.assert_trees_all_equal(*keys)


@pytest.mark.parametrize(("widths", "message"), [((2, 2), "layers/1/kernel"), ((3,), "shape")])
def test_module_of_another_structure_is_refused(widths, message):
    arrays = storage.module_arrays(Stack((2,), rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match=message):
        storage.restore_module(lambda: Stack(widths, rngs=nnx.Rngs(0)), arrays)
