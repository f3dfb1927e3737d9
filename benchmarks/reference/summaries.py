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
    return _treecorr_pairs(treecorr, catalogues, edges_arcmin, options)


def treecorr_on_sphere(treecorr, gamma, edges_arcmin, weights, **options):
    """The same from RING maps `(bin, npix)`. TreeCorr's axes point west and north."""
    import healpy

    w = np.broadcast_to(weights, gamma.shape).astype(float)
    nside, catalogues = healpy.npix2nside(gamma.shape[1]), []
    for g, v in zip(gamma, w, strict=True):
        seen = np.flatnonzero(v)
        ra, dec = healpy.pix2ang(nside, seen, lonlat=True)
        columns = {"g1": -g[seen].real, "g2": g[seen].imag, "w": v[seen]}
        catalogues.append(
            treecorr.Catalog(ra=ra, dec=dec, ra_units="deg", dec_units="deg", **columns)
        )
    return _treecorr_pairs(treecorr, catalogues, edges_arcmin, {"sep_units": "arcmin", **options})


def _treecorr_pairs(treecorr, catalogues, edges_arcmin, options):
    # Just below the edges, so that rounding cannot move the pairs that lie on them.
    lo, hi = np.array([edges_arcmin[0], edges_arcmin[-1]]) * (1 - 1e-9)
    rows = []
    for a, b in zip(*np.triu_indices(len(catalogues)), strict=True):
        gg = treecorr.GGCorrelation(min_sep=lo, max_sep=hi, nbins=len(edges_arcmin) - 1, **options)
        gg.process(catalogues[a], None if a == b else catalogues[b])
        rows.append([gg.xip, gg.xim, gg.weight, gg.meanr])
    return np.swapaxes(rows, 0, 1)


def band_limited_shear(rng, nside, lmax, slope=-1.2):
    """A Gaussian E-mode shear map with C_ell proportional to ell**slope, and an rms of 0.01."""
    import healpy

    ell = np.maximum(healpy.Alm.getlm(lmax)[0], 1)
    alm = rng.normal(size=(ell.size, 2)) @ [1, 1j] * ell ** (slope / 2)
    gamma = np.dot([1, 1j], healpy.alm2map_spin([alm, 0 * alm], nside, 2, lmax))
    return 0.01 * gamma / gamma.std()


def sphere_kernels(lmax, theta, areas):
    """Sums of d_00, d_22 and d_2-2 over a quadrature of the angular bins, `(3, angle, ell)`."""
    from scipy.special import eval_jacobi

    ell, x = np.arange(lmax + 1)[:, None], np.cos(theta)
    degree = np.maximum(ell - 2, 0)
    functions = [
        eval_jacobi(ell, 0, 0, x),
        eval_jacobi(degree, 0, 4, x) * (1 + x) ** 2 / 4,
        eval_jacobi(degree, 4, 0, x) * (1 - x) ** 2 / 4,
    ]
    return np.array([areas @ d.T for d in functions])


def healpy_correlation(gamma, weights, kernels):
    """xi+ and xi- of RING maps that share their weights, `(2, pair, angle)`, from their spectra.

    Beyond its last multipole, a kernel is the constant that removes self-pairs.
    """
    import healpy

    npix, lmax = len(weights), kernels.shape[-1] - 1
    ell, weights = np.arange(lmax + 1), weights.astype(float)

    def total(kernel, spin, spectrum, mean_square):
        modes = (2 * ell + 1) * (ell >= spin)
        beyond = -(kernel @ modes) / (npix - modes.sum())
        return kernel @ (modes * spectrum) + beyond * (4 * np.pi * mean_square - modes @ spectrum)

    maps, rows = gamma * weights, []
    alm = [healpy.map2alm_spin([g.real, g.imag], 2, lmax) for g in maps]
    weight = total(kernels[0], 0, healpy.anafast(weights, lmax=lmax, iter=0), np.mean(weights**2))
    for a, b in zip(*np.triu_indices(len(maps)), strict=True):
        ee, bb = (healpy.alm2cl(x, y) for x, y in zip(alm[a], alm[b], strict=True))
        plus = total(kernels[1], 2, ee + bb, np.vdot(maps[a], maps[b]).real / npix)
        rows.append([plus / weight, kernels[2] @ ((2 * ell + 1) * (ee - bb)) / weight])
    return np.swapaxes(rows, 0, 1)


def denoise_shear(gamma, pixel_arcmin, sigma_arcmin, bins=4, n_components=2, reduction=2):
    """Smooth, denoise and average one unmasked, periodic block `(slice, ny, nx)`."""
    ky, kx = (2 * np.pi * np.fft.fftfreq(n, pixel_arcmin) for n in gamma.shape[1:])
    transfer = np.mean([np.exp(-0.5 * (s * np.hypot.outer(ky, kx)) ** 2) for s in sigma_arcmin], 0)
    maps = np.fft.ifft2(np.fft.fft2(gamma) * transfer)
    if n_components is not None:
        maps = np.concatenate([pca_denoise(part, n_components) for part in np.split(maps, bins)])
    return maps.reshape(-1, reduction, *gamma.shape[1:]).mean(1)
