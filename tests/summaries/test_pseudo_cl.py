"""Band powers and pseudo-Cl against exact means, simulations and NumPy."""

import re
import warnings

import chex
import healpy as hp
import jax
import numpy as np
import pytest
from jax.test_util import check_grads

from benchmarks.harness import peak_error
from benchmarks.reference import harmonic
from benchmarks.reference import spectra as reference
from jaxlens.geometry import Patch, Sphere
from jaxlens.geometry.wigner import wigner_d
from jaxlens.geometry.windows import healpix_window
from jaxlens.summaries._cross_spectra import cross_spectra
from jaxlens.summaries.bands import BandPlan, band_powers
from jaxlens.summaries.pseudo_cl_plan import PseudoClPlan
from jaxlens.summaries.spectra import (
    cross_pseudo_cl,
    predict_pseudo_cl,
    pseudo_cl,
    pseudo_cl_of_modes,
)

PATCH, EDGES = Patch((6, 5), 30.0), [100, 250, 480]
RNG = np.random.default_rng(0)
MASKS = RNG.random((2, 6, 5)) * (RNG.random((6, 5)) > 0.15)
GAMMA = RNG.normal(size=(2, 6, 5, 2)) @ [1, 1j]
ROUGH = RNG.random(12 * 16**2)


@pytest.fixture(scope="module")
def plan():
    return PseudoClPlan(PATCH, MASKS, EDGES)


@pytest.fixture(scope="module")
def sky():
    return Sphere(16, spins=(2,))


@pytest.fixture(scope="module")
def rough_plan(sky):
    return PseudoClPlan(sky, ROUGH, [2, 12, 22, 33])


def amplitudes(ell):
    """Of T, E and B in two bins that are filtered copies of one white field."""
    phases = np.arange(6).reshape(3, 2, 1)
    return np.cos(phases + (1 + phases) * ell / ell.max())


def sphere_basis(nside, lmax):
    """Maps of T and of shear whose outer products add up to the fields' covariance."""
    ell, m = hp.Alm.getlm(lmax)
    unit = np.diag(np.where(m == 0, 1, 0.5**0.5))
    t, gamma = [], []
    for alm in np.concatenate([unit + 0j, 1j * unit[m > 0]]):
        fields = (amplitudes(np.arange(lmax + 1))[..., ell] * alm).swapaxes(0, 1)
        t.append([hp.alm2map(x[0].copy(), nside) for x in fields])
        gamma.append(
            [[1, 1j] @ np.array(hp.alm2map_spin(x[1:].copy(), nside, 2, lmax)) for x in fields]
        )
    return np.array(t), np.array(gamma)


def patch_basis():
    ell = 720 * np.hypot.outer(np.fft.fftfreq(6), np.fft.fftfreq(5))
    unit = np.fft.fft2(np.eye(30).reshape(30, 1, 1, 6, 5)) / np.sqrt(PATCH.pixel_area_sr)
    t, e, b = np.fft.ifft2(unit * amplitudes(ell.ravel()).reshape(3, 2, 6, 5)).real.swapaxes(0, 1)
    phase = np.exp(2j * np.arctan2(np.fft.fftfreq(6)[:, None], np.fft.fftfreq(5)))
    return t, np.fft.ifft2(np.fft.fft2(e + 1j * b) * phase)


@pytest.mark.parametrize("curved", [True, False])
def test_windows_give_the_exact_mean(plan, curved):
    """The estimator is quadratic, so its mean is its sum over a basis."""
    if curved:
        plan = PseudoClPlan(Sphere(4), ROUGH[:384].reshape(2, -1), [0, 5, 9])
    t, gamma = sphere_basis(4, 8) if curved else patch_basis()
    a = dict(zip("teb", amplitudes(np.asarray(plan.geometry.spectrum_ell)), strict=True))
    autos, crosses = np.triu_indices(2), np.indices((2, 2)).reshape(2, -1)
    for result, (i, j) in [
        (pseudo_cl(t, plan, 0), autos),
        (pseudo_cl(gamma, plan, 0), autos),
        (cross_pseudo_cl(t, gamma, plan, 0), crosses),
    ]:
        theory = {name: a[name[0]][i] * a[name[1]][j] for name in result.names}
        mean = np.sum(result.values, axis=0)
        assert peak_error(predict_pseudo_cl(plan, **theory).values, mean) < 2e-5
    by_hand = sum(
        np.einsum("pbn,pn->pb", plan.windows("tb", name)[..., : cl.shape[1]], cl)
        for name, cl in theory.items()
    )
    assert peak_error(by_hand, mean[1]) < 2e-5


