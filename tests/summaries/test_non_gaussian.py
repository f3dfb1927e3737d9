"""Moments and wavelet scattering, which share their inputs and their compiled programs."""

import functools

import chex
import healpy as hp
import jax
import numpy as np
import pytest
from jax.test_util import check_grads

from benchmarks.reference import moments as reference
from benchmarks.reference.harmonic import patch_shear
from benchmarks.reference.patches import apply_symmetry
from jaxlens.geometry import Patch, Sphere
from jaxlens.summaries.moments import MomentPlan, map_moments
from jaxlens.summaries.scattering import ScatteringPlan, wavelet_scattering

# Whatever runs on SQUARE has the shape BATCH, and a mask for each sample.
SQUARE, BATCH = Patch((32, 32), 5.0), (64, 2, 32, 32)
ODD = Patch((9, 12), 5.0)
SCALES = np.array([7.0, 12.0])
Y, X = np.indices(SQUARE.shape)
SQUARED_ELL = np.add.outer(*[(2 * np.pi * np.fft.fftfreq(32, 5.0)) ** 2] * 2)  # per arcmin^2
PLANS = {
    map_moments: lambda patch: MomentPlan(patch, SCALES),
    wavelet_scattering: lambda patch: ScatteringPlan(patch, octaves(patch.shape)),
}
both = pytest.mark.parametrize("summary", PLANS)


def octaves(shape):
    return 3 if shape == SQUARE.shape else 2


def draw(seed, *shape):
    return 0.01 * np.random.default_rng(seed).normal(size=(*shape, 2)) @ [1, 1j]


def holes(seed, *shape):
    return np.random.default_rng(seed).random(shape) > 0.2


def weighted_shear():
    """Four samples of three bins, each with its own weights, and NaN where they are zero."""
    gamma = draw(0, 4, 3, *ODD.shape)
    weights = holes(1, *gamma.shape) * np.random.default_rng(2).uniform(100, 900, gamma.shape)
    return np.where(weights > 0, gamma, np.nan), weights


def on_square(summary, gamma, mask=1.0):
    weights = np.broadcast_to(mask, (BATCH[0], 1, *SQUARE.shape))
    return jax.device_get(summary(np.broadcast_to(gamma, BATCH), PLANS[summary](SQUARE), weights))


@functools.cache
def morlets(shape):
    return reference.morlets(shape, octaves(shape))


def expected(summary, maps, weights):
    if summary is map_moments:
        return reference.patch_moments(maps, 5.0, SCALES, weights)
    return reference.patch_scattering(maps, morlets(maps.shape[1:]), weights)


def assert_mean(samples, truth, bias=0.0):
    error = samples.std(0) / np.sqrt(len(samples))
    assert np.all(error < 0.05 * abs(samples).mean(0)) or not np.any(truth)
    assert np.all(abs(samples.mean(0) - truth) < 4 * error + bias * abs(truth))


@both
@pytest.mark.slow
def test_float64_matches_numpy(summary):
    gamma, weights = (x[0] for x in weighted_shear())
    with jax.enable_x64():
        actual = summary(gamma, PLANS[summary](ODD), weights).vector
    # The finest Morlet's aliases end at 1e-7.
    rtol = 1e-10 if summary is map_moments else 1e-6
    np.testing.assert_allclose(actual, expected(summary, gamma, weights), rtol=rtol)


@pytest.mark.slow
def test_real_maps_match_sums_over_pixels():
    kappa, mask = np.exp(50 * draw(3, 2, *ODD.shape).real).astype(">f4"), holes(4, *ODD.shape)
    y, x = np.indices(ODD.shape).reshape(2, -1)
    dy, dx = (y[:, None] - y) % 9, (x[:, None] - x) % 12

    plan = ScatteringPlan(ODD, 2, 6)
    fine, coarse = reference.morlets(ODD.shape, 2, 6)[..., dy, dx]
    seen = mask.ravel()
    first = abs(fine @ (kappa[1] * mask).ravel())[:, seen]
    second = abs(coarse[:, seen][:, :, seen] @ (first - first.mean(1, keepdims=True)).T)
    result = wavelet_scattering(kappa, plan, mask)
    np.testing.assert_allclose(
        [result.s1[1, 0], result.s2[1, 0]], [first.mean(), second.mean()], 1e-5
    )

    # The Gaussian, with its periodic images, is wide enough to be sampled well.
    images = np.indices((4, 4)).reshape(2, -1, 1, 1) - 2
    squared = (dy + 9 * images[0]) ** 2 + (dx + 12 * images[1]) ** 2
    kernel = np.exp(-squared / 8).sum(0) / (8 * np.pi)
    fields = ((kappa * mask).reshape(2, -1) @ kernel)[:, None, seen]
    actual = map_moments(kappa, MomentPlan(ODD, 10), mask).vector
    np.testing.assert_allclose(actual, reference.moments(fields), rtol=1e-4)


