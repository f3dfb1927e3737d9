import subprocess
import sys

import chex
import healpy as hp
import jax
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxlens as jl
from benchmarks.harness import peak_error
from benchmarks.reference import rotation as reference
from benchmarks.reference.harmonic import shear_factor
from jaxlens.geometry.s2fft_layout import import_s2fft

LMAX = 5
ALM = reference.random_alm(LMAX)


def sampled(alm, grid, spin=0):
    return reference.grid_map(alm, grid.lmax, grid.theta_rad, grid.phi_rad, spin)


def lensed(grid, seed=0):
    """kappa_E + i kappa_B with every mode, and its shear."""
    alm = reference.random_alm(grid.lmax, seed)[1:]
    kappa = sampled(alm[0], grid) + 1j * sampled(alm[1], grid)
    return kappa, sampled(alm * shear_factor(grid.lmax), grid, 2)


@pytest.fixture(scope="module")
def grid():
    return jl.GridSphere(LMAX, "gl")


@pytest.mark.parametrize("sampling", ["gl", "mw", "mwss"])
def test_kaiser_squires_in_closed_form_and_by_direct_sums(sampling):
    grid = jl.GridSphere(LMAX, sampling)
    theta, phi = np.meshgrid(grid.theta_rad, grid.phi_rad, indexing="ij")
    cos, sin = np.cos(theta), np.sin(theta)
    sectoral = -((1 + cos**2) * np.cos(2 * phi) - 2j * cos * np.sin(2 * phi)) / 3
    pairs = [
        ((3 * cos**2 - 1) / 2, -(sin**2) / 2),
        (sin**2 * np.cos(2 * phi), sectoral),
        (1j * sin**2 * np.cos(2 * phi), 1j * sectoral),
        lensed(grid),
    ]
    kappa, gamma = np.stack(pairs, axis=1)
    np.testing.assert_allclose(jl.shear_from_convergence(kappa + 1 + cos, grid), gamma, atol=1e-5)
    np.testing.assert_allclose(jl.convergence_from_shear(gamma, grid), kappa, atol=1e-5)
    assert np.sum(np.asarray(grid.quadrature_sr) * cos**2) == pytest.approx(4 * np.pi / 3)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "error"), [("f4", 3e-6), ("f8", 1e-11)])
@pytest.mark.parametrize(("sampling", "lmax"), [("gl", 128), ("mw", 97), ("mwss", 71)])
def test_accuracy_at_higher_band_limits(sampling, lmax, dtype, error):
    with jax.enable_x64(dtype == "f8"):
        grid = jl.GridSphere(lmax, sampling, dtype=dtype)
        kappa, gamma = lensed(grid)
        assert peak_error(jl.shear_from_convergence(kappa, grid), gamma) < error
        assert peak_error(jl.convergence_from_shear(gamma, grid), kappa) < error


def test_modes_are_those_of_healpix(grid):
    _, q, u = hp.alm2map(ALM, 8, LMAX)
    alm = jl.map_to_alm(sampled(ALM[1:], grid, 2), grid, spin=2)
    assert peak_error(jl.alm_to_map(alm, jl.Sphere(8, LMAX, (2,)), spin=2), q + 1j * u) < 1e-5


@pytest.mark.parametrize("spin", [0, 2])
def test_the_layout_is_the_one_that_s2fft_transforms(grid, spin):
    import_s2fft()
    from s2fft.base_transforms.spherical import forward

    alm = ALM[1:] if spin else ALM[0]
    flm = forward(sampled(alm, grid, spin) + 0j, LMAX + 1, spin, "gl")
    np.testing.assert_allclose(jl.alm_to_s2fft(alm, spin), flm, atol=1e-6)
    np.testing.assert_allclose(jl.alm_from_s2fft(flm, spin), alm, atol=1e-6)


def test_smoothing_with_and_without_a_mask(grid):
    beam = hp.gauss_beam(np.radians(30) * np.sqrt(8 * np.log(2)), LMAX)
    expected = sampled(hp.almxfl(ALM[0], beam), grid)
    assert peak_error(jl.smooth(sampled(ALM[0], grid), grid, 1800), expected) < 1e-5
    north = np.indices(grid.pixel_shape)[0] < 3
    masked = jl.smooth(np.where(north, 5, np.nan), grid, 1800, north)
    np.testing.assert_allclose(masked, 5 * north, atol=1e-5)


def test_transformations_and_precision():
    with jax.enable_x64():
        grid = jl.GridSphere(2, "gl", dtype="float64")
        shear = jax.jit(jax.vmap(chex.assert_max_traces(jl.shear_from_convergence, 1), (0, None)))
        for seed in range(2):
            kappa, gamma = (x[None] for x in lensed(grid, seed))
            assert peak_error(shear(kappa, jl.GridSphere(2, "gl", dtype="float64")), gamma) < 1e-13
        check_grads(lambda x: shear(x, grid), (kappa,), order=1)
        single = jax.jit(jl.convergence_from_shear).lower(gamma.astype(np.complex64), grid)
    assert single.out_info.dtype == np.complex64
    products = [line for line in single.as_text().splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST, HIGHEST" in line for line in products)


@pytest.mark.recipe
@pytest.mark.parametrize("sampling", ["gl", "mw"])
def test_mass_mapping_under_jit_vmap_and_grad(sampling):
    with jax.enable_x64():
        grid = jl.GridSphere(3, sampling, dtype="float64")
        kappa, gamma = np.stack([lensed(grid, seed) for seed in range(2)], axis=1)
        invert = jax.jit(jax.vmap(jl.convergence_from_shear, (0, None)))
        assert peak_error(invert(gamma, grid), kappa) < 1e-13
        check_grads(lambda x: jl.shear_from_convergence(invert(x, grid) ** 2, grid), (gamma,), 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: jl.GridSphere(8, "healpix"), "belong on a Sphere"),
        (lambda g: jl.GridSphere(2047, "mw"), "needs 584 GB"),
        (lambda g: jl.GridSphere(8, "gl", dtype="float64"), "32-bit mode"),
        (lambda g: jl.map_to_alm(np.ones((7, 12)), g), r"end in \(6, 11\)"),
        (lambda g: jl.alm_to_map(ALM[0], jl.GridSphere(LMAX, "gl", (2,))), "spin 0 is needed"),
        (lambda g: jl.pixel_window(g), "no pixel window"),
        (lambda g: g.pixel_area_sr, "equal area"),
        (lambda g: jl.alm_to_s2fft(np.ones(20)), r"shape \(20,\)"),
        (lambda g: jl.alm_to_s2fft(ALM, 2), r"needs \(..., 2, "),
        (lambda g: jl.alm_from_s2fft(np.ones((6, 12))), "2 L - 1"),
        (lambda g: jl.alm_from_s2fft(jl.alm_to_s2fft(ALM[1:], 2)), "pass spin=2"),
    ],
)
def test_bad_input_is_named(grid, call, message):
    with pytest.raises(ValueError, match=message):
        call(grid)


@pytest.mark.recipe
def test_s2fft_is_imported_late_and_silently_even_inside_a_trace():
    script = """
import sys, jax, jaxlens as jl, numpy as np
assert "s2fft" not in sys.modules
before = dict(jax.config.values)
assert jax.jit(jl.alm_to_s2fft)(np.ones(3)).dtype == "complex64"
assert before == jax.config.values
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert result.stdout + result.stderr == b""
