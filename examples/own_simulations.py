"""From a folder of N-body runs to a saved posterior. Run it again to resume it.

Usage: python examples/own_simulations.py RUNS OUT
"""

import sys
from pathlib import Path

import jax
import numpy as np
from jax.tree_util import Partial

import jaxlens as jl

NSIDE, NAMES = 16, ("Omega_m", "sigma8", "w0")
Z_EDGES = np.linspace(0, 1.5, 16)


def simulate(plan, bands, key, row, delta):
    """The spectra of four footprints of one run."""
    gamma = jl.mock_shear(key, jl.Cosmology(*row), delta, Z_EDGES, plan)
    cl = jl.pseudo_cl(gamma, bands, 0, noise_variance=plan.unclustered_variance)
    return {"cl": cl.ee.reshape(len(gamma), -1)}


def main(folder, out):
    runs, keys = jl.io.find_runs(folder), jax.random.split(jax.random.key(0))
    cosmologies = np.array([[getattr(run.cosmology, name) for name in NAMES] for run in runs])
    sky, mask = jl.Sphere(NSIDE), jl.des_like_mask(NSIDE)
    plan = jl.MockPlan(sky, jl.des_y3_survey(z_max=Z_EDGES[-1]), mask, footprints=4)
    mocks = jl.produce_mocks(
        keys[0],
        out / "mocks",
        Partial(simulate, plan, jl.PseudoClPlan(sky, mask, [8, 18, 33])),
        cosmologies,
        load=lambda row: runs[row].read(NSIDE, Z_EDGES).delta,
    )

    if not (out / "posterior.npz").exists():
        theta, x = mocks.parameters[:, :2].repeat(4, axis=0), mocks["cl"].merged()[:]
        prior = jl.design_prior(theta)
        posterior = jl.fit_npe(keys[1], theta, x, prior, checkpoint=out / "checkpoints")
        posterior.save(out / "posterior.npz", metadata={"parameters": NAMES[:2], "seed": 0})
    return jl.NeuralPosterior.load(out / "posterior.npz")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
