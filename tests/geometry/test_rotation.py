import chex
import healpy as hp
import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy.spatial.transform import Rotation

import jaxlens as jl
from benchmarks.harness import peak_error
from benchmarks.reference import rotation as reference

FRAMES = ("galactic", "equatorial")
MATRIX = Rotation.from_rotvec([0.4, -1.1, 2.0]).as_matrix()
#: A traceless tensor, whose quadrupole has every order.
TENSOR = np.array([[0.3, 0.5, -0.2], [0.5, 0.4, 0.7], [-0.2, 0.7, -0.7]])


def quadrupole(nside, tensor):
    """The convergence n.T.n and its shear."""
    out, south, east = reference.frame(*hp.pix2ang(nside, np.arange(12 * nside**2)))
    basis = south + 1j * east
    return np.sum(out @ tensor * out, -1), -np.sum(basis @ tensor * basis, -1) / 3


@pytest.fixture(scope="module")
def plan():
    return jl.RotationPlan(jl.Sphere(8), FRAMES)


@pytest.fixture(scope="module")
def halve():
    return jl.RegridPlan(16, 8)


def test_frames_put_known_directions_in_their_places():
    for source, direction, ra_dec in [
        ("galactic", [0, 0, 1], [192.8595, 27.1283]),
        ("galactic", [1, 0, 0], [266.4050, -28.9362]),
        ("ecliptic", [0, 0, 1], [270, 66.5607]),
    ]:
        actual = hp.vec2ang(jl.frame_rotation(source, "equatorial") @ direction, lonlat=True)
        np.testing.assert_allclose(np.ravel(actual), ra_dec, atol=2e-4)
    np.testing.assert_allclose(jl.frame_rotation("galactic", "galactic"), np.eye(3), atol=1e-12)


@pytest.mark.parametrize(("nside", "dtype", "error"), [(8, "f8", 1e-12), (33, "f4", 2e-6)])
def test_coefficients_match_healpy_and_the_generator(nside, dtype, error):
    alm = reference.random_alm(2 * nside)
    expected = [hp.Rotator(coord="GC").rotate_alm(one) for one in alm]
    with jax.enable_x64(dtype == "f8"):
        plan = jl.RotationPlan(jl.Sphere(nside, spins=(), dtype=dtype), FRAMES)
        assert peak_error(jl.rotate_alm(alm, plan), np.array(expected)) < error
        # Euler's angles are degenerate for all but the first.
        for turn in ([0.4, -1.1, 2], [0, 0, 0], [0, 0, 1], [np.pi, 0, 0], [1e-9, 0, 2]):
            matrix = Rotation.from_rotvec(turn).as_matrix()
            actual = jl.rotate_alm(alm, plan.with_rotation(matrix))
            assert peak_error(actual, reference.rotate_alm(alm, 2 * nside, matrix)) < error


@pytest.mark.slow
def test_high_degrees_match_healpy():
    alm = reference.random_alm(1100)[0]
    plan = jl.RotationPlan(jl.Sphere(550, spins=()), FRAMES)
    assert peak_error(jl.rotate_alm(alm, plan), hp.Rotator(coord="GC").rotate_alm(alm)) < 2e-6


def test_maps_match_healpy_and_a_rotated_tensor(plan):
    alm = reference.random_alm(8)
    maps = hp.alm2map(alm, 8)
    _, q, u = hp.alm2map([hp.Rotator(coord="GC").rotate_alm(one) for one in alm], 8)
    assert peak_error(jl.rotate_maps(maps[1] + 1j * maps[2], plan, spin=2), q + 1j * u) < 1e-4
    before, after = quadrupole(8, TENSOR), quadrupole(8, MATRIX @ TENSOR @ MATRIX.T)
    for spin, old, new in zip((0, 2), before, after, strict=True):
        assert peak_error(jl.rotate_maps(old, plan.with_rotation(MATRIX), spin=spin), new) < 1e-5


def test_rotation_under_transformations(plan):
    rotate = jax.jit(jax.vmap(chex.assert_max_traces(jl.rotate_alm, 1), (0, None)))
    alm = reference.random_alm(16).astype(np.complex64)
    there = rotate(alm, plan)
    assert peak_error(rotate(there, plan.with_rotation(FRAMES[::-1])), alm) < 1e-5
    check_grads(lambda x: rotate(x, plan), (alm,), order=1, eps=1.0)
    assert "HIGHEST, HIGHEST" in rotate.lower(alm, plan).as_text()


def test_uniform_shear_at_the_pole_keeps_its_modulus(halve):
    gamma = np.exp(-2j * hp.pix2ang(16, np.arange(3072))[1])
    assert jl.regrid_maps(gamma, halve, spin=2)[0] == pytest.approx(-1j, abs=1e-3)
    assert abs(hp.ud_grade(gamma.real, 8) + 1j * hp.ud_grade(gamma.imag, 8))[0] < 0.86


@pytest.mark.parametrize(("nside", "new", "dtype"), [(16, 8, "f4"), (6, 2, "f8")])
def test_weighted_means_match_transport_along_great_circles(nside, new, dtype):
    g1, g2, weights = np.random.default_rng(0).normal(size=(3, 2, 12 * nside**2))
    weights = np.maximum(weights, 0)
    with jax.enable_x64(dtype == "f8"):
        plan = jl.RegridPlan(nside, new)
        for spin, maps in ((0, g1), (2, g1 + 1j * g2)):
            actual = jl.regrid_maps(np.where(weights > 0, maps, np.nan), plan, weights, spin=spin)
            assert actual.real.dtype == dtype
            error = peak_error(actual, reference.degrade(maps, new, weights))
            assert error < 20 * np.finfo(dtype).eps


