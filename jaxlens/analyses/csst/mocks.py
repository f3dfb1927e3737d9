"""CSST-like observations, of lognormal skies and of N-body shells."""

import itertools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens.analyses.csst.blocks import SkyBlocks
from jaxlens.analyses.csst.config import Config
from jaxlens.analyses.csst.galaxies import read_galaxies
from jaxlens.analyses.csst.observer import Observation, Observer
from jaxlens.analyses.csst.sizes import BLOCKS, CROP_ARCMIN, Size
from jaxlens.analyses.lightcone import edges_through, shell_model
from jaxlens.analyses.suite import Suite
from jaxlens.cosmology import Cosmology
from jaxlens.geometry import Patch, healpix_window
from jaxlens.geometry.base import ARCMIN
from jaxlens.geometry.harmonic import scale_modes
from jaxlens.io import Shells
from jaxlens.lensing import born_convergence, raytrace
from jaxlens.simulate import LognormalModel, draw_lognormal
from jaxlens.summaries import shear_from_channels, shear_to_channels
from jaxlens.survey import Survey, add_shape_noise, random_crop, random_mask

#: The papers' resolution. Finer shells are degraded to it as they are read.
LARGEST_NSIDE = 512

_DEEPEST_SOURCE = 3.6
#: The slope of the shear's spectrum at multipoles of thousands, for what aliases from there.
_SLOPE = -1.4
_NYQUIST_PER_PIXEL = 10800 / CROP_ARCMIN


