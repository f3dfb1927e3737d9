import runpy
import warnings
from pathlib import Path

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.test_util import check_grads
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import log_density
from scipy import stats

import jaxlens as jl
from benchmarks.reference import field as reference
from jaxlens.inference import ConvergenceWarning
from jaxlens.inference.field_latent import _white, log_joint, observe
from jaxlens.simulate.targets import shell_targets

# One even side, with its Nyquist modes, and one odd.
PATCH = jl.Patch((7, 8), 15.0)
Z_EDGES = np.array([0.0, 0.3, 0.7, 1.5])
SURVEY = jl.Survey(jl.RedshiftDistribution([0.6, 1.4], np.eye(2)), [30.0, 20.0], [0.25, 0.3])
SIGMA = np.array([0.25, 0.3]) / np.sqrt(np.array([30.0, 20.0]) * 15**2)
PRIORS = {"Omega_m": dist.Uniform(0.15, 0.45), "sigma8": dist.Uniform(0.5, 1.3)}
MASK = np.ones(PATCH.shape, bool)
MASK[1:4, 2:4] = MASK[6, 7] = MASK[0, 7] = False
THETA = np.array([0.27, 0.9], np.float32)
KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def gaussian():
    return jl.FieldModel(PATCH, SURVEY, Z_EDGES, PRIORS, mask=MASK, lognormal=False)


@pytest.fixture(scope="module")
def lognormal():
    return jl.FieldModel(PATCH, SURVEY, Z_EDGES, PRIORS, mask=MASK)


@pytest.fixture(scope="module")
def exact(gaussian):
    return jl.GaussianFieldPosterior(gaussian, cells=100)


def mocks(model, theta, seed=0):
    rng = np.random.default_rng(seed)
    white = rng.normal(size=(len(theta), *model.latent_shape)).astype(np.float32)
    noise = rng.normal(size=(len(theta), 2, *PATCH.shape, 2)).view(complex)[..., 0]
    clean = [model.shear(*pair) for pair in zip(theta, white, strict=True)]
    return (np.array(clean) + noise * SIGMA[:, None, None]).astype(np.complex64)


@jax.jit
def spectra(theta):
    """Those of the convergence, from halofit itself."""
    cosmo = jl.Cosmology(*theta)
    weights = jl.lensing_weights(cosmo, Z_EDGES, SURVEY.nz)
    shells = shell_targets(cosmo, jnp.asarray(Z_EDGES), PATCH, None)[0]
    return jnp.einsum("as,bs,sn->abn", weights, weights, shells)


def dense(power, sigma=SIGMA):
    plane = reference.whole_plane(np.asarray(power, float), PATCH.shape)
    return reference.shear_covariance(plane, sigma, PATCH.pixel_area_sr, MASK)


def slopes(theta):
    steps = 0.004 * np.eye(2, dtype=np.float32)
    return np.array([(spectra(theta + h) - spectra(theta - h)) / 0.008 for h in steps])


@pytest.mark.parametrize("kind", ["lognormal", pytest.param("gaussian", marks=pytest.mark.slow)])
def test_the_model_is_that_of_the_mocks(kind, request):
    model, draw = request.getfixturevalue(kind), getattr(jl, f"{kind}_shells")
    white = jax.random.normal(KEY, model.latent_shape)
    for theta in ([0.15, 0.5], THETA, [0.45, 1.3], [0.15, 1.3]):
        cosmo = jl.Cosmology(*theta)
        kappa = jl.born_convergence(cosmo, draw(KEY, cosmo, Z_EDGES, PATCH), Z_EDGES, SURVEY.nz)
        expected = jl.shear_from_convergence(kappa, PATCH)
        np.testing.assert_allclose(model.shear(theta, white), expected, atol=2e-3 * expected.std())
    assert model.table_error < 1e-3
    np.testing.assert_allclose(model.noise_sigma, SIGMA, 1e-6)


