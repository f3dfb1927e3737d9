"""From the noisy shear of a sample to its summaries, and to the inputs of the networks."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from jaxlens.analyses.catalogue import without_mean
from jaxlens.analyses.csst.config import FIDUCIAL
from jaxlens.analyses.csst.summaries import Summaries
from jaxlens.cosmology import Cosmology
from jaxlens.geometry import Patch
from jaxlens.summaries import RedshiftModes, denoise_shear, shear_to_channels
from jaxlens.survey import Survey

#: The summaries that no network makes, and those that one does.
FIXED, LEARNT = ("cl", "cl_moments", "xi"), ("transformer", "hybrid")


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

    def summarise(self, transformer: Any, hybrid: Any) -> dict[str, Array]:
        """All five summaries, and the "mean" and "sigma" of the Transformer's Gaussian head."""
        head, learnt = transformer(self.maps), hybrid(self.modes, self.fixed["cl"])
        own = {"transformer": head.features, "hybrid": learnt, "mean": head.mean}
        return self.fixed | own | {"sigma": head.sigma}


class Observer(eqx.Module):
    """Measures mocks and real galaxies alike.

    Args:
        crop: The pixels of a block.
        survey: The slices, whose redshifts and noise decide the modes.
        of_catalogue: Whether to remove each slice's mean shear, as is done to a catalogue.
    """

    crop: Patch
    modes: RedshiftModes
    summaries: Summaries
    bins: int = eqx.field(static=True)
    of_catalogue: bool = eqx.field(static=True)

    def __init__(self, crop: Patch, survey: Survey, of_catalogue: bool) -> None:
        self.crop, self.bins, self.of_catalogue = crop, survey.bins, of_catalogue
        self.modes, self.summaries = RedshiftModes(Cosmology(*FIDUCIAL), survey), Summaries(crop)

    def __call__(self, noisy: Array, mask: Array) -> Observation:
        """Denoise and summarise `(block, slice, ny, nx)` under masks `(block, ny, nx)`."""
        noisy = self.masked(noisy, mask)
        denoised, modes = self.denoise(noisy, mask), self.modes.project(noisy, self.crop)
        cl = self.summaries.cl(modes, mask)
        fixed = {
            "xi": self.summaries.xi(denoised, mask),
            "cl": cl,
            "cl_moments": jnp.append(cl, self.summaries.moments(modes, mask)),
        }
        return Observation(shear_to_channels(denoised), modes, fixed)

    @property
    def reduction(self) -> int:
        """How many slices are averaged: two, as in the paper, if that leaves a multiple of 8."""
        return 1 if self.modes.weights.shape[1] % 16 else 2

    def denoise(self, noisy: Array, mask: Array, **options: Any) -> Array:
        """`denoise_shear` for this survey."""
        options |= {"bins": self.bins, "reduction": self.reduction}
        return denoise_shear(noisy, self.crop, mask, **options)

    def masked(self, gamma: Array, mask: Array) -> Array:
        """Slices or modes as they are measured, with zero where they are masked."""
        if self.of_catalogue:
            return without_mean(gamma, mask[:, None], (0, 2, 3))
        return jnp.where(mask[:, None], gamma, 0)

    def masked_modes(self, noisy: Array, mask: Array) -> Array:
        """The redshift modes of a sample's slices."""
        return self.masked(self.modes.project(noisy, self.crop), mask)
