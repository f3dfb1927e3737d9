"""The lognormal mocks against N-body shells, and the particle-mesh code of the studies."""

import jax
import numpy as np
import pytest
from scipy import fft

import jaxlens as jl
from benchmarks.reference import particle_mesh
from benchmarks.reference.skewness import (
    cumulants,
    jackknife,
    large_scales,
    moments,
    sphere_moments,
)
from jaxlens.analyses.lightcone import shell_edges


def test_mocks_are_no_more_skewed_than_the_n_body_run(data_dir):
    """A top hat of 30 arcmin on multipoles from 40 to 192, for sources at z = 0.5 and 1."""
    shells, sources = jl.io.read_shells(data_dir / "nbody" / "run_a"), [0.5, 1.0]
    patch, z_edges = jl.Patch((192, 192), 12.0), shell_edges(8, 3.6)
    window = jl.healpix_window(128, patch.spectrum_ell)
    model = jl.lognormal_model(shells.cosmology, z_edges, patch, window=window)
    delta = jl.draw_lognormal(jax.random.key(0), model, patch, (40,))
    kappa = np.asarray(jl.born_convergence(shells.cosmology, delta, z_edges, sources))
    mocks, _ = jackknife(cumulants([large_scales(k, patch, 192) for k in kappa.swapaxes(0, 1)]))
    run, error = sphere_moments(shells, sources, jl.Sphere(128, spins=(0,)), 192)
    np.testing.assert_allclose(mocks[:, 2, 0], run[:, 2, 0], rtol=0.04)
    assert np.all(error[:, 2, 1] < 0.1 * run[:, 2, 1])
    assert np.all(mocks[:, 2, 1] < (run + 2 * error)[:, 2, 1])
    assert np.all(mocks[:, 2, 1] > 0.8 * run[:, 2, 1])


def test_moments_of_an_exponential_distribution():
    values = -np.log((np.arange(10**6) + 0.5) / 10**6) - 1
    np.testing.assert_allclose(moments(cumulants(2 * values)), [2000, 1, 2, 6], rtol=0.01)


@pytest.mark.slow
def test_a_weak_wave_grows_linearly_and_is_seen_at_its_angle():
    cosmo, side, box, z = jl.Cosmology(Omega_m=0.25, w0=-0.9), 32, 400.0, [2.0, 1.0, 0.5, 0.0]
    wave = np.cos(2 * np.pi * np.arange(side) / side)[:, None, None] * np.ones((side,) * 3)
    fields = list(particle_mesh.evolve(cosmo, fft.rfftn(0.05 * wave), box, z))
    amplitudes = [2 * abs(fft.rfftn(field)[1, 0, 0]) / field.size for field in fields]
    np.testing.assert_allclose(amplitudes, 0.05 * jl.growth_factor(cosmo, z), rtol=0.01)

    # At half its own depth, the box spans two radians.
    patch, projected = jl.Patch((8, 8), np.degrees(2 / 8) * 60), fields[-1].mean(2)
    delta = particle_mesh.lightcones(
        np.random.default_rng(0), np.array([[projected] * 3]), box, patch, 2
    )
    assert abs(fft.fft2(delta)[0, :, 1, 0]) / 32 == pytest.approx([0.05, 0.05], rel=0.01)


@pytest.mark.slow
def test_the_initial_field_has_the_linear_spectrum():
    cosmo, side, box = jl.Cosmology(), 32, 400.0
    modes = particle_mesh.linear_field(np.random.default_rng(0), cosmo, side, box)
    k = np.sqrt(sum(axis**2 for axis in particle_mesh.wavenumbers(side, box)))[modes != 0]
    ratio = abs(modes[modes != 0]) ** 2 / jl.matter_power(cosmo, k, 0.0, linear=True)
    assert float(ratio.mean()) * box**3 / side**6 == pytest.approx(1, rel=0.03)
