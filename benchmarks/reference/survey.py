"""Shape noise, masks and photo-z scatter, the plain way."""

import numpy as np
from scipy.stats import norm


def mean_ellipticity(rng, gamma, sigma_e, galaxies):
    """Lens `galaxies` Gaussian shapes in each pixel, and average them."""
    total = np.zeros(np.shape(gamma), complex)
    for _ in range(galaxies):
        shape = sigma_e * (rng.normal(size=total.shape) + 1j * rng.normal(size=total.shape))
        total += (shape + gamma) / (1 + shape * np.conj(gamma))
    return total / galaxies


def gaussian_noise(rng, gamma, sigma_e, galaxies):
    """Add the noise of unlensed shapes, with one complex deviate a pixel."""
    noise = rng.standard_normal((*gamma.shape, 2), np.float32).view(np.complex64)[..., 0]
    return gamma + noise * np.float32(sigma_e / np.sqrt(galaxies))


def ellipticity_moments(gamma, sigma_e):
    """The mean and 2 x 2 covariance of one lensed shape, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(14)
    shape = sigma_e * (nodes[:, None] + 1j * nodes).ravel()
    weight = np.outer(weights, weights).ravel()
    seen = (shape + gamma) / (1 + shape * np.conj(gamma))
    return np.average(seen, weights=weight), np.cov(seen.real, seen.imag, aweights=weight, ddof=0)


def random_mask(rng, shape, circles, radii):
    """One periodic mask of circular holes, with radii in pixels."""
    mask = np.ones(shape, bool)
    for _ in range(circles):
        dy, dx = ((np.arange(n) - rng.uniform(0, n) + n / 2) % n - n / 2 for n in shape)
        mask &= np.hypot.outer(dy, dx) >= rng.uniform(*radii)
    return mask


def photoz_probability(z, edges, sigma_z=0.05):
    """The chance `(bin, node)` of each photo-z bin."""
    photoz = norm(z, sigma_z * (1 + z))
    return np.diff(photoz.cdf(np.asarray(edges)[:, None]), axis=0) / photoz.sf(0)


def deconvolve_photoz(z, weights, sigma_z=0.05, iterations=20):
    """Richardson-Lucy on evenly spaced nodes."""
    step = z[1] - z[0]
    scatter = photoz_probability(z, np.append(z - step / 2, z[-1] + step / 2).clip(0), sigma_z)
    true = weights.copy()
    for _ in range(iterations):
        true *= (weights / (scatter @ true)) @ scatter / scatter.sum(0)
    return true / true.sum()
