"""Sets of mocks over the prior, and the Transformer's training on them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens.analyses.csst.mocks import PRIOR, Mocks, Observation
from jaxlens.analyses.csst.sizes import Size
from jaxlens.analyses.runs import stack_batches
from jaxlens.analyses.s8 import to_s8
from jaxlens.geometry import random_symmetry
from jaxlens.networks import History, ShearTransformer, initialise, train, transformer_loss
from jaxlens.summaries import shear_from_channels, shear_to_channels


def draw_parameters(key: Array, count: int) -> np.ndarray:
    """`(count, 6)` from the prior."""
    low, high = np.array(list(PRIOR.values()), np.float32).T
    # Kept off the edges by more than the rounding of a change of variables.
    unit = np.asarray(jax.random.uniform(key, (count, len(PRIOR)), jnp.float32, 1e-5, 1 - 1e-5))
    return low + (high - low) * unit


@jax.jit
def _draw(key: Array, mocks: Mocks, rows: Array, parameters: Array) -> Observation:
    # A CPU is fastest while the maps stay in its cache.
    at_once = 4 if jax.default_backend() == "cpu" else len(rows)
    return jax.lax.map(
        lambda x: mocks.draw(jax.random.fold_in(key, x[0]), x[1]),
        (rows, parameters),
        batch_size=at_once,
    )


def simulate(
    key: Array,
    mocks: Mocks,
    parameters: np.ndarray,
    keep: Callable[[Observation], Any],
    batch: int,
    label: str | None,
) -> Any:
    """Observe one sky for each row of parameters, and stack what `keep` makes of them.

    A row's mock does not depend on the batch size. `label` names the progress bar.
    """
    return stack_batches(
        lambda rows: keep(_draw(key, mocks, rows, parameters[rows])), len(parameters), batch, label
    )


def _loss(network: ShearTransformer, batch: dict, key: Array, mocks: Mocks) -> Array:
    parameters = batch["parameters"]
    if "maps" in batch:
        gamma = shear_from_channels(batch["maps"].astype(jnp.float32))
        keys = jax.random.split(key, gamma.shape[:2])
        maps = shear_to_channels(jax.vmap(jax.vmap(partial(random_symmetry, spin=2)))(keys, gamma))
    else:
        maps = _draw(key, mocks, jnp.arange(len(parameters)), parameters).maps
    return transformer_loss(network, maps, to_s8(parameters[:, :2]))


@jax.jit
def _halved(observation: Observation) -> Observation:
    """Half precision halves the memory, and errs by a thousandth of the noise."""
    return Observation(observation.maps.astype(jnp.float16), observation.xi)


def train_transformer(
    key: Array, mocks: Mocks, size: Size, progress: bool
) -> tuple[ShearTransformer, History, np.ndarray, np.ndarray]:
    """Train on (Omega_m, S8), with flips and turns of kept mocks or with ever new ones.

    Returns:
        The network and its history, and the parameters and xi+- of the mocks that
        were kept, which the two-point posterior may reuse.
    """
    keys = jax.random.split(key, 4)
    parameters = draw_parameters(keys[0], size.training + size.validation)
    count = len(parameters) if size.keep_maps else min(256, len(parameters))
    label = "simulating for the Transformer" if progress else None
    kept = simulate(keys[1], mocks, parameters[:count], _halved, size.batch, label)

    network = initialise(keys[2], ShearTransformer, slices=kept.maps.shape[2])
    network.adapt(kept.maps[:256], to_s8(parameters[:, :2]))
    data = {"parameters": parameters} | ({"maps": kept.maps} if size.keep_maps else {})
    history = train(
        keys[3],
        network,
        _loss,
        jax.tree.map(lambda x: x[: size.training], data),
        jax.tree.map(lambda x: x[size.training :], data),
        context=mocks,
        batch_size=size.batch,
        max_epochs=size.epochs,
        learning_rate=2e-3,
        weight_decay=0.01,
        warmup_epochs=0.3,
        plateau_patience=1,
        average_epochs=1,
        progress=progress and "training the Transformer",
    )
    return network, history, parameters[:count], kept.xi
