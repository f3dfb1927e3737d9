import healpy
import jax
import numpy as np
import pytest
from jax.test_util import check_grads

from jaxlens.geometry import Patch, Sphere
from jaxlens.simulate import correlated_gaussian_fields, gaussian_fields
from jaxlens.simulate._threefry import unrolled

KEY, PATCH = jax.random.key(0), Patch((32, 33), 10.0)
ELL = np.asarray(PATCH.spectrum_ell)


def white(matrix):
    """The covariance per multipole that gives pixels this covariance."""
    return np.multiply.outer(matrix, np.full(ELL.size, PATCH.pixel_area_sr))


@pytest.mark.parametrize(
    ("new_key", "dtype", "partitionable"),
    [
        (jax.random.key, "float32", True),
        (jax.random.PRNGKey, "complex64", True),
        (jax.random.key, "float64", True),
        (jax.random.key, "float32", False),
        (lambda seed: jax.random.key(seed, impl="rbg"), "float32", True),
    ],
)
def test_an_unrolled_key_draws_what_jax_draws(new_key, dtype, partitionable):
    with jax.enable_x64(dtype == "float64"), jax.threefry_partitionable(partitionable):
        keys = jax.random.split(new_key(3))
        draw = jax.jit(jax.vmap(lambda key: jax.random.normal(key, (3, 7), dtype)))
        np.testing.assert_array_equal(draw(unrolled(keys)), draw(keys))


def test_spectrum_on_the_sphere_matches_anafast():
    spectrum = np.append([0, 0], 1 / np.arange(2, 17) ** 2)
    maps = np.asarray(gaussian_fields(KEY, spectrum, Sphere(8, spins=(0,)), (400,)))
    measured = np.mean([healpy.anafast(sky, lmax=16) for sky in maps], 0)
    np.testing.assert_allclose(measured, spectrum, rtol=0.1, atol=1e-9)
    assert np.mean(measured[2:] / spectrum[2:]) == pytest.approx(1, abs=0.015)


def test_realisations_are_independent_repeatable_and_ignore_the_batch_size():
    maps = np.asarray(gaussian_fields(KEY, white([1, 4]), PATCH, (3,)))
    np.testing.assert_allclose(maps.std((0, 2, 3)), [1, 2], rtol=0.04)
    assert abs(np.corrcoef(maps.reshape(6, -1)) - np.eye(6)).max() < 0.1
    np.testing.assert_allclose(gaussian_fields(KEY, white([1, 4]), PATCH), maps[0], atol=1e-5)


@pytest.mark.parametrize("matrix", [[[1, -0.5], [-0.5, 4]], [[1e-12, 5e-7], [5e-7, 1]]])
def test_cross_covariance(matrix):
    maps = np.asarray(correlated_gaussian_fields(KEY, white(matrix), PATCH, (50,)), float)
    np.testing.assert_allclose(np.cov(maps.swapaxes(0, 1).reshape(2, -1)), matrix, rtol=0.05)


def test_singular_covariance_gives_identical_maps():
    covariance = white(np.ones((2, 2))) * (ELL > 0)
    maps = np.asarray(correlated_gaussian_fields(KEY, covariance, PATCH, (50,)))
    assert maps.std() == pytest.approx(1, rel=0.02)
    np.testing.assert_allclose(maps[:, 0], maps[:, 1], atol=1e-5)


@pytest.mark.parametrize("matrix", [[[1, 1.1], [1.1, 1]], [[1, 0], [0.5, 1]], [[1, 0], [0, -1]]])
def test_impossible_covariance_names_the_multipole(matrix):
    covariance = white(np.eye(2))
    covariance[..., 3] = matrix
    with pytest.raises(ValueError, match=f"ell = {ELL[3]:g}"):
        correlated_gaussian_fields(KEY, covariance, PATCH)
    assert np.isnan(jax.jit(correlated_gaussian_fields)(KEY, covariance, PATCH)).all()


def test_gradients_where_eigenvalues_repeat():
    @jax.jit
    def draw(matrix):
        return correlated_gaussian_fields(KEY, (matrix + matrix.T)[..., None] * white([[1]]), PATCH)

    with jax.enable_x64():
        check_grads(draw, (np.eye(2),), 1, eps=1e-6)


def test_bad_spectra():
    with pytest.raises(ValueError, match=rf"\(5,\).* {ELL.size} multipoles"):
        gaussian_fields(KEY, np.ones(5), PATCH)
    with pytest.raises(ValueError, match="negative"):
        gaussian_fields(KEY, white(-1), PATCH)
    with pytest.raises(ValueError, match="fields, fields"):
        correlated_gaussian_fields(KEY, white([1, 1]), PATCH)
