import healpy as hp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxlens as jl
from benchmarks.harness import peak_error
from benchmarks.reference import harmonic as reference

PATCH = jl.Patch((12, 15), 6.0)
WIDTHS = (12.2, 6.1, 3.1)
RNG = np.random.default_rng(0)
GAMMA = RNG.normal(size=(2, 12, 15)) + 1j * RNG.normal(size=(2, 12, 15))
WEIGHTS = RNG.random((12, 15)) * (RNG.random((12, 15)) > 0.2)


@pytest.fixture(scope="module")
def sky():
    return jl.Sphere(16)


@pytest.mark.parametrize("mask", [None, WEIGHTS])
def test_patch_matches_numpy(mask):
    expected = reference.patch_smooth(GAMMA, 6.0, WIDTHS, mask)
    assert peak_error(jl.smooth(GAMMA, PATCH, WIDTHS, mask), expected) < 1e-5


@pytest.mark.parametrize("shape", [(5, 301), (229, 256)])
def test_long_sides_in_blocks_keep_the_whole_tail_of_the_gaussian(shape):
    rng, patch = np.random.default_rng(4), jl.Patch(shape, 6.0)
    maps = rng.normal(size=(2, *shape))
    weights = np.where(rng.random(shape) < 0.003, 1e15, 1)
    lags = [np.subtract.outer(np.arange(n), np.arange(n)) for n in shape]

    def convolve(x, width):
        down, across = (np.exp(-0.5 * (lag / width) ** 2) for lag in lags)
        return down @ x @ across

    expected = convolve(maps * weights, 2.4) / convolve(weights, 2.4)
    assert peak_error(jl.smooth(maps, patch, 14.4, weights), expected) < 1e-5


def test_oblong_pixels_are_smoothed_alike_along_both_axes():
    wave = np.cos(2 * np.pi * (np.arange(12)[:, None] / 12 + 2 * np.arange(15) / 15))
    squared = (2 * np.pi) ** 2 * ((1 / 12 / 3) ** 2 + (2 / 15 / 5) ** 2)
    expected = np.exp(-0.5 * 4**2 * squared) * wave
    assert peak_error(jl.smooth(wave, jl.Patch((12, 15), (3, 5)), 4), expected) < 1e-5


def test_a_point_spreads_into_a_gaussian_of_the_stated_width():
    point = np.zeros((41, 41))
    point[20, 20] = 1
    squared = np.sum((np.indices((41, 41)) - 20) ** 2, axis=0)
    expected = np.exp(-squared / 18) / (18 * np.pi)
    assert peak_error(jl.smooth(point, jl.Patch((41, 41), 2), 6), expected) < 1e-5


def test_sphere_matches_healpy_for_both_spins(sky):
    t, q, u = np.random.default_rng(1).normal(size=(3, 3072))
    expected = hp.smoothing([t, q, u], sigma=np.radians(5), lmax=32, iter=5)
    assert peak_error(jl.smooth(t, sky, 300), expected[0]) < 1e-5
    assert (
        peak_error(jl.smooth(q + 1j * u, sky, 300, spin=2), expected[1] + 1j * expected[2]) < 1e-5
    )


def test_a_constant_stays_constant_up_to_the_edge_of_a_mask(sky):
    north = hp.pix2vec(16, np.arange(3072))[2] > 0
    sigma = 600 / 2.355
    np.testing.assert_allclose(jl.smooth(np.ones(3072), sky, sigma, north), north, atol=1e-5)
    assert np.min(jl.smooth(north, sky, sigma)[north]) == pytest.approx(0.61, abs=0.01)


def test_one_bad_pixel_on_the_sphere_and_masks_of_any_byte_order(sky):
    clean, mask = np.random.default_rng(1).normal(size=3072), np.arange(3072) != 7
    expected = jl.smooth(clean, sky, 250.0, mask)
    for bad in (0, np.nan, np.inf, hp.UNSEEN, np.float32(hp.UNSEEN), np.ma.masked):
        maps = np.ma.array(clean, copy=True)
        maps[7] = bad
        before = maps.copy()
        for dtype in (">f4", ">f8", ">i4"):
            np.testing.assert_array_equal(jl.smooth(maps, sky, 250.0, mask.astype(dtype)), expected)
        np.testing.assert_array_equal(maps.data, before.data)
        np.testing.assert_array_equal(maps.mask, before.mask)


@pytest.mark.parametrize("bad", [np.nan, np.inf, hp.UNSEEN])
def test_masked_pixels_may_hold_anything(bad):
    def power(maps):
        return jnp.sum(jl.smooth(maps, PATCH, WIDTHS, WEIGHTS) ** 2)

    spoilt = np.where(WEIGHTS > 0, GAMMA.real, bad)
    assert power(spoilt) == power(GAMMA.real)
    np.testing.assert_array_equal(jax.grad(power)(spoilt), jax.grad(power)(GAMMA.real))


def test_gradients_in_the_map_and_the_width():
    with jax.enable_x64():
        smooth = jax.jit(lambda maps, sigma: jl.smooth(maps, PATCH, sigma, WEIGHTS))
        check_grads(smooth, (GAMMA, 7.0), order=1)


def test_bad_traced_values_give_nan():
    assert np.isnan(jax.jit(lambda s: jl.smooth(GAMMA, PATCH, s))(-1.0)).all()
    assert np.isnan(jax.jit(lambda m: jl.smooth(GAMMA, PATCH, 7.0, m))(-WEIGHTS)).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((-1,), "sigma_arcmin"),
        (([],), "sigma_arcmin must be one width"),
        ((1, -WEIGHTS), "mask must be finite"),
        ((1, np.ones((3, 12, 15))), "mask has shape"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        jl.smooth(GAMMA, PATCH, *arguments)


@pytest.mark.parametrize("arguments", [((4,), 1), ((0, 4), 1), ((4, 4), 0), ((4, 4), np.nan)])
def test_bad_patches_raise(arguments):
    with pytest.raises(ValueError, match=r"(shape|pixel_arcmin) must be"):
        jl.Patch(*arguments)


def test_a_weighted_mean_stays_within_the_data_under_a_narrow_kernel():
    weights = np.exp(3 * np.random.default_rng(2).normal(size=(12, 15)))
    smoothed = np.asarray(jl.smooth(GAMMA.real, PATCH, 3.1, weights))
    assert GAMMA.real.min() - 1e-5 < smoothed.min() < smoothed.max() < GAMMA.real.max() + 1e-5


def test_a_kernel_that_rings_through_a_mask_is_refused(sky):
    weights = np.exp(2 * np.random.default_rng(3).normal(size=3072))
    with pytest.raises(ValueError, match="sigma_arcmin is too narrow"):
        jl.smooth(np.ones(3072), sky, 30.0, weights)


def test_a_mask_that_could_belong_to_either_axis_is_refused():
    with pytest.raises(ValueError, match="have every axis of maps"):
        jl.smooth(np.ones((2, 2, 12, 15)), PATCH, 7.0, np.ones((2, 12, 15)))


def test_a_complex_mass_map_is_never_taken_for_shear(sky):
    kappa, cutter = np.ones(3072, complex), jl.PatchCutter(16, PATCH, 0, 0)
    for call in (
        lambda: jl.smooth(kappa, sky, 300),
        lambda: jl.apply_pixel_window(kappa, sky),
        lambda: jl.cut_patches(kappa, cutter),
        lambda: jl.apply_symmetry(GAMMA, 1),
    ):
        with pytest.raises(ValueError, match="pass spin=2 if it is shear"):
            call()
