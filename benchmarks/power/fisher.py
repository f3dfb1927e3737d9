"""How much band powers and moments hold, beside all that a Gaussian field holds.

The patch is periodic and unmasked, 6.4 degrees a side, with four CSST-like bins and eight
shells. Omega_m and S8 vary, and the other parameters are fixed.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxlens as jl
from jaxlens.analyses.csst import FIDUCIAL
from jaxlens.analyses.lightcone import shell_edges

PATCH = jl.Patch((32, 32), 12.0)
SURVEY = jl.csst_survey(bins=4, subsets=1)
Z_EDGES = shell_edges(8, 3.6)
BANDS = jl.BandPlan(PATCH, [50, 70, 100, *np.geomspace(140, 1280, 13)])
MOMENTS = jl.MomentPlan(PATCH, [6, 12, 24, 48])
THETA = np.array([FIDUCIAL[0], FIDUCIAL[1] * np.sqrt(FIDUCIAL[0] / 0.3)])


def cosmology(theta):
    return jl.Cosmology(theta[0], theta[1] / jnp.sqrt(theta[0] / 0.3), *FIDUCIAL[2:])


def spectra(theta):
    cosmo = cosmology(theta)
    weights = jl.lensing_weights(cosmo, Z_EDGES, SURVEY.nz)
    shells = jl.shell_spectra(cosmo, PATCH.spectrum_ell, Z_EDGES)
    noise = SURVEY.sigma_e**2 / SURVEY.galaxies_per_pixel(PATCH) * PATCH.pixel_area_sr
    signal = jnp.einsum("is,js,sn->ijn", weights, weights, shells, precision="highest")
    return signal + jnp.diag(noise)[..., None]


def simulate(draw_shells, key, theta):
    sky_key, noise_key = jax.random.split(key)
    cosmo = cosmology(theta)
    delta = draw_shells(sky_key, cosmo, Z_EDGES, PATCH)
    gamma = jl.shear_from_convergence(jl.born_convergence(cosmo, delta, Z_EDGES, SURVEY.nz), PATCH)
    gamma = jl.add_shape_noise(noise_key, gamma, SURVEY, PATCH)
    return jnp.append(jl.band_powers(gamma, BANDS).ee, jl.map_moments(gamma, MOMENTS).vector)


def main(simulations=16384, derivative_simulations=2048):
    exact = jl.gaussian_field_fisher(spectra, THETA, PATCH, spin=2)

    def report(name, features, fisher):
        fom, error, sigma = fisher.fom(), fisher.fom_error(), np.sqrt(np.diag(fisher.covariance))
        print(
            f"{name:<36}{features:>9}{fom:>7.0f} +-{error:>3.0f}{fom / exact.fom():>8.3f} +-"
            f"{error / exact.fom():>6.3f}{sigma[0]:>10.4f}{sigma[1]:>9.4f}",
            flush=True,
        )

    print(f"{simulations} simulations for the covariance, {derivative_simulations} for derivatives")
    print(f"{'':<36}{'features':>9}{'FoM':>13}{'over exact':>17}{'Omega_m':>10}{'S8':>9}")
    report("Gaussian field, exact", "", exact)
    bands = np.arange(SURVEY.bins * (SURVEY.bins + 1) // 2 * len(BANDS.ell))
    for name, shells in {"Gaussian": jl.gaussian_shells, "lognormal": jl.lognormal_shells}.items():
        both = jl.fisher_matrix(
            jax.random.key(0),
            partial(simulate, shells),
            THETA,
            simulations,
            derivative_simulations,
            batch_size=256,
        )
        report(f"{name}, band powers", len(bands), both.select(bands))
        report(f"{name}, band powers and moments", both.samples.shape[1], both)


if __name__ == "__main__":
    main()
