import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy.linalg import eigh

import jaxlens as jl

KEY, PATCH, COSMO = jax.random.key(0), jl.Patch((64, 64), 6.0), jl.Cosmology()
ARCMIN2 = np.radians(1 / 60) ** 2


@pytest.fixture(scope="module")
def survey():
    """Unequal noise, so that a missing weight shows."""
    nz = jl.csst_survey(bins=3, subsets=2).nz
    return jl.Survey(nz, np.array([1, 6, 3, 2, 8, 4.0]), np.linspace(0.2, 0.35, 6))


@pytest.fixture(scope="module")
def modes(survey):
    return jl.RedshiftModes(COSMO, survey, 3)


def test_modes_solve_the_generalised_eigenproblem(survey, modes):
    signal = np.zeros((6, 6))
    signal[np.triu_indices(6)] = jl.convergence_spectra(COSMO, [300.0], survey.nz)[:, 0]
    signal += np.triu(signal, 1).T
    noise = np.diag(np.asarray(survey.sigma_e**2 / survey.density_arcmin2, float) * ARCMIN2)
    ratios = eigh(signal, noise, eigvals_only=True)[::-1]
    np.testing.assert_allclose(modes.signal_to_noise, ratios, rtol=1e-4, atol=1e-6)
    weights, total = np.asarray(modes.weights, float), 1 / np.sum(1 / np.diag(noise))
    np.testing.assert_allclose(modes.noise_power, total, rtol=1e-5)
    np.testing.assert_allclose(weights @ noise @ weights.T / total, np.eye(3), atol=1e-5)
    np.testing.assert_allclose(weights @ signal @ weights.T / total, np.diag(ratios[:3]), atol=1e-4)
    assert (weights[0] > 0).all()


def test_noise_drawn_in_modes_is_that_of_the_slices(survey, modes):
    slices = jl.add_shape_noise(KEY, np.zeros((4, 6, 64, 64), complex), survey, PATCH)
    direct = modes.add_noise(KEY, np.full((4, 3, 64, 64), 0.5 - 0.25j), PATCH) - (0.5 - 0.25j)
    variance = modes.noise_power / PATCH.pixel_area_sr
    for noise in (modes.project(slices, PATCH), direct):
        parts = np.concatenate([noise.real, noise.imag], 1).swapaxes(0, 1).reshape(6, -1)
        np.testing.assert_allclose(
            parts @ parts.T / parts.shape[1] / variance, np.eye(6), atol=0.04
        )


def test_projection_is_the_matrix_product_on_any_geometry(modes):
    maps, sky = np.random.default_rng(0).normal(size=(2, 6, 48)), jl.Sphere(2, spins=())
    expected = np.asarray(modes.weights)[None] @ maps
    np.testing.assert_allclose(modes.project(maps, sky), expected, atol=1e-6)
    project = jax.jit(jax.vmap(lambda x: modes.project(x * (1 + 2j), sky)))
    np.testing.assert_allclose(project(maps), expected * (1 + 2j), atol=1e-6)
    check_grads(lambda x: modes.add_noise(KEY, project(x), sky).imag, (maps,), 1, eps=1e-2)


def test_bad_input_is_named(survey, modes):
    with pytest.raises(ValueError, match="needs 6 slices"):
        modes.project(np.zeros((3, 64, 64)), PATCH)
    with pytest.raises(ValueError, match="needs 3 modes"):
        modes.add_noise(KEY, np.zeros((6, 64, 64), complex), PATCH)
    with pytest.raises(ValueError, match="count"):
        jl.RedshiftModes(COSMO, survey, 7)
    with pytest.raises(ValueError, match="shape noise"):
        jl.RedshiftModes(COSMO, jl.Survey(survey.nz, 1.0, 0.0))
