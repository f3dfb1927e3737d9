"""Denoising, and statistics that compress shear maps."""

from jaxlens.summaries.apodisation import apodise
from jaxlens.summaries.bands import BandPlan, Spectra, band_powers
from jaxlens.summaries.correlation import CorrelationPlan, ShearCorrelation, shear_correlation
from jaxlens.summaries.moments import MomentPlan, Moments, map_moments
from jaxlens.summaries.normalised import normalised_moments, normalised_spectra
from jaxlens.summaries.pca import pca_denoise
from jaxlens.summaries.peak_plan import DES_RADII_ARCMIN, PeakPlan
from jaxlens.summaries.peaks import find_peaks, fit_peak_ranges, peak_counts
from jaxlens.summaries.preprocess import (
    denoise_shear,
    reduce_redshift,
    shear_from_channels,
    shear_to_channels,
)
from jaxlens.summaries.pseudo_cl_plan import PseudoClPlan
from jaxlens.summaries.redshift_modes import RedshiftModes
from jaxlens.summaries.scattering import Scattering, ScatteringPlan, wavelet_scattering
from jaxlens.summaries.spectra import cross_pseudo_cl, predict_pseudo_cl, pseudo_cl
from jaxlens.summaries.theory import TheoryCorrelation, TheoryCorrelationPlan, theory_correlation

__all__ = [
    "DES_RADII_ARCMIN",
    "BandPlan",
    "CorrelationPlan",
    "MomentPlan",
    "Moments",
    "PeakPlan",
    "PseudoClPlan",
    "RedshiftModes",
    "Scattering",
    "ScatteringPlan",
    "ShearCorrelation",
    "Spectra",
    "TheoryCorrelation",
    "TheoryCorrelationPlan",
    "apodise",
    "band_powers",
    "cross_pseudo_cl",
    "denoise_shear",
    "find_peaks",
    "fit_peak_ranges",
    "map_moments",
    "normalised_moments",
    "normalised_spectra",
    "pca_denoise",
    "peak_counts",
    "predict_pseudo_cl",
    "pseudo_cl",
    "reduce_redshift",
    "shear_correlation",
    "shear_from_channels",
    "shear_to_channels",
    "theory_correlation",
    "wavelet_scattering",
]
