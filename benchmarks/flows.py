"""A flow's density against NumPy, and the time and quality of a posterior of 360 numbers."""

from functools import partial

import jax
import numpy as np
import numpyro.distributions as dist
from flax import nnx
from scipy.special import logsumexp

from benchmarks.harness import Row, compare, report, timed
from benchmarks.reference import flows as reference
from jaxlens import storage
from jaxlens.inference import calibrate, fit_npe
from jaxlens.networks import Flow, initialise

ROWS, HELD_OUT = 8000, 2000


def perturbed(kind, dimensions, conditions, rows):
    """A density whose weights are not those it starts with, and values and conditions for it."""
    rng = np.random.default_rng(0)
    model = initialise(jax.random.key(0), kind, dimensions=dimensions, conditions=conditions)
    weights = nnx.state(model, nnx.Param)
    moved = jax.tree.map(lambda w: np.float32(rng.normal(w, 0.02)), weights)
    nnx.update(model, jax.device_put(moved))
    return model, *(np.float32(rng.normal(size=(rows, n))) for n in (dimensions, conditions))


def against_numpy(title, plain, model, *arguments):
    weights, rows = storage.module_arrays(model), list(zip(*arguments, strict=True))
    rivals = {"NumPy": lambda: np.array([plain(weights, *row) for row in rows])}
    compare(title, lambda: model.log_prob(*arguments), rivals, rounds=3, budget_s=1)


def against_forward(title, loss, model, *arguments):
    """Time the gradient of a loss with respect to a model's weights."""
    graph, weights, rest = nnx.split(model, nnx.Param, ...)
    weights, structure = jax.tree.flatten(weights)
    arguments = jax.device_put(arguments)

    def total(weights, *arguments):
        model = nnx.merge(graph, jax.tree.unflatten(structure, weights), rest, copy=True)
        return loss(model, *arguments)

    forward, backward = (partial(jax.jit(f), weights, *arguments) for f in (total, jax.grad(total)))
    options = {"error": None, "rounds": 21, "budget_s": 1, "targets": {"our forward": 1 / 3}}
    compare(title, backward, {"our forward pass": forward}, **options)


def gradients(name, model, *arguments):
    against_forward(
        f"Gradient in the weights, {name}", lambda m, *a: m.log_prob(*a).sum(), model, *arguments
    )


def density():
    for dimensions, conditions, rows in [(2, 128, 2000), (5, 7, 1)]:
        arguments = perturbed(Flow, dimensions, conditions, rows)
        title = f"Spline flow, {dimensions} parameters, {conditions} features, batch {rows:,}"
        against_numpy(title, reference.log_prob, *arguments)
    gradients("spline flow, 2,000 rows", *perturbed(Flow, 2, 128, 2000))


def posterior():
    """Strongly correlated Student-t noise, whose size grows with a 50-fold amplitude."""
    rng, freedom = np.random.default_rng(0), 6
    scale = np.linspace(-1, 1, 360)
    covariance = 0.6**2 * np.exp(-abs(scale[:, None] - scale) / 0.1) + 0.3**2 * np.eye(360)
    root = np.linalg.cholesky(covariance)

    def model(theta):
        amplitude = 50 ** theta[:, :1]
        return amplitude * np.exp(theta[:, 1:] * scale), amplitude

    theta = rng.uniform(size=(ROWS + HELD_OUT, 2))
    mean, amplitude = model(theta)
    tails = np.sqrt(freedom / rng.chisquare(freedom, amplitude.shape))
    x = mean + amplitude * tails * (rng.normal(size=mean.shape) @ root.T)

    def log_likelihoods(theta):
        mean, amplitude = model(theta)
        a, b = np.linalg.solve(root, mean.T), np.linalg.solve(root, x[ROWS:].T)
        chi2 = ((a**2).sum(0)[:, None] - 2 * a.T @ b + (b**2).sum(0)) / amplitude**2
        return -(freedom + 360) / 2 * np.log1p(chi2 / freedom) - 360 * np.log(amplitude)

    grid = (np.indices((100, 50)).reshape(2, -1).T + 0.5) / [100, 50]
    evidence = logsumexp(log_likelihoods(grid), axis=0) - np.log(len(grid))
    exact = np.mean(np.diag(log_likelihoods(theta[ROWS:])) - evidence)

    key, prior = jax.random.key(0), dist.Uniform(np.zeros(2), np.ones(2))

    def twice(title, call):
        (_, first_s), (result, seconds) = timed(call), timed(call)
        report(Row(title, seconds, first_s))
        return result

    fit = twice(
        f"fit_npe, 360 features, {ROWS:,} rows",
        lambda: fit_npe(key, theta[:ROWS], x[:ROWS], prior),
    )
    result = twice(
        f"calibrate of NPE, {HELD_OUT:,} observations, 500 samples",
        lambda: calibrate(key, fit, theta[ROWS:], x[ROWS:]),
    )
    print(f"  log posterior {result.log_posterior:.3f}, against {exact:.3f} for the exact one")
    print(f"  68% and 95% regions cover {result.coverage([0.68, 0.95])}")


def main():
    density()
    posterior()


if __name__ == "__main__":
    main()
