"""What a survey does to shear: photometric redshifts, shape noise, crops and masks."""

from jaxlens.survey.catalogue import BinnedShear, bin_catalogue
from jaxlens.survey.copies import Footprints
from jaxlens.survey.csst import CSST_SOURCE_PLANES, csst_survey
from jaxlens.survey.des import (
    DES_Y3_NOISE_CORRECTION,
    des_like_mask,
    des_y3_cosmology,
    des_y3_priors,
    des_y3_survey,
)
from jaxlens.survey.footprint import random_crop, random_mask
from jaxlens.survey.mock import mock_noise, mock_noise_variance, mock_shear, observe_sky
from jaxlens.survey.mock_plan import MockPlan
from jaxlens.survey.noise import add_shape_noise
from jaxlens.survey.photoz import deconvolve_photoz, photoz_probability, scatter_photoz
from jaxlens.survey.shapes import ShapeCatalogue
from jaxlens.survey.sky import TracedSky, pad_shells, trace_sky
from jaxlens.survey.survey import Survey

__all__ = [
    "CSST_SOURCE_PLANES",
    "DES_Y3_NOISE_CORRECTION",
    "BinnedShear",
    "Footprints",
    "MockPlan",
    "ShapeCatalogue",
    "Survey",
    "TracedSky",
    "add_shape_noise",
    "bin_catalogue",
    "csst_survey",
    "deconvolve_photoz",
    "des_like_mask",
    "des_y3_cosmology",
    "des_y3_priors",
    "des_y3_survey",
    "mock_noise",
    "mock_noise_variance",
    "mock_shear",
    "observe_sky",
    "pad_shells",
    "photoz_probability",
    "random_crop",
    "random_mask",
    "scatter_photoz",
    "trace_sky",
]
