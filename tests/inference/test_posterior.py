"""The behaviour of a posterior, on a stored one: a uniform and a normal parameter."""

from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from jax.test_util import check_grads

from jaxlens.inference import NeuralPosterior, OutOfRangeWarning

FILE = Path(__file__).parent / "references" / "posterior_v1.npz"
KEY = jax.random.key(0)
POINTS = np.float32([[0.3, -1.0], [0.25, -1.1], [0.35, -0.8]])
OBSERVED = np.float32([3e-7, -1e-6, -3e-7])
STORED = [3.2940773963928223, 2.780677318572998, 1.7255783081054688]
BATCH = OBSERVED * np.float32([[1], [0.8], [1.3]])


@pytest.fixture(scope="module")
def posterior():
    return NeuralPosterior.load(FILE)


def test_first_format_still_gives_its_densities(posterior):
    np.testing.assert_allclose(posterior.log_prob(POINTS, OBSERVED), STORED, rtol=1e-6, atol=1e-6)
    np.testing.assert_array_equal(posterior.prior.low, [0.1, -np.inf])
    assert len(posterior.history.validation_loss) > posterior.history.best_epoch


def test_saving_again_loses_nothing(posterior, tmp_path):
    posterior.save(tmp_path / "again.npz")
    chex.assert_trees_all_equal(NeuralPosterior.load(tmp_path / "again.npz"), posterior)
    with pytest.raises(FileExistsError):
        posterior.save(tmp_path / "again.npz")


def test_batched_samples_follow_the_normalised_density(posterior):
    cell = np.array([0.4, 3.0]) / 300
    grid = [0.1, -2.5] + (np.indices((300, 300)).reshape(2, -1).T + 0.5) * cell
    mass = np.exp(posterior.log_prob(grid, BATCH[:, None])) * cell.prod()
    np.testing.assert_allclose(mass.sum(axis=1), 1, atol=2e-3)

    samples, log_prob = map(np.asarray, posterior.sample_with_log_prob(KEY, BATCH, len(grid)))
    np.testing.assert_allclose(samples.mean(axis=1), mass @ grid, atol=2e-3)
    np.testing.assert_allclose(samples.var(axis=1), mass @ grid**2 - (mass @ grid) ** 2, rtol=0.03)
    assert np.quantile(abs(posterior.log_prob(samples, BATCH[:, None]) - log_prob), 0.999) < 1e-3
    assert abs(np.corrcoef(samples[:, :, 0])[0, 1]) < 0.02


def test_transformations_and_traced_nan(posterior):
    @jax.jit
    @chex.assert_max_traces(n=1)
    def slopes(posterior, theta, x):
        return jax.vmap(jax.value_and_grad(posterior.log_prob))(theta, x)

    values, gradients = slopes(posterior, POINTS, np.tile(OBSERVED, (3, 1)))
    np.testing.assert_allclose(values, STORED, rtol=1e-5)
    step = np.float32([0, 1e-3])
    above, below = (posterior.log_prob(POINTS + s, OBSERVED) for s in (step, -step))
    np.testing.assert_allclose(gradients[:, 1], (above - below) / 2e-3, rtol=0.01, atol=0.01)

    theta = np.float32([[0.3, -1], [0.6, -1], [0.1, -1]])
    values, gradients = slopes(posterior, theta, BATCH * np.float32([[np.inf], [1], [1]]))
    assert np.isnan(values[0])
    assert values[1] == -np.inf
    chex.assert_tree_all_finite((values[2], gradients[1:]))


def test_methods_can_be_jitted_directly(posterior):
    draw = jax.jit(posterior.sample, static_argnums=2)
    samples = np.asarray(draw(KEY, BATCH * np.float32([[1], [np.nan], [1]]), 4))
    np.testing.assert_array_equal(np.isnan(samples).mean(axis=(1, 2)), [0, 1, 0])


@pytest.mark.slow
def test_derivatives_in_both_modes(posterior):
    def both(theta, x):
        return posterior.log_prob(theta, 1e-6 * x), posterior.sample(KEY, 1e-6 * x, 2)

    with jax.enable_x64(True):
        inputs = POINTS.astype(float), 1e6 * BATCH.astype(float)
        assert {a.dtype.name for a in both(*inputs)} == {"float64"}
        check_grads(jax.jit(both), inputs, order=1, eps=1e-6, atol=1e-4, rtol=1e-4)


def test_bad_input_is_named(posterior):
    with pytest.raises(ValueError, match="x_observed holds NaN"):
        posterior.sample(KEY, [np.nan, 0, 0], 1)
    with pytest.raises(ValueError, match=r"x_observed must be real and of shape \(..., 3\)"):
        posterior.sample(KEY, OBSERVED[:2], 1)
    with pytest.raises(ValueError, match="n must be"):
        posterior.sample(KEY, OBSERVED, 0)
    with pytest.raises(ValueError, match="theta holds NaN"):
        posterior.log_prob([np.nan, 0], OBSERVED)
    with pytest.raises(ValueError, match="do not broadcast"):
        posterior.log_prob(POINTS[:2], BATCH)
    with pytest.warns(OutOfRangeWarning, match="feature 1"):
        posterior.log_prob(POINTS, OBSERVED * [1, 100, 1])
