"""The footprint, windows and histogram bins of peak counts."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float

from jaxlens._arrays import (
    Values,
    as_floating,
    is_traced,
    require,
    whole_number,
)
from jaxlens.geometry import Geometry, Patch, Sphere
from jaxlens.geometry._sampling import MapSampler, RingSampler, build_sampler
from jaxlens.geometry._weights import as_weights
from jaxlens.geometry.base import ARCMIN
from jaxlens.summaries._peak_search import interior, neighbourhoods

#: The eight top-hat radii of the DES paper.
DES_RADII_ARCMIN = tuple(np.geomspace(8.2, 221, 8).tolist())

_NO_CANDIDATE = "mask leaves no pixel with all its neighbours, so there is no peak"


class PeakPlan(eqx.Module):
    """The footprint, smoothing scales and histogram bins of `peak_counts`.

    A peak is a pixel that exceeds all eight of its neighbours (seven, for 24 HEALPix
    pixels). A pixel beside a masked one is never a peak.

    Args:
        geometry: A `Sphere` or a `Patch`. Shear on a sphere needs both its spins.
        mask: One map, whose positive pixels are the footprint; their values are not
            used as weights. Without a mask a patch is periodic. With one, even of
            ones, it ends at its edges, and is padded so that no top-hat wraps round.
        radii_arcmin: The top-hats' radii: by default the paper's eight, from 8.2 to
            221. A radius of 0 leaves a map as it is, but for a sphere's band limit.
        bins: The number of equal bins [lo, hi) in each histogram.
        ranges: The ends of the histograms: `(2,)` for all, or `(pair, radius, 2)`.
            Leave it out to let `fit_peak_ranges` choose them.
    """

    geometry: Geometry
    radii_arcmin: Float[Array, " radius"]
    bins: int = eqx.field(static=True)
    ranges: Float[Array, "... 2"] | None
    footprint: Bool[Array, "..."] = eqx.field(repr=False)
    padded_shape: tuple[int, ...] = eqx.field(static=True, repr=False)
    windows: Float[Array, "radius nodes"] = eqx.field(repr=False)
    recentre: Complex[Array, " #modes"] = eqx.field(repr=False)
    sampler: MapSampler | RingSampler | None = eqx.field(repr=False)
    candidates: Array = eqx.field(repr=False)

    def __init__(
        self,
        geometry: Geometry,
        mask: Values | None = None,
        radii_arcmin: Values = DES_RADII_ARCMIN,
        bins: Any = 14,
        *,
        ranges: Values | None = None,
    ) -> None:
        if is_traced(geometry, mask, radii_arcmin, ranges):
            raise ValueError("an argument is traced: build the plan outside jit and pass it in")
        radii = _as_radii(radii_arcmin, geometry)
        self.geometry = geometry
        self.radii_arcmin = jax.device_put(radii)
        self.bins = whole_number("bins", bins, 1, 10_000)
        self.ranges = None if ranges is None else as_ranges(ranges, radii.size)
        footprint, padded = as_footprint(mask, geometry)
        self.footprint = jax.device_put(footprint)
        self.padded_shape = padded.shape
        self.windows = jax.device_put(_top_hats(self.field, radii * ARCMIN))
        self.recentre = jax.device_put(_recentring(geometry, padded))
        if isinstance(geometry, Sphere):
            pixels, around = np.flatnonzero(footprint), neighbourhoods(geometry, footprint)
            require(around.size > 0, _NO_CANDIDATE)
            self.sampler, rows = build_sampler(geometry, pixels)
            candidates = rows.astype(np.int32)[np.searchsorted(pixels, around)]
        else:
            self.sampler, candidates = None, interior(footprint, padded)
            require(candidates.any(), _NO_CANDIDATE)
        self.candidates = jax.device_put(candidates)

    @property
    def field(self) -> Geometry:
        """The geometry of the transforms, which includes a patch's padding."""
        if isinstance(self.geometry, Patch):
            return Patch(self.padded_shape, self.geometry.pixel_arcmin)
        return self.geometry

    @property
    def edges(self) -> Float[Array, "... edge"]:
        """The `bins + 1` edges of each histogram."""
        if self.ranges is None:
            raise ValueError("plan has no ranges: give them, or choose them with fit_peak_ranges")
        return jnp.linspace(self.ranges[..., 0], self.ranges[..., 1], self.bins + 1, axis=-1)


