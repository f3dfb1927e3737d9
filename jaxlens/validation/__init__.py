"""The tests that a posterior should pass before it is published, and its limits and exports."""

from jaxlens.validation.blinding import Blinded, blind
from jaxlens.validation.comparison import Comparison, compare_calibrations
from jaxlens.validation.comparison_fits import LearntSummary, compare_summaries
from jaxlens.validation.comparison_scores import Estimate, Scores
from jaxlens.validation.export import to_arviz, to_getdist
from jaxlens.validation.intervals import Interval, credible_intervals
from jaxlens.validation.report import Check, ValidationReport
from jaxlens.validation.shifts import Shift, ensemble_shifts, mean_mock_shift, systematic_shifts
from jaxlens.validation.suite import validate
from jaxlens.validation.tarp import Tarp, tarp_coverage
from jaxlens.validation.typicality import Typicality, assess_typicality, observation_p_value

__all__ = [
    "Blinded",
    "Check",
    "Comparison",
    "Estimate",
    "Interval",
    "LearntSummary",
    "Scores",
    "Shift",
    "Tarp",
    "Typicality",
    "ValidationReport",
    "assess_typicality",
    "blind",
    "compare_calibrations",
    "compare_summaries",
    "credible_intervals",
    "ensemble_shifts",
    "mean_mock_shift",
    "observation_p_value",
    "systematic_shifts",
    "tarp_coverage",
    "to_arviz",
    "to_getdist",
    "validate",
]
