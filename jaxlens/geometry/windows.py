"""Pixel windows: how much averaging over a pixel damps each mode."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from jaxlens._arrays import Values, as_floating, nan_unless, on_host, require
from jaxlens.geometry.base import Geometry, check_spin
from jaxlens.geometry.harmonic import filter_maps
from jaxlens.geometry.patch import Patch
from jaxlens.geometry.rings import colatitude
from jaxlens.geometry.sphere import Sphere

#: The table runs to this multiple of nside.
_REACH = 8
#: Gauss-Legendre nodes along each side of a pixel.
_NODES = 10
#: Terms of the hypergeometric series.
_TERMS = 48


def healpix_window(nside: Any, ell: Values, spin: Any = 0) -> Float[Array, "..."]:
    """The HEALPix pixel window, which multiplies modes; spectra take its square.

    The definition is that of `healpy.pixwin`: the root mean square over pixels
    and over m (*HEALPix*, arXiv:astro-ph/0409513). It is computed, not downloaded.
    It is good to 2e-4 (6e-4 at nside 1) up to ell = 8 nside. Beyond that, where it is
    below 0.13, it is only continued by its asymptotic law, ell^(-3/2).

    Args:
        nside: Any positive integer.
        ell: Real multipoles, which may be traced.
        spin: 0, or 2 for shear that is parallel-transported to the pixel's centre
            and averaged. Below ell = 2, where healpy has 0, this window rises to 1.

    Example:
        >>> [round(float(w), 2) for w in healpix_window(8, [0, 8, 16])]
        [1.0, 0.95, 0.82]
    """
    require(
        1 <= nside < np.inf and nside == int(nside),
        f"nside must be a positive integer, not {nside}",
    )
    check_spin(spin)
    ell = as_floating("ell", ell)
    require(ell.dtype.kind == "f", "ell must be real")
    require(on_host(ell) >= 0, "ell must not be negative or NaN")
    return _look_up(ell, float(_REACH * nside), _window_table(int(nside), int(spin)))


def pixel_window(geometry: Geometry, spin: Any = 0) -> Float[Array, " modes"]:
    """The window of a geometry's own pixels, for each of its modes.

    On a `Sphere` it is `healpix_window`. On a `Patch` with pixels of side a it is
    sinc(ell_x a / 2) sinc(ell_y a / 2), for either spin.
    """
    check_spin(spin)
    if isinstance(geometry, Patch):
        ny, nx = geometry.shape
        y, x = np.sinc(np.fft.fftfreq(ny)), np.sinc(np.fft.rfftfreq(nx))
        return jnp.asarray(np.outer(y, x).ravel())
    if not isinstance(geometry, Sphere):
        raise ValueError(f"a {type(geometry).__name__} holds point samples, so has no pixel window")
    return healpix_window(geometry.nside, geometry.ell, spin)


def apply_pixel_window(
    maps: Values, geometry: Geometry, iterations: Any = None, *, spin: Any = None
) -> Inexact[Array, "..."]:
    """Turn point samples of a field into its averages over the pixels.

    Nothing in the library applies a window unasked. Maps made by counting particles
    or galaxies in pixels have it already.

    Args:
        maps: Real maps, or complex shear. On the sphere, modes beyond `lmax` are lost.
        geometry: Their sphere or patch.
        iterations: As in `map_to_alm`.
        spin: Must be 2 for complex maps on the sphere, to confirm that they are shear.
    """
    return filter_maps(maps, geometry, _window_of(maps, geometry), iterations, spin=spin)


def remove_pixel_window(
    maps: Values, geometry: Geometry, iterations: Any = None, *, spin: Any = None
) -> Inexact[Array, "..."]:
    """Undo `apply_pixel_window`, which has the same arguments. Noise is amplified too."""
    return filter_maps(maps, geometry, 1 / _window_of(maps, geometry), iterations, spin=spin)


def _window_of(maps: Values, geometry: Geometry) -> Array:
    return pixel_window(geometry, 2 if geometry.as_maps("maps", maps).dtype.kind == "c" else 0)


@jax.jit
def _look_up(ell: Array, reach: Array, table: Array) -> Array:
    nodes = jnp.linspace(0, 1, len(table), dtype=ell.dtype)
    window = jnp.interp(ell / reach, nodes, table.astype(ell.dtype))
    return nan_unless(ell >= 0, window * jnp.maximum(ell / reach, 1) ** -1.5)


@functools.cache
def _window_table(nside: int, spin: int) -> np.ndarray:
    """The window at equal steps from 0 to `_REACH` nside.

    Its square is the mean of Wigner's d^ell_ss over pairs of points in one pixel.
    With t = sin^2(distance / 2), d^ell_ss = (1 - t)^s 2F1(s - ell, s + ell + 1; 1; t),
    so the moments of t give the window at every real ell.
    """
    points, centres, share = _pixel_points(nside)
    node_weights = np.polynomial.legendre.leggauss(_NODES)[1] / 2
    in_pixel = np.outer(node_weights, node_weights).ravel()
    t = np.maximum(1 - points @ points.swapaxes(1, 2), 0) / 2
    term = share[:, None, None] * np.outer(in_pixel, in_pixel) * (1 - t) ** spin
    if spin:
        # Transport by way of the centre turns the pair by the area of their triangle.
        to_centre = (points * centres).sum(-1)
        volume = np.cross(centres, points) @ points.swapaxes(1, 2)
        area = 2 * np.arctan2(volume, 2 - 2 * t + to_centre[:, None] + to_centre[..., None])
        term *= np.cos(spin * area)

    ell = np.linspace(0, _REACH * nside, 2049)
    power, coefficient = np.zeros_like(ell), np.ones_like(ell)
    t *= nside**2
    for k in range(_TERMS):
        power += coefficient * term.sum()
        coefficient *= (spin - ell + k) * (spin + ell + 1 + k) / ((k + 1) * nside) ** 2
        term *= t
    return np.sqrt(np.minimum(power, 1))


def _pixel_points(nside: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Quadrature points and centres of typical pixels, and the share of the sky like each.

    A pixel is a diamond in the plane of the ring number and the place along the
    ring, counted from the middle of a quadrant. In the equatorial belt its shape
    depends only on the ring. Up to nside 16 every shape is taken.
    """
    typical = []  # ring, place and number of pixels, in a quarter of the northern sky
    rings, ring_step = _midpoints(nside - 1, 16)
    for ring in [*(rings + 0.5), nside]:
        places, place_step = _midpoints(round(ring), 16)
        share = place_step * (ring_step if ring < nside else 1) * ring / round(ring)
        for place in places * ring / round(ring) - ring / 2:
            if place < 0.25:  # the other half are mirror images
                typical.append((ring, place, share * (2 if place < -0.25 else 1)))
    rings, ring_step = _midpoints(nside - 1, 16)
    typical += [(nside + ring + 0.5, 0, nside * ring_step) for ring in rings]
    typical.append((2 * nside, 0, nside / 2))
    ring, place, number = np.array(typical).T

    nodes = np.polynomial.legendre.leggauss(_NODES)[0] / 2
    a, b = (np.append(side.ravel(), 0) for side in np.meshgrid(nodes, nodes))
    ring, place = ring[:, None] + (a + b), place[:, None] + (a - b) / 2
    theta = colatitude(nside, np.minimum(ring, 4 * nside - ring))
    phi = np.pi / 2 * place / np.minimum(ring, nside)
    z = np.copysign(np.cos(theta), 2 * nside - ring)
    points = np.stack([np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), z], -1)
    return points[:, :-1], points[:, -1:], number / number.sum()


def _midpoints(length: int, most: int) -> tuple[np.ndarray, float]:
    """The middles and the width of at most `most` equal parts of (0, length)."""
    step = max(length / most, 1.0)
    return (np.arange(min(length, most)) + 0.5) * step, step
