"""Write both kinds of posterior under a `design_prior`, which makes them version 2.

It prints their densities for test_stored_posteriors.py. Files of released versions must open for
ever: add a file for each new version, and never regenerate an old one.
"""

from pathlib import Path

import jax
import numpy as np

from jaxlens.inference import design_prior, fit_nle, fit_npe

if __name__ == "__main__":
    rng, key = np.random.default_rng(0), jax.random.key(0)
    theta = [0.1, 0.5] + [0.4, 0.5] * rng.beta(5, 4, (1000, 2))
    x = 1e-6 * np.column_stack([theta, theta.prod(axis=1)]) * rng.normal(1, 0.1, (1000, 3))
    prior = design_prior(theta, low=[0.1, 0.5], high=[0.5, 1.0])
    sizes = {"width": 6, "bins": 3, "blocks": 1}
    fits = {
        "posterior": fit_npe(key, theta, x, prior, flow=sizes, max_epochs=20),
        "likelihood": fit_nle(key, theta, x, prior, members=[(1, 6), (2, 4)], max_epochs=20),
    }
    points = np.float32([[0.3, 0.8], [0.28, 0.75], [0.33, 0.85]])
    for name, posterior in fits.items():
        metadata = {"parameters": ["Omega_m", "S8"], "seed": 0}
        posterior.save(Path(__file__).with_name(f"{name}_v2.npz"), metadata=metadata)
        print(name, posterior.log_prob(points, np.float32([3e-7, 8e-7, 2.4e-7])).tolist())
    print("prior", prior.log_prob(points).tolist())
