"""The keys that only this analysis takes."""

from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, PositiveFloat, PositiveInt

from jaxlens._arrays import require
from jaxlens.analyses import config
from jaxlens.analyses.config import Range, optional_table, size_table
from jaxlens.analyses.csst.sizes import BLOCKS, CROP_ARCMIN, Size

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

#: The ranges within which every mock can be made.
_WIDEST = {
    "Omega_m": (0.1, 0.7),
    "sigma8": (0.3, 1.5),
    "w0": (-2.0, -0.3),
    "h": (0.55, 0.9),
    "Omega_b": (0.02, 0.07),
    "n_s": (0.8, 1.2),
}

_Priors: Any = optional_table("Priors", dict.fromkeys(PRIOR, Range))
_Size: Any = size_table(Size)


def _apart(centres: list[list[float]]) -> list[list[float]]:
    require([len(c) for c in centres] == [2] * BLOCKS, f"must be {BLOCKS} pairs [ra, dec]")
    ra, dec = np.transpose(centres)
    east = ((ra[:, None] - ra + 180) % 360 - 180) * np.cos(np.radians(dec[:, None] + dec) / 2)
    gaps = np.maximum(abs(east), abs(dec[:, None] - dec))[np.triu_indices(BLOCKS, 1)]
    require(60 * gaps > 0.98 * CROP_ARCMIN, f"blocks of {CROP_ARCMIN / 60} degrees would overlap")
    return centres


class Sources(config.Sources):
    """`[survey]`."""

    bins: PositiveInt = 4
    sigma_z: PositiveFloat = 0.05
    centres_deg: Annotated[list[list[float]], AfterValidator(_apart)] | None = None


class Config(config.Config):
    """The configuration of `run_csst`."""

    survey: Sources = Sources()
    priors: _Priors = _Priors()
    size: _Size = _Size()

    def limits(self) -> np.ndarray:
        """The ends `(parameter, 2)` of the uniform priors of lognormal mocks."""
        return np.array(list((PRIOR | self.ranges(_WIDEST)).values()))
