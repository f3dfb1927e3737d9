"""Sets of mocks over the prior, and the training of the networks on them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import require
from jaxlens.analyses.csst.mocks import PRIOR, Mocks, Observation
from jaxlens.analyses.csst.sizes import Size
from jaxlens.analyses.runs import stack_batches
from jaxlens.analyses.s8 import to_s8
from jaxlens.geometry import random_symmetry
from jaxlens.networks import (
    History,
    HybridFit,
    ShearTransformer,
    fit_hybrid_compressor,
    initialise,
    train,
    transformer_loss,
)
from jaxlens.networks.hybrid import each_sample
from jaxlens.summaries import shear_from_channels, shear_to_channels


def draw_parameters(key: Array, count: int) -> np.ndarray:
    """`(count, 6)` from the prior."""
    low, high = np.array(list(PRIOR.values()), np.float32).T
    # Kept off the edges by more than the rounding of a change of variables.
    unit = np.asarray(jax.random.uniform(key, (count, len(PRIOR)), jnp.float32, 1e-5, 1 - 1e-5))
    return low + (high - low) * unit


def prior() -> Any:
    """That of Omega_m and sigma8. The other four vary in the mocks, and so are marginalised."""
    import numpyro.distributions as dist

    return dist.Uniform(*np.array([PRIOR["Omega_m"], PRIOR["sigma8"]]).T)


@partial(jax.jit, static_argnums=0)
def _draw(draw: Callable, key: Array, mocks: Mocks, rows: Array, parameters: Array) -> Any:
    return each_sample(
        lambda row, p: draw(mocks, jax.random.fold_in(key, row), p), rows, parameters
    )


def simulate(
    key: Array,
    mocks: Mocks,
    parameters: np.ndarray,
    keep: Callable[[Any], Any] = lambda made: made,
    label: str | None = None,
    *,
    draw: Callable[[Mocks, Array, Any], Any] = Mocks.draw,
    batch: int = 16,
) -> Any:
    """Draw one sample for each row of parameters, and stack what `keep` makes of each batch.

    A row's mock does not depend on the batch size. `label` names the progress bar.
    """

    def make(rows: np.ndarray) -> Any:
        return keep(_draw(draw, key, mocks, rows, parameters[rows]))

    return stack_batches(make, len(parameters), batch, label, threads=2)


def _loss(network: ShearTransformer, batch: dict, key: Array, mocks: Mocks) -> Array:
    parameters = batch["parameters"]
    if "maps" not in batch:
        maps = _draw(Mocks.draw, key, mocks, jnp.arange(len(parameters)), parameters).maps
    elif network.stem.spin:
        gamma = shear_from_channels(batch["maps"])
        keys = jax.random.split(key, gamma.shape[:2])
        maps = shear_to_channels(jax.vmap(jax.vmap(partial(random_symmetry, spin=2)))(keys, gamma))
    else:
        kappa = batch["maps"]
        keys = jax.random.split(key, (len(kappa), kappa.shape[3]))
        maps = jax.vmap(jax.vmap(random_symmetry, (0, 2), 2))(keys, kappa)
    return transformer_loss(network, maps, to_s8(parameters[:, :2]))


@jax.jit
def halved(observation: Observation) -> tuple[Array, dict[str, Array]]:
    """The maps in half precision, which errs by a thousandth of the noise, and the summaries."""
    return observation.maps.astype(jnp.float16), observation.fixed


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
    network.adapt(maps[:256], to_s8(parameters[:, :2]))
    data = {"parameters": parameters} | ({"maps": maps} if size.keep_maps else {})
    history = train(
        keys[1],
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