def test_exact_likelihood_matches_the_dense_covariance(gaussian):
    theta = np.array([THETA, [0.4, 0.6]], np.float32)
    gamma = mocks(gaussian, np.tile(THETA, (3, 1)))
    expected = [reference.log_likelihood(dense(spectra(point)), gamma, MASK) for point in theta]
    spoilt = np.where(MASK, gamma, np.nan).astype(">c8")
    actual = jl.gaussian_field_log_likelihood(gaussian, theta, spoilt)
    np.testing.assert_allclose(actual, np.transpose(expected), atol=0.01)
    assert jl.gaussian_field_log_likelihood(gaussian, THETA, gamma[0]).shape == ()


def test_masked_fisher_matches_the_dense_covariance(gaussian):
    changes = np.array([dense(slope, 0 * SIGMA) for slope in slopes(THETA)])
    expected = reference.fisher(dense(spectra(THETA)), changes)
    fisher = jl.masked_field_fisher(gaussian, THETA)
    np.testing.assert_allclose(fisher.matrix, expected, 3e-3)
    np.testing.assert_allclose(fisher.fom(), jl.Fisher(expected).fom(), 0.01)


def test_unmasked_fisher_is_that_of_the_modes(gaussian):
    power, slope = (
        spectra(THETA) + np.diag(SIGMA**2)[..., None] * PATCH.pixel_area_sr,
        slopes(THETA),
    )
    expected = jl.gaussian_field_fisher(
        lambda step: power + jnp.tensordot(step, slope, 1), [0.0, 0.0], PATCH, spin=2
    )
    whole = eqx.tree_at(lambda model: model.mask, gaussian, np.ones_like(MASK))
    np.testing.assert_allclose(jl.masked_field_fisher(whole, THETA).matrix, expected.matrix, 3e-3)


def test_exact_posterior_is_the_normalised_likelihood(gaussian, exact):
    gamma = mocks(gaussian, THETA[None])[0]
    x, (nodes, weights) = exact.summarise(gamma), np.polynomial.legendre.leggauss(40)
    grid = np.stack(np.meshgrid(0.3 + 0.15 * nodes, 0.9 + 0.4 * nodes, indexing="ij"), -1)
    log_prob = exact.log_prob(grid, x)
    mass = np.exp(log_prob) * np.outer(0.15 * weights, 0.4 * weights)
    assert mass.sum() == pytest.approx(1, abs=1e-3)
    direct = jl.gaussian_field_log_likelihood(gaussian, grid[::13, ::13], gamma)
    assert np.ptp(log_prob[::13, ::13] - direct) < 0.01
    samples, densities = exact.sample_with_log_prob(KEY, x, 20_000)
    np.testing.assert_allclose(densities, exact.log_prob(samples, x), atol=1e-5)
    np.testing.assert_allclose(samples.mean(0), np.tensordot(mass, grid, 2), atol=0.004)
    assert np.all(exact.log_prob([[0.5, 0.9], [-0.3, 0.9]], x) == -np.inf)


@pytest.mark.slow
def test_exact_posterior_is_calibrated(gaussian, exact):
    theta = jl.quasi_random_design(KEY, gaussian.prior, 400)
    result = jl.calibrate(KEY, exact, theta, exact.summarise(mocks(gaussian, theta)), 200)
    for uniform in (result.credibility, *result.pit.T):
        assert stats.kstest(uniform, "uniform").pvalue > 0.01
    assert result.log_posterior > result.log_prior + 0.8


