"""One-point moments of convergence maps under top hats, with jackknife errors."""

import healpy as hp
import numpy as np
from scipy.special import j1

import jaxlens as jl

NAMES = ["1000 rms", "S3", "skewness", "kurtosis"]
#: The radius of the top hat in arcmin, and the lowest multipole. The run is valid from 40.
LARGE_SCALES = [(30, 2), (60, 2), (30, 40), (60, 40)]


def top_hat(ell, radius_arcmin):
    x = np.maximum(np.asarray(ell, float) * np.radians(radius_arcmin / 60), 1e-9)
    return 2 * j1(x) / x


def cumulants(kappa):
    """The second to fourth cumulants about zero over the last axis, along a new one."""
    kappa = np.asarray(kappa, float)
    square = kappa * kappa
    two, three, four = square.mean(-1), (square * kappa).mean(-1), (square * square).mean(-1)
    return np.stack([two, three, four - 3 * two**2], -1)


def moments(values):
    """The statistics of `NAMES`, from `cumulants`."""
    two, three, four = np.moveaxis(values, -1, 0)
    return np.stack([1000 * two**0.5, three / two**2, three / two**1.5, four / two**2], -1)


def jackknife(means):
    """The `moments` of the mean cumulants of parts along the first axis, and their errors."""
    others = moments((means.sum(0) - means) / (len(means) - 1))
    return moments(means.mean(0)), others.std(0) * np.sqrt(len(means) - 1)


def large_scales(kappa, geometry, band_limit):
    """`(source, scale, pixel)`, for maps `(source, *pixels)`."""
    ell = np.asarray(geometry.ell)
    filters = [top_hat(ell, r) * (ell >= low) * (ell <= band_limit) for r, low in LARGE_SCALES]
    modes = np.asarray(jl.map_to_alm(kappa, geometry))[:, None] * np.float32(filters)
    return np.asarray(jl.alm_to_map(modes, geometry)).reshape(*modes.shape[:2], -1)


def sphere_moments(shells, sources, sky, band_limit):
    """The `jackknife` of a run's `large_scales`, over 48 regions of the sky."""
    kappa = jl.born_convergence(shells.cosmology, shells.delta, shells.z_edges, sources)
    nested = large_scales(kappa, sky, band_limit)[
        ..., hp.nest2ring(sky.nside, np.arange(kappa.shape[1]))
    ]
    return jackknife(cumulants(np.split(nested, 48, -1)))
