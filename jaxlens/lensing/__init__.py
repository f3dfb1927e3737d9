"""From matter to convergence and shear."""

from jaxlens.lensing.born import born_convergence, lensing_weights
from jaxlens.lensing.kaiser_squires import convergence_from_shear, shear_from_convergence
from jaxlens.lensing.rebin import rebin_shells, rebinning_weights

__all__ = [
    "born_convergence",
    "convergence_from_shear",
    "lensing_weights",
    "rebin_shells",
    "rebinning_weights",
    "shear_from_convergence",
]
