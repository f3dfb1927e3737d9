import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy.special import ndtr
from scipy.stats import ks_2samp

from benchmarks import sbibm
from jaxlens.inference import NeuralPosterior, OutOfRangeWarning, calibrate, fit_npe
from jaxlens.inference.conditioning import fit_conditioning

KEY = jax.random.key(0)
ROWS = 6000
AFFINE = {"bins": 0, "layers": 1, "blocks": 1, "width": 16}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_one_parameter_can_have_two_modes(rng):
    theta = rng.uniform(-1, 1, ROWS)
    posterior = fit_npe(KEY, theta, rng.normal(theta**2, 0.02), dist.Uniform(-1, 1))
    samples = np.asarray(posterior.sample(KEY, 0.49, 10_000))
    assert 0.4 < np.mean(samples > 0) < 0.6
    assert np.mean(abs(samples) < 0.3) < 0.05
    assert np.mean(abs(abs(samples) - 0.7) < 0.02 / 1.4) == pytest.approx(0.683, abs=0.07)


def test_proposal_restores_the_prior(rng):
    theta = rng.normal(1, 1, ROWS)
    x, prior = rng.normal(theta), dist.Normal(0, 1)
    posterior = fit_npe(KEY, theta, x, prior, np.arange(ROWS), proposal=dist.Normal(1, 1))
    samples = posterior.sample(KEY, 0, 10_000)
    np.testing.assert_allclose([np.mean(samples), np.var(samples)], [0, 0.5], atol=0.06)
    with pytest.raises(ValueError, match="does not follow the prior"):
        fit_npe(KEY, theta, x, prior)


def test_failed_simulations_are_dropped_and_counted(rng):
    theta = rng.uniform(size=ROWS)
    failed = rng.uniform(size=ROWS) < theta
    x = np.where(failed, np.nan, rng.normal(size=ROWS))
    with pytest.warns(UserWarning, match=f"dropped {failed.sum()} of {ROWS}") as caught:
        posterior = fit_npe(KEY, theta, x, dist.Uniform(0, 1), flow=AFFINE)
    assert not any("follow" in str(warning.message) for warning in caught)
    assert np.mean(posterior.sample(KEY, 0, 10_000)) == pytest.approx(1 / 3, abs=0.02)


def test_no_mass_leaves_the_box(rng):
    theta = np.vstack([[0, 1], rng.uniform(size=(ROWS - 1, 2))])
    posterior = fit_npe(KEY, theta, rng.normal(theta, 0.1), dist.Uniform(0, 1).expand([2]))
    assert np.isfinite(posterior.history.train_loss).all()
    with pytest.warns(OutOfRangeWarning):
        samples = np.asarray(posterior.sample(KEY, [50, 50], 1000))
    assert np.all((samples >= 0) & (samples <= 1))

    # Cells crowd towards the edges, as the mass does; the outermost lie beyond them.
    edges = np.concatenate([[-1], [0], ndtr(np.linspace(-5, 5, 401)), [1, 2]])
    centres = (edges[1:] + edges[:-1]) / 2
    grid = np.stack(np.meshgrid(centres, centres), axis=-1)
    with pytest.warns(OutOfRangeWarning):
        density = np.exp(posterior.log_prob(grid[:, :, None], [[50, 50], [0.95, 0.05]]))
    mass = np.einsum("i,j,ijk->k", np.diff(edges), np.diff(edges), density)
    np.testing.assert_allclose(mass, 1, atol=0.01)
    assert not density[np.any((grid < 0) | (grid > 1), axis=-1)].any()


def test_wide_data_give_the_exact_posterior_and_survive_saving(rng, tmp_path):
    """100 strongly correlated features of size 1e-8, linear in two normal parameters."""
    response, mixing = rng.normal(0, 0.3, (2, 100)), np.triu(np.ones((100, 100)))
    theta = rng.normal(size=(ROWS + 2000, 2))
    x = 1e-8 * rng.normal(theta @ response) @ mixing
    posterior = fit_npe(KEY, theta[:ROWS], x[:ROWS], dist.Normal(np.zeros(2), 1))
    posterior.save(tmp_path / "posterior.npz")
    result = calibrate(
        KEY, NeuralPosterior.load(tmp_path / "posterior.npz"), theta[ROWS:], x[ROWS:], 200
    )

    precision = np.eye(2) + response @ response.T
    information = np.linalg.slogdet(precision)[1] / 2
    assert result.log_posterior - result.log_prior == pytest.approx(information, abs=0.08)
    np.testing.assert_allclose(result.coverage([0.68, 0.95]), [0.68, 0.95], atol=0.03)
    assert np.median(result.fom) == pytest.approx(np.exp(information), rel=0.08)


def test_later_fits_reuse_the_programs(rng, programs):
    def compiled(features, seed):
        theta, key = rng.normal(size=(200, 1)), jax.random.key(seed)
        x = rng.normal(theta, 1, (200, features))
        posterior = fit_npe(key, theta, x, dist.Normal(0, 1), flow=AFFINE, max_epochs=1 + seed)
        calibrate(key, posterior, theta[:20], x[:20])
        return {name for name, *_ in programs()}

    assert {"jit_descend", "jit__sample", "jit__log_prob"} <= compiled(2, 0)
    assert not compiled(2, 1)
    assert not compiled(3, 0) & {"jit__sample", "jit__log_prob"}


def test_exact_samples_of_two_moons_match_the_published_ones(data_dir, rng):
    files = "observation.csv", "reference_posterior_samples.csv.bz2"
    for x, published in zip(*(sbibm.read("two_moons", file) for file in files), strict=True):
        samples = sbibm.sample_exact_two_moons(rng, x, 200_000)
        for view in (np.asarray, lambda theta: abs(theta @ [[1, 1], [1, -1]])):
            assert ks_2samp(view(samples), view(published)).statistic.max() < 0.02


def test_summaries_do_not_memorise_a_simulation(rng):
    """Each simulation appears four times, and its data say nothing of its parameter."""
    groups = np.repeat(np.arange(300), 4)
    theta, x = rng.normal(size=(300, 1))[groups], rng.normal(size=(300, 200))[groups]
    training = np.arange(1000)
    x[1000:] += 100
    conditioning, *_ = fit_conditioning(theta, np.array([False]), x, groups, training)
    assert conditioning.root[0, 0] > 0.95 * theta[training].std()
    assert abs(conditioning.scaling.centre).max() < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("task", ["two_moons", "gaussian_linear"])
def test_sbibm_moments(data_dir, task):
    """SLCP has not converged at 10,000 simulations; the benchmark compares it with sbi."""
    references = sbibm.read(task, "reference_posterior_samples.csv.bz2")
    for ours, exact in zip(sbibm.run_jaxlens(task)["samples"], references, strict=True):
        assert np.all(abs(ours.mean(axis=0) - exact.mean(axis=0)) < exact.std(axis=0))
        ratio = ours.std(axis=0) / exact.std(axis=0)
        assert 0.9 < np.median(ratio) < 1.3
