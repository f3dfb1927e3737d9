from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.test_util import check_grads
from scipy import special, stats

import jaxlens as jl
from jaxlens.networks.octaves import OctaveUnits

FOLDER, KEY, ROWS = Path(__file__).parent / "references", jax.random.key(0), 1500
LOW, HIGH = np.array([1.0, 0.05]), np.array([3.0, 0.6])
THETA = np.random.default_rng(0).uniform(LOW, HIGH, (ROWS + 500, 2)).astype(np.float32)


def observe(key, theta):
    """White lognormal pixels of a given deviation and width, which sets their skewness."""
    sigma, width = theta
    field = jnp.expm1(width * jax.random.normal(key, (2, 1, 8, 8)) - width**2 / 2)
    maps = sigma * field / jnp.sqrt(jnp.expm1(width**2))
    return maps, jnp.log(maps.var())[None]


def exact_information(maps, theta):
    def log_likelihood(pixels, sigma, width):
        shift = sigma / np.sqrt(np.expm1(width**2))
        return stats.lognorm.logpdf(pixels, width, -shift, shift * np.exp(-(width**2) / 2)).sum(-1)

    grid = LOW + (HIGH - LOW) * (np.indices((30, 30)).reshape(2, -1).T + 0.5) / 30
    pixels = np.reshape(maps, (len(theta), -1))
    evidence = [special.logsumexp(log_likelihood(x, *grid.T[..., None])) for x in pixels]
    return log_likelihood(pixels, *theta.T[..., None]) - evidence + np.log(len(grid))


@nnx.jit
def information(compressor, maps, fixed, theta):
    return -compressor.head.loss(jax.vmap(compressor.features)(maps, fixed), theta)


def run(**options):
    options |= {"observe": observe, "octaves": 1, "width": 16, "batch_size": 50}
    return jl.fit_hybrid_compressor(KEY, THETA[:ROWS], THETA[:ROWS], **options)


@pytest.fixture(scope="module")
def fit():
    return run()


@pytest.fixture(scope="module")
def unseen():
    return *jax.vmap(observe)(jax.random.split(jax.random.key(1), 500), THETA[ROWS:]), THETA[ROWS:]


@pytest.fixture(scope="module")
def stored():
    return jl.HybridCompressor.load(FOLDER / "hybrid_v1.npz"), np.load(
        FOLDER / "hybrid_v1_output.npz"
    )


def test_the_network_adds_what_the_variance_lacks_and_no_more_than_there_is(fit, unseen):
    maps, fixed, theta = unseen
    # The most that the variance can tell: all it knows is sigma, and its error is at least this.
    variance_alone = np.mean(
        np.log((HIGH[0] - LOW[0]) / (theta[:, 0] * np.sqrt(np.pi * np.e / 128)))
    )
    found = information(fit.compressor, *unseen)
    assert variance_alone + 0.25 < found < exact_information(maps, theta).mean()
    assert abs(found + fit.histories["joint"].best_loss) < 0.25
    estimates = np.asarray(fit.compressor(maps, fixed))
    assert estimates.shape == (500, 8)
    assert stats.spearmanr(estimates[:, 1], theta[:, 1])[0] > 0.7


def test_a_fit_that_is_interrupted_in_either_stage_resumes(fit, interrupted):
    head, joint = (len(history.train_loss) for history in fit.histories.values())
    resumed, saves = interrupted(run, after=[3, head + 3])
    assert saves == 1 + head + joint
    chex.assert_trees_all_equal(jax.tree.leaves(resumed), jax.tree.leaves(fit))


def test_rows_on_disk_are_compressed_a_batch_at_a_time(fit, unseen, recorded):
    maps, fixed = map(recorded, unseen[:2])
    summaries = fit.compressor.summarise(maps, fixed)
    np.testing.assert_allclose(summaries, fit.compressor(*unseen[:2]), atol=1e-4)
    assert maps.reads == 15 * [32] + [20]


def test_fine_tuning_is_discarded_when_it_harms_and_leaves_its_start_alone(fit, unseen):
    before = np.asarray(fit.compressor(*unseen[:2]))
    options = {"observe": observe, "start": fit.compressor, "batch_size": 50, "max_epochs": 1}
    wrecked, histories = jl.fit_hybrid_compressor(
        KEY, THETA[:ROWS], THETA[:ROWS], learning_rate=0.3, **options
    )
    assert list(histories) == ["joint"]
    for compressor in (wrecked, fit.compressor):
        np.testing.assert_array_equal(compressor(*unseen[:2]), before)


def test_fine_tuning_refuses_parameters_beyond_its_range(fit):
    with pytest.raises(ValueError, match="outside the range"):
        jl.fit_hybrid_compressor(KEY, THETA[:, ::-1], THETA, observe=observe, start=fit.compressor)


def test_fine_tuning_follows_a_change_of_the_simulator(fit, unseen):
    """The new simulator's fields are 30% stronger for the same parameters."""
    gap, (maps, fixed, theta) = np.float32([[1.3, 1]]), unseen
    options = {"observe": observe, "start": fit.compressor, "batch_size": 50}
    tuned, _ = jl.fit_hybrid_compressor(KEY, THETA[:ROWS], THETA[:ROWS] * gap, **options)
    changed = 1.3 * maps, fixed + 2 * np.log(1.3), theta
    assert information(tuned, *changed) > max(information(fit.compressor, *changed) + 1, 1)


