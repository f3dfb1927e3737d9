"""The fixed summaries of a sample, each pooled over its blocks."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens.geometry import Patch
from jaxlens.summaries import (
    BandPlan,
    CorrelationPlan,
    MomentPlan,
    band_powers,
    map_moments,
    normalised_moments,
    normalised_spectra,
    reduce_redshift,
    shear_correlation,
)

#: The mean shear of a block, its longest waves, and the start of the logarithmic bands.
_FIRST_EDGES = (0, 30, 70, 120)
_BAND_RATIO = 1.33
#: The edges of a block turn E into B, so BB has signal below this multipole.
_LEAKING = 220
_MOMENT_MODES = 3


class Summaries(eqx.Module):
    """Measures shear `(block, slice or mode, ny, nx)` under masks `(block, ny, nx)`."""

    correlations: CorrelationPlan
    bands: BandPlan
    scales: MomentPlan

    def __init__(self, crop: Patch) -> None:
        self.correlations = CorrelationPlan(crop, np.geomspace(crop.pixel_arcmin, 120, 6))
        corner = 1.42 * crop.band_limit
        count = math.ceil(math.log(corner / _FIRST_EDGES[-1], _BAND_RATIO))
        edges = np.geomspace(_FIRST_EDGES[-1], corner, count + 1)
        self.bands = BandPlan(crop, np.append(_FIRST_EDGES[:-1], edges))
        octaves = np.arange(math.ceil(math.log2(min(crop.shape))) - 1)
        self.scales = MomentPlan(crop, crop.pixel_arcmin / 2 * 2.0**octaves)

    def xi(self, gamma: Array, mask: Array) -> Array:
        """The paper's 360 numbers: xi+- of eight slices at five angles."""
        eight = reduce_redshift(gamma, self.bands.geometry, gamma.shape[1] // 8)
        return shear_correlation(eight, self.correlations, mask[:, None]).pool().vector

    def cl(self, modes: Array, mask: Array) -> Array:
        """EE of all pairs of modes, out to the corners of the Fourier plane, and BB at low ell."""
        spectra = band_powers(modes, self.bands, mask[:, None])
        ee, bb = (x.mean(0) / mask.mean() for x in (spectra.ee, spectra.bb))
        leaking = np.searchsorted(self.bands.ell_edges, _LEAKING)
        # A uniform shear is neither E nor B.
        both = [ee.at[:, 0].add(bb[:, 0]), bb[:, 1:leaking]]
        return normalised_spectra(jnp.concatenate(both, axis=1))

    def moments(self, modes: Array, mask: Array) -> Array:
        """The moments of the leading modes, at octaves from half a pixel on."""
        moments = map_moments(modes[:, :_MOMENT_MODES], self.scales, mask[:, None])
        area = mask.sum((1, 2)) / mask.sum()
        return normalised_moments(jax.tree.map(lambda x: jnp.tensordot(area, x, 1), moments))