def _as_radii(radii_arcmin: Values, geometry: Geometry) -> np.ndarray:
    radii = np.atleast_1d(as_floating("radii_arcmin", radii_arcmin))
    most = min(geometry.shape) * geometry.pixel_arcmin / 2 if isinstance(geometry, Patch) else 10800
    if radii.ndim > 1 or radii.size == 0 or not np.all((radii >= 0) & (radii <= most)):
        raise ValueError(
            f"radii_arcmin must list radii from 0 to {most:g}, the largest disc "
            f"that fits this {type(geometry).__name__}, not {radii}"
        )
    return radii.astype(float)


def as_ranges(ranges: Values, radii: int) -> Array:
    """Check the ends of the histograms."""
    ends = np.asarray(as_floating("ranges", ranges))
    if ends.shape != (2,) and ends.shape[1:] != (radii, 2):
        raise ValueError(f"ranges has shape {ends.shape}, but must be (2,) or (pair, {radii}, 2)")
    require(
        np.isfinite(ends).all() and np.all(ends[..., 0] < ends[..., 1]),
        "ranges must be finite, each with its low end first",
    )
    return jax.device_put(ends)


def as_footprint(mask: Values | None, geometry: Geometry) -> tuple[np.ndarray, np.ndarray]:
    """The observed pixels, and the same with the padding that makes a masked patch end."""
    from scipy.fft import next_fast_len

    if not isinstance(geometry, Patch | Sphere):
        raise ValueError(f"geometry must be a Patch or a Sphere, not a {type(geometry).__name__}")
    if mask is None:
        return (np.ones(geometry.pixel_shape, bool),) * 2
    if is_traced(mask):
        raise ValueError("mask is traced, but it sets which pixels are searched: close over it")
    footprint = np.asarray(as_weights("mask", mask, geometry)) > 0
    if footprint.shape != geometry.pixel_shape:
        raise ValueError(f"mask has shape {footprint.shape}, but must be one map")
    require(footprint.any(), "mask is zero everywhere")
    if isinstance(geometry, Sphere):
        return footprint, footprint
    widths = [(0, next_fast_len(n + (n + 1) // 2, real=True) - n) for n in footprint.shape]
    return footprint, np.pad(footprint, widths)


def _top_hats(geometry: Geometry, radii: np.ndarray) -> np.ndarray:
    """The windows `(radius, nodes)` at `geometry.spectrum_ell`, in forms that do not cancel."""
    from scipy.special import eval_jacobi, j1

    if isinstance(geometry, Sphere):
        ell, x = np.arange(1, geometry.lmax + 1), np.cos(radii)[:, None]
        return np.insert((1 + x) * eval_jacobi(ell - 1, 1, 1, x) / (2 * ell), 0, 1, axis=1)
    with jax.ensure_compile_time_eval():
        x = np.maximum(np.outer(radii, geometry.spectrum_ell), 1e-100)
    return 2 * j1(x) / x


def _recentring(geometry: Geometry, footprint: np.ndarray) -> np.ndarray:
    """The phases that bring a convolution of two flat maps back on to their footprint."""
    if isinstance(geometry, Sphere):
        return np.ones(1, complex)
    y, x = (round(place.mean()) for place in np.nonzero(footprint))
    ny, nx = footprint.shape
    turns = np.add.outer(y * np.fft.fftfreq(ny), x * np.fft.rfftfreq(nx))
    return np.exp(2j * np.pi * turns).ravel()
