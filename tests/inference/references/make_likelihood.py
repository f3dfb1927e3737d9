"""Write a tiny likelihood ensemble, and print its densities for test_likelihood.py.

Files of released versions must open for ever: add a file for each new version, and never
regenerate an old one.
"""

from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist

from jaxlens.inference import fit_nle

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    theta = rng.uniform([0.1, 0.5, -1.2], [0.5, 1.0, -0.3], (1000, 3))
    x = 1e-6 * theta * rng.normal(1, [0.15, 0.05, 0.2], theta.shape)
    prior = [dist.Uniform(0.1, 0.5), dist.Normal(0.75, 0.1), dist.Uniform(-1, -0.3)]
    posterior = fit_nle(jax.random.key(0), theta, x, prior, members=[(1, 6), (2, 4)])
    posterior.save(Path(__file__).with_name("likelihood_v1.npz"))
    arguments = [[0.3, 0.8, -1.0], [0.25, 0.75, -0.9], [0.35, 0.85, -0.8]], [3e-7, 8e-7, -1e-6]
    print(posterior.log_likelihood(*arguments).tolist(), posterior.log_prob(*arguments).tolist())
