import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxlens.networks import (
    ensemble_weights,
    initialise,
    initialise_ensemble,
    map_members,
    train,
    train_ensemble,
)

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(74, 3)).astype(np.float32)
Y = (X @ [1.0, -2.0, 0.5] + 0.1 * RNG.normal(size=74)).astype(np.float32)
DATA, VALIDATION = (X[:64], Y[:64]), (X[64:], Y[64:])


def line():
    return initialise(KEY, nnx.Linear, in_features=3, out_features=1, use_bias=False)


def squared_error(model, batch, key, context):
    x, y = batch
    return jnp.mean((model(x)[:, 0] - y) ** 2)


def fit(data=DATA, validation=VALIDATION, loss=squared_error, **options):
    model = line()
    options = {"batch_size": 8, "learning_rate": 0.05, "max_epochs": 30} | options
    history = train(KEY, model, loss, data, validation, **options)
    return np.asarray(model.kernel[...])[:, 0], history


def test_reaches_the_least_squares_solution():
    best = np.linalg.lstsq(*DATA)[0]
    noiseless = (VALIDATION[0], VALIDATION[0] @ best)
    weights, history = fit(validation=noiseless, schedule="cosine", patience=None)
    np.testing.assert_allclose(weights, best, atol=3e-3)
    expected = 0.05 * (1 + np.cos(np.pi * (np.arange(30) + 7 / 8) / 30)) / 2
    np.testing.assert_allclose(history.learning_rate, expected)


@pytest.mark.parametrize("average_epochs", [0, 2])
@pytest.mark.parametrize("patience", [None, 5])
def test_keeps_the_best_weights_not_the_last(patience, average_epochs):
    x, y = VALIDATION[0], VALIDATION[1] / 2
    weights, history = fit(validation=(x, y), patience=patience, average_epochs=average_epochs)
    lowest = history.validation_loss.min()
    assert history.validation_loss[-1] > 1.5 * lowest
    assert np.mean((x @ weights - y) ** 2) == pytest.approx(lowest, rel=1e-5)
    assert len(history.train_loss) == (history.best_epoch + 6 if patience else 30)


def test_rate_falls_on_a_plateau():
    flat = (0 * VALIDATION[0], VALIDATION[1])
    _, history = fit(validation=flat, plateau_patience=2, patience=6, warmup_epochs=2)
    np.testing.assert_allclose(history.learning_rate / 0.05, [0.5, 1, 1, 0.5, 0.5, 0.25, 0.25])


def test_weight_decay_is_decoupled():
    weights, _ = fit(data=(0 * DATA[0], DATA[1]), weight_decay=2, max_epochs=1)
    np.testing.assert_allclose(weights, line().kernel[...][:, 0] * 0.9**8, rtol=1e-5)


def test_non_finite_losses_are_reported():
    spoilt = np.where(np.arange(64) == 5, np.nan, DATA[1])
    with pytest.warns(RuntimeWarning, match="30 training steps were skipped"):
        weights, _ = fit(data=(DATA[0], spoilt), patience=None)
    np.testing.assert_allclose(weights, [1, -2, 0.5], atol=0.1)
    with pytest.raises(FloatingPointError, match="any step"):
        fit(data=(DATA[0], np.nan * DATA[1]))
    with pytest.raises(FloatingPointError, match="validation"):
        fit(validation=(VALIDATION[0], np.nan * VALIDATION[1]))


def test_keys_context_and_no_retrace():
    @chex.assert_max_traces(n=2)
    def noise(model, batch, key, context):
        return context["offset"] + jax.random.uniform(key)

    for offset, rate in [(10.0, 0.1), (20.0, 0.2)]:
        context = {"offset": np.float32(offset)}
        _, history = fit(validation=DATA, loss=noise, context=context, learning_rate=rate)
        assert len(set(history.train_loss)) == len(history.train_loss)
        assert len(set(history.validation_loss)) == 1
        np.testing.assert_allclose(history.train_loss, offset + 0.5, atol=0.4)


def test_dropout_is_on_for_training_only():
    def kept(model, batch, key, context):
        return jnp.mean(model.layers[1](jnp.ones(64)) > 0)

    model = nnx.Sequential(line(), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    history = train(KEY, model, kept, DATA, DATA, max_epochs=4)
    assert len(set(history.train_loss)) > 1
    np.testing.assert_allclose(history.train_loss, 0.5, atol=0.2)
    np.testing.assert_array_equal(history.validation_loss, 1)


@pytest.mark.parametrize(
    "bad",
    [
        {"data": (X, Y[:5])},
        {"validation": (X[:0], Y[:0])},
        {"batch_size": 0},
        {"learning_rate": np.nan},
        {"weight_decay": -1},
        {"schedule": "linear"},
        {"checkpoint_seconds": -1},
        {"resident_bytes": np.nan},
        {"devices": []},
        {"devices": 2},
        {"devices": 2 * jax.devices()},
    ],
)
def test_bad_input_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        fit(**bad)


class Scaled(nnx.Module):
    """A line with a fixed gain, which makes members learn and overfit at different rates."""

    def __init__(self, *, gain=1.0, rngs):
        self.line = nnx.Linear(3, 1, rngs=rngs)
        self.gain = nnx.Variable(jnp.float32(gain))

    def __call__(self, x):
        return self.gain[...] * self.line(x)


def noisy_error(model, batch, key, context):
    x, y = batch
    return squared_error(model, (x + 0.1 * jax.random.normal(key, x.shape), y), key, context)


def test_members_end_as_if_trained_alone():
    gains = np.float32([0.3, 1, 3])
    arguments = noisy_error, DATA, (VALIDATION[0], VALIDATION[1] / 2)
    options = {"batch_size": 8, "validation_batch_size": 10, "learning_rate": 0.03}
    options |= {"patience": 5, "plateau_patience": 2, "max_gradient_norm": 4, "weight_decay": 0.1}
    models = initialise_ensemble(KEY, 3, Scaled)
    models.gain[...] = gains
    together = train_ensemble(KEY, models, *arguments, **options)
    assert len(set(together.best_epoch)) == 3
    for index, gain in enumerate(gains):
        model = initialise(jax.random.fold_in(KEY, index), Scaled)
        model.gain[...] = gain
        alone = train(KEY, model, *arguments, **options)
        chex.assert_trees_all_close(together.member(index), alone, rtol=1e-4)
        np.testing.assert_allclose(models.line.kernel[index], model.line.kernel[...], rtol=1e-4)
    losses = map_members(noisy_error, models, arguments[2], jax.random.fold_in(KEY, 1), None)
    np.testing.assert_allclose(losses, together.best_loss, rtol=1e-5)

    models.gain[...] = np.float32([1, np.nan, 1])
    with pytest.raises(FloatingPointError, match="any step"):
        train_ensemble(KEY, models, *arguments, **options)
    with pytest.raises(ValueError, match="models"):
        train_ensemble(KEY, model, *arguments)
    with pytest.raises(ValueError, match="members"):
        initialise_ensemble(KEY, 0, Scaled)


def test_lower_losses_get_larger_weights():
    for offset in (0, 1e4, -1e4):
        weights = ensemble_weights(np.add([1, 2], offset))
        np.testing.assert_allclose(weights, [0.731, 0.269], atol=5e-4)
    for bad in ([1, np.nan], [[1, 2]], []):
        with pytest.raises(ValueError, match="validation_losses"):
            ensemble_weights(bad)
