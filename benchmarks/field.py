"""The exact likelihood of masked Gaussian shear, against the dense covariance of its pixels."""

import jax
import numpy as np
import numpyro.distributions as dist

import jaxlens as jl
from benchmarks.gradients import compare_gradient
from benchmarks.harness import compare, timed
from benchmarks.reference import field as reference
from jaxlens.inference.field_latent import log_joint, observe


def main():
    key, theta = jax.random.key(0), np.array([0.3, 0.8], np.float32)
    patch, survey, z_edges = jl.Patch((24, 24), 12.0), jl.csst_survey(4, 1), [0, 0.3, 0.8, 3.6]
    mask = np.asarray(jl.random_mask(key, patch))
    priors = {"Omega_m": dist.Uniform(0.15, 0.45), "sigma8": dist.Uniform(0.5, 1.3)}
    model, seconds = timed(
        lambda: jl.FieldModel(patch, survey, z_edges, priors, mask=mask, lognormal=False)
    )
    white = jax.random.normal(key, model.latent_shape)
    clean = np.tile(model.shear(theta, white), (100, 1, 1, 1))
    gamma = np.asarray(jl.add_shape_noise(jax.random.key(1), clean, survey, patch))

    spectra, _, weights = (np.asarray(x, float) for x in model.targets(jax.device_put(theta)))
    power = reference.whole_plane(
        np.einsum("as,bs,sn->abn", weights, weights, spectra), patch.shape
    )
    sigma = np.asarray(model.noise_sigma, float)
    covariance = reference.shear_covariance(power, sigma, patch.pixel_area_sr, mask)
    compare(
        "Exact field likelihood, 100 observations of 4 bins, 24x24",
        lambda: jl.gaussian_field_log_likelihood(model, theta, gamma),
        {"NumPy, given C": lambda: reference.log_likelihood(covariance, gamma, mask)},
        budget_s=2,
        plan_s=seconds,
    )

    model = jax.device_put(jl.FieldModel(patch, survey, z_edges, priors, mask=mask))
    compare_gradient(
        "the field posterior, 3 lognormal shells of 24x24",
        lambda point, given: log_joint(*given, *point)[0],
        (theta, white),
        (model, observe(model, gamma[0])),
    )


if __name__ == "__main__":
    main()
