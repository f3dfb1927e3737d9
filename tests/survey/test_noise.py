import chex
import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy import stats

from benchmarks.reference import survey as reference
from jaxlens.cosmology import RedshiftDistribution
from jaxlens.geometry import Patch, Sphere
from jaxlens.simulate._threefry import threefry
from jaxlens.survey import Survey, add_shape_noise
from jaxlens.survey._deviates import normal_pair, uniform_pair

KEY = jax.random.key(0)
PATCH = Patch((400, 400), 2.0)
SMALL = Patch((3, 4), 2.0)
PIXELS = 400 * 400
NZ = RedshiftDistribution([0.5, 1.0], np.eye(2))
both_methods = pytest.mark.parametrize("per_galaxy", [False, True])


def observe(shear, galaxies, sigma_e=0.288, **options):
    gamma = np.full((2, *PATCH.shape), shear, complex)
    survey = Survey(NZ, np.divide(galaxies, 4), sigma_e)
    return np.asarray(add_shape_noise(KEY, gamma, survey, PATCH, **options), complex).reshape(2, -1)


def test_hash_is_threefry():
    words, *counters = np.random.default_rng(0).integers(2**32, size=(3, 2), dtype=np.uint32)
    expected = jax.extend.random.threefry_2x32(words, np.concatenate(counters))
    np.testing.assert_array_equal(np.concatenate(jax.jit(threefry)(words, *counters)), expected)


def test_deviates_are_box_muller_and_normal():
    draws = jax.jit(
        lambda key: [f(key, (400, 400), "float32") for f in (uniform_pair, normal_pair)]
    )
    (u, v), (x, y) = np.array(draws(KEY), float).reshape(2, 2, -1)
    expected = np.sqrt(-2 * np.log(u)) * np.exp(2j * np.pi * (v - 0.5))
    np.testing.assert_allclose(x + 1j * y, expected, atol=5e-6)
    for sample in (x, y, (x + y) / 2**0.5):
        assert stats.kstest(sample, "norm").pvalue > 0.01


@both_methods
def test_dispersion_is_per_component_and_per_slice(per_galaxy):
    seen = observe(0, [9, 1.5], [0.3, 0.2], per_galaxy=per_galaxy)
    for part in (seen.real, seen.imag):
        np.testing.assert_allclose(part.std(1), [0.1, 0.2 / 1.5**0.5], rtol=0.007)


@both_methods
@pytest.mark.parametrize("shear", [0.02 - 0.01j, -0.3 + 0.3j])
def test_moments_are_those_of_lensed_shapes(per_galaxy, shear):
    mean, covariance = reference.ellipticity_moments(shear, 0.288)
    for seen, number in zip(observe(shear, [9, 2.4], per_galaxy=per_galaxy), [9, 2.4], strict=True):
        variance = covariance[0, 0] / number
        assert abs(seen.mean() - mean) < 4 * (variance / PIXELS) ** 0.5
        error = 4 * variance * (2 / PIXELS) ** 0.5
        np.testing.assert_allclose(np.cov(seen.real, seen.imag), covariance / number, atol=error)


@pytest.mark.parametrize(("shear", "tolerance"), [(0.3j, 1e-5), (0.3 + 0.4j, 1e-3)])
def test_variance_series(shear, tolerance):
    ratio = np.var(observe(shear, 1) - shear) / np.var(observe(0, 1))
    expected = reference.ellipticity_moments(shear, 0.288)[1][0, 0] / 0.288**2
    assert ratio == pytest.approx(expected, rel=tolerance)


def test_single_galaxies_follow_the_lensing_formula():
    shear = 0.3 - 0.2j
    shape = observe(0, 1, per_galaxy=True)
    expected = (shape + shear) / (1 + shape * np.conj(shear))
    np.testing.assert_allclose(observe(shear, 1, per_galaxy=True), expected, atol=1e-5)
    assert np.mean(abs(shape) > 1) == pytest.approx(0.0024, abs=3e-4)


