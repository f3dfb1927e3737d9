"""DES-like shear maps, of lognormal skies and of N-body shells."""

import math
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values
from jaxlens.analyses.des.sizes import Size
from jaxlens.analyses.runs import shell_edges
from jaxlens.cosmology import PowerTable, RedshiftDistribution, matter_power
from jaxlens.geometry import Sphere, alm_to_map, healpix_window, map_to_alm
from jaxlens.io import Shells, degrade_mask
from jaxlens.simulate import LognormalModel, baryon_suppression, lognormal_model, stream_lognormal
from jaxlens.survey import (
    MockPlan,
    TracedSky,
    des_like_mask,
    des_y3_cosmology,
    des_y3_survey,
    observe_sky,
    trace_sky,
)

FOOTPRINTS = 4

#: With 12 shells, the nearest bin's spectra would be 5% above those of a finer lightcone.
_SHELLS_TO_IMITATE = 24

#: The simulation of the paper's figure 7, with a mild alignment. The rest are prior means.
FIDUCIAL = {"Omega_m": 0.29, "S8": 0.82, "w0": -0.83, "A_IA": 0.5}

Parameters = Mapping[str, Any]


def _per_bin(p: Parameters, name: str) -> Array:
    return jnp.stack([p[f"{name}_{i}"] for i in range(1, 5)], axis=-1)


class Mocks(eqx.Module):
    """The forward model: four footprints of four bins from each sky.

    Args:
        size: The resolution and shells.
        like: N-body shells to imitate. The galaxies and the matter then end where the
            shells do, the band limit is at most 1.5 times their nside, and there are at least
            24 shells.
        mask: The observed share of each pixel, at the resolution of `size` or finer.
            Pixels that are half observed or less are dropped. By default, `des_like_mask`.
        nz: Four redshift distributions; by default those of `des_y3_survey`.
    """

    plan: MockPlan
    share: Array
    z_edges: Array

    def __init__(
        self,
        size: Size,
        like: Shells | None = None,
        mask: Values | None = None,
        nz: RedshiftDistribution | None = None,
    ) -> None:
        survey, nside, lmax = des_y3_survey(nz), size.nside, 2 * size.nside
        # The margin holds the galaxies that a shift of n(z) moves outwards.
        depth, count = float(survey.nz.z[-1]) + 0.1, size.shells
        if like is not None:
            lmax = min(lmax, 3 * like.nside // 2)
            nside = min(nside, 2 ** math.ceil(math.log2(lmax / 2)))
            depth = min(depth, float(like.z_edges[-1]))
            count = max(count, _SHELLS_TO_IMITATE)
            survey = des_y3_survey(nz, z_max=depth)
        share = des_like_mask(nside) if mask is None else degrade_mask(mask, nside)
        self.share = jax.device_put(np.where(share > 0.5, share, 0).astype(np.float32))
        self.z_edges = jax.device_put(shell_edges(count, depth))
        self.plan = MockPlan(
            Sphere(nside, lmax),
            survey,
            self.share,
            footprints=FOOTPRINTS,
            window=healpix_window(nside, np.arange(lmax + 1), spin=2),
            steady_noise=True,
            allow_missing_matter=like is not None,
        )

    @property
    def sphere(self) -> Any:
        """The pixels and the band limit."""
        return self.plan.geometry

    def sky(self, key: Array, p: Parameters, power: PowerTable | None = None) -> TracedSky:
        """Draw and trace a lognormal lightcone, for parameters named as in `des_y3_priors`."""
        return _trace(key, self, p, _model(self, p, power))

    def sky_of_shells(self, key: Array, p: Parameters, shells: Shells) -> TracedSky:
        """Trace N-body shells with their own cosmology, and the n(z) and alignments of `p`."""
        native = Sphere(shells.nside, self.sphere.lmax, spins=(0,))
        # The plan applies the window of the survey's pixels, in place of that of the shells'.
        window = healpix_window(shells.nside, native.ell)
        resampled = (alm_to_map(map_to_alm(x, native) / window, self.sphere) for x in shells.delta)
        options = {"eta_IA": p["eta_IA"], "dz": _per_bin(p, "dz")}
        return trace_sky(key, shells.cosmology, resampled, shells.z_edges, self.plan, **options)

    def observe(
        self, key: Array | None, sky: TracedSky, p: Parameters, source_bias: Any = 1.0
    ) -> Array:
        """Noisy `(footprint, bin, npix)`. `A_IA` and `m_i` have one value for each footprint."""
        return _observe(key, self, sky, p, source_bias)

    def baryonified_power(self, p: Parameters) -> PowerTable:
        """Halofit with feedback, which is held constant beyond the range of its fit."""
        k, z = np.geomspace(1e-5, 1e5, 1024), np.linspace(0, float(self.z_edges[-1]), 128)
        power = matter_power(des_y3_cosmology(p), k, z[:, None])
        suppression = baryon_suppression(np.minimum(k, 10), z[:, None])
        return PowerTable(k, z, np.multiply(power, suppression), extrapolate=True)


@jax.jit
def _model(mocks: Mocks, p: Parameters, power: PowerTable | None) -> LognormalModel:
    return lognormal_model(des_y3_cosmology(p), mocks.z_edges, mocks.sphere, power=power)


@jax.jit
def _trace(key: Array, mocks: Mocks, p: Parameters, model: LognormalModel) -> TracedSky:
    shells_key, nz_key = jax.random.split(key)
    shells = stream_lognormal(shells_key, model, mocks.sphere)
    options = {"eta_IA": p["eta_IA"], "dz": _per_bin(p, "dz")}
    return trace_sky(nz_key, des_y3_cosmology(p), shells, mocks.z_edges, mocks.plan, **options)


@jax.jit
def _observe(
    key: Array | None, mocks: Mocks, sky: TracedSky, p: Parameters, source_bias: Any
) -> Array:
    options = {"A_IA": p["A_IA"][:, None], "m": _per_bin(p, "m"), "source_bias": source_bias}
    return observe_sky(key, sky, mocks.plan, **options)
