"""Everything about a mock survey that is the same for every sky."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxlens._arrays import Values, as_floating, require
from jaxlens.cosmology import RedshiftDistribution
from jaxlens.geometry import Geometry
from jaxlens.geometry._weights import as_one_mask
from jaxlens.geometry.sightlines import require_sightlines
from jaxlens.simulate.gaussian import as_spectra
from jaxlens.survey.copies import Cover, Footprints
from jaxlens.survey.shapes import ShapeCatalogue
from jaxlens.survey.survey import Survey


class MockPlan(eqx.Module):
    """The galaxies, footprint and noise of a survey, for `mock_shear`.

    Build it once, outside `jax.jit`, and pass it in as an argument.

    Args:
        geometry: A `Sphere`, or a periodic `Patch`.
        survey: The n(z) of each bin, with the density and dispersion of Gaussian noise.
        mask: The share of each pixel that is observed, from 0 to 1. A partly observed
            pixel has fewer galaxies, and so more Gaussian noise. By default, all of it.
        footprints: How many copies of the footprint to cut from each sky.
        catalogue: Real galaxies, whose rotated shapes replace the Gaussian noise. In each
            bin, the pixels that hold none are then masked.
        variance: `(bin, *pixels)`, of each component of Gaussian noise, such as that of
            `io.read_catalogue`, in place of the survey's uniform depth. In each bin, the
            pixels where it is zero are masked.
        realisations: Samples of the n(z), all of one shape. Each sky draws one, in place
            of `survey.nz`.
        window: A multiplier on the shear at each `geometry.spectrum_ell`. Give shells of
            point values, such as lognormal ones, their `healpix_window` here. Shells of
            particle counts have it already.
        steady_noise: Whether to rescale each map's noise so that source clustering leaves its
            overall level alone. Voids are noisier, so at 7 arcmin the level otherwise rises
            by several per cent with b sigma8. A network would learn sigma8 from that, which
            real galaxies, whose shape dispersion is not known so well, do not allow.
        multiplane: Whether the shear of lensing comes from rays traced as in `raytrace`, in
            place of the Born approximation. Its terms with and without source clustering
            both change. The rest stays first order: the sources' overdensity and alignments
            are those at the undeflected pixel, counts are not magnified, and the shear is
            not reduced. The lenses have the band limit and `window`.
        iterations: For the analysis of each shell, as in `map_to_alm`.
        allow_missing_matter: As for `lensing_weights`.

    Attributes:
        footprints: The `Footprints`, whose `overlap` says how far the copies share sky.
    """

    geometry: Geometry
    footprints: Footprints
    cover: Cover = eqx.field(repr=False)
    nz: RedshiftDistribution = eqx.field(repr=False)
    variance: Array = eqx.field(repr=False)
    occupied: Array = eqx.field(repr=False)
    catalogue: ShapeCatalogue | None
    window: Any = eqx.field(repr=False)
    steady_noise: bool = eqx.field(static=True)
    multiplane: bool = eqx.field(static=True)
    iterations: Any = eqx.field(static=True)
    allow_missing_matter: bool = eqx.field(static=True)

    def __init__(
        self,
        geometry: Geometry,
        survey: Survey,
        mask: Values | None = None,
        *,
        footprints: Any = 1,
        catalogue: ShapeCatalogue | None = None,
        variance: Values | None = None,
        realisations: Sequence[RedshiftDistribution] | None = None,
        window: Values | None = None,
        steady_noise: bool = False,
        multiplane: bool = False,
        iterations: Any = 0,
        allow_missing_matter: bool = False,
    ) -> None:
        if multiplane:
            require_sightlines(geometry)
        share = as_one_mask(mask, geometry)
        require(share <= 1, "mask is the observed share of each pixel, so it cannot exceed 1")
        require(catalogue is None or variance is None, "give catalogue or variance, not both")
        name, given = ("catalogue", catalogue.variance) if catalogue else ("variance", variance)
        if given is None:
            galaxies = np.outer(survey.galaxies_per_pixel(geometry), share)
            occupied = galaxies > 0
            noise = np.square(survey.sigma_e)[:, None] / np.where(occupied, galaxies, 1)
        else:
            noise, expected = np.asarray(as_floating(name, given)), (survey.slices, *share.shape)
            require(
                noise.shape == expected,
                f"{name} has (bins, pixels) = {noise.shape}, but needs {expected}",
            )
            noise = noise.reshape(survey.slices, -1)
            require((noise >= 0) & (noise < np.inf), f"{name} must be finite and not negative")
            occupied = (noise > 0) & (share.ravel() > 0)
        inside = occupied.any(0)
        self.footprints = Footprints(geometry, inside.reshape(share.shape), footprints)
        self.cover = Cover(self.footprints)
        self.variance, self.occupied = jax.device_put((noise[:, inside], occupied[:, inside]))
        self.nz = _stacked([survey.nz] if realisations is None else realisations, survey.slices)
        self.window = None if window is None else as_spectra("window", window, geometry)[0]
        require(np.ndim(self.window) <= 1, "window must be a vector")
        self.geometry, self.catalogue, self.steady_noise = geometry, catalogue, steady_noise
        self.iterations, self.allow_missing_matter = iterations, allow_missing_matter
        self.multiplane = multiplane

    @property
    def bins(self) -> int:
        """The number of shear maps in a mock."""
        return len(self.variance)

    @property
    def mask(self) -> Bool[Array, "bin ..."]:
        """Where each bin has galaxies."""
        return self.footprints.spread(self.occupied)

    @property
    def unclustered_variance(self) -> Float[Array, "bin ..."]:
        """The variance of each component of the noise, were the sources not clustered.

        It is the noise to subtract from spectra if `steady_noise` is set or the source bias
        is zero. Otherwise use `mock_noise_variance`.
        """
        return self.footprints.spread(self.variance * self.occupied)


def _stacked(realisations: Sequence[RedshiftDistribution], bins: int) -> RedshiftDistribution:
    shapes = {np.shape(nz.weights) for nz in realisations}
    if len(shapes) != 1 or next(iter(shapes))[:-1] != (bins,):
        raise ValueError(
            f"realisations must be one or more n(z) of {bins} bins and equally many nodes, "
            f"but their weights have shapes {shapes}"
        )
    return jax.tree.map(lambda *leaves: jnp.asarray(np.stack(leaves)), *realisations)
