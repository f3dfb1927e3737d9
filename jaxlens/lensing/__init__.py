"""From matter to convergence and shear."""

from jaxlens.lensing.born import born_convergence, lensing_weights
from jaxlens.lensing.kaiser_squires import convergence_from_shear, shear_from_convergence
from jaxlens.lensing.multiplane import Rays, raytrace
from jaxlens.lensing.rebin import rebin_shells, rebinning_weights

__all__ = [
    "Rays",
    "born_convergence",
    "convergence_from_shear",
    "lensing_weights",
    "raytrace",
    "rebin_shells",
    "rebinning_weights",
    "shear_from_convergence",
]
