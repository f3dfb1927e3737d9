from functools import partial
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from benchmarks.reference import compressors as reference
from jaxlens import storage
from jaxlens.networks import (
    Compressor,
    concatenate_summaries,
    fit_cnn_compressor,
    fit_mlp_compressor,
    map_members,
)

KEY = jax.random.key(0)
FOLDER = Path(__file__).parent / "references"
RNG = np.random.default_rng(0)
UNIT = RNG.uniform(-1, 1, (1600, 2))
THETA = [0.3, 2e-9] + UNIT * [0.1, 1e-9]
X = reference.spectra(RNG, UNIT, 150)
X[:, 0] = 0.1
ROWS = 600
HELD_OUT = np.arange(ROWS) % 6 == 0
SMALL = {"members": 2, "width": 16, "validation_rows": HELD_OUT, "max_epochs": 15}


def stored(name):
    example = np.load(FOLDER / f"{name}_compressor_v1_output.npz")
    path = FOLDER / f"{name}_compressor_v1.npz"
    return (
        Compressor.load(path),
        storage.load(path, "compressor"),
        example["x"],
        example["summaries"],
    )


@pytest.fixture(scope="module")
def mlp():
    return fit_mlp_compressor(KEY, THETA[:ROWS], X[:ROWS], **SMALL)


def test_wide_noisy_data_are_compressed_better_than_by_ridge(mlp):
    ridge = reference.ridge(X[:ROWS, 1:], THETA[:ROWS], X[ROWS:, 1:])
    errors = reference.scaled_error(mlp.summarise(X[ROWS:]), THETA[ROWS:])
    assert np.all(errors < reference.scaled_error(ridge, THETA[ROWS:]))


def test_each_network_keeps_its_best_error_on_its_own_parameter(mlp):
    inputs = mlp.stem(jnp.float32(X[:ROWS][HELD_OUT]))
    each = jax.jit(lambda networks: map_members(lambda one: one(inputs), networks))(mlp.networks)
    estimates = mlp.parameters.invert(np.reshape(each, (2, 2, -1)).swapaxes(1, 2))
    errors = np.mean((np.asarray(estimates) - THETA[:ROWS][HELD_OUT]) ** 2, axis=1)
    expected = errors / THETA[:ROWS][~HELD_OUT].var(axis=0)
    np.testing.assert_allclose(mlp.history.best_loss, expected.ravel(), rtol=1e-3)


def test_noise_alone_teaches_nothing_even_on_the_training_rows():
    x = RNG.normal(size=X[:ROWS].shape)
    history = fit_mlp_compressor(KEY, THETA[:ROWS], x, **SMALL).history
    assert history.train_loss[:, 0].min() > 0.97
    assert history.best_loss.max() < 1.15


def test_rows_that_it_was_fitted_to_are_refused(mlp, tmp_path):
    mlp.save(tmp_path / "mlp.npz")
    loaded = Compressor.load(tmp_path / "mlp.npz")
    np.testing.assert_array_equal(loaded.summarise(X[ROWS:]), mlp.summarise(X[ROWS:]))
    chex.assert_trees_all_equal(loaded.history, mlp.history)
    for convert in (np.float32, jnp.asarray, np.ndarray.tolist, lambda a: a.astype(">f8")):
        with pytest.raises(ValueError, match="7 rows of x were used"):
            loaded.summarise(convert(X[ROWS - 7 :]))
    cnn, _, faces, _ = stored("cnn")
    with pytest.raises(ValueError, match="3 rows of x were used"):
        cnn.summarise(faces.astype(float) * (1 + 1e-5))


def test_an_interrupted_fit_resumes_and_another_does_not(mlp, interrupted):
    fit = partial(fit_mlp_compressor, key=KEY, theta=THETA[:ROWS], x=X[:ROWS], **SMALL)
    resumed, saves = interrupted(fit, after=[1, 5])
    assert saves == 1 + mlp.history.train_loss.shape[1]
    chex.assert_trees_all_equal(resumed, mlp)
    assert interrupted(fit)[1] == 0
    for change in ({"x": X[1 : ROWS + 1]}, {"theta": THETA[1 : ROWS + 1]}):
        other = partial(fit, **change)
        chex.assert_trees_all_equal(interrupted(other)[0], other())


def test_summaries_are_concatenated():
    (mlp, _, x, _), (cnn, _, faces, _) = stored("mlp"), stored("cnn")
    faces = faces.astype(np.float32)
    joined = concatenate_summaries([(mlp, 2 * x), (cnn, 2 * faces)])
    np.testing.assert_allclose(joined, np.hstack([mlp(2 * x), cnn(2 * faces)]), rtol=1e-6)
    with pytest.raises(ValueError, match="equally many rows"):
        concatenate_summaries([(mlp, 2 * x), (mlp, 2 * x[:1])])


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_stored_files_and_the_reference_agree(name):
    compressor, contents, x, summaries = stored(name)
    np.testing.assert_allclose(compressor(x), summaries, rtol=1e-5)
    expected = [reference.compress(contents, row) for row in x]
    np.testing.assert_allclose(compressor(x.astype(">f4")), expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["mlp", pytest.param("cnn", marks=pytest.mark.slow)])
def test_tracing_and_bad_data(name):
    compressor, _, x, summaries = stored(name)
    once = chex.assert_max_traces(lambda compressor, x: jax.vmap(compressor)(x), n=1)
    traced = partial(jax.jit(once), compressor)
    chex.clear_trace_counter()
    x = x.astype(np.float32)
    for bad in (np.nan, np.inf) if x.ndim == 2 else (np.nan, np.inf, -1.6375e30):
        x[0].flat[0] = bad
        assert np.isnan(traced(x)[0]).all()
        np.testing.assert_allclose(traced(x)[1:], summaries[1:], rtol=1e-5)
        with pytest.raises(ValueError, match="x holds NaN"):
            compressor(x)
    for wrong in (x[..., 1:], 1j * summaries, x[:0]):
        with pytest.raises(ValueError, match="x must be real rows"):
            compressor(wrong)