def test_the_latent_coordinates_keep_the_posterior(lognormal):
    """The density is that of the white noise, times a Jacobian that autodiff confirms."""
    gamma = mocks(lognormal, THETA[None])[0]
    observation, numpyro_model = observe(lognormal, gamma), jl.field_numpyro_model(lognormal, gamma)

    @jax.jit
    def evaluate(theta, latent):
        def white(latent):
            modes = _white(lognormal, observation, lognormal.targets(theta), latent)[0]
            return PATCH.from_harmonic(modes) * PATCH.pixel_area_sr**0.5

        sites = {"Omega_m": theta[0], "sigma8": theta[1], "latent": latent}
        density = log_density(numpyro_model, (), {}, sites)[0]
        return density, white(latent), jax.jacfwd(white)(latent).reshape(latent.size, -1)

    rng, offsets = np.random.default_rng(1), []
    for theta in np.array([THETA, [0.2, 0.6], [0.35, 1.0]], np.float32):
        latent = rng.normal(size=lognormal.latent_shape).astype(np.float32)
        density, white, jacobian = jax.device_get(evaluate(theta, latent))
        residual = (gamma - np.asarray(lognormal.shear(theta, white)))[:, MASK] / SIGMA[:, None]
        plain = -(np.sum(white**2) + np.sum(abs(residual) ** 2)) / 2
        offsets.append(density - plain - np.linalg.slogdet(jacobian.astype(float))[1])
    assert np.ptp(offsets) < 0.01


def agree(samples, ess, expected):
    error = expected.std(0) / np.sqrt(ess)
    assert np.all(abs(samples.mean(0) - expected.mean(0)) < 4 * error)
    assert np.all(abs(samples.std(0) - expected.std(0)) < 3 * error)
    ratio = jl.figure_of_merit(samples) / jl.figure_of_merit(expected)
    assert abs(ratio - 1) < 4 / np.sqrt(np.min(ess))


@pytest.mark.slow
def test_nuts_on_gaussian_shells_finds_the_exact_posterior(gaussian, exact):
    white = np.random.default_rng(0).normal(size=gaussian.latent_shape).astype(np.float32)
    gamma, clean = mocks(gaussian, THETA[None])[0], gaussian.shear(THETA, white)
    result = jl.sample_field(KEY, gaussian, np.where(MASK, gamma, np.nan), 700, chains=2)
    assert result.chains.converged
    assert result.kappa.shape == (2, 140, 2, *PATCH.shape)
    agree(result.chains.pooled, result.chains.ess, exact.sample(KEY, exact.summarise(gamma), 9000))

    # The maps scatter about the truth by as much as they claim, in the holes too.
    shear = np.asarray(jl.shear_from_convergence(result.kappa, PATCH))
    pulls = abs(shear.mean((0, 1)) - np.asarray(clean)) / shear.std((0, 1))
    assert np.mean(pulls**2) == pytest.approx(1, abs=0.4)
    assert shear.std((0, 1))[:, ~MASK].mean() > 1.2 * shear.std((0, 1))[:, MASK].mean()

    with pytest.warns(ConvergenceWarning, match="has not converged"):
        assert not jl.sample_field(KEY, gaussian, gamma, 10, chains=2, warmup=1).chains.converged


@pytest.mark.slow
def test_numpyro_s_own_sampler_agrees(lognormal):
    gamma = mocks(lognormal, THETA[None])[0]
    sampler = NUTS(jl.field_numpyro_model(lognormal, gamma), target_accept_prob=0.9)
    mcmc = MCMC(sampler, num_warmup=300, num_samples=1500, progress_bar=False)
    mcmc.run(KEY)
    sites = mcmc.get_samples()
    assert sites["kappa"].shape == (1500, 2, *PATCH.shape)
    ours = jl.sample_field(KEY, lognormal, gamma, 2000, chains=2).chains
    agree(np.stack([sites["Omega_m"], sites["sigma8"]], 1), 300, ours.pooled)


@pytest.mark.slow
def test_ranks_of_the_truth_are_uniform_for_lognormal_shells(lognormal):
    theta = jl.quasi_random_design(KEY, lognormal.prior, 64)
    keys = jax.random.split(KEY, len(theta))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        samples = [
            jl.sample_field(key, lognormal, gamma, 50, chains=2, warmup=50).chains.pooled
            for key, gamma in zip(keys, mocks(lognormal, theta), strict=True)
        ]
    for pair in (
        (theta, np.array(samples)),
        (theta.prod(-1)[:, None], np.prod(samples, -1)[..., None]),
    ):
        for ranks in np.asarray(jl.pit(*pair)).T:
            assert stats.kstest(ranks, "uniform").pvalue > 0.01


