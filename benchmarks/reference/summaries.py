"""Principal components and correlation functions, the plain way."""

import numpy as np


def pca_denoise(gamma, n_components=2, mask=None):
    """Truncate the singular value decomposition of `(slice, *pixels)`."""
    used = np.ones(gamma.shape[1:], bool) if mask is None else np.asarray(mask) != 0
    data = gamma[:, used].astype(complex)
    u, s, vt = np.linalg.svd(np.hstack([data.real, data.imag]), full_matrices=False)
    g1, g2 = np.hsplit(u[:, :n_components] * s[:n_components] @ vt[:n_components], 2)
    result = np.zeros(gamma.shape, complex)
    result[:, used] = g1 + 1j * g2
    return result


def shear_correlation(gamma, pixel_arcmin, edges_arcmin, weights=None):
    """Sum over pixel pairs, lag by lag: xi+, xi-, weight and separation, `(4, pair, angle)`."""
    bins, ny, nx = gamma.shape
    w = np.broadcast_to(1.0 if weights is None else weights, gamma.shape).astype(float)
    g = np.where(w > 0, gamma, 0) * w
    sums = np.zeros((4, bins, bins, len(edges_arcmin) - 1))
    for dy in range(1 - ny, ny):
        for dx in range(1 - nx, nx):
            separation = pixel_arcmin * np.hypot(dx, dy)
            if separation == 0 or not edges_arcmin[0] <= separation < edges_arcmin[-1]:
                continue
            here = np.s_[:, max(0, -dy) : ny - max(0, dy), max(0, -dx) : nx - max(0, dx)]
            there = np.s_[:, max(0, dy) : ny - max(0, -dy), max(0, dx) : nx - max(0, -dx)]
            turn = -np.exp(-2j * np.arctan2(dy, dx))
            a, b = ((g[part] * turn).reshape(bins, -1) for part in (here, there))
            tt, xx = a.real @ b.real.T, a.imag @ b.imag.T
            ww = w[here].reshape(bins, -1) @ w[there].reshape(bins, -1).T
            slot = np.searchsorted(edges_arcmin, separation, side="right") - 1
            sums[..., slot] += tt + xx, tt - xx, ww, ww * separation
    first, second = np.triu_indices(bins)
    plus, minus, weight, separation = sums[:, first, second]
    norm = np.where(weight > 0, weight, 1)
    distinct = weight / np.where(first == second, 2, 1)[:, None]
    return np.stack([plus / norm, minus / norm, distinct, separation / norm])


def treecorr_correlation(treecorr, gamma, pixel_arcmin, edges_arcmin, weights=None, **options):
    """The same four arrays from TreeCorr, for logarithmically spaced edges."""
    w = np.broadcast_to(1.0 if weights is None else weights, gamma.shape).astype(float)
    y, x = np.indices(gamma.shape[1:]) * pixel_arcmin
    catalogues = [
        treecorr.Catalog(x=x[v > 0], y=y[v > 0], g1=g[v > 0].real, g2=g[v > 0].imag, w=v[v > 0])
        for g, v in zip(gamma, w, strict=True)
    ]
    # Just below the edges, so that rounding cannot move the pairs that lie on them.
    lo, hi = np.array([edges_arcmin[0], edges_arcmin[-1]]) * (1 - 1e-9)
    rows = []
    for a, b in zip(*np.triu_indices(len(gamma)), strict=True):
        gg = treecorr.GGCorrelation(min_sep=lo, max_sep=hi, nbins=len(edges_arcmin) - 1, **options)
        gg.process(catalogues[a], None if a == b else catalogues[b])
        rows.append([gg.xip, gg.xim, gg.weight, gg.meanr])
    return np.swapaxes(rows, 0, 1)


def denoise_shear(gamma, pixel_arcmin, sigma_arcmin, bins=4, n_components=2, reduction=2):
    """Smooth, denoise and average one unmasked, periodic block `(slice, ny, nx)`."""
    ky, kx = (2 * np.pi * np.fft.fftfreq(n, pixel_arcmin) for n in gamma.shape[1:])
    transfer = np.mean([np.exp(-0.5 * (s * np.hypot.outer(ky, kx)) ** 2) for s in sigma_arcmin], 0)
    maps = np.fft.ifft2(np.fft.fft2(gamma) * transfer)
    if n_components is not None:
        maps = np.concatenate([pca_denoise(part, n_components) for part in np.split(maps, bins)])
    return maps.reshape(-1, reduction, *gamma.shape[1:]).mean(1)
