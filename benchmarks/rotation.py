"""Degrading and rotating shear on the sphere."""

import healpy as hp
import jax
import numpy as np

import jaxlens as jl
from benchmarks.gradients import compare_gradient
from benchmarks.harness import compare, timed
from benchmarks.reference import rotation as reference

FRAMES = ("galactic", "equatorial")


def rms_error(actual, expected):
    return float(np.std(np.asarray(actual) - expected) / np.std(expected))


def shear(nside):
    """Smooth on the scale of a pixel, so that every method should give the same answer."""
    _, q, u = hp.alm2map(reference.random_alm(nside // 8), nside)
    return np.complex64(q + 1j * u)


def degrade(nside, new, count):
    gamma = np.tile(shear(nside), (count, 1))
    plan, seconds = timed(lambda: jl.RegridPlan(nside, new))
    resident, weights = jax.device_put(gamma), np.ones(gamma.shape[1])
    rivals = {"NumPy": lambda: [reference.degrade(one, new, weights) for one in gamma]}
    rivals["healpy, as two scalars"] = lambda: [
        [1, 1j] @ hp.ud_grade([one.real, one.imag], new) for one in gamma
    ]
    compare(
        f"Degrade shear, nside {nside} to {new}, batch {count}",
        lambda: jl.regrid_maps(resident, plan, spin=2),
        rivals,
        budget_s=1,
        plan_s=seconds,
    )


def by_pixels(nside):
    gamma, rotator = shear(nside), hp.Rotator(coord="GC")
    resident, maps = jax.device_put(gamma), np.float64([0 * gamma.real, gamma.real, gamma.imag])
    plan, seconds = timed(lambda: jl.RegridPlan(nside, rotation=FRAMES))
    compare(
        f"Rotate a shear map by pixels, nside {nside} (rms difference)",
        lambda: jl.regrid_maps(resident, plan, spin=2),
        {"healpy, T, Q and U": lambda: [0, 1, 1j] @ np.array(rotator.rotate_map_pixel(maps))},
        error=rms_error,
        budget_s=1,
        plan_s=seconds,
    )


def by_harmonics(nside):
    gamma, rotator = shear(nside), hp.Rotator(coord="GC")
    resident, maps = jax.device_put(gamma), np.float64([gamma.real, gamma.imag])

    def with_healpy():
        turned = [rotator.rotate_alm(one) for one in hp.map2alm_spin(maps, 2, 2 * nside)]
        return [1, 1j] @ np.array(hp.alm2map_spin(turned, nside, 2, 2 * nside))

    plan, seconds = timed(lambda: jl.RotationPlan(jl.Sphere(nside, spins=(2,)), FRAMES))
    compare(
        f"Rotate a shear map by harmonics, nside {nside}",
        lambda: jl.rotate_maps(resident, plan, 0, spin=2),
        {"healpy": with_healpy},
        budget_s=1,
        plan_s=seconds,
    )
    alm = np.complex64(reference.random_alm(2 * nside))
    compare_gradient(f"rotating 3 sets of coefficients, lmax {2 * nside}", jl.rotate_alm, alm, plan)


def main():
    degrade(512, 128, 1)
    degrade(64, 16, 7)
    by_pixels(256)
    by_harmonics(256)


if __name__ == "__main__":
    main()
