"""Trace rays through a lognormal lightcone, and compare them with the Born approximation."""

import jax
import numpy as np

import jaxlens as jl


def main(pixels=256):
    cosmo, patch = jl.Cosmology(w0=-0.9), jl.Patch((pixels, pixels), pixel_arcmin=3.0)
    z_edges, z_sources = np.linspace(0, 2, 17), [0.5, 1.0, 2.0]
    delta = jl.lognormal_shells(jax.random.key(0), cosmo, z_edges, patch)

    rays = jl.raytrace(cosmo, delta, z_edges, z_sources, patch)
    born = jl.born_convergence(cosmo, delta, z_edges, z_sources)

    for i, z in enumerate(z_sources):
        arcmin = 60 * np.degrees(np.std(rays.displacement_rad[i]))
        print(
            f"z = {z}: rays move by {arcmin:.2f} arcmin; kappa {np.std(rays.kappa[i]):.1e}, "
            f"minus Born {np.std(rays.kappa[i] - born[i]):.1e}, omega {np.std(rays.omega[i]):.1e}"
        )
    return rays, born


if __name__ == "__main__":
    main()
