import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.test_util import check_grads

from benchmarks.reference import flows as reference
from jaxlens import storage
from jaxlens.networks import Flow
from jaxlens.networks.flows import draw_noise
from jaxlens.networks.spline import rational_quadratic

RNG = np.random.default_rng(0)
VALUES = np.float32(1.5 * RNG.normal(size=(6, 3)))
CONDITIONS = np.float32(RNG.normal(size=(6, 2)))


def random_flow(bins, seed=0):
    rng = np.random.default_rng(seed)
    shapes = nnx.eval_shape(lambda: Flow(3, 2, bins=bins, width=7, blocks=2, rngs=nnx.Rngs(0)))
    return jax.tree.map(lambda w: jax.device_put(np.float32(rng.normal(0, 0.3, w.shape))), shapes)


@pytest.mark.parametrize("bins", [0, 4])
@pytest.mark.parametrize("seed", range(3))
def test_density_matches_the_reference_and_inverts(bins, seed):
    flow = random_flow(bins, seed)
    weights = storage.module_arrays(flow)
    expected = [reference.log_prob(weights, *row) for row in zip(VALUES, CONDITIONS, strict=True)]
    np.testing.assert_allclose(flow.log_prob(VALUES, CONDITIONS), expected, rtol=2e-5)
    noise, log_det = flow.to_noise(VALUES, CONDITIONS)
    values, inverse_log_det = flow.from_noise(noise, CONDITIONS)
    np.testing.assert_allclose(values, VALUES, atol=1e-4)
    np.testing.assert_allclose(inverse_log_det, -log_det, atol=1e-4)


@pytest.mark.parametrize("bins", [0, 4])
def test_log_determinant_matches_autodiff_without_retracing(bins):
    chex.clear_trace_counter()
    batched = jax.vmap(jax.jacfwd(Flow.to_noise, 1, has_aux=True), (None, 0, 0))
    jacobians = jax.jit(chex.assert_max_traces(lambda *args: batched(*args), n=1))
    for seed in range(2):
        jacobian, log_det = jacobians(random_flow(bins, seed), VALUES, CONDITIONS)
        np.testing.assert_allclose(np.linalg.slogdet(jacobian)[1], log_det, atol=1e-4)
        assert np.all(np.asarray(jacobian) != 0)


@pytest.mark.parametrize("inverse", [False, True])
def test_spline_has_finite_gradients_at_and_beyond_its_ends(inverse):
    values = np.float32([-100, -3, 0, 3, 100, -2.9999998, 2.9999998])
    parameters = np.float32(RNG.normal(size=(12, 7)))

    def total(values, parameters):
        outputs = rational_quadratic(values, parameters, inverse)
        return outputs[0].sum() + outputs[1].sum(), outputs

    gradients, outputs = jax.jit(jax.grad(total, (0, 1), has_aux=True))(values, parameters)
    mapped, log_slope = np.asarray(outputs)
    chex.assert_tree_all_finite(gradients)
    np.testing.assert_array_equal(mapped[[0, 1, 3, 4]], values[[0, 1, 3, 4]])
    np.testing.assert_array_equal(log_slope[[0, 1, 3, 4]], 0)
    np.testing.assert_allclose(mapped[5:], values[5:], atol=1e-4)
    assert abs(mapped[2]) > 0.01


def test_extreme_splines_invert_in_float64():
    values, parameters = RNG.uniform(-3, 3, 500), 5 * RNG.normal(size=(12, 500))
    expected = np.array(
        [reference.spline(*pair) for pair in zip(values, parameters.T, strict=True)]
    )
    with jax.enable_x64(True):
        spline = jax.jit(rational_quadratic, static_argnums=2)
        np.testing.assert_allclose(spline(values, parameters, False), expected.T, atol=1e-9)
        inverted, log_slope = np.asarray(spline(expected[:, 0], parameters, True))
    np.testing.assert_allclose(inverted, values, atol=1e-6)
    np.testing.assert_allclose(log_slope, -expected[:, 1], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["to_noise", "from_noise"])
def test_derivatives_in_both_modes(method):
    with jax.enable_x64(True):
        inputs = jnp.asarray(VALUES, float), jnp.asarray(CONDITIONS, float)
        check_grads(getattr(random_flow(4), method), inputs, order=1, eps=1e-6)


def test_conditions_broadcast_over_samples():
    flow = random_flow(0)
    samples = np.asarray(flow.sample(jax.random.key(0), CONDITIONS, 2000))
    noise = np.asarray(flow.to_noise(samples, CONDITIONS[:, None])[0])
    np.testing.assert_allclose(noise.mean(axis=1), 0, atol=0.08)
    np.testing.assert_allclose(noise.std(axis=1), 1, atol=0.06)
    np.testing.assert_allclose(noise[:, 0], flow.to_noise(samples[:, 0], CONDITIONS)[0], atol=1e-4)


def test_a_key_draws_the_noise_that_jax_would():
    key, shape = jax.random.key(0), (3, 5, 2)
    np.testing.assert_allclose(draw_noise(key, shape, "f4"), jax.random.normal(key, shape), 1e-6)


def test_bad_sizes_are_named():
    with pytest.raises(ValueError, match=r"condition must have shape \(..., 2\)"):
        random_flow(0).log_prob(VALUES, VALUES)
    for name, size in [("width", 2), ("bins", 1), ("layers", 0)]:
        with pytest.raises(ValueError, match=name):
            Flow(3, 2, **{name: size}, rngs=nnx.Rngs(0))
