from pathlib import Path

import chex
import jax
import numpy as np
import pytest

from benchmarks.reference import cosmology as reference
from jaxlens.cosmology import Cosmology, PowerTable, matter_power

CCL = np.load(Path(__file__).parent / "references" / "ccl_power.npz")
K, Z = np.geomspace(1e-4, 1e4, 800), np.array([0, 1, 3.6])


@pytest.mark.parametrize("model", ["linear", "halofit"])
def test_corners_of_both_priors_match_ccl_without_retracing(model):
    @jax.jit
    @jax.vmap
    @chex.assert_max_traces(1)
    def power(cosmo):
        return matter_power(cosmo, CCL["k"], CCL["z"][:, None], linear=model == "linear")

    chex.clear_trace_counter()
    for order in (1, -1):
        actual = power(Cosmology(*CCL["parameters"][::order].T))
        np.testing.assert_allclose(actual, CCL[model][::order], rtol=4e-3)


def test_normalisation_and_halofit_match_fine_quadrature():
    cosmo = Cosmology(Omega_m=0.25, sigma8=0.9, w0=-0.7)
    linear = np.asarray(matter_power(cosmo, K, 0, linear=True), float)
    window = 3 * (np.sin(8 * K) - 8 * K * np.cos(8 * K)) / (8 * K) ** 3
    variance = np.trapezoid(K**3 * linear * window**2, np.log(K)) / (2 * np.pi**2)
    assert variance == pytest.approx(0.81, rel=3e-4)
    expected = reference.halofit(cosmo, K, linear, Z)
    np.testing.assert_allclose(matter_power(cosmo, K, Z[:, None]), expected, rtol=2e-3)


def test_halofit_is_linear_before_anything_collapses():
    z = np.array([[30], [100], [1100]])
    cosmo, k = Cosmology(sigma8=0.4), np.geomspace(1e-8, 1, 800)
    linear = matter_power(cosmo, k, 0, linear=True) * reference.growth(cosmo, z[:, 0])[1] ** 2
    np.testing.assert_allclose(matter_power(cosmo, k, z)[1], linear, rtol=1e-3)


def test_float32_gradients_match_differences_and_are_finite_at_the_extremes():
    k, z = np.array([1e-8, 0.01, 0.3, 10, 1e6]), np.array([[0], [1], [4], [1100]])

    def log_power(parameters):
        return jax.numpy.log(matter_power(Cosmology(*parameters), k, z))

    point = np.array([0.3, 0.8, -0.9, 0.7, 0.047, 0.965])
    values, slopes = jax.jit(lambda x: (log_power(x), jax.jacrev(log_power)(x)))(point)
    assert np.isfinite(values).all()
    assert np.isfinite(slopes).all()
    step = 3e-3 * point * np.random.default_rng(0).normal(size=6)
    difference = (log_power(point + step) - log_power(point - step)) / 2
    np.testing.assert_allclose((np.asarray(slopes) @ step)[:3], difference[:3], atol=5e-5)


def test_bad_arguments():
    with pytest.raises(ValueError, match="k must lie between"):
        matter_power(Cosmology(), -1.0, 0)
    with pytest.raises(ValueError, match=r"z\[:, None\]"):
        matter_power(Cosmology(), K, Z)


def test_table_reproduces_a_power_law_and_extrapolates_only_on_request():
    def law(k, z):
        return 3 * k**-1.5 / (1 + z) ** 2

    nodes = np.array([0.01, 0.03, 1.0])
    arguments = (nodes.astype(">f8"), Z, law(nodes, Z[:, None]))
    table, k, z = PowerTable(*arguments), np.array([0.01, 0.5, 1.0]), np.array([[0.4], [3.6]])
    np.testing.assert_allclose(table(k, z), law(k, z), rtol=1e-5)
    with pytest.raises(ValueError, match="k lies outside"):
        table(2 * k, z)
    assert np.isnan(jax.jit(PowerTable.__call__)(table, 2 * k, z)).all()
    extended = PowerTable(*arguments, extrapolate=True)
    for factor in (0.01, 100):
        np.testing.assert_allclose(extended(factor * k, z), law(factor * k, z), rtol=1e-5)
    with pytest.raises(ValueError, match="redshifts"):
        extended(k, z + 1)


@pytest.mark.parametrize(
    ("k", "z", "power", "message"),
    [
        ([1, 2, 3], [0, 1], np.ones((3, 2)), "shape"),
        ([1, 2], [1, 0], np.ones((2, 2)), "z must increase"),
        ([2, 1], [0, 1], np.ones((2, 2)), "k must increase"),
        ([1, 2], [0, 1], np.eye(2), "power must be positive"),
    ],
)
def test_bad_tables(k, z, power, message):
    with pytest.raises(ValueError, match=message):
        PowerTable(k, z, power)
