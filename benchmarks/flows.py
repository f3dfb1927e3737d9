"""A flow's density against NumPy, and the time and quality of a posterior of 360 numbers."""

import jax
import numpy as np
import numpyro.distributions as dist
from scipy.special import logsumexp

from benchmarks.harness import compare, timed
from benchmarks.reference import flows as reference
from jaxlens import storage
from jaxlens.inference import calibrate, fit_npe
from jaxlens.networks import Flow, initialise

ROWS, HELD_OUT = 8000, 2000


def density():
    rng = np.random.default_rng(0)
    flow = initialise(jax.random.key(0), Flow, dimensions=2, conditions=128)
    flow = jax.tree.map(lambda w: w + np.float32(rng.normal(0, 0.02, w.shape)), flow)
    weights = storage.module_arrays(flow)
    values, conditions = (np.float32(rng.normal(size=(2000, n))) for n in (2, 128))

    def plain():
        rows = zip(values, conditions, strict=True)
        return np.array([reference.log_prob(weights, *row) for row in rows])

    compare("flow log_prob, 2000 rows", lambda: flow.log_prob(values, conditions), {"NumPy": plain})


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
    fit, fit_s = timed(lambda: fit_npe(key, theta[:ROWS], x[:ROWS], prior))
    result, check_s = timed(lambda: calibrate(key, fit, theta[ROWS:], x[ROWS:]))
    print(f"fit_npe, {ROWS} rows of 360: {fit_s:.1f} s; calibrate, {HELD_OUT}: {check_s:.1f} s")
    print(f"  log posterior {result.log_posterior:.3f}, against {exact:.3f} for the exact one")
    print(f"  68% and 95% regions cover {result.coverage([0.68, 0.95])}")


def main():
    density()
    posterior()


if __name__ == "__main__":
    main()
