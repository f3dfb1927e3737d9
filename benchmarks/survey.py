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

PATCH = Patch((64, 64), 6.0)


def dispersion_error(actual, expected):
    return abs(np.std(np.asarray(actual)) / np.std(expected) - 1)


def main():
    key, rng = jax.random.key(0), np.random.default_rng(0)
    gamma = np.full((4, 32, 64, 64), 0.01j, np.complex64)
    survey = Survey(RedshiftDistribution([1.0], np.ones((32, 1))), 29 / 36, 0.288)
    arguments = jax.device_put((key, gamma, survey, PATCH))
    for name, per_galaxy, plain in [
        ("per pixel", False, reference.gaussian_noise),
        ("per galaxy", True, reference.mean_ellipticity),
    ]:
        observe = jax.jit(functools.partial(add_shape_noise, per_galaxy=per_galaxy))
        compare(
            f"shape noise {name}, 4 x 32 slices of 64 x 64, 29 galaxies a pixel",
            functools.partial(observe, *arguments),
            {"NumPy": functools.partial(plain, rng, gamma, 0.288, 29)},
            error=dispersion_error,
            budget_s=5,
        )

    compare(
        "128 masks of 64 x 64",
        lambda: random_mask(key, PATCH, (128,)),
        {
            "NumPy": lambda: [
                reference.random_mask(rng, (64, 64), 12, (1.92, 6.4)) for _ in range(128)
            ]
        },
        error=dispersion_error,
    )

    z = np.arange(0.005, 4, 0.01)
    photoz = RedshiftDistribution(z, z**2 * np.exp(-z / 0.3))
    compare(
        "photo-z deconvolution, 400 nodes",
        lambda: deconvolve_photoz(photoz).weights[0],
        {"NumPy": lambda: reference.deconvolve_photoz(z, z**2 * np.exp(-z / 0.3))},
    )


if __name__ == "__main__":
    main()
