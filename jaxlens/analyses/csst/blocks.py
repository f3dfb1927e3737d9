"""The shear of N-body shells, in flat blocks."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxlens.cosmology import Cosmology
from jaxlens.geometry import (
    Patch,
    PatchCutter,
    Sphere,
    alm_to_map,
    cut_patches,
    map_to_alm,
    sky_block_centres,
)
from jaxlens.geometry.harmonic import scale_modes
from jaxlens.lensing import born_convergence, raytrace
from jaxlens.survey import Survey

GROUPS = 27


class SkyBlocks(eqx.Module):
    """Cuts the paper's 27 groups of four blocks, each twice as wide as a crop.

    Args:
        nside: That of the shells.
        band_limit: The highest multipole that is kept.
        crop: The pixels.
        window: A function of the multipoles that multiplies the modes.
        multiplane: Whether to trace rays, in place of the Born approximation.
    """

    sky: Sphere
    fine: Sphere
    cutter: PatchCutter
    window: Array
    multiplane: bool = eqx.field(static=True)

    def __init__(
        self, nside: int, band_limit: int, crop: Patch, window: Any, multiplane: bool
    ) -> None:
        self.sky = Sphere(nside, band_limit, spins=(0, 2) if multiplane else (0,))
        # On these finer pixels, interpolation keeps 99.8% of the power at the band limit.
        self.fine = Sphere(math.ceil(4 / 3 * band_limit), band_limit, spins=(2,))
        block = Patch([2 * n for n in crop.shape], crop.pixel_arcmin)
        self.cutter = PatchCutter(self.fine.nside, block, *sky_block_centres())
        self.window, self.multiplane = (window or jnp.ones_like)(self.sky.ell), multiplane

    def __call__(self, cosmo: Cosmology, delta: Any, z_edges: Any, survey: Survey) -> Array:
        """`(group, block, slice, ny, nx)`. Galaxies behind the shells are lensed by them alone."""
        sky, lightcone = self.sky, (cosmo, delta, z_edges, survey.nz)
        if self.multiplane:
            gamma = raytrace(*lightcone, sky, iterations=1, allow_missing_matter=True).gamma
            modes = map_to_alm(gamma, sky, spin=2)
        else:
            kappa = born_convergence(*lightcone, allow_missing_matter=True)
            e_mode = scale_modes(map_to_alm(kappa, sky), sky.shear_factor)
            modes = jnp.stack([e_mode, 0 * e_mode], 1)

        def cut(modes: Array) -> Array:
            gamma = alm_to_map(scale_modes(modes, self.window), self.fine, spin=2)
            return cut_patches(gamma, self.cutter, spin=2)

        # The fine maps of one bin are held at a time.
        blocks = jax.lax.map(cut, modes.reshape(survey.bins, -1, *modes.shape[1:]))
        return jax.lax.collapse(blocks, 0, 2).transpose(1, 2, 0, 3, 4)
