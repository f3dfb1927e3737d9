import chex
import healpy as hp
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlens as jl
from benchmarks import raytrace as benchmark
from benchmarks.raytrace import rms
from benchmarks.reference import raytrace as reference

COSMO = jl.Cosmology(Omega_m=0.28, w0=-0.8)
EDGES = np.array([0, 0.3, 0.6, 1.0])
#: Inside a shell, on an edge between two, and on the last.
SOURCES = np.array([0.45, 0.6, 1.0])
LENSES = *reference.thin_lenses(0.28, -0.8, EDGES), reference.distance(0.28, -0.8, 1.0)
PATCH, PIXEL = jl.Patch((15, 21), 2.0), np.radians(2 / 60)
NOISE = np.random.default_rng(0).normal(size=(3, 15, 21))
FLAT = (NOISE - NOISE.mean((1, 2), keepdims=True)).astype("f4")
NSIDE, LMAX = 16, 32
ELL, M = hp.Alm.getlm(LMAX)
ALM = np.random.default_rng(1).normal(size=(3, ELL.size, 2)) @ [0.1, 0.1j] * (ELL > 0)
ALM = np.where(M > 0, ALM, ALM.real)


@pytest.fixture(scope="module")
def sphere():
    return jl.Sphere(NSIDE)


def maps(alm):
    return np.stack([hp.alm2map(x, NSIDE) for x in alm]).astype("f4")


def trace(delta, geometry=PATCH, sources=SOURCES, **options):
    return jax.device_get(jl.raytrace(COSMO, delta, EDGES, sources, geometry, **options))


def first_order(delta, geometry):
    kappa = jl.born_convergence(COSMO, delta, EDGES, SOURCES)
    return np.asarray(kappa), np.asarray(jl.shear_from_convergence(kappa, geometry)), 0 * kappa


def assert_beyond_born(rays, jacobian, born, bound):
    """Every pixel's error, against the rms of the terms beyond Born."""
    actual = rays.kappa, rays.gamma, rays.omega
    for ours, exact, first in zip(actual, reference.observables(jacobian), born, strict=True):
        assert abs(ours[-1].ravel() - exact).max() < bound * rms(exact - np.ravel(first[-1]))


def test_a_patch_matches_direct_sums():
    rays = trace(FLAT)
    positions, jacobian = reference.flat_rays(FLAT, *LENSES, PIXEL)
    assert_beyond_born(rays, jacobian, first_order(FLAT, PATCH), 0.01)
    actual = np.array(rays.positions_rad(PATCH))[:, -1].reshape(2, -1)
    np.testing.assert_allclose(actual, positions, atol=1e-3 * rms(rays.displacement_rad))
    np.testing.assert_allclose(rays.reduced_shear, rays.gamma / (1 - rays.kappa), rtol=1e-5)


@pytest.mark.parametrize("dipole", [0, 6])
def test_the_sphere_matches_straight_lines_in_space_up_to_the_poles(sphere, dipole):
    alm = ALM.copy()
    alm[0, (ELL == 1) & (M == 1)] += 2 * dipole
    rays = trace(maps(alm), sphere)
    direction, jacobian = reference.sphere_rays(alm, *LENSES, NSIDE, LMAX)
    assert_beyond_born(rays, jacobian, first_order(maps(alm), sphere), 0.05 if dipole else 0.015)
    theta, phi = np.array(rays.positions_rad(sphere), float)[:, -1]
    error = reference.bases(theta, phi)[0] - direction
    assert abs(error).max() < 0.01 * rms(rays.displacement_rad[-1])
    # The dipole carries rays over the north pole.
    assert (np.cos(phi[:4] - hp.pix2ang(NSIDE, range(4))[1]).min() < 0) == (dipole > 0)


