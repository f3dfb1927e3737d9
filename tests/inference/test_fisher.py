import runpy
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from jax.tree_util import Partial

import jaxlens as jl
from benchmarks.reference import fisher as reference
from jaxlens.inference.summary_fisher import _estimate

KEY = jax.random.key(0)
PATCH = jl.Patch((6, 5), 10.0)
THETA = np.array([1.3, 0.7])
RESPONSE = np.array([[2.0, 0.0], [1.0, 1.0], [0.0, -0.5], [0.0, 0.0]])
UNITS = np.array([1e-20, 1.0, 1e4, 1e-3])


def two_bins(theta, ell):
    """A power law in two correlated bins, and white noise."""
    signal = (theta[0] * (1 + ell / 500) ** -theta[1])[None, None]
    expand = (..., *[None] * ell.ndim)
    return 1e-9 * (np.array([[1, 0.9], [0.9, 2]])[expand] * signal + 0.2 * np.eye(2)[expand])


def spectra(theta):
    return two_bins(theta, PATCH.spectrum_ell)


SPECTRA = Partial(spectra)


def amplitude(geometry, theta):
    return 1e-10 * jnp.exp(theta[0]) / (1 + geometry.spectrum_ell)


def field(function=SPECTRA, theta=THETA, geometry=PATCH, **options):
    return jl.gaussian_field_fisher(function, theta, geometry, **{"spin": 0} | options)


def test_an_amplitude_has_half_the_number_of_modes():
    sky = jl.Sphere(4, spins=())
    for geometry, options, modes in [
        (PATCH, {}, 30),
        (PATCH, {"spin": 2}, 29),
        (PATCH, {"ell_range": (360, 432)}, 2),
        (PATCH, {"ell_range": (360, 433)}, 4),
        (sky, {}, 81),
        (sky, {"spin": 2}, 77),
        (sky, {"spin": 2, "ell_range": (3, 5), "f_sky": 0.25}, 4),
    ]:
        fisher = field(Partial(amplitude, geometry), [0], geometry, **options)
        np.testing.assert_allclose(fisher.matrix, [[modes / 2]], rtol=1e-6)
        assert fisher.fom_error() == 0


@pytest.mark.parametrize(("x64", "rtol"), [(False, 2e-6), (True, 1e-8)])
def test_field_matches_the_dense_covariance_of_its_pixels(x64, rtol):
    def dense(theta):
        side = np.radians(PATCH.pixel_arcmin / 60)
        return reference.pixel_covariance(lambda ell: two_bins(theta, ell), PATCH.shape, side)

    slopes = [(dense(THETA + h) - dense(THETA - h)) / 2e-5 for h in 1e-5 * np.eye(2)]
    with jax.enable_x64(x64):
        matrix = field().matrix
    np.testing.assert_allclose(matrix, reference.gaussian_fisher(dense(THETA), slopes), rtol)


def test_field_under_transformations():
    def fom(theta, f_sky):
        return field(theta=theta, f_sky=f_sky).with_prior([np.inf, 1]).fom([0])

    chex.clear_trace_counter()
    batched = jax.jit(jax.vmap(chex.assert_max_traces(fom, 1)))
    thetas = np.array([THETA, 2 * THETA])
    np.testing.assert_allclose(batched(thetas, np.ones(2)), [fom(t, 1) for t in thetas], 1e-5)
    assert np.isnan(batched(thetas * [[-1], [1]], np.array([1.0, 2.0]))).all()
    check_grads(jax.jit(lambda theta: fom(theta, 1)), (THETA.astype("f4"),), 1, eps=1e-2)


def test_spectra_may_diverge_outside_the_range_and_may_read_changing_variables():
    def diverging(theta):
        return (theta[0] + noise) / PATCH.spectrum_ell

    noise = 0.0
    np.testing.assert_allclose(field(diverging, [1.0], spin=2).matrix, 14.5, rtol=1e-6)
    noise = 1.0
    np.testing.assert_allclose(field(diverging, [1.0], spin=2).matrix, 14.5 / 4, rtol=1e-6)


def test_marginals_and_priors():
    fisher = jl.Fisher(np.array([[2.0, 1, 0], [1, 2, 1], [0, 1, 1]]))
    np.testing.assert_allclose(fisher.covariance, [[1, -1, 1], [-1, 2, -2], [1, -2, 3]])
    assert fisher.fom([2, 0]) == pytest.approx(2**-0.5)
    assert fisher.with_prior([np.inf, np.inf, 1e-6]).fom([0, 1]) == pytest.approx(3**0.5)


def linear(key, theta):
    return UNITS * (RESPONSE @ theta + jax.random.normal(key, (4,)))


