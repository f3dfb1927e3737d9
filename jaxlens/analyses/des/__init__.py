"""The simulation-based analysis of DES Year 3, arXiv:2403.02314."""

from jaxlens.analyses.des.analysis import run_des
from jaxlens.analyses.des.config import Config
from jaxlens.analyses.des.mocks import FIDUCIAL, Mocks
from jaxlens.analyses.des.sizes import SIZES, Size
from jaxlens.analyses.des.summaries import Summaries
from jaxlens.analyses.des.table import table
from jaxlens.analyses.des.trained import TrainedDes

__all__ = [
    "FIDUCIAL",
    "SIZES",
    "Config",
    "Mocks",
    "Size",
    "Summaries",
    "TrainedDes",
    "run_des",
    "table",
]
