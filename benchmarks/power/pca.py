"""How much signal and how much noise the PCA of arXiv:2511.22851 removes, at the paper's shape."""

import dataclasses

import jax
import numpy as np

import jaxlens as jl
from jaxlens.analyses.csst import FIDUCIAL, SIZES, Mocks

SAMPLES = 16


@jax.jit
def smoothed(mocks, key):
    """Signal, signal and noise, and the PCA of that, each `(block, bin, slice, pixel)`."""
    sky_key, survey_key = jax.random.split(key)
    gamma = mocks.shear(sky_key, np.array(FIDUCIAL))
    noisy, mask = mocks.noisy(survey_key, gamma)
    return [
        jl.denoise_shear(x, mocks.crop, mask, n_components=n, reduction=1).reshape(4, 4, 8, -1)
        for x, n in [(gamma, None), (noisy, None), (noisy, 2)]
    ]


def main():
    """Print the share of each part's power that survives, in each photo-z bin."""
    mocks = Mocks(dataclasses.replace(SIZES["full"], field_pixels=192))
    made = [smoothed(mocks, key) for key in jax.random.split(jax.random.key(0), SAMPLES)]
    signal, noisy, denoised = (
        np.concatenate(x).astype(complex).view(float) for x in zip(*made, strict=True)
    )
    # Given the data, PCA is a matrix on the slices, which can be applied to each part alone.
    matrix = denoised @ noisy.mT @ np.linalg.inv(noisy @ noisy.mT)
    mean = np.broadcast_to(signal.mean(axis=2, keepdims=True), signal.shape)

    def power(maps):
        """Of the network's input, in which pairs of slices are averaged: `(block, bin)`."""
        return np.mean((maps[:, :, ::2] + maps[:, :, 1::2]) ** 2, axis=(2, 3))

    def differences(maps):
        return maps - maps.mean(axis=2, keepdims=True)

    noise = noisy - signal
    rows = {
        "signal kept": (matrix @ signal, signal),
        "noise kept": (matrix @ noise, noise),
        "differences between slices: share of the signal": (signal - mean, signal),
        "  their error after PCA, without the noise": (
            differences(matrix @ signal - signal),
            signal - mean,
        ),
        "signal kept by the plain mean of a bin": (mean, signal),
        "noise kept by it": (noise - differences(noise), noise),
    }
    for name, (top, bottom) in rows.items():
        shares = power(top) / power(bottom).mean(axis=0)
        errors = (power(top) / power(bottom)).std(axis=0) / len(shares) ** 0.5
        cells = (f"{s:7.2%} +- {e:.2%}" for s, e in zip(shares.mean(0), errors, strict=True))
        print(f"{name:50}", *cells)


if __name__ == "__main__":
    main()
