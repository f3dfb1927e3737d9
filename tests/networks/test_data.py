import jax
import numpy as np
import pytest

from jaxlens.networks import Standardiser, split_rows
from jaxlens.networks.data import map_batches
from jaxlens.networks.rows import select_rows

NORMAL = np.random.default_rng(0).normal(size=1000)


@pytest.mark.parametrize("seed", range(5))
def test_no_simulation_is_on_both_sides(seed):
    groups = np.tile(list("abcdefghij"), 4)
    training, validation = split_rows(jax.random.key(seed), groups, 0.2)
    assert sorted([*training, *validation]) == list(range(40))
    assert len(validation) == 8
    assert not set(groups[training]) & set(groups[validation])


@pytest.mark.parametrize("groups", [[1, 1, 1], [[1, 2]], [1, 2, np.nan]])
def test_bad_groups_raise(groups):
    with pytest.raises(ValueError, match="groups"):
        split_rows(jax.random.key(0), groups)


def test_constant_and_tiny_features():
    rows = np.float32([0 * NORMAL, 0 * NORMAL + 0.1, 1e-10 * NORMAL]).T
    scaling = Standardiser.fit(rows)
    scaled = np.asarray(scaling(rows))
    assert not scaled[:, :2].any()
    assert scaled[:, 2].std() == pytest.approx(1, abs=1e-5)
    assert scaling([1, 0.1, 0])[0] == 1
    np.testing.assert_allclose(scaling.invert(scaled), rows, rtol=1e-5, atol=1e-16)


def test_outliers_and_rarely_filled_bins():
    first = np.arange(1000) == 0
    rows = np.float32([np.where(first, 1e12, NORMAL), first, 1e25 * NORMAL]).T
    scaled = np.asarray(Standardiser.fit(rows)(rows))
    np.testing.assert_allclose([scaled[1:, 0].std(), *scaled[:, 1:].std(0)], 1, atol=0.02)


def test_bad_rows_raise():
    with pytest.raises(ValueError, match="NaN"):
        Standardiser.fit([[1.0], [np.nan]])
    with pytest.raises(ValueError, match=r"axes \(2,\)"):
        Standardiser.fit(np.eye(2))(np.ones((3, 1)))


def test_large_arrays_are_read_in_pieces(tmp_path):
    array = np.memmap(tmp_path / "rows", ">f4", "w+", shape=(10, 2))
    array[:] = np.arange(20).reshape(10, 2)
    lazy, copied = select_rows((array, np.arange(10)), np.array([1, 4, 7]))
    assert lazy.shape == (3, 2)
    assert not isinstance(lazy, np.ndarray)
    np.testing.assert_array_equal(lazy[np.array([0, 2])], [[2, 3], [14, 15]])
    np.testing.assert_array_equal(copied, [1, 4, 7])
    calls = []
    doubled = map_batches(lambda x, start: calls.append((len(x), start)) or 2 * x, array, 4)
    np.testing.assert_array_equal(doubled, 2 * array)
    assert calls == [(4, 0), (4, 4), (4, 8)]
