"""Pseudo-Cl of shear by NumPy and healpy, and by NaMaster.

Spectra are `(component, pair, band)`, with the components EE, EB, BE and BB.
"""

from itertools import combinations_with_replacement, pairwise, product

import healpy as hp
import numpy as np

from benchmarks.reference import harmonic


def seeded_shear(nside, bins):
    """Correlated bins with DES-like signal, up to 3 nside - 1, and shape noise."""
    rng, lmax = np.random.default_rng(0), 3 * nside - 1
    ell = hp.Alm.getlm(lmax)[0]
    e_mode = rng.normal(size=(ell.size, 2)) @ [1, 1j] * np.sqrt(2e-8 / (1 + ell / 15) ** 1.2)
    g1, g2 = hp.alm2map_spin([e_mode, 0 * e_mode], nside, 2, lmax)
    noise = rng.normal(size=(bins, g1.size, 2)) @ [1, 1j] * np.sqrt(4e-9 / hp.nside2pixarea(nside))
    return np.linspace(1, 0.4, bins)[:, None] * (g1 + 1j * g2) + noise


def _all_pairs(fields, spectrum):
    pairs = combinations_with_replacement(fields, 2)
    return np.array([[spectrum(*x) for x in product(*pair)] for pair in pairs]).swapaxes(0, 1)


def _band_means(edges, lmax):
    ell = np.arange(lmax + 1)
    inside = np.array([(lo <= ell) & (ell < hi) for lo, hi in pairwise(edges)])
    return inside / inside.sum(1, keepdims=True)


def sphere_band_powers(masked, lmax, edges, iterations=0):
    """The coupled band powers of masked shear `(bin, npix)`."""
    alm = [hp.map2alm([0 * g.real, g.real, g.imag], lmax, iter=iterations)[1:] for g in masked]
    return _all_pairs(alm, hp.alm2cl) @ _band_means(edges, lmax).T


def patch_band_powers(masked, pixel_arcmin, edges):
    """The same for `(bin, ny, nx)`."""
    side, kappa = np.radians(pixel_arcmin / 60), harmonic.patch_convergence(masked)
    ell = np.hypot.outer(*(2 * np.pi * np.fft.fftfreq(n, side) for n in masked.shape[1:]))
    bands = [(lo <= ell) & (ell < hi) for lo, hi in pairwise(edges)]

    def spectrum(a, b):
        power = (a * b.conj()).real * side**2
        return [power[band].mean() for band in bands]

    return _all_pairs(np.fft.fft2(np.stack([kappa.real, kappa.imag], 1), norm="ortho"), spectrum)


def sphere_coupling(mask, lmax, edges):
    """The binned coupling `(component x band, component x band)` of one mask."""
    power = hp.anafast(mask, lmax=4 * hp.get_nside(mask), iter=0)
    x, weights = np.polynomial.legendre.leggauss(power.size // 2 + lmax + 1)
    xi = np.polynomial.legendre.legval(x, power * (2 * np.arange(power.size) + 1) / (4 * np.pi))
    ell, mean = np.arange(2, lmax + 1), _band_means(edges, lmax)[:, 2:]
    sums = []
    for m in (-2, 2):
        y = harmonic.spin_harmonic(2, ell, m, np.arccos(x))
        d = y * np.sqrt(4 * np.pi / (2 * ell[:, None] + 1))
        matrix = (d * xi * weights) @ d.T * (ell + 0.5)
        sums.append(mean @ matrix @ (mean > 0).T)
    swap = np.diag([1, -1, -1, 1])[::-1]
    return (np.kron(np.eye(4), sums[0] + sums[1]) + np.kron(swap, sums[0] - sums[1])) / 2


def decouple(coupled, coupling):
    rows = coupled.swapaxes(0, 1)
    solved = np.linalg.solve(coupling, rows.reshape(len(rows), -1).T)
    return solved.T.reshape(rows.shape).swapaxes(0, 1)


def namaster_workspace(nmt, mask, lmax, edges, **options):
    field = nmt.NmtField(mask, None, spin=2, lmax=lmax, **options)
    ell = np.arange(lmax + 1)
    band = np.where(ell < edges[-1], np.searchsorted(edges, ell, side="right") - 1, -1)
    return nmt.NmtWorkspace.from_fields(field, field, nmt.NmtBin(bpws=band, ells=ell, lmax=lmax))


def namaster_pseudo_cl(nmt, workspace, gamma, mask, lmax, iterations):
    options = {"lmax": lmax, "n_iter": iterations, "lite": True}
    fields = [nmt.NmtField(mask, [g.real, g.imag], **options) for g in gamma]
    pairs = combinations_with_replacement(fields, 2)
    return np.stack([workspace.decouple_cell(nmt.compute_coupled_cell(*x)) for x in pairs], 1)
