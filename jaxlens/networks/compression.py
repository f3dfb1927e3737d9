"""Fitting the compressors of sections 6.2 and 6.3 of arXiv:2403.02314."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values, as_floating, require, whole_number
from jaxlens.networks.cnn import FaceNetworks, Pyramid, count_moments
from jaxlens.networks.compressor import (
    Compressor,
    at_least_single,
    fingerprint,
    floating_rows,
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
from jaxlens.networks.mlp import LinearStem, VectorNetwork, logits
from jaxlens.networks.ridge import linear_summaries, polynomials, summaries_per_target, with_ones
from jaxlens.networks.rows import RowSubset, pieces, read_rows, select_rows

Augment = Callable[[Any, Any], Any]

#: Beyond this many features, networks overfit unless they see linear summaries alone.
_WIDE = 32
_MOST_VALUES_SAMPLED = 2**24
_MOST_UNITS_IN_A_STEP = 2**29


def fit_mlp_compressor(
    key: Array,
    theta: Values,
    x: Any,
    groups: Values | None = None,
    *,
    members: int = 12,
    shared_trunk: bool = False,
    width: int = 48,
    depth: int = 2,
    all_features: bool | None = None,
    validation_fraction: float = 0.1,
    validation_rows: Values | None = None,
    augment: Augment | None = None,
    noise: float | int = 0.0,
    **training: Any,
) -> Compressor:
    """Train an ensemble of perceptrons to predict parameters from a data vector.

    This is section 6.2 of *Dark Energy Survey Year 3 results: likelihood-free,
    simulation-based wCDM inference*, arXiv:2403.02314: each network minimises the mean
    squared error of one parameter, and their predictions are averaged. Here each starts
    from cross-validated ridge regression and learns a correction to it, so that a few
    thousand rows are enough. The paper's sizes are `width=256, depth=10,
    all_features=True, noise=1e-3, learning_rate=1e-4, max_epochs=200`.

    Args:
        key: Decides the split, the initial weights, the order of the rows and the noise.
        theta: The parameters to be summarised, `(row, parameter)`.
        x: Their data, `(row, feature)`, in any units. It may be on disk, as for `train`.
        groups: The simulation behind each row. No simulation is used both for training
            and for validation. By default, rows with equal `theta` are one simulation.
        members: How many networks are averaged for each parameter.
        shared_trunk: Whether one network predicts all parameters, which is cheaper.
        width: Units in each hidden layer.
        depth: The number of hidden layers.
        all_features: Whether the networks see the standardised features, and not only
            ridge predictions of polynomials of the parameters. By default they do up to
            32 features. Without them, what shows only in the scatter of a feature is lost.
        validation_fraction: The share of the simulations that decides when each network stops.
        validation_rows: The indices of the validation rows, or a boolean mask, in place of that.
        augment: `augment(key, batch)` returns a changed batch of `x`, such as one with
            fresh noise. It is traced, and applied to the validation rows too. What it
            returns must be distributed as the data that will be compressed.
        noise: The standard deviation of zero-mean noise that is added at each training
            step, relative to that of the feature.
        **training: Options of `train`. The rate falls along a cosine by default.
    """
    x = floating_rows("x", x)
    require(len(x.shape) == 2 and 0 not in x.shape, f"x must be (row, feature), not {x.shape}")
    split_key, adapt_key, network_key, train_key = jax.random.split(key, 4)
    design = _design(split_key, theta, x.shape[0], groups, validation_fraction, validation_rows)
    used, sample = design.sample(split_key, x.shape[1])
    typical = as_floating("x", np.asarray(_augment(augment, adapt_key, read_rows(x, used), 0)))
    finite = np.isfinite(typical).all() and all(np.isfinite(part).all() for _, part in pieces(x))
    require(finite, "x holds NaN or infinite values")

    scaling, projection, summaries, scaled = _regress(typical, sample)
    all_features = x.shape[1] <= _WIDE if all_features is None else bool(all_features)
    stem = LinearStem(features=x.shape[1], summaries=summaries.shape[1], all_features=all_features)
    stem.centre.set_value(scaling.centre)
    stem.scale.set_value(scaling.scale)
    stem.projection.set_value(projection.astype(typical.dtype))
    # Networks must meet the training rows' summaries as a fit without them gives them.
    # Rows outside the sample already do, and share an offset of zero.
    table = np.pad(summaries - with_ones(scaled) @ projection, [(1, 0), (0, 0)])
    places = np.zeros(x.shape[0], int)
    places[used] = 1 + np.arange(len(used))
    offsets = RowSubset(table.astype(typical.dtype), places)

    sizes = {"inputs": table.shape[1] + all_features * x.shape[1], "width": width, "depth": depth}
    networks = _networks(network_key, VectorNetwork, design, members, shared_trunk, sizes)
    options = {
        "batch_size": min(128, max(16, len(design.training) // 16)),
        "max_epochs": 40,
        "learning_rate": 5e-3,
        "patience": 10,
    } | training
    context = _context(stem, design, np.ones(1), augment, noise)
    return _train(train_key, networks, x, offsets, design, context, options)


def fit_cnn_compressor(
    key: Array,
    theta: Values,
    faces: Any,
    sky_fraction: Values,
    groups: Values | None = None,
    *,
    members: int = 4,
    shared_trunk: bool = False,
    modes: int | None = None,
    levels: int | None = None,
    kernel: int = 2,
    filters: int = 16,
    width: int = 32,
    depth: int = 2,
    validation_fraction: float = 0.1,
    validation_rows: Values | None = None,
    augment: Augment | None = None,
    noise: float | int = 0.0,
    **training: Any,
) -> Compressor:
    """Train an ensemble of convolutional networks to predict parameters from maps.

    This is section 6.3 of arXiv:2403.02314: every face has its own networks, each of which
    minimises the mean squared error of one parameter, and all are averaged with the faces'
    sky fractions as weights. The paper gives no layers. Here convolutions of stride 2, with
    rectified and squared units, are pooled over the unmasked area at every octave, beside
    the maps' own second to fourth moments. Ridge regression on these gives the starting
    point, and then all weights are trained. The faces of one member stop together. A quick
    fit is `members=2, shared_trunk=True, modes=3, max_epochs=3`.

    Args:
        key: Decides the split, the initial weights, the order of the rows and the noise.
        theta: The parameters to be summarised, `(row, parameter)`.
        faces: `(row, face, channel, ny, nx)`, in any units. Pixels that are zero in every
            channel count as masked. It may be float16, and on disk as for `train`.
        sky_fraction: The weight of each face, in any normalisation.
        groups: As for `fit_mlp_compressor`.
        members: How many networks are averaged for each face and parameter.
        shared_trunk: Whether one network predicts all parameters. That divides the cost by
            their number.
        modes: How many combinations of channels are kept: those whose variance changes
            most from row to row. By default 4, or all if there are fewer.
        levels: The number of convolutions. By default they go down to 4 pixels a side.
        kernel: The side of their window, which is even.
        filters: Units of each convolution.
        width: Units in each hidden layer after the pooling.
        depth: The number of those layers.
        validation_fraction: As for `fit_mlp_compressor`.
        validation_rows: Likewise.
        augment: Likewise. It must leave masked pixels at zero.
        noise: Likewise, relative to the channel's standard deviation.
        **training: Options of `train`. By default the rate falls along a cosine, and the
            batch of 16 shrinks for large faces, to keep a step within a few GB.
    """
    faces = floating_rows("faces", faces)
    if len(faces.shape) != 5 or 0 in faces.shape:
        raise ValueError(f"faces must be (row, face, channel, ny, nx), not {faces.shape}")
    rows, count, channels, ny, nx = faces.shape
    weights = np.asarray(as_floating("sky_fraction", sky_fraction))
    if weights.shape != (count,) or not np.all(np.isfinite(weights) & (weights > 0)):
        raise ValueError(f"sky_fraction must be {count} positive numbers, not {weights}")
    octaves = (max(ny, nx, 2) - 1).bit_length()
    layers = {
        "modes": whole_number("modes", min(channels, 4) if modes is None else modes, 1, channels),
        "levels": whole_number(
            "levels", max(octaves - 2, 1) if levels is None else levels, 1, octaves
        ),
        "kernel": whole_number("kernel", kernel, 2, 16),
    }
    require(kernel % 2 == 0, f"kernel must be even, not {kernel}")
    split_key, adapt_key, network_key, train_key = jax.random.split(key, 4)
    design = _design(split_key, theta, rows, groups, validation_fraction, validation_rows)

    targets = design.targets.shape[1]
    moments = count_moments(layers["modes"], layers["levels"], filters)
    sizes = {"faces": count, "filters": filters, "width": width, "depth": depth} | layers
    sizes["inputs"] = targets * summaries_per_target(moments, targets)
    networks = _networks(network_key, FaceNetworks, design, members, shared_trunk, sizes)
    context = _context(Pyramid(shape=faces.shape[1:], **layers), design, weights, augment, noise)
    _adapt_to_faces(adapt_key, networks, faces, design, context)

    units = networks.targets.shape[0] * count * filters * ny * nx // 4
    options = {
        "batch_size": int(np.clip(_MOST_UNITS_IN_A_STEP // max(units, 1), 1, 16)),
        "max_epochs": 20,
        "learning_rate": 5e-3,
        "patience": 6,
    } | training
    return _train(train_key, networks, faces, None, design, context, options)


class _Design(NamedTuple):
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
        return used, _Design(self.parameters, unit, groups, training, held_out, targets)


class _Context(eqx.Module):
    """What the loss needs besides a network and a batch."""

    stem: Any
    weights: Any
    variances: Any
    noise: Any
    augment: Augment | None = eqx.field(static=True)


def _design(key: Array, theta: Values, rows: int, groups: Any, *split: Any) -> _Design:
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
    return _Design(parameters, unit, labels, training, held_out, targets)


def _regress(x: np.ndarray, design: _Design) -> tuple[Any, ...]:
    """The scaling, the projection, the summaries and the standardised data."""
    scaling = Standardiser.fit(x[design.training])
    scaled = (x.astype(float) - scaling.centre) / scaling.scale
    return (
        scaling,
        *linear_summaries(scaled, design.targets, design.groups, design.training),
        scaled,
    )


def _networks(
    key: Array, network: Callable, design: _Design, members: int, shared_trunk: bool, sizes: dict
) -> Any:
    members = whole_number("members", members, 1, 1024)
    sizes = {name: whole_number(name, size, 1, 2**20) for name, size in sizes.items()}
    parameters = design.unit.shape[1]
    outputs = parameters if shared_trunk else 1
    targets = np.tile(np.arange(parameters, dtype=np.int32), members).reshape(-1, outputs)
    networks = initialise_ensemble(key, len(targets), network, outputs=outputs, **sizes)
    networks.targets.set_value(targets)
    return networks


def _context(
    stem: Any, design: _Design, weights: np.ndarray, augment: Augment | None, noise: float | int
) -> _Context:
    require(0 <= noise < np.inf, f"noise must be zero or positive, not {noise}")
    weights = (weights / weights.sum()).astype(np.float32)
    variances = design.unit[design.training].var(axis=0)
    return _Context(stem, weights, variances, np.float32(noise) if noise else None, augment)


def _adapt_to_faces(
    key: Array, networks: Any, faces: Any, design: _Design, context: _Context
) -> None:
    """Fit the pyramid to a sample of rows, then each network's summaries to a larger one."""
    wanted = max(16, _MOST_VALUES_SAMPLED // int(np.prod(faces.shape[1:])))
    rows = design.training[:: max(len(design.training) // wanted, 1)]
    sample = np.asarray(_augment(context.augment, key, read_rows(faces, rows), 0))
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


def _train(
    key: Array,
    networks: Any,
    x: Any,
    offsets: Any,
    design: _Design,
    context: _Context,
    options: dict,
) -> Compressor:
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
