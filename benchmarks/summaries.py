"""Correlation functions and denoising, against NumPy and TreeCorr.

The footprint on the sphere is that of `benchmarks.spectra`.
"""

import healpy as hp
import jax
import numpy as np

from benchmarks.harness import THREADS, compare, optional, peak_error
from benchmarks.reference import summaries as reference
from benchmarks.spectra import footprint
from jaxlens.geometry import Patch, Sphere
from jaxlens.summaries import CorrelationPlan, denoise_shear, pca_denoise, shear_correlation
from jaxlens.summaries._sphere_pair_sums import separations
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


def sphere_correlation(nside=256):
    rng, mask = np.random.default_rng(0), footprint(nside) > 0.5
    edges = hp.nside2resol(nside, arcmin=True) * np.geomspace(5, 20, 7)
    signal = reference.band_limited_shear(rng, nside, 2 * nside)[None]
    gamma = (signal + rng.normal(size=(4, mask.size, 2)) @ [0.03, 0.03j]).astype(np.complex64)
    plan = CorrelationPlan(Sphere(nside), edges)
    arguments = jax.device_put((gamma, plan, mask))
    nodes = separations(plan.geometry, np.radians(edges / 60))
    kernels = reference.sphere_kernels(2 * nside, *nodes)
    rivals = {"NumPy and healpy": lambda: reference.healpy_correlation(gamma, mask, kernels)}

    def tree(maps, **options):
        return reference.treecorr_on_sphere(
            treecorr, maps, edges, mask, num_threads=THREADS, **options
        )

    if treecorr := optional("treecorr"):
        rivals["TreeCorr, default"] = lambda: tree(gamma)
    measure = jax.jit(shear_correlation)
    title = f"xi+-, 4 masked bins at nside {nside}, 6 angles from 5 to 20 pixels"
    compare(title, lambda: measure(*arguments), rivals, error=xi_error, budget_s=8)
    if treecorr:
        for maps in (signal, gamma[:1]):
            ours = shear_correlation(maps, plan, mask)
            exact = tree(maps, bin_slop=0, angle_slop=0, metric="Arc")
            report_differences(np.array(jax.tree.leaves(ours))[:, 0], exact[:, 0], maps is signal)


def report_differences(ours, exact, noise_free):
    """Compare with exact pair sums, in the angular bins as they are and merged in twos."""
    for merged in (1, 2):
        sums = (
            np.vstack([x[:2] * x[2], x[2]]).reshape(3, -1, merged).sum(2) for x in (ours, exact)
        )
        (xi, _), (expected, pairs) = ((x[:2] / x[2], x[2]) for x in sums)
        if noise_free:
            errors = 100 * abs(xi - expected).max(1) / abs(expected).max(1)
            text = "no noise: xi+ within {:.2f}% of its peak, xi- {:.2f}%".format(*errors)
        else:
            shifts = (xi - expected) / np.sqrt(2 * 0.03**4 / pairs)
            text = f"noisy: {np.sqrt(np.mean(shifts**2)):.2f} sigma rms, mean {shifts.mean():+.2f}"
        print(f"  TreeCorr, exact, {len(pairs)} angles, {text}")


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
    sphere_correlation()
    denoising()


if __name__ == "__main__":
    main()
