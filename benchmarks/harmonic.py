"""HEALPix transforms, Kaiser-Squires and smoothing."""

import healpy as hp
import jax
import numpy as np

import jaxlens as jl
from benchmarks.harness import THREADS, compare, optional, timed
from benchmarks.reference import harmonic as reference


def with_healpy(kappa, nside, lmax):
    factor, gamma = reference.shear_factor(lmax), np.empty(kappa.shape, complex)
    for pixels, out in zip(kappa, gamma, strict=True):
        e_mode = hp.map2alm(pixels, lmax, iter=0) * factor
        out.real, out.imag = hp.alm2map_spin([e_mode, 0 * e_mode], nside, 2, lmax)
    return gamma


def with_ducc(ducc, kappa, nside, lmax, mode):
    """In float32, all maps in one call, written straight into one complex array."""
    options = ducc.healpix.Healpix_Base(nside, "RING").sht_info() | {"nthreads": THREADS}
    alm = ducc.sht.adjoint_synthesis(map=kappa[:, None], lmax=lmax, spin=0, **options)
    alm *= np.float32(reference.shear_factor(lmax) * np.pi / (3 * nside**2))
    if mode == "STANDARD":
        alm = np.concatenate([alm, np.zeros_like(alm)], axis=1)
    gamma = np.empty(kappa.shape, np.complex64)
    parts = gamma.view(np.float32).reshape(*kappa.shape, 2).swapaxes(1, 2)
    ducc.sht.synthesis(alm=alm, map=parts, lmax=lmax, spin=2, mode=mode, **options)
    return gamma


def sphere_rows(nside, maps, lmax=None):
    sky, seconds = timed(lambda: jl.Sphere(nside, lmax))
    print(f"\nSphere({nside}, {sky.lmax}): {seconds:.2g} s, {sky.nbytes / 1e9:.2g} GB")
    kappa = np.random.default_rng(0).standard_normal((maps, 12 * nside**2), np.float32)
    rivals = {"healpy": lambda: with_healpy(kappa, nside, sky.lmax)}
    if ducc := optional("ducc0"):
        for mode in ("STANDARD", "GRAD_ONLY"):
            rivals[f"ducc0, {mode}"] = lambda m=mode: with_ducc(ducc, kappa, nside, sky.lmax, m)
    if nside <= 32:
        rivals["NumPy"] = lambda: [reference.sphere_shear(k, nside, sky.lmax) for k in kappa]
    resident = jax.device_put(kappa)
    if nside == 512:
        stored = jl.Sphere(nside, lmax, memory_gb=4.5)
        title = f"our plan of {stored.nbytes / 1e9:.2g} GB"
        rivals[title] = lambda: jl.shear_from_convergence(resident, stored, iterations=0)
    compare(
        f"convergence to shear, {maps} maps",
        lambda: jl.shear_from_convergence(resident, sky, iterations=0),
        rivals,
        budget_s=60,
    )


def transform_rows(nside=32):
    sky, rng = jl.Sphere(nside), np.random.default_rng(1)
    pixels = rng.normal(size=12 * nside**2) + 1j * rng.normal(size=12 * nside**2)
    print(f"\nSphere({nside}), one map")
    for spin, x in ((0, pixels.real), (2, pixels)):
        alm = reference.map_to_alm(x, nside, sky.lmax, spin)
        compare(
            f"map_to_alm, spin {spin}",
            lambda x=x, spin=spin: jl.map_to_alm(x, sky, spin, iterations=0),
            {"NumPy": lambda x=x, spin=spin: reference.map_to_alm(x, nside, sky.lmax, spin)},
        )
        compare(
            f"alm_to_map, spin {spin}",
            lambda a=alm, spin=spin: jl.alm_to_map(a, sky, spin),
            {"NumPy": lambda a=alm, spin=spin: reference.alm_to_map(a, nside, sky.lmax, spin)},
        )


def patch_rows(shape):
    patch, rng = jl.Patch(shape, 6.0), np.random.default_rng(2)
    kappa = rng.standard_normal((32, *shape), np.float32)
    gamma, mask = reference.patch_shear(kappa).astype(np.complex64), rng.random(shape) > 0.2
    widths = (12.2, 6.1, 3.1)
    print(f"\nPatch({shape}), 32 maps")
    compare(
        "convergence to shear",
        lambda: jl.shear_from_convergence(kappa, patch),
        {"NumPy": lambda: reference.patch_shear(kappa)},
    )
    compare(
        "Kaiser-Squires",
        lambda: jl.convergence_from_shear(gamma, patch),
        {"NumPy": lambda: reference.patch_convergence(gamma)},
    )
    for title, weights in (("smoothing", None), ("masked smoothing", mask)):
        compare(
            title,
            lambda w=weights: jl.smooth(gamma, patch, widths, w),
            {"NumPy": lambda w=weights: reference.patch_smooth(gamma, 6.0, widths, w)},
        )


def main():
    for nside, maps in ((256, 16), (256, 1), (512, 16), (96, 7), (32, 3)):
        sphere_rows(nside, maps)
    transform_rows()
    patch_rows((128, 128))
    patch_rows((100, 176))


if __name__ == "__main__":
    main()
