"""Infer the cosmology and the mass map from every pixel of a small, masked, noisy patch."""

import jax
import numpy as np
import numpyro.distributions as dist

import jaxlens as jl


def main():
    sky_key, noise_key, mask_key, nuts_key = jax.random.split(jax.random.key(0), 4)
    patch, z_edges = jl.Patch((16, 16), 12.0), [0.0, 0.3, 0.8, 3.6]
    survey, mask = jl.csst_survey(bins=3, subsets=1), jl.random_mask(mask_key, patch)
    priors = {"Omega_m": dist.Uniform(0.15, 0.45), "sigma8": dist.Uniform(0.5, 1.3)}
    model = jl.FieldModel(patch, survey, z_edges, priors, mask=mask)

    # The model is also a simulator: this is the shear of jl.lognormal_shells(sky_key, ...).
    gamma = model.shear([0.3, 0.8], jax.random.normal(sky_key, model.latent_shape))
    observed = jl.add_shape_noise(noise_key, gamma, survey, patch) * mask[None]

    result = jl.sample_field(nuts_key, model, observed, chains=2)
    s8 = jl.Cosmology(*result.chains.pooled.T).S8
    print(f"S8 = {s8.mean():.3f} +- {s8.std():.3f}, for a truth of 0.8")
    print(f"R-hat {result.chains.r_hat.round(3)}, effective draws {result.chains.ess.round()}")

    truth = jl.convergence_from_shear(gamma, patch).real
    maps = {
        "posterior mean": result.kappa.mean((0, 1)),
        "Kaiser-Squires": jl.convergence_from_shear(observed, patch).real,
    }
    errors = {name: float(np.std(kappa[-1] - truth[-1])) for name, kappa in maps.items()}
    for name, error in errors.items():
        print(f"error of the farthest bin's convergence, {name}: {error:.4f}")
    return s8, errors


if __name__ == "__main__":
    main()