@pytest.mark.slow
def test_default_is_unbiased_on_simulations_with_rough_weights(sky, rough_plan):
    rng, m = np.random.default_rng(1), hp.Alm.getlm(32)[1]
    alm = rng.normal(size=(800, m.size, 2)) @ [1, 1j] * np.where(m == 0, 1, 0.5**0.5)
    maps = np.array([hp.alm2map_spin([e, 0 * e], 16, 2, 32) for e in alm])
    gamma = (maps[:, 0] + 1j * maps[:, 1]).reshape(8, 100, 1, -1)
    mean = np.mean([pseudo_cl(x, rough_plan).values for x in gamma], axis=(0, 1))[:, 0]
    # The standard errors of EE are 0.5%, 0.3% and 0.2%.
    assert np.all(abs(mean - np.eye(4)[0, :, None]) < [0.015, 0.009, 0.007])
    truncated = PseudoClPlan(sky, ROUGH, [2, 12, 22, 33], mask_lmax=32)
    assert np.mean([pseudo_cl(x, truncated).ee[..., -1] for x in gamma]) > 1.015


def test_noise_is_white_under_rough_weights(rough_plan):
    noise = 0.3 * np.random.default_rng(2).normal(size=(100, 1, ROUGH.size, 2)) @ [1, 1j]
    level = 0.09 * hp.nside2pixarea(16) * np.mean(ROUGH**2)
    np.testing.assert_allclose(level, 1.22e-4, rtol=0.03)
    raw, cleaned = (
        pseudo_cl(noise, rough_plan, 0, noise_variance=variance, decouple=False).values[:, ::3]
        for variance in (0, 0.09)
    )
    np.testing.assert_allclose(np.mean(raw, axis=(0, 2, 3)), level, rtol=0.02)
    np.testing.assert_allclose(raw - cleaned, level, rtol=1e-5)


def test_noise_from_variance_maps_vanishes_in_the_mean(plan):
    variance = np.where(MASKS > 0, np.random.default_rng(3).random(MASKS.shape), np.inf)
    deviation = np.sqrt(np.where(MASKS > 0, variance, 0))
    basis = np.eye(60).reshape(60, 2, 6, 5) * deviation
    mean = np.sum(pseudo_cl(np.concatenate([basis, 1j * basis]), plan).values, axis=0)
    level = PATCH.pixel_area_sr * np.mean((MASKS * deviation) ** 2, axis=(1, 2))
    for noise in {"noise_variance": variance}, {"coupled_noise": level}:
        assert peak_error(-pseudo_cl(0 * GAMMA, plan, **noise).values, mean) < 1e-5


def test_conditioning(sky):
    cap = hp.pix2ang(16, np.arange(3072))[0] < np.radians(20)
    with pytest.warns(UserWarning, match="condition number"):
        PseudoClPlan(sky, cap, np.arange(2, 33))
    with warnings.catch_warnings(action="error"):
        PseudoClPlan(sky, cap, [2, 12, 22, 32])


def test_full_sky_has_no_coupling_and_beams_count_once(sky):
    def beam(ell):
        return np.exp(-((ell / 40) ** 2))

    ell = np.arange(2, 33)
    plain = PseudoClPlan(sky, np.ones(3072), np.arange(2, 34))
    smooth = PseudoClPlan(sky, np.ones(3072), np.arange(2, 34), beam=beam, pixel_window=True)
    theory = np.eye(48)[2:33]
    for plan, factor in (plain, 1), (smooth, beam(ell) * np.asarray(healpix_window(16, ell, 2))):
        coupled = predict_pseudo_cl(plan, ee=theory, decouple=False)
        np.testing.assert_allclose(coupled.ee, np.eye(31) * factor**2, atol=1e-4)
        np.testing.assert_allclose(coupled.bb, 0, atol=1e-4)
        np.testing.assert_allclose(plan.windows()[0, :, 2:33], np.eye(31), atol=1e-5)


