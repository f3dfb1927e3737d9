"""What the fits of `compression` share: the design, the linear start and the loss."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values, require, whole_number
from jaxlens.networks._checkpoints import adapt_once
from jaxlens.networks._identity import digest_code
from jaxlens.networks.cnn import FaceNetworks
from jaxlens.networks.compressor import (
    Compressor,
    at_least_single,
    fingerprint,
    require_usable,
    rows_at_once,
)
from jaxlens.networks.data import (
    Standardiser,
    as_table,
    equal_batches,
    map_batches,
    number_simulations,
    require_simulations,
    sample_split,
    split_rows,
)
from jaxlens.networks.devices import share_rows
from jaxlens.networks.ensembles import initialise_ensemble, map_members, train_ensemble
from jaxlens.networks.mlp import logits
from jaxlens.networks.ridge import linear_summaries, polynomials, with_ones
from jaxlens.networks.rows import abstract, load, pieces, select_rows

Augment = Callable[[Any, Any], Any]

_MOST_VALUES_SAMPLED = 2**24


class Design(NamedTuple):
    """The parameters rescaled to [-1, 1], the split, and what ridge regression predicts."""

    parameters: Standardiser
    unit: np.ndarray
    groups: np.ndarray
    training: np.ndarray
    validation: np.ndarray
    targets: np.ndarray

    def sample(self, key: Array, features: int) -> tuple[np.ndarray, Any]:
        """The rows that ridge regression is fitted to, and the design of those alone."""
        used, (training, held_out) = sample_split(key, (self.training, self.validation), features)
        targets = self.targets[self.training.searchsorted(used[training])]
        unit, groups = self.unit[used], self.groups[used]
        return used, Design(self.parameters, unit, groups, training, held_out, targets)


class _Context(eqx.Module):
    """What the loss needs besides a network and a batch."""

    stem: Any
    weights: Any
    variances: Any
    noise: Any
    augment: Augment | None = eqx.field(static=True)


def make_design(key: Array, theta: Values, rows: int, groups: Any, *split: Any) -> Design:
    """Check the parameters, and split the rows."""
    table = as_table("theta", theta)
    require(len(table) == rows, f"theta must have {rows} rows, not {len(table)}")
    require(np.isfinite(table), "theta holds NaN or infinite values")
    labels = number_simulations(groups, table)
    training, held_out = split_rows(key, labels, *split)
    require(np.ptp(table[training], axis=0) > 0, "theta has a parameter that never varies")
    require_simulations("training", labels[training], 2)
    low, high = table[training].min(axis=0), table[training].max(axis=0)
    parameters = Standardiser((high + low) / 2, (high - low) / 2)
    unit = (table - parameters.centre) / parameters.scale
    estimates = logits(unit[training].astype(float))
    targets = np.column_stack([estimates, polynomials(estimates)[:, table.shape[1] :]])
    return Design(parameters, unit, labels, training, held_out, targets)


def _regress(x: np.ndarray, design: Design) -> tuple[Any, ...]:
    """The scaling, the projection, the summaries and the standardised data."""
    scaling = Standardiser.fit(x[design.training])
    scaled = (x.astype(float) - scaling.centre) / scaling.scale
    return (
        scaling,
        *linear_summaries(scaled, design.targets, design.groups, design.training),
        scaled,
    )


def make_networks(
    key: Array, network: Callable, design: Design, members: int, shared_trunk: bool, sizes: dict
) -> Any:
    """The untrained ensemble, each network with its targets."""
    members = whole_number("members", members, 1, 1024)
    sizes = {name: whole_number(name, size, 1, 2**20) for name, size in sizes.items()}
    parameters = design.unit.shape[1]
    outputs = parameters if shared_trunk else 1
    targets = np.tile(np.arange(parameters, dtype=np.int32), members).reshape(-1, outputs)
    networks = initialise_ensemble(key, len(targets), network, outputs=outputs, **sizes)
    networks.targets.set_value(targets)
    return networks


def make_context(
    stem: Any, design: Design, weights: np.ndarray, augment: Augment | None, noise: float | int
) -> _Context:
    """Gather what the loss needs."""
    require(0 <= noise < np.inf, f"noise must be zero or positive, not {noise}")
    weights = (weights / weights.sum()).astype(np.float32)
    variances = design.unit[design.training].var(axis=0)
    return _Context(stem, weights, variances, np.float32(noise) if noise else None, augment)


def start(
    adapt: Callable,
    key: Array,
    networks: Any,
    x: Any,
    design: Design,
    context: _Context,
    training: dict,
) -> Any:
    """Call `adapt`, unless an earlier run or another process has."""

    def identity() -> list:
        code = digest_code(_augment.trace(context.augment, key, abstract(x), 0))
        sizes = repr((context.stem.config, networks.config))
        return [key, x, design.unit, design.groups, design.training, networks.targets, sizes, code]

    return adapt_once((context.stem, networks), adapt, identity, training)


def _sample(key: Array, x: Any, rows: np.ndarray, context: _Context) -> np.ndarray:
    return np.asarray(_augment(context.augment, key, load(select_rows(x, rows)), 0))


def adapt_to_vectors(
    key: Array, x: Any, used: np.ndarray, sample: Design, context: _Context
) -> np.ndarray:
    """Fit the stem to the rows `used`, and give their offsets, after a row of zeros.

    Networks must meet the training rows' summaries as a fit without them gives them.
    """
    typical = _sample(key, x, used, context)
    finite = np.isfinite(typical).all() and all(np.isfinite(part).all() for _, part in pieces(x))
    require(finite, "x holds NaN or infinite values")
    scaling, projection, summaries, scaled = _regress(typical, sample)
    context.stem.centre.set_value(scaling.centre)
    context.stem.scale.set_value(scaling.scale)
    context.stem.projection.set_value(projection.astype(typical.dtype))
    offsets = summaries - with_ones(scaled) @ projection
    return np.pad(offsets, [(1, 0), (0, 0)]).astype(typical.dtype)


def adapt_to_faces(
    key: Array, networks: Any, faces: Any, design: Design, context: _Context
) -> None:
    """Fit the pyramid to a sample of rows, then each network's summaries to a larger one."""
    wanted = max(16, _MOST_VALUES_SAMPLED // int(np.prod(faces.shape[1:])))
    rows = design.training[:: max(len(design.training) // wanted, 1)]
    sample = _sample(key, faces, rows, context)
    require_usable("faces", sample)
    context.stem.adapt(sample)

    def checked(batch: Any, label: int) -> np.ndarray:
        moments = np.asarray(_moments(networks, context, key, batch, label))
        require_usable("faces", moments)
        return moments

    each = networks.each
    used, design = design.sample(key, each.centre.size)
    moments = map_batches(checked, faces, rows_at_once(faces), used)
    shape = moments.shape[1:3]
    fits = [_regress(moments[:, member, face], design)[:2] for member, face in np.ndindex(shape)]
    scaling, projection = jax.tree.map(
        lambda *parts: np.array(parts, np.float32).reshape(shape + parts[0].shape), *fits
    )
    each.centre.set_value(scaling.centre)
    each.scale.set_value(scaling.scale)
    each.projection.start.set_value(projection)


def train_networks(
    key: Array,
    networks: Any,
    x: Any,
    offsets: Any,
    design: Design,
    context: _Context,
    options: dict,
) -> Compressor:
    """Train from the starting point, and assemble the result."""
    size, held_out = equal_batches(design.validation, rows_at_once(x))
    defaults = {
        "schedule": "cosine",
        "warmup_epochs": 0.5,
        "weight_decay": 0.1,
        "average_epochs": 1,
        "validation_loss": _error,
        "validation_batch_size": size,
    }
    data, validation = (
        select_rows((x, design.unit, offsets), rows) for rows in (design.training, held_out)
    )
    history = train_ensemble(
        key, networks, _noisy_error, data, validation, context=context, **defaults | options
    )
    half = x.dtype.itemsize == 2
    stem, weights, parameters = jax.device_put((context.stem, context.weights, design.parameters))
    networks = jax.device_put(networks)
    return Compressor(stem, networks, weights, parameters, history, fingerprint(x, half), half)


@partial(jax.jit, static_argnums=0)
def _augment(augment: Augment | None, key: Array, x: Array, label: Any) -> Array:
    x = at_least_single(x)
    changed = x if augment is None else augment(jax.random.fold_in(key, label), x)
    require(changed.shape == x.shape, f"augment turned the shape {x.shape} into {changed.shape}")
    return changed


@jax.jit
def _moments(networks: Any, context: _Context, key: Array, faces: Array, label: Any) -> Array:
    inputs = context.stem(_augment(context.augment, key, faces, label))
    return jnp.moveaxis(map_members(FaceNetworks.moments, networks, inputs), 2, 0)


def _predict(stages: tuple, batch: tuple) -> Array:
    """Predictions of shape (row, face, output)."""
    (network, stem), (x, offsets) = stages, batch
    inputs = stem(x)
    if offsets is not None:
        inputs += jnp.pad(offsets, [(0, 0), (0, inputs.shape[1] - offsets.shape[1])])
    return network(inputs).swapaxes(0, 1)


def _error(network: Any, batch: tuple, key: Array, context: _Context, noise: Any = None) -> Array:
    """The mean squared error of each face, over the variance of the parameter."""
    x, unit, offsets = batch
    x = _augment(context.augment, key, x, 0)
    if noise is not None:
        deviates = jax.random.normal(jax.random.fold_in(key, 1), x.shape, x.dtype)
        scale = jax.lax.broadcast_to_rank(context.stem.scale[...], x.ndim)
        x = jnp.where(x == 0, x, x + noise * scale * deviates)
    predictions = share_rows(_predict, (network, context.stem), (x, offsets)).swapaxes(0, 1)
    targets = network.targets[...]
    errors = ((predictions - unit[None, :, targets]) ** 2).mean(axis=1)
    return context.weights @ (errors / context.variances[None, targets]).mean(axis=1)


def _noisy_error(network: Any, batch: tuple, key: Array, context: _Context) -> Array:
    return _error(network, batch, key, context, context.noise)
