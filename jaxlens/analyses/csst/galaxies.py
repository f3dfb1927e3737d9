"""The sources, and any real masks and noise, that a configuration describes."""

from typing import Any, NamedTuple

import numpy as np

from jaxlens import io
from jaxlens._arrays import require
from jaxlens.analyses.catalogue import footprint
from jaxlens.analyses.csst.config import Config
from jaxlens.geometry import Patch
from jaxlens.survey import Survey, csst_survey


class Galaxies(NamedTuple):
    """A survey, with a catalogue's masks `(block, ny, nx)` and the variance of its slices."""

    survey: Survey
    seen: np.ndarray | None = None
    variance: np.ndarray | None = None


def read_galaxies(config: Config, subsets: int, crop: Patch, z_max: float | None) -> Galaxies:
    """Read the files of `[survey]` and `[catalogue]`. The catalogue's shear is not kept."""
    keys, catalogue = config.survey, config.catalogue
    nz, given = keys.read_nz(), keys.given()
    require(
        (catalogue is None) == (keys.centres_deg is None),
        "survey.centres_deg places the blocks on the catalogue: give both or neither",
    )
    noise: dict[str, Any] = {
        name: np.squeeze(given[name]) for name in ("density_arcmin2", "sigma_e") if name in given
    }
    if catalogue is None and (nz is None or len(nz.weights) == 1):
        _require_slices(keys.bins * subsets, keys.bins)
        options: Any = {"photoz": nz, "sigma_z": keys.sigma_z} | noise
        return Galaxies(csst_survey(keys.bins, subsets, z_max, **options))

    assert nz is not None
    require("sigma_z" not in given, "survey.nz holds true redshifts: remove survey.sigma_z")
    _require_slices(len(nz.weights), keys.bins)
    if catalogue is None:
        require(len(noise) == 2, "set survey.density_arcmin2 and survey.sigma_e, for each slice")
        survey = Survey(nz, **noise, bins=keys.bins)
        return Galaxies(survey if z_max is None else survey.truncate(z_max))

    place: Any = {"patch": crop, "centres_deg": keys.centres_deg}
    maps = io.read_catalogue(catalogue.files, catalogue.columns(), **place)
    seen = footprint(maps, len(nz.weights))
    shares = seen.mean((1, 2))
    require(
        shares >= 0.25,
        f"the catalogue covers only {shares.min():.0%} of block {shares.argmin()} of "
        "survey.centres_deg, and must cover a quarter",
    )
    survey = Survey(nz, maps.density_arcmin2, maps.sigma_e, keys.bins)
    return Galaxies(survey, seen, maps.variance)


def _require_slices(slices: int, bins: int) -> None:
    require(
        slices % 8 == 0 and slices % (2 * bins) == 0,
        f"the survey has {slices} slices in {bins} bins, but this analysis needs a multiple of "
        "eight, and an even number in each bin",
    )
