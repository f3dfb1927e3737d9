"""The source galaxies of a survey."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import Values, as_floating, nan_unless, on_host, require
from jaxlens.cosmology import RedshiftDistribution
from jaxlens.geometry import Geometry
from jaxlens.geometry.base import ARCMIN


class Survey(eqx.Module):
    """Source galaxies in redshift slices, each of which makes one shear map.

    Args:
        nz: The true redshifts of each slice.
        density_arcmin2: Galaxies per square arcminute in each slice, not in all
            of them together: one number, or one for each slice.
        sigma_e: The dispersion of each component of the intrinsic ellipticity:
            one number, or one for each slice.
        bins: How many tomographic bins the slices form, each of the same number
            of consecutive slices. By default every slice is a bin.
    """

    nz: RedshiftDistribution
    density_arcmin2: Array
    sigma_e: Array
    bins: int = eqx.field(static=True)

    def __init__(
        self,
        nz: RedshiftDistribution,
        density_arcmin2: Values,
        sigma_e: Values,
        bins: int | np.integer | None = None,
    ) -> None:
        slices = len(nz.weights)
        bins = slices if bins is None else bins
        if bins not in range(1, slices + 1) or slices % bins:
            raise ValueError(f"bins must divide the {slices} slices of nz, but is {bins}")
        density = _per_slice("density_arcmin2", density_arcmin2, slices)
        sigma = _per_slice("sigma_e", sigma_e, slices)
        self.nz = nz
        self.density_arcmin2 = _checked(
            density, (density > 0) & (density < np.inf), "density_arcmin2 must be finite, above 0"
        )
        self.sigma_e = _checked(sigma, (sigma >= 0) & (sigma < 1), "sigma_e must lie in [0, 1)")
        self.bins = int(bins)

    @property
    def slices(self) -> int:
        """The number of shear maps."""
        return self.density_arcmin2.shape[-1]

    @property
    def subsets(self) -> int:
        """The number of slices in each bin."""
        return self.slices // self.bins

    def truncate(self, z_max: Values) -> "Survey":
        """Drop the galaxies whose redshift is higher. The densities fall with them."""
        kept = (self.nz.weights * (self.nz.z <= z_max)[None]).sum(-1)
        return Survey(self.nz.truncate(z_max), kept * self.density_arcmin2, self.sigma_e, self.bins)

    def galaxies_per_pixel(self, geometry: Geometry) -> Float[Array, "*batch slices"]:
        """The mean number of each slice's galaxies in a pixel."""
        return self.density_arcmin2 * (geometry.pixel_area_sr / ARCMIN**2)


def _per_slice(name: str, value: Values, slices: int) -> Any:
    array = on_host(as_floating(name, value))
    if array.shape not in ((), (slices,)) or array.dtype.kind == "c":
        raise ValueError(
            f"{name} must be one real number, or one for each of the {slices} slices of nz, "
            f"but is {array.dtype} of shape {array.shape}"
        )
    return array * np.ones(slices, array.dtype)


def _checked(array: Any, good: Any, message: str) -> Array:
    valid = require(good, f"{message}, but is {array}")
    return jnp.asarray(array) if valid is True else nan_unless(valid, array)
