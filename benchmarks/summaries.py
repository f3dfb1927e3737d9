"""Correlation functions and denoising, against NumPy and TreeCorr."""

import jax
import numpy as np

from benchmarks.harness import THREADS, compare, optional, peak_error
from benchmarks.reference import summaries as reference
from jaxlens.geometry import Patch
from jaxlens.summaries import CorrelationPlan, denoise_shear, pca_denoise, shear_correlation
from jaxlens.survey import random_mask

PATCH = Patch((64, 64), 6.0)
EDGES = np.geomspace(6, 120, 6)
WIDTHS = (12.2, 6.1, 3.1)


def shear(slices):
    """Noise, and two smooth fields that change slowly with redshift."""
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(slices + 2, 64, 64)) + 1j * rng.normal(size=(slices + 2, 64, 64))
    fields = reference.denoise_shear(noise[:2], 6.0, [12.0], n_components=None, reduction=1)
    depth = np.linspace(-1, 1, slices)[:, None, None]
    return (0.02 * noise[2:] + 0.2 * (fields[0] + depth * fields[1])).astype(np.complex64)


def xi_error(result, expected):
    return max(peak_error(result.xi_plus, expected[0]), peak_error(result.xi_minus, expected[1]))


def correlation():
    gamma, mask = shear(8), np.asarray(random_mask(jax.random.key(0), PATCH))
    arguments = jax.device_put((gamma, CorrelationPlan(PATCH, EDGES), mask))
    rivals = {"NumPy": lambda: reference.shear_correlation(gamma, 6.0, EDGES, mask)}
    if treecorr := optional("treecorr"):

        def tree(**options):
            return reference.treecorr_correlation(
                treecorr, gamma, 6.0, EDGES, mask, num_threads=THREADS, **options
            )

        rivals["TreeCorr, default"] = tree
        rivals["TreeCorr, exact"] = lambda: tree(bin_slop=0, angle_slop=0)
    measure = jax.jit(shear_correlation)
    title = "xi+-, 8 masked slices of 64 x 64, 5 angles"
    compare(title, lambda: measure(*arguments), rivals, error=xi_error)


def denoising():
    gamma, block = shear(8), shear(32)
    on_device = jax.device_put((gamma, block))
    pca, denoise = jax.jit(pca_denoise), jax.jit(denoise_shear)
    compare(
        "PCA, 8 slices of 64 x 64",
        lambda: pca(on_device[0], PATCH),
        {"NumPy": lambda: reference.pca_denoise(gamma)},
    )
    compare(
        "smoothing, PCA and reduction, 32 slices of 64 x 64",
        lambda: denoise(on_device[1], PATCH),
        {"NumPy": lambda: reference.denoise_shear(block, 6.0, WIDTHS)},
    )


def main():
    correlation()
    denoising()


if __name__ == "__main__":
    main()