def test_a_blank_face_is_refused():
    cnn, _, faces, _ = stored("cnn")
    faces[1, 1] = 0
    with pytest.raises(ValueError, match="zero everywhere"):
        cnn(faces.astype(np.float32))


@pytest.mark.parametrize("name", ["mlp", pytest.param("cnn", marks=pytest.mark.slow)])
def test_gradients(name):
    compressor, contents, x, _ = stored(name)
    with jax.enable_x64():
        x = x[0].astype(float)
        masked = jax.jit(lambda values: compressor(values * (x != 0)))
        np.testing.assert_allclose(masked(x), reference.compress(contents, x), rtol=1e-6)
        assert masked(x).dtype == np.float64
        check_grads(masked, (x,), order=1, modes=("fwd", "rev"), eps=1e-6)


def add_noise(key, x):
    return x + jnp.where(x != 0, jax.random.normal(key, x.shape), 0)


@pytest.mark.slow
@pytest.mark.parametrize("double", [False, True])
def test_fresh_noise_gives_the_posterior_mean(double):
    rng = np.random.default_rng(1)
    theta, x = rng.normal(size=4000), np.linspace(-2, 2, 9)[:, None]
    with jax.enable_x64(double):
        options = {"members": 2, "augment": add_noise, "noise": 1e-3}
        compressor = fit_mlp_compressor(KEY, theta, theta[:, None], **options)
        np.testing.assert_allclose(compressor(x), x / 2, atol=0.1)


@pytest.mark.slow
def test_networks_learn_what_no_linear_summary_shows():
    theta = RNG.uniform(1, 2, (2000, 2))
    x = theta * RNG.choice([-1, 1], theta.shape)
    compressor = fit_mlp_compressor(KEY, theta[:1500], x[:1500], members=2, shared_trunk=True)
    assert reference.scaled_error(compressor.summarise(x[1500:]), theta[1500:]).max() < 0.02


def test_faces_are_streamed_and_their_variance_and_skewness_are_learnt(recorded, interrupted):
    rng = np.random.default_rng(2)
    theta = rng.uniform(-1, 1, (500, 2))
    amplitude, skew = theta.T[:, :, None, None, None]
    field = rng.normal(size=(500, 2, 8, 8))
    field = np.exp(0.5 * amplitude) * (field + 0.3 * skew * (field**2 - 1))
    faces = np.stack([rng.normal(size=field.shape) * 100, field * 1e-2], axis=2).astype(np.float16)
    faces[:, 1, :, :4] = 0
    disk = recorded(faces[:400])
    options = {"members": 1, "shared_trunk": True, "filters": 4, "depth": 1, "max_epochs": 20}
    options |= {"modes": 1, "resident_bytes": 0}
    fit = partial(fit_cnn_compressor, KEY, theta[:400], disk, [2, 1], **options)
    cnn = fit()
    assert disk.reads.count(16) == cnn.history.train_loss.size * (360 // 16)
    resumed, saves = interrupted(fit, after=[4])
    assert saves == 1 + cnn.history.train_loss.size
    chex.assert_trees_all_equal(resumed, cnn)
    np.testing.assert_allclose(abs(cnn.stem.mixing[...]), [[0, 1]], atol=0.1)
    np.testing.assert_allclose(cnn.weights, [2 / 3, 1 / 3])
    assert np.all(cnn.networks.each.trunk.window.change[...] != 0)
    assert reference.scaled_error(cnn.summarise(faces[400:]), theta[400:]).max() < 0.25


@pytest.mark.parametrize(
    "bad",
    [
        {"theta": THETA[:5]},
        {"theta": np.nan * THETA[:ROWS]},
        {"theta": THETA[:ROWS] * [1, 0]},
        {"x": X[:ROWS, 0]},
        {"x": 1j * X[:ROWS]},
        {"x": np.ma.masked_greater(X[:ROWS], 0.01)},
        {"groups": np.zeros(5)},
        {"groups": HELD_OUT},
        {"validation_fraction": 1.5},
        {"validation_rows": HELD_OUT.astype(int)},
        {"validation_rows": HELD_OUT, "groups": np.arange(ROWS) // 4},
        {"validation_rows": HELD_OUT, "theta": THETA[np.arange(ROWS) // 4]},
        {"members": 0},
        {"depth": 0},
        {"noise": -1},
        {"augment": lambda key, x: x[:, :1]},
    ],
)
def test_bad_vectors_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        fit_mlp_compressor(KEY, **{"theta": THETA[:ROWS], "x": X[:ROWS]} | SMALL | bad)


@pytest.mark.parametrize(
    "bad",
    [
        {"faces": np.ones((20, 2, 8, 8))},
        {"faces": np.full((20, 2, 1, 8, 8), np.nan)},
        {"faces": np.zeros((20, 2, 1, 8, 8))},
        {"sky_fraction": [1]},
        {"sky_fraction": [1, -1]},
        {"modes": 2},
        {"levels": 4},
        {"kernel": 3},
        {"filters": 0},
    ],
)
def test_bad_faces_are_named(bad):
    good = {"faces": RNG.normal(size=(20, 2, 1, 8, 8)), "sky_fraction": [1, 1]}
    options = {"members": 1, "shared_trunk": True, "filters": 4, "depth": 1}
    with pytest.raises(ValueError, match=next(iter(bad))):
        fit_cnn_compressor(KEY, THETA[:20], **good | options | bad)
