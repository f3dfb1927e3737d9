"""Tapering the edges of masks."""

import math

import numpy as np
from jaxtyping import Float

from jaxlens._arrays import Values, is_traced, require
from jaxlens.geometry import Geometry, Patch
from jaxlens.geometry._weights import as_weights
from jaxlens.geometry.base import ARCMIN

_TAPERS = {
    "C1": lambda x: x - np.sin(2 * np.pi * x) / (2 * np.pi),
    "C2": lambda x: np.sin(np.pi * x / 2) ** 2,
}


def apodise(
    mask: Values, geometry: Geometry, radius_arcmin: float | int | np.number, taper: str = "C1"
) -> Float[np.ndarray, "..."]:
    """Taper a mask to zero at its edges, on the host, as NaMaster's `mask_apodization` does.

    Let x be the distance to the nearest pixel of zero weight over `radius_arcmin`,
    both taken as chords on the sphere. Where x < 1, "C1" multiplies the weight by
    x - sin(2 pi x) / (2 pi), and "C2" by (1 - cos(pi x)) / 2. The border of a patch is
    no edge by itself: set its outermost pixels to zero to taper there.

    Args:
        mask: Non-negative weights, `(..., *pixels)`.
        geometry: A `Sphere` or a `Patch`.
        radius_arcmin: The width of the taper, from one pixel to 180 degrees.
        taper: "C1" or "C2".

    Example:
        >>> apodise([[0, 1, 1, 1]], Patch((1, 4), 5.0), 10.0).tolist()
        [[0.0, 0.5, 1.0, 1.0]]
    """
    require(not is_traced(mask), "mask is traced: apodise it outside jit")
    require(taper in _TAPERS, f"taper must be one of {list(_TAPERS)}, not {taper!r}")
    pixel_arcmin = math.sqrt(geometry.pixel_area_sr) / ARCMIN
    require(
        pixel_arcmin * (1 - 1e-6) <= radius_arcmin <= 10800,
        f"radius_arcmin must be from one pixel, {pixel_arcmin:.3g}, to 10800, not {radius_arcmin}",
    )
    masks = np.array(as_weights("mask", mask, geometry), order="C")
    for weights in masks.reshape(-1, *geometry.pixel_shape):
        seen = weights > 0
        if seen.all() or not seen.any():
            continue
        if isinstance(geometry, Patch):
            x = _pixels_to_edge(seen) * geometry.pixel_arcmin / radius_arcmin
        else:
            x = _chords_to_edge(seen, 2 * math.sin(radius_arcmin * ARCMIN / 2))
        weights[seen] *= _TAPERS[taper](np.minimum(x, 1))
    return masks


def _pixels_to_edge(seen: np.ndarray) -> np.ndarray:
    """The distance of each seen pixel of a patch from the nearest hidden one."""
    from scipy.ndimage import distance_transform_edt

    return distance_transform_edt(seen)[seen]


def _chords_to_edge(seen: np.ndarray, unit: float) -> np.ndarray:
    """The same on the sphere, as chords over `unit`, and infinite beyond 1."""
    import healpy
    from scipy.spatial import KDTree

    nside, inside = healpy.npix2nside(seen.size), np.flatnonzero(seen)
    neighbours = healpy.get_all_neighbours(nside, inside)
    edge = np.unique(neighbours[(neighbours >= 0) & ~seen[neighbours]])
    edge_points, points = (np.stack(healpy.pix2vec(nside, p), axis=1) for p in (edge, inside))
    return KDTree(edge_points).query(points, distance_upper_bound=unit)[0] / unit
