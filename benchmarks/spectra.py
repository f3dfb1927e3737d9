"""Pseudo-Cl and its coupling matrix, against NumPy and NaMaster.

The footprint is DES Y3's if JAXLENS_TEST_DATA names the folder of outside data,
and else a cap of the same area. `--accuracy` compares with NaMaster at both resolutions, also with
its treatment of the mask, and times nothing.
"""

import argparse
import os
from pathlib import Path

import healpy as hp
import jax
import numpy as np

from benchmarks.harness import compare, optional, peak_error, timed
from benchmarks.reference import spectra as reference
from jaxlens.geometry import Patch, Sphere
from jaxlens.summaries.bands import BandPlan, band_powers
from jaxlens.summaries.pseudo_cl_plan import PseudoClPlan
from jaxlens.summaries.spectra import pseudo_cl


def footprint(nside):
    if folder := os.environ.get("JAXLENS_TEST_DATA"):
        mask = hp.read_map(Path(folder, "des_y3", "DESY3_Mask.fits"), dtype=float)
        if hp.isnsideok(nside, nest=True):
            return hp.ud_grade(mask, nside)
        return hp.get_interp_val(mask, *hp.pix2ang(nside, np.arange(12 * nside**2)))
    return 1.0 * (
        hp.ang2vec(30, -40, lonlat=True) @ hp.pix2vec(nside, np.arange(12 * nside**2)) > 0.765
    )


def square_root_edges(lmax, bands):
    return np.round(np.linspace(8**0.5, (lmax + 1) ** 0.5, bands + 1) ** 2)


def error(result, expected):
    return peak_error(result.values, expected)


def many_small_mocks(nside=48, count=7):
    mask, edges = footprint(nside), square_root_edges(2 * nside, 8)
    gamma = reference.seeded_shear(nside, 4)
    coupling = reference.sphere_coupling(mask, 2 * nside, edges)
    mocks = jax.device_put(np.stack([gamma] * count).astype(np.complex64))
    plan, plan_s = timed(lambda: PseudoClPlan(Sphere(nside), mask, edges))
    measure = jax.jit(jax.vmap(lambda g, plan: pseudo_cl(g, plan, 0), (0, None)))

    def one():
        coupled = reference.sphere_band_powers(gamma * mask, 2 * nside, edges)
        return reference.decouple(coupled, coupling)

    compare(
        f"Pseudo-Cl, {count} mocks of 4 bins, nside {nside}, no iterations",
        lambda: measure(mocks, plan),
        {"NumPy with healpy": lambda: np.array([one() for _ in range(count)])},
        error=error,
        plan_s=plan_s,
    )


def patch(shape=(100, 176)):
    rng, edges = np.random.default_rng(0), np.geomspace(100, 1800, 9)
    gamma, mask = rng.normal(size=(8, *shape, 2)) @ [1, 1j], rng.random(shape)
    plan, plan_s = timed(lambda: BandPlan(Patch(shape, 6.0), edges))
    arguments, measure = jax.device_put((gamma, plan, mask)), jax.jit(band_powers)
    compare(
        f"Band powers, 8 masked bins of {shape[0]}x{shape[1]}",
        lambda: measure(*arguments),
        {"NumPy": lambda: reference.patch_band_powers(gamma * mask, 6.0, edges)},
        error=error,
        plan_s=plan_s,
    )


def gradient(maps, plan):
    forward = jax.jit(lambda maps, plan: (pseudo_cl(maps, plan, 0).ee * 1e9).sum())
    slopes = jax.jit(jax.grad(forward))
    compare(
        f"Gradient of pseudo-Cl, 4 bins, nside {plan.geometry.nside}, no iterations",
        lambda: slopes(maps, plan),
        {"our forward pass": lambda: forward(maps, plan)},
        error=None,
        targets={"our forward": 1 / 3},
    )


def survey(nside, nmt, iterations=(0,), targets=None):
    """Time the coupling and then the spectra, and return the maps and their plan."""
    sky, sky_s = timed(lambda: Sphere(nside))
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

    def namaster(steps):
        return reference.namaster_pseudo_cl(nmt, built["workspace"], gamma, mask, lmax, steps)

    seconds = compare(
        f"Coupling matrix of the DES mask, nside {nside}, 28 bands",
        build_plan,
        {"NaMaster": build_workspace} if nmt else {},
        error=window_error,
        budget_s=2,
        targets=targets,
    )
    maps = jax.device_put(gamma.astype(np.complex64))
    for steps in iterations:
        compare(
            f"Pseudo-Cl, 4 bins, nside {nside}, {steps or 'no'} iterations",
            lambda steps=steps: pseudo_cl(maps, built["plan"], steps),
            {"NaMaster": lambda steps=steps: namaster(steps)} if nmt else {},
            error=error,
            budget_s=3,
            plan_s=sky_s + seconds["jaxlens"],
            targets=targets,
        )
    return maps, built["plan"]


def accuracy(nside, nmt):
    sky, mask, gamma = Sphere(nside, spins=(2,)), footprint(nside), reference.seeded_shear(nside, 4)
    edges = square_root_edges(sky.lmax, 28)
    workspace = reference.namaster_workspace(nmt, mask, sky.lmax, edges)
    expected = reference.namaster_pseudo_cl(nmt, workspace, gamma, mask, sky.lmax, 0)
    as_namaster = {"mask_lmax": 3 * nside - 1, "mask_iterations": 3}
    for name, options in ("by default", {}), ("with its treatment of the mask", as_namaster):
        spectra = pseudo_cl(gamma, PseudoClPlan(sky, mask, edges, **options), 0)
        print(f"nside {nside}, from NaMaster {name}: {error(spectra, expected):.1e} of the peak")


def main():
    patch()
    many_small_mocks()
    nmt = optional("pymaster")
    gradient(*survey(256, nmt))
    survey(512, nmt, (0, 3), {"NaMaster": 4})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accuracy", action="store_true")
    if not parser.parse_args().accuracy:
        main()
    elif namaster := optional("pymaster"):
        for size in (256, 512):
            accuracy(size, namaster)
