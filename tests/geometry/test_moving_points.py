import healpy as hp
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlens as jl
from benchmarks.reference import raytrace as reference
from jaxlens.geometry.double_fourier import both_signs, double_fourier
from jaxlens.geometry.sightlines import Sightlines
from jaxlens.geometry.splines import SplineGrid


# At lmax = 383 the recurrence starts below the range of float32, and runs in several blocks.
@pytest.mark.parametrize(("lmax", "dtype", "bound"), [(383, "f4", 1e-5), (8, "f8", 1e-12)])
def test_the_double_fourier_series_sums_to_healpys_map_and_slope(lmax, dtype, bound):
    rng, m = np.random.default_rng(0), hp.Alm.getlm(lmax)[1]
    alm = rng.normal(size=m.size) + 1j * (m > 0) * rng.normal(size=m.size)
    with jax.enable_x64(dtype == "f8"):
        series = jax.jit(double_fourier, static_argnums=1)(jnp.asarray(alm[None]), lmax)[0]
        series = [np.asarray(both_signs(x, spin)) for spin, x in enumerate(series)]
    theta, phi = hp.pix2ang(4, np.arange(192))
    orders, k = np.arange(lmax + 1)[:, None], np.arange(-lmax, lmax + 1)[:, None]
    along = np.exp(1j * orders * phi) * np.where(orders > 0, 2, 1)
    for ours, expected in zip(series, hp.alm2map_der1(alm, 4)[::2], strict=True):
        actual = (ours @ np.exp(1j * k * theta) * along).sum(0).real
        np.testing.assert_allclose(actual, expected, rtol=0, atol=bound * abs(expected).max())


@pytest.mark.parametrize("order", [2, 4, 6, 8])
def test_splines_keep_a_waves_amplitude_and_alias_as_stated(order):
    points, series = np.random.default_rng(0).uniform(-1, 2, (2, 4000)), np.zeros((1, 9, 17), "c8")
    series[0, 8, 8] = 0.5
    evaluate = jax.jit(lambda series, x: SplineGrid(series, order, half=False)(x / 4, 3 * x / 4))
    actual, wave = np.asarray(evaluate(series, points)[0]), np.cos(16 * np.pi * points[1])
    assert actual @ wave / (wave @ wave) == pytest.approx(1, abs=0.1 * 3.0**-order)
    assert np.std(actual - wave) / np.std(wave) == pytest.approx(3.0**-order, rel=0.25)


@pytest.mark.parametrize("size", [1e-7, 0.3])
def test_moves_keep_their_digits_and_cross_the_poles(size):
    displacement = size * np.random.default_rng(0).normal(size=(2, 192))
    theta, phi = hp.pix2ang(4, np.arange(192))
    displacement[:, 0] = -np.tan(theta[0]), 0.0  # on to the pole
    displacement[:, 1] = -0.5, 0.0  # and over it

    @jax.jit
    def move(sky, displacement):
        lines = Sightlines(sky, jnp.arange(192), "float32")
        return lines.start, *lines.move(displacement)

    start, step, turn = (np.asarray(x, float) for x in move(jl.Sphere(4, spins=()), displacement))
    np.testing.assert_allclose(2 * np.pi * start, [theta, phi], rtol=3e-7)
    home, end = reference.bases(theta, phi), reference.bases(*([theta, phi] + 2 * np.pi * step))
    direction = home[0] + np.einsum("in,ixn->xn", displacement, home[1:])
    direction /= np.linalg.norm(direction, axis=0)
    assert np.all(abs(end[0] - direction) < 2e-6 * np.hypot(*displacement))
    back = np.einsum("ixn,xn->in", reference.carried(home, direction)[1:], end[1])
    np.testing.assert_allclose(turn, back, atol=2e-6)


def test_the_splines_own_derivative_can_be_differentiated_again():
    def loss(x):
        grid = SplineGrid(x[:30].reshape(2, 3, 5) * (1 + 0.5j), 4, half=False)
        return (grid(x[30:].reshape(2, 4)) ** 2).sum()

    (x, v), step = np.random.default_rng(0).normal(size=(2, 38)), 1e-7
    with jax.enable_x64():
        derivatives = jax.jit(lambda x: jax.jvp(jax.value_and_grad(loss), (x,), (v,)))
        below, above = (np.append(*derivatives(x + h * v)[0]) for h in (-step, step))
        actual = np.append(*derivatives(x)[1])
    np.testing.assert_allclose(actual, (above - below) / (2 * step), 1e-5, 1e-5)