@pytest.mark.parametrize(("dtype", "value"), [("u1", 255), (">i2", 20_000), (">i4", 2**30)])
def test_integers_do_not_overflow(halve, dtype, value):
    np.testing.assert_array_equal(jl.regrid_maps(np.full(3072, value, dtype), halve), value)


def test_pixel_rotation_matches_healpy_and_a_rotated_tensor():
    plan, matrix = jl.RegridPlan(16, rotation=FRAMES), jl.frame_rotation(*FRAMES)
    (kappa, gamma), after = quadrupole(16, TENSOR), quadrupole(16, matrix @ TENSOR @ matrix.T)
    t, q, u = hp.Rotator(coord="GC").rotate_map_pixel([kappa, gamma.real, gamma.imag])
    for spin, old, new, healpy in zip((0, 2), (kappa, gamma), after, (t, q + 1j * u), strict=True):
        actual = jl.regrid_maps(old, plan, spin=spin)
        # The steepest slope is twice the peak per radian: allow a third of a pixel.
        assert peak_error(actual, new) < 2 * hp.nside2resol(16) / 3
        # healpy interpolates shear's components as scalars, which fails at the poles.
        assert np.median(abs(actual - healpy)) < 0.01 * abs(new).max()

    north = np.arange(3072) < 1000
    covered = np.asarray(jl.regrid_maps(north, plan))
    assert covered.sum() == pytest.approx(1000, rel=2e-3)
    constant = jl.regrid_maps(np.where(north, 5, hp.UNSEEN), plan, north)
    np.testing.assert_allclose(constant, 5.0 * (covered > 0), rtol=1e-6)


def test_rotations_that_take_pixels_to_pixels_move_noise_exactly():
    gamma = np.random.default_rng(1).normal(size=(3072, 2)) @ [1, 1j]
    theta, phi = hp.pix2ang(16, np.arange(3072))
    plan = jl.RegridPlan(16, rotation=np.diag([1, -1, -1]))
    expected = gamma[hp.ang2pix(16, np.pi - theta, -phi)]
    assert peak_error(jl.regrid_maps(gamma, plan, spin=2), expected) < 1e-6


def test_regridding_under_transformations(halve):
    @jax.jit
    @chex.assert_max_traces(1)
    def degrade(gamma, weights, plan):
        return jax.vmap(lambda x, w: jl.regrid_maps(x, plan, w, spin=2))(gamma, weights)

    g1, g2, weights = np.random.default_rng(2).uniform(1, 2, (3, 2, 3072)).astype(np.float32)
    check_grads(lambda *x: degrade(*x, halve), (g1 + 1j * g2, weights), order=1, eps=0.01)
    spoilt = degrade(g1 + 1j * g2, weights * np.float32([[1], [-1]]), halve)
    assert np.isnan(spoilt).mean(1).tolist() == [0, 1]

    slopes = jax.jit(jax.grad(lambda x, w: abs(degrade(x, w, halve).sum()), (0, 1)))
    weights[:, :100] = 0
    clean = slopes(g1 + 0j, weights)
    chex.assert_tree_all_finite(clean)
    chex.assert_trees_all_equal(slopes(np.where(weights > 0, g1 + 0j, np.nan), weights), clean)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r, d: r.with_rotation(-np.eye(3)), "reflection"),
        (lambda r, d: r.with_rotation(2 * np.eye(3)), "orthogonal"),
        (lambda r, d: r.with_rotation([0.1, 0.2, 0.3]), "3 x 3 matrix"),
        (lambda r, d: r.with_rotation(("galactic", "E")), "one of equatorial"),
        (lambda r, d: jl.RotationPlan(r.sky, FRAMES, memory_gb=0), "needs .* GB"),
        (lambda r, d: jl.RotationPlan(jl.Patch((4, 4), 1), FRAMES), "must be a Sphere"),
        (lambda r, d: jl.rotate_alm(np.ones(5), r), "153 modes"),
        (lambda r, d: jl.rotate_maps(np.ones(768, complex), r), "pass spin=2"),
        (lambda r, d: jl.rotate_maps(np.full(768, np.nan), r), "holds NaN"),
        (lambda r, d: jl.RegridPlan(8, 16), "new_nside must be"),
        (lambda r, d: jl.RegridPlan(8192, 512), "needs 9.66 GB"),
        (lambda r, d: jl.regrid_maps(np.ones(768), d), "3072 pixels"),
        (lambda r, d: jl.regrid_maps(np.ones(3072, complex), d), "pass spin=2"),
        (lambda r, d: jl.regrid_maps(np.full(3072, hp.UNSEEN), d), "UNSEEN"),
        (lambda r, d: jl.regrid_maps(np.ones(3072), d, -np.ones(3072)), "non-negative"),
        (lambda r, d: jl.regrid_maps(np.ones((2, 2, 3072)), d, np.ones((2, 3072))), "every axis"),
    ],
)
def test_bad_input_is_named(plan, halve, call, message):
    with pytest.raises(ValueError, match=message):
        call(plan, halve)
