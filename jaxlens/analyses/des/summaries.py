"""The spectra, peak counts and convergence faces of DES-like shear maps."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values
from jaxlens.analyses.des.mocks import Mocks
from jaxlens.analyses.des.sizes import Size
from jaxlens.geometry import FacePlan, to_faces
from jaxlens.lensing import convergence_from_shear
from jaxlens.summaries import PeakPlan, PseudoClPlan, fit_peak_ranges, peak_counts, pseudo_cl
from jaxlens.survey import mock_noise

_LOWEST_ELL = 8
_FACES = 3


class Summaries(eqx.Module):
    """Everything that is measured on a mock, with no iterations of any transform.

    Args:
        key: Draws the maps of pure noise whose mean peak counts are subtracted.
        mocks: The footprint and the noise.
        size: The bands, radii and bins.
        fiducial: Noisy mocks `(..., bin, npix)`, which set the ranges of the peak counts.
    """

    spectra: PseudoClPlan
    peaks: PeakPlan
    faces: FacePlan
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
        touched = len(FacePlan(sphere.nside, share).faces)
        self.faces = FacePlan(sphere.nside, share, min(_FACES, touched))
        self.noise_variance = mocks.plan.unclustered_variance
        self.noise_peaks = jnp.zeros(self.peaks.edges[..., 1:].size)
        self.noise_peaks = _measure(self, mock_noise(key, mocks.plan))["peaks"].mean(0)

    def __call__(self, gamma: Array) -> dict[str, Array]:
        """Measure `(mock, bin, npix)`.

        Returns:
            "cl", EE and BB less the noise; "peaks", less those of noise; and "cnn", the
            E and B convergence of each bin in per cent, `(mock, face, 8, nside, nside)`.
        """
        return _measure(self, gamma)


@jax.jit
def _measure(plans: Summaries, gamma: Array) -> dict[str, Array]:
    cl = pseudo_cl(gamma, plans.spectra, 0, noise_variance=plans.noise_variance)
    peaks = peak_counts(gamma, plans.peaks, iterations=0).reshape(len(gamma), -1)
    kappa = convergence_from_shear(gamma, plans.spectra.geometry, 0)
    faces = to_faces(jnp.concatenate([kappa.real, kappa.imag], axis=1), plans.faces)
    faces *= 100 * to_faces(plans.peaks.footprint[None, None], plans.faces)
    return {
        "cl": jnp.stack([cl.ee, cl.bb], axis=-1).reshape(len(gamma), -1),
        "peaks": peaks - plans.noise_peaks[None],
        "cnn": faces.swapaxes(1, 2).astype(jnp.float16),
    }
