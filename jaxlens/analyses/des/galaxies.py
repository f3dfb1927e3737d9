"""The sources and the footprint that a configuration describes, at one resolution."""

from typing import NamedTuple

import numpy as np

from jaxlens import io
from jaxlens._arrays import require
from jaxlens.analyses.catalogue import footprint
from jaxlens.analyses.des.config import Config
from jaxlens.cosmology import RedshiftDistribution
from jaxlens.survey import Survey, des_like_mask, des_y3_survey

_MOST_FOOTPRINTS = 4


class Galaxies(NamedTuple):
    """The arguments of `MockPlan` that are the user's."""

    survey: Survey
    share: np.ndarray
    footprints: int
    variance: np.ndarray | None
    realisations: list[RedshiftDistribution] | None


def read_galaxies(config: Config, nside: int, z_max: float | None) -> Galaxies:
    """Read the files of `[survey]` and `[catalogue]`. The catalogue's shear is not kept.

    Pixels that are half observed or less are dropped, and so are the galaxies beyond `z_max`.
    """
    keys, des, variance, realisations = config.survey, des_y3_survey(), None, None
    nz = keys.read_nz() or des.nz
    bins = len(nz.weights)
    if keys.realisations:
        assert keys.nz is not None
        require(len(keys.nz) == 1, "realisations need survey.nz to be one 2point FITS file")
        realisations = list(io.read_nz_realisations(keys.nz[0], keys.nz_name))
    share = None if keys.mask is None else io.read_mask(keys.mask, nside)
    if config.catalogue is None:
        share = des_like_mask(nside) if share is None else share
        defaults = {
            n: getattr(des, n) if bins == 4 else None for n in ("density_arcmin2", "sigma_e")
        }
        density, sigma_e = keys.per_bin(bins, defaults)
    else:
        maps = io.read_catalogue(config.catalogue.files, config.catalogue.columns(), nside=nside)
        seen, variance = footprint(maps, bins), maps.variance
        density, sigma_e = maps.density_arcmin2, maps.sigma_e
        if share is not None:
            require(
                np.sum(seen & (share > 0.5)) > 0.9 * np.sum(share > 0.5),
                f"over a tenth of the mask {keys.mask} has few galaxies of the catalogue or none",
            )
        share = seen if share is None else share * seen
    share = np.where(share > 0.5, share, 0).astype(np.float32)
    require(share.any(), f"the mask covers over half of no pixel at nside {nside}")
    survey = Survey(nz, density, sigma_e)
    if z_max is not None:
        survey = survey.truncate(z_max)
        realisations = realisations and [sample.truncate(z_max) for sample in realisations]
    # Copies that fill over half of the sky seldom fit.
    copies = keys.footprints or int(np.clip(0.5 / np.mean(share > 0), 1, _MOST_FOOTPRINTS))
    return Galaxies(survey, share, copies, variance, realisations)
