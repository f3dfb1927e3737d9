"""Moments and scattering in NumPy and healpy, for one sample and on every pixel."""

from itertools import combinations_with_replacement

import healpy as hp
import numpy as np

from benchmarks.reference.harmonic import patch_convergence, patch_smooth, shear_factor


def weigh(maps, weights):
    """The weighted maps `(bin, *pixels)`, and the pixels that every bin observes."""
    weights = np.broadcast_to(1.0 if weights is None else weights, maps.shape).astype(float)
    weights = np.array([w / w[w > 0].mean() for w in weights])
    return np.where(weights > 0, maps, 0) * weights, (weights > 0).all(0)


def flat_convergence(maps):
    return patch_convergence(maps).real if np.iscomplexobj(maps) else maps


def sphere_modes(maps, lmax):
    """The convergence's coefficients, with no iterations."""
    if not np.iscomplexobj(maps):
        return [hp.map2alm(kappa, lmax, iter=0) for kappa in maps]
    factor = shear_factor(lmax)
    factor = np.where(factor > 0, factor, np.inf)
    return [hp.map2alm_spin([g.real, g.imag], 2, lmax)[0] / factor for g in maps]


def moments(fields):
    """The vector of moments of `(bin, scale, observed pixel)`."""
    pairs = [a * b for a, b in combinations_with_replacement(fields, 2)]
    parts = [
        abs(fields).mean(-1),
        [pair.mean(-1) for pair in pairs],
        [(a * b * c).mean(-1) for a, b, c in combinations_with_replacement(fields, 3)],
        np.square(fields**2).mean(-1),
        [(pair[:-1] * field[1:]).mean(-1) for pair in pairs for field in fields],
    ]
    return np.concatenate([np.ravel(part) for part in parts])


def patch_moments(maps, pixel_arcmin, scales_arcmin, weights=None):
    maps, seen = weigh(maps, weights)
    kappa = flat_convergence(maps)
    fields = [patch_smooth(kappa, pixel_arcmin, [scale]).real[:, seen] for scale in scales_arcmin]
    return moments(np.stack(fields, 1))


def sphere_moments(maps, lmax, scales_arcmin, weights=None):
    maps, seen = weigh(maps, weights)
    nside, sigmas = hp.get_nside(seen), np.radians(scales_arcmin) / 60
    fields = [
        [hp.alm2map(hp.smoothalm(alm, sigma=s, inplace=False), nside)[seen] for s in sigmas]
        for alm in sphere_modes(maps, lmax)
    ]
    return moments(np.array(fields))
