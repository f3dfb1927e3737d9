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


def morlet(shape, scale, angle, slant=1):
    """The wavelet in real space, wrapped round a periodic patch, with its peak at [0, 0]."""
    y, x = (np.arange(-3 * n, 3 * n) / 2**scale for n in shape)
    place = (x[None] + 1j * y[:, None]) * np.exp(-1j * angle)
    envelope = np.exp(-(place.real**2 + (slant * place.imag) ** 2) / (2 * 0.8**2))
    wave = np.exp(0.75j * np.pi * place.real)
    wavelet = envelope * (wave - np.average(wave, weights=envelope))
    area = 2 * np.pi * (0.8 * 2**scale) ** 2 / slant
    return wavelet.reshape(6, shape[0], 6, shape[1]).sum((0, 2)) / area


def morlets(shape, scales, orientations=4):
    """`(scale, orientation, ny, nx)`."""
    angles, slant = np.pi * np.arange(orientations) / orientations, min(1, 4 / orientations)
    return np.array([[morlet(shape, j, angle, slant) for angle in angles] for j in range(scales)])


def needlets(lmax, scales):
    """`(scale, ell)`."""
    ratio = np.outer(2 ** np.arange(1, scales + 1), np.maximum(np.arange(lmax + 1), 1e-9)) / lmax
    return np.where((ratio > 0.5) & (ratio < 2), np.cos(np.pi / 2 * np.log2(ratio)), 0)


def scattering(modes, seen, scales, analyse, convolve):
    """S1 and S2 of each bin's modes; `convolve(modes, j)` gives a map for each orientation."""
    s1, s2 = [], []
    for field in modes:
        for j1 in range(scales):
            moduli = abs(convolve(field, j1))
            s1.append(moduli[:, seen].mean())
            inner = [analyse(np.where(seen, u - u[seen].mean(), 0)) for u in moduli]
            for j2 in range(j1 + 1, scales):
                s2.append(np.mean([abs(convolve(u, j2))[:, seen] for u in inner]))
    return np.array(s1 + s2)


def patch_scattering(maps, wavelets, weights=None):
    maps, seen = weigh(maps, weights)
    modes, transfer = np.fft.fft2(flat_convergence(maps)), np.fft.fft2(wavelets)
    return scattering(
        modes, seen, len(wavelets), np.fft.fft2, lambda x, j: np.fft.ifft2(x * transfer[j])
    )


def sphere_scattering(maps, lmax, scales, weights=None):
    maps, seen = weigh(maps, weights)
    nside, windows = hp.get_nside(seen), needlets(lmax, scales)
    return scattering(
        sphere_modes(maps, lmax),
        seen,
        scales,
        lambda x: hp.map2alm(x, lmax, iter=0),
        lambda alm, j: hp.alm2map(hp.almxfl(alm, windows[j]), nside)[None],
    )