class Mocks(eqx.Module):
    """The forward model of a sample: four masked blocks of 6.4 x 6.4 square degrees.

    Real galaxies sample every scale, and a pixel holds their mean. So the mocks of a catalogue
    are made on pixels half as wide, and averaged. Otherwise they are values at points.

    Args:
        size: The resolution, shells and slices.
        like: N-body shells to imitate. The galaxies and the matter then end where
            the shells do, and the mocks get their pixel window and a band limit of
            1.5 nside, or as much of that as `size` resolves.
        config: The survey; by default, the paper's.
        suite: N-body runs that give the matter up to that band limit, as far as they reach.
            The lognormal shells then hold only the rest.

    Attributes:
        window: What multiplies the modes of each lognormal shell, if anything.
        seen: A catalogue's masks, in place of random ones.
        variance: That of its noise.
        nside: The resolution at which N-body shells are used.
        near: How many of the shells the suite's runs reach.
    """

    field: Patch
    survey: Survey
    z_edges: Array
    window: Array | None
    observer: Observer
    seen: Array | None
    variance: Array | None
    nside: int | None = eqx.field(static=True)
    band_limit: int | None = eqx.field(static=True)
    near: int = eqx.field(static=True)
    multiplane: bool = eqx.field(static=True)

    def __init__(
        self,
        size: Size,
        like: Shells | None = None,
        config: Config | None = None,
        suite: Suite | None = None,
    ) -> None:
        pixels, z_max, self.nside, self.band_limit = size.crop_pixels, None, None, None
        if like is not None:
            self.nside, z_max = like.nside, min(float(like.z_edges[-1]), _DEEPEST_SOURCE)
            # Pixels need be no finer than to resolve twice the band limit.
            pixels = min(pixels, max(16, 8 * math.ceil(3 * like.nside / _NYQUIST_PER_PIXEL / 8)))
        highest = 2 / 3 * _NYQUIST_PER_PIXEL * pixels
        if suite is not None:
            self.nside = suite.nside(min(2 ** math.ceil(math.log2(highest / 1.5)), LARGEST_NSIDE))
        if self.nside is not None:
            self.band_limit = int(min(1.5 * self.nside, highest))

        crop = Patch((pixels, pixels), CROP_ARCMIN / pixels)
        self.survey, *maps = read_galaxies(config or Config(), size.subsets, crop, z_max)
        self.seen, self.variance = jax.device_put(maps)
        self.observer = Observer(crop, self.survey, self.seen is not None)
        split = 1 if self.seen is None else 2
        side = split * min(size.field_pixels, 8 * pixels)
        self.field = Patch((side, side), crop.pixel_arcmin / split)
        depth = z_max or float(self.survey.nz.z[-1])
        z_edges, near = edges_through(size.shells, depth, depth if suite is None else suite.depth)
        self.z_edges, self.near = jax.device_put(z_edges), 0 if suite is None else near

        ell, self.multiplane = self.field.ell[None], size.multiplane
        self.window = None if split == 1 else _averaging(self.field)[None]
        if self.nside is not None and self.band_limit is not None:
            low = ell <= self.band_limit + 0.5
            if suite is None:
                self.window = healpix_window(self.nside, ell) * low
            else:
                rest = ~low | (np.arange(size.shells) >= near)[:, None]
                self.window = rest * (1.0 if self.window is None else self.window)

    @property
    def crop(self) -> Patch:
        """The pixels of a block."""
        return self.observer.crop

    def shear(self, key: Array, parameters: Any, model: LognormalModel | None = None) -> Array:
        """Noise-free lognormal `(block, slice, ny, nx)` for the six parameters of `PRIOR`."""
        shells_key, crop_key = jax.random.split(key)
        cosmo, field = Cosmology(*parameters), self.field
        delta = draw_lognormal(shells_key, model or self.model(parameters), field)
        modes = field.to_harmonic(delta[:, None])
        modes = modes if self.window is None else scale_modes(modes, self.window[:, None])
        if self.multiplane:
            delta = field.from_harmonic(modes[:, 0])
            rays = raytrace(cosmo, delta, self.z_edges, self.survey.nz, field)
            return self._crops(crop_key, rays.gamma)
        gamma = self._crops(
            crop_key, field.from_harmonic(scale_modes(modes, field.shear_factor), 2)
        )
        # Born is linear, so it can act last, on the shear of each shell's crop.
        parts = jnp.stack([gamma.real, gamma.imag]).transpose(2, 0, 1, 3, 4)
        parts = born_convergence(cosmo, parts, self.z_edges, self.survey.nz)
        return jax.lax.complex(parts[:, 0], parts[:, 1]).swapaxes(0, 1)

    def model(self, parameters: Any) -> LognormalModel:
        """What `shear` needs of a cosmology, for those who draw many samples of one."""
        return shell_model(Cosmology(*parameters), self.z_edges, self.field)

    def blocks(self) -> SkyBlocks:
        """What cuts N-body shells. Those of a suite exchange their pixel window for the mocks'."""
        nside, band_limit = self.nside, self.band_limit
        if nside is None or band_limit is None:
            raise ValueError("these mocks were made for no N-body shells")

        def window(ell: Array) -> Array:
            own = 1 if self.seen is None else _pixel_window(self.crop, ell)
            return own / healpix_window(nside, ell)

        exchange = window if self.near else None
        return SkyBlocks(nside, band_limit, self.crop, exchange, self.multiplane)

    def shear_of_shells(self, key: Array, shells: Shells) -> Array:
        """Noise-free `(group, block, slice, ny, nx)` of the 27 sky groups of N-body shells."""
        blocks = self.blocks()(shells.cosmology, shells.delta, shells.z_edges, self.survey)
        return random_crop(key, blocks, self.crop.shape)

    def noisy(self, key: Array, gamma: Array) -> tuple[Array, Array]:
        """The shear of a sample's galaxies, and its masks."""
        noise_key, mask_key = jax.random.split(key)
        counts = None
        if self.variance is not None:
            variance = jnp.where(self.variance > 0, self.variance, jnp.inf)
            counts = self.survey.sigma_e[None, :, None, None] ** 2 / variance
        noisy = add_shape_noise(noise_key, gamma, self.survey, self.crop, counts=counts)
        return noisy, self._mask(mask_key)

    def observe(self, key: Array, gamma: Array) -> Observation:
        """Add noise and masks to a sample, and denoise and summarise it."""
        return self.observer(*self.noisy(key, gamma))

    def signal(self, gamma: Array) -> Array:
        """The little of a noise-free sample that `observe_signal` needs, in half precision."""
        return shear_to_channels(self.observer.modes.project(gamma, self.crop)).astype(jnp.float16)

    def observe_signal(self, key: Array, signal: Array) -> tuple[Array, Array]:
        """The `modes` and "cl" of `observe`, at a fraction of the cost, and with uniform depth."""
        noise_key, mask_key = jax.random.split(key)
        observer, mask = self.observer, self._mask(mask_key)
        noisy = observer.modes.add_noise(noise_key, shear_from_channels(signal), self.crop)
        modes = observer.masked(noisy, mask)
        return modes, observer.summaries.cl(modes, mask)

    def draw(self, key: Array, parameters: Any) -> Observation:
        """Simulate and observe one sample."""
        sky_key, survey_key = jax.random.split(key)
        return self.observe(survey_key, self.shear(sky_key, parameters))

    def _crops(self, key: Array, gamma: Array) -> Array:
        """Cut `(block, map, ny, nx)` from maps of the field."""
        # The blocks are quarters of one field. A small periodic field for each would lack
        # large-scale shear and favour its axes, and so bias Omega_m on a real sky.
        half, (n, _) = self.field.shape[0] // 2, self.crop.shape
        quarters = gamma.reshape(-1, 2, half, 2, half).transpose(1, 3, 0, 2, 4)
        split = round(self.crop.pixel_arcmin / self.field.pixel_arcmin)
        crops = random_crop(key, jax.lax.collapse(quarters, 0, 2), (split * n, split * n))
        return crops.reshape(BLOCKS, -1, n, split, n, split).mean((3, 5))

    def _mask(self, key: Array) -> Array:
        return random_mask(key, self.crop, (BLOCKS,)) if self.seen is None else self.seen


def _pixel_window(patch: Patch, ell: Array) -> Array:
    """That along an axis. Up to two thirds of the Nyquist multipole, others are within 0.5%."""
    return jnp.sinc(ell * (patch.pixel_arcmin * ARCMIN / (2 * math.pi)))


def _averaging(field: Patch) -> Array:
    """What gives each mode the power of pixel averages: their window, and their aliases."""
    y, x = np.fft.fftfreq(field.shape[0])[:, None], np.fft.rfftfreq(field.shape[1])[None]
    own, power = np.maximum(np.hypot(y, x), 1e-9), 0
    for dy, dx in itertools.product(range(-2, 3), repeat=2):
        ratio = np.maximum(np.hypot(y + dy, x + dx) / own, 1)
        power += (np.sinc(y + dy) * np.sinc(x + dx)) ** 2 * ratio**_SLOPE
    return jnp.asarray(np.sqrt(power).ravel())
