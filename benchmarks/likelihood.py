"""Neural likelihoods: their densities against NumPy, their gradients, training and calibration.

With the argument `accuracy`, the posteriors of a fit to the Gower Street design are compared
with the exact ones, and NUTS is timed. JAXLENS_TEST_DATA then names the folder that holds
`gower_street/`.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist

from benchmarks.flows import against_numpy, gradients, perturbed
from benchmarks.harness import compare
from benchmarks.reference import likelihoods as reference
from jaxlens.inference import calibrate, fit_nle, quasi_random_design
from jaxlens.networks import MaskedAutoregressiveFlow, MixtureDensity

KEY = jax.random.key(0)
PRIOR = dist.Uniform(reference.LOW, reference.HIGH)
RUNS, DRAWS = 791, 5


def densities():
    for name, kind, plain, rows in [
        ("Masked autoregressive flow", MaskedAutoregressiveFlow, reference.maf_log_prob, 512),
        ("Mixture of Gaussians", MixtureDensity, reference.mdn_log_prob, 301),
    ]:
        model, *arguments = perturbed(kind, 6, 3, rows)
        against_numpy(f"{name}, 6 features, {rows} rows", plain, model, *arguments)
        gradients(f"{name[0].lower()}{name[1:]}, {rows} rows", model, *arguments)


def fit_and_calibrate(design, held_out):
    """Time both; return the fit, its calibration and the data behind that."""
    rng, groups, last = np.random.default_rng(0), np.repeat(np.arange(RUNS), DRAWS), {}
    theta, x = design[groups], reference.simulate(rng, design[groups])
    truth = rng.uniform(reference.LOW, reference.HIGH, (held_out, 3))
    observed = reference.simulate(rng, truth)

    def fit():
        last["fit"] = fit_nle(KEY, theta, x, PRIOR, groups)

    def check():
        # A copy remembers no observation.
        last["result"] = calibrate(KEY, replace(last["fit"]), truth, observed, 300)

    compare(f"fit_nle, 3 features, {len(x):,} rows", fit, {}, rounds=3)
    compare(f"calibrate of NLE, {held_out:,} observations, 300 samples", check, {}, rounds=1)
    print(f"  68% and 95% regions cover {last['result'].coverage([0.68, 0.95])}")
    return last["fit"], last["result"], observed


def accuracy():
    design = reference.gower_street_design(Path(os.environ["JAXLENS_TEST_DATA"]))
    fit, result, observed = fit_and_calibrate(design, 1000)
    mean, width = reference.exact_moments(quasi_random_design(KEY, PRIOR, 2**14), observed)
    offsets = (result.mean - mean) / width
    ratios = np.sqrt(np.diagonal(result.covariance, 0, 1, 2)) / width
    print(f"  (Omega_m, S8, w) against the exact posterior: bias {offsets.mean(0).round(3)} sigma,")
    print(f"  scatter {offsets.std(0).round(3)} sigma, ratio of widths {ratios.mean(0).round(3)}")

    def nuts():
        return fit.nuts(KEY, observed[0], 500)

    compare("NUTS of NLE, 4 chains of 500 draws", nuts, {}, rounds=1)
    chains = nuts()
    print(f"  R-hat {chains.r_hat.max():.3f}, effective samples {chains.ess.min():.0f}")


def main():
    densities()
    fit_and_calibrate(quasi_random_design(KEY, PRIOR, RUNS), 100)


if __name__ == "__main__":
    {"accuracy": accuracy}[sys.argv[1]]() if sys.argv[1:] else main()
