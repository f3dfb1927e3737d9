"""The spectra, peak counts, moments and convergence faces of DES-like shear maps."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values
from jaxlens.analyses.des.mocks import Mocks
from jaxlens.analyses.des.sizes import Size
from jaxlens.geometry import FacePlan, Patch, from_ring, to_faces
from jaxlens.geometry.base import ARCMIN
from jaxlens.lensing import convergence_from_shear
from jaxlens.summaries import (
    MomentPlan,
    PeakPlan,
    PseudoClPlan,
    fit_peak_ranges,
    map_moments,
    peak_counts,
    pseudo_cl,
)
from jaxlens.survey import mock_noise

_LOWEST_ELL = 8
_FACES = 3


class Summaries(eqx.Module):
    """Everything that is measured on a mock, with no iterations of any transform.

    Args:
        key: Draws the maps of pure noise whose mean peak counts are subtracted.
        mocks: The footprint and the noise.
        size: The bands, radii, bins and scales.
        fiducial: Noisy mocks `(..., bin, npix)`, which set the ranges of the peak counts.
    """

    spectra: PseudoClPlan
    peaks: PeakPlan
    faces: FacePlan
    moments: MomentPlan
    noise_variance: Array
    noise_peaks: Array

    def __init__(self, key: Array, mocks: Mocks, size: Size, fiducial: Values) -> None:
        sphere, share = mocks.sphere, np.asarray(mocks.share)
        low, high = np.sqrt([_LOWEST_ELL, sphere.lmax + 1])
        # Narrower bands than these would be beyond what the footprint resolves.
        bands = min(size.bands, max(math.floor(high - low), 1))
        self.spectra = PseudoClPlan(sphere, share, np.rint(np.linspace(low, high, bands + 1) ** 2))
        peaks = PeakPlan(sphere, share, size.radii_arcmin, size.peak_bins)
        self.peaks = fit_peak_ranges(fiducial, peaks, iterations=0)
        touched = np.count_nonzero(np.reshape(from_ring(share, "nested"), (12, -1)).any(axis=1))
        self.faces = FacePlan(sphere.nside, share, min(_FACES, touched))
        pixel = math.sqrt(sphere.pixel_area_sr) / ARCMIN
        face = Patch((sphere.nside, sphere.nside), pixel)
        self.moments = MomentPlan(face, pixel * np.array(size.moment_scales))
        self.noise_variance = mocks.plan.unclustered_variance
        self.noise_peaks = jnp.zeros(self.peaks.edges[..., 1:].size)
        self.noise_peaks = _measure(self, mock_noise(key, mocks.plan))["peaks"].mean(0)

    def __call__(self, gamma: Array) -> dict[str, Array]:
        """Measure `(mock, bin, npix)`.

        Returns:
            "cl", EE and BB less the noise; "peaks", less those of noise; "cnn", the E and B
            convergence of each bin in per cent, `(mock, face, 8, nside, nside)`; and "moments",
            those of its E part, averaged over the faces.
        """
        return _measure(self, gamma)


@jax.jit
def _measure(plans: Summaries, gamma: Array) -> dict[str, Array]:
    cl = pseudo_cl(gamma, plans.spectra, 0, noise_variance=plans.noise_variance)
    peaks = peak_counts(gamma, plans.peaks, iterations=0).reshape(len(gamma), -1)
    kappa = convergence_from_shear(gamma, plans.spectra.geometry, 0)
    faces = to_faces(jnp.concatenate([kappa.real, kappa.imag], axis=1), plans.faces)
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
