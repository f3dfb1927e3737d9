import chex
import healpy as hp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import treecorr
from jax.test_util import check_grads

from benchmarks.harness import peak_error
from benchmarks.reference import summaries as reference
from jaxlens.geometry import Sphere
from jaxlens.summaries import CorrelationPlan, shear_correlation
from jaxlens.summaries._sphere_pair_sums import separations
from jaxlens.survey.des import des_like_mask

NSIDE = 128
NPIX = 12 * NSIDE**2
EDGES = hp.nside2resol(NSIDE, arcmin=True) * np.geomspace(5, 20, 4)
EXACT = {"bin_slop": 0, "angle_slop": 0, "metric": "Arc"}


@pytest.fixture(scope="module")
def plan():
    return CorrelationPlan(Sphere(NSIDE), EDGES)


@pytest.fixture(scope="module")
def mask():
    return des_like_mask(NSIDE)


def noise(seed, shape=(1, NPIX)):
    return np.random.default_rng(seed).normal(size=(*shape, 2)) @ [0.03, 0.03j]


def with_healpy(gamma, plan, weights):
    edges = np.radians(np.asarray(plan.edges_arcmin, float) / 60)
    kernels = reference.sphere_kernels(plan.geometry.lmax, *separations(plan.geometry, edges))
    return reference.healpy_correlation(gamma, weights, kernels)


def test_matches_treecorr_on_the_des_footprint(plan, data_dir):
    mask = hp.ud_grade(hp.read_map(data_dir / "des_y3" / "DESY3_Mask.fits", dtype=float), NSIDE)
    mask = 1.0 * (mask > 0.5)
    signal = reference.band_limited_shear(np.random.default_rng(0), NSIDE, 2 * NSIDE)[None]
    result = shear_correlation(signal, plan, mask)
    expected = reference.treecorr_on_sphere(treecorr, signal, EDGES, mask, **EXACT)
    assert peak_error(result.vector, expected[:2].ravel()) < 0.01
    np.testing.assert_allclose(result.weight, expected[2], rtol=0.015)
    np.testing.assert_allclose(result.separation_arcmin, expected[3], rtol=0.015)


def test_noisy_maps_match_treecorr_within_half_a_sigma(plan, mask):
    weights = mask * np.random.default_rng(1).uniform(0.5, 1.5, NPIX) * (np.arange(NPIX) > 150_000)
    result = shear_correlation(noise(1), plan, weights)
    expected = reference.treecorr_on_sphere(treecorr, noise(1), EDGES, weights, **EXACT)
    sigma = np.sqrt(2 * 0.03**4 / expected[2])
    assert (
        np.mean(((np.array([result.xi_plus, result.xi_minus]) - expected[:2]) / sigma) ** 2) < 0.25
    )


def test_matches_healpy_whatever_masked_pixels_hold(plan, mask):
    result = shear_correlation(np.where(mask, noise(2), np.nan), plan, mask)
    expected = with_healpy(noise(2), plan, mask)
    assert result.xi_plus.dtype == np.float32
    assert peak_error(result.vector, expected.ravel()) < 2e-4


@pytest.mark.parametrize("pixel", [100_000, 180_000])
def test_noise_adds_no_bias_as_no_pixel_pairs_with_itself(plan, pixel):
    gamma = np.zeros((1, NPIX), complex)
    gamma[0, pixel] = 0.6 + 0.8j
    result = shear_correlation(gamma, plan)
    for xi in (result.xi_plus, result.xi_minus):
        np.testing.assert_allclose(xi * result.weight, 0, atol=1e-4)


def test_full_sky_matches_the_closed_form_of_a_quadrupole(plan):
    # kappa = P2 has (2 l + 1) C_EE / 4 pi = 2 / 15, and d^2_22 is the fourth power of a half angle.
    gamma = -0.5 * np.sin(hp.pix2ang(NSIDE, np.arange(NPIX))[0]) ** 2 + 0j
    edges = np.array([600, 1000, 6000, 10800])
    result = shear_correlation(gamma[None], CorrelationPlan(plan.geometry, edges))
    x = np.cos(np.radians(edges / 60))
    np.testing.assert_allclose(result.xi_plus[0], np.diff((1 + x) ** 3) / np.diff(x) / 90, 1e-4)
    np.testing.assert_allclose(result.weight[0], -np.diff(x) * NPIX**2 / 4, rtol=1e-4)


