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
from jaxlens.lensing import born_convergence
from jaxlens.survey import Survey

GROUPS = 27


class SkyBlocks(eqx.Module):
    """Cuts the paper's 27 groups of four blocks, each twice as wide as a crop.

    Args:
        nside: That of the shells.
        band_limit: The highest multipole that is kept.
        crop: The pixels.
        window: A function of the multipoles that multiplies the modes.
    """

    sky: Sphere
    fine: Sphere
    cutter: PatchCutter
    factor: Array

    def __init__(self, nside: int, band_limit: int, crop: Patch, window: Any = None) -> None:
        self.sky = Sphere(nside, band_limit, spins=(0,))
        # On these finer pixels, interpolation keeps 99.8% of the power at the band limit.
        self.fine = Sphere(math.ceil(4 / 3 * band_limit), band_limit, spins=(2,))
        block = Patch([2 * n for n in crop.shape], crop.pixel_arcmin)
        self.cutter = PatchCutter(self.fine.nside, block, *sky_block_centres())
        self.factor = self.sky.shear_factor * (1 if window is None else window(self.sky.ell))

    def __call__(self, cosmo: Cosmology, delta: Any, z_edges: Any, survey: Survey) -> Array:
        """`(group, block, slice, ny, nx)`. Galaxies behind the shells are lensed by them alone."""
        kappa = born_convergence(cosmo, delta, z_edges, survey.nz, allow_missing_matter=True)
        e_mode = map_to_alm(kappa, self.sky) * self.factor[None]

        def cut(e: Array) -> Array:
            gamma = alm_to_map(jnp.stack([e, 0 * e], 1), self.fine, spin=2)
            return cut_patches(gamma, self.cutter, spin=2)

        # The fine maps of one bin are held at a time.
        blocks = jax.lax.map(cut, e_mode.reshape(survey.bins, survey.subsets, -1))
        return jax.lax.collapse(blocks, 0, 2).transpose(1, 2, 0, 3, 4)
