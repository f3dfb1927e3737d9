import jax
import numpy as np
import pytest
from jax.test_util import check_grads

from benchmarks.reference import cosmology as reference
from jaxlens.cosmology import Cosmology, comoving_distance, growth_factor, redshift_at_distance

Z = np.array([0, 1e-3, 0.01, 1, 3.6, 1100])
COSMOLOGIES = [
    Cosmology(),
    Cosmology(Omega_m=0.15, w0=-1 / 3),
    Cosmology(Omega_m=0.1, w0=-2),
    Cosmology(Omega_m=1),
]


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 2e-6), ("float64", 1e-6)])
@pytest.mark.parametrize("cosmo", COSMOLOGIES)
def test_distance_and_growth_match_adaptive_integration(cosmo, dtype, rtol):
    with jax.enable_x64(dtype == "float64"):
        chi, growth = comoving_distance(cosmo, Z), growth_factor(cosmo, Z)
    assert chi.dtype == growth.dtype == dtype
    np.testing.assert_allclose(chi, reference.distance(cosmo, Z), rtol=rtol)
    np.testing.assert_allclose(growth, reference.growth(cosmo, Z), rtol=rtol)


def test_one_cosmology_goes_through_jit_scan_and_grad_without_leaks():
    cosmo = Cosmology()
    with jax.checking_leaks():
        chi = jax.jit(comoving_distance)(cosmo, Z)
        _, scanned = jax.lax.scan(lambda c, z: (c, comoving_distance(c, z)), cosmo, Z)
        slope = jax.jit(jax.grad(comoving_distance))(cosmo, 1.0)
    np.testing.assert_allclose(chi[1:4], [2.997250, 29.911648, 2312.680], rtol=1e-6)
    np.testing.assert_allclose(scanned, chi, rtol=1e-6)
    np.testing.assert_allclose(slope.Omega_m, -1372.2, rtol=1e-4)


@pytest.mark.parametrize("cosmo", COSMOLOGIES)
def test_redshift_inverts_distance(cosmo):
    z = redshift_at_distance(cosmo, reference.distance(cosmo, Z))
    np.testing.assert_allclose(z, Z, rtol=5e-5)


def test_gradients():
    @jax.jit
    def background(cosmo, z):
        chi = comoving_distance(cosmo, z) / 3000
        return chi, growth_factor(cosmo, z), redshift_at_distance(cosmo, 1000 * z)

    with jax.enable_x64():
        check_grads(
            background, (jax.tree.map(np.asarray, Cosmology(m_nu=0.06)), Z[1:-1]), 1, eps=1e-6
        )


def test_input_types():
    expected = comoving_distance(Cosmology(), np.arange(6.0))
    for z in (range(6), np.arange(6, dtype=">f8"), np.arange(6, dtype=">i4")):
        np.testing.assert_array_equal(comoving_distance(Cosmology(), z), expected)
    with jax.enable_x64():
        assert comoving_distance(Cosmology(), np.float32(Z)).dtype == "float32"


@pytest.mark.parametrize("function", [comoving_distance, growth_factor, redshift_at_distance])
def test_bad_arguments(function):
    for bad in (-0.1, np.nan):
        with pytest.raises(ValueError, match="must lie between 0"):
            function(Cosmology(), bad)
    assert np.isnan(jax.jit(function)(Cosmology(), -0.1))


def test_no_redshift_beyond_the_horizon():
    with pytest.raises(ValueError, match="horizon"):
        redshift_at_distance(Cosmology(), np.linspace(0, 10_000, 6))
