"""Larger spheres share and halve their tables, and iterate without transforms."""

import healpy as hp
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlens as jl
from benchmarks.harness import peak_error
from benchmarks.reference.rotation import random_alm


@pytest.fixture(scope="module")
def sky():
    """Odd zones, a halved table and a local excess, with a program that is still small."""
    sphere = jl.Sphere(67, 134, spins=(0, 1, 2))
    assert all(plan.excess and plan.scalar.cosine for plan in sphere.tables.spins.values())
    return sphere


def noise(sky, *batch):
    return np.random.default_rng(0).normal(size=(*batch, 12 * sky.nside**2))


def test_shear_is_analysed_as_healpy_iterates(sky):
    maps = noise(sky, 3)
    expected = hp.map2alm(maps, sky.lmax, iter=3)[1:]
    assert peak_error(hp.map2alm(maps, sky.lmax, iter=2)[1:], expected) > 5e-6
    assert peak_error(jl.map_to_alm(maps[1] + 1j * maps[2], sky, 2, 3), expected) < 1e-6


def test_vectors_are_analysed_as_by_healpy(sky):
    q, u = noise(sky, 2)
    expected = np.array(hp.map2alm_spin([q, u], 1, sky.lmax))
    assert peak_error(jl.map_to_alm(q + 1j * u, sky, 1, 0), expected) < 1e-6


def test_a_batch_that_groups_do_not_divide(sky):
    maps = noise(sky, 19)
    expected = np.array([hp.map2alm(x, sky.lmax, iter=1) for x in maps])
    assert peak_error(jl.map_to_alm(maps, sky, iterations=1), expected) < 1e-6


@pytest.mark.parametrize(("spin", "count"), [(1, 1), (2, 11)])
def test_pure_e_modes_match_healpy(sky, spin, count):
    modes = np.array([random_alm(sky.lmax, seed)[1:2] for seed in range(count)])
    expected = [[1, 1j] @ np.array(hp.alm2map_spin([e, 0 * e], 67, spin, 134)) for (e,) in modes]
    actual = jax.jit(lambda x, s: s.from_harmonic(x, spin))(modes, sky)
    assert peak_error(actual, np.array(expected)) < 2e-6


def test_the_transpose_of_iterated_shear(sky):
    kappa, real, imag = noise(sky, 3).astype("float32")

    @jax.jit
    def both_sides(sky):
        gamma, back = jax.vjp(lambda x: jl.shear_from_convergence(x, sky, 2), kappa)
        return gamma, back(real + 1j * imag)[0]

    gamma, pulled = (np.asarray(x, complex) for x in both_sides(sky))
    # Leaving out the iterations on one side would give 1e-3 of this scale.
    assert abs((gamma @ (real + 1j * imag) - pulled @ kappa).real) < 1e-5 * np.linalg.norm(gamma)


@pytest.mark.parametrize(
    ("nside", "lmax", "dtype", "tolerance"),
    [
        (49, 7, "float32", 1e-6),
        (113, 226, "float64", 1e-11),
        pytest.param(384, 768, "float32", 2e-6, marks=pytest.mark.slow),
        pytest.param(512, 700, "float32", 2e-6, marks=pytest.mark.slow),
    ],
)
def test_the_local_excess_holds_from_the_smallest_sphere_that_has_one(
    nside, lmax, dtype, tolerance
):
    with jax.enable_x64(dtype == "float64"):
        sky = jl.Sphere(nside, lmax, (0,), dtype)
        assert sky.tables.spins[0].excess
        maps = noise(sky)
        assert (
            peak_error(jl.map_to_alm(maps, sky, 0, 4), hp.map2alm(maps, lmax, iter=4)) < tolerance
        )


def test_maps_of_the_wrong_kind_are_named_by_the_bare_method(sky):
    with pytest.raises(ValueError, match="must be complex"):
        sky.to_harmonic(jax.numpy.ones(sky.pixel_shape), 2)


def test_a_transform_runs_in_the_debugging_modes():
    sphere = jl.Sphere(2, spins=(0,))
    with jax.disable_jit():
        alm = jl.map_to_alm(jnp.ones(48), sphere, iterations=0)
    assert alm[0] == pytest.approx(np.sqrt(4 * np.pi))
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        sphere.to_harmonic(jnp.full(48, np.inf), iterations=0)
