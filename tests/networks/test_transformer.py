from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from flax import nnx

import jaxlens as jl
from benchmarks.harness import peak_error
from benchmarks.reference import harmonic
from benchmarks.reference import transformer as reference

SMALL = {"slices": 3, "modes": 2, "scales": 3, "hidden": 4, "width": 8, "heads": 2, "depth": 1}


def fields(count, seed=0):
    """Shear whose amplitude is the first parameter, under a mask."""
    rng = np.random.default_rng(seed)
    theta = rng.uniform(1, 3, (count, 2)).astype("float32")
    kappa = rng.normal(size=(count, 2, 3, 9, 9)) + rng.normal(size=(count, 2, 1, 9, 9))
    kappa *= 0.01 * theta[:, 0].reshape(-1, 1, 1, 1, 1)
    gamma = harmonic.patch_shear(kappa) * (rng.random((count, 2, 1, 9, 9)) > 0.1)
    return np.asarray(jl.shear_to_channels(gamma)), theta


def adapted(**options):
    network = jl.initialise(jax.random.key(0), jl.ShearTransformer, **SMALL, **options)
    network.adapt(*fields(64))
    return network


@pytest.fixture(scope="module")
def network():
    return adapted()


def test_the_papers_input_gives_128_features():
    def predict(maps):
        return jl.ShearTransformer(rngs=nnx.Rngs(0))(maps)

    shapes = jax.eval_shape(predict, jax.ShapeDtypeStruct((5, 2, 16, 4, 64, 64), "float32"))
    assert shapes.features.shape == (5, 128)
    assert shapes.mean.shape == shapes.sigma.shape == (5, 2)


@pytest.mark.parametrize("spin", [2, 0])
def test_forward_pass_matches_numpy(spin):
    network, (maps, _) = adapted(spin=spin), fields(16, 1)
    maps = maps if spin else np.repeat(maps[:, :1], 2, axis=1)
    expected = reference.predict(jl.storage.module_arrays(network), dict(network.config), maps)
    prediction = network(maps)
    for actual, wanted in zip(jax.tree.leaves(prediction), expected, strict=True):
        assert peak_error(actual, wanted) < 1e-4


def test_blocks_have_no_order_and_samples_do_not_mix(network):
    maps, _ = fields(16, 1)
    features = np.asarray(network(maps).features)
    assert peak_error(network(maps[:, :, :, ::-1]).features, features) < 1e-4
    assert peak_error(jax.vmap(network)(maps).features, features) < 1e-4


def test_rows_on_disk_are_compressed_a_batch_at_a_time(network, recorded):
    maps = fields(40, 1)[0]
    disk = recorded(maps)
    assert peak_error(network.features(disk)[24:], network(maps[24:]).features) < 1e-5
    assert disk.reads == [16, 16, 8]
    with pytest.raises(ValueError, match=r"maps must be \(row, 2"):
        network.features(maps[0])


def test_loss_is_the_mean_of_the_papers_sampled_loss(network):
    maps, theta = fields(16, 1)
    prediction, centre, spread = network(maps), network.centre[...], network.spread[...]
    mean, truth = (
        (np.asarray(x) - np.asarray(centre)) / np.asarray(spread) for x in (prediction.mean, theta)
    )
    sigma = np.asarray(prediction.sigma) / np.asarray(spread)
    draws = mean + sigma * np.random.default_rng(0).normal(size=(50_000, 16, 2))
    terms = (draws - truth) ** 2 + 0.5 / 2 * (mean**2 + sigma**2 - np.log(sigma**2) - 1)
    loss = jl.transformer_loss(network, maps, theta, beta=0.5)
    np.testing.assert_allclose(loss, terms.sum(-1).mean(), rtol=1e-3)


def loss(network, batch, key, context):
    return jl.transformer_loss(network, *batch)


def trained(**options):
    network = adapted()
    options |= {"batch_size": 16, "max_epochs": 8, "learning_rate": 3e-3}
    history = jl.train(jax.random.key(1), network, loss, fields(512, 2), fields(32, 4), **options)
    return network, history


def test_training_finds_the_amplitude_and_survives_a_kill_and_saving(tmp_path, interrupted):
    (network, history), (maps, theta) = trained(), fields(64, 3)
    resumed, saves = interrupted(trained, after=[3])
    assert saves == 8
    chex.assert_trees_all_equal(jax.tree.leaves(resumed), jax.tree.leaves((network, history)))
    prediction = network(maps)
    assert np.std(prediction.mean[:, 0] - theta[:, 0]) < 0.4 * np.std(theta[:, 0])
    network.save(tmp_path / "network.npz")
    loaded = jl.ShearTransformer.load(tmp_path / "network.npz")
    np.testing.assert_array_equal(loaded(maps).features, prediction.features)


def test_forward_and_reverse_derivatives_agree_with_differences(network):
    maps, _ = fields(2, 5)

    def estimate(scale):
        return network(scale * maps).mean[0, 0]

    expected = (estimate(1.005) - estimate(0.995)) / 0.01
    np.testing.assert_allclose(jax.grad(estimate)(1.0), expected, rtol=0.03)
    np.testing.assert_allclose(jax.jacfwd(estimate)(1.0), expected, rtol=0.03)


def test_bad_input_is_named(network):
    maps, theta = fields(16, 1)
    with pytest.raises(ValueError, match=r"must be real and end in \(2, 3, block"):
        network(maps[:, :, :2])
    with pytest.raises(ValueError, match="maps holds NaN"):
        network(maps * np.nan)
    with pytest.raises(ValueError, match="theta has shape"):
        jl.transformer_loss(network, maps, theta[:1])
    with pytest.raises(ValueError, match="must divide"):
        jl.ShearTransformer(width=10, rngs=nnx.Rngs(0))


def test_a_file_of_the_first_format_gives_its_features():
    folder = Path(__file__).parent / "references"
    network = jl.ShearTransformer.load(folder / "transformer_v1.npz")
    with np.load(folder / "transformer_v1_output.npz") as stored:
        assert peak_error(network(stored["maps"]).features, stored["features"]) < 1e-4