def test_a_linear_model_and_its_moped_compressor():
    exact = RESPONSE.T @ RESPONSE
    fisher = jl.fisher_matrix(KEY, linear, THETA)
    assert np.all(abs(fisher.matrix - exact) < 3 * fisher.error)
    np.testing.assert_allclose(np.diag(fisher.error / exact), (2 / 2048) ** 0.5, rtol=0.2)
    assert fisher.fom_error() / fisher.fom() == pytest.approx(2048**-0.5, rel=0.2)
    np.testing.assert_allclose(fisher.select([0, 2]).matrix, np.diag([4, 0.25]), 0.1, 0.1)
    slopes = np.asarray(fisher.moped()(UNITS * ((THETA + np.eye(2)) @ RESPONSE.T)))
    np.testing.assert_allclose(slopes @ slopes.T, exact, atol=0.5)
    other = jl.fisher_matrix(KEY, Partial(linear), THETA, batch_size=50, method="difference")
    np.testing.assert_allclose(other.matrix, fisher.matrix, rtol=1e-4)


def noisy_estimates(repeats, draw, simulations, features):
    """Two parameters of unit information, whose derivatives' noise would add 0.4 per feature."""
    rng, slopes = np.random.default_rng(0), np.eye(features, 2)
    return [
        _estimate(draw(rng, (simulations, features)), rng.normal(slopes, 3.6, (32, features, 2)))
        for _ in range(repeats)
    ]


def test_estimate_matches_refitting_for_every_omission():
    (fisher,) = noisy_estimates(1, np.random.Generator.standard_exponential, 44, 5)
    matrix, error = reference.summary_fisher(fisher.samples, fisher.derivatives)
    np.testing.assert_allclose(fisher.matrix, matrix, rtol=1e-9)
    np.testing.assert_allclose(fisher.error, error, rtol=1e-9)


def test_noisy_derivatives_and_few_simulations_leave_no_bias():
    fits = noisy_estimates(2000, np.random.Generator.standard_normal, 52, 10)
    matrices = np.array([fit.matrix for fit in fits])
    spread = matrices.std(axis=0)
    assert np.all(abs(matrices.mean(axis=0) - np.eye(2)) < 3 * spread / 2000**0.5)
    quoted = np.sqrt(np.mean([fit.error**2 for fit in fits], axis=0))
    assert np.all((quoted > spread) & (quoted < 1.6 * spread))
    with pytest.raises(ValueError, match="use more simulations"):
        fits[0].fom()


@pytest.mark.slow
def test_heavy_tails_leave_less_bias_than_with_hartlap_alone():
    rng, slopes = np.random.default_rng(0), np.ones((32, 4, 1)) * np.eye(4, 1)
    samples = rng.standard_exponential((1500, 100, 4))
    ours = np.mean([_estimate(rows, slopes).matrix for rows in samples])
    hartlap = np.mean([94 / 99 * np.linalg.inv(np.cov(rows.T))[0, 0] for rows in samples])
    assert abs(ours - 1) < 0.025 < 0.05 < hartlap - 1


def test_errors_of_the_fom_match_its_scatter():
    rng = np.random.default_rng(0)
    fits = [
        _estimate(rng.normal(size=(400, 4)), rng.normal(RESPONSE, 0.5, (100, 4, 2)))
        for _ in range(300)
    ]
    quoted = np.mean([fit.fom_error([1]) for fit in fits])
    assert quoted == pytest.approx(np.std([fit.fom([1]) for fit in fits]), rel=0.15)


@pytest.mark.slow
def test_fine_band_powers_of_gaussian_shear_reach_the_exact_matrix():
    ell = np.unique(np.asarray(PATCH.spectrum_ell).round(1))
    plan = jl.BandPlan(PATCH, np.append(ell[1:] - 1, 2000))

    def simulate(key, theta):
        kappa = jl.correlated_gaussian_fields(key, spectra(theta), PATCH)
        return jl.band_powers(jl.shear_from_convergence(kappa, PATCH), plan).ee.ravel()

    fisher, exact = jl.fisher_matrix(KEY, simulate, THETA, 16384, 4096), field(spin=2)
    assert np.all(abs(fisher.matrix - exact.matrix) < 3 * fisher.error)
    assert abs(fisher.fom() - exact.fom()) < 3 * fisher.fom_error() < 0.1 * exact.fom()
    assert fisher.select(np.arange(len(ell) - 1)).fom() < 0.8 * exact.fom()


def pixels(key, theta):
    return theta[0] * jax.random.normal(key, (100,))