@both_methods
def test_counts_set_each_pixel_and_empty_ones_are_zero(per_galaxy):
    counts = np.random.default_rng(0).integers(3, size=PATCH.shape) ** 2
    seen = observe(0.01, 100, per_galaxy=per_galaxy, counts=counts)
    spread = [seen[:, counts.ravel() == n].real.std() for n in (1, 4)]
    np.testing.assert_allclose(spread, [0.288, 0.144], rtol=0.01)
    assert not seen[:, counts.ravel() == 0].any()


def test_sphere_draws_are_independent_repeatable_and_free_of_batch_size():
    sky, survey = Sphere(16), Survey(NZ, 1e-3, 0.3)
    gamma = np.zeros((3, 2, 3072), complex)
    seen, again, other = (
        np.asarray(add_shape_noise(jax.random.key(seed), gamma, survey, sky)) for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(seen, again)
    first = add_shape_noise(jax.random.key(1), gamma[0], survey, sky)
    np.testing.assert_allclose(first, seen[0], atol=1e-7)
    rows = np.reshape([seen.real, seen.imag, other.real, other.imag], (-1, 3072))
    assert abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 0.08
    galaxies = 1e-3 * 41252.96 * 3600 / 3072
    assert rows.std() == pytest.approx(0.3 / galaxies**0.5, rel=0.01)


@both_methods
def test_vmap_without_retrace_and_bad_traced_values(per_galaxy):
    def one(key, gamma, density):
        return add_shape_noise(key, gamma, Survey(NZ, density, 0.3), SMALL, per_galaxy=per_galaxy)

    chex.clear_trace_counter()
    many = jax.jit(jax.vmap(chex.assert_max_traces(one, 1)))
    keys, gamma = jax.random.split(KEY, 3), np.full((3, 2, 3, 4), 0.1j)
    result = many(keys, gamma, np.array([1.0, 2.3, 0.6]))
    np.testing.assert_allclose(result[1], one(keys[1], gamma[1], 2.3), atol=1e-6)
    gamma[2] = 1.5
    result = many(keys, gamma, np.array([1.0, -1.0, 1.0]))
    assert np.isfinite(result[0]).all()
    assert np.isnan(result[1:]).all()


@both_methods
def test_derivatives_in_both_modes(per_galaxy):
    @jax.jit
    def noisy(gamma, density, sigma_e):
        survey = Survey(NZ, density, sigma_e)
        return add_shape_noise(KEY, gamma, survey, SMALL, per_galaxy=per_galaxy)

    with jax.enable_x64():
        gamma = jnp.asarray(np.linspace(0, 0.2 + 0.1j, 24).reshape(2, 3, 4))
        inputs = gamma, jnp.array([0.6, 1.1]), jnp.array([0.3, 0.2])
        check_grads(noisy, inputs, order=1, eps=1e-6)


@pytest.mark.parametrize(
    ("gamma", "options", "message"),
    [
        (np.zeros((2, 3, 4)), {}, "gamma must be complex"),
        (np.zeros((1, 3, 4), complex), {}, "survey's 2 slices"),
        (np.full((2, 3, 4), np.nan, complex), {}, "gamma holds NaN"),
        (np.full((2, 3, 4), 1j), {}, "modulus below 1"),
        (np.zeros((2, 3, 4), complex), {"per_galaxy": True}, "at least one galaxy"),
        (np.zeros((2, 3, 4), complex), {"counts": -np.ones((3, 4))}, "counts must be"),
        (np.zeros((2, 3, 4), complex), {"counts": np.ones((3, 3, 4))}, "counts has shape"),
    ],
)
def test_bad_input(gamma, options, message):
    with pytest.raises(ValueError, match=message):
        add_shape_noise(KEY, gamma, Survey(NZ, 0.1, 0.3), SMALL, **options)
