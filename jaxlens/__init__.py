"""Differentiable weak lensing, from lightcone shells to a validated posterior.

Every public name of the packages from `cosmology` to `validation` is also here.
"""

from jaxlens import (
    cosmology,
    geometry,
    inference,
    io,
    lensing,
    networks,
    plot,
    production,
    simulate,
    storage,
    summaries,
    survey,
    validation,
)
from jaxlens.cosmology import *
from jaxlens.geometry import *
from jaxlens.inference import *
from jaxlens.lensing import *
from jaxlens.networks import *
from jaxlens.production import *
from jaxlens.simulate import *
from jaxlens.summaries import *
from jaxlens.survey import *
from jaxlens.validation import *

__all__ = ["io", "plot", "storage"]
__all__ += cosmology.__all__
__all__ += geometry.__all__
__all__ += lensing.__all__
__all__ += simulate.__all__
__all__ += survey.__all__
__all__ += summaries.__all__
__all__ += networks.__all__
__all__ += inference.__all__
__all__ += production.__all__
__all__ += validation.__all__
