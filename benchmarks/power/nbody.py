"""Do the posteriors of `jaxlens run csst --observe RUN --out DIR` cover the truth on that run?

Usage: python -m benchmarks.power.nbody RUN DIR

The recipe observes the run once. This repeats that with other crops, noise and masks.
"""

import sys
from pathlib import Path

import jax
import numpy as np
from jax.tree_util import Partial

import jaxlens as jl
from jaxlens.analyses.csst import SIZES, Mocks, Observation
from jaxlens.analyses.csst.observer import FIXED, LEARNT
from jaxlens.analyses.s8 import InS8, to_s8

CROPS, DRAWS = 4, 5


def main(run, folder):
    """Print the mean posterior and the coverage, beside those of mocks of the same cosmology."""
    shells, folder = jl.io.read_shells(run), Path(folder)
    mocks, cosmo, key = Mocks(SIZES["quick"], shells), shells.cosmology, jax.random.key(1)
    transformer = jl.ShearTransformer.load(folder / "transformer.npz")
    hybrid = jl.HybridCompressor.load(folder / "hybrid.npz")

    summarise = Partial(Observation.summarise, transformer=transformer, hybrid=hybrid)
    observe, parts = jax.jit(jax.vmap(Mocks.observe, (None, 0, 0))), []
    for crop_key, noise_key in jax.random.split(key, (CROPS, 2)):
        gamma = mocks.shear_of_shells(crop_key, shells)
        for keys in jax.random.split(noise_key, (DRAWS, len(gamma))):
            parts.append(summarise(observe(mocks, keys, gamma)))
    sets = {"N-body": jax.tree.map(lambda *x: np.concatenate(x), *parts)}
    truth = np.float32([cosmo.Omega_m, cosmo.sigma8, cosmo.w0, cosmo.h, cosmo.Omega_b, cosmo.n_s])
    theta = np.tile(truth, (len(sets["N-body"]["xi"]), 1))
    sets["lognormal"] = jl.draw_mocks(
        jax.random.key(2), Partial(Mocks.draw, mocks), theta, then=[summarise]
    )

    for name in FIXED + LEARNT:
        posterior = InS8(jl.NeuralPosterior.load(folder / f"posterior_{name}.npz"))
        for label, x in sets.items():
            found = jl.calibrate(key, posterior, to_s8(theta[:, :2]), x[name])
            mean, covers = found.mean.mean(0).round(3), found.coverage([0.68, 0.95]).round(3)
            print(f"{name:12} {label:10} mean Omega_m, S8 {mean}; 68%, 95% cover {covers}")


if __name__ == "__main__":
    main(*sys.argv[1:])
