"""Toy suites of two uniform parameters on (0, 1), whose posteriors are known on a grid."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

CELLS = 128
GRID = (np.indices((CELLS, CELLS)).reshape(2, -1).T + 0.5) / CELLS


class Toy(NamedTuple):
    """Independent Gaussian features. Mocks of one run have a part of their variance in common."""

    mean: Callable
    sigma: Callable
    shared: float

    def simulate(self, rng, runs, mocks=1):
        groups = np.repeat(np.arange(runs), mocks)
        theta = rng.uniform(size=(runs, 2))[groups]
        mean = self.mean(theta)
        common, own = rng.normal(size=(2, *mean.shape))
        noise = self.shared**0.5 * common[groups] + (1 - self.shared) ** 0.5 * own
        return np.float32(theta), np.float32(mean + self.sigma(theta) * noise), groups

    def log_likelihood(self, theta, x):
        """(observation, point), up to a constant."""
        mean, x = self.mean(theta), x.astype(float)
        precision = np.broadcast_to(self.sigma(theta) ** -2.0, mean.shape)
        constant = (np.log(precision) - precision * mean**2).sum(axis=1)
        return (constant - x**2 @ precision.T) / 2 + x @ (precision * mean).T

    def posterior(self, theta, x):
        """The mass of each cell of `GRID`, and the log density at each row's own `theta`."""
        grid = self.log_likelihood(GRID, x)
        peak = grid.max(axis=1)
        mass = np.exp(grid - peak[:, None])
        own = np.diag(self.log_likelihood(theta.astype(float), x)) - peak
        return mass / mass.sum(axis=1, keepdims=True), own - np.log(mass.mean(axis=1))


def _plane(theta):
    return theta @ np.array([[1, 0.2, 1, -0.5], [0.3, 1, 1, 0.6]])


def _spectra(theta, bands=4):
    """Power laws in Omega_m from 0.15 to 0.45 and sigma8 from 0.6 to 1, as of lensing spectra."""
    omega, sigma8 = (np.array([0.5, 0.75]) + theta * [1, 0.5]).T[:, :, None]
    return omega ** np.linspace(0.6, 1.8, bands) * sigma8 ** np.linspace(2.8, 2, bands)


def _saturating(theta):
    """Like a compressor's output, and far from any cubic."""
    return np.tanh(5 * _plane(theta - 0.5)) + 0.3 * np.sin(7 * _plane(theta))


TOYS = {
    "linear": Toy(_plane, lambda theta: 0.1, 0.0),
    "spectra": Toy(_spectra, lambda theta: 0.06 * _spectra(theta), 0.5),
    "cosmic variance": Toy(_spectra, lambda theta: 0.03 * (1 + _spectra(theta)), 0.9),
    "sevenfold scatter": Toy(_plane, lambda theta: 0.03 * 7 ** theta[:, :1], 0.3),
    "saturating": Toy(_saturating, lambda theta: 0.15, 0.3),
    "40 features": Toy(lambda t: _spectra(t, 40), lambda t: 0.07 * (1 + _spectra(t, 40)), 0.5),
}
