"""Forecast a survey, and measure how much of a field's information a summary keeps."""

# [survey]
import jax
import numpy as np

import jaxlens as jl

sky = jl.Sphere(nside=128, spins=())  # multipoles up to 256
noise = 0.288**2 / 13 * np.radians(1 / 60) ** 2  # 13 galaxies per arcmin^2 in each bin


def shear_spectra(theta):
    cosmo = jl.Cosmology(Omega_m=theta[0], sigma8=theta[1], w0=theta[2])
    pairs = jl.convergence_spectra(cosmo, sky.spectrum_ell, [0.5, 1.2])  # 00, 01, 11
    return pairs[np.array([[0, 1], [1, 2]])] + noise * np.eye(2)[..., None]


survey = jl.gaussian_field_fisher(
    shear_spectra, [0.3, 0.8, -1.0], sky, spin=2, ell_range=(30, 257), f_sky=0.4
)
forecast = survey.with_prior([np.inf, np.inf, 0.15])
print(f"FoM(Omega_m, sigma8), marginal over w0: {forecast.fom([0, 1]):.0f}")

# [summary]
patch = jl.Patch((16, 16), pixel_arcmin=12.0)


def spectrum(theta):
    return 1e-9 * (theta[0] * 300 / (100 + patch.spectrum_ell) + 1)


def mean_square(key, theta):
    return (jl.gaussian_fields(key, spectrum(theta), patch) ** 2).mean()[None]


exact = jl.gaussian_field_fisher(spectrum, [1.0], patch, spin=0)
# A summary with jumps, such as peak counts, needs method="difference".
summary = jl.fisher_matrix(jax.random.key(0), mean_square, [1.0])
print(f"1 / sigma: {summary.fom():.2f} +- {summary.fom_error():.2f}, of {exact.fom():.2f} at most")
