"""Parameters, distances, growth, power spectra, redshift distributions and Limber spectra."""

from jaxlens.cosmology.alignments import alignment_amplitude
from jaxlens.cosmology.background import comoving_distance, growth_factor, redshift_at_distance
from jaxlens.cosmology.limber import (
    AlignmentSpectra,
    alignment_spectra,
    convergence_spectra,
    shell_spectra,
)
from jaxlens.cosmology.parameters import Cosmology
from jaxlens.cosmology.power import matter_power
from jaxlens.cosmology.redshift import RedshiftDistribution
from jaxlens.cosmology.table import PowerTable

__all__ = [
    "AlignmentSpectra",
    "Cosmology",
    "PowerTable",
    "RedshiftDistribution",
    "alignment_amplitude",
    "alignment_spectra",
    "comoving_distance",
    "convergence_spectra",
    "growth_factor",
    "matter_power",
    "redshift_at_distance",
    "shell_spectra",
]
