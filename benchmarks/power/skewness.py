"""Are the lognormal mocks more non-Gaussian than N-body shells?

Usage: python -m benchmarks.power.skewness, with JAXLENS_TEST_DATA naming the outside data.

Each row compares moments of the noise-free Born convergence, for one cosmology, source,
window, band limit and top hat. Skewness is <k^3> / <k^2>^1.5, S3 is <k^3> / <k^2>^2, and
kurtosis is <k^4> / <k^2>^2 - 3.
"""

import itertools
import os
from pathlib import Path

import jax
import numpy as np

import jaxlens as jl
from benchmarks.reference.skewness import (
    LARGE_SCALES,
    NAMES,
    cumulants,
    jackknife,
    large_scales,
    moments,
    sphere_moments,
    top_hat,
)
from jaxlens.analyses.csst.mocks import Mocks
from jaxlens.analyses.csst.sizes import SIZES
from jaxlens.analyses.lightcone import shell_edges

KEY = jax.random.key(0)
DEPTH = 3.6
RADII = [0, 5, 10, 20]
PATCHES = {
    "12' pixels, 8 shells": (jl.Patch((192, 192), 12.0), shell_edges(8, DEPTH), 100),
    "6' pixels, 12 shells": (jl.Patch((256, 256), 6.0), shell_edges(12, DEPTH), 100),
}
#: The fiducial model of "Mocking the Weak Lensing universe: the LensTools python computing
#: package" (arXiv:1606.01903).
LENSTOOLS = {"Omega_m": 0.26, "sigma8": 0.8, "h": 0.7, "Omega_b": 0.046, "n_s": 0.96}


def mock_convergence(cosmo, z_edges, geometry, sources, count, window=None):
    """`(draw, source, *pixels)`."""
    model = jl.lognormal_model(cosmo, z_edges, geometry, window=window)
    shells = (jl.draw_lognormal(key, model, geometry) for key in jax.random.split(KEY, count))
    return np.stack([jl.born_convergence(cosmo, delta, z_edges, sources) for delta in shells])


def compare_sphere(shells, sources, patches):
    """The moments `(source, scale, 4)` and their errors, of the run and of each kind of mock."""
    cosmo, sky = shells.cosmology, jl.Sphere(shells.nside, spins=(0,))
    recipe = Mocks(SIZES["quick"], shells)
    results = {"N-body": sphere_moments(shells, sources, sky, recipe.band_limit)}
    kinds = {
        "sphere, 12 shells": (sky, shell_edges(12, float(shells.z_edges[-1])), 6),
        "CSST recipe, like the run": (recipe.field, recipe.z_edges, 100),
    }
    for name, (geometry, z_edges, count) in (kinds | patches).items():
        window = jl.healpix_window(shells.nside, geometry.spectrum_ell)
        kappa = mock_convergence(cosmo, z_edges, geometry, sources, count, window)
        each = [cumulants(large_scales(k, geometry, recipe.band_limit)) for k in kappa]
        results[name] = jackknife(np.stack(each))
    return results


