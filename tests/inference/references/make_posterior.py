"""Write a tiny posterior, and print its densities for test_posterior.py.

Files of released versions must open for ever: add a file for each new version, and never
regenerate an old one.
"""

from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist

from jaxlens.inference import fit_npe

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    theta = np.column_stack([rng.uniform(0.1, 0.5, 2000), rng.normal(-1, 0.2, 2000)])
    x = 1e-6 * np.column_stack([theta, theta.prod(axis=1)]) * rng.normal(1, 0.2, (2000, 3))
    prior = [dist.Uniform(0.1, 0.5), dist.Normal(-1, 0.2)]
    sizes = {"width": 6, "bins": 3, "blocks": 1}
    posterior = fit_npe(jax.random.key(0), theta, x, prior, flow=sizes, max_epochs=20)
    posterior.save(Path(__file__).with_name("posterior_v1.npz"))
    points = [[0.3, -1.0], [0.25, -1.1], [0.35, -0.8]]
    print(posterior.log_prob(points, [3e-7, -1e-6, -3e-7]).tolist())
