"""DES-like shear maps, of lognormal skies and of N-body shells."""

import math
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens.analyses.des.config import Config
from jaxlens.analyses.des.depth import clustering_spectra, without_clustering
from jaxlens.analyses.des.galaxies import read_galaxies
from jaxlens.analyses.des.sizes import Size
from jaxlens.analyses.lightcone import edges_through, shell_model
from jaxlens.analyses.suite import Suite
from jaxlens.cosmology import PowerTable, RedshiftDistribution, matter_power
from jaxlens.geometry import Sphere, alm_to_map, healpix_window, map_to_alm
from jaxlens.io import Shells
from jaxlens.simulate import (
    LognormalModel,
    baryon_suppression,
    draw_lognormal,
    stream_lognormal,
)
from jaxlens.survey import MockPlan, TracedSky, des_y3_cosmology, observe_sky, trace_sky

#: With 12 shells, the nearest bin's spectra would be 5% above those of a finer lightcone.
_SHELLS_TO_IMITATE = 24

#: The simulation of the paper's figure 7, with a mild alignment. The rest are prior means.
FIDUCIAL = {"Omega_m": 0.29, "S8": 0.82, "w0": -0.83, "A_IA": 0.5}

Parameters = Mapping[str, Any]


class Mocks(eqx.Module):
    """The forward model: several footprints of every bin from each sky.

    Args:
        size: The resolution and shells.
        like: N-body shells to imitate. The galaxies and the matter then end where the
            shells do, the band limit is at most 1.5 times their nside, and there are at least
            24 shells.
        config: The survey; by default, one like DES Year 3.
        suite: N-body runs to make the mocks of. The resolution is then at most theirs.

    Attributes:
        nz: The redshifts of the bins, without their errors.
        near: How many of the shells the runs fill. The others are lognormal.
        window: The pixel window, which the runs' shells have already.
    """

    plan: MockPlan
    nz: RedshiftDistribution
    share: Array
    z_edges: Array
    window: Array
    near: int = eqx.field(static=True)

    def __init__(
        self,
        size: Size,
        like: Shells | None = None,
        config: Config | None = None,
        suite: Suite | None = None,
    ) -> None:
        nside = size.nside if suite is None else suite.nside(size.nside)
        lmax, count, z_max = 2 * nside, size.shells, None
        if like is not None:
            lmax = min(lmax, 3 * like.nside // 2)
            nside = min(nside, 2 ** math.ceil(math.log2(lmax / 2)))
            count, z_max = max(count, _SHELLS_TO_IMITATE), float(like.z_edges[-1])
        galaxies = read_galaxies(config or Config(), nside, z_max)
        # The margin holds the galaxies that a shift of n(z) moves outwards.
        depth = min(float(galaxies.survey.nz.z[-1]) + 0.1, z_max or math.inf)
        z_edges, near = edges_through(count, depth, depth if suite is None else suite.depth)
        self.nz, self.near = galaxies.survey.nz, 0 if suite is None else near
        self.share, self.z_edges = jax.device_put((galaxies.share, z_edges))
        self.window = jnp.asarray(healpix_window(nside, np.arange(lmax + 1), spin=2))
        sphere, variance = Sphere(nside, lmax), galaxies.variance
        if variance is not None:
            spectra = clustering_spectra(galaxies.survey.nz, z_edges, lmax)
            spectra = spectra * np.square(self.window) if self.near else spectra
            variance = without_clustering(variance, galaxies.share, sphere, spectra)
        self.plan = MockPlan(
            sphere,
            galaxies.survey,
            self.share,
            footprints=galaxies.footprints,
            variance=variance,
            realisations=galaxies.realisations,
            window=None if self.near else self.window,
            steady_noise=True,
            multiplane=size.multiplane,
            allow_missing_matter=like is not None,
        )

    @property
    def footprints(self) -> int:
        """The mocks in each draw."""
        return len(self.plan.footprints.overlap)

    @property
    def sphere(self) -> Any:
        """The pixels and the band limit."""
        return self.plan.geometry

    def model(self, p: Parameters, power: PowerTable | None = None) -> LognormalModel:
        """The lognormal shells of parameters that are named as in `des_y3_priors`."""
        return _model(self, p, power)

    def sky(self, key: Array, p: Parameters, model: LognormalModel | None = None) -> TracedSky:
        """Draw and trace a lognormal lightcone: by default, that of `model(p)`."""
        return _trace(key, self, p, model or self.model(p))

    def sky_of_run(self, key: Array, p: Parameters, delta: Array) -> TracedSky:
        """Trace the `near` shells of a run, and lognormal ones behind them."""
        shells_key, nz_key = jax.random.split(key)
        cosmo, rest = des_y3_cosmology(p), self.z_edges[self.near :]
        if len(rest) > 1:
            model = shell_model(cosmo, rest, self.sphere, window=self.window)
            delta = jnp.concatenate([delta, draw_lognormal(shells_key, model, self.sphere)])
        return self._trace(nz_key, cosmo, delta, self.z_edges, p)

    def sky_of_shells(self, key: Array, p: Parameters, shells: Shells) -> TracedSky:
        """Trace N-body shells with their own cosmology, and the n(z) and alignments of `p`."""
        native = Sphere(shells.nside, self.sphere.lmax, spins=(0,))
        # The plan applies the window of the survey's pixels, in place of that of the shells'.
        window = healpix_window(shells.nside, native.ell)
        resampled = (alm_to_map(map_to_alm(x, native) / window, self.sphere) for x in shells.delta)
        return self._trace(key, shells.cosmology, resampled, shells.z_edges, p)

    def observe(self, key: Array | None, sky: TracedSky, p: Parameters) -> Array:
        """Noisy `(footprint, bin, npix)`. `A_IA` and `m_i` have one value for each footprint."""
        return _observe(key, self, sky, p)

    def baryonified_power(self, p: Parameters) -> PowerTable:
        """Halofit with feedback, which is held constant beyond the range of its fit."""
        k, z = np.geomspace(1e-5, 1e5, 1024), np.linspace(0, float(self.z_edges[-1]), 128)
        power = matter_power(des_y3_cosmology(p), k, z[:, None])
        suppression = baryon_suppression(np.minimum(k, 10), z[:, None])
        return PowerTable(k, z, np.multiply(power, suppression), extrapolate=True)

    def _per_bin(self, p: Parameters, name: str) -> Array:
        return jnp.stack([p[f"{name}_{i + 1}"] for i in range(self.plan.bins)], axis=-1)

    def _trace(self, key: Array, cosmo: Any, shells: Any, z_edges: Any, p: Parameters) -> TracedSky:
        options = {"eta_IA": p["eta_IA"], "dz": self._per_bin(p, "dz")}
        return trace_sky(key, cosmo, shells, z_edges, self.plan, **options)


@jax.jit
def _model(mocks: Mocks, p: Parameters, power: PowerTable | None) -> LognormalModel:
    return shell_model(des_y3_cosmology(p), mocks.z_edges, mocks.sphere, power=power)


@jax.jit
def _trace(key: Array, mocks: Mocks, p: Parameters, model: LognormalModel) -> TracedSky:
    shells_key, nz_key = jax.random.split(key)
    shells = stream_lognormal(shells_key, model, mocks.sphere)
    return mocks._trace(nz_key, des_y3_cosmology(p), shells, mocks.z_edges, p)


@jax.jit
def _observe(key: Array | None, mocks: Mocks, sky: TracedSky, p: Parameters) -> Array:
    options = {"A_IA": p["A_IA"][:, None], "m": mocks._per_bin(p, "m")}
    return observe_sky(key, sky, mocks.plan, source_bias=p["source_bias"], **options)
