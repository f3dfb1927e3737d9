"""Ensembles: one module whose variables all have a leading axis of members."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxlens._arrays import Values, require
from jaxlens.networks._steps import Loss
from jaxlens.networks.training import History, initialise, train


def initialise_ensemble[Module: nnx.Module](
    key: Array, members: int, constructor: Callable[..., Module], **config: Any
) -> Module:
    """Build `members` models as `initialise` does, with their variables stacked.

    Member `i` is drawn from `jax.random.fold_in(key, i)`. To make members differ in more
    than their draws, assign stacked values to variables that are not `nnx.Param`.

    Example:
        >>> models = initialise_ensemble(
        ...     jax.random.key(0), 5, nnx.Linear, in_features=3, out_features=2
        ... )
        >>> models.kernel.shape
        (5, 3, 2)
    """
    if members < 1:
        raise ValueError(f"members must be at least 1, not {members}")
    return nnx.merge(*_initialise_members(key, members, constructor, tuple(config.items())))


def train_ensemble(
    key: Array, models: nnx.Module, loss: Loss, data: Any, validation: Any, **options: Any
) -> History:
    """Train every member in place, as one vmapped program.

    Each member ends as `train` would have left it alone, given the same arguments: it has
    its own gradient clipping, rate, early stopping and best weights. So all see the same
    batches, keys and validation rows, and whatever `loss` does to a batch before it meets
    the model is done once for all. The run ends when the last member stops.

    Args:
        key: As for `train`.
        models: From `initialise_ensemble`.
        loss: As for `train`: it is given one member.
        data: As for `train`.
        validation: As for `train`.
        **options: The other arguments of `train`.

    Returns:
        Arrays of shape `(member, epoch)`, which are NaN after a member has stopped.
    """
    return train(key, models, loss, data, validation, stacked=True, **options)


def map_members(function: Callable[..., Any], models: nnx.Module, *arguments: Any) -> Any:
    """Stack `function(member, *arguments)` over the members, by `jax.vmap`."""
    graph, state = nnx.split(models)
    return jax.vmap(lambda one: function(nnx.merge(graph, one, copy=True), *arguments))(state)


def ensemble_weights(validation_losses: Values) -> Float[np.ndarray, " member"]:
    """Weights proportional to `exp(-loss)`, for losses that are mean negative log densities.

    Args:
        validation_losses: One for each member, all on the same rows, such as
            `History.best_loss`.

    Example:
        >>> ensemble_weights([1, 2]).round(3)
        array([0.731, 0.269])
    """
    losses = np.asarray(validation_losses, float)
    if losses.ndim != 1 or not losses.size:
        raise ValueError(f"validation_losses must be one for each member, not {losses.shape}")
    require(np.isfinite(losses), f"validation_losses must be finite, not {losses}")
    weights = np.exp(losses.min() - losses)
    return weights / weights.sum()


@partial(jax.jit, static_argnums=(1, 2, 3))
def _initialise_members(key: Array, members: int, constructor: Callable, config: tuple) -> Any:
    def one(index: Any) -> Any:
        return nnx.split(initialise(jax.random.fold_in(key, index), constructor, **dict(config)))

    return jax.vmap(one)(np.arange(members))
