"""Sums over the pairs of pixels of a sphere, binned by separation, from their spectra.

A sum of f(p) g(p') K(separation) is the sum over ell of (2 ell + 1) k_ell C_ell,
where k_ell is the transform of K in Wigner's d functions and C_ell comes from plain
quadrature. Up to the band limit k_ell is the mean response of the pixels in the bin.
Beyond it only the total power is known, from the pixels' products with themselves.
There k_ell is the one constant that makes K(0) = 0. So no pixel is paired with itself,
which would add its noise, and yet no power within the band is taken away.
"""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxlens.geometry import Sphere
from jaxlens.geometry.base import ARCMIN
from jaxlens.geometry.wigner import wigner_d
from jaxlens.summaries._cross_spectra import cross_spectra
from jaxlens.summaries._pair_sums import ROUNDING, bin_products, by_pair, inner_products

#: The least lower edge and width of a bin that the band limit resolves, in radians times lmax.
NEAREST, NARROWEST = 8.0, 1.5

#: A bin's weight must exceed its estimated ringing by this factor, or it counts as empty.
_MARGIN = 3

#: Within this many pixels the grid's separations bunch, which can move xi by 1%.
_GRAINY = 20
#: The most pixels about which those separations are counted.
_CENTRES = 2048


class SpherePairSums(eqx.Module):
    """Each angular bin's kernels: one entry for each multipole, and a last for self-pairs.

    Sums run over ordered pairs of pixels and come back as `(..., pair, angle)`.
    """

    sky: Sphere
    resolved: Bool[Array, " angle"]
    count: Float[Array, "angle term"]
    separation: Float[Array, "angle term"]
    plus: Float[Array, "angle term"]
    minus: Float[Array, "angle term"]

    def __init__(self, sky: Sphere, edges_arcmin: np.ndarray) -> None:
        if not set(sky.spins) >= {0, 2}:
            raise ValueError(f"geometry has spins={sky.spins}, but needs both 0 and 2")
        edges = edges_arcmin * ARCMIN
        theta, areas = separations(sky, edges)
        ell = np.arange(sky.lmax + 1)

        def kernel(areas: np.ndarray, m: int, n: int) -> Array:
            modes = (2 * ell + 1) * (ell >= m)
            within = areas @ wigner_d(sky.lmax, m, n, np.cos(theta)).T
            # xi- has no self-pairs, as its functions vanish at zero separation.
            beyond = (m == n) * (within @ modes)[:, None] / (modes.sum() - sky.pixel_shape[0])
            table = np.hstack([(within - beyond) * modes, beyond / sky.pixel_area_sr])
            return jax.device_put(table.astype(sky.dtype))

        self.sky = sky
        self.resolved = jax.device_put(
            (edges[:-1] * sky.lmax >= NEAREST) & (np.diff(edges) * sky.lmax >= NARROWEST)
        )
        self.count, self.separation = kernel(areas, 0, 0), kernel(areas * theta / ARCMIN, 0, 0)
        self.plus, self.minus = kernel(areas, 2, 2), kernel(areas, 2, -2)

    @property
    def dtype(self) -> np.dtype:
        """The precision of the tables."""
        return self.count.dtype

    def of_shear(self, gamma: Array, weights: Array) -> tuple[Array, Array]:
        """Sum w w' (tt + xx) and w w' (tt - xx)."""
        maps = gamma * weights
        spectra = cross_spectra(self._modes(maps, 2).swapaxes(-2, -3), self.sky)
        ee, bb = jnp.unstack(spectra, axis=-4)
        own = _self_pairs(maps.real, maps.imag)
        return _binned(ee + bb, own, self.plus), _binned(ee - bb, own, self.minus)

    def of_weights(self, weights: Array) -> tuple[Array, Array]:
        """Sum w w', which is exactly zero where no pair is detected, and w w' times separation."""
        spectra, own = cross_spectra(self._modes(weights, 0), self.sky), _self_pairs(weights)
        weight = _binned(spectra, own, self.count)
        # What the band's upper half holds, beyond self-pairs, gauges what the cut has lost.
        upper = jnp.broadcast_to(2 * self.sky.spectrum_ell >= self.sky.lmax, spectra.shape)
        lost = jnp.where(upper, jnp.minimum(abs(spectra), abs(spectra - own / (4 * np.pi))), 0)
        rounding = ROUNDING * jnp.finfo(own.dtype).eps
        noise = _binned(_MARGIN * lost + rounding * abs(spectra), rounding * own, abs(self.count))
        return jnp.where(weight <= noise, 0, weight), _binned(spectra, own, self.separation)

    def _modes(self, maps: Array, spin: int) -> Array:
        """Plain sums over the pixels: with their area, small weights would underflow."""
        return self.sky.to_harmonic(maps, spin, 0) / self.sky.pixel_area_sr


