"""Trainable models, and the one loop that trains them."""

from jaxlens.networks.data import Standardiser, split_rows
from jaxlens.networks.flows import Flow
from jaxlens.networks.training import History, initialise, train

__all__ = ["Flow", "History", "Standardiser", "initialise", "split_rows", "train"]
