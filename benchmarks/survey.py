"""Shape noise, masks and photo-z deconvolution, against NumPy.

For random draws, the difference is that of the dispersion, so it is sampling noise.
"""

import functools

import jax
import numpy as np

from benchmarks.harness import compare
from benchmarks.reference import survey as reference
from jaxlens.cosmology import RedshiftDistribution
from jaxlens.geometry import Patch
from jaxlens.survey import Survey, add_shape_noise, deconvolve_photoz, random_mask

KEY, RNG = jax.random.key(0), np.random.default_rng(0)


def dispersion_error(actual, expected):
    return abs(np.std(np.asarray(actual)) / np.std(expected) - 1)


def shape_noise(batch, shape, *, per_galaxy=False, gradient=False):
    gamma = np.full((batch, 32, *shape), 0.01j, np.complex64)
    survey = Survey(RedshiftDistribution([1.0], np.ones((32, 1))), 29 / 36, 0.288)
    arguments = jax.device_put((KEY, gamma, survey, Patch(shape, 6.0)))
    observe = jax.jit(functools.partial(add_shape_noise, per_galaxy=per_galaxy))
    plain = reference.mean_ellipticity if per_galaxy else reference.gaussian_noise
    size = f"{batch} x 32 slices of {shape[0]}x{shape[1]}"
    compare(
        f"Shape noise{' of 29 galaxies a pixel' * per_galaxy}, {size}",
        lambda: observe(*arguments),
        {"NumPy": lambda: plain(RNG, gamma, 0.288, 29)},
        error=dispersion_error,
        budget_s=1,
    )
    if gradient:

        def power(*arguments):
            seen = observe(*arguments)
            return (seen.real**2 + seen.imag**2).sum()

        forward, slopes = jax.jit(power), jax.jit(jax.grad(power, 1))
        compare(
            f"Gradient of shape noise, {size}",
            lambda: slopes(*arguments),
            {"our forward pass": lambda: forward(*arguments)},
            error=None,
            targets={"our forward": 1 / 3},
        )


def main():
    shape_noise(4, (64, 64), gradient=True)
    shape_noise(7, (100, 176))
    shape_noise(1, (64, 64), per_galaxy=True)
    compare(
        "128 random masks of 64x64",
        lambda: random_mask(KEY, Patch((64, 64), 6.0), (128,)),
        {
            "NumPy": lambda: [
                reference.random_mask(RNG, (64, 64), 12, (1.92, 6.4)) for _ in range(128)
            ]
        },
        error=dispersion_error,
    )

    z = np.arange(0.005, 4, 0.01)
    photoz = RedshiftDistribution(z, z**2 * np.exp(-z / 0.3))
    compare(
        "Photo-z deconvolution, 400 nodes",
        lambda: deconvolve_photoz(photoz).weights[0],
        {"NumPy": lambda: reference.deconvolve_photoz(z, z**2 * np.exp(-z / 0.3))},
    )


if __name__ == "__main__":
    main()
