"""Training a hybrid compressor to maximise the information in its summary."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from jaxlens._arrays import Values, as_floating, require, whole_number
from jaxlens.networks._checkpoints import adapt_once
from jaxlens.networks._identity import digest_code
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
from jaxlens.networks.hybrid import ROWS_AT_ONCE, HybridCompressor, InformationHead, each_sample
from jaxlens.networks.ridge import linear_summaries, polynomials, ridge, tame, with_ones
from jaxlens.networks.rows import (
    RowSubset,
    abstract,
    count_rows,
    fits_device,
    load,
    read_rows,
    select_rows,
)
from jaxlens.networks.training import History, initialise, train

#: Standardised directions of less variance than this are not whitened fully.
_FLOOR = 1e-4
_VALIDATED_AT_ONCE = 256
#: The range of a training set falls a little short of its prior's.
_MOST_REACH = 1.1
_LEAST_SIMULATIONS, _LEAST_RUNS = 40, 8
#: The options of `train` that say where it runs, which both stages obey.
_PLACES = ("checkpoint", "checkpoint_seconds", "devices")
_HEAD_TRAINING: dict[str, Any] = {
    "max_epochs": 60,
    "learning_rate": 3e-3,
    "weight_decay": 0.2,
    "patience": 8,
    "warmup_epochs": 1,
    "average_epochs": 2,
}
_JOINT_TRAINING: dict[str, Any] = {
    "batch_size": 16,
    "max_epochs": 4,
    "learning_rate": 1e-3,
    "schedule": "cosine",
    "warmup_epochs": 0.2,
    "average_epochs": 0.3,
}


class HybridFit(NamedTuple):
    """The result of `fit_hybrid_compressor`.

    Attributes:
        compressor: The trained network.
        histories: The training of the "head" alone, if there was one, and the "joint" one.
            Minus a loss is the information in nats, over a prior that is uniform on the range
            of the parameters.
    """

    compressor: HybridCompressor
    histories: dict[str, History]


class _Rows(eqx.Module):
    """What makes a sample of a row, and the stored rows unless those are streamed."""

    x: Any
    observe: Any

    def sample(self, key: Array, row: Any, streamed: Any) -> tuple[Array, Array]:
        stored = streamed if self.x is None else jax.tree.map(lambda a: a[row], self.x)
        maps, fixed = self.observe(key, stored)
        return as_floating("maps", maps), as_floating("fixed", fixed)


def fit_hybrid_compressor(
    key: Array,
    theta: Values,
    x: Any,
    groups: Values | None = None,
    *,
    observe: Callable[[Array, Any], tuple[Array, Array]] | None = None,
    start: HybridCompressor | None = None,
    summaries: int | None = None,
    modes: int = 3,
    octaves: int = 4,
    units: int = 16,
    width: int = 64,
    validation_fraction: float = 0.1,
    **training: Any,
) -> HybridFit:
    """Train a network to add to fixed summaries, such as spectra, what they lack.

    The loss is the log probability that a flow gives the true parameters, which bounds their
    mutual information with the summary from below (VMIM; Jeffrey, Alsing and Lanusse,
    arXiv:2009.08459). The flow sees the fixed summary too, so the network gains nothing by
    learning it again (Makinen et al., *Hybrid summary statistics*, arXiv:2410.07548).

    Ridge regression gives a starting point. The layers after the pooling are then trained
    alone, which is cheap, and last everything together, with a new observation in every step.
    If that does not lower the validation loss, it is discarded. The network may use anything in
    which the maps differ, so the mocks must be as the data are: see `assess_typicality`.

    Args:
        key: Decides the split, the initial weights, the order of the rows and the noise.
        theta: The parameters to be constrained, `(row, parameter)`, which should follow the prior.
        x: A pytree of arrays with rows first, which may be on disk as for `train`: whatever
            `observe` takes, or else the pair `(maps, fixed)`.
        groups: The simulation behind each row. No simulation is used both for training
            and for validation. By default, rows with equal `theta` are one simulation.
        observe: `observe(key, row)` turns one row of `x` into `(maps, fixed)`, by adding noise and
            a mask, say. `maps` is `(block, map, ny, nx)`, complex shear or real, with the maps
            in order of signal to noise (see `RedshiftModes`), and zero where masked. `fixed` is
            a vector. It is traced; a `jax.tree_util.Partial` passes its plans as arguments.
        start: A compressor to fine-tune, as from lognormal mocks to N-body runs. It is not
            changed, and its sizes replace those below. The posterior then needs other runs;
            with few, leave the compressor alone and use `fine_tune_npe`.
        summaries: The length of the summary; by default four for each parameter.
        modes: The most maps of a block that the network sees.
        octaves: Its scales, which double from half a pixel on. With 0 only `fixed` is compressed.
        units: Its units at each scale.
        width: Units in each layer after the pooling.
        validation_fraction: The share of the simulations that decides which weights are kept.
        **training: Options of `train` for the last stage, such as `max_epochs=8`.
            `checkpoint` and `devices` serve both stages.
    """
    theta, count = as_table("theta", theta), count_rows("x", x)
    require(len(theta) == count, f"theta must have {count} rows, not {len(theta)}")
    require(np.isfinite(theta), "theta holds NaN or infinite values")
    keys, labels = jax.random.split(key, 5), number_simulations(groups, theta)
    require_simulations("a hybrid compressor", labels, _LEAST_RUNS if start else _LEAST_SIMULATIONS)
    split = split_rows(keys[0], labels, validation_fraction)
    observe = observe or _as_stored
    if not isinstance(observe, jax.tree_util.Partial):
        observe = jax.tree_util.Partial(observe)
    if fits_device(x, training.get("resident_bytes")):
        rows, streamed = _Rows(jax.device_put(jax.tree.map(load, x)), observe), None
    else:
        rows, streamed = _Rows(None, observe), x
    first = jax.tree.map(lambda array: read_rows(array, np.array(0)), streamed)
    maps, fixed = jax.eval_shape(_Rows.sample, rows, key, 0, first)
    measure = functools.partial(_all_features, rows, streamed, keys[2])
    require(
        (maps.ndim, fixed.ndim) == (4, 1),
        f"a sample must be maps (block, map, ny, nx) and a vector, not {maps.shape}, {fixed.shape}",
    )

    histories, parameters = {}, theta.shape[1]
    if start is None:
        sizes = {
            "summaries": whole_number("summaries", summaries or 4 * parameters, parameters),
            "modes": min(whole_number("modes", modes), maps.shape[1]),
            "octaves": whole_number("octaves", octaves, 0, min(maps.shape[2:]).bit_length()),
            "units": whole_number("units", units),
            "width": whole_number("width", width, parameters),
        }
        kind = {"shape": maps.shape, "spin": 2 * (maps.dtype.kind == "c"), "fixed": fixed.size}
        model = initialise(keys[1], HybridCompressor, parameters=parameters, **kind, **sizes)
        model.check_shapes(maps, fixed)
        used, sides = sample_split(keys[1], split, model.head.centre.size)

        def adapt() -> np.ndarray:
            features, chosen = measure(model, np.arange(count), used), used[sides[0]]
            _adapt(keys[3], model.head, features[sides[0]], theta[chosen], labels[chosen])
            return features

        def identity() -> list:
            batch = np.arange(count), jax.tree.map(abstract, streamed)
            code = digest_code(_jitted_features.trace((model, rows, key), batch))
            return [key, rows, streamed, theta, labels, split, repr(model.config), code]

        features = adapt_once((model,), adapt, identity, training)
        data, validation = ((features[side], theta[used[side]]) for side in sides)
        options: dict[str, Any] = _HEAD_TRAINING | {"validation_batch_size": len(sides[1])}
        options |= {name: training[name] for name in _PLACES if name in training}
        histories["head"] = train(keys[3], model.head, _head_loss, data, validation, **options)
    else:
        model, trained = nnx.clone(start), dict(start.config)["parameters"]
        model.check_shapes(maps, fixed)
        require(parameters == trained, f"theta must have the {trained} parameters of start")
        reach = abs(theta - np.asarray(start.head.middle[...])) / np.asarray(start.head.reach[...])
        require(reach < _MOST_REACH, "theta lies outside the range that start was trained on")

    before = nnx.clone(model)
    size, even = equal_batches(split[1], _VALIDATED_AT_ONCE)
    options = _JOINT_TRAINING | {"validation_batch_size": size} | training
    sets = [(r, select_rows(streamed, r), theta[r]) for r in (split[0], even)]
    histories["joint"] = train(keys[4], model, _loss, *sets, context=rows, **options)
    # The two are judged on the same noise.
    judged = sample_split(keys[1], split[1:], model.head.centre.size)[0]
    # Repeats fill a short set up to the batch that is already compiled.
    filled = np.resize(judged, max(len(judged), min(count, ROWS_AT_ONCE))), np.arange(len(judged))
    losses = [_score(m.head, (measure(m, *filled), theta[judged])) for m in (before, model)]
    return HybridFit(model if losses[1] <= losses[0] else before, histories)


def _as_stored(key: Array, row: Any) -> Any:
    require(isinstance(row, tuple | list) and len(row) == 2, "without observe, x is (maps, fixed)")
    return row


def _features(shared: tuple, batch: tuple) -> Array:
    model, rows, key = shared

    def one(row: Array, streamed: Any) -> Array:
        return model.features(*rows.sample(jax.random.fold_in(key, row), row, streamed))

    return each_sample(one, *batch)


_jitted_features = jax.jit(_features)


def _all_features(
    rows: _Rows,
    streamed: Any,
    key: Array,
    model: HybridCompressor,
    index: np.ndarray,
    keep: Any = None,
) -> np.ndarray:
    """Check the features of the rows `index`, and return those at the places `keep`, or all."""

    def checked(batch: tuple, _: int) -> np.ndarray:
        features = np.asarray(_jitted_features((model, rows, key), batch))
        bad = np.unique(batch[0][~np.isfinite(features).all(axis=1)])[:5]
        require(not bad.size, f"rows {bad} give NaN or infinite values, or maps that are all zero")
        return features

    stored = jax.tree.map(lambda array: RowSubset(array, index), streamed)
    return map_batches(checked, (index, stored), ROWS_AT_ONCE, keep)


def _adapt(
    key: Array, head: InformationHead, features: np.ndarray, theta: np.ndarray, groups: np.ndarray
) -> None:
    """Start the head from the ridge predictions of polynomials of the parameters."""

    def put(variable: Any, value: Any) -> None:
        variable[...] = jnp.asarray(value, jnp.float32)

    low, high = theta.min(axis=0), theta.max(axis=0)
    require(high > low, "theta has a parameter that never varies")
    put(head.middle, (high + low) / 2)
    put(head.reach, (high - low) / 2)
    stretched, scaling = np.asarray(head.stretch(theta), float), Standardiser.fit(features)
    put(head.centre, scaling.centre)
    put(head.scale, scaling.scale)
    scaled = (features.astype(float) - scaling.centre) / scaling.scale
    variances, axes = np.linalg.eigh(scaled.T @ scaled / len(scaled))
    # Small differences between the features matter most, and gradient descent is slow to find
    # them. With few rows for each feature, the smallest variances are underestimated.
    whitening = axes / np.sqrt(abs(variances) + _FLOOR + (len(axes) / len(scaled)) ** 2 / 100)
    put(head.whitening, whitening)

    width = head.projection.start.shape[1]
    fitted = linear_summaries(scaled, polynomials(stretched), groups, np.arange(len(theta)))[0]
    projection = np.array(jax.random.normal(key, (len(axes), width)), float) * 1e-3
    projection[:, : fitted.shape[1]] = np.linalg.solve(whitening, fitted[:-1, :width])
    put(head.projection.start, projection)
    design = with_ones(tame(scaled @ whitening @ projection))
    design[:, min(fitted.shape[1] // 3, width) : -1] = 0
    regression, left_out = ridge(design, stretched, np.ones(len(theta)), groups, [0])
    put(head.regression, regression)
    covariance = np.atleast_2d(np.cov((stretched - left_out).T))
    put(head.root, np.linalg.cholesky(covariance + 1e-8 * np.eye(len(covariance))))


def _head_loss(head: InformationHead, batch: tuple, *_: Any) -> Array:
    return head.loss(*batch)


_score = nnx.jit(_head_loss)


def _loss(model: HybridCompressor, batch: tuple, key: Array, rows: _Rows) -> Array:
    return model.head.loss(share_rows(_features, (model, rows, key), batch[:2]), batch[2])