def test_square_pixel_window_is_undone():
    window = np.outer(np.sinc(np.fft.fftfreq(6)), np.sinc(np.fft.fftfreq(5)))
    white = np.fft.ifft2(np.fft.fft2(np.eye(30).reshape(30, 1, 6, 5)) * window).real
    plan = PseudoClPlan(PATCH, MASKS[0], [0, 250, 480], pixel_window=True)
    np.testing.assert_allclose(np.sum(pseudo_cl(white, plan).tt, 0), PATCH.pixel_area_sr, rtol=1e-5)


def test_rebinning_equals_a_new_plan(plan):
    rebinned = PseudoClPlan(PATCH, MASKS, [0, 300]).rebin(EDGES)
    chex.assert_trees_all_close(rebinned, plan, rtol=1e-4, atol=1e-6)


def test_masked_input_is_not_masked_again(plan):
    result = pseudo_cl(np.where(MASKS > 0, GAMMA * MASKS, np.nan), plan, masked=True)
    assert peak_error(result.values, pseudo_cl(GAMMA, plan).values) < 1e-6


def test_band_powers_with_a_traced_mask():
    bands, measure = BandPlan(PATCH, EDGES), jax.jit(chex.assert_max_traces(band_powers, n=1))
    for masks in MASKS, MASKS[::-1]:
        expected = reference.patch_band_powers(GAMMA * masks, 30.0, EDGES)
        assert peak_error(measure(GAMMA, bands, masks).values, expected) < 1e-5
    assert np.isnan(measure(GAMMA, bands, -MASKS).values).all()
    rescaled = jax.vmap(lambda mask: band_powers(GAMMA, bands, mask, rescale=True))(MASKS)
    expected = reference.patch_band_powers(GAMMA * MASKS[1], 30.0, EDGES) / np.mean(MASKS[1] ** 2)
    assert peak_error(rescaled.values[1], expected) < 1e-5


def test_float64_matches_numpy():
    gamma, mask, edges = reference.seeded_shear(4, 2), ROUGH[:192], [2, 5, 9]
    coupled = reference.sphere_band_powers(gamma * mask, 8, edges)
    expected = reference.decouple(coupled, reference.sphere_coupling(mask, 8, edges))
    with jax.enable_x64(True):
        plan = PseudoClPlan(Sphere(4, spins=(2,), dtype="float64"), mask, edges)
        assert peak_error(pseudo_cl(gamma, plan, 0).values, expected) < 1e-11
        plan = PseudoClPlan(PATCH, MASKS, EDGES)
        assert pseudo_cl(GAMMA.astype(np.complex64), plan, noise_variance=1).ee.dtype == np.float32


def test_hidden_pixels_change_neither_values_nor_gradients(plan):
    def total(gamma, plan):
        return pseudo_cl(gamma, plan).values.sum()

    both = jax.jit(jax.value_and_grad(chex.assert_max_traces(total, n=1)))
    expected, eager = both(GAMMA, plan), pseudo_cl(GAMMA, plan)
    for bad in 0, np.nan, np.inf, hp.UNSEEN, np.float32(hp.UNSEEN):
        chex.assert_trees_all_equal(both(np.where(MASKS > 0, GAMMA, bad), plan), expected)
        chex.assert_trees_all_equal(pseudo_cl(np.where(MASKS > 0, GAMMA, bad), plan), eager)
    chex.assert_trees_all_equal(pseudo_cl(np.ma.array(GAMMA, mask=MASKS == 0), plan), eager)
    assert both(GAMMA, PseudoClPlan(PATCH, MASKS[::-1], EDGES))[0] != expected[0]


def test_derivatives_batching_and_precision(plan):
    def everything(gamma, variance, theory):
        parts = (
            pseudo_cl(gamma, plan, noise_variance=variance).values / PATCH.pixel_area_sr,
            predict_pseudo_cl(plan, ee=theory).values,
        )
        return jax.numpy.concatenate(parts, axis=None)

    arguments = GAMMA.astype(np.complex64), np.ones(2, "f"), np.ones((3, 12), "f")
    jitted = jax.jit(everything)
    check_grads(jitted, arguments, 1, modes=("fwd", "rev"), eps=0.1)
    batch = jax.vmap(jitted, (None, 0, None))(GAMMA, np.array([[1.0, 1], [1, -1]]), arguments[2])
    assert peak_error(batch[0], jitted(*arguments)) < 1e-5
    assert np.isnan(batch[1]).any()
    program = jitted.lower(*arguments).as_text()
    assert program.count("dot_general") == len(re.findall(r"\[HIGHEST, HIGHEST\]", program)) > 0


