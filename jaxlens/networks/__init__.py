"""Trainable models, and the one loop that trains them."""

from jaxlens.networks.data import Standardiser, split_rows
from jaxlens.networks.flows import Flow
from jaxlens.networks.training import History, initialise, train
from jaxlens.networks.transformer import Prediction, ShearTransformer, transformer_loss

__all__ = [
    "Flow",
    "History",
    "Prediction",
    "ShearTransformer",
    "Standardiser",
    "initialise",
    "split_rows",
    "train",
    "transformer_loss",
]
