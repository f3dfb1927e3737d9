"""Rotating and degrading maps, and shear on latitude-longitude grids, by direct means."""

import healpy as hp
import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.reference.harmonic import spin_harmonic


def rotate_alm(alm, lmax, matrix):
    """Apply exp(-i angle axis . J) to each degree, by diagonalising the generator."""
    x, y, z = Rotation.from_matrix(matrix).as_rotvec()
    result = np.zeros_like(alm, complex)
    for ell in range(lmax + 1):
        m = np.arange(-ell, ell + 1)
        raising = np.diag(np.sqrt((ell - m) * (ell + m + 1))[:-1], -1) * (x - 1j * y) / 2
        values, vectors = np.linalg.eigh(raising + raising.conj().T + np.diag(z * m))
        index = hp.Alm.getidx(lmax, ell, abs(m))
        both = np.where(m < 0, (-1.0) ** m * alm[..., index].conj(), alm[..., index])
        turned = (both @ vectors.conj() * np.exp(-1j * values)) @ vectors.T
        result[..., index[ell:]] = turned[..., ell:]
    return result


def frame(theta, phi):
    """The unit vectors outward, south and east."""
    cos, sin = np.cos(theta), np.sin(theta)
    return (
        np.stack([sin * np.cos(phi), sin * np.sin(phi), cos], -1),
        np.stack([cos * np.cos(phi), cos * np.sin(phi), -sin], -1),
        np.stack([-np.sin(phi), np.cos(phi), 0 * phi], -1),
    )


def degrade(maps, new_nside, weights):
    """The weighted mean of each pixel's children; shear moves along great circles."""
    nside = hp.npix2nside(maps.shape[-1])
    theta, phi = hp.pix2ang(nside, np.arange(maps.shape[-1]))
    parent = hp.ang2pix(new_nside, theta, phi)
    if np.iscomplexobj(maps):
        here, south, _ = frame(theta, phi)
        there, new_south, new_east = frame(*hp.pix2ang(new_nside, parent))
        south -= (here + there) * (np.vecdot(south, there) / (1 + np.vecdot(here, there)))[:, None]
        maps = maps * (np.vecdot(south, new_south) + 1j * np.vecdot(south, new_east)) ** 2
    children = np.argsort(parent, kind="stable").reshape(12 * new_nside**2, -1)
    total = weights[..., children].sum(-1)
    return (maps * weights)[..., children].sum(-1) / np.where(total > 0, total, 1)


def grid_map(alm, lmax, theta, phi, spin=0):
    """One map `(theta, phi)` from `(nalm,)`, or shear from E and B, `(2, nalm)`."""
    rings = []
    for m in range(-lmax, lmax + 1):
        ell = np.arange(max(abs(m), spin), lmax + 1)
        a = alm[..., hp.Alm.getidx(lmax, ell, abs(m))]
        a = a if m >= 0 else (-1) ** -m * a.conj()
        rings.append((-(a[0] + 1j * a[1]) if spin else a) @ spin_harmonic(spin, ell, m, theta))
    total = np.transpose(rings) @ np.exp(1j * np.outer(np.arange(-lmax, lmax + 1), phi))
    return total if spin else total.real


def random_alm(lmax, seed=0):
    """T, E and B of real fields with white spectra."""
    ell, m = hp.Alm.getlm(lmax)
    real, imaginary = np.random.default_rng(seed).normal(size=(2, 3, ell.size))
    return (real + 1j * imaginary * (m > 0)) * (ell >= np.array([[0], [2], [2]]))
