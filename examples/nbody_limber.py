"""Compare the Born convergence of N-body shells with the Limber spectrum.

Usage: python examples/nbody_limber.py RUN_FOLDER

The folder is a run in the Gower Street layout that reaches z = 1.
"""

import sys

import numpy as np

import jaxlens as jl

ELL_EDGES = [40, 80, 120, 160, 200]


def main(folder):
    shells = jl.io.read_shells(folder, max_nside=256)
    kappa = jl.born_convergence(shells.cosmology, shells.delta, shells.z_edges, [1.0])[0]
    sky = jl.Sphere(shells.nside, spins=(0,))
    power = abs(np.asarray(jl.map_to_alm(kappa, sky))) ** 2

    # The shells count particles in pixels, so they carry the pixel window.
    theory = jl.convergence_spectra(shells.cosmology, sky.spectrum_ell, [1.0])[0]
    theory = sky.per_mode(theory) * jl.pixel_window(sky) ** 2
    band = np.digitize(sky.ell, ELL_EDGES)
    ratios = (np.bincount(band, power) / np.bincount(band, theory))[1:-1]
    for low, high, ratio in zip(ELL_EDGES, ELL_EDGES[1:], ratios, strict=False):
        print(f"ell {low} to {high}: measured / Limber = {ratio:.3f}")
    return ratios


if __name__ == "__main__":
    main(sys.argv[1])
