"""From matter to convergence and shear."""

from jaxlens.lensing.kaiser_squires import convergence_from_shear, shear_from_convergence

__all__ = ["convergence_from_shear", "shear_from_convergence"]
