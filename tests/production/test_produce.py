import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxlens as jl

KEY = jax.random.key(3)
PARAMETERS = {"scale": np.linspace(1, 2, 11, dtype="f4"), "label": np.arange(11, dtype="i4")}


def simulate(key, p):
    x = p["scale"] * jax.random.normal(key, (2, 3))
    return {"x": x, "spectrum": jnp.fft.fft(x), "label": p["label"]}


def scaled(factor, key, p):
    return {"x": simulate(key, p)["x"].at[0, 0].multiply(factor)}


def produce(folder, function=simulate, parameters=PARAMETERS, key=KEY, **options):
    return jl.produce_mocks(key, folder, function, parameters, **{"batch_size": 4} | options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def mocks(tmp_path_factory):
    return produce(tmp_path_factory.mktemp("set"), metadata={"survey": ("mine", 4)})


@pytest.fixture
def copy(mocks, tmp_path):
    return Path(shutil.copytree(mocks.folder, tmp_path / "copy"))


def resume(folder, **options):
    return produce(folder, **{"metadata": {"survey": ["mine", 4]}} | options)


def test_each_row_has_its_own_key_and_parameters(mocks):
    noise = np.stack([jax.random.normal(jax.random.fold_in(KEY, i), (2, 3)) for i in range(11)])
    np.testing.assert_allclose(mocks["x"], PARAMETERS["scale"][:, None, None] * noise, 1e-6)
    np.testing.assert_allclose(mocks["spectrum"], np.fft.fft(mocks["x"][:]), atol=1e-5)
    assert mocks.key == KEY
    assert (mocks.rows, sorted(mocks)) == (11, ["label", "spectrum", "x"])
    assert mocks.metadata == {"survey": ["mine", 4]}
    np.testing.assert_array_equal(mocks.parameters["scale"], PARAMETERS["scale"])


@pytest.mark.parametrize("batch_size", [1, None])
def test_a_mock_does_not_depend_on_the_batch(mocks, batch_size):
    drawn = jl.draw_mocks(KEY, simulate, PARAMETERS, batch_size=batch_size, threads=1)
    for name, column in mocks.items():
        np.testing.assert_array_equal(drawn[name], column)


def test_columns_are_indexed_as_arrays_are(mocks):
    column, rng = mocks["x"], np.random.default_rng(0)
    whole = np.concatenate([np.load(p)["arrays/x"] for p in sorted(mocks.folder.glob("rows*"))])
    indices = [0, -1, slice(2, 9), slice(None, None, -3), slice(4, 4), [], rng.random(11) < 0.5]
    for index in indices + [rng.integers(-11, 11, shape) for shape in (20, (2, 3), ())]:
        np.testing.assert_array_equal(column[index], whole[index], strict=True)
    np.testing.assert_array_equal(column.merged()[[21, 7, 8]], whole.reshape(22, 3)[[21, 7, 8]])
    assert mocks["label"][9] == 9
    assert len({column.digest, column.merged().digest, mocks["spectrum"].digest}) == 3
    for index in (11, [0, -12], (0, 1), 0.5, np.ones(3, bool)):
        with pytest.raises(IndexError):
            column[index]


def test_loaded_inputs_and_later_stages(tmp_path):
    def load(row):
        return np.full(3, row, ">f4")

    stages = (jnp.sum, lambda total: {"total": total})
    made = produce(tmp_path, lambda key, p, x: p * x, np.arange(6) + 0.5, load=load, then=stages)
    np.testing.assert_array_equal(made["total"], 3 * np.arange(6) * (np.arange(6) + 0.5))
    np.testing.assert_array_equal(made.parameters, np.arange(6) + 0.5)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_only_what_is_missing_is_made_again(mocks, copy, batch_size):
    (copy / "rows_00000004_00000008.npz").unlink()
    (copy / f".{'a' * 32}.partial").write_bytes(b"half a file")
    with pytest.raises(ValueError, match="lacks 4 of its 11 mocks, from row 4"):
        jl.MockSet(copy)
    before = {path: path.stat().st_ino for path in copy.glob("*.npz")}
    resumed = resume(copy, batch_size=batch_size)
    np.testing.assert_array_equal(resumed["x"], mocks["x"])
    assert all(path.stat().st_ino == inode for path, inode in before.items())
    assert len(list(copy.iterdir())) == len(before) + 4 // batch_size


def test_files_that_overlap_are_one_set(mocks, copy):
    for name in ("rows_00000000_00000004.npz", "rows_00000008_00000011.npz"):
        (copy / name).unlink()
    np.testing.assert_array_equal(resume(copy, batch_size=3)["x"], mocks["x"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": jax.random.key(4)}, "differs in key:"),
        (
            {"parameters": PARAMETERS | {"scale": PARAMETERS["scale"] + 1e-4}},
            "in parameters/scale:",
        ),
        ({"parameters": jax.tree.map(lambda x: x[:8], PARAMETERS)}, "parameters/label"),
        ({"metadata": {}}, "user.survey"),
        ({"function": Partial(scaled, 1.0)}, "label, spectrum of mock 0 cannot be repeated"),
    ],
)
def test_another_set_never_joins_an_old_one(copy, change, message):
    before = contents(copy)
    with pytest.raises(FileExistsError, match=message):
        resume(copy, **change)
    assert contents(copy) == before


def test_a_small_change_of_the_survey_is_noticed_and_rounding_is_not(tmp_path):
    produce(tmp_path, Partial(scaled, 1.0))
    assert produce(tmp_path, Partial(scaled, 1.00001)).rows == 11
    with pytest.raises(FileExistsError, match="simulated differently"):
        produce(tmp_path, Partial(scaled, 1.005))


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(FileExistsError, match="not empty"):
        produce(tmp_path)
    assert contents(tmp_path) == {"thesis.tex": b"mine"}


def test_damage_names_the_file(mocks, copy):
    path = copy / "rows_00000004_00000008.npz"
    data = bytearray(path.read_bytes())
    data[data.index(mocks["x"][5].tobytes())] ^= 1
    path.write_bytes(data)
    column = jl.MockSet(copy)["x"]
    np.testing.assert_array_equal(column[:4], mocks["x"][:4])
    with pytest.raises(ValueError, match=f"{path.name} is truncated, damaged"):
        column[7]
    path.write_bytes(data[:300])
    with pytest.raises(ValueError, match=f"{path.name} is truncated, damaged"):
        jl.MockSet(copy)["x"]


def test_a_failed_mock_names_its_row(tmp_path):
    def root(key, p):
        return {"root": jnp.sqrt(p)}

    parameters = np.array([1.0, 4, 9, 16, 25, -1])
    with pytest.raises(ValueError, match="'root' is not finite in mock 5"):
        produce(tmp_path, root, parameters)
    stored = produce(tmp_path, root, parameters, allow_nan=True)["root"]
    np.testing.assert_array_equal(stored, [1, 2, 3, 4, 5, np.nan])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parameters": {"a": np.ones(3), "b": np.ones(4)}}, "one row for each mock"),
        ({"parameters": np.ones(0)}, "one row for each mock"),
        ({"parameters": ["run_1", "run_2"]}, "must be finite numbers"),
        ({"batch_size": 0}, "batch_size"),
        ({"function": lambda key, p: p["scale"]}, "dict of arrays"),
    ],
)
def test_bad_arguments(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        produce(tmp_path, **options)


def test_a_set_of_version_1_opens():
    stored = jl.MockSet(Path(__file__).parent / "references" / "set_v1")
    assert stored.key == jax.random.key(7)
    assert stored.metadata == {"survey": "squares"}
    np.testing.assert_array_equal(stored.parameters["n"], [1, 2, 3])
    np.testing.assert_array_equal(stored["powers"], [[1, 1], [4, 8], [9, 27]])


@pytest.mark.parametrize("threads", [1, 2])
def test_rows_keep_the_callers_precision(threads):
    with jax.enable_x64(True):
        rows, options = np.arange(7.0), {"batch_size": 2, "threads": threads}
        thirds = jl.draw_mocks(jax.random.key(0), lambda _, x: x + 1 / 3, rows, **options)
    np.testing.assert_array_equal(thirds, rows + 1 / 3)


def test_a_set_too_large_for_its_disk_is_refused_before_any_mock_is_made(tmp_path):
    def huge(key, x):
        return {"x": jax.numpy.full((2**20, 2**20), x)}

    with pytest.raises(OSError, match=r"need 4.4e\+06 GB"):
        jl.produce_mocks(jax.random.key(0), tmp_path, huge, np.ones(1000, np.float32))


def test_a_function_sees_its_present_surroundings():
    def scaled(key, x):
        return factor * x

    for factor in (2.0, 3.0):
        assert jl.draw_mocks(jax.random.key(0), scaled, np.ones(1)) == factor
