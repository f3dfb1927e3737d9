"""Lognormal fields on a periodic square, in plain NumPy."""

import numpy as np


def multipoles(n, pixel_rad):
    ell = 2 * np.pi * np.fft.fftfreq(n, pixel_rad)
    return np.hypot.outer(ell, ell[: n // 2 + 1])


def lognormal(noise, spectra, shift, pixel_rad):
    """Turn unit white noise `(shell, n, n)` into fields with spectra at `multipoles`."""
    shift = np.asarray(shift, float)[:, None, None]
    xi = np.log1p(np.fft.irfft2(spectra) / (pixel_rad * shift) ** 2)
    gaussian = np.maximum(np.fft.rfft2(xi).real, 0)
    field = np.fft.irfft2(np.fft.rfft2(noise) * np.sqrt(gaussian))
    return shift * np.expm1(field - np.fft.irfft2(gaussian)[:, :1, :1] / 2)
