import chex
import healpy as hp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxlens as jl
from benchmarks.harness import peak_error
from benchmarks.reference import harmonic as reference
from benchmarks.reference.rotation import random_alm
from jaxlens.geometry import legendre
from jaxlens.geometry.staircase import Layout, depth_from
from jaxlens.geometry.sweep import Tiling


def errors_against_healpy(sky):
    alm = random_alm(sky.lmax)
    t, q, u = hp.alm2map(alm, sky.nside, sky.lmax)
    analysed = hp.map2alm([t, q, u], sky.lmax, iter=0)
    return [
        peak_error(jl.alm_to_map(alm[0], sky), t),
        peak_error(jl.alm_to_map(alm[1:], sky, spin=2), q + 1j * u),
        peak_error(jl.map_to_alm(t, sky, iterations=0), analysed[0]),
        peak_error(jl.map_to_alm(q + 1j * u, sky, spin=2, iterations=0), analysed[1:]),
    ]


def regenerated(sky):
    return {spin for spin, plan in sky.tables.spins.items() if plan.regenerates}


@pytest.fixture(scope="module")
def sky():
    return jl.Sphere(8)


@pytest.mark.parametrize(
    ("nside", "lmax", "dtype", "tolerance"),
    [
        (1, 2, "float64", 1e-12),
        (4, 7, "float64", 1e-12),
        (7, 20, "float32", 1e-5),
        (8, 4, "float32", 1e-5),
        (128, 383, "float64", 1e-11),
    ],
)
def test_transforms_match_healpy(nside, lmax, dtype, tolerance):
    with jax.enable_x64(dtype == "float64"):
        assert max(errors_against_healpy(jl.Sphere(nside, lmax, dtype=dtype))) < tolerance


@pytest.mark.parametrize(
    ("nside", "lmax", "dtype", "memory_gb", "tolerance"),
    [(64, 191, "float32", 0.008, 1e-5), (63, 126, "float64", 0.008, 1e-12)],
)
def test_regenerated_functions_match_healpy(nside, lmax, dtype, memory_gb, tolerance):
    with jax.enable_x64(dtype == "float64"):
        sky = jl.Sphere(nside, lmax, dtype=dtype, memory_gb=memory_gb)
        assert regenerated(sky) == {0, 2}
        assert max(errors_against_healpy(sky)) < tolerance


def test_regenerated_and_stored_functions_give_one_shear():
    kappa = np.random.default_rng(2).standard_normal((3, 12 * 32**2), np.float32)
    small, large = jl.Sphere(32, memory_gb=0.001), jl.Sphere(32)
    assert (regenerated(small), regenerated(large)) == ({0, 2}, set())
    actual, expected = (jl.shear_from_convergence(kappa, s, iterations=0) for s in (small, large))
    assert peak_error(actual, np.asarray(expected)) < 1e-5


def test_the_budget_bounds_the_whole_plan():
    choices = set()
    for memory_gb in (0.004, 0.008, 0.012, 0.02, 0.03, 0.05, 0.07):
        sky = jl.Sphere(64, spins=(0, 1, 2), memory_gb=memory_gb)
        assert sky.nbytes <= memory_gb * 1e9
        choices.add(len(regenerated(sky)))
    assert choices == {0, 1, 2, 3}


def test_a_refusal_states_the_memory_that_is_needed():
    with pytest.raises(ValueError, match="needs at least") as refusal:
        jl.Sphere(64, memory_gb=0)
    needed = float(str(refusal.value).split("at least ")[1].split()[0])
    assert 0.95 < jl.Sphere(64, memory_gb=1.005 * needed).nbytes / (needed * 1e9) < 1.005


