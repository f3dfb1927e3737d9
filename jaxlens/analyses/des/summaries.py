"""The spectra, peak counts, moments and convergence faces of DES-like shear maps."""

import math
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values
from jaxlens.analyses.catalogue import without_mean
from jaxlens.analyses.des.mocks import Mocks
from jaxlens.analyses.des.sizes import Size
from jaxlens.geometry import FacePlan, Patch, Sphere, from_ring, to_faces
from jaxlens.geometry.base import ARCMIN
from jaxlens.geometry.harmonic import scale_modes
from jaxlens.lensing.kaiser_squires import convergence_modes
from jaxlens.summaries import (
    MomentPlan,
    PeakPlan,
    PseudoClPlan,
    fit_peak_ranges,
    map_moments,
    peak_counts,
    pseudo_cl,
)
from jaxlens.summaries.peaks import peak_counts_of_modes
from jaxlens.summaries.spectra import pseudo_cl_of_modes
from jaxlens.survey import mock_noise

_LOWEST_ELL = 8
_FACES = 3


class Summaries(eqx.Module):
    """Everything that is measured on a mock, with no iterations of any transform.

    Args:
        sphere: The pixels and the band limit.
        size: The bands, radii, bins and scales.
        arrays: What `describe` gives. Without "peak_ranges", no peak can be counted yet.
        of_catalogue: Whether to remove each bin's mean shear, as is done to a catalogue.

    Attributes:
        weighted: Whether some pixels are partly observed. The spectra, which weight them, then
            need a transform of their own. Otherwise one serves every summary.
    """

    spectra: PseudoClPlan
    peaks: PeakPlan
    faces: FacePlan
    moments: MomentPlan
    noise_variance: Array
    noise_peaks: Array
    of_catalogue: bool = eqx.field(static=True)
    weighted: bool = eqx.field(static=True)

    def __init__(
        self, sphere: Sphere, size: Size, arrays: Mapping[str, Any], of_catalogue: bool
    ) -> None:
        share = np.asarray(arrays["share"])
        low, high = np.sqrt([_LOWEST_ELL, sphere.lmax + 1])
        # Narrower bands than these would be beyond what the footprint resolves.
        bands = min(size.bands, max(math.floor(high - low), 1))
        self.spectra = PseudoClPlan(sphere, share, np.rint(np.linspace(low, high, bands + 1) ** 2))
        ranges = arrays.get("peak_ranges")
        self.peaks = PeakPlan(sphere, share, size.radii_arcmin, size.peak_bins, ranges=ranges)
        touched = np.count_nonzero(np.reshape(from_ring(share, "nested"), (12, -1)).any(axis=1))
        self.faces = FacePlan(sphere.nside, share, min(_FACES, touched))
        pixel = math.sqrt(sphere.pixel_area_sr) / ARCMIN
        face = Patch((sphere.nside, sphere.nside), pixel)
        self.moments = MomentPlan(face, pixel * np.array(size.moment_scales))
        self.noise_variance = jnp.asarray(arrays["variance"])
        self.noise_peaks = jnp.asarray(arrays.get("noise_peaks", 0.0))
        self.of_catalogue, self.weighted = of_catalogue, not np.isin(share, (0, 1)).all()

    @classmethod
    def fit(
        cls, key: Array, mocks: Mocks, size: Size, fiducial: Values, of_catalogue: bool = False
    ) -> "Summaries":
        """Those for some mocks.

        Args:
            key: Draws the maps of pure noise whose mean peak counts are subtracted.
            mocks: The footprint and the noise.
            size: The bands, radii, bins and scales.
            fiducial: Noisy mocks `(..., bin, npix)`, which set the ranges of the peak counts.
            of_catalogue: Whether real galaxies will be measured too. They sample every scale, and
                their pixels hold 20% more power than the mocks' near a multipole of 2 nside. So
                the band limit is then 1.5 nside, where that is 2%.
        """
        sphere = mocks.sphere
        sphere = Sphere(sphere.nside, 3 * sphere.nside // 2) if of_catalogue else sphere
        arrays = {"share": mocks.share, "variance": mocks.plan.unclustered_variance}
        plans = cls(sphere, size, arrays, of_catalogue)
        peaks = fit_peak_ranges(fiducial, plans.peaks, iterations=0)
        noise = peak_counts(mock_noise(key, mocks.plan), peaks, iterations=0).mean(0).ravel()
        return eqx.tree_at(lambda x: (x.peaks, x.noise_peaks), plans, (peaks, noise))

    @property
    def band_limit(self) -> int:
        """The highest multipole that is measured."""
        return int(self.spectra.geometry.band_limit)

    def describe(self) -> dict[str, Any]:
        """The arrays that rebuild these summaries."""
        noise = {"variance": self.noise_variance, "noise_peaks": self.noise_peaks}
        return {"share": self.spectra.mask[0], "peak_ranges": self.peaks.ranges, **noise}

    def prepare(self, gamma: Any) -> Array:
        """The maps `(..., bin, npix)` as they are measured."""
        seen = jnp.broadcast_to(self.peaks.footprint, gamma.shape)
        return without_mean(gamma, seen, (-1,)) if self.of_catalogue else jnp.where(seen, gamma, 0)

    def __call__(self, gamma: Array) -> dict[str, Array]:
        """Measure `(mock, bin, npix)`.

        Returns:
            "cl", EE and BB less the noise; "peaks", less those of noise; "cnn", the E and B
            convergence of each bin in per cent, `(mock, face, 2 bin, nside, nside)`; and
            "moments", those of its E part, averaged over the faces.
        """
        return _measure(self, gamma)


@jax.jit
def _measure(plans: Summaries, gamma: Array) -> dict[str, Array]:
    gamma, sphere = plans.prepare(gamma), plans.spectra.geometry
    modes = convergence_modes(gamma, sphere, 0)
    if plans.weighted:
        cl = pseudo_cl(gamma, plans.spectra, 0, noise_variance=plans.noise_variance)
    else:
        shear = scale_modes(modes, sphere.shear_factor)
        cl = pseudo_cl_of_modes(shear, plans.spectra, plans.noise_variance)
    peaks = peak_counts_of_modes(modes[:, :, 0], plans.peaks).reshape(len(gamma), -1)
    kappa = sphere.from_harmonic(jax.lax.collapse(modes.swapaxes(1, 2), 1, 3), 0)
    faces = to_faces(kappa, plans.faces)
    seen = to_faces(plans.peaks.footprint[None, None], plans.faces).swapaxes(1, 2)
    faces = 100 * seen * faces.swapaxes(1, 2)
    # Smoothing each face as a flat image is far cheaper than doing so on the sphere. It
    # distorts the kernel, but alike for the mocks and the observation.
    moments = map_moments(faces[:, :, : gamma.shape[1]], plans.moments, seen).vector
    return {
        "cl": jnp.stack([cl.ee, cl.bb], axis=-1).reshape(len(gamma), -1),
        "peaks": peaks - plans.noise_peaks[None],
        "moments": jnp.average(moments, 1, plans.faces.sky_fraction),
        "cnn": faces.astype(jnp.float16),
    }
