"""The CSST-like analysis on the public API: mocks, a Transformer, and two calibrated posteriors.

Usage: python examples/csst_analysis.py [MOCKS]

MOCKS is the size of each of the three sets: 3000 by default, for about three minutes.
"""

import sys

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

import jaxlens as jl

# Omega_m, sigma8, w0, h, Omega_b, n_s
LOW = jnp.array([0.15, 0.5, -1.25, 0.65, 0.04, 0.93])
HIGH = jnp.array([0.45, 1.3, -0.75, 0.75, 0.05, 1.0])
Z_EDGES = jnp.array([0, 0.2, 0.45, 0.75, 1.15, 1.6, 2.15, 2.8, 3.6])
FIELD, BLOCK = jl.Patch((96, 96), pixel_arcmin=12), jl.Patch((32, 32), pixel_arcmin=12)


def observe(key, parameters, survey, plan):
    """Four masked blocks of sky: the network's input, and the 360 numbers of xi+-."""
    keys, cosmo = jax.random.split(key, 4), jl.Cosmology(*parameters)
    delta = jl.lognormal_shells(keys[0], cosmo, Z_EDGES, FIELD)
    gamma = jl.shear_from_convergence(jl.born_convergence(cosmo, delta, Z_EDGES, survey.nz), FIELD)
    quarters = gamma.reshape(-1, 2, 48, 2, 48).transpose(1, 3, 0, 2, 4).reshape(4, -1, 48, 48)
    gamma = jl.random_crop(keys[1], quarters, BLOCK.shape)
    mask = jl.random_mask(keys[2], BLOCK, (4,))
    gamma = jl.denoise_shear(jl.add_shape_noise(keys[3], gamma, survey, BLOCK), BLOCK, mask)
    xi = jl.shear_correlation(gamma, plan, mask[:, None]).pool().vector
    return jl.shear_to_channels(gamma), xi


@jax.jit
def simulate(keys, survey, plan):
    def one(key):
        prior_key, mock_key = jax.random.split(key)
        parameters = dist.Uniform(LOW, HIGH).sample(prior_key)
        return parameters[:2], *observe(mock_key, parameters, survey, plan)

    return jax.lax.map(one, keys, batch_size=4)


def loss(network, batch, key, context):
    return jl.transformer_loss(network, *batch)


def main(count=3000):
    keys = jax.random.split(jax.random.key(0), 7)
    survey = jl.csst_survey(subsets=4)
    plan = jl.CorrelationPlan(BLOCK, jnp.geomspace(12, 120, 6))

    theta, maps, _ = simulate(jax.random.split(keys[0], count), survey, plan)
    network = jl.initialise(keys[1], jl.ShearTransformer, slices=8)
    network.adapt(maps[:256], theta)
    sets = [(maps[rows], theta[rows]) for rows in jl.split_rows(keys[2], jnp.arange(count))]
    jl.train(keys[3], network, loss, *sets, batch_size=16, max_epochs=3, average_epochs=1)

    def summarise(key):
        theta, maps, xi = simulate(jax.random.split(key, count), survey, plan)
        features = jax.lax.map(lambda m: network(m).features, maps, batch_size=8)
        return theta, {"xi": xi, "transformer": features}

    # The flows train on mocks that the network has not seen, and are tested on yet others.
    (theta, x), (test_theta, test_x) = summarise(keys[4]), summarise(keys[5])
    scores = {}
    for name in x:
        posterior = jl.fit_npe(keys[6], theta, x[name], dist.Uniform(LOW[:2], HIGH[:2]))
        check = jl.calibrate(keys[6], posterior, test_theta, test_x[name])
        scores[name] = check.log_posterior - check.log_prior
        print(f"{name}: {scores[name]:.2f} above the prior, covers {check.coverage([0.68, 0.95])}")
    return scores


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
