"""Ray tracing against DORIAN, its error against multipole, and where it differs from Born.

`python -m benchmarks.raytrace [PART ...]` runs some of `PARTS`; by default, all. "dorian"
and "planes" read N-body shells from the folder that JAXLENS_TEST_DATA names.
"""

import collections
import os
import sys
import tempfile
from pathlib import Path

import healpy as hp
import jax
import numpy as np

import jaxlens as jl
from benchmarks.gradients import compare_gradient
from benchmarks.harness import THREADS, compare, optional, timed
from benchmarks.reference import raytrace as reference

COSMO, LENSTOOLS = jl.Cosmology(), jl.Cosmology(Omega_m=0.26)
#: DORIAN's kinds of interpolation, each with our nearest order.
ORDERS = {"ngp": 4, "bilinear": 4, "nufft": 8}


def rms(x):
    return float(np.sqrt(np.mean(np.abs(x) ** 2)))


def race(sources, shells, kinds, nside=256):
    """Both analyse with three iterations, to 2 nside. DORIAN runs once for each source."""
    (sky, seconds), edges = timed(lambda: jl.Sphere(nside)), np.linspace(0, 1.2, shells + 1)
    delta = np.random.default_rng(0).uniform(-0.5, 0.5, (shells, 12 * nside**2)).astype("f4")
    z, installed = np.linspace(1.2, edges[1], sources), optional("dorian")
    with tempfile.TemporaryDirectory() as folder:
        if installed:
            reference.write_for_dorian(folder, delta, edges, 0.3)
        for kind in kinds:

            def ours(kind=kind):
                return jl.raytrace(COSMO, delta, edges, z, sky, order=ORDERS[kind], iterations=3)

            def theirs(kind=kind):
                for source in z:
                    reference.run_dorian(folder, source, kind, sky.lmax, THREADS)

            compare(
                f"Ray tracing, {shells} shells to {sources} plane{'s' * (sources > 1)}, "
                f"nside {nside}, order {ORDERS[kind]}",
                ours,
                {f"DORIAN, {kind}": theirs} if installed else {},
                error=None,
                rounds=3,
                budget_s=3,
                plan_s=seconds,
            )


def flat(shape, shells=7, pixel_arcmin=2.0):
    """The arguments of `raytrace` for white noise on a patch, but for the cosmology."""
    delta = np.random.default_rng(0).normal(0, 0.3, (shells, *shape)).astype("f4")
    return delta, np.linspace(0, 1, shells + 1), [1.0], jl.Patch(shape, pixel_arcmin)


def main():
    """The rows of `python -m benchmarks`."""
    delta, edges, sources, patch = flat((23, 41))
    lenses = *reference.thin_lenses(0.3, -1.0, edges), reference.distance(0.3, -1.0, 1.0)
    pixel_rad = np.radians(patch.pixel_arcmin / 60)
    compare(
        "Ray tracing, 7 shells of 23x41",
        lambda: jl.raytrace(COSMO, delta, edges, sources, patch).kappa.ravel(),
        {
            "NumPy": lambda: reference.observables(
                reference.flat_rays(delta, *lenses, pixel_rad)[1]
            )[0]
        },
        budget_s=1,
    )
    delta, edges, sources, patch = flat((100, 176))
    compare_gradient(
        "ray tracing, 7 shells of 100x176",
        lambda delta, patch: jl.raytrace(COSMO, delta, edges, sources, patch),
        delta,
        patch,
    )
    race(1, 8, ["nufft"], nside=128)


def interpolation(nside=32):
    """The error of kappa - Born, for a lens with one multipole behind a smooth deflector."""
    sky, edges, rng = jl.Sphere(nside), np.array([0, 0.5, 1.0]), np.random.default_rng(0)
    ell, m = hp.Alm.getlm(sky.lmax)
    white = rng.normal(size=ell.size) + 1j * (m > 0) * rng.normal(size=ell.size)
    lenses = *reference.thin_lenses(0.3, -1.0, edges), reference.distance(0.3, -1.0, 1.0)
    print("multipole / lmax, then the relative rms error at orders 4, 6 and 8")
    for degree in sky.lmax * np.array([1, 2, 3, 4]) // 4:
        alm = np.stack([0.1 * white * (ell == 12), 0.1 * white * (ell == degree)])
        delta = np.stack([hp.alm2map(x, nside) for x in alm])
        born = np.asarray(jl.born_convergence(COSMO, delta, edges, [1.0])[0])
        exact = reference.observables(reference.sphere_rays(alm, *lenses, nside, sky.lmax)[1])[0]
        traced = (jl.raytrace(COSMO, delta, edges, [1.0], sky, order=n) for n in (4, 6, 8))
        errors = [rms(rays.kappa[0] - exact) / rms(exact - born) for rays in traced]
        print(f"  {degree / sky.lmax:.2f}" + "".join(f"{x:10.1e}" for x in errors), flush=True)