def jumps(weights, key, theta):
    """A count, a sum above a threshold, and the absolute value, which has only a kink."""
    x = pixels(key, theta)
    return (weights @ jnp.stack([(x > 1).sum(), (x * (x > 1)).sum(), abs(x - 1).sum()]))[None]


@pytest.mark.parametrize("weights", [(1, 0, 0), (0, 1, 0), (0.1, 0, 1)])
def test_jumps_are_detected(weights):
    with pytest.raises(ValueError, match=r"features \[0\] by parameters \[0\].*'difference'"):
        jl.fisher_matrix(KEY, Partial(jumps, np.array(weights, "f4")), [1.0])


def test_kinks_pass_and_differences_give_the_binomial_information():
    density, tail = np.exp(-0.5) / np.sqrt(2 * np.pi), 0.158655
    kink = jl.fisher_matrix(KEY, Partial(jumps, np.array([0, 0, 1], "f4")), [1.0])
    assert kink.derivatives.mean() == pytest.approx(200 * density, rel=0.03)
    count = Partial(jumps, np.array([1, 0, 0], "f4"))
    fisher = jl.fisher_matrix(KEY, count, [1.0], 2048, 2048, method="difference")
    exact = 100 * density**2 / (tail * (1 - tail))
    assert abs(fisher.matrix - exact) < 3 * fisher.error < 0.2 * exact


@pytest.mark.slow
def test_peak_counts_need_differences():
    patch = jl.Patch((16, 16), 10.0)
    plan = jl.PeakPlan(patch, radii_arcmin=[10], bins=3, ranges=[[[0, 1.5]]])

    def peaks(key, theta):
        return jl.peak_counts(theta[0] * jax.random.normal(key, (1, 16, 16)), plan).ravel()

    with pytest.raises(ValueError, match="method='difference'"):
        jl.fisher_matrix(KEY, Partial(peaks), [1.0])
    fisher = jl.fisher_matrix(KEY, Partial(peaks), [1.0], 2048, 2048, method="difference")
    assert 5 * fisher.error < fisher.matrix < 2 * 256


@pytest.mark.recipe
def test_example():
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fisher_forecast.py"))
    power, summary = np.asarray(names["spectrum"]([1.0]), float), names["summary"]
    copies = np.outer(*[[1, *[2] * 7, 1]] * 2).ravel()
    expected = (copies @ (power - 1e-9)) ** 2 / (2 * copies @ power**2)
    assert abs(summary.matrix - expected) < 3 * summary.error
    assert summary.fom() < names["exact"].fom() + 3 * summary.fom_error()
    assert names["forecast"].fom([0, 1]) > names["survey"].fom([0, 1])


def mixed(mixing, key, theta):
    return mixing @ (jnp.log(theta[0]) + jax.random.normal(key, (2,)))


def summary(mixing=((1, 0), (0, 1)), theta=(1.0,), **options):
    return jl.fisher_matrix(KEY, Partial(mixed, np.array(mixing, "f4")), theta, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: summary(simulations=35), "2 features need 36"),
        (lambda: summary(derivative_simulations=5), "derivative_simulations"),
        (lambda: summary(method="finite"), "method must be"),
        (lambda: summary(step=[1e-9]), "step must be"),
        (lambda: summary(step=[0.5], method="difference"), "step is halved"),
        (lambda: summary(step=[2.0]), r"NaN or infinite values at theta = \[-1"),
        (lambda: summary(theta=[np.nan]), "theta holds NaN"),
        (lambda: summary(theta=1.0), "theta must be a vector"),
        (lambda: summary([[1, 0], [0, 0]]), r"features \[1\] of simulate hardly"),
        (lambda: summary([[1, 1], [3, 3]]), "singular"),
        (lambda: summary([1, 1]), "real vector"),
        (lambda: summary().select([2]), "features must be"),
        (lambda: summary().fom([0, 0]), "parameters must be"),
        (lambda: summary().with_prior([0]), "sigma must be positive"),
        (lambda: summary().with_prior([1, 1]), "sigma must have shape"),
        (lambda: jl.Fisher(np.ones((2, 2))).fom(), "undetermined"),
        (lambda: field(theta=[-1.0, 1.0]), "positive definite"),
        (lambda: field(lambda theta: spectra(theta)[0]), r"\(bin, bin, nodes\)"),
        (lambda: field(lambda theta: theta), "spectrum_ell"),
        (lambda: field(spin=1), "spin must be"),
        (lambda: field(f_sky=0), "f_sky"),
        (lambda: field(ell_range=(5, 2)), "lo < hi"),
        (lambda: field(ell_range=(2, 5)), "no mode"),
        (lambda: field(geometry=jl.Sphere(4, spins=()), ell_range=(2, 20)), "lmax = 8"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
