"""Correlation functions and denoising, against NumPy, SciPy and TreeCorr.

The footprint on the sphere is that of `benchmarks.spectra`.
"""

import functools

import healpy as hp
import jax
import numpy as np

from benchmarks.flat import WIDTHS, gaussians, scipy_filter, scipy_mean
from benchmarks.gradients import compare_gradient
from benchmarks.harness import THREADS, compare, optional, peak_error, timed
from benchmarks.reference import summaries as reference
from benchmarks.spectra import footprint
from jaxlens.geometry import Patch, Sphere
from jaxlens.summaries import CorrelationPlan, denoise_shear, pca_denoise, shear_correlation
from jaxlens.summaries._sphere_pair_sums import separations
from jaxlens.survey import random_mask

BLOCK = (64, 64)
EDGES = np.geomspace(6, 120, 6)


def shear(blocks, slices, shape=BLOCK):
    """Noise, and two smooth fields that change slowly with redshift."""
    noise = np.random.default_rng(0).normal(size=(blocks, slices + 2, *shape, 2)) @ [1, 1j]
    fields = scipy_filter(noise[:, :2], gaussians(shape, [12.0]))
    depth = np.linspace(-1, 1, slices)[:, None, None]
    signal = fields[:, :1] + depth * fields[:, 1:]
    return (0.02 * noise[:, 2:] + 0.2 * signal).astype(np.complex64)


def masks(blocks, shape=BLOCK):
    keys = jax.random.split(jax.random.key(0), blocks)
    return np.array([random_mask(key, Patch(shape, 6.0)) for key in keys])


def describe(blocks, slices, shape, eager):
    many = f"{blocks} x " * (blocks > 1)
    return f"{many}{slices} slice{'s' * (slices > 1)} of {shape[0]} x {shape[1]}{', eager' * eager}"


def xi_error(result, expected):
    return max(peak_error(result.xi_plus, expected[0]), peak_error(result.xi_minus, expected[1]))


def correlation(blocks=1, slices=8, shape=BLOCK, *, eager=False, headline=False):
    gamma, mask = shear(blocks, slices, shape), masks(blocks, shape)
    plan, plan_s = timed(lambda: CorrelationPlan(Patch(shape, 6.0), EDGES))
    arguments = jax.device_put((gamma, plan, mask[:, None]))

    def each(function, *first, **options):
        pairs = list(zip(gamma, mask, strict=True))
        return lambda: np.stack(
            [function(*first, g, 6.0, EDGES, m, **options) for g, m in pairs], 1
        )

    rivals = {"NumPy": each(reference.shear_correlation)} if headline else {}
    if treecorr := optional("treecorr"):
        tree = functools.partial(
            each, reference.treecorr_correlation, treecorr, num_threads=THREADS
        )
        rivals["TreeCorr, default"] = tree()
        if headline:
            rivals["TreeCorr, exact"] = tree(bin_slop=0, angle_slop=0)
    measure = shear_correlation if eager else jax.jit(shear_correlation)
    title = f"xi+-, masked, {describe(blocks, slices, shape, eager)}"
    compare(
        title,
        lambda: measure(*arguments),
        rivals,
        error=xi_error,
        budget_s=5 if headline else 1,
        plan_s=plan_s,
        targets={"TreeCorr, default": 1000} if headline else None,
    )
    if headline:
        compare_gradient(
            title, lambda x, rest: shear_correlation(x, *rest).vector, arguments[0], arguments[1:]
        )


def sphere_correlation(nside=256):
    rng, mask = np.random.default_rng(0), footprint(nside) > 0.5
    edges = hp.nside2resol(nside, arcmin=True) * np.geomspace(5, 20, 7)
    signal = reference.band_limited_shear(rng, nside, 2 * nside)[None]
    gamma = (signal + rng.normal(size=(4, mask.size, 2)) @ [0.03, 0.03j]).astype(np.complex64)
    sky = Sphere(nside)
    plan, plan_s = timed(lambda: CorrelationPlan(sky, edges))
    arguments = jax.device_put((gamma, plan, mask))
    nodes = separations(plan.geometry, np.radians(edges / 60))
    kernels = reference.sphere_kernels(2 * nside, *nodes)
    rivals = {"NumPy with healpy": lambda: reference.healpy_correlation(gamma, mask, kernels)}

    def tree(maps, **options):
        return reference.treecorr_on_sphere(
            treecorr, maps, edges, mask, num_threads=THREADS, **options
        )

    if treecorr := optional("treecorr"):
        rivals["TreeCorr, default"] = lambda: tree(gamma)
    measure = jax.jit(shear_correlation)
    compare(
        f"xi+-, DES mask, nside {nside}, 4 bins",
        lambda: measure(*arguments),
        rivals,
        error=xi_error,
        budget_s=5,
        plan_s=plan_s,
        targets={"TreeCorr, default": 30},
    )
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


def gram_pca(gamma, bins=1, reduction=1):
    """Two components of each bin of `(block, slice, ny, nx)`, by the fastest way in NumPy."""
    rows = gamma.view(np.float32).reshape(len(gamma), bins, gamma.shape[1] // bins, -1)
    kept = np.linalg.eigh(rows @ rows.mT).eigenvectors[..., -2:]
    mixing = (kept @ kept.mT).reshape(len(gamma), bins, -1, reduction, rows.shape[2]).mean(3)
    return (mixing @ rows).view(np.complex64).reshape(len(gamma), -1, *gamma.shape[2:])


def denoising(blocks=1, shape=BLOCK, *, masked=False, eager=False, headline=False):
    gamma, mask = shear(blocks, 32, shape), masks(blocks, shape) if masked else None
    arguments, transfer = jax.device_put((gamma, Patch(shape, 6.0), mask)), gaussians(shape)

    def with_scipy():
        maps = scipy_mean(gamma, mask[:, None]) if masked else scipy_filter(gamma, transfer)
        return gram_pca(maps, 4, 2)

    rivals = {"SciPy": with_scipy}
    if not masked and shape == BLOCK:
        rivals["NumPy"] = lambda: np.array([reference.denoise_shear(g, 6.0, WIDTHS) for g in gamma])
    denoise = denoise_shear if eager else jax.jit(denoise_shear)
    title = f"Smoothing and PCA, {'masked, ' * masked}{describe(blocks, 32, shape, eager)}"
    targets = dict.fromkeys(rivals, 3) if headline else None
    compare(title, lambda: denoise(*arguments), rivals, budget_s=1, targets=targets)
    if headline:
        compare_gradient(
            title, lambda x, rest: denoise_shear(x, *rest), arguments[0], arguments[1:]
        )


def pca():
    gamma, patch = shear(1, 8), Patch(BLOCK, 6.0)
    on_device, denoise = jax.device_put(gamma), jax.jit(pca_denoise)
    rivals = {
        "NumPy": lambda: reference.pca_denoise(gamma[0]),
        "NumPy, by covariance": lambda: gram_pca(gamma),
    }
    compare("PCA, 8 slices of 64 x 64", lambda: denoise(on_device, patch), rivals)


def patch_correlations():
    correlation(headline=True)
    correlation(eager=True)
    correlation(3)
    correlation(1, 3, (100, 176))
    correlation(1, 1, (512, 512))


def denoisings():
    pca()
    denoising(headline=True)
    denoising(masked=True, headline=True)
    denoising(eager=True)
    denoising(17)
    denoising(3, (100, 176), masked=True, eager=True)
    denoising(1, (512, 512))


def main():
    patch_correlations()
    sphere_correlation()
    denoisings()


if __name__ == "__main__":
    main()
