from pathlib import Path

import chex
import healpy
import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy.special import j1

from benchmarks.reference import simulate as reference
from jaxlens.cosmology import Cosmology, PowerTable, shell_spectra
from jaxlens.geometry import Patch, Sphere
from jaxlens.lensing.born import born_convergence
from jaxlens.simulate import (
    draw_lognormal,
    gaussian_shells,
    lognormal_model,
    lognormal_shells,
    lognormal_spectra,
)

REFERENCES = Path(__file__).parents[1] / "cosmology" / "references"
KEY, COSMO, PATCH = jax.random.key(0), Cosmology(), Patch((32, 32), 10.0)
Z_EDGES = np.array([0, 0.05, 0.2, 0.5, 1.0])
PIXEL = PATCH.pixel_area_sr**0.5
ELL = reference.multipoles((32, 32), PIXEL)
POWER_LAW = PowerTable([0.01, 1], [0, 4], [[3e4, 300], [1200, 12]], extrapolate=True)


def limber(ell, z_edges=Z_EDGES, power=POWER_LAW):
    spectra = shell_spectra(COSMO, np.ravel(ell), z_edges, power=power)
    return np.asarray(spectra, float).reshape(-1, *np.shape(ell))


def patch_power(maps):
    return abs(np.fft.rfft2(maps)) ** 2 * (PIXEL / 32) ** 2


def test_patch_matches_numpy_pixel_by_pixel():
    spectra = limber(np.maximum(ELL, ELL[0, 1] / 2 - 0.5))
    noise = np.asarray(jax.random.normal(KEY, (4, 32, 32)), float)
    shift = np.array([1, 0.9, 0.8, 0.7])
    delta = lognormal_shells(KEY, COSMO, Z_EDGES, PATCH, power=POWER_LAW, shift=shift)
    expected = reference.lognormal(noise, spectra, shift, PIXEL)
    np.testing.assert_allclose(delta, expected, rtol=1e-4, atol=1e-4)
    gaussian = gaussian_shells(KEY, COSMO, Z_EDGES, PATCH, power=POWER_LAW)
    expected = np.fft.irfft2(np.fft.rfft2(noise) * np.sqrt(spectra)) / PIXEL
    np.testing.assert_allclose(gaussian, expected, atol=1e-4)


def test_measured_spectra_on_a_patch_match_halofit():
    # Nearer shells have tails so heavy that 2,000 draws scatter by over 3%.
    z_edges = 3 * Z_EDGES
    delta = np.asarray(
        draw_lognormal(KEY, lognormal_model(COSMO, z_edges, PATCH), PATCH, (2000,))
    ).swapaxes(0, 1)
    ratio = patch_power(delta).mean(0) / limber(ELL, z_edges, power=None)
    for low in (1, 240, 480):
        np.testing.assert_allclose(ratio[:, (low < ELL) & (low + 240 > ELL)].mean(1), 1, rtol=0.03)
    assert delta.min() >= -1
    np.testing.assert_allclose(delta.mean((0, 2, 3)), 0, atol=0.015)


def test_measured_spectra_on_the_sphere_include_aliasing():
    sky, z_edges = Sphere(8, spins=(0,)), np.array([0, 0.01, 0.02, 0.1, 1.0])
    model = lognormal_model(COSMO, z_edges, sky, power=POWER_LAW)
    assert model.variance[0] > 1
    delta = np.asarray(draw_lognormal(KEY, model, sky, (8000,)), float)
    # healpy's analysis is linear, so one matrix serves every map.
    analysis = np.array([healpy.map2alm(pixel, lmax=16, iter=0) for pixel in np.eye(768)])
    measured = [healpy.alm2cl(np.sqrt(np.mean(abs(d @ analysis) ** 2, 0)) + 0j) for d in delta]
    expected = limber(np.arange(17), z_edges)
    np.testing.assert_allclose(np.array(measured)[:, :12], expected[:, :12], rtol=0.05)
    np.testing.assert_allclose(np.mean(measured / expected, 1), 1, rtol=0.03)
    np.testing.assert_allclose(lognormal_spectra(model, sky), expected, rtol=2e-3)


def test_shift_gives_the_tree_level_skewness_of_a_power_law():
    shift = np.asarray(lognormal_model(COSMO, Z_EDGES, PATCH, power=POWER_LAW).shift)
    # For C = A / ell, the variance in a disc is 8 A / (3 pi^2 R).
    variance = 8 * 1000.5 * limber(1000.0) / (3 * np.pi**1.5 * PIXEL)
    assert shift[0] == 1
    np.testing.assert_allclose((3 / shift + variance / shift**3)[1:], 36 / 7 - 1.5, rtol=0.01)


