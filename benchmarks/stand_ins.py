"""Small stand-ins for a user's files: a suite of runs, and shape catalogues of a known sky.

The runs are particle counts of lognormal shells, whose edges depend on the cosmology. The
catalogues sample far finer maps than the analyses use. They have fewer galaxies than a real
survey, and rounder ones, which keeps the power of the noise.
"""

from pathlib import Path

import healpy as hp
import jax
import numpy as np

import jaxlens as jl
from benchmarks.reference import catalogues, layouts

#: The cosmology of the catalogues; S8 is 0.78.
TRUTH = {"Omega_m": 0.32, "sigma8": 0.7552, "w0": -0.85}
CENTRES_DEG = [[36.8, -3.2], [43.2, -3.2], [36.8, 3.2], [43.2, 3.2]]
#: 1 + m of each bin.
DES_GAIN = 1 + np.array([jl.des_y3_priors()[f"m_{i}"].loc for i in range(1, 5)])

_SHELLS, _PARTICLES = 14, 4000


def _edges(Omega_m):
    return np.expm1(np.linspace(0, 1, _SHELLS + 1) ** 1.2 * np.log1p(2.1 - Omega_m))


@jax.jit
def _shells(key, cosmo, z_edges, sky, window):
    return jl.lognormal_shells(key, cosmo, z_edges, sky, window=window)


def write_runs(folder, layout, count, nside, seed=0, **options):
    """A suite in one of the layouts of `layouts.write_suite`. The seed alone decides the runs."""
    rng, sky = np.random.default_rng(seed), jl.Sphere(nside, spins=(0,))
    window = jl.healpix_window(nside, sky.spectrum_ell)

    def run(number):
        Omega_m, S8, w0, h = rng.uniform([0.16, 0.55, -1.2, 0.65], [0.5, 1.0, -0.5, 0.75]).round(4)
        sigma8 = round(S8 * (0.3 / Omega_m) ** 0.5, 4)
        p = {"Omega_m": Omega_m, "sigma8": sigma8, "w0": w0, "h": h}
        key, z_edges = jax.random.fold_in(jax.random.key(seed), number), _edges(Omega_m)
        delta = np.asarray(_shells(key, jl.Cosmology(**p), z_edges, sky, window))
        return rng.poisson(_PARTICLES * np.maximum(1 + delta, 0)), z_edges, p

    return layouts.write_suite(folder, layout, map(run, range(count)), **options)


def convergence(seed, geometry, nz):
    """Born convergence of each bin, with matter as deep as the galaxies."""
    cosmo, z_edges = jl.Cosmology(**TRUTH), np.append(_edges(TRUTH["Omega_m"]), [2.3, 2.9, 3.7])
    delta = jl.lognormal_shells(jax.random.key(seed), cosmo, z_edges, geometry)
    return jl.born_convergence(cosmo, delta, z_edges, nz)


def _shapes(rng, shear, survey, area_deg2, bins, weight):
    """Add the noise that the survey would have in this area."""
    real = np.asarray(survey.density_arcmin2) * 3600 * area_deg2
    sigma = (np.asarray(survey.sigma_e) * np.sqrt(np.bincount(bins) / real))[bins]
    e = shear + sigma * rng.normal(size=(2, len(bins))) / np.sqrt(weight)
    return e + np.array([[3e-4], [-2e-4]])


def _write_nz(path, nz):
    np.savetxt(path, np.column_stack([nz.z, np.transpose(nz.weights)]), header="z, then each bin")


def write_des_survey(folder, galaxies, nside=128, seed=0):
    """`catalogue.h5` in the layout of DES Year 3, `nz.txt` and `survey.toml`, which is returned."""
    folder, rng, survey = Path(folder), np.random.default_rng(seed), jl.des_y3_survey()
    kappa = np.asarray(convergence(seed, jl.Sphere(nside, spins=(0,)), survey.nz), float)
    ell, lmax = np.arange(2 * nside + 1), 2 * nside
    factor = np.sqrt(np.maximum((ell + 2) * (ell - 1), 0) / np.maximum(ell * (ell + 1), 1))
    modes = [hp.almxfl(hp.map2alm(maps, lmax), factor) for maps in kappa]
    q_and_u = np.array([hp.alm2map_spin([e, 0 * e], 2 * nside, 2, lmax) for e in modes])

    inside = np.flatnonzero(jl.des_like_mask(2 * nside))
    fine = 256 * hp.ring2nest(2 * nside, rng.choice(inside, galaxies)) + rng.integers(
        256, size=galaxies
    )
    ra, dec = hp.pix2ang(32 * nside, fine, nest=True, lonlat=True)
    bins, weight = rng.integers(4, size=galaxies), rng.uniform(0.5, 1.5, galaxies)
    q, u = q_and_u[bins, :, hp.nest2ring(2 * nside, fine // 256)].T
    area = len(inside) * hp.nside2pixarea(2 * nside, degrees=True)
    e1, e2 = _shapes(rng, DES_GAIN[bins] * np.stack([-q, u]), survey, area, bins, weight)
    catalogues.write_des_y3(folder / "catalogue.h5", ra, dec, e1, e2, weight, bins)
    _write_nz(folder / "nz.txt", survey.nz)
    (folder / "survey.toml").write_text(
        '[survey]\nnz = "nz.txt"\nz_column = "centre"\n\n'
        '[catalogue]\nfiles = "catalogue.h5"\nlayout = "des_y3"\n'
    )
    return folder / "survey.toml"


def write_csst_survey(folder, galaxies, pixels=512, seed=0):
    """`catalogue.parquet`, with eight slices round `CENTRES_DEG`, and the other two files."""
    folder, rng, side = Path(folder), np.random.default_rng(seed), 25.6
    survey = jl.csst_survey(subsets=2, z=np.linspace(0.05, 3.65, 37))
    field = jl.Patch((pixels, pixels), 60 * side / pixels)
    gamma = np.asarray(jl.shear_from_convergence(convergence(seed, field, survey.nz), field))

    x, y = rng.uniform(-6.5, 6.5, (2, galaxies))
    x, y = (c[np.hypot(x - 2, y + 3) > 1] for c in (x, y))
    bins, weight = rng.integers(8, size=len(x)), rng.uniform(0.5, 1.5, len(x))
    row, column = ((pixels * (c / side + 0.5)).astype(int) for c in (y, x))
    # TreeCorr's first axis points west, and the patch's east.
    seen = gamma[bins, row, column].conj()
    e1, e2 = _shapes(rng, np.stack([seen.real, seen.imag]), survey, 166, bins, weight)
    catalogues.write_generic(folder / "catalogue.parquet", 40 + x, y, e1, e2, weight, bins)
    _write_nz(folder / "nz.txt", survey.nz)
    columns = "".join(f'{key} = "{name}"\n' for key, name in catalogues.GENERIC_LAYOUT.items())
    (folder / "survey.toml").write_text(
        f'[survey]\nnz = "nz.txt"\nz_column = "centre"\ncentres_deg = {CENTRES_DEG}\n\n'
        f'[catalogue]\nfiles = "catalogue.parquet"\n{columns}'
    )
    return folder / "survey.toml"
