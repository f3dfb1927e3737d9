"""From a catalogue and its n(z) to maps and spectra, in files that other programs read.

Usage: python examples/own_survey.py FOLDER, which holds catalogue.h5 and nz.txt
"""

import sys
from pathlib import Path

import jaxlens as jl


def main(folder, nside=64):
    maps = jl.io.read_catalogue(folder / "catalogue.h5", "des_y3", nside=nside)
    nz = jl.io.read_nz(folder / "nz.txt", z_column="centre")
    sky, mask = jl.Sphere(nside), (maps.weight > 0).all(axis=0)

    kappa = jl.convergence_from_shear(maps.gamma * mask[None], sky).real
    jl.io.write_map(folder / "kappa.fits", kappa, mask=mask)
    jl.io.write_map(folder / "shear.fits", maps.gamma, spin=2, mask=mask, partial=True)

    plan = jl.PseudoClPlan(sky, mask, range(8, 3 * nside // 2, 16), pixel_window=True)
    spectra = jl.pseudo_cl(maps.gamma, plan, noise_variance=maps.variance)
    jl.io.write_sacc(folder / "spectra.sacc", spectra, plan, nz)
    return spectra, plan, nz


if __name__ == "__main__":
    main(Path(sys.argv[1]))