@both
def test_coarse_grids_change_little(summary):
    gamma, mask = draw(5, *BATCH), holes(6, 64, 1, 32, 32)
    mask[::2, :, 5:18, 11:] = False
    exact = np.array([expected(summary, *sample) for sample in zip(gamma, mask, strict=True)])
    difference = on_square(summary, gamma, mask).vector - exact
    assert np.all(np.sqrt((difference**2).mean(0)) < 0.2 * exact.std(0))


def test_gaussian_field_has_its_closed_forms():
    spectrum = 1 / (1 + 100 * SQUARED_ELL) * (SQUARED_ELL > 0)
    white = 100 * draw(7, *BATCH).real
    white[:, 1] = 0.8 * white[:, 0] + 0.6 * white[:, 1]
    gamma = patch_shear(np.fft.ifft2(np.fft.fft2(white) * np.sqrt(spectrum)).real)

    moments = on_square(map_moments, gamma)
    variance = np.array([np.mean(spectrum * np.exp(-SQUARED_ELL * s**2)) for s in SCALES])
    assert_mean(moments.second, np.outer([1, 0.8, 1], variance))
    assert_mean(moments.absolute, np.sqrt(2 / np.pi * variance), bias=0.01)
    assert_mean(moments.fourth[:, :, 0], 3 * variance[0] ** 2)
    assert_mean(moments.third, 0.0)

    # The response is a complex Gaussian, and nearly circular.
    power = abs(np.fft.fft2(morlets(SQUARE.shape))) ** 2 * spectrum
    rayleigh = np.sqrt(np.pi / 4 * power.mean((2, 3))).mean(1)
    assert_mean(on_square(wavelet_scattering, gamma).s1, rayleigh, bias=0.02)


def test_wave_and_its_square_have_their_moments():
    phase, squared_ell = 2 * np.pi * (X + 2 * Y) / 32, SQUARED_ELL[2, 1]
    wave = np.cos(phase)
    moments = on_square(map_moments, patch_shear(np.array([wave, wave + 0.4 * wave**2])))
    a, b = np.exp(-squared_ell * SCALES**2 / 2), 0.2 * np.exp(-2 * squared_ell * SCALES**2)
    close = {"rtol": 1e-5, "atol": 1e-6}
    np.testing.assert_allclose(moments.second[0], np.array([a**2, a**2, a**2 + b**2]) / 2, **close)
    np.testing.assert_allclose(moments.third[0], np.outer([0, 1, 2, 3], a**2 * b / 4), **close)
    np.testing.assert_allclose(moments.fourth[0, 0], 3 / 8 * a**4, **close)
    np.testing.assert_allclose(moments.absolute[0, 0], 2 / np.pi * a, rtol=0.01)
    small, large = a[0] ** 2 * b[1] / 4, a[0] * b[0] * a[1] / 4
    squeezed = np.outer([0, 1, 2], [large, large]) + np.array([[0, small]])
    np.testing.assert_allclose(moments.squeezed[0, :, :, 0], squeezed, **close)


def test_only_a_modulated_wave_scatters_twice():
    wave, envelope = np.cos(0.75 * np.pi * X), 1 + 0.5 * np.cos(2 * np.pi * 3 * Y / 32)
    plain, modulated = (on_square(wavelet_scattering, patch_shear(wave * e)) for e in (1, envelope))
    transfer = abs(np.fft.fft2(morlets(SQUARE.shape))[0, :, 0])
    turning = np.exp(0.75j * np.pi * np.arange(32))
    response = np.outer(transfer[:, 12], turning) + np.outer(transfer[:, -12], turning.conj())
    np.testing.assert_allclose(plain.s1[0, 0, 0], abs(response).mean() / 2, rtol=0.03)
    # The envelope has the wavelength of the third scale.
    assert modulated.s2[0, 0, 1] > 20 * plain.s2[0, 0, 1]


def test_tangential_shear_is_skewed_upwards_and_b_modes_are_ignored():
    place = (X - 15.5) + 1j * (Y - 15.5)
    u = abs(place) ** 2 / 8
    gamma = -u * np.exp(-u) * place**2 / abs(place) ** 2
    truth = reference.patch_moments(np.array([(1 - u) * np.exp(-u)]), 5.0, SCALES)[4:6]
    third = on_square(map_moments, np.array([gamma, 1j * gamma])).third[0]
    assert np.all(truth > 0)
    np.testing.assert_allclose(third[0], truth, rtol=0.01)
    assert np.all(abs(third[-1]) < 1e-4 * truth)


@both
def test_flips_and_turns_change_nothing(summary):
    # Squares of equal pixels have no Nyquist modes, whose direction is ambiguous.
    gamma, mask = (
        np.roll(np.kron(x, np.ones((2, 2))), (1, 1), (1, 2))
        for x in (draw(8, 2, 16, 16), holes(9, 1, 16, 16))
    )
    moved = (np.array([apply_symmetry(x, i % 8) for i in range(64)]) for x in (gamma, mask))
    vector = np.array(on_square(summary, *moved).vector)
    np.testing.assert_allclose(vector, np.broadcast_to(vector[0], vector.shape), rtol=2e-4)


