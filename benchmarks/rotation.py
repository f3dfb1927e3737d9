"""Degrading and rotating shear on the sphere."""

import healpy as hp
import jax
import numpy as np

import jaxlens as jl
from benchmarks.harness import compare, timed
from benchmarks.reference import rotation as reference

FRAMES = ("galactic", "equatorial")


def rms_error(actual, expected):
    return float(np.std(np.asarray(actual) - expected) / np.std(expected))


def planned(title, build):
    plan, seconds = timed(build)
    gigabytes = sum(leaf.nbytes for leaf in jax.tree.leaves(plan)) / 1e9
    print(f"\n{title}: {seconds:.2g} s, {gigabytes:.2g} GB")
    return plan


def shear(nside):
    """Smooth on the scale of a pixel, so that every method should give the same answer."""
    _, q, u = hp.alm2map(reference.random_alm(nside // 8), nside)
    return np.complex64(q + 1j * u)


def degrade_rows(nside, new):
    gamma, plan = (
        shear(nside),
        planned(f"RegridPlan({nside}, {new})", lambda: jl.RegridPlan(nside, new)),
    )
    resident = jax.device_put(gamma)
    rivals = {
        "healpy, as two scalars": lambda: [1, 1j] @ hp.ud_grade([gamma.real, gamma.imag], new),
        "NumPy, as spin 2": lambda: reference.degrade(gamma, new, np.ones(gamma.size)),
    }
    compare("degrade shear", lambda: jl.regrid_maps(resident, plan, spin=2), rivals, budget_s=4)


def rotation_rows(nside):
    gamma, rotator = shear(nside), hp.Rotator(coord="GC")
    resident, maps = jax.device_put(gamma), np.float64([0 * gamma.real, gamma.real, gamma.imag])
    plan = planned(f"RegridPlan({nside}, rotation)", lambda: jl.RegridPlan(nside, rotation=FRAMES))
    compare(
        "rotate shear by pixels (rms difference)",
        lambda: jl.regrid_maps(resident, plan, spin=2),
        {"healpy, T, Q and U": lambda: [0, 1, 1j] @ np.array(rotator.rotate_map_pixel(maps))},
        error=rms_error,
        budget_s=4,
    )

    def with_healpy():
        modes = hp.map2alm_spin(maps[1:], 2, 2 * nside)
        turned = [rotator.rotate_alm(one) for one in modes]
        return [1, 1j] @ np.array(hp.alm2map_spin(turned, nside, 2, 2 * nside))

    exact = planned(
        f"RotationPlan(Sphere({nside}))",
        lambda: jl.RotationPlan(jl.Sphere(nside, spins=(2,)), FRAMES),
    )
    compare(
        "rotate shear by harmonics",
        lambda: jl.rotate_maps(resident, exact, 0, spin=2),
        {"healpy": with_healpy},
        budget_s=4,
    )


if __name__ == "__main__":
    degrade_rows(512, 128)
    rotation_rows(256)