@pytest.mark.parametrize(("m", "n"), [(0, 0), (2, 0), (2, 2), (2, -2), (-2, 2), (0, 2)])
def test_wigner_d(m, n):
    theta, ell = np.linspace(0, np.pi, 7), np.arange(2, 301)
    expected = harmonic.spin_harmonic(-n, ell, m, theta) / np.sqrt(
        (2 * ell[:, None] + 1) / 4 / np.pi
    )
    np.testing.assert_allclose(wigner_d(300, m, n, np.cos(theta))[2:], expected, atol=1e-11)


def test_modes_give_the_spectra_of_their_maps(plan):
    modes = PATCH.to_harmonic(jax.device_put(GAMMA * MASKS), 2)
    expected = pseudo_cl(GAMMA, plan, noise_variance=[0.5, 2.0]).values
    assert peak_error(pseudo_cl_of_modes(modes, plan, [0.5, 2.0]).values, expected) < 1e-5


def test_cross_spectra(sky):
    alm = np.array([hp.map2alm(x, 32) for x in np.random.default_rng(4).normal(size=(2, 3072))])
    expected = np.array([[hp.alm2cl(a, b) for b in alm] for a in alm])
    assert peak_error(cross_spectra(alm, sky), expected) < 1e-6


@pytest.mark.parametrize(
    ("mask", "edges", "message"),
    [
        (0 * MASKS[0], EDGES, "zero everywhere"),
        (-MASKS, EDGES, "non-negative"),
        (1e-20 * MASKS, EDGES, "rescale"),
        (MASKS[None], EDGES, "one for each bin"),
        ([MASKS[0] > 0.5, MASKS[0] < 0.5], EDGES, "do not overlap"),
        (MASKS, [100, 101, 480], "no mode has 100 <= ell < 101"),
        (MASKS, [300, 100], "increasing"),
        (MASKS, [100, np.nan], "finite"),
    ],
)
def test_bad_plans(mask, edges, message):
    with pytest.raises(ValueError, match=message):
        PseudoClPlan(PATCH, mask, edges)


def test_bad_arguments(plan, sky, rough_plan):
    for call, message in [
        (lambda: PseudoClPlan(sky, ROUGH, [2, 48]), "lmax = 32"),
        (lambda: PseudoClPlan(sky, ROUGH, [0, 2, 20]), "below ell = 2"),
        (lambda: PseudoClPlan(sky, ROUGH, [2, 20], beam=np.zeros_like), "beam is zero"),
        (lambda: jax.jit(lambda mask: PseudoClPlan(PATCH, mask, EDGES))(MASKS), "mask is traced"),
        (lambda: pseudo_cl(ROUGH[None], rough_plan), "spins"),
        (lambda: pseudo_cl(GAMMA[:1], plan), "masks for 2 bins"),
        (lambda: pseudo_cl(GAMMA[0], plan), "axis"),
        (lambda: band_powers([GAMMA, GAMMA], plan.bands, MASKS), "per bin or one per batch"),
        (lambda: pseudo_cl(GAMMA * np.nan, plan), "NaN"),
        (lambda: pseudo_cl(GAMMA, plan, noise_variance=-MASKS), "non-negative"),
        (lambda: pseudo_cl(GAMMA, plan, noise_variance=[1, 2, 3]), "broadcast"),
        (lambda: pseudo_cl(GAMMA, plan, noise_variance=1, coupled_noise=1), "not both"),
        (lambda: cross_pseudo_cl(GAMMA, GAMMA, plan), "scalar is complex"),
        (lambda: predict_pseudo_cl(rough_plan, ee=np.ones((1, 40))), "window_ell"),
        (lambda: predict_pseudo_cl(plan, ee=np.ones((2, 12))), "must be"),
        (lambda: predict_pseudo_cl(plan, ee=np.ones((3, 12)), tt=np.ones((3, 12))), "one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(AttributeError, match="not tt"):
        _ = pseudo_cl(GAMMA, plan).tt