@pytest.mark.parametrize(
    ("lmax", "orders", "degrees"),
    [(4096, 64, 128), pytest.param(6143, 512, 32, marks=pytest.mark.slow)],
)
def test_high_orders_rise_from_underflow(lmax, orders, degrees):
    theta, dtype = np.linspace(0.5, 0.9, 5), np.dtype("float32")
    # The first function of this order is below 2^-700 on every ring.
    m, tiling = 2048, Tiling(lmax, 0, orders, degrees)
    sweep = tiling.sweep(theta, dtype)
    layout = Layout(lmax, [tiling.grid(lmax)], tiling.steps(lmax, dtype))
    alm = np.zeros((1, hp.Alm.getsize(lmax) + 1), dtype)
    start = hp.Alm.getidx(lmax, m, m)
    alm[0, start : start + lmax + 1 - m] = row = np.random.default_rng(3).normal(size=lmax + 1 - m)
    sums = jax.jit(lambda s, x, a: s.synthesize(x.spread(a)[0], x.steps))(sweep, layout, alm)
    shape = legendre.BlockShape(theta, np.array([m]), depth_from(m, lmax), 0, lmax)
    table = legendre.tabulate(shape, np.dtype(float))[0].swapaxes(0, 1).reshape(-1, theta.size)
    expected = row @ table[m - shape.first_ell[0] :][: row.size]
    assert peak_error(np.sum(sums[m], axis=(0, 1)), expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("nside", "lmax"), [(256, 512), (384, 768), (512, 1535)])
def test_large_plans_match_healpy_within_their_memory(nside, lmax):
    sky = jl.Sphere(nside, lmax)
    assert sky.nbytes < 2e9
    assert max(errors_against_healpy(sky)) < 1e-5


def test_direct_sums_agree_with_healpy_and_with_us(sky):
    alm = random_alm(16)
    _, q, u = hp.alm2map(alm, 8, 16)
    assert peak_error(reference.alm_to_map(alm[1:], 8, 16, 2), q + 1j * u) < 1e-12
    for spin, pixels in ((0, q), (2, q + 1j * u)):
        expected = reference.map_to_alm(pixels, 8, 16, spin)
        assert peak_error(jl.map_to_alm(pixels, sky, spin, iterations=0), expected) < 1e-5


def test_iterations_are_healpys(sky):
    pixels = np.random.default_rng(1).normal(size=768)
    assert peak_error(jl.map_to_alm(pixels, sky, iterations=3), hp.map2alm(pixels, 16)) < 1e-5


@pytest.mark.parametrize("seed", range(3))
def test_default_iterations_recover_a_pure_e_mode(sky, seed):
    alm = random_alm(16, seed)[1:] * [[1], [0]]
    gamma = jl.alm_to_map(alm, sky, spin=2)
    recovered = jl.map_to_alm(gamma, sky, spin=2)
    assert peak_error(recovered, alm) < 1e-4
    assert peak_error(jl.alm_to_map(recovered, sky, spin=2), np.asarray(gamma)) < 1e-4


@pytest.mark.recipe
def test_iteration_converges_at_two_nside_but_not_near_three():
    def error(sky, iterations):
        alm = random_alm(sky.lmax)[1:] * [[1], [0]]
        gamma = [1, 1j] @ np.array(hp.alm2map_spin(alm, 16, 2, sky.lmax))
        found = np.asarray(jl.map_to_alm(gamma, sky, spin=2, iterations=iterations))
        return np.linalg.norm(found - alm) / np.linalg.norm(alm)

    low, high = (jl.Sphere(16, lmax, (2,)) for lmax in (32, 47))
    assert 2e-3 < error(low, 0) < 1e-2
    assert error(low, None) < 1e-4
    assert 0.03 < error(high, None) < 0.2


def test_dipole_in_closed_form(sky):
    cos_theta = hp.pix2vec(8, np.arange(768))[2]
    np.testing.assert_allclose(jl.map_to_alm(cos_theta, sky)[1], np.sqrt(4 * np.pi / 3), 1e-5)


