"""Denoising, and statistics that compress shear maps."""

from jaxlens.summaries.correlation import CorrelationPlan, ShearCorrelation, shear_correlation
from jaxlens.summaries.pca import pca_denoise
from jaxlens.summaries.preprocess import (
    denoise_shear,
    reduce_redshift,
    shear_from_channels,
    shear_to_channels,
)

__all__ = [
    "CorrelationPlan",
    "ShearCorrelation",
    "denoise_shear",
    "pca_denoise",
    "reduce_redshift",
    "shear_correlation",
    "shear_from_channels",
    "shear_to_channels",
]
