"""A Kaiser-Squires mass map of the COSMOS field, stacked on its X-ray groups.

Usage: python examples/cosmos_mass_map.py DATA_FOLDER OUTPUT_FOLDER

The data folder holds the HST catalogue as one FITS array per column (ra, dec,
e1, e2 and nhweight_int), and xray.txt with the groups' ra and dec in its second
and third columns.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
from astropy.io import fits
from matplotlib.figure import Figure

import jaxlens as jl

# The field is 82 arcmin wide; the empty margin keeps the FFT from wrapping round.
PATCH = jl.Patch((256, 256), pixel_arcmin=0.5)
CENTRE = {"centre_ra_deg": 150.11, "centre_dec_deg": 2.23}
SIGMA_ARCMIN = 1.0
NOISE_MAPS = 200


def mass_map(gamma):
    return jl.convergence_from_shear(jl.smooth(gamma, PATCH, SIGMA_ARCMIN), PATCH)


def analyse(folder):
    """The map, its footprint, the groups' pixels, their mean convergence, and its error."""
    ra, dec, e1, e2, weights = (
        fits.getdata(folder / f"{name}.fits") for name in ("ra", "dec", "e1", "e2", "nhweight_int")
    )
    binned = jl.bin_catalogue(
        ra, dec, e1, e2, PATCH, weights=weights, convention="treecorr", **CENTRE
    )
    footprint = np.asarray(binned.weight > 0)

    groups = np.loadtxt(folder / "xray.txt", usecols=(1, 2), unpack=True)
    rows, columns = np.rint(jl.sky_to_pixel(*groups, PATCH, **CENTRE)).astype(int)
    observed = footprint[rows, columns]
    rows, columns = rows[observed], columns[observed]

    # Turning each pixel's shear at random removes the lensing and keeps the noise.
    def noise_stack(key):
        turn = jax.numpy.exp(2j * np.pi * jax.random.uniform(key, PATCH.shape))
        return mass_map(binned.gamma * turn)[rows, columns].mean()

    noise = jax.lax.map(noise_stack, jax.random.split(jax.random.key(0), NOISE_MAPS))
    kappa = np.asarray(mass_map(binned.gamma))
    error = np.std(np.asarray(noise)) / np.sqrt(2)
    return kappa, footprint, (rows, columns), kappa[rows, columns].mean(), error


def draw(kappa, footprint, groups):
    half = PATCH.shape[0] * PATCH.pixel_arcmin / 2
    north, east = (np.array(groups) + 0.5) * PATCH.pixel_arcmin - half
    figure = Figure(figsize=(11, 5.3), layout="constrained")
    axes = figure.subplots(1, 2, sharex=True, sharey=True)
    for axis, mode, title in zip(axes, (kappa.real, kappa.imag), ("E mode", "B mode"), strict=True):
        image = axis.imshow(
            np.where(footprint, mode, np.nan),
            origin="lower",
            extent=(-half, half, -half, half),
            cmap="RdBu_r",
            vmin=-0.06,
            vmax=0.06,
        )
        axis.plot(east, north, "ko", fillstyle="none", label="X-ray groups")
        axis.set(title=title, xlabel="east [arcmin]", xlim=(45, -45), ylim=(-45, 45))
    axes[0].set_ylabel("north [arcmin]")
    axes[0].legend(loc="upper left")
    figure.colorbar(image, ax=axes, label=f"convergence, smoothed by {SIGMA_ARCMIN:g} arcmin")
    return figure


def main(data, output):
    kappa, footprint, groups, stacked, error = analyse(data)
    print(f"Mean convergence at {len(groups[0])} X-ray groups, with shape-noise errors")
    print(f"  E mode: {stacked.real:+.4f} +- {error:.4f}")
    print(f"  B mode: {stacked.imag:+.4f} +- {error:.4f}")
    output.mkdir(parents=True, exist_ok=True)
    draw(kappa, footprint, groups).savefig(output / "cosmos_mass_map.png", dpi=120)
    return stacked, error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder of the COSMOS catalogue")
    parser.add_argument("output", type=Path, help="where to save the figure")
    main(**vars(parser.parse_args()))
