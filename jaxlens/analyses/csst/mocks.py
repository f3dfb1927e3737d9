"""CSST-like observations, of lognormal skies and of N-body shells, and their summaries."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxlens.analyses.csst.sizes import Size
from jaxlens.analyses.csst.summaries import Summaries
from jaxlens.analyses.runs import shell_edges
from jaxlens.cosmology import Cosmology
from jaxlens.geometry import (
    Patch,
    PatchCutter,
    Sphere,
    alm_to_map,
    cut_patches,
    healpix_window,
    map_to_alm,
    sky_block_centres,
)
from jaxlens.io import Shells
from jaxlens.lensing import born_convergence, shear_from_convergence
from jaxlens.simulate import draw_lognormal, lognormal_model
from jaxlens.summaries import RedshiftModes, denoise_shear, shear_from_channels, shear_to_channels
from jaxlens.survey import Survey, add_shape_noise, csst_survey, random_crop, random_mask

#: The paper's uniform priors, in the order of `Cosmology`'s arguments.
PRIOR = {
    "Omega_m": (0.15, 0.45),
    "sigma8": (0.5, 1.3),
    "w0": (-1.25, -0.75),
    "h": (0.65, 0.75),
    "Omega_b": (0.04, 0.05),
    "n_s": (0.93, 1.0),
}
#: The paper's test cosmology, with the other parameters at the centres of their priors.
FIDUCIAL = (0.3062, 0.7615, -1.0, 0.7, 0.045, 0.965)

_BLOCKS = 4
_CROP_ARCMIN = 384.0
_DEEPEST_SOURCE = 3.6


class Observation(eqx.Module):
    """What is made of one sample.

    Attributes:
        maps: The Transformer's input, `(2, slice, block, ny, nx)`.
        modes: The hybrid compressor's input, complex `(block, mode, ny, nx)`.
        fixed: The summaries "xi", "cl" and "cl_moments".
    """

    maps: Any
    modes: Any
    fixed: dict[str, Any]


class Mocks(eqx.Module):
    """The forward model of a sample: four masked blocks of 6.4 x 6.4 square degrees.

    Args:
        size: The resolution, shells and slices.
        like: N-body shells to imitate. The galaxies and the matter then end where
            the shells do, and the mocks get their pixel window and a band limit of
            1.5 nside, or as much of that as `size` resolves.
    """

    field: Patch
    crop: Patch
    survey: Survey
    z_edges: Array
    window: Array | None
    modes: RedshiftModes
    summaries: Summaries
    band_limit: int | None = eqx.field(static=True)

    def __init__(self, size: Size, like: Shells | None = None) -> None:
        pixels, depth = size.crop_pixels, _DEEPEST_SOURCE
        self.band_limit = None
        if like is not None:
            depth = min(float(like.z_edges[-1]), depth)
            # Pixels need be no finer than to resolve twice the band limit.
            nyquist_per_pixel = 10800 / _CROP_ARCMIN
            pixels = min(pixels, max(16, 8 * math.ceil(3 * like.nside / nyquist_per_pixel / 8)))
            self.band_limit = int(min(1.5 * like.nside, 2 / 3 * nyquist_per_pixel * pixels))
        self.crop = Patch((pixels, pixels), _CROP_ARCMIN / pixels)
        self.field = Patch((min(size.field_pixels, 8 * pixels),) * 2, self.crop.pixel_arcmin)
        self.survey = csst_survey(subsets=size.subsets, z_max=None if like is None else depth)
        self.z_edges = jax.device_put(shell_edges(size.shells, depth))
        self.window = None
        if like is not None and self.band_limit is not None:
            ell = self.field.spectrum_ell
            self.window = healpix_window(like.nside, ell) * (ell <= self.band_limit + 0.5)
        self.modes = RedshiftModes(Cosmology(*FIDUCIAL), self.survey)
        self.summaries = Summaries(self.crop)

    def shear(self, key: Array, parameters: Any) -> Array:
        """Noise-free `(block, slice, ny, nx)` for the six parameters of `PRIOR`."""
        shells_key, crop_key = jax.random.split(key)
        cosmo = Cosmology(*parameters)
        model = lognormal_model(cosmo, self.z_edges, self.field, window=self.window)
        gamma = shear_from_convergence(draw_lognormal(shells_key, model, self.field), self.field)
        # The blocks are quarters of one field. A small periodic field for each would lack
        # large-scale shear and favour its axes, and so bias Omega_m on a real sky.
        half = self.field.shape[0] // 2
        quarters = gamma.reshape(-1, 2, half, 2, half).transpose(1, 3, 0, 2, 4)
        gamma = random_crop(crop_key, jax.lax.collapse(quarters, 0, 2), self.crop.shape)
        # Born is linear, so it can act last, on the shear of each shell's crop.
        parts = jnp.stack([gamma.real, gamma.imag]).transpose(2, 0, 1, 3, 4)
        parts = born_convergence(cosmo, parts, self.z_edges, self.survey.nz)
        return jax.lax.complex(parts[:, 0], parts[:, 1]).swapaxes(0, 1)

    def shear_of_shells(self, key: Array, shells: Shells) -> Array:
        """Noise-free `(group, block, slice, ny, nx)` of the 27 sky groups of N-body shells."""
        assert self.band_limit is not None
        kappa = born_convergence(shells.cosmology, shells.delta, shells.z_edges, self.survey.nz)
        sky = Sphere(shells.nside, self.band_limit, spins=(0,))
        e_mode = map_to_alm(kappa, sky) * sky.shear_factor[None]
        # On these finer pixels, interpolation keeps 99.8% of the power at the band limit.
        fine = Sphere(math.ceil(4 / 3 * self.band_limit), self.band_limit, spins=(2,))
        block = Patch([2 * n for n in self.crop.shape], self.crop.pixel_arcmin)
        cutter = PatchCutter(fine.nside, block, *sky_block_centres())
        blocks = jnp.concatenate(
            [
                cut_patches(alm_to_map(jnp.stack([e, 0 * e], 1), fine, spin=2), cutter, spin=2)
                for e in jnp.split(e_mode, self.survey.bins)
            ]
        )
        return random_crop(key, blocks.transpose(1, 2, 0, 3, 4), self.crop.shape)

    def noisy(self, key: Array, gamma: Array) -> tuple[Array, Array]:
        """The shear of a sample's galaxies, and its masks."""
        noise_key, mask_key = jax.random.split(key)
        mask = random_mask(mask_key, self.crop, (_BLOCKS,))
        return add_shape_noise(noise_key, gamma, self.survey, self.crop), mask

    def observe(self, key: Array, gamma: Array) -> Observation:
        """Add noise and masks to a sample, and denoise and summarise it."""
        noisy, mask = self.noisy(key, gamma)
        denoised, modes = denoise_shear(noisy, self.crop, mask), self.masked_modes(noisy, mask)
        cl = self.summaries.cl(modes, mask)
        fixed = {
            "xi": self.summaries.xi(denoised, mask),
            "cl": cl,
            "cl_moments": jnp.append(cl, self.summaries.moments(modes, mask)),
        }
        return Observation(shear_to_channels(denoised), modes, fixed)

    def masked_modes(self, noisy: Array, mask: Array) -> Array:
        """The redshift modes of a sample's slices, with zero where they are masked."""
        return jnp.where(mask[:, None], self.modes.project(noisy, self.crop), 0)

    def signal(self, gamma: Array) -> Array:
        """The little of a noise-free sample that `observe_signal` needs, in half precision."""
        return shear_to_channels(self.modes.project(gamma, self.crop)).astype(jnp.float16)

    def observe_signal(self, key: Array, signal: Array) -> tuple[Array, Array]:
        """The `modes` and "cl" of `observe`, at a fraction of the cost."""
        noise_key, mask_key = jax.random.split(key)
        mask = random_mask(mask_key, self.crop, (_BLOCKS,))
        noisy = self.modes.add_noise(noise_key, shear_from_channels(signal), self.crop)
        modes = jnp.where(mask[:, None], noisy, 0)
        return modes, self.summaries.cl(modes, mask)

    def draw(self, key: Array, parameters: Any) -> Observation:
        """Simulate and observe one sample."""
        sky_key, survey_key = jax.random.split(key)
        return self.observe(survey_key, self.shear(sky_key, parameters))

    def draw_signal(self, key: Array, parameters: Any) -> Array:
        """Simulate the `signal` of one sample."""
        return self.signal(self.shear(key, parameters))
