"""The dense covariance of masked Gaussian shear, pixel by pixel."""

import numpy as np


def whole_plane(spectra, shape):
    """Spread values at a patch's `spectrum_ell` over the grid of fft2."""
    y, x = (np.minimum(np.arange(n), n - np.arange(n)) for n in shape)
    return spectra.reshape(*spectra.shape[:-1], y.max() + 1, -1)[..., y[:, None], x]


def shear_covariance(spectra, sigma, pixel_area_sr, mask):
    """Of the unmasked (component, slice, pixel), for C_ell (slice, slice, ny, nx) as in fft2."""
    ny, nx = mask.shape
    k = np.fft.fftfreq(nx)[None] + 1j * np.fft.fftfreq(ny)[:, None]
    turn = np.where(k == 0, 0, np.exp(2j * np.angle(k))).ravel()
    dft = np.kron(*(np.fft.fft(np.eye(n), norm="ortho") for n in (ny, nx)))
    shear = ((dft.conj().T * turn) @ dft)[mask.ravel()]
    response = np.stack([shear.real, shear.imag])
    power = spectra.reshape(*spectra.shape[:2], 1, -1) / pixel_area_sr
    kappa = ((dft.conj().T * power) @ dft).real
    signal = np.einsum("cpx,abxy,dqy->capdbq", response, kappa, response, optimize=True)
    noise = np.tile(np.repeat(sigma**2, mask.sum()), 2)
    return signal.reshape(noise.size, noise.size) + np.diag(noise)


def log_likelihood(covariance, gamma, mask):
    """Of observations (row, slice, ny, nx)."""
    data = np.stack([gamma.real, gamma.imag], 1)[..., mask].reshape(len(gamma), -1)
    chi2 = (data.T * np.linalg.solve(covariance, data.T)).sum(0)
    return -(chi2 + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2


def fisher(covariance, slopes):
    scores = np.linalg.solve(covariance, slopes)
    return np.einsum("iab,jba->ij", scores, scores) / 2