def test_units_match_direct_sums_over_the_convergence():
    rng, patch = np.random.default_rng(1), jl.Patch((7, 9), 1.0)
    kappa = rng.exponential(size=(2, 2, 7, 9))
    kappa -= kappa.mean((2, 3), keepdims=True)
    stem = OctaveUnits(modes=2, octaves=1, units=8, rngs=nnx.Rngs(0))

    def smooth(maps, sigma):
        y, x = np.indices((7, 9)).reshape(2, -1)
        kernel = np.exp(
            -(np.subtract.outer(y, y) ** 2 + np.subtract.outer(x, x) ** 2) / 2 / sigma**2
        )
        return (maps.reshape(2, -1, 63) @ (kernel / kernel.sum(0))).swapaxes(0, 1).reshape(-1, 126)

    def expected(maps, seen):
        own, wider, widest = (smooth(maps, sigma) for sigma in (0.5, 1, 2))
        views, area = np.vstack([own, own - wider, widest]), smooth(seen, 0.25)[0]
        views /= np.sqrt(np.average(views**2, 1, area))[:, None]
        inputs = np.vstack([views, 1 - smooth(seen, 1), np.ones(126)])
        units = np.maximum(np.asarray(stem.weights())[0] @ inputs, 0)
        return np.average(np.vstack([units, inputs[-2]]), 1, area)

    measure, seen = nnx.jit(OctaveUnits.__call__), rng.random((2, 1, 7, 9)) < 0.7
    shear = jl.shear_from_convergence(kappa, patch)
    np.testing.assert_allclose(measure(stem, shear), expected(kappa, seen**0), atol=1e-5)
    masked = measure(stem, np.float32(kappa * seen))
    np.testing.assert_allclose(masked, expected(kappa * seen, seen), atol=1e-5)


def test_flips_turns_and_the_order_of_blocks_change_nothing():
    rng = np.random.default_rng(2)
    shear = rng.normal(size=(2, 2, 8, 16)).view(complex) * (rng.random((2, 1, 8, 8)) < 0.8)
    stem = OctaveUnits(modes=2, octaves=3, units=8, rngs=nnx.Rngs(0))
    moved = [jl.apply_symmetry(shear, index, spin=2)[::-1] for index in range(8)]
    # A turn of the pixels that leaves the components alone makes another field.
    *same, other = jax.jit(jax.vmap(stem))(np.stack([shear, *moved, np.rot90(shear, 1, (2, 3))]))
    np.testing.assert_allclose(same[1:], [same[0]] * 8, atol=1e-5)
    assert abs(other - same[0]).max() > 1e-2


def test_the_stored_format_opens_and_is_written_again(stored, tmp_path):
    compressor, example = stored
    compressor.save(tmp_path / "copy.npz")
    for model in (compressor, jl.HybridCompressor.load(tmp_path / "copy.npz")):
        summaries = model(example["maps"], example["fixed"])
        np.testing.assert_allclose(summaries, example["summaries"], atol=1e-3)


def test_it_works_under_jit_vmap_and_grad(stored):
    compressor, example = stored
    maps, fixed = example["maps"], example["fixed"]
    batched = jax.jit(jax.vmap(compressor))(maps, fixed)
    np.testing.assert_allclose(batched, example["summaries"], atol=1e-3)
    with jax.enable_x64(True):
        tilt = np.linspace(0, 1, 9)[None, None, None] * maps[0]
        check_grads(
            lambda a, x: compressor(maps[0] + a * tilt, x), (0.1, np.float64(fixed[0])), 1, eps=1e-6
        )


def test_bad_samples_are_named(stored):
    compressor, example = stored
    maps, fixed = example["maps"], example["fixed"]
    for arguments, message in [
        ((maps.real, fixed), "maps must be complex"),
        ((maps[..., :-1], fixed), r"end in \(2, 2, 6, 9\)"),
        ((maps, fixed[:2]), "fixed must be real and of shape"),
        ((maps * np.nan, fixed), "maps holds NaN"),
        ((maps * 0, fixed), "zero everywhere"),
        ((maps, fixed * np.inf), "fixed holds NaN or infinite"),
    ]:
        with pytest.raises(ValueError, match=message), np.errstate(invalid="ignore"):
            compressor(*arguments)


def test_bad_training_sets_are_named(stored):
    maps, fixed = np.ones((50, 1, 1, 4, 4)), np.ones((50, 1))
    for theta, x, options, message in [
        (THETA[:49], (maps, fixed), {}, "theta must have 50 rows"),
        (THETA[:50], (maps, fixed), {"groups": np.arange(50) // 5}, "at least 40 simulations"),
        (THETA[:50], maps, {}, r"x is \(maps, fixed\)"),
        (THETA[:50], (maps[:, 0], fixed), {}, "a sample must be maps"),
        (THETA[:50], (maps, fixed), {"octaves": 9}, "octaves"),
        (THETA[:50], (maps, fixed), {"start": stored[0]}, "maps must be complex"),
    ]:
        with pytest.raises(ValueError, match=message):
            jl.fit_hybrid_compressor(KEY, theta, x, **options)
