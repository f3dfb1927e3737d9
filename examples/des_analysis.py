"""A DES-like analysis on the public API: python examples/des_analysis.py [SKIES]."""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxlens as jl

NSIDE = 16
NAMES = ["Omega_m", "S8", "w0", "A_IA", "eta_IA"]
Z_EDGES = np.array([0, 0.15, 0.3, 0.5, 0.7, 0.9, 1.2, 1.7, 3.1])


@jax.jit
def simulate(key, parameters, plan, bands):
    """The spectra of four footprints on one sky."""
    Omega_m, S8, w0, A_IA, eta_IA = parameters
    cosmo = jl.Cosmology(Omega_m, S8 * jnp.sqrt(0.3 / Omega_m), w0)
    shells_key, mock_key = jax.random.split(key)
    model = jl.lognormal_model(cosmo, Z_EDGES, plan.geometry)
    shells = jl.stream_lognormal(shells_key, model, plan.geometry)
    gamma = jl.mock_shear(mock_key, cosmo, shells, Z_EDGES, plan, A_IA=A_IA, eta_IA=eta_IA)
    spectra = jl.pseudo_cl(gamma, bands, iterations=0, noise_variance=plan.unclustered_variance)
    return spectra.ee.reshape(len(gamma), -1)


def main(skies=512):
    sphere, mask = jl.Sphere(NSIDE), jl.des_like_mask(NSIDE)
    plan = jl.MockPlan(sphere, jl.des_y3_survey(), mask, footprints=4, steady_noise=True)
    bands = jl.PseudoClPlan(sphere, mask, [8, 16, 24, 33])
    priors = [jl.des_y3_priors()[name] for name in NAMES]
    keys = jax.random.split(jax.random.key(0), 6)

    def mocks(key):
        """Omega_m and S8, the data, and the sky behind each mock."""
        design_key, *sky_keys = jax.random.split(key, 1 + skies)
        design = jl.quasi_random_design(design_key, priors, skies)
        x = [simulate(k, p, plan, bands) for k, p in zip(sky_keys, design, strict=True)]
        sky = np.repeat(np.arange(skies), 4)
        return design[sky, :2], np.concatenate(x), sky

    # Three separate sets: one to compress, one to learn the likelihood, and one to test.
    compressor = jl.fit_mlp_compressor(keys[0], *mocks(keys[1]), members=4)
    theta, x, sky = mocks(keys[2])
    posterior = jl.fit_nle(keys[3], theta, compressor.summarise(x), priors[:2], sky)
    theta, x, sky = mocks(keys[4])
    return jl.validate(
        keys[5], posterior, theta, compressor.summarise(x), names=NAMES[:2], groups=sky
    )


if __name__ == "__main__":
    print(main(*map(int, sys.argv[1:])))
