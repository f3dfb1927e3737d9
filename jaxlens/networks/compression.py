"""Fitting the compressors of sections 6.2 and 6.3 of arXiv:2403.02314."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values, as_floating, require, whole_number
from jaxlens.networks._regression import (
    Augment,
    adapt_to_faces,
    adapt_to_vectors,
    make_context,
    make_design,
    make_networks,
    start,
    train_networks,
)
from jaxlens.networks.cnn import FaceNetworks, Pyramid, count_moments
from jaxlens.networks.compressor import (
    Compressor,
    floating_rows,
)
from jaxlens.networks.mlp import LinearStem, VectorNetwork
from jaxlens.networks.ridge import summaries_per_target
from jaxlens.networks.rows import RowSubset

#: Beyond this many features, networks overfit unless they see linear summaries alone.
_WIDE = 32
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
    design = make_design(split_key, theta, x.shape[0], groups, validation_fraction, validation_rows)
    features, targets = x.shape[1], design.targets.shape[1]
    summaries = targets * summaries_per_target(features, targets)
    all_features = features <= _WIDE if all_features is None else bool(all_features)
    stem = LinearStem(features=features, summaries=summaries, all_features=all_features)
    sizes = {"inputs": summaries + all_features * features, "width": width, "depth": depth}
    networks = make_networks(network_key, VectorNetwork, design, members, shared_trunk, sizes)
    context = make_context(stem, design, np.ones(1), augment, noise)
    used, sample = design.sample(split_key, features)
    adapt = partial(adapt_to_vectors, adapt_key, x, used, sample, context)
    # Rows outside the sample share an offset of zero.
    places = np.zeros(x.shape[0], int)
    places[used] = 1 + np.arange(len(used))
    offsets = RowSubset(start(adapt, key, networks, x, design, context, training), places)

    options = {
        "batch_size": min(128, max(16, len(design.training) // 16)),
        "max_epochs": 40,
        "learning_rate": 5e-3,
        "patience": 10,
    } | training
    return train_networks(train_key, networks, x, offsets, design, context, options)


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
    design = make_design(split_key, theta, rows, groups, validation_fraction, validation_rows)

    targets = design.targets.shape[1]
    moments = count_moments(layers["modes"], layers["levels"], filters)
    sizes = {"faces": count, "filters": filters, "width": width, "depth": depth} | layers
    sizes["inputs"] = targets * summaries_per_target(moments, targets)
    networks = make_networks(network_key, FaceNetworks, design, members, shared_trunk, sizes)
    stem = Pyramid(shape=faces.shape[1:], **layers)
    context = make_context(stem, design, weights, augment, noise)
    adapt = partial(adapt_to_faces, adapt_key, networks, faces, design, context)
    start(adapt, key, networks, faces, design, context, training)

    units = networks.targets.shape[0] * count * filters * ny * nx // 4
    options = {
        "batch_size": int(np.clip(_MOST_UNITS_IN_A_STEP // max(units, 1), 1, 16)),
        "max_epochs": 20,
        "learning_rate": 5e-3,
        "patience": 6,
    } | training
    return train_networks(train_key, networks, faces, None, design, context, options)
