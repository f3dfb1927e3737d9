"""Fisher matrices in plain NumPy, by their definitions."""

import numpy as np


def gaussian_fisher(covariance, slopes):
    """tr(C^-1 dC/da C^-1 dC/db) / 2 of one dense covariance and its derivatives."""
    ratios = [np.linalg.solve(covariance, slope) for slope in slopes]
    return np.array([[np.sum(a * b.T) / 2 for b in ratios] for a in ratios])


def pixel_covariance(spectra, shape, side_rad):
    """The covariance of all bins and pixels of a periodic patch, from `spectra(ell)`."""
    y, x = (2 * np.pi * np.fft.fftfreq(n, side_rad) for n in shape)
    xi = np.fft.ifft2(spectra(np.hypot.outer(y, x))).real / side_rad**2
    rows, columns = (np.subtract.outer(i, i) for i in np.indices(shape).reshape(2, -1))
    blocks = xi[:, :, rows, columns]
    return blocks.transpose(0, 2, 1, 3).reshape(len(xi) * len(rows), -1)


def summary_fisher(samples, derivatives):
    """The jackknifed estimate and the errors of its entries, refitting for each omission."""

    def estimate(samples, derivatives):
        (n, size), m = samples.shape, len(derivatives)
        precision = (n - size - 2) / (n - 1) * np.linalg.inv(np.cov(samples.T))
        pairs = np.einsum("ifa,jfb->ijab", derivatives, precision @ derivatives)
        return pairs[~np.eye(m, dtype=bool)].mean(axis=0)

    n, m = len(samples), len(derivatives)
    by_sample = [estimate(np.delete(samples, i, 0), derivatives) for i in range(n)]
    by_seed = [estimate(samples, np.delete(derivatives, i, 0)) for i in range(m)]
    matrix = n * estimate(samples, derivatives) - (n - 1) * np.mean(by_sample, axis=0)
    return matrix, np.sqrt((n - 1) * np.var(by_sample, axis=0) + (m - 1) * np.var(by_seed, axis=0))