@pytest.mark.parametrize(("nside", "lmax", "memory_gb"), [(7, 20, 1), (32, 64, 0.0006)])
def test_spin_one_matches_healpy(nside, lmax, memory_gb):
    sky = jl.Sphere(nside, lmax, spins=(1,), memory_gb=memory_gb)
    alm = random_alm(lmax)[[0, 1]] * (np.asarray(sky.degree) > 0)
    q, u = hp.alm2map_spin(list(alm), nside, 1, lmax)
    assert peak_error(jl.alm_to_map(alm, sky, spin=1), q + 1j * u) < 1e-5
    expected = np.array(hp.map2alm_spin([q, u], 1, lmax))
    assert peak_error(jl.map_to_alm(q + 1j * u, sky, spin=1, iterations=0), expected) < 1e-5


def test_spin_one_is_the_gradient():
    sky, (theta, phi) = jl.Sphere(8, spins=(0, 1)), hp.pix2ang(8, np.arange(768))
    sine, cosine = np.sin(theta), np.cos(theta)
    field = cosine + sine * cosine * np.sin(phi)
    gradient = -sine + np.cos(2 * theta) * np.sin(phi) + 1j * cosine * np.cos(phi)
    e_mode = jl.map_to_alm(field, sky) * jnp.sqrt(sky.ell * (sky.ell + 1))
    assert peak_error(jl.alm_to_map(jnp.stack([e_mode, 0 * e_mode]), sky, 1), gradient) < 1e-4


def test_spin_one_is_the_gradient_on_a_patch():
    patch, (y, x) = jl.Patch((12, 9), 60.0), np.radians(np.indices((12, 9)))
    ell_y, ell_x = 2 * 360 / 12, -3 * 360 / 9
    phase = ell_x * x + ell_y * y
    e_mode = jl.map_to_alm(np.sin(phase), patch) * patch.ell
    modes, gradient = np.stack([e_mode, 0 * e_mode]), (ell_x + 1j * ell_y) * np.cos(phase)
    assert peak_error(jl.alm_to_map(modes, patch, 1), gradient) < 1e-5
    assert peak_error(jl.map_to_alm(gradient, patch, 1), modes) < 1e-5


def test_leading_axes_and_vmap_batch_alike(sky):
    alm = np.stack([random_alm(16, seed)[1:] for seed in range(6)]).reshape(2, 3, 2, -1)
    expected = [hp.alm2map_spin(list(a), 8, 2, 16) for a in alm.reshape(6, 2, -1)]
    expected = np.array([q + 1j * u for q, u in expected]).reshape(2, 3, -1)
    assert peak_error(jl.alm_to_map(alm, sky, 2), expected) < 1e-5
    mapped = jax.vmap(lambda a: jl.alm_to_map(a, sky, 2), in_axes=1, out_axes=1)(alm)
    assert peak_error(mapped, expected) < 1e-5
    assert jl.alm_to_map(alm[:0], sky, 2).shape == (0, 3, 768)


@pytest.mark.parametrize("spin", [0, 2])
def test_gradients_in_both_modes(spin):
    with jax.enable_x64():
        sky, alm = jl.Sphere(2, dtype="float64"), jnp.asarray(random_alm(4))

        def bent(alm):
            return jl.map_to_alm(jl.alm_to_map(alm, sky, spin) ** 2, sky, spin, iterations=0)

        check_grads(jax.jit(bent), (alm[1:] if spin else alm[0],), order=1)


def test_new_maps_and_a_new_plan_do_not_retrace(sky):
    chex.clear_trace_counter()
    analyse = jax.jit(chex.assert_max_traces(lambda x, s: jl.map_to_alm(x, s, 0, 0), n=1))
    first, second = analyse(np.ones(768), sky), analyse(np.full(768, 2.0), jl.Sphere(8))
    np.testing.assert_allclose(second[0], 2 * first[0], 1e-6)


def lowered(sky, platform):
    kappa = jax.ShapeDtypeStruct(sky.pixel_shape, "float32")
    traced = jax.jit(jl.shear_from_convergence).trace(kappa, sky)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def test_program_hardly_grows_with_nside(sky):
    assert lowered(jl.Sphere(64), "cpu").count("\n") <= 2 * lowered(sky, "cpu").count("\n")


