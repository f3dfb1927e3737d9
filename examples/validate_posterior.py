"""Validate a posterior on a toy simulator, and only then unblind it."""

import sys
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist

import jaxlens as jl
from jaxlens.validation import validate

NAMES = ["Omega_m", "S8", "w"]
LOW, HIGH = np.array([0.15, 0.5, -1.0]), np.array([0.52, 1.0, -1 / 3])


def simulate(rng, theta, suppression=0.0):
    """Three compressed numbers for each row of parameters."""
    omega_m, s8, w = theta.T
    signal = np.column_stack([omega_m - 0.1 * w, s8 * (1 - suppression) + 0.2 * omega_m, w])
    return signal + rng.normal(0, [0.025, 0.02, 0.2], signal.shape)


def main(out):
    rng = np.random.default_rng(0)
    fit_key, test_key = jax.random.split(jax.random.key(0))
    theta = rng.uniform(LOW, HIGH, (4000, 3))
    prior = dist.Uniform(LOW, HIGH)
    posterior = jl.fit_npe(fit_key, theta, simulate(rng, theta), prior, flow={"layers": 1})

    # Held-out mocks: two draws of noise for each of 500 cosmologies from the prior.
    groups = np.repeat(np.arange(500), 2)
    held_out = rng.uniform(LOW, HIGH, (500, 3))[groups]
    # Clean and contaminated mocks share their cosmology and their noise.
    fixed = np.tile([0.3, 0.8, -1.0], (100, 1))
    mocks = {s: simulate(np.random.default_rng(1), fixed, s) for s in (0.0, 0.003)}

    report = validate(
        test_key,
        posterior,
        held_out,
        simulate(rng, held_out),
        names=NAMES,
        groups=groups,
        observed=simulate(rng, np.array([[0.27, 0.76, -1.0]]))[0],
        baseline=mocks[0.0],
        systematics={"baryons": mocks[0.003]},
        n_samples=200,
    )
    print(report)
    curves = {"TARP": report.tarp, "highest density": report.calibration}
    jl.plot.coverage(curves).savefig(out / "coverage.png")

    if report.passed:
        report = report.unblind()
        print(str(report).splitlines()[-1])
    jl.plot.corner({"toy": report.samples}, NAMES).savefig(out / "corner.png")
    return report


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