@both
@pytest.mark.parametrize("coarsen", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sphere_matches_healpy(summary, coarsen):
    nside, samples = (16, 40) if coarsen else (4, 1)
    sky = Sphere(nside)
    mask = np.dot([0.6, 0, 0.8], hp.pix2vec(nside, np.arange(12 * nside**2))) > -0.4
    maps = np.where(mask, draw(10, samples, 2, mask.size), hp.UNSEEN)
    if summary is map_moments:
        plan = MomentPlan(sky, [200, 700], coarsen=coarsen)
        exact = np.array([reference.sphere_moments(x, sky.lmax, [200, 700], mask) for x in maps])
    else:
        maps, plan = maps.real, ScatteringPlan(sky, 2, coarsen=coarsen)
        exact = np.array([reference.sphere_scattering(x, sky.lmax, 2, mask) for x in maps])
    actual = summary(maps, plan, mask, iterations=0).vector
    if coarsen:
        assert np.all(np.sqrt(((actual - exact) ** 2).mean(0)) < 0.3 * exact.std(0))
    else:
        np.testing.assert_allclose(actual, exact, rtol=2e-4)


@both
def test_traced_weights_match_numpy_and_bad_ones_give_nan(summary):
    plan = PLANS[summary](ODD)
    gamma, weights = weighted_shear()
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(1)
    def measure(gamma, plan, weights):
        return jax.vmap(lambda g, w: summary(g, plan, w).vector)(gamma, weights)

    good = np.array(measure(gamma, plan, weights))
    assert good.dtype == np.float32
    np.testing.assert_allclose(good[0], expected(summary, gamma[0], weights[0]), rtol=2e-4)
    weights[1], weights[2, :, 0, 0], weights[3, :, 0, 0], gamma[3, :, 0, 0] = 0, -1, 1, np.nan
    bad = np.array(measure(gamma, PLANS[summary](ODD), weights))
    np.testing.assert_array_equal(bad[0], good[0])
    assert np.isnan(bad[1:]).all()


@both
def test_gradients_are_right_and_finite_where_the_field_is_zero(summary):
    gamma, step = 300 * draw(13, 2, 1, *ODD.shape)
    mask, plan = holes(14, *ODD.shape), PLANS[summary](ODD)
    gradient = jax.jit(jax.grad(lambda maps: summary(maps, plan, mask).vector.sum()))
    above, below = (expected(summary, gamma + h * step, mask).sum() for h in (1e-6, -1e-6))
    slope = np.array(gradient(np.where(mask, gamma, np.nan)))
    np.testing.assert_allclose((slope * step).real.sum(), (above - below) / 2e-6, rtol=1e-3)
    assert not slope[:, ~mask].any()
    assert np.isfinite(gradient(0 * gamma)).all()


@both
@pytest.mark.slow
def test_coarse_grids_differentiate_in_both_modes(summary):
    with jax.enable_x64():
        plan, mask = PLANS[summary](Patch((16, 16), 5.0)), holes(13, 16, 16)
        measure = jax.jit(lambda gamma: summary(gamma, plan, mask).vector)
        check_grads(measure, (100 * draw(14, 2, 16, 16),), 1, eps=1e-7)


@both
def test_bad_maps_raise(summary):
    plan, gamma = PLANS[summary](ODD), draw(15, 2, *ODD.shape)
    apart = np.array([np.indices(ODD.shape)[0] < 4, np.indices(ODD.shape)[0] > 4])
    for maps, weights, message in [
        (gamma[0], None, "redshift"),
        (gamma[..., :8], None, "end in"),
        (np.where(apart, gamma, np.nan), None, "NaN"),
        (gamma, -np.ones(ODD.shape), "non-negative"),
        (gamma, np.zeros(ODD.shape), "no pixel"),
        (gamma, apart, "every bin"),
        (np.array([gamma, gamma]), apart, "as many axes"),
    ]:
        with pytest.raises(ValueError, match=message):
            summary(maps, plan, weights)


def test_bad_plans_raise():
    for scales in ([], [-1], [np.nan], [5, 5], [10, 5], [23], [[5]], [1j]):
        with pytest.raises(ValueError, match="scales_arcmin"):
            MomentPlan(ODD, scales)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda scales: MomentPlan(ODD, scales))(SCALES)
    sky = Sphere(4, spins=())
    for arguments, message in [
        ((ODD, 4), "scales"),
        ((ODD, 2.5), "scales"),
        ((sky, 3), "scales"),
        ((ODD, 2, 0), "orientations"),
        ((sky, 2, 4), "orientations"),
        ((Patch((8, 8), (1, 2)), 2), "square"),
    ]:
        with pytest.raises(ValueError, match=message):
            ScatteringPlan(*arguments)
