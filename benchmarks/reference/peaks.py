"""Peak counts the plain way, with healpy on the sphere and SciPy on a patch."""

import functools

import healpy as hp
import numpy as np
from scipy import fft, ndimage, special


def histograms(heights, edges):
    """Count nested lists `[pair][radius]` of heights into half-open bins."""
    edges = np.broadcast_to(edges, (len(heights), len(heights[0]), np.shape(edges)[-1]))
    return np.array(
        [
            [np.diff(np.searchsorted(np.sort(h), e)) for h, e in zip(*pair, strict=True)]
            for pair in zip(heights, edges, strict=True)
        ]
    )


def sphere_top_hat(lmax, radius_arcmin):
    """Eq. 17 of arXiv:2403.02314."""
    x, ell = np.cos(np.radians(radius_arcmin / 60)), np.arange(lmax + 1)
    below, above = special.eval_legendre(ell - 1, x), special.eval_legendre(ell + 1, x)
    return (below - above) / ((2 * ell + 1) * (1 - x))


def sphere_neighbours(mask):
    """The observed pixels with no masked neighbour, and their neighbours; -1 for none."""
    pixels = np.flatnonzero(mask)
    around = hp.get_all_neighbours(hp.get_nside(mask), pixels)
    inside = np.append(mask, True)[around].all(0)
    return pixels[inside], around[:, inside]


def sphere_heights(maps, mask, radii_arcmin, lmax, neighbours):
    """The peaks' heights `[pair][radius]` from shear or convergence, with no iterations."""
    nside, (pixels, around), ell = hp.get_nside(mask), neighbours, np.arange(lmax + 1)
    if np.iscomplexobj(maps):
        means, gamma = np.zeros(len(maps)), np.where(mask, maps, 0).astype(complex)
        factor = np.sqrt(ell * (ell + 1) / np.maximum((ell + 2) * (ell - 1), 1))
        modes = [hp.almxfl(hp.map2alm_spin([g.real, g.imag], 2, lmax)[0], factor) for g in gamma]
    else:
        means = maps[:, mask].mean(1)
        kappa = np.where(mask, maps - means[:, None], 0)
        modes = [hp.map2alm(k, lmax, iter=0) for k in kappa]
    windows = [sphere_top_hat(lmax, radius) for radius in radii_arcmin]

    def peaks(alm):
        values = np.append(hp.alm2map(alm, nside), -np.inf)
        centre = values[pixels]
        return centre[centre > values[around].max(0)]

    return [
        [peaks(hp.almxfl(alm, window)) + mean for window in windows]
        for alm, mean in _pairs(modes, means)
    ]


def patch_heights(maps, pixel_arcmin, radii_arcmin, mask=None, padded_shape=None):
    """The same on a patch, at the maps' precision: periodic, or masked and then padded."""
    seen, real = np.ones(maps.shape[1:], bool) if mask is None else mask, maps.real.dtype
    means = np.zeros(len(maps), real) if np.iscomplexobj(maps) else maps[:, seen].mean(1)
    maps = np.where(seen, maps - means[:, None, None], 0)
    if mask is not None:
        widths = [(0, n - m) for n, m in zip(padded_shape, mask.shape, strict=True)]
        seen, maps = np.pad(seen, widths), np.pad(maps, [(0, 0), *widths])
    turn, windows = _patch_filters(seen.shape, pixel_arcmin, tuple(radii_arcmin), real)
    if np.iscomplexobj(maps):
        maps = fft.ifft2(fft.fft2(maps, workers=-1) * turn, workers=-1).real
    centre = [round(place.mean()) for place in np.nonzero(seen)]
    maps, seen = (np.roll(x, np.negative(centre), (-2, -1)) for x in (maps, seen))
    scale = float(np.radians(pixel_arcmin / 60) / np.sqrt(seen.size))
    inside = ndimage.minimum_filter(seen, 3, mode="wrap")
    ring = np.arange(9).reshape(3, 3) != 4

    def peaks(modes):
        values = fft.irfft2(modes, seen.shape, workers=-1)
        highest = ndimage.maximum_filter(values, footprint=ring, mode="wrap")
        return values[inside & (values > highest)]

    return [
        [heights + mean for heights in map(peaks, modes / scale * windows)]
        for modes, mean in _pairs(fft.rfft2(maps, workers=-1) * scale, means)
    ]


@functools.cache
def _patch_filters(shape, pixel_arcmin, radii_arcmin, real):
    """The Kaiser-Squires phases on the Fourier plane, and the top-hats on half of it."""
    ky, kx = np.meshgrid(*(2 * np.pi * fft.fftfreq(n) for n in shape), indexing="ij")
    turn = np.exp(-2j * np.arctan2(ky, kx)) * (np.hypot(kx, ky) > 0)
    k = np.hypot(kx, ky)[:, : shape[1] // 2 + 1] / pixel_arcmin
    phases = np.maximum(np.multiply.outer(radii_arcmin, k), 1e-30)
    windows = 2 * special.j1(phases) / phases
    return turn.astype(np.promote_types(real, np.complex64)), windows.astype(real)


def _pairs(modes, means):
    """Each bin's modes and mean, and those of the cross maps of eq. 18."""
    for i, j in zip(*np.triu_indices(len(modes)), strict=True):
        yield (modes[i], means[i]) if i == j else (modes[i] * modes[j], 0)
