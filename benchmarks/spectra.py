"""Pseudo-Cl and its coupling matrix, against NumPy and NaMaster.

The footprint is DES Y3's if JAXLENS_TEST_DATA names the folder of outside data,
and else a cap of the same area.
"""

import argparse
import os
from pathlib import Path

import healpy as hp
import jax
import numpy as np

from benchmarks.harness import compare, optional, peak_error
from benchmarks.reference import spectra as reference
from jaxlens.geometry import Patch, Sphere
from jaxlens.summaries.bands import BandPlan, band_powers
from jaxlens.summaries.pseudo_cl_plan import PseudoClPlan
from jaxlens.summaries.spectra import pseudo_cl


def footprint(nside):
    if folder := os.environ.get("JAXLENS_TEST_DATA"):
        return hp.ud_grade(
            hp.read_map(Path(folder, "des_y3", "DESY3_Mask.fits"), dtype=float), nside
        )
    return 1.0 * (
        hp.ang2vec(30, -40, lonlat=True) @ hp.pix2vec(nside, np.arange(12 * nside**2)) > 0.765
    )


def square_root_edges(lmax, bands):
    return np.round(np.linspace(8**0.5, (lmax + 1) ** 0.5, bands + 1) ** 2)


def error(result, expected):
    return peak_error(result.values, expected)


def many_small_mocks(count=32):
    sky, mask, edges = Sphere(64, spins=(2,)), footprint(64), square_root_edges(128, 8)
    gamma = reference.seeded_shear(64, 4)
    coupling = reference.sphere_coupling(mask, 128, edges)
    mocks = jax.device_put(np.stack([gamma] * count).astype(np.complex64))
    plan = PseudoClPlan(sky, mask, edges)
    measure = jax.jit(jax.vmap(lambda g, plan: pseudo_cl(g, plan, 0), (0, None)))

    def one():
        return reference.decouple(reference.sphere_band_powers(gamma * mask, 128, edges), coupling)

    compare(
        f"pseudo-Cl, {count} mocks of 4 bins, nside 64, no iterations",
        lambda: measure(mocks, plan),
        {"NumPy and healpy": lambda: np.array([one() for _ in range(count)])},
        error=error,
        budget_s=2,
    )


def patch():
    rng, edges = np.random.default_rng(0), np.geomspace(100, 1800, 9)
    gamma, mask = rng.normal(size=(8, 128, 128, 2)) @ [1, 1j], rng.random((128, 128))
    arguments = jax.device_put((gamma, BandPlan(Patch((128, 128), 6.0), edges), mask))
    measure = jax.jit(band_powers)
    compare(
        "band powers, 8 masked bins of 128 x 128",
        lambda: measure(*arguments),
        {"NumPy": lambda: reference.patch_band_powers(gamma * mask, 6.0, edges)},
        error=error,
    )


def survey(nside, nmt, **options):
    sky = Sphere(nside, **options)
    mask, gamma = footprint(nside), reference.seeded_shear(nside, 4)
    lmax, edges = sky.lmax, square_root_edges(sky.lmax, 28)
    built = {}

    def build_plan():
        built["plan"] = PseudoClPlan(sky, mask, edges)
        return built["plan"]

    def build_workspace():
        built["workspace"] = reference.namaster_workspace(nmt, mask, lmax, edges)
        return built["workspace"]

    def window_error(plan, workspace):
        return peak_error(
            plan.windows()[0, :, : lmax + 1], workspace.get_bandpower_windows()[0, :, 0]
        )

    rivals = {"NaMaster": build_workspace} if nmt else {}
    compare(
        f"coupling, nside {nside}, 28 bands", build_plan, rivals, error=window_error, budget_s=2
    )
    maps, measure = jax.device_put(gamma.astype(np.complex64)), jax.jit(pseudo_cl, static_argnums=2)

    def namaster(iterations):
        return reference.namaster_pseudo_cl(nmt, built["workspace"], gamma, mask, lmax, iterations)

    for iterations in (0, 3):
        compare(
            f"pseudo-Cl, 4 bins, nside {nside}, {iterations} iterations",
            lambda n=iterations: measure(maps, built["plan"], n),
            {"NaMaster": lambda n=iterations: namaster(n)} if nmt else {},
            error=error,
            budget_s=3,
        )
    if nmt:
        same = PseudoClPlan(sky, mask, edges, mask_lmax=3 * nside - 1, mask_iterations=3)
        difference = error(measure(maps, same, 0), namaster(0))
        print(
            f"  with NaMaster's band limit and iterations for the mask: difference {difference:.1e}"
        )


def main(nside=(256, 512), **options):
    patch()
    many_small_mocks()
    nmt = optional("pymaster")
    for size in nside:
        survey(size, nmt, **options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--nside", type=int, nargs="+")
    parser.add_argument("--memory-gb", type=float)
    main(**vars(parser.parse_args()))
