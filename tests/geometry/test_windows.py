import chex
import healpy as hp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from benchmarks.reference import patches as reference
from jaxlens.geometry import Patch, Sphere
from jaxlens.geometry.windows import (
    apply_pixel_window,
    healpix_window,
    pixel_window,
    remove_pixel_window,
)

PATCH = Patch((6, 9), 3.0)


@pytest.mark.parametrize("spin", [0, 2])
@pytest.mark.parametrize(("nside", "atol"), [(1, 1e-3), (3, 5e-4)])
def test_window_matches_spectra_of_single_pixels(nside, atol, spin):
    coarse, fine = (reference.healpix_window(nside, 4 * nside, spin, n) for n in (16, 32))
    expected = (4 * fine - coarse) / 3  # Richardson's limit of vanishing subpixels
    actual = healpix_window(nside, np.arange(4 * nside + 1), spin)
    np.testing.assert_allclose(actual[spin:], expected[spin:], atol=atol)


def test_window_of_a_fine_grid_matches_averaged_subpixels():
    # A harmonic of degree ell loses the variance within pixels, 1 - w^2 of the whole.
    nside, ell, factor = 32, 64, 8
    real, imaginary = np.random.default_rng(0).normal(size=(2, 4, hp.Alm.getsize(ell)))
    degree, m = hp.Alm.getlm(ell)
    alms = np.where(m > 0, real + 1j * imaginary, np.sqrt(2) * real) * (degree == ell)
    fine = hp.alm2map(alms, nside * factor, pol=False)
    expected = np.sqrt(np.mean(hp.ud_grade(fine, nside) ** 2) / np.mean(fine**2))
    actual = healpix_window(nside, ell) / healpix_window(nside * factor, ell)
    np.testing.assert_allclose(actual, expected, atol=3e-3)


def test_window_values():
    np.testing.assert_allclose(healpix_window(8, [0, 8, 16]), [1, 0.95, 0.82], atol=0.01)
    ell = np.linspace(0, 300, 901)
    for spin in (0, 2):
        window = np.asarray(healpix_window(8, ell, spin))
        assert window[0] == pytest.approx(1)
        assert window.min() > 0
        assert abs(np.diff(window)).max() < 0.01


def test_healpix_window_transformations():
    window = jax.jit(jax.vmap(chex.assert_max_traces(lambda ell: healpix_window(8, ell), n=1)))
    ell = jnp.array([10.3, 20.7, 90.0])
    np.testing.assert_allclose(window(ell), healpix_window(8, ell), rtol=1e-6)
    assert np.isnan(window(-ell)).all()
    check_grads(lambda ell: healpix_window(8, ell), (ell,), order=1, eps=0.1)


@pytest.mark.parametrize("amplitude", [1, 0.3 + 0.4j])
def test_patch_window_averages_over_square_pixels(amplitude):
    def wave(y, x):
        return amplitude * np.cos(2 * np.pi * (-2 * y / 6 + 3 * x / 9) + 0.3)

    y, x = np.indices(PATCH.shape)
    nodes, weights = np.polynomial.legendre.leggauss(8)
    within = wave(y[..., None, None] + nodes[:, None] / 2, x[..., None, None] + nodes / 2)
    averaged = within @ weights @ weights / 4
    np.testing.assert_allclose(jax.jit(apply_pixel_window)(wave(y, x), PATCH), averaged, atol=1e-5)
    np.testing.assert_allclose(remove_pixel_window(averaged, PATCH), wave(y, x), atol=1e-5)


def test_sphere_window_is_applied_once_and_removed_finitely():
    sky = Sphere(4, spins=(2,))
    degree, m = hp.Alm.getlm(8)
    real, imaginary = np.random.default_rng(0).normal(size=(2, 2, len(m)))
    alm = (real + 1j * imaginary * (m > 0)) * (degree >= 2)
    window = reference.healpix_window(4, 8, 2, factor=16)[degree]
    sharp, blurred = ([1, 1j] @ np.array(hp.alm2map_spin(a, 4, 2, 8)) for a in (alm, alm * window))
    np.testing.assert_allclose(pixel_window(sky, 2)[degree >= 2], window[degree >= 2], atol=2e-3)
    np.testing.assert_allclose(apply_pixel_window(sharp, sky, spin=2), blurred, atol=0.01)
    np.testing.assert_allclose(remove_pixel_window(blurred, sky, spin=2), sharp, atol=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, 1), "nside"),
        ((2.5, 1), "nside"),
        ((8, -1), "ell"),
        ((8, np.nan), "ell"),
        ((8, 1, 1), "spin"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        healpix_window(*arguments)
