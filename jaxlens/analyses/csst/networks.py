"""The training of the two networks."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import require
from jaxlens.analyses.csst.mocks import Mocks
from jaxlens.analyses.csst.sizes import Size
from jaxlens.analyses.s8 import to_s8
from jaxlens.geometry import random_symmetry
from jaxlens.networks import (
    History,
    HybridFit,
    RowSubset,
    ShearTransformer,
    fit_hybrid_compressor,
    initialise,
    share_rows,
    train,
    transformer_loss,
)
from jaxlens.networks.hybrid import each_sample
from jaxlens.summaries import shear_from_channels, shear_to_channels


def _new_maps(mocks: Mocks, rows: tuple[Array, Array]) -> Array:
    return each_sample(lambda key, parameters: mocks.draw(key, parameters).maps, *rows)


def _loss(network: ShearTransformer, batch: dict, key: Array, mocks: Mocks) -> Array:
    parameters = batch["parameters"]
    if "maps" not in batch:
        maps = share_rows(_new_maps, mocks, (jax.random.split(key, len(parameters)), parameters))
    elif network.stem.spin:
        gamma = shear_from_channels(batch["maps"])
        keys = jax.random.split(key, gamma.shape[:2])
        maps = shear_to_channels(jax.vmap(jax.vmap(partial(random_symmetry, spin=2)))(keys, gamma))
    else:
        kappa = batch["maps"]
        keys = jax.random.split(key, (len(kappa), kappa.shape[3]))
        maps = jax.vmap(jax.vmap(random_symmetry, (0, 2), 2))(keys, kappa)
    return transformer_loss(network, maps, to_s8(parameters[:, :2]))


def train_transformer(
    key: Array,
    mocks: Mocks,
    size: Size,
    parameters: np.ndarray,
    maps: Any,
    spin: int = 2,
    **options: Any,
) -> tuple[ShearTransformer, History]:
    """Train on (Omega_m, S8), with flips and turns of kept mocks or with ever new ones.

    Args:
        key: Decides the initial weights and the training.
        mocks: Makes the new mocks.
        size: Whether the mocks are kept, and the sizes of the training.
        parameters: Those of the training rows, followed by those of the validation rows.
        maps: The input for each row, or if they are not kept, for the first few hundred.
        spin: 2 for shear, and 0 for convergence.
        **options: Options of `train`.
    """
    require(size.keep_maps or spin == 2, "new mocks are denoised shear: keep the maps of kappa")
    keys = jax.random.split(key)
    network = initialise(keys[0], ShearTransformer, slices=maps.shape[2], spin=spin)
    cosmologies = np.sort(np.unique(parameters, return_index=True, axis=0)[1])
    network.adapt(maps[cosmologies[:256]], to_s8(parameters[:, :2]))
    data = {"parameters": parameters} | ({"maps": maps} if size.keep_maps else {})
    history = train(
        keys[1],
        network,
        _loss,
        jax.tree.map(lambda x: RowSubset(x, slice(size.training)), data),
        jax.tree.map(lambda x: RowSubset(x, slice(size.training, None)), data),
        context=mocks,
        batch_size=size.batch,
        max_epochs=size.epochs,
        learning_rate=2e-3,
        weight_decay=0.01,
        warmup_epochs=0.3,
        plateau_patience=1,
        average_epochs=1,
        **options,
    )
    return network, history


def train_hybrid(
    key: Array, mocks: Mocks, size: Size, parameters: np.ndarray, signal: Any, **options: Any
) -> HybridFit:
    """Train on the `Mocks.signal` of each row, with new noise and masks in every step."""
    return fit_hybrid_compressor(
        key,
        parameters[:, :2],
        signal,
        observe=jax.tree_util.Partial(Mocks.observe_signal, mocks),
        batch_size=size.batch,
        max_epochs=size.hybrid_epochs,
        **options,
    )
