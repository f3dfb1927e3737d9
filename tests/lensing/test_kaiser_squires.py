import healpy as hp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import treecorr
from jax.test_util import check_grads

import jaxlens as jl
from benchmarks.harness import peak_error
from benchmarks.reference import harmonic as reference

THETA, PHI = hp.pix2ang(8, np.arange(768))
P2 = (3 * np.cos(THETA) ** 2 - 1) / 2


@pytest.fixture(scope="module")
def sky():
    return jl.Sphere(8)


def test_quadrupole_in_closed_form(sky):
    gamma = -(np.sin(THETA) ** 2) / 2 + 0j
    np.testing.assert_allclose(
        jl.shear_from_convergence(1 + np.cos(THETA) + P2, sky), gamma, atol=1e-5
    )
    np.testing.assert_allclose(jl.convergence_from_shear(gamma, sky), P2, atol=1e-5)


def test_a_mass_peak_has_positive_tangential_shear_in_treecorr(sky):
    kappa = np.exp((np.sin(THETA) * np.cos(PHI - 1) - 1) / 0.09)
    gamma = np.asarray(jl.shear_from_convergence(kappa, sky))
    units = {"ra_units": "rad", "dec_units": "rad"}
    pairs = treecorr.NGCorrelation(min_sep=25, max_sep=40, nbins=1, sep_units="deg", brute=True)
    for g, expected in ((-gamma.conj(), 0.254), (gamma, 0.002), (gamma.conj(), -0.254)):
        sources = treecorr.Catalog(ra=PHI, dec=np.pi / 2 - THETA, g1=g.real, g2=g.imag, **units)
        pairs.process(treecorr.Catalog(ra=[1.0], dec=[0.0], **units), sources)
        np.testing.assert_allclose(pairs.xi, expected, atol=1e-3)


def test_low_multipoles_lose_their_share_of_power(sky):
    cos = np.cos(THETA)
    np.testing.assert_allclose(jl.shear_from_convergence(1 + cos, sky), 0, atol=1e-5)
    kappa = P2 + cos**3
    gamma = np.asarray(jl.shear_from_convergence(kappa, sky))
    tt, ee, *_ = hp.anafast(np.array([kappa, gamma.real, gamma.imag]), lmax=16, iter=5)
    np.testing.assert_allclose(ee[2:4] / tt[2:4], [2 / 3, 5 / 6], rtol=1e-4)


@pytest.mark.recipe
def test_single_precision_matches_double_at_nside_64():
    g1, g2 = np.random.default_rng(4).normal(size=(2, 12 * 64**2))
    _, *modes = hp.map2alm([g1, g1, g2], 128, iter=0)
    factor = reference.shear_factor(128)
    e, b = hp.alm2map(modes / np.where(factor > 0, factor, np.inf), 64, pol=False)
    kappa = jl.convergence_from_shear(np.complex64(g1 + 1j * g2), jl.Sphere(64), iterations=0)
    assert kappa.dtype == np.complex64
    assert peak_error(kappa, e + 1j * b) < 1e-5


def test_sphere_matches_direct_sums(sky):
    kappa = np.random.default_rng(0).normal(size=768)
    expected = reference.sphere_shear(kappa, 8, 16)
    assert peak_error(jl.shear_from_convergence(kappa, sky, iterations=0), expected) < 1e-5


def test_turning_shear_by_45_degrees_turns_e_into_b(sky):
    gamma = -1j * np.sin(THETA) ** 2 / 2
    np.testing.assert_allclose(jl.convergence_from_shear(gamma, sky), 1j * P2, atol=1e-5)
    np.testing.assert_allclose(jl.shear_from_convergence(1j * P2, sky), gamma, atol=1e-5)


@pytest.mark.parametrize("shape", [(8, 8), (7, 10), (6, 9)])
def test_patch_matches_the_papers_equation(shape):
    real, imaginary = np.random.default_rng(1).normal(size=(2, 3, *shape))
    patch, field = jl.Patch(shape, 3.0), real + 1j * imaginary
    for kappa in (real, field):
        assert (
            peak_error(jl.shear_from_convergence(kappa, patch), reference.patch_shear(kappa)) < 1e-5
        )
    expected = reference.patch_convergence(field)
    assert peak_error(jl.convergence_from_shear(field, patch), expected) < 1e-5


def test_gaussian_lens_on_a_patch_in_closed_form():
    y, x = np.indices((128, 128)) - 64.0
    half_squared = (x**2 + y**2) / 8
    kappa, near = np.exp(-half_squared), (half_squared > 0) & (half_squared < 12)
    gamma = np.asarray(jl.shear_from_convergence(kappa, jl.Patch((128, 128), 1)))[near]
    tangential = (1 - kappa[near]) / half_squared[near] - kappa[near]
    np.testing.assert_allclose(gamma, -tangential * np.exp(2j * np.arctan2(y, x)[near]), atol=1e-4)


def test_masked_inversion_has_a_transpose():
    with jax.enable_x64():
        sky, rng = jl.Sphere(4, dtype="float64"), np.random.default_rng(2)
        x, y = rng.normal(size=(2, 192)) + 1j * rng.normal(size=(2, 192))
        mask = rng.random(192) > 0.3

        def invert(gamma):
            return jl.convergence_from_shear(jnp.where(mask, gamma, 0), sky, iterations=2)

        (transposed,) = jax.linear_transpose(invert, x)(y)
        np.testing.assert_allclose(np.sum(invert(x) * y).real, np.sum(x * transposed).real, 1e-12)


@pytest.mark.parametrize("on_sphere", [True, False])
def test_gradients_under_jit_and_vmap(on_sphere):
    with jax.enable_x64():
        geometry = jl.Sphere(2, dtype="float64") if on_sphere else jl.Patch((4, 6), 1)
        kappa = np.random.default_rng(3).normal(size=(2, *geometry.pixel_shape))

        def reduced(kappa):
            gamma = jl.shear_from_convergence(kappa, geometry, 0)
            return jl.convergence_from_shear(gamma / (5 - kappa), geometry, 0)

        check_grads(jax.jit(jax.vmap(reduced)), (kappa,), order=1)


def test_bad_input_is_named(sky):
    with pytest.raises(ValueError, match="gamma must be complex"):
        jl.convergence_from_shear(P2, sky)
    with pytest.raises(ValueError, match="kappa holds NaN"):
        jl.shear_from_convergence(P2 * np.nan, sky)
    with pytest.raises(ValueError, match=r"kappa has shape \(768,\).*\(4, 4\)"):
        jl.shear_from_convergence(P2, jl.Patch((4, 4), 1))
