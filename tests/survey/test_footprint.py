import chex
import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy import stats

from benchmarks.reference import survey as reference
from jaxlens.geometry import Patch
from jaxlens.survey import random_crop, random_mask

KEY = jax.random.key(0)
PATCH = Patch((24, 40), 6.0)
MAPS = np.arange(2 * 5 * 7).reshape(2, 5, 7)


def test_crops_are_uniform_windows_shared_by_slices():
    crops = np.asarray(random_crop(KEY, np.broadcast_to(MAPS, (300, 4, 2, 5, 7)), (3, 4)))
    corner = crops[..., :1, :1, :1]
    assert np.all(crops - corner == MAPS[:, :3, :4])
    corners, counts = np.unique(corner, return_counts=True)
    np.testing.assert_array_equal(corners, MAPS[0, :3, :4].ravel())
    assert stats.chisquare(counts).pvalue > 0.01
    assert np.mean(corner[:, 0] == corner[:, 1]) < 0.15


def test_crop_of_the_whole_of_one_map():
    np.testing.assert_array_equal(random_crop(KEY, MAPS[0], (5, 7)), MAPS[0])


def test_crop_derivatives():
    check_grads(lambda maps: random_crop(KEY, maps, (3, 4)), (MAPS / 70,), order=1, eps=0.1)


def test_default_masks_hide_a_sixth_evenly():
    hidden = ~np.asarray(random_mask(KEY, PATCH, (500, 4)))
    rng = np.random.default_rng(0)
    radii = np.array([0.03, 0.1]) * (24 * 40) ** 0.5
    expected = [1 - reference.random_mask(rng, (24, 40), 12, radii).mean() for _ in range(300)]
    assert hidden.mean() == pytest.approx(0.16, abs=0.005)
    assert hidden.mean((2, 3)).std() == pytest.approx(np.std(expected), rel=0.15)
    assert abs(hidden.mean((0, 1)) - 0.16).max() < 0.04


def test_one_hole_is_a_disc_of_the_given_radius():
    hidden = ~np.asarray(random_mask(KEY, PATCH, (200,), circles=1, radius_arcmin=(30, 30)))
    assert hidden.sum((1, 2)).mean() == pytest.approx(np.pi * 25, rel=0.01)
    for axis in (1, 2):
        assert set(hidden.any(axis).sum(1)) <= {9, 10}


def test_no_holes():
    assert random_mask(KEY, PATCH, circles=0).all()


def test_vmap_without_retrace():
    def one(key, radii):
        return random_crop(key, MAPS, (3, 4)), random_mask(key, PATCH, radius_arcmin=radii)

    many = jax.jit(jax.vmap(chex.assert_max_traces(one, 1)))
    keys = jax.random.split(KEY)
    for largest in (10.0, 20.0):
        crops, masks = many(keys, np.array([[-1, largest], [5, largest]]))
        chex.assert_trees_all_equal((crops[1], masks[1]), one(keys[1], (5, largest)))
        assert not masks[0].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: random_crop(KEY, MAPS, (6, 4)), "shape must be"),
        (lambda: random_crop(KEY, MAPS, (2.5, 4)), "shape must be"),
        (lambda: random_crop(KEY, np.ones(5), (1, 1)), "maps has shape"),
        (lambda: random_mask(KEY, PATCH, circles=-1), "circles"),
        (lambda: random_mask(KEY, PATCH, radius_arcmin=(9, 3)), "radius_arcmin"),
        (lambda: random_mask(KEY, PATCH, radius_arcmin=3), "radius_arcmin"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
