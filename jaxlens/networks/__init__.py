"""Trainable models, and the one loop that trains them."""

from jaxlens.networks.compression import fit_cnn_compressor, fit_mlp_compressor
from jaxlens.networks.compressor import Compressor, concatenate_summaries
from jaxlens.networks.data import Standardiser, split_rows
from jaxlens.networks.devices import share_rows
from jaxlens.networks.ensembles import (
    ensemble_weights,
    initialise_ensemble,
    map_members,
    train_ensemble,
)
from jaxlens.networks.flows import Flow, MaskedAutoregressiveFlow
from jaxlens.networks.hybrid import HybridCompressor
from jaxlens.networks.hybrid_training import HybridFit, fit_hybrid_compressor
from jaxlens.networks.mixture import MixtureDensity
from jaxlens.networks.rows import RowSubset
from jaxlens.networks.training import History, initialise, train
from jaxlens.networks.transformer import Prediction, ShearTransformer, transformer_loss

__all__ = [
    "Compressor",
    "Flow",
    "History",
    "HybridCompressor",
    "HybridFit",
    "MaskedAutoregressiveFlow",
    "MixtureDensity",
    "Prediction",
    "RowSubset",
    "ShearTransformer",
    "Standardiser",
    "concatenate_summaries",
    "ensemble_weights",
    "fit_cnn_compressor",
    "fit_hybrid_compressor",
    "fit_mlp_compressor",
    "initialise",
    "initialise_ensemble",
    "map_members",
    "share_rows",
    "split_rows",
    "train",
    "train_ensemble",
    "transformer_loss",
]
