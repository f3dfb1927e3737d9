"""The CSST-like analysis of *The Shear-to-Cosmology Paradigm I* (arXiv:2511.22851)."""

from jaxlens.analyses.csst.analysis import run_csst
from jaxlens.analyses.csst.config import FIDUCIAL, PRIOR, Config
from jaxlens.analyses.csst.mocks import Mocks
from jaxlens.analyses.csst.observer import Observation
from jaxlens.analyses.csst.sizes import SIZES, Size
from jaxlens.analyses.csst.trained import TrainedCsst

__all__ = [
    "FIDUCIAL",
    "PRIOR",
    "SIZES",
    "Config",
    "Mocks",
    "Observation",
    "Size",
    "TrainedCsst",
    "run_csst",
]