@pytest.mark.slow
def test_float64_derivatives_and_other_parameters():
    priors = {
        "w0": dist.Uniform(-1.25, -0.75),
        "sigma8": dist.TruncatedNormal(0.8, 0.1, low=0.6, high=1),
    }
    with jax.enable_x64():
        model = jl.FieldModel(PATCH, SURVEY, Z_EDGES, priors, fixed=jl.Cosmology(Omega_m=0.25))
        theta, white = np.array([-0.9, 0.7]), jax.random.normal(KEY, model.latent_shape)
        cosmo = jl.Cosmology(0.25, 0.7, -0.9)
        delta = jl.lognormal_shells(KEY, cosmo, Z_EDGES, PATCH)
        kappa = jl.born_convergence(cosmo, delta, Z_EDGES, SURVEY.nz)
        gamma = model.shear(theta, white)
        assert gamma.dtype == np.complex128
        expected = jl.shear_from_convergence(kappa, PATCH)
        np.testing.assert_allclose(gamma, expected, atol=2e-3 * expected.std())
        observation = observe(model, gamma)
        density = jax.jit(lambda *point: log_joint(model, observation, *point)[0])
        check_grads(density, (theta, white), 1, eps=1e-6)


@pytest.mark.slow
def test_three_parameters_are_tabulated():
    model = jl.FieldModel(PATCH, SURVEY, Z_EDGES, PRIORS | {"w0": dist.Uniform(-1.25, -0.75)})
    theta = [0.17, 1.25, -0.8]
    cosmo = jl.Cosmology(*theta)
    delta = jl.lognormal_shells(KEY, cosmo, Z_EDGES, PATCH)
    kappa = jl.born_convergence(cosmo, delta, Z_EDGES, SURVEY.nz)
    expected = jl.shear_from_convergence(kappa, PATCH)
    gamma = model.shear(theta, jax.random.normal(KEY, model.latent_shape))
    np.testing.assert_allclose(gamma, expected, atol=4e-3 * expected.std())
    with pytest.raises(ValueError, match="one or two free parameters"):
        jl.GaussianFieldPosterior(model)


@pytest.mark.recipe
@pytest.mark.filterwarnings("error::jaxlens.inference.ConvergenceWarning")
def test_example():
    s8, errors = runpy.run_path(str(Path(__file__).parents[2] / "examples/field_level.py"))[
        "main"
    ]()
    assert abs(s8.mean() - 0.8) < 3 * s8.std() < 0.3
    assert errors["posterior mean"] < 0.7 * errors["Kaiser-Squires"]


def test_traced_parameters(gaussian):
    chex.clear_trace_counter()
    white = np.ones(gaussian.latent_shape, np.float32)

    @jax.jit
    @chex.assert_max_traces(n=1)
    def shear(model, theta):
        return jax.vmap(model.shear, (0, None))(theta, white)

    assert np.isfinite(shear(gaussian, np.array([THETA, THETA]))).all()
    inside, outside = np.asarray(shear(gaussian, np.array([THETA, THETA + 0.2])))
    assert np.isfinite(inside).all()
    assert np.isnan(outside).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"patch": jl.Sphere(2, spins=())}, "must be a Patch"),
        ({"priors": list(PRIORS.values())}, "must be a dict"),
        ({"priors": {"S8": dist.Uniform(0.5, 1)}}, "keys among"),
        ({"priors": {"sigma8": dist.Normal(0.8, 0.1)}}, "bounded"),
        ({"priors": {"sigma8": dist.Uniform(np.ones(2), 2)}}, "one scalar"),
        ({"priors": {"Omega_m": dist.Uniform(0.02, 0.5)}}, "Omega_b must not exceed"),
        ({"mask": MASK / 2}, "only 0 and 1"),
        ({"mask": 0 * MASK}, "every pixel"),
        ({"mask": MASK.T}, "mask has shape"),
        ({"z_edges": [0, 0.5, 0.5, 1.5]}, "zero width"),
        ({"z_edges": [0, 0.5, 1]}, "beyond the last shell"),
        ({"survey": jl.Survey(SURVEY.nz, 1.0, 0.0)}, "must have noise"),
    ],
)
def test_bad_models_are_refused(change, message):
    arguments = {"patch": PATCH, "survey": SURVEY, "z_edges": Z_EDGES, "priors": PRIORS}
    with pytest.raises(ValueError, match=message):
        jl.FieldModel(**arguments | change)


