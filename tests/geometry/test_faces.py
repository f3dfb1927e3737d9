import chex
import healpy as hp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from jaxlens.geometry.faces import FacePlan, from_faces, from_ring, to_faces, to_ring

INDEX = np.arange(192)


@pytest.mark.parametrize("nside", [4, 3])
def test_faces_hold_each_pixel_once_beside_its_neighbours(nside):
    index, plan = np.arange(12 * nside**2), FacePlan(nside)
    images = np.asarray(to_faces(index, plan), int)
    np.testing.assert_array_equal(np.sort(images.ravel()), index)
    np.testing.assert_array_equal(from_faces(images, plan), index)
    # healpy lists neighbours clockwise from the south-west.
    steps = [(0, -1), (1, -1), (1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1)]
    shifted = [np.roll(images, (-dy, -dx), (1, 2))[:, 1:-1, 1:-1].ravel() for dy, dx in steps]
    neighbours = hp.get_all_neighbours(nside, images[:, 1:-1, 1:-1].ravel())
    np.testing.assert_array_equal(shifted, neighbours)


def test_faces_are_ranked_by_their_share_of_the_footprint():
    nested = np.zeros((12, 16))
    nested[9, :10], nested[2, :4], nested[4, :2] = 0.1, 1, 50
    mask = hp.reorder(nested.ravel(), n2r=True).astype(">f8")
    assert FacePlan(4, mask).faces.tolist() == [9, 2, 4]
    plan = FacePlan(4, mask, 2)
    np.testing.assert_allclose(plan.sky_fraction, [10 / 192, 4 / 192])
    assert plan.discarded == 2 / 16
    base = hp.ring2nest(4, INDEX) // 16
    np.testing.assert_array_equal(to_faces(base, plan)[:, 1, 2], [9, 2])
    shear = INDEX * np.array([[1j], [2]])
    kept = from_faces(to_faces(shear, plan), plan)
    np.testing.assert_array_equal(kept, shear * np.isin(base, [9, 2]))


def test_des_footprint_needs_three_faces(data_dir):
    mask = hp.read_map(data_dir / "des_y3" / "DESY3_Mask.fits")
    plan = FacePlan(512, mask, 3)
    assert sorted(plan.faces.tolist()) == [4, 8, 11]
    np.testing.assert_allclose(plan.sky_fraction.sum() / (1 - plan.discarded), np.mean(mask > 0))


@pytest.mark.parametrize("label", ["RING", "nested", "NEST "])
def test_either_ordering_gives_the_same_map_with_its_label(label):
    ring, given = (hp.pix2vec(4, INDEX, nest=nest)[2] for nest in (False, label != "RING"))
    np.testing.assert_allclose(to_ring(given, label), ring, atol=1e-7)
    np.testing.assert_allclose(from_ring(ring, label), given, atol=1e-7)
    dipole = hp.map2alm(np.float64(to_ring(given, label)), 8)[1]
    assert dipole == pytest.approx(2.0467, abs=1e-4)


def test_vmap_grad_and_no_retrace():
    @jax.jit
    @chex.assert_max_traces(1)
    def masked(maps, plan):
        return jax.vmap(lambda x: from_faces(to_faces(x, plan) ** 2, plan))(maps)

    maps = jnp.asarray(np.random.default_rng(0).normal(size=(2, 192)))
    for mask in (INDEX < 24, INDEX > 167):
        plan = FacePlan(4, mask)
        np.testing.assert_allclose(masked(maps, plan)[:, mask], np.square(maps)[:, mask])
    check_grads(lambda x: masked(x, plan), (maps,), order=1, eps=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: to_ring(INDEX, "rnig"), "ordering must be"),
        (lambda: to_ring(np.ones(108), "NESTED"), "power of two"),
        (lambda: to_ring(np.ones(100), "RING"), "12 nside"),
        (lambda: to_faces(np.ones(48), FacePlan(4)), "plan has nside 4"),
        (lambda: from_faces(np.ones((3, 4, 4)), FacePlan(4)), "images has shape"),
        (lambda: FacePlan(4, np.ones(48)), "mask has shape"),
        (lambda: FacePlan(4, np.zeros(192)), "zero everywhere"),
        (lambda: FacePlan(4, np.full(192, hp.UNSEEN)), "non-negative"),
        (lambda: FacePlan(4, np.full(192, np.nan)), "finite"),
        (lambda: FacePlan(4, INDEX < 2, 3), "touches only 2"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
