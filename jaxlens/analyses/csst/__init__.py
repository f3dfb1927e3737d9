"""The CSST-like analysis of *The Shear-to-Cosmology Paradigm I* (arXiv:2511.22851)."""

from jaxlens.analyses.csst.analysis import run_csst
from jaxlens.analyses.csst.mocks import FIDUCIAL, PRIOR, Mocks, Observation
from jaxlens.analyses.csst.sizes import SIZES, Size

__all__ = ["FIDUCIAL", "PRIOR", "SIZES", "Mocks", "Observation", "Size", "run_csst"]