def data(*names):
    path = Path(os.environ.get("JAXLENS_TEST_DATA", ""), *names)
    if not path.exists():
        print(f"  {'/'.join(names)}: skipped, not in JAXLENS_TEST_DATA")
    return path if path.exists() else None


def against_dorian(run, nside=None, z_max=1.31):
    """By band of latitude, the relative rms differences of kappa - Born and of omega."""
    shells = jl.io.read_shells(run, nside=nside)
    sky, count = jl.Sphere(shells.nside), int(np.sum(shells.z_edges[1:] <= z_max))
    cosmo, edges = shells.cosmology, np.asarray(shells.z_edges[: count + 1], float)
    delta = np.asarray(jl.filter_maps(shells.delta[:count], sky, sky.ell > 0))
    with tempfile.TemporaryDirectory() as folder:
        reference.write_for_dorian(folder, delta, edges, float(cosmo.Omega_m))
        kappa, omega, born = reference.run_dorian(folder, edges[-1], "nufft", sky.lmax, THREADS)
    rays = jl.raytrace(cosmo, delta, edges, edges[-1:], sky)
    ours = np.asarray(rays.kappa - jl.born_convergence(cosmo, delta, edges, edges[-1:]))[0]
    longitude, latitude = hp.pix2ang(sky.nside, np.arange(ours.size), lonlat=True)
    # DORIAN loses the rays that cross longitude 0, where it mixes angles near 0 and near 2 pi.
    latitude = np.where(longitude > 0, abs(latitude), np.nan)
    pairs = (ours, kappa - born), (np.asarray(rays.omega[0]), omega)
    bands = {(a, b): (a <= latitude) & (latitude < b) for a, b in [(0, 15), (15, 30), (60, 90)]}
    return {name: [rms((x - y)[at]) / rms(x[at]) for x, y in pairs] for name, at in bands.items()}


def dorian():
    if optional("dorian") and (run := data("nbody", "run_a")):
        for band, (kappa, omega) in against_dorian(run).items():
            print(f"latitude {band}: kappa - Born differs by {kappa:.2%}, omega by {omega:.2%}")


def band_sums(power, patch, ell_edges):
    ell = np.hypot(*map(np.asarray, patch.wavevectors))
    return np.histogram(ell, ell_edges, weights=power)[0]


def shuffled(planes, seed):
    """Shift and turn each plane at random. As published, many show the same structures."""
    rng, size = np.random.default_rng(seed), planes.patch.shape[0]
    turned = (np.rot90(plane, rng.integers(4)) for plane in planes.delta)
    return np.stack([np.roll(plane, rng.integers(size, size=2), (0, 1)) for plane in turned])


def band_powers(maps, patch, ell_edges):
    return band_sums(abs(np.fft.fft2(np.asarray(maps, float))) ** 2, patch, ell_edges)


def rotation_theory(planes, delta, z_source, ell_edges):
    """The `band_powers` of omega at second order."""
    omega_m, w0 = float(planes.cosmology.Omega_m), float(planes.cosmology.w0)
    lenses = reference.thin_lenses(omega_m, w0, np.asarray(planes.z_edges, float))
    source = reference.distance(omega_m, w0, z_source)
    power = reference.rotation_power(np.asarray(delta, float), *lenses, source)
    return band_sums(power, planes.patch, ell_edges)


def print_ratio(name, top, bottom):
    """The ratio of two means over the first axis, and its standard error."""
    top, bottom = np.array(top), np.array(bottom)
    ratio = top.mean(0) / bottom.mean(0)
    error = (top - ratio * bottom).std(0, ddof=1) / np.sqrt(len(top)) / abs(bottom.mean(0))
    cells = (f"{x:.5g} +- {dx:.1g}" for x, dx in zip(ratio, error, strict=True))
    print(f"  {name:<26}", ", ".join(cells), flush=True)


