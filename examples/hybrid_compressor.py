"""Spectra against a hybrid compressor, on one masked patch of lognormal sky.

Usage: python examples/hybrid_compressor.py [MOCKS]

MOCKS is the size of each of the two sets: 8000 by default.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxlens as jl

PRIOR = dist.Uniform(jnp.array([0.15, 0.5]), jnp.array([0.45, 1.3]))  # Omega_m, sigma8
PATCH, Z_EDGES = jl.Patch((32, 32), pixel_arcmin=12), jnp.array([0, 0.25, 0.6, 1.1, 2, 3.6])
SURVEY = jl.csst_survey(subsets=2)
MODES = jl.RedshiftModes(jl.Cosmology(), SURVEY, count=3)
BANDS = jl.BandPlan(PATCH, np.append(50, np.geomspace(120, 1300, 8)))


def signal(key, theta):
    """Noise-free shear, `(block, mode, ny, nx)`. A real sky needs a wider field, cropped."""
    cosmo = jl.Cosmology(*theta)
    delta = jl.lognormal_shells(key, cosmo, Z_EDGES, PATCH)
    kappa = MODES.project(jl.born_convergence(cosmo, delta, Z_EDGES, SURVEY.nz), PATCH)
    return jl.shear_from_convergence(kappa, PATCH)[None]


def observe(key, gamma):
    """Noisy, masked maps, and their spectra. Training calls this anew in every step."""
    noise_key, mask_key = jax.random.split(key)
    mask = jl.random_mask(mask_key, PATCH, (1, 1))
    maps = MODES.add_noise(noise_key, gamma, PATCH) * mask
    return maps, jl.normalised_spectra(jl.band_powers(maps, BANDS).ee[0] / mask.mean())


def each(function, key, rows):
    return jax.lax.map(lambda pair: function(*pair), (jax.random.split(key, len(rows)), rows))


def main(count=8000):
    keys = jax.random.split(jax.random.key(0), 5)
    theta = PRIOR.sample(keys[0], (2 * count,))
    gamma = each(signal, keys[1], theta)
    hybrid, _ = jl.fit_hybrid_compressor(keys[2], theta[:count], gamma[:count], observe=observe)

    maps, cl = each(observe, keys[3], gamma)
    # The mocks that trained the network are kept from its posterior, and from the test set.
    summaries = {"cl": cl, "hybrid": jl.LearntSummary(hybrid(maps, cl), np.arange(count))}
    comparison = jl.compare_summaries(keys[4], theta, summaries, PRIOR, seeds=1)
    print(comparison)
    return comparison


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
