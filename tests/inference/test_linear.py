import runpy
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxlens as jl

REFERENCES = Path(__file__).parent / "references"
RESPONSE = np.array([[2.0, 0.0], [1.0, 1.0], [0.0, -0.5], [0.0, 0.0], [1.0, 0.3]])
NOISE = 0.5 * np.eye(5) + 0.5
UNITS = np.array([1e-10, 1.0, 1e4, 1e-3, 1e-20])


def linear_rows(rows, seed=0):
    rng = np.random.default_rng(seed)
    theta = rng.normal(size=(rows, 2))
    return theta, (theta @ RESPONSE.T + rng.multivariate_normal(np.full(5, 7), NOISE, rows)) * UNITS


@pytest.fixture(scope="module")
def cca():
    return jl.fit_cca(*linear_rows(20000))


def test_cca_of_a_linear_model_has_the_closed_form(cca):
    fisher = RESPONSE.T @ np.linalg.solve(NOISE, RESPONSE)
    information, axes = (a[..., ::-1] for a in np.linalg.eigh(fisher))
    np.testing.assert_allclose(cca.correlations**2, information / (1 + information), atol=0.01)
    x = linear_rows(1000, 1)[1]
    best = x / UNITS @ np.linalg.solve(NOISE, RESPONSE) @ axes
    summaries = cca.summarise(x)
    assert np.all(abs(np.diag(np.corrcoef(summaries.T, best.T), 2)) > 0.999)
    np.testing.assert_allclose(np.cov(summaries.T), np.eye(2), atol=0.1)
    np.testing.assert_allclose(summaries.mean(axis=0), 0, atol=0.1)


def test_one_component_is_the_best_direction(cca):
    theta, x = linear_rows(20000)
    np.testing.assert_allclose(
        jl.fit_cca(theta, x, components=1).projection, cca.projection[:, :1], atol=1e-6
    )


def test_wide_data_with_repeated_simulations_get_honest_correlations():
    rng = np.random.default_rng(0)
    theta = rng.normal(size=(1100, 2))
    x = 0.3 * theta[:, :1] + rng.normal(size=(1100, 120))
    repeated = np.repeat(np.arange(100), 2)
    compressor = jl.fit_cca(theta[repeated], x[repeated] + 0.01 * rng.normal(size=(200, 120)))
    fresh = np.corrcoef(compressor.summarise(x[100:])[:, 0], theta[100:, 0])[0, 1]
    assert fresh > 0.9
    assert compressor.correlations[0] == pytest.approx(fresh, abs=0.04)
    assert compressor.correlations[1] < 0.3


@pytest.mark.parametrize("dtype", ["f2", ">f4", "f8"])
def test_fitted_rows_are_refused(dtype):
    theta, x = linear_rows(60)
    x = (x / UNITS).astype(dtype)
    compressor = jl.fit_cca(theta[:40], x[:40])
    assert compressor.summarise(x[40:]).shape == (20, 2)
    with pytest.raises(ValueError, match="3 rows of x were used"):
        compressor.summarise(x[37:].astype("f4"))


def test_moped_is_the_papers_gram_schmidt_and_keeps_the_fisher_matrix():
    vectors = []
    for slope in RESPONSE.T:
        overlaps = [slope @ b for b in vectors]
        b = np.linalg.solve(NOISE, slope) - sum(
            o * b for o, b in zip(overlaps, vectors, strict=True)
        )
        vectors.append(
            b / np.sqrt(slope @ np.linalg.solve(NOISE, slope) - sum(np.square(overlaps)))
        )
    compressor = jl.moped(RESPONSE * UNITS[:, None], NOISE * np.outer(UNITS, UNITS), 7 * UNITS)
    np.testing.assert_allclose(compressor((7 + np.eye(5)) * UNITS).T, vectors, atol=1e-5)
    slopes = np.asarray(compressor((7 + RESPONSE.T) * UNITS), float)
    np.testing.assert_allclose(
        slopes @ slopes.T, RESPONSE.T @ np.linalg.solve(NOISE, RESPONSE), atol=1e-4
    )


def test_transformations_and_precision():
    first, second = jl.moped(RESPONSE, NOISE), jl.moped(2 * RESPONSE, np.eye(5))
    x = np.arange(15, dtype="f4").reshape(3, 5)
    chex.clear_trace_counter()
    apply = jax.jit(chex.assert_max_traces(lambda c, x: jax.vmap(c)(x), 1))
    for compressor in (first, second):
        np.testing.assert_allclose(apply(compressor, x), compressor(x), rtol=1e-5)
    assert np.isnan(apply(first, np.nan * x)).all()
    check_grads(first, (x,), 1, eps=0.1)
    with jax.enable_x64():
        assert first(x).dtype == np.float32
        assert jl.moped(RESPONSE, NOISE)(x.astype(float)).dtype == np.float64


def test_saving(cca, tmp_path):
    for compressor in (cca, jl.moped(RESPONSE, NOISE)):
        compressor.save(tmp_path / "linear.npz", overwrite=True)
        chex.assert_trees_all_equal(jl.LinearCompressor.load(tmp_path / "linear.npz"), compressor)


def test_version_1_still_loads():
    compressor = jl.LinearCompressor.load(REFERENCES / "linear_v1.npz")
    np.testing.assert_allclose(compressor([4.0, 5.0, 6.0]), [0.41243118, -3.1329901], rtol=1e-5)
    with pytest.raises(ValueError, match="32 rows"):
        compressor.summarise(runpy.run_path(str(REFERENCES / "make_linear.py"))["rows"]()[1])


THETA, X = linear_rows(40)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jl.fit_cca(THETA[1:], X), "theta must have 40 rows"),
        (lambda: jl.fit_cca(THETA * np.nan, X), "theta holds NaN"),
        (lambda: jl.fit_cca(THETA, X * np.inf), "x holds NaN"),
        (lambda: jl.fit_cca(THETA, X[:, 0]), "x must be"),
        (lambda: jl.fit_cca(THETA, 0 * X), "x never varies"),
        (lambda: jl.fit_cca(THETA * [1, 0], X), "never varies"),
        (lambda: jl.fit_cca(THETA[:, [0, 0]], X), "linear combination"),
        (lambda: jl.fit_cca(THETA, X, components=3), "components"),
        (lambda: jl.fit_cca(THETA, X, np.arange(40) // 4), "at least 20 simulations"),
        (lambda: jl.moped(RESPONSE.T, NOISE), "covariance must be"),
        (lambda: jl.moped(RESPONSE, np.ones((5, 5))), "positive definite"),
        (lambda: jl.moped(RESPONSE, np.tril(NOISE)), "symmetric"),
        (lambda: jl.moped(RESPONSE[:, [0, 0]], NOISE), "linear combination"),
        (lambda: jl.moped(RESPONSE, NOISE)(np.ones(4)), "x must be real rows"),
        (lambda: jl.moped(RESPONSE, NOISE)(np.full(5, np.nan)), "x holds NaN"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
