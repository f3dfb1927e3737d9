"""Lognormal fields on a periodic patch of even sides, in plain NumPy."""

import numpy as np


def multipoles(shape, pixel_rad):
    y, x = np.fft.fftfreq(shape[0], pixel_rad), np.fft.rfftfreq(shape[1], pixel_rad)
    return 2 * np.pi * np.hypot.outer(y, x)


def lognormal(noise, spectra, shift, pixel_rad):
    """Turn unit white noise `(..., shell, ny, nx)` into fields with spectra at `multipoles`."""
    shift = np.asarray(shift, float)[:, None, None]
    xi = np.log1p(np.fft.irfft2(spectra) / (pixel_rad * shift) ** 2)
    gaussian = np.maximum(np.fft.rfft2(xi).real, 0)
    field = np.fft.irfft2(np.fft.rfft2(noise) * np.sqrt(gaussian))
    return shift * np.expm1(field - np.fft.irfft2(gaussian)[:, :1, :1] / 2)
