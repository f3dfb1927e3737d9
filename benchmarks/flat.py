"""Kaiser-Squires and smoothing on patches, against NumPy and SciPy.

"NumPy" is the plain reference. "SciPy" works in float32, with its kernel tabulated beforehand
and its FFTs on every thread.
"""

import jax
import numpy as np
from scipy import fft, ndimage

import jaxlens as jl
from benchmarks.gradients import compare_gradient
from benchmarks.harness import THREADS, compare
from benchmarks.reference import harmonic as reference

PIXEL = 6.0
WIDTHS = (12.2, 6.1, 3.1)


def response(linear, shape):
    """The factor by which a periodic, linear operation multiplies each Fourier mode."""
    point = np.zeros(shape, complex)
    point[0, 0] = 1
    return fft.fft2(linear(point)).astype(np.complex64)


def gaussians(shape, widths=WIDTHS):
    return response(lambda x: reference.patch_smooth(x, PIXEL, widths), shape)


def scipy_filter(maps, factor):
    modes = fft.fft2(maps, workers=THREADS)
    modes *= factor
    return fft.ifft2(modes, workers=THREADS, overwrite_x=True)


def scipy_mean(maps, mask):
    """The weighted mean under the Gaussians, cut off at SciPy's default of four widths."""

    def convolve(x):
        options = {"mode": "constant", "axes": (-2, -1)}
        return sum(ndimage.gaussian_filter(x, width / PIXEL, **options) for width in WIDTHS)

    mask = mask.astype(np.float32)
    return convolve(maps * mask) * ((mask > 0) / np.where(mask > 0, convolve(mask), 1))


def patch_rows(count, shape, *, eager=False, gradients=False):
    patch, rng = jl.Patch(shape, PIXEL), np.random.default_rng(2)
    kappa = rng.standard_normal((count, *shape), np.float32)
    gamma, mask = reference.patch_shear(kappa).astype(np.complex64), rng.random(shape) > 0.2
    to_shear, transfer = response(reference.patch_shear, shape), gaussians(shape)
    to_convergence = to_shear.conj()

    def smooth(maps, patch, mask=None):
        return jl.smooth(maps, patch, WIDTHS, mask)

    def row(work, function, arguments, rivals):
        maps = f"{count} patch{'es' * (count > 1)} of {shape[0]} x {shape[1]}"
        title, arguments = f"{work}, {maps}{', eager' * eager}", jax.device_put(arguments)
        ours = function if eager else jax.jit(function)
        compare(title, lambda: ours(*arguments), rivals, rounds=15, budget_s=0.5)
        if gradients:
            compare_gradient(title, lambda x, rest: function(x, *rest), arguments[0], arguments[1:])

    rivals = {
        "NumPy": lambda: reference.patch_shear(kappa),
        "SciPy": lambda: scipy_filter(kappa, to_shear),
    }
    row("Convergence to shear", jl.shear_from_convergence, (kappa, patch), rivals)
    rivals = {
        "NumPy": lambda: reference.patch_convergence(gamma),
        "SciPy": lambda: scipy_filter(gamma, to_convergence),
    }
    row("Kaiser-Squires", jl.convergence_from_shear, (gamma, patch), rivals)
    rivals = {
        "NumPy": lambda: reference.patch_smooth(gamma, PIXEL, WIDTHS),
        "SciPy": lambda: scipy_filter(gamma, transfer),
    }
    row("Smoothing", smooth, (gamma, patch), rivals)
    row(
        "Masked smoothing", smooth, (gamma, patch, mask), {"SciPy": lambda: scipy_mean(gamma, mask)}
    )


def main():
    patch_rows(32, (128, 128), gradients=True)
    patch_rows(7, (100, 176), eager=True)
    patch_rows(1, (128, 128))
    patch_rows(9, (512, 512))


if __name__ == "__main__":
    main()
