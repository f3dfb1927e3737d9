"""Cutting, symmetries, pixel windows and catalogue binning in plain NumPy, in float64."""

import healpy as hp
import numpy as np


def basis(theta, phi):
    """The unit vectors (outward, south, east), each with its components last."""
    theta, phi = np.broadcast_arrays(theta, phi)
    sin, cos = np.sin(theta), np.cos(theta)
    return (
        np.stack([sin * np.cos(phi), sin * np.sin(phi), cos], -1),
        np.stack([cos * np.cos(phi), cos * np.sin(phi), -sin], -1),
        np.stack([-np.sin(phi), np.cos(phi), 0 * phi], -1),
    )


def patch_frames(patch, ra_deg, dec_deg):
    """Theta, phi and the angle of the x axis from south to east, at one patch's pixels."""
    centre, south, east = basis(np.radians(90 - dec_deg), np.radians(ra_deg))
    step = np.radians(patch.pixel_arcmin / 60)
    y, x = ((np.arange(n) - (n - 1) / 2) * step for n in patch.shape)
    # A ray from the antipode through the tangent plane meets the sphere again.
    ray = 2 * centre + x[None, :, None] * east - y[:, None, None] * south
    squared = (ray**2).sum(-1, keepdims=True)
    point = 4 * ray / squared - centre
    x_axis = east - 2 * ray * (ray @ east)[..., None] / squared
    theta = np.arctan2(np.hypot(point[..., 0], point[..., 1]), point[..., 2])
    phi = np.arctan2(point[..., 1], point[..., 0]) % (2 * np.pi)
    _, south, east = basis(theta, phi)
    return theta, phi, np.arctan2((x_axis * east).sum(-1), (x_axis * south).sum(-1))


def lagrange(offsets):
    """Weights that interpolate to 0 from nodes at `offsets`, along the first axis."""
    weights = np.ones(offsets.shape)
    for i, node in enumerate(offsets):
        for other in np.delete(offsets, i, axis=0):
            weights[i] *= other / (other - node)
    return weights


def cut_patches(maps, patch, ra_deg, dec_deg, order=8):
    """Cut `(map, npix)` into `(map, centre, ny, nx)`, one tap at a time.

    It takes the rings next to a pole as they are, where jaxlens resamples them.
    """
    nside, width = hp.npix2nside(maps.shape[-1]), max(2 * -(-order // 4), min(order, 4))
    pixel_theta, pixel_phi = hp.pix2ang(nside, np.arange(maps.shape[-1]))
    rings, start, length = np.unique(pixel_theta, return_index=True, return_counts=True)
    index = np.arange(len(rings))
    ring_of = np.concatenate([index[::-1], index, index[::-1]])
    nodes = np.concatenate([-rings[::-1], rings, 2 * np.pi - rings[::-1]])
    spin = 2 if np.iscomplexobj(maps) else 0
    patches = []
    for ra, dec in zip(np.ravel(ra_deg), np.ravel(dec_deg), strict=True):
        theta, phi, angle = patch_frames(patch, ra, dec)
        near = np.searchsorted(nodes, theta) + np.arange(-width // 2, width // 2)[:, None, None]
        total = 0
        for node, across in zip(near, lagrange(nodes[near] - theta), strict=True):
            ring = ring_of[node]
            spacing = 2 * np.pi / length[ring]
            beyond_pole = nodes[node] != rings[ring]
            place = (phi + np.pi * beyond_pole - pixel_phi[start[ring]]) / spacing
            taps = np.floor(place) + np.arange(1 - order // 2, 1 + order // 2)[:, None, None]
            for tap, along in zip(taps, lagrange(taps - place), strict=True):
                turn = np.cos(rings[ring]) * (tap - place) * spacing - angle
                weight = across * along * (np.exp(2j * turn) if spin else 1)
                total = total + weight * maps[:, start[ring] + tap.astype(int) % length[ring]]
        patches.append(total)
    return np.stack(patches, 1)


def apply_symmetry(maps, index):
    """Flips and a transposition by slicing."""
    if index & 1:
        maps = maps[..., :, ::-1].conj()
    if index & 2:
        maps = maps[..., ::-1, :].conj()
    if index & 4:
        maps = maps.swapaxes(-1, -2)
        maps = -maps.conj() if np.iscomplexobj(maps) else maps
    return maps


def healpix_window(nside, lmax, spin=0, factor=32):
    """The window from the spectra of single pixels, each drawn in `factor`^2 subpixels."""
    fine = nside * factor
    theta, phi = hp.pix2ang(fine, np.arange(12 * fine**2))
    parent = hp.ang2pix(nside, theta, phi)
    centre_theta, centre_phi = hp.pix2ang(nside, np.arange(12 * nside**2))
    # The other pixels are copies of those in the northern half of one quadrant.
    power = 0
    for pixel in np.flatnonzero((centre_theta < np.pi / 2 + 1e-9) & (centre_phi < 1.57)):
        inside = parent == pixel
        pixel_map = inside.astype(complex)
        if spin:
            centre, south, _ = basis(centre_theta[pixel], centre_phi[pixel])
            point, local_south, local_east = basis(theta[inside], phi[inside])
            carried = south - (point + centre) * (point @ south / (1 + point @ centre))[:, None]
            angle = np.arctan2((carried * local_east).sum(-1), (carried * local_south).sum(-1))
            pixel_map[inside] = np.exp(2j * angle)
            alms = hp.map2alm_spin([pixel_map.real, pixel_map.imag], 2, lmax)
        else:
            alms = [hp.map2alm(pixel_map.real, lmax, iter=0)]
        copies = 4 if centre_theta[pixel] > np.pi / 2 - 1e-9 else 8
        power = power + copies * sum(hp.alm2cl(alm) for alm in alms)
    return np.sqrt(power * 12 * nside**2 / (4 * np.pi))


def bin_catalogue(ra_deg, dec_deg, gamma, weights, patch, centre_ra_deg, centre_dec_deg):
    """Weighted mean shear and weight maps, from shear in the (theta, phi) basis."""
    centre, south, east = basis(np.radians(90 - centre_dec_deg), np.radians(centre_ra_deg))
    point, local_south, local_east = basis(np.radians(90 - dec_deg), np.radians(ra_deg))
    x, y = (2 * point @ axis / (1 + point @ centre) for axis in (east, -south))
    x_axis = east - (point + centre) * x[:, None] / 2
    angle = np.arctan2((x_axis * local_east).sum(-1), (x_axis * local_south).sum(-1))
    edges = [(np.arange(n + 1) - n / 2) * np.radians(patch.pixel_arcmin / 60) for n in patch.shape]
    weighted = weights * gamma * np.exp(-2j * angle)
    weight, g1, g2 = (
        np.histogram2d(y, x, edges, weights=w)[0] for w in (weights, weighted.real, weighted.imag)
    )
    return (g1 + 1j * g2) / np.where(weight > 0, weight, 1), weight
