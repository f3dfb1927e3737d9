"""Which pixel each galaxy falls in, and how its shape turns into that pixel's basis.

Angles are in radians, and everything runs on the host.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxlens.geometry.base import ARCMIN
from jaxlens.geometry.patch import Patch
from jaxlens.geometry.projection import pixel_coordinates, shear_rotation, transport_angle


class Placed(NamedTuple):
    """The galaxies that fall on one map.

    Attributes:
        galaxies: An index that picks them from those given.
        pixel: The flat pixel of each.
        rotation: The phase from its own (theta, phi) basis to the map's basis.
    """

    galaxies: Any
    pixel: np.ndarray
    rotation: np.ndarray


def sphere_pixels(nside: int, ra: np.ndarray, dec: np.ndarray) -> np.ndarray:
    """The RING pixel of each position."""
    import healpy

    return healpy.ang2pix(nside, np.pi / 2 - dec, ra)


def on_sphere(nside: int, ra: np.ndarray, dec: np.ndarray, dtype: Any) -> Placed:
    """Place galaxies on HEALPix, parallel-transporting each to its pixel's centre.

    `dtype` is the precision of the rotation; pixels are always found in float64.
    """
    import healpy

    pixel = sphere_pixels(nside, ra, dec)
    theta, phi = healpy.pix2ang(nside, pixel)
    turn = transport_angle(np.pi / 2 - theta, ra - phi, dec, dtype)
    return Placed(slice(None), pixel, phase(turn))


def on_patches(
    patch: Patch, centres: np.ndarray, ra: np.ndarray, dec: np.ndarray
) -> Iterator[Placed]:
    """Place galaxies on the patch about each `(ra, dec)` of `centres`, in `PatchCutter`'s frame."""
    ny, nx = patch.shape
    corner = 2 * np.arctan(np.hypot(ny, nx) * patch.pixel_arcmin * ARCMIN / 4)
    points = _unit_vectors(ra, dec)
    for centre_ra, centre_dec in centres.tolist():
        # A quick cut to the circle round the patch, with a margin for rounding.
        closeness = _unit_vectors(centre_ra, centre_dec) @ points
        near = np.flatnonzero(closeness > np.cos(corner) - 1e-5)
        row, column = np.rint(pixel_coordinates(patch, centre_dec, ra[near] - centre_ra, dec[near]))
        inside = (row >= 0) & (row < ny) & (column >= 0) & (column < nx)
        near, pixel = near[inside], (row[inside] * nx + column[inside]).astype(int)
        yield Placed(near, pixel, shear_rotation(centre_dec, ra[near] - centre_ra, dec[near]))


def phase(angle: np.ndarray) -> np.ndarray:
    """exp(i angle), several times faster than NumPy's complex exponential."""
    return np.cos(angle) + 1j * np.sin(angle)


def _unit_vectors(ra: Any, dec: Any) -> np.ndarray:
    ra, dec = np.float32(ra), np.float32(dec)
    return np.stack([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)])