def test_bad_input_is_refused(gaussian, lognormal, exact):
    gamma = mocks(gaussian, THETA[None])[0]
    x = exact.summarise(gamma)
    wide = eqx.tree_at(lambda model: model.mask, gaussian, np.zeros((40, 40), bool))
    for call, message in [
        (lambda: jl.sample_field(KEY, gaussian, gamma.real), "must be complex"),
        (lambda: jl.sample_field(KEY, gaussian, gamma[:1]), "must end in"),
        (lambda: jl.sample_field(KEY, gaussian, gamma[None]), "one observation"),
        (lambda: jl.sample_field(KEY, gaussian, gamma * np.nan), "must be finite"),
        (lambda: jl.sample_field(KEY, gaussian, gamma, chains=1), "chains"),
        (lambda: gaussian.shear([0.5, 0.8], np.ones((3, 7, 8))), "within the priors"),
        (lambda: gaussian.shear(THETA, np.ones((2, 7, 8))), "white has shape"),
        (lambda: jl.masked_field_fisher(gaussian, [np.nan, 0.8]), "within the priors"),
        (lambda: jl.GaussianFieldPosterior(lognormal), "lognormal=False"),
        (lambda: jl.GaussianFieldPosterior(wide), "limited to 6000"),
        (lambda: jl.GaussianFieldPosterior(gaussian, degree=3).summarise(gamma), "raise degree"),
        (lambda: jl.GaussianFieldPosterior(gaussian, cells=8).sample(KEY, x, 1), "raise cells"),
        (lambda: exact.sample(KEY, gamma, 1), "must come from summarise"),
        (lambda: exact.log_prob([np.nan, 0.8], x), "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_data_that_the_model_cannot_have_made_are_refused(gaussian, exact):
    gamma = mocks(gaussian, THETA[None])[0]
    with pytest.raises(ValueError, match="give FieldModel their mask"):
        exact.summarise(gamma * np.roll(MASK, 2, axis=1))
    for wrong in (gamma * 3j, gamma / 3):
        with pytest.raises(ValueError, match="does not fit gamma"):
            exact.summarise(wrong)


def test_a_window_filters_the_shear_and_its_covariance(gaussian):
    window = np.exp(-((np.asarray(PATCH.spectrum_ell) / 700) ** 2))
    options = {"mask": MASK, "lognormal": False, "window": window}
    model = jl.FieldModel(PATCH, SURVEY, Z_EDGES, PRIORS, **options)
    white = jax.random.normal(KEY, model.latent_shape)
    plain, ell = np.fft.fft2(gaussian.shear(THETA, white)), np.hypot(*PATCH.wavevectors)
    expected = np.fft.ifft2(plain * np.exp(-((ell / 700) ** 2)))
    np.testing.assert_allclose(model.shear(THETA, white), expected, atol=1e-7)
    gamma = mocks(model, THETA[None])
    expected = reference.log_likelihood(dense(np.asarray(spectra(THETA)) * window**2), gamma, MASK)
    actual = jl.gaussian_field_log_likelihood(model, THETA, gamma)
    np.testing.assert_allclose(actual, expected, atol=0.01)
