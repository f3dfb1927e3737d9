"""Posteriors from simulations, and the tests of their calibration."""

from jaxlens.inference.acquisition import propose_simulations
from jaxlens.inference.calibration import (
    Calibration,
    calibrate,
    figure_of_merit,
    gaussian_pit,
    pit,
)
from jaxlens.inference.design_density import design_prior
from jaxlens.inference.field import FieldSamples, sample_field
from jaxlens.inference.field_exact import GaussianFieldPosterior
from jaxlens.inference.field_fisher import gaussian_field_fisher
from jaxlens.inference.field_gaussian import gaussian_field_log_likelihood, masked_field_fisher
from jaxlens.inference.field_latent import field_numpyro_model
from jaxlens.inference.field_model import FieldModel
from jaxlens.inference.fine_tuning import fine_tune_npe
from jaxlens.inference.fisher import Fisher
from jaxlens.inference.likelihood import ExtrapolationWarning, LikelihoodPosterior
from jaxlens.inference.linear import LinearCompressor, fit_cca, moped
from jaxlens.inference.nle import fit_nle
from jaxlens.inference.npe import fit_npe
from jaxlens.inference.nuts import Chains, sample_nuts
from jaxlens.inference.posterior import NeuralPosterior, OutOfRangeWarning
from jaxlens.inference.prior import Prior
from jaxlens.inference.quasi_random import quasi_random_design
from jaxlens.inference.sampling import ConvergenceError, ConvergenceWarning
from jaxlens.inference.summary_fisher import SummaryFisher, fisher_matrix

__all__ = [
    "Calibration",
    "Chains",
    "ConvergenceError",
    "ConvergenceWarning",
    "ExtrapolationWarning",
    "FieldModel",
    "FieldSamples",
    "Fisher",
    "GaussianFieldPosterior",
    "LikelihoodPosterior",
    "LinearCompressor",
    "NeuralPosterior",
    "OutOfRangeWarning",
    "Prior",
    "SummaryFisher",
    "calibrate",
    "design_prior",
    "field_numpyro_model",
    "figure_of_merit",
    "fine_tune_npe",
    "fisher_matrix",
    "fit_cca",
    "fit_nle",
    "fit_npe",
    "gaussian_field_fisher",
    "gaussian_field_log_likelihood",
    "gaussian_pit",
    "masked_field_fisher",
    "moped",
    "pit",
    "propose_simulations",
    "quasi_random_design",
    "sample_field",
    "sample_nuts",
]
