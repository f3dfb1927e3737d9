from pathlib import Path

import jax
import numpy as np
import pytest
from jax.test_util import check_grads

from benchmarks.reference import cosmology as reference
from jaxlens.cosmology import (
    Cosmology,
    PowerTable,
    RedshiftDistribution,
    convergence_spectra,
    shell_spectra,
)
from jaxlens.lensing.born import lensing_weights

CCL = np.load(Path(__file__).parent / "references" / "ccl_limber.npz")
ELL, NZ, COSMO = CCL["ell"], RedshiftDistribution(CCL["z"], CCL["nz"]), Cosmology()
CAMB = (CCL["camb_k"], CCL["camb_z"], CCL["camb_power"])


def power_law(k, z):
    return 100 / (k * (1 + z) ** 2)


CORNERS = np.array([0.01, 1.0]), np.array([0.0, 4.0])
POWER_LAW = PowerTable(*CORNERS, power_law(CORNERS[0], CORNERS[1][:, None]), extrapolate=True)


def test_bins_planes_and_shells_match_ccl():
    np.testing.assert_allclose(convergence_spectra(COSMO, ELL, NZ), CCL["bins"], rtol=1e-3)
    planes = convergence_spectra(COSMO, ELL, CCL["z_planes"])
    np.testing.assert_allclose(planes, CCL["planes"], rtol=5e-3)
    np.testing.assert_allclose(shell_spectra(COSMO, ELL, CCL["z_edges"]), CCL["shells"], rtol=0.01)


def test_camb_table_matches_ccl_and_must_cover_the_integral():
    table, ell = PowerTable(*CAMB), ELL[:6]
    actual = convergence_spectra(COSMO, ell, NZ, power=table)
    np.testing.assert_allclose(actual, CCL["camb_bins"][:, :6], rtol=4e-3)
    with pytest.raises(ValueError, match="range of k"):
        convergence_spectra(COSMO, 100 * ell, NZ, power=table)
    with pytest.raises(ValueError, match="redshifts"):
        convergence_spectra(COSMO, ell, NZ.shift(0.5), power=table)
    assert np.isnan(jax.jit(convergence_spectra)(COSMO, 100 * ell, NZ, power=table)).all()


@pytest.mark.parametrize("z_range", [(0, 5), (0.2, 0.8), (0.5, 0.5), (3, 5)])
def test_pair_order_and_redshift_range(z_range):
    planes = np.array([1.0, 0.4, 2.0])
    actual = convergence_spectra(COSMO, ELL, planes, z_range=z_range, power=POWER_LAW)
    expected = 0
    if z_range[0] < min(z_range[1], 2):
        expected = reference.convergence_spectra(COSMO, ELL, planes, np.eye(3), power_law, z_range)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_eight_thick_shells_give_the_convergence_spectrum():
    z_edges = np.array([0, 0.2, 0.4, 0.6, 0.85, 1.15, 1.6, 2.3, 3.6])
    planes = np.array([1.0, 3.6])
    summed = lensing_weights(COSMO, z_edges, planes) ** 2 @ shell_spectra(COSMO, ELL, z_edges)
    np.testing.assert_allclose(summed, convergence_spectra(COSMO, ELL, planes)[::2], rtol=0.04)


@pytest.mark.slow
def test_gradients():
    @jax.jit
    def spectra(cosmo, z, table):
        return (
            1e8 * convergence_spectra(cosmo, ELL, z[1:], z_range=1.01 * z[::2], power=table),
            1e5 * shell_spectra(cosmo, ELL, z, power=table),
        )

    with jax.enable_x64():
        table = PowerTable([0.01, 1], [0.01, 4], [[1e4, 100], [400, 4]], extrapolate=True)
        check_grads(
            spectra,
            (jax.tree.map(np.asarray, Cosmology(m_nu=0.06)), np.array([0.1, 0.5, 1.0]), table),
            1,
            eps=1e-7,
        )


def test_spectra_are_linear_in_a_table_in_both_modes():
    def spectra(amplitude):
        table = PowerTable(*CORNERS, amplitude * POWER_LAW.power, extrapolate=True)
        return convergence_spectra(COSMO, ELL, NZ, power=table).sum()

    modes = jax.jit(lambda x: (*jax.jvp(spectra, (x,), (x,)), jax.grad(spectra)(x)))
    value, *slopes = modes(1.0)
    np.testing.assert_allclose(slopes, value, rtol=1e-5)


def test_bad_arguments():
    with pytest.raises(ValueError, match="ell must lie"):
        convergence_spectra(COSMO, [-1], NZ)
    with pytest.raises(ValueError, match="z_range must never decrease"):
        convergence_spectra(COSMO, ELL, NZ, z_range=(1, 0))
    with pytest.raises(ValueError, match="z_edges must never decrease"):
        shell_spectra(COSMO, ELL, [1, 0])