@pytest.mark.parametrize("curved", [False, True])
def test_the_difference_from_born_is_quadratic_even_without_a_band_limit(sphere, curved):
    geometry = sphere if curved else jl.Patch((12, 16), (3.0, 2.0))
    delta = 0.3 + np.random.default_rng(2).normal(size=(3, *geometry.pixel_shape)).astype("f4")

    def difference(amplitude):
        rays, born = trace(amplitude * delta, geometry), first_order(amplitude * delta, geometry)
        pairs = zip((rays.kappa, rays.gamma, rays.omega), born, strict=True)
        return np.array([[rms(x) for x in ours - first] for ours, first in pairs]) / amplitude**2

    np.testing.assert_allclose(difference(0.02), difference(0.2), rtol=0.02)
    assert difference(0.2).min() > 1e-6


def test_two_crossed_waves_in_closed_form():
    """The first lens varies along x and the second along x + y, so each acts along one line."""
    (w1, w2), (chi1, chi2), source = LENSES[0][:2], LENSES[1][:2], LENSES[2]
    y, x = np.indices(PATCH.shape) * PIXEL
    kx, ky = 2 * np.pi * np.array([2 / 21, 1 / 15]) / PIXEL
    k = 2 * np.pi / (21 * PIXEL)
    rays = trace(np.stack([8 * np.cos(k * x), 3 * np.cos(kx * x + ky * y), 0 * x]))

    between, near, far = w1 * (1 - chi1 / chi2), w1 * (1 - chi1 / source), w2 * (1 - chi2 / source)
    phase = kx * (x - 16 * between * np.sin(k * x) / k) + ky * y
    push = 6 * far * np.sin(phase) * (kx + 1j * ky) / (kx**2 + ky**2)
    expected = -16 * near * np.sin(k * x) / k - push
    np.testing.assert_allclose(rays.displacement_rad[-1], expected, atol=1e-5 * rms(expected))
    first, second, angle = 8 * np.cos(k * x), 3 * far * np.cos(phase), np.arctan2(ky, kx)
    coupling = 2 * between * first * second
    kappa = near * first + second - coupling * np.cos(angle) ** 2
    gamma = (
        near * first + second * np.exp(2j * angle) - coupling * np.cos(angle) * np.exp(1j * angle)
    )
    omega = -coupling * np.cos(angle) * np.sin(angle)
    for actual, exact in (rays.kappa, kappa), (rays.gamma, gamma), (rays.omega, omega):
        np.testing.assert_allclose(actual[-1], exact, atol=2e-3 * rms(omega))


def test_the_jacobian_is_the_derivative_of_the_rays_positions_on_a_patch():
    delta = jl.filter_maps(20 * FLAT, PATCH, PATCH.ell < 1100)
    rays = trace(delta)
    kappa, gamma, _ = first_order(delta, PATCH)
    # Centred differences of order 14, the most that the patch's rows hold.
    steps = np.arange(-7, 8)
    taps = np.linalg.solve(np.vander(steps / 7, increasing=True).T, np.eye(15)[1]) / (7 * PIXEL)
    dx, dy = (
        sum(
            tap * np.roll(rays.displacement_rad, -step, axis)
            for step, tap in zip(steps, taps, strict=True)
        )
        for axis in (2, 1)
    )
    assert rms(rays.kappa + (dx - 1j * dy).real / 2) < 0.01 * rms(rays.kappa - kappa)
    assert rms(rays.gamma + (dx + 1j * dy) / 2) < 0.01 * rms(rays.gamma - gamma)
    assert rms(rays.omega + (dx - 1j * dy).imag / 2) < 0.01 * rms(rays.omega)


