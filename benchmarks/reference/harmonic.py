"""Harmonic transforms, Kaiser-Squires and smoothing, as direct sums."""

import healpy as hp
import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.special import eval_jacobi, gammaln


def spin_harmonic(spin, ell, m, theta):
    """sY_lm at phi = 0, `(ell, theta)`, from the Jacobi form of Wigner's d."""
    ell, mu, nu = ell[:, None], abs(m + spin), abs(m - spin)
    k = ell - (mu + nu) // 2
    log_norm = gammaln(k + 1) + gammaln(k + mu + nu + 1) - gammaln(k + mu + 1) - gammaln(k + nu + 1)
    sign = 1 if -spin >= m else (-1) ** mu
    halves = np.sin(theta / 2) ** mu * np.cos(theta / 2) ** nu
    d = sign * np.exp(log_norm / 2) * halves * eval_jacobi(k, mu, nu, np.cos(theta))
    return np.sqrt((2 * ell + 1) / (4 * np.pi)) * d


def _orders(nside, lmax, spin):
    """For each m from -lmax to lmax: the packed indices, sY_lm on the rings, and the pixels."""
    theta, phi = hp.pix2ang(nside, np.arange(12 * nside**2))
    rings, ring = np.unique(theta, return_inverse=True)
    for m in range(-lmax, lmax + 1):
        ell = np.arange(max(abs(m), spin), lmax + 1)
        index = hp.Alm.getidx(lmax, ell, abs(m))
        yield m, index, spin_harmonic(spin, ell, m, rings), ring, np.exp(1j * m * phi)


def alm_to_map(alm, nside, lmax, spin=0):
    """One map from `(nalm,)`, or Q + iU = -sum (E + iB) 2Y_lm from `(2, nalm)`."""
    total = np.zeros(12 * nside**2, complex)
    for m, index, functions, ring, phase in _orders(nside, lmax, spin):
        a = alm[..., index] if m >= 0 else (-1) ** -m * alm[..., index].conj()
        total += ((-(a[0] + 1j * a[1]) if spin else a) @ functions)[ring] * phase
    return total if spin else total.real


def map_to_alm(pixels, nside, lmax, spin=0):
    """The quadrature of one map, with no iteration."""
    sides = np.zeros((2, hp.Alm.getsize(lmax)), complex)
    for m, index, functions, ring, phase in _orders(nside, lmax, spin):
        terms = pixels * phase.conj() * np.pi / (3 * nside**2)
        a = functions @ (np.bincount(ring, terms.real) + 1j * np.bincount(ring, terms.imag))
        if m >= 0:
            sides[0, index] = a
        if m <= 0:
            sides[1, index] = (-1) ** -m * a.conj()
    return np.stack([-sides.sum(0), 1j * (sides[0] - sides[1])]) / 2 if spin else sides[0]


def shear_factor(lmax):
    ell = np.maximum(hp.Alm.getlm(lmax)[0], 1)
    return np.sqrt((ell + 2) * (ell - 1) / (ell * (ell + 1)))


def sphere_shear(kappa, nside, lmax):
    e_mode = map_to_alm(kappa, nside, lmax) * shear_factor(lmax)
    return alm_to_map(np.stack([e_mode, 0 * e_mode]), nside, lmax, 2)


def _wavevectors(shape, pixel_arcmin):
    y, x = (2 * np.pi * np.fft.fftfreq(n, np.radians(pixel_arcmin / 60)) for n in shape)
    return x[None, :] + 1j * y[:, None]


def _projection(shape):
    """Eq. 12 of arXiv:2511.22851."""
    ell = _wavevectors(shape, 1)
    return ell**2 / np.where(ell == 0, 1, abs(ell) ** 2)


def patch_shear(kappa):
    return np.fft.ifft2(np.fft.fft2(kappa) * _projection(kappa.shape[-2:]))


def patch_convergence(gamma):
    return np.fft.ifft2(np.fft.fft2(gamma) * _projection(gamma.shape[-2:]).conj())


def patch_smooth(maps, pixel_arcmin, sigma_arcmin, mask=None):
    """Periodic with no mask; else zero-padded and divided by the smoothed mask."""
    if mask is None:
        ell, sigma = abs(_wavevectors(maps.shape[-2:], pixel_arcmin)), np.radians(sigma_arcmin) / 60
        kernel = np.mean([np.exp(-((ell * s) ** 2) / 2) for s in sigma], axis=0)
        return np.fft.ifft2(np.fft.fft2(maps) * kernel)

    def convolve(x):
        options = {"mode": "constant", "truncate": 5.5, "axes": (-2, -1)}
        return sum(gaussian_filter(x, s / pixel_arcmin, **options) for s in sigma_arcmin)

    return np.where(
        mask > 0, convolve(maps * mask) / np.where(mask > 0, convolve(1.0 * mask), 1), 0
    )
