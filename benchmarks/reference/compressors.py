"""Cheap problems for the compressors, and the ridge regression that they must match."""

import numpy as np
from scipy import fft


def spectra(rng, theta, features=300):
    """Noisy bands whose logarithm is linear in the parameters, each of signal-to-noise below 1."""
    fixed, position = np.random.default_rng(0), np.linspace(-1, 1, features)
    slopes = np.stack(
        [1 + 0 * position, position, position**2 / 2, fixed.normal(size=features) / 8]
    )
    signal = np.exp(theta @ slopes[: theta.shape[1]] * 0.6)
    return 1e-9 * (signal + (0.5 + 0.3 * signal) * rng.standard_normal(signal.shape))


def footprint(n):
    """Three faces, of which about a half is masked."""
    y, x = np.indices((n, n)) / n
    return np.stack([x + y < 1.2, np.hypot(x - 0.5, y - 0.4) < 0.4, x > 0.6])


def faces(rng, theta, n=64):
    """Four bins of a lognormal field under noise of like size, and four of noise alone.

    The parameters, each in [-1, 1], set the amplitude, the tilt, the skewness at a fixed
    spectrum, and the growth from bin to bin.
    """
    k = np.hypot(fft.fftfreq(n)[:, None], fft.rfftfreq(n)) + 1 / n
    maps = np.empty((len(theta), 3, 8, n, n), np.float16)
    bins = np.arange(1, 5)[:, None, None] / 4
    for row, (amplitude, tilt, skew, growth) in zip(maps, theta, strict=True):
        root = k ** (-0.5 + 0.08 * tilt)
        field = fft.irfft2(root * fft.rfft2(rng.standard_normal((3, n, n))))
        spread = 0.35 + 0.15 * skew
        field = np.expm1(spread * field / np.sqrt(np.mean(root**2)) - spread**2 / 2)
        field *= np.exp(0.3 * amplitude) / np.sqrt(np.expm1(spread**2))
        noisy = rng.standard_normal(row.shape, np.float32)
        noisy[:, :4] += 0.7 * field[:, None] * bins ** (1 + 0.2 * growth)
        row[...] = 0.004 * noisy * footprint(n)[:, None]
    return maps


def band_powers(maps, bands=6):
    """The cross-spectra of the first four channels, summed over the faces."""
    n = maps.shape[-1]
    k = np.hypot(fft.fftfreq(n)[:, None], fft.rfftfreq(n)).ravel()
    band = np.digitize(k, np.geomspace(3 / n, 0.45, bands - 1))
    powers = np.empty((len(maps), bands, 10))
    for row, power in zip(maps, powers, strict=True):
        modes = fft.rfft2(row[:, :4].astype(np.float32)).reshape(3, 4, -1)
        for index in range(bands):
            part = modes[..., band == index]
            power[index] = (part @ part.conj().mT).real.sum(axis=0)[np.triu_indices(4)]
    return powers.reshape(len(maps), -1)


def ridge(x, theta, x_new):
    """Ridge predictions, with each parameter's penalty chosen by leaving one row out."""
    centre, scale, mean = x.mean(axis=0), x.std(axis=0), theta.mean(axis=0)
    u, s, vt = np.linalg.svd((x - centre) / scale, full_matrices=False)
    shrink = s**2 / (s**2 + len(x) * np.logspace(-6, 2, 33)[:, None])
    overlaps = u.T @ (theta - mean)
    residuals = theta - mean - u @ (shrink[..., None] * overlaps)
    errors = np.mean((residuals / (1 - shrink @ (u**2).T)[..., None]) ** 2, axis=1)
    slopes = vt.T @ (shrink[errors.argmin(axis=0)].T / s[:, None] * overlaps)
    return mean + (x_new - centre) / scale @ slopes


def scaled_error(estimates, theta):
    """Each parameter's mean squared error over its variance."""
    return np.mean((estimates - theta) ** 2, axis=0) / theta.var(axis=0)