@pytest.mark.parametrize(
    ("platform", "nside", "memory_gb"),
    [("cpu", 8, 1), ("cuda", 65, 1), ("tpu", 65, 1), ("cuda", 32, 0.001), ("tpu", 32, 0.001)],
)
def test_products_are_exact_and_nothing_calls_back(platform, nside, memory_gb):
    text = lowered(jl.Sphere(nside, memory_gb=memory_gb), platform)
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all("HIGHEST, HIGHEST" in line for line in products)
    assert "callback" not in text


def test_precision_follows_the_input():
    with jax.enable_x64():
        single, double = jl.Sphere(2), jl.Sphere(2, dtype="float64")
        assert jl.map_to_alm(np.ones(48, "float32"), double, iterations=1).dtype == "complex64"
        assert jl.map_to_alm(np.ones(48), double, iterations=1).dtype == "complex128"
        assert jl.map_to_alm(np.ones(48), single, iterations=1).dtype == "complex64"


@pytest.mark.parametrize("dtype", [">f4", ">f8", ">i4", "uint8"])
def test_foreign_byte_orders_and_integers(sky, dtype):
    pixels = np.arange(768) % 100
    expected = jl.map_to_alm(pixels.astype("float32"), sky)
    np.testing.assert_array_equal(jl.map_to_alm(pixels.astype(dtype), sky), expected)


def test_white_modes_have_unit_power(sky):
    modes = np.asarray(sky.white_modes(jax.random.key(0), (2000,), "float32"))
    np.testing.assert_allclose(np.mean(abs(modes) ** 2, axis=0), 1, rtol=0.12)
    assert not modes[:, :17].imag.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: jl.Sphere(0), "nside must be an integer"),
        (lambda s: jl.Sphere(8.5), "nside must be an integer"),
        (lambda s: jl.Sphere(8, 24), "lmax must be an integer from 0 to 23"),
        (lambda s: jl.Sphere(8, spins=(3,)), "spins must be a sequence"),
        (lambda s: jl.Sphere(8, dtype="float64"), "32-bit mode"),
        (lambda s: jl.Sphere(4096), "needs at least .* GB"),
        (lambda s: jl.map_to_alm(np.ones(100), s), "maps has shape .* no HEALPix size"),
        (lambda s: jl.map_to_alm(np.ones(192), s), r"maps has shape \(192,\).*768"),
        (lambda s: jl.map_to_alm(np.ones(768), s, spin=2), "maps must be complex"),
        (lambda s: jl.map_to_alm(np.ones(768, complex), s), "maps is complex"),
        (lambda s: jl.map_to_alm(np.ones(768), s, spin=3), "spin must be 0, 1 or 2"),
        (lambda s: jl.map_to_alm(np.ones(768), s, spin=1), "must be complex for spin 1"),
        (lambda s: jl.map_to_alm(np.ones(768, complex), s, spin=1), "spin 1 is needed"),
        (lambda s: jl.map_to_alm(np.ones(768), s, iterations=-1), "iterations must be"),
        (lambda s: jl.alm_to_map(np.ones(5), s), r"alm has shape \(5,\).*153"),
        (lambda s: jl.alm_to_map(np.ones(153), s, spin=2), r"\(2, 153\)"),
        (lambda s: jl.alm_to_map(np.ones(153), jl.Sphere(8, spins=(2,))), "spin 0 is needed"),
        (lambda s: s.per_mode(jnp.ones(5)), "5 multipoles, but lmax = 16"),
    ],
)
def test_bad_input_is_named(sky, call, message):
    with pytest.raises(ValueError, match=message):
        call(sky)


@pytest.mark.parametrize("bad", [np.nan, np.inf, hp.UNSEEN, np.ma.masked])
def test_bad_pixels_raise(sky, bad):
    pixels = np.ma.ones(768)
    pixels[7] = bad
    with pytest.raises(ValueError, match="maps holds NaN, infinite, UNSEEN or masked"):
        jl.map_to_alm(pixels, sky)
