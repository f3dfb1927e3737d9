"""The stereographic projection that ties a flat patch to the sphere.

x points east and y north at the centre, so right ascension grows with the
column. That is the sphere seen from outside, with the handedness of its
(theta, phi) basis, so B modes keep their sign. The projection is conformal: it
adds no shear, and at a distance r from the centre it magnifies lengths by
1 + r^2 / 4. Everything here runs on the host in float64.
"""

from typing import Any

import numpy as np

from jaxlens._arrays import Values, is_traced, require
from jaxlens.geometry.base import ARCMIN
from jaxlens.geometry.patch import Patch


def sky_positions(
    ra_deg: Values, dec_deg: Values, prefix: str = ""
) -> tuple[np.ndarray, np.ndarray]:
    """Check concrete coordinates and return them in radians, broadcast together.

    Args:
        ra_deg: Right ascensions.
        dec_deg: Declinations.
        prefix: What precedes both names in the caller's signature, for messages.
    """
    names = f"{prefix}ra_deg and {prefix}dec_deg"
    require(not is_traced(ra_deg, dec_deg), f"{names} are used on the host and cannot be traced")
    ra: np.ndarray = np.ma.filled(np.ma.asarray(ra_deg, float), np.nan)
    dec: np.ndarray = np.ma.filled(np.ma.asarray(dec_deg, float), np.nan)
    require(
        ra.shape == dec.shape or 0 in (ra.ndim, dec.ndim),
        f"{names} must have one shape, not {ra.shape} and {dec.shape}",
    )
    require(np.isfinite(ra), f"{prefix}ra_deg must be finite")
    require(abs(dec) <= 90, f"{prefix}dec_deg must lie between -90 and 90")
    ra, dec = np.broadcast_arrays(np.radians(ra), np.radians(dec))
    return np.array(ra), np.array(dec)


def pixel_positions(patch: Patch, centre_dec: float) -> tuple[np.ndarray, np.ndarray]:
    """Right ascension from the centre, and declination, of a patch's pixels, in radians."""
    half_pixel = patch.pixel_arcmin * ARCMIN / 2
    y, x = np.meshgrid(
        *((np.arange(n) - (n - 1) / 2) * half_pixel for n in patch.shape), indexing="ij"
    )
    outward = (1 - x**2 - y**2) / 2
    along_equator = outward * np.cos(centre_dec) - y * np.sin(centre_dec)
    along_axis = outward * np.sin(centre_dec) + y * np.cos(centre_dec)
    return np.arctan2(x, along_equator), np.arctan2(along_axis, np.hypot(x, along_equator))


def sky_to_pixel(
    ra_deg: Values, dec_deg: Values, patch: Patch, *, centre_ra_deg: Values, centre_dec_deg: Values
) -> tuple[Any, Any]:
    """Where points on the sky fall in a patch from `cut_patches` or `bin_catalogue`.

    Returns:
        The fractional row and column of each; pixel centres are whole numbers.
        Points outside the patch get values outside its range.
    """
    return pixel_coordinates(patch, *about_centre(ra_deg, dec_deg, centre_ra_deg, centre_dec_deg))


def about_centre(
    ra_deg: Values, dec_deg: Values, centre_ra_deg: Values, centre_dec_deg: Values
) -> tuple[float, np.ndarray, np.ndarray]:
    """Check points and one centre; return `centre_dec`, `ra_offset` and `dec` in radians."""
    ra, dec = sky_positions(ra_deg, dec_deg)
    centre_ra, centre_dec = sky_positions(centre_ra_deg, centre_dec_deg, "centre_")
    require(centre_ra.ndim == 0, "centre_ra_deg and centre_dec_deg must be single numbers")
    return float(centre_dec), np.asarray(ra - centre_ra), dec


def pixel_coordinates(
    patch: Patch, centre_dec: float, ra_offset: np.ndarray, dec: np.ndarray
) -> tuple[Any, Any]:
    """Invert `pixel_positions`: the fractional row and column of points on the sky."""
    along_equator = np.cos(dec) * np.cos(ra_offset)
    outward = along_equator * np.cos(centre_dec) + np.sin(dec) * np.sin(centre_dec)
    north = np.sin(dec) * np.cos(centre_dec) - along_equator * np.sin(centre_dec)
    east = np.cos(dec) * np.sin(ra_offset)
    with np.errstate(divide="ignore", invalid="ignore"):  # the antipode lies at infinity
        scale = 2 / ((1 + outward) * patch.pixel_arcmin * ARCMIN)
        return north * scale + (patch.shape[0] - 1) / 2, east * scale + (patch.shape[1] - 1) / 2


def shear_rotation(centre_dec: float, ra_offset: np.ndarray, dec: np.ndarray) -> np.ndarray:
    """The phase that takes shear from the (theta, phi) basis to the patch's (x, y).

    It is parallel transport along the great circle to the centre, followed by
    the quarter turn from (south, east) to (east, north).
    """
    return -np.exp(1j * transport_angle(centre_dec, ra_offset, dec))


def transport_angle(to_dec: Any, ra_offset: np.ndarray, dec: np.ndarray, dtype: Any = float) -> Any:
    """The phase that shear gains along a great circle, from one (theta, phi) basis to another.

    The offset is from the destination. Differences are taken before the cast to `dtype`.
    """
    across, mean, along = (
        np.asarray(angle / 2, dtype) for angle in (ra_offset, dec + to_dec, dec - to_dec)
    )
    return 4 * np.arctan2(np.sin(across) * np.sin(mean), np.cos(across) * np.cos(along))
