"""Are posteriors honest after training on few runs? Toys with exact posteriors say.

    python -m benchmarks.power.small_suites --runs 80 791 --suites 4

Each line is a mean over independent suites of 8 mocks a run, tested on independent rows. "Lost" is
the log density at the truth below the exact posterior's. "Tight" and "wide" are the 68% coverage
in the thirds of the rows whose exact posterior is tightest and widest. "Shift" is the root mean
square distance from the exact mean, in the posterior's own standard deviations.
"""

import argparse
import warnings
from functools import partial

import jax
import numpy as np
import numpyro.distributions as dist

from benchmarks.reference.small_suite import CELLS, GRID, TOYS
from jaxlens.inference import OutOfRangeWarning, calibrate, fit_nle, fit_npe

PRIOR = dist.Uniform(0, 1).expand([2])
FITS = {
    "npe": fit_npe,
    "npe-unmoved": partial(fit_npe, move_mocks=False),
    "npe-moved": partial(fit_npe, move_mocks=True),
    "nle": fit_nle,
}
NODES = 192


def by_sampling(posterior, theta, x, mass):
    result = calibrate(jax.random.key(0), posterior, theta, x, 100)
    return result.log_prob, result.credibility, result.mean, result.covariance


def by_quadrature(posterior, theta, x, mass):
    """Nodes from a broadened exact posterior cost far less than the likelihood's own sampler."""
    rng, source = np.random.default_rng(0), mass**0.4
    source /= source.sum(axis=1, keepdims=True)
    cells = np.array(
        [row.cumsum().searchsorted((np.arange(NODES) + 0.5) / NODES) for row in source]
    )
    nodes = GRID[cells] + rng.uniform(-0.5, 0.5, (*cells.shape, 2)) / CELLS
    points = np.float32(np.hstack([theta[:, None], nodes]))
    values = np.asarray(posterior.log_likelihood(points, x[:, None]), float)
    excess = values[:, 1:] - values[:, :1]
    weights = np.exp(excess) / np.take_along_axis(source, cells, 1) / (NODES * CELLS**2)
    log_prob, weights = -np.log(weights.sum(axis=1)), weights / weights.sum(axis=1, keepdims=True)
    mean = np.einsum("rn,rni->ri", weights, nodes)
    covariance = np.einsum("rn,rni,rnj->rij", weights, *[nodes - mean[:, None]] * 2)
    return log_prob, (weights * (excess > 0)).sum(axis=1), mean, covariance


def measure(toy, method, runs, suites, rows=2000):
    """The columns of the table, (suite, column)."""
    theta, x, _ = toy.simulate(np.random.default_rng(2000), rows)
    mass, exact = toy.posterior(theta, x)
    tight, _, wide = np.array_split(np.argsort(-(mass**2).sum(axis=1)), 3)
    test, found = by_quadrature if method == "nle" else by_sampling, []
    for seed in range(100, 100 + suites):
        training, data, groups = toy.simulate(np.random.default_rng(seed), runs, 8)
        posterior = FITS[method](jax.random.key(seed), training, data, PRIOR, groups)
        log_prob, credibility, mean, covariance = test(posterior, theta, x, mass)
        shift = np.mean((mean - mass @ GRID) ** 2 / np.diagonal(covariance, 0, 1, 2)) ** 0.5
        inner = credibility <= 0.68
        coverages = inner, credibility <= 0.95, inner[tight], inner[wide]
        found.append([np.mean(exact - log_prob), shift, *(100 * c.mean() for c in coverages)])
    return np.array(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, nargs="+", default=[80, 791])
    parser.add_argument("--suites", type=int, default=4)
    parser.add_argument("--toys", nargs="+", choices=TOYS, default=list(TOYS))
    parser.add_argument("--fits", nargs="+", choices=FITS, default=["npe", "npe-unmoved", "nle"])
    options = parser.parse_args()
    warnings.simplefilter("ignore", OutOfRangeWarning)
    print("| runs | toy | fit | lost | shift | 68% (range) | 95% (range) | tight | wide |")
    for runs in options.runs:
        for name in options.toys:
            for method in options.fits:
                found = measure(TOYS[name], method, runs, options.suites)
                lost, shift, *_, tight, wide = found.mean(axis=0)
                both = [f"{c.mean():.1f} ({c.min():.0f}-{c.max():.0f})" for c in found.T[2:4]]
                cells = runs, name, method, f"{lost:.2f}", f"{shift:.2f}", *both
                print(
                    f"| {cells[0]}",
                    *cells[1:],
                    f"{tight:.0f}",
                    f"{wide:.0f} |",
                    sep=" | ",
                    flush=True,
                )


if __name__ == "__main__":
    main()