@pytest.mark.slow
def test_skewness_of_the_convergence_is_that_of_n_body_runs():
    """Theory gives S3 = 75 and an rms of 0.00314, for z = 1 and a radius of 60 arcmin."""
    patch, z_edges = Patch((128, 128), 30.0), np.linspace(0, 1, 6)
    delta = draw_lognormal(KEY, lognormal_model(COSMO, z_edges, patch), patch, (200,))
    kappa = np.asarray(born_convergence(COSMO, delta, z_edges, [1.0]), float)
    x = np.maximum(reference.multipoles((128, 128), 0.5), 1e-9)
    smooth = np.fft.irfft2(np.fft.rfft2(kappa) * 2 * j1(x) / x)
    assert smooth.std() == pytest.approx(0.00314, rel=0.03)
    assert np.mean(smooth**3) / smooth.var() ** 2 == pytest.approx(75, abs=18)


def test_window_filters_the_finished_field():
    window = 0.5 * (np.asarray(PATCH.spectrum_ell) < 500)
    plain, model = (
        lognormal_model(COSMO, Z_EDGES, PATCH, power=POWER_LAW, window=w) for w in (None, window)
    )
    expected = np.fft.irfft2(np.fft.rfft2(draw_lognormal(KEY, plain, PATCH)) * 0.5 * (ELL < 500))
    np.testing.assert_allclose(draw_lognormal(KEY, model, PATCH), expected, atol=1e-5)
    expected = limber(PATCH.spectrum_ell) * window**2
    np.testing.assert_allclose(lognormal_spectra(model, PATCH)[:, 1:], expected[:, 1:], rtol=1e-3)


def test_corners_of_both_priors_map_without_retracing():
    chex.clear_trace_counter()
    models = jax.jit(jax.vmap(chex.assert_max_traces(lognormal_model, 1), (0, None, None)))
    parameters = np.load(REFERENCES / "ccl_power.npz")["parameters"]
    models(Cosmology(*parameters[::-1].T), Z_EDGES, PATCH)
    batch = models(Cosmology(*parameters.T), Z_EDGES, PATCH)
    chex.assert_tree_all_finite(batch)
    first = jax.tree.map(lambda x: x[0], batch)
    chex.assert_trees_all_close(first, lognormal_model(COSMO, Z_EDGES, PATCH), rtol=1e-3)
    with pytest.raises(ValueError, match="vmap"):
        draw_lognormal(KEY, batch, PATCH)
    assert np.isnan(models(Cosmology(*parameters.T), Z_EDGES[::-1], PATCH).shift).all()


@pytest.mark.parametrize(
    ("power", "geometry"),
    [
        (POWER_LAW, lambda: Patch((8, 8), 10.0)),
        pytest.param(None, lambda: Patch((8, 8), 10.0), marks=pytest.mark.slow),
        pytest.param(None, lambda: Sphere(4, spins=(0,), dtype="float64"), marks=pytest.mark.slow),
    ],
)
def test_gradients_with_shells_of_zero_width(power, geometry):
    z_edges = np.array([0, 0, 0.3, 1, 1])
    with jax.enable_x64():
        sky = geometry()
        draw = jax.jit(lambda cosmo: lognormal_shells(KEY, cosmo, z_edges, sky, power=power))
        cosmo = jax.tree.map(np.asarray, Cosmology(m_nu=0.06))
        check_grads(draw, (cosmo,), 1, eps=1e-6)
        delta = np.asarray(draw(cosmo))
    assert delta.dtype == "float64"
    np.testing.assert_array_equal(delta[[0, 3]], 0)


def test_camb_table_sets_the_spectra_and_must_cover_them():
    stored = np.load(REFERENCES / "ccl_limber.npz")
    k, z, power = stored["camb_k"], stored["camb_z"], stored["camb_power"]
    table, z_edges = PowerTable(k, z, power), 2 * Z_EDGES
    spectra = lognormal_spectra(lognormal_model(COSMO, z_edges, PATCH, power=table), PATCH)
    expected = limber(PATCH.spectrum_ell, z_edges, table)
    np.testing.assert_allclose(spectra[:, 1:], expected[:, 1:], rtol=0.02)
    with pytest.raises(ValueError, match="range of k"):
        lognormal_model(COSMO, z_edges, PATCH, power=PowerTable(k / 50, z, power))


def test_a_spectrum_that_no_lognormal_field_has_is_refused():
    with pytest.raises(ValueError, match=r"spectrum of shells \[2\]"):
        lognormal_model(COSMO, [0, 0.2, 0.4, 0.40001, 1], PATCH)


def test_bad_arguments():
    for name, value in (("shift", 0), ("shift", [1, 1]), ("window", [1, 1])):
        with pytest.raises(ValueError, match=name):
            lognormal_model(COSMO, Z_EDGES, PATCH, **{name: value})
    with pytest.raises(ValueError, match="model was made for"):
        draw_lognormal(KEY, lognormal_model(COSMO, Z_EDGES, PATCH), Patch((32, 32), 5.0))