def small_scales(fields, side, pixel_arcmin):
    """The `cumulants` `(..., radius, 3)` of square fields on `side` pixels, without their mean.

    Finer fields keep only the modes of those pixels, as the mocks do. A radius of 0 is the
    mean over a pixel, which is how a survey would map them.
    """
    fine = fields.shape[-1]
    rows = np.fft.fftfreq(side, 1 / side).round().astype(int)
    modes = np.fft.rfft2(fields)[..., rows, : side // 2 + 1] * (side / fine) ** 2
    ell = np.asarray(jl.Patch((side, side), pixel_arcmin).ell).reshape(side, -1)
    share = np.repeat(np.eye(side), fine, 1).reshape(side, fine, side).sum(-1) / fine
    maps = [
        np.fft.irfft2(modes * top_hat(ell, r), (side, side)) if r else share @ fields @ share.T
        for r in RADII
    ]
    maps = np.stack(maps, -3).reshape(*fields.shape[:-2], len(RADII), -1)
    return cumulants(maps - maps.mean(-1, keepdims=True))


def compare_planes(planes, sources, pixel_arcmin, shell_counts, draws):
    """The moments `(source, radius, 4)` of the planes, their errors, and those of each mock.

    Every plane shows the same slab of one box, from a greater distance, so their sum is not a
    lightcone. The cumulants of the planes are added instead, as for independent ones. The
    sample is then one slab, and its error is the fractional scatter of a lognormal one, half
    way to the source. The second result checks sigma8: the redshift of those planes and of the
    last, their rms at 5 arcmin over that of the lognormal slabs, and its scatter.
    """
    cosmo, chi = jl.Cosmology(**LENSTOOLS), planes["chi_mpc_h"]
    side_arcmin = 60 * float(planes["side_deg"])
    side = int(side_arcmin // pixel_arcmin)
    kept = round(side * pixel_arcmin / side_arcmin * planes["sigma"].shape[-1])
    field = jl.Patch((4 * side,) * 2, pixel_arcmin)

    def crops(maps):
        """The cumulants `(draw, crop, map, radius, 3)` of sixteen crops of each draw."""
        cut = maps.reshape(len(maps), -1, 4, side, 4, side).transpose(0, 2, 4, 1, 3, 5)
        return small_scales(cut.reshape(len(maps), 16, -1, side, side), side, pixel_arcmin)

    results = {}
    for count in shell_counts:
        mocks = mock_convergence(cosmo, shell_edges(count, DEPTH), field, sources, draws)
        results[f"{count} shells"] = jackknife(crops(mocks).mean(1))
    expected = results[f"{count} shells"][0]

    chi_source = np.asarray(jl.comoving_distance(cosmo, sources))[:, None]
    each = small_scales(planes["sigma"][:, :kept, :kept], side, pixel_arcmin)
    weights = np.maximum(1 - chi / chi_source, 0)[..., None] ** np.arange(2, 5)
    nbody = moments(np.einsum("spn,prn->srn", weights, each))

    chosen = np.append(abs(chi - chi_source / 2).argmin(1), len(chi) - 1)
    z_edges = jl.redshift_at_distance(cosmo, np.add.outer(chi[chosen], [-40, 40]).ravel())
    delta = jl.draw_lognormal(KEY, jl.lognormal_model(cosmo, z_edges, field), field, (draws,))
    slabs = crops(np.asarray(delta)[::2].swapaxes(0, 1))
    low, high = np.percentile(moments(slabs), [16, 84], axis=(0, 1))
    typical = moments(slabs.mean((0, 1)))
    dilution = abs(expected / typical[:-1])
    dilution[..., 3] = dilution[..., 2] ** 2  # The kurtosis itself passes through zero.
    errors = dilution * (high - low)[:-1] / 2

    per_delta = 1.5 * cosmo.Omega_m / 2997.92458**2 * chi * (1 + planes["z"]) * 80
    rms = moments(each)[chosen, 1, 0] / np.asarray(per_delta)[chosen]
    amplitudes = np.stack([rms, (high - low)[:, 1, 0] / 2]) / typical[:, 1, 0]
    return {"N-body": (nbody, errors)} | results, zip(planes["z"][chosen], *amplitudes, strict=True)


def show(results, sources, scales):
    for (i, z), (j, scale) in itertools.product(enumerate(sources), enumerate(scales)):
        print(f"{f'z = {z}, {scale}':<34}" + "".join(f"{name:>18}" for name in NAMES))
        for name, (value, error) in results.items():
            cells = (f"{v:.3g} +- {e:.2g}" for v, e in zip(value[i, j], error[i, j], strict=True))
            print(f"  {name:<32}" + "".join(f"{cell:>18}" for cell in cells))


def report_planes(planes):
    for pixel in (12.0, 6.0):
        print(f"\nLensTools: one slab in fields of 3.5 degrees, on pixels of {pixel:g} arcmin.")
        results, amplitudes = compare_planes(planes, [1.0, 2.0], pixel, [8, 12], 40)
        show(results, [1.0, 2.0], [f"{radius}'" if radius else "a pixel" for radius in RADII])
        for z, ratio, scatter in amplitudes:
            print(f"rms of the plane at z = {z:.2f}: {ratio:.2f} +- {scatter:.2f} of sigma8 = 0.8")


def main():
    data = Path(os.environ["JAXLENS_TEST_DATA"])
    print("pkdgrav3: the whole sky, with the window of nside 128 and ell <= 192.")
    print("Errors are by jackknife. The box repeats, so those of the run are lower limits.")
    results = compare_sphere(jl.io.read_shells(data / "nbody" / "run_a"), [0.5, 1.0], PATCHES)
    show(results, [0.5, 1.0], [f"{radius}', ell >= {low}" for radius, low in LARGE_SCALES])

    report_planes(np.load(data / "lenstools" / "lens_planes_256.npz"))


if __name__ == "__main__":
    main()