@pytest.mark.parametrize(("radius", "filled"), [(0, 0), (1, 0), (3.9, 1), (6, 2)])
def test_bins_beyond_a_footprint_are_empty(plan, radius, filled):
    weights, centre = np.zeros(NPIX), hp.pix2vec(NSIDE, 70_000)
    weights[hp.query_disc(NSIDE, centre, radius * hp.nside2resol(NSIDE))] = 1
    fields = np.array(jax.tree.leaves(shear_correlation(noise(3), plan, weights)))
    assert fields[..., :filled].all()
    assert not fields[..., filled:].any()


@pytest.mark.parametrize("scale", [2.0**-33, 2.0**39])
def test_scale_of_the_weights_does_not_matter(plan, mask, scale):
    scaled, plain = (shear_correlation(1e-3 * noise(4), plan, mask * x) for x in (scale, 1))
    assert peak_error(scaled.vector, np.asarray(plain.vector)) < 1e-5


def test_unresolved_bins_are_never_silent(plan, mask):
    with pytest.warns(UserWarning, match=r"cannot resolve bins \[0, 2\]"):
        coarse = CorrelationPlan(plan.geometry, [0, 200, 300, 305])
    assert coarse.resolved.tolist() == [False, True, False]
    fields = np.array(jax.tree.leaves(shear_correlation(noise(5), coarse, mask)))
    assert np.isnan(fields[..., [0, 2]]).all()
    assert np.isfinite(fields[..., 1]).all()
    with pytest.raises(ValueError, match=r"must start from 107\.4 arcmin"):
        CorrelationPlan(plan.geometry, [2.5, 25, 250])
    with pytest.raises(ValueError, match="needs both 0 and 2"):
        CorrelationPlan(Sphere(2, spins=(2,)), EDGES)


def test_products_ask_for_full_precision(plan):
    text = jax.jit(shear_correlation).lower(noise(0), plan).as_text()
    assert text.count("dot_general") == text.count("[HIGHEST, HIGHEST]") > 0


@pytest.mark.slow
def test_weights_for_each_bin_match_treecorr(plan, mask):
    gamma = reference.band_limited_shear(np.random.default_rng(6), NSIDE, NSIDE) * np.c_[[1, 0.5]]
    weights = mask * np.array([np.arange(NPIX) < 160_000, 2 * (np.arange(NPIX) > 130_000)])
    result = shear_correlation(gamma, plan, weights)
    expected = reference.treecorr_on_sphere(treecorr, gamma, EDGES, weights, **EXACT)
    assert peak_error(result.vector, expected[:2].ravel()) < 0.01
    np.testing.assert_allclose(result.weight, expected[2], rtol=0.03)


@pytest.mark.slow
def test_vmap_no_retrace_and_derivatives_beside_an_unresolved_bin():
    @jax.jit
    @chex.assert_max_traces(1)
    def measure(gamma, plan, weights):
        result = jax.vmap(shear_correlation, (0, None, None))(gamma, plan, weights)
        return jnp.stack([result.xi_plus, result.xi_minus])[..., 1:]

    gamma, edges = noise(7, (2, 2, 192)), [0, 3600, 6000, 9000]
    weights = np.random.default_rng(7).uniform(0.5, 1.5, 192)
    with jax.enable_x64():
        with pytest.warns(UserWarning, match="cannot resolve"):
            plan = CorrelationPlan(Sphere(4, dtype="float64"), edges)
        for maps in (gamma, gamma[::-1] * 2):
            expected = with_healpy(maps[1], plan, weights)[..., 1:]
            assert peak_error(measure(maps, plan, weights)[:, 1], expected) < 1e-10
        chex.clear_trace_counter()
        check_grads(lambda g, w: measure(g, plan, w), (jnp.array(gamma), jnp.array(weights)), 1)
