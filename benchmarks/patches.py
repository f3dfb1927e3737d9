"""Cutting patches, their symmetries, pixel windows and catalogue binning."""

import healpy as hp
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gradients import compare_gradient
from benchmarks.harness import THREADS, compare, optional, timed
from benchmarks.reference import patches as reference
from jaxlens.geometry import Patch
from jaxlens.geometry.blocks import sky_block_centres
from jaxlens.geometry.cutting import PatchCutter, cut_patches
from jaxlens.geometry.symmetry import apply_symmetry
from jaxlens.geometry.windows import _window_table, healpix_window
from jaxlens.survey.catalogue import bin_catalogue


def random_shear(rng, nside, ell_range):
    """White E and B modes in a closed range of multipoles, and their map."""
    lmax = ell_range[1]
    ell, m = hp.Alm.getlm(lmax)
    real, imaginary = rng.normal(size=(2, 2, len(ell)))
    alm = (real + 1j * imaginary * (m > 0)) * (ell >= ell_range[0])
    q, u = hp.alm2map_spin(alm, nside, 2, lmax)
    return alm, q + 1j * u


def exact_cutter(ducc0, patch, ra_deg, dec_deg):
    """A function from coefficients to patches with no interpolation, by ducc0."""
    frames = [
        reference.patch_frames(patch, ra, dec)
        for ra, dec in zip(np.ravel(ra_deg), np.ravel(dec_deg), strict=True)
    ]
    theta, phi, angle = np.stack(frames, 1)
    loc, rotation = np.stack([theta.ravel(), phi.ravel()], 1), np.exp(-2j * angle)

    def cut(alm):
        lmax = hp.Alm.getlmax(alm.shape[-1])
        q, u = ducc0.sht.synthesis_general(
            alm=alm, spin=2, lmax=lmax, loc=loc, epsilon=1e-5, nthreads=THREADS
        )
        return (q + 1j * u).reshape(angle.shape) * rotation

    return cut


def interpolation_error(rng, ducc0, nside=128):
    patch, centres = Patch((16, 16), 48.0), sky_block_centres()
    exact = exact_cutter(ducc0, patch, *centres)
    plans = {order: PatchCutter(nside, patch, *centres, order) for order in (2, 4, 8, 12, 16)}
    print("Cut shear against exact evaluation: rms error (change in power)")
    print("  ell/nside" + "".join(f"{f'order {order}':>20}" for order in plans))
    for ratio in (0.25, 0.5, 0.75, 1, 1.5, 2):
        alm, gamma = random_shear(rng, nside, (int(ratio * nside),) * 2)
        expected, row = exact(alm), f"  {ratio:<9}"
        for plan in plans.values():
            actual = np.asarray(cut_patches(gamma, plan, spin=2)).reshape(expected.shape)
            error, size = (
                np.linalg.norm(x) / np.linalg.norm(expected) for x in (actual - expected, actual)
            )
            row += f"{f'{error:.1e} ({size**2 - 1:+.2%})':>20}"
        print(row)


def cutting(rng, ducc0, nside, count):
    patch, centres = Patch((32, 32), 24.0), sky_block_centres()
    plan, seconds = timed(lambda: PatchCutter(nside, patch, *centres))
    alms, maps = zip(*(random_shear(rng, nside, (2, nside)) for _ in range(count)), strict=True)
    maps = np.stack(maps).astype(np.complex64)
    on_device = jnp.asarray(maps)
    rivals = {"NumPy": lambda: reference.cut_patches(maps, patch, *centres)}
    if ducc0:
        exact = exact_cutter(ducc0, patch, *centres)
        rivals["ducc0, from alm"] = lambda: np.stack([exact(a.astype(np.complex64)) for a in alms])
    compare(
        f"Cut 108 blocks of 32x32 from shear, nside {nside}, batch {count}",
        lambda: cut_patches(on_device, plan, spin=2).reshape(count, 108, 32, 32),
        rivals,
        budget_s=1,
        plan_s=seconds,
    )
    return on_device, plan


def symmetries(rng):
    maps = rng.standard_normal((64, 12, 32, 64), np.float32).view(np.complex64)
    index = np.arange(64) % 8
    batched, on_device = jax.jit(jax.vmap(lambda *a: apply_symmetry(*a, spin=2))), jnp.asarray(maps)
    compare(
        "Symmetries of 64 samples of 12x32x32 shear",
        lambda: batched(on_device, index),
        {"NumPy": lambda: np.stack(list(map(reference.apply_symmetry, maps, index)))},
    )


def windows():
    def uncached():
        _window_table.cache_clear()
        return healpix_window(8, np.arange(2, 33), 2)

    compare(
        "Spin-2 pixel window, nside 8, to multipole 32",
        uncached,
        {"healpy on subpixels": lambda: reference.healpix_window(8, 32, 2, factor=16)[2:]},
        rounds=1,
    )


def catalogue(rng, galaxies=400_000):
    patch = Patch((256, 256), 0.5)
    ra, dec, e1, e2, weights = rng.uniform(size=(5, galaxies))
    centre = {"centre_ra_deg": 0.5, "centre_dec_deg": 0.5}
    compare(
        f"Bin {galaxies:,} galaxies on a 256x256 patch",
        lambda: (
            bin_catalogue(
                ra, dec, e1, e2, patch, weights=weights, convention="healpix", **centre
            ).gamma
        ),
        {
            "NumPy": lambda: reference.bin_catalogue(
                ra, dec, e1 + 1j * e2, weights, patch, **centre
            )[0]
        },
        budget_s=1,
    )


def main():
    rng, ducc0 = np.random.default_rng(0), optional("ducc0")
    cutting(rng, ducc0, 48, 1)
    compare_gradient(
        "cutting 108 blocks of 32x32, nside 256, batch 16",
        lambda maps, plan: cut_patches(maps, plan, spin=2),
        *cutting(rng, ducc0, 256, 16),
    )
    symmetries(rng)
    windows()
    catalogue(rng)


if __name__ == "__main__":
    main()
    if peer := optional("ducc0"):
        interpolation_error(np.random.default_rng(0), peer)
