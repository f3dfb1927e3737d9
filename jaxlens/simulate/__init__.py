"""Gaussian and lognormal shells: the built-in stand-in for N-body runs."""

from jaxlens.simulate.baryons import baryon_suppression
from jaxlens.simulate.gaussian import correlated_gaussian_fields, gaussian_fields
from jaxlens.simulate.shells import (
    LognormalModel,
    LognormalStream,
    draw_lognormal,
    gaussian_shells,
    lognormal_model,
    lognormal_shells,
    lognormal_spectra,
    stream_lognormal,
)

__all__ = [
    "LognormalModel",
    "LognormalStream",
    "baryon_suppression",
    "correlated_gaussian_fields",
    "draw_lognormal",
    "gaussian_fields",
    "gaussian_shells",
    "lognormal_model",
    "lognormal_shells",
    "lognormal_spectra",
    "stream_lognormal",
]
