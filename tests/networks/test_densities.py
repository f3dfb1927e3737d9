"""The two densities of likelihood estimation, with random weights and parts switched off."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.test_util import check_grads

from benchmarks.reference import likelihoods as reference
from jaxlens import storage
from jaxlens.networks.flows import MaskedAutoregressiveFlow
from jaxlens.networks.mixture import MixtureDensity

RNG = np.random.default_rng(0)
VALUES, CONDITIONS = np.float32(RNG.normal(size=(6, 3))), np.float32(RNG.normal(size=(6, 2)))
KINDS = {
    "affine": (MaskedAutoregressiveFlow, {"layers": 3}, reference.maf_log_prob),
    "spline": (MaskedAutoregressiveFlow, {"layers": 3, "bins": 3}, reference.maf_log_prob),
    "mixture": (MixtureDensity, {"components": 3}, reference.mdn_log_prob),
}


def random_density(kind, count=3, width=7, dimensions=3):
    constructor, sizes, _ = KINDS[kind]
    rng = np.random.default_rng(count)
    shapes = nnx.eval_shape(lambda: constructor(dimensions, 2, width=7, **sizes, rngs=nnx.Rngs(0)))
    model = jax.tree.map(lambda w: jax.device_put(np.float32(rng.normal(0, 0.2, w.shape))), shapes)
    model.active[...] = jnp.asarray(np.outer(np.arange(3) < count, np.arange(7) < width), "float32")
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_density_matches_the_reference_at_every_size_without_retracing(kind):
    chex.clear_trace_counter()
    evaluate = jax.jit(chex.assert_max_traces(lambda model, *rows: model.log_prob(*rows), n=1))
    for size in [(3, 7), (2, 7), (1, 4)]:
        model = random_density(kind, *size)
        weights = storage.module_arrays(model)
        expected = [KINDS[kind][2](weights, *row) for row in zip(VALUES, CONDITIONS, strict=True)]
        np.testing.assert_allclose(evaluate(model, VALUES, CONDITIONS), expected, rtol=2e-5)


@pytest.mark.parametrize("kind", ["affine", "mixture"])
def test_density_is_normalised(kind):
    grid = np.indices((300, 300), np.float32).T / 10 - 15
    density = np.exp(random_density(kind, 2, 5, dimensions=2).log_prob(grid, CONDITIONS[0]))
    assert density.sum() / 100 == pytest.approx(1, abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_derivatives_in_both_modes_under_vmap(kind):
    with jax.enable_x64(True):
        inputs = jnp.asarray(VALUES, float), jnp.asarray(CONDITIONS, float)
        check_grads(jax.vmap(random_density(kind, 2, 5).log_prob), inputs, order=1, eps=1e-6)


def test_bad_sizes_are_named():
    with pytest.raises(ValueError, match=r"value must have shape \(..., 3\)"):
        random_density("mixture").log_prob(CONDITIONS, CONDITIONS)
    with pytest.raises(ValueError, match="components"):
        MixtureDensity(3, 2, components=0, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="width"):
        MaskedAutoregressiveFlow(3, 2, width=2, rngs=nnx.Rngs(0))