def separations(sky: Sphere, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A quadrature over the pixels about a typical one, for bins in radians.

    Returns:
        Angles, and the solid angle that each stands for in each bin, `(angle, node)`.
    """
    from scipy.special import roots_legendre

    reach = min(_GRAINY * np.sqrt(sky.pixel_area_sr), np.pi)
    theta, area = ([x] for x in _near_separations(sky, edges, reach))
    for low, high in itertools.pairwise(np.unique(np.clip(edges, reach, np.pi))):
        nodes, weights = roots_legendre(8 + int((high - low) * sky.lmax / 2))
        theta.append(low + (high - low) * (nodes + 1) / 2)
        area.append(np.pi * (high - low) * weights * np.sin(theta[-1]))
    angles = np.concatenate(theta)
    inside = (edges[:-1, None] <= angles) & (angles < edges[1:, None])
    return angles, inside * np.concatenate(area)


def _near_separations(sky: Sphere, edges: np.ndarray, reach: float) -> tuple[np.ndarray, ...]:
    """The grid's separations, gathered in steps of 1/16 pixel, and the solid angle at each."""
    import healpy

    npix, found = sky.pixel_shape[0], []
    # Steps of the golden ratio sample all latitudes evenly, and lock on to no longitude.
    centres = np.unique((np.arange(_CENTRES) * (np.sqrt(5) - 1) / 2 % 1 * npix).astype(int))
    for centre in np.transpose(healpy.pix2vec(sky.nside, centres)):
        pixels = healpy.query_disc(sky.nside, centre, min(reach, edges[-1]))
        found.append(np.linalg.norm(healpy.pix2vec(sky.nside, pixels) - centre[:, None], axis=0))
    chords = np.concatenate(found)
    theta = 2 * np.arcsin(np.minimum(chords[chords > 0] / 2, 1))
    step = (16 * theta / np.sqrt(sky.pixel_area_sr)).astype(int) + np.digitize(theta, edges)
    count, total = np.bincount(step), np.bincount(step, theta)
    return total[count > 0] / count[count > 0], count[count > 0] * sky.pixel_area_sr / centres.size


@jax.custom_jvp
def _self_pairs(*parts: Array) -> Array:
    """Sum the products of real maps `(..., bin, npix)`, part by part, into `(..., bin, bin, 1)`."""
    return bin_products(list(parts), list(parts)).sum(-1, keepdims=True)


@_self_pairs.defjvp
def _self_pairs_jvp(parts: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """A matrix product rounds worse than the sum, but its transpose is ten times faster."""
    pairs = zip(tangents, parts, strict=True)
    half = sum(jnp.matmul(tangent, part.mT, precision="highest") for tangent, part in pairs)
    return _self_pairs(*parts), (half + jnp.matrix_transpose(half))[..., None]


def _binned(spectra: Array, own: Array, kernel: Array) -> Array:
    return by_pair(
        inner_products(jnp.concatenate([spectra, own], -1), kernel.astype(spectra.dtype))
    )
