"""What a survey does to shear: photometric redshifts, shape noise, crops and masks."""

from jaxlens.survey.catalogue import BinnedShear, bin_catalogue
from jaxlens.survey.csst import CSST_SOURCE_PLANES, csst_survey
from jaxlens.survey.footprint import random_crop, random_mask
from jaxlens.survey.noise import add_shape_noise
from jaxlens.survey.photoz import deconvolve_photoz, photoz_probability, scatter_photoz
from jaxlens.survey.survey import Survey

__all__ = [
    "CSST_SOURCE_PLANES",
    "BinnedShear",
    "Survey",
    "add_shape_noise",
    "bin_catalogue",
    "csst_survey",
    "deconvolve_photoz",
    "photoz_probability",
    "random_crop",
    "random_mask",
    "scatter_photoz",
]