def planes(draws=16):
    if not (path := data("lenstools", "lens_planes_256.npz")):
        return
    run = jl.io.read_planes(path, cosmology=LENSTOOLS)
    patch, ell_edges, sigmas = run.patch, [200, 600, 1500, 3000, 6000, 12000], [0, 2, 8]
    z, found = [1.0, float(run.z_edges[-1])], [collections.defaultdict(list) for _ in range(2)]
    blurs = [np.exp(-((patch.ell * np.radians(sigma / 60)) ** 2) / 2) for sigma in sigmas]
    for seed in range(draws):
        lightcone = run.cosmology, shuffled(run, seed), run.z_edges, z
        rays, born = jl.raytrace(*lightcone, patch), jl.born_convergence(*lightcone)
        reduced = jl.convergence_from_shear(rays.reduced_shear, patch).real
        fields = {"Born": born, "kappa": rays.kappa, "reduced": reduced}
        fields |= {"difference": rays.kappa - born, "omega": rays.omega}
        smoothed = {k: [jl.filter_maps(x, patch, b) for b in blurs] for k, x in fields.items()}
        for i, sums in enumerate(found):
            sums["theory"].append(rotation_theory(run, lightcone[1], z[i], ell_edges))
            sums["moved"].append(np.degrees(rms(rays.displacement_rad[i])) * 60)
            for name, maps in fields.items():
                sums[name].append(band_powers(maps[i], patch, ell_edges))
                maps = np.array(smoothed[name], float)[:, i].reshape(len(blurs), -1)
                sums[name, "rms"].append(maps.std(1))
                sums[name, "third"].append(((maps.T - maps.mean(1)) ** 3).mean(0))
    print(f"band edges {ell_edges}; Gaussian sigmas {sigmas} arcmin; {draws} shuffles")
    for source, sums in zip(z, found, strict=True):
        print(f"z = {source:.2f}: rms displacement {np.mean(sums['moved']):.2f} arcmin")
        print_ratio("omega power / theory", sums["omega"], sums["theory"])
        for name in "kappa", "reduced", "omega":
            print_ratio(f"{name} power / Born", sums[name], sums["Born"])
        print_ratio("difference rms / Born", sums["difference", "rms"], sums["Born", "rms"])
        for name in "kappa", "reduced":
            print_ratio(f"{name} third / Born", sums[name, "third"], sums["Born", "third"])


def mocks(nside=256, shells=12):
    """One noise-free DES-like sky of lognormal shells, with and without ray tracing."""
    sky, survey, key = jl.Sphere(nside), jl.des_y3_survey(), jax.random.key(0)
    edges = np.expm1(np.linspace(0, np.log1p(survey.nz.z[-1]), shells + 1))
    delta, ell_edges = jl.lognormal_shells(key, COSMO, edges, sky), [8, 128, 256, 512]
    plans = [jl.MockPlan(sky, survey, multiplane=flag) for flag in (False, True)]
    born, traced = (jl.trace_sky(key, COSMO, delta, edges, plan).lensing[0] for plan in plans)
    print(f"nside {nside}, band edges {ell_edges}")
    for i, pair in enumerate(np.stack([born, traced], 1)):
        (first, _), (e, b) = (
            [np.histogram(sky.ell, ell_edges, weights=abs(x) ** 2)[0] for x in modes]
            for modes in np.asarray(jl.map_to_alm(pair, sky, spin=2), complex)
        )
        change = rms(pair[1] - pair[0]) / rms(pair[0])
        print(f"  bin {i + 1}: maps differ by {change:.4f}; E {e / first - 1}, B {b / first}")


def precision(nside=128):
    """The error of float32, relative to the terms beyond Born."""
    edges = np.linspace(0, 1, 9)
    delta = np.asarray(jl.lognormal_shells(jax.random.key(0), COSMO, edges, jl.Sphere(nside)))
    results = []
    for dtype in "float32", "float64":
        with jax.enable_x64(dtype == "float64"):
            lightcone = COSMO, delta.astype(dtype), edges, [1.0]
            rays = jl.raytrace(*lightcone, jl.Sphere(nside, dtype=dtype))
            born = jl.born_convergence(*lightcone)
            results.append(np.array([rays.kappa - born, rays.omega, born]))
    errors = [rms(x - y) / rms(y) for x, y in zip(*results, strict=True)]
    size = rms(results[1][0]) / rms(results[1][2])
    print(f"kappa - Born is {size:.1e} of Born, with error {errors[0]:.1e}; omega {errors[1]:.1e}")


def memory():
    """The working memory of the compiled pass over a stream, which is never run."""
    sky = jl.Sphere(128)
    for shells in 8, 32, 128:
        edges = np.linspace(0, 1, shells + 1)

        def trace(seed, sky, edges=edges):
            def stream(index):
                return jax.random.uniform(jax.random.fold_in(seed, index), sky.pixel_shape)

            return jl.raytrace(COSMO, stream, edges, [1.0], sky)

        used = jax.jit(trace).lower(jax.random.key(0), sky).compile().memory_analysis()
        print(f"nside 128, {shells} shells: {used.temp_size_in_bytes / 1e6:.0f} MB", flush=True)


PARTS = {
    "one": lambda: race(1, 8, ORDERS),
    "many-bilinear": lambda: race(23, 6, ["bilinear"]),
    "many-nufft": lambda: race(23, 6, ["nufft"]),
    "interpolation": interpolation,
    "dorian": dorian,
    "planes": planes,
    "mocks": mocks,
    "precision": precision,
    "memory": memory,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