def test_the_jacobian_is_the_derivative_of_the_rays_positions_on_the_sphere(sphere):
    """Turning the lenses about the pole moves the rays east, by a step as small as we like."""
    alm, step = ALM * (ELL > 12), 2e-3
    theta, phi = hp.pix2ang(NSIDE, np.arange(12 * NSIDE**2))

    def direction(turn):
        rays = trace(maps(alm * np.exp(1j * M * turn)), sphere)
        frame, moved = reference.bases(theta, phi + turn), rays.displacement_rad[-1]
        vector = frame[0] + moved.real * frame[1] + moved.imag * frame[2]
        return vector / np.linalg.norm(vector, axis=0)

    slope = (direction(step) - direction(-step)) / (2 * np.sin(step) * np.sin(theta))
    south, east = (reference.carried(reference.bases(theta, phi), direction(0))[1:] * slope).sum(1)
    rays, (kappa, gamma, _) = trace(maps(alm), sphere), first_order(maps(alm), sphere)
    column = (rays.gamma - rays.kappa - 1j * rays.omega)[-1]
    assert rms(east - 1 - 1j * south - column) < 0.02 * rms(column - (gamma - kappa)[-1])


def test_a_distribution_is_the_mean_over_its_sources():
    # One node to a shell, then one beyond the last; the first weight is negative.
    z, weights = [0.2, 0.6, 0.9, 1.4], np.array([[-0.04, 0.54, 0.3, 0.2], [0.0, 0.0, 1.0, 0.0]])
    planes = trace(FLAT, sources=z, allow_missing_matter=True)
    bins = trace(FLAT, sources=jl.RedshiftDistribution(z, weights), allow_missing_matter=True)
    expected = jax.tree.map(lambda x: np.tensordot(weights, x, 1), planes)
    for actual, mean in zip(jax.tree.leaves(bins), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(actual, mean, atol=1e-5 * rms(mean))
    assert rms(bins.reduced_shear - bins.gamma / (1 - bins.kappa)) > 1e-3 * rms(bins.gamma)


@pytest.mark.recipe
def test_streams_batches_and_padding_give_the_same_rays():
    expected, padded = trace(FLAT), jl.pad_shells(FLAT, EDGES, 11)
    gapped = np.insert(FLAT, [0, 2], 5.0, 0), np.insert(EDGES, [0, 2], [0, 0.6])
    results = [
        trace(iter(FLAT)),
        trace(lambda index: jnp.asarray(FLAT)[index]),
        jax.tree.map(lambda x: x[:, 1], trace(np.stack([-FLAT, FLAT], 1))),
        jl.raytrace(COSMO, *padded, SOURCES, PATCH),
        jl.raytrace(COSMO, *gapped, SOURCES, PATCH),
    ]
    for rays in results:
        for actual, leaf in zip(jax.tree.leaves(rays), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(actual, leaf, atol=1e-4 * rms(leaf))


def test_cosmologies_batch_under_jit_and_bad_traced_values_give_nan():
    @jax.jit
    @chex.assert_max_traces(1)
    def batch(omega_m, edges):
        def one(omega_m, edges):
            return jl.raytrace(jl.Cosmology(omega_m, w0=-0.8), FLAT, edges, SOURCES, PATCH)

        return jax.vmap(one)(omega_m, edges)

    edges = np.stack([EDGES, EDGES, EDGES[[0, 2, 1, 3]], 0.9 * EDGES])
    batch(np.full(4, 0.3), edges)
    rays = batch(np.array([0.28, -0.1, 0.28, 0.28]), edges)
    for actual, expected in zip(jax.tree.leaves(rays), jax.tree.leaves(trace(FLAT)), strict=True):
        np.testing.assert_allclose(actual[0], expected, atol=1e-4 * rms(expected))
        assert np.isnan(actual[1:]).all()


@pytest.mark.recipe
@pytest.mark.parametrize("curved", [False, pytest.param(True, marks=pytest.mark.recipe)])
def test_derivatives_in_both_modes_match_differences_in_float64(curved):
    with jax.enable_x64(True):
        geometry = jl.Sphere(4, dtype="float64") if curved else PATCH
        delta, change = np.random.default_rng(3).normal(size=(2, 5, *geometry.pixel_shape))

        def loss(x, geometry):
            edges = jnp.array([0, 0, 0.3 + x[2], 0.6, 1.0, 1.0])
            nz = jl.RedshiftDistribution(SOURCES - 0.05 + x[3], [1.0, 2.0, 1.0])
            cosmo, shells = jl.Cosmology(0.3 + x[0], w0=x[1] - 1), delta + x[4] * change
            rays = jl.raytrace(cosmo, shells, edges, nz, geometry, order=4, iterations=0)
            return jnp.sum(abs(rays.reduced_shear - rays.gamma) ** 2 + rays.omega**2)

        x = jnp.zeros(5)
        both = jax.jit(lambda x, v, sky: jax.jvp(lambda x: loss(x, sky), (x,), (v,)))
        forward = [both(x, v, geometry)[1] for v in np.eye(5)]
        rises = [both(h, x, geometry)[0] - both(-h, x, geometry)[0] for h in 1e-5 * np.eye(5)]
        assert forward[0].dtype == "float64"
        np.testing.assert_allclose(forward, np.array(rises) / 2e-5, rtol=1e-5)
        np.testing.assert_allclose(jax.jit(jax.grad(loss))(x, geometry), forward, rtol=1e-9)


@pytest.mark.recipe
def test_memory_does_not_grow_with_the_shells():
    patch = jl.Patch((64, 64), 2.0)

    def memory(count):
        def traced(scale):
            def stream(index):
                return scale * jnp.cos(index * jnp.arange(64.0**2)).reshape(64, 64)

            return jl.raytrace(COSMO, stream, np.linspace(0, 1, count + 1), [1.0], patch, order=4)

        return jax.jit(traced).lower(1.0).compile().memory_analysis().temp_size_in_bytes

    assert memory(64) - memory(16) < 4 * 64**2


def test_bad_input_is_named():
    spoilt = np.where(FLAT > 2, np.nan, FLAT)
    for message, call in [
        ("delta holds 2 maps", lambda: trace(FLAT[:2])),
        ("delta holds 4 maps", lambda: trace(iter([*FLAT, FLAT[0]]))),
        ("delta has shape", lambda: trace(FLAT[..., 1:])),
        ("each of delta must be one real map", lambda: trace(FLAT[0])),
        ("delta is complex", lambda: trace(FLAT + 0j)),
        ("delta holds NaN", lambda: trace(spoilt)),
        ("delta holds NaN", lambda: trace(spoilt[:, None])),
        ("beyond the last shell", lambda: trace(FLAT, sources=[1.1])),
        ("order must be", lambda: trace(FLAT, order=3)),
        ("spin 2 is needed", lambda: trace(np.ones((3, 12)), jl.Sphere(1, spins=(0,)))),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.recipe
def test_rotation_on_lenstools_planes_has_the_second_order_spectrum(data_dir):
    path = data_dir / "lenstools" / "lens_planes_256.npz"
    run = jl.io.read_planes(path, cosmology=benchmark.LENSTOOLS)
    z, ell_edges, power = float(run.z_edges[-1]), [600, 1500, 3000, 6000, 12000], []
    for seed in range(4):
        delta = benchmark.shuffled(run, seed)
        omega = jl.raytrace(run.cosmology, delta, run.z_edges, [z], run.patch).omega[0]
        power.append(benchmark.band_powers(omega, run.patch, ell_edges))
    theory = benchmark.rotation_theory(run, delta, z, ell_edges)
    np.testing.assert_allclose(np.mean(power, 0), theory, rtol=0.1)


@pytest.mark.slow
def test_terms_beyond_born_match_dorians_near_the_equator(data_dir):
    pytest.importorskip("dorian")
    differences = benchmark.against_dorian(data_dir / "nbody" / "run_a", nside=64)
    assert max(differences[0, 15]) < 0.1


@pytest.mark.recipe
def test_a_function_gives_its_present_shells_and_not_those_of_an_earlier_call():
    def kappa():
        return jl.raytrace(COSMO, stream, [0, 0.5], [0.5], jl.Patch((8, 8), 2.0), order=4).kappa

    def stream(index):
        return current[index]

    current = jax.random.normal(jax.random.key(0), (1, 8, 8))
    first, current = kappa(), -2 * current
    np.testing.assert_allclose(kappa(), -2 * first, atol=1e-6)
