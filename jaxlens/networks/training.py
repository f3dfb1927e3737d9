"""The one training loop, for flows and compressors alike."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from flax import nnx
from jaxtyping import Array
from tqdm.auto import tqdm

from jaxlens.networks import _steps
from jaxlens.networks._steps import Loss
from jaxlens.networks.data import count_rows, fits_device, host_rng, native

Module = TypeVar("Module", bound=nnx.Module)


class History(eqx.Module):
    """What happened in each epoch of `train`.

    For an ensemble the arrays are `(member, epoch)`, and NaN after a member has stopped.

    Attributes:
        train_loss: The mean loss over the epoch's steps.
        validation_loss: The loss on the validation rows at the end of the epoch.
        learning_rate: The rate of the epoch's last step.
    """

    train_loss: np.ndarray | Array
    validation_loss: np.ndarray | Array
    learning_rate: np.ndarray | Array

    @property
    def best_epoch(self) -> Any:
        """The index of the epoch whose weights were kept; an array for an ensemble."""
        epoch = _finite_or_worst(self.validation_loss).argmin(axis=-1)
        return epoch if epoch.ndim else int(epoch)

    @property
    def best_loss(self) -> Any:
        """The validation loss of the weights that were kept; an array for an ensemble."""
        return _finite_or_worst(self.validation_loss).min(axis=-1)

    def member(self, index: int | np.integer) -> "History":
        """The epochs that one member of an ensemble ran."""
        ran = np.isfinite(self.learning_rate[index])
        return jax.tree.map(lambda values: values[index][ran], self)


def initialise(key: Array, constructor: Callable[..., Module], **config: Any) -> Module:
    """Build `constructor(**config, rngs=...)` in one compiled program.

    Building it eagerly compiles a program for each shape of weight. The values of
    `config` must be hashable.
    """
    return nnx.merge(*_initialise(key, constructor, tuple(config.items())))


def train(
    key: Array,
    model: nnx.Module,
    loss: Loss,
    data: Any,
    validation: Any,
    *,
    context: Any = None,
    batch_size: int = 128,
    max_epochs: int = 100,
    learning_rate: float = 1e-3,
    weight_decay: float | int = 0.0,
    schedule: str = "plateau",
    warmup_epochs: float | int = 0.0,
    plateau_patience: int = 4,
    plateau_factor: float = 0.5,
    patience: int | None = 12,
    min_improvement: float | int = 0.0,
    max_gradient_norm: float | int = 5.0,
    average_epochs: float | int = 0.0,
    validation_loss: Loss | None = None,
    validation_batch_size: int | None = None,
    progress: bool | str = False,
    stacked: bool = False,
) -> History:
    """Train a model in place with AdamW, leaving it with its best weights.

    The best weights are those of the lowest validation loss. An epoch is one compiled
    program, reused by later calls with the same `loss` object, model structure and
    shapes: so define `loss` once, and pass whatever it needs through `context`.

    Args:
        key: Decides the order of the rows and the keys given to `loss`.
        model: Its `nnx.Param` variables are trained. Other variables may be updated
            by `loss`. It is in evaluation mode for validation, and on return.
        loss: `loss(model, batch, key, context)`, the mean loss of a batch. The key is
            new at each step, for noise and augmentation. Validation sees the same keys
            in every epoch.
        data: A pytree of arrays with rows first. JAX arrays are used where they are,
            and NumPy arrays of up to 128 MB are put on the device once. If any leaf is
            larger, or is something else that sorted rows can index (`numpy.memmap`, an
            HDF5 data set), the rows are read one batch at a time.
        validation: Likewise; see `split_rows`.
        context: A pytree handed to `loss`, such as plans.
        batch_size: Rows in a step. Those left over sit out that epoch.
        max_epochs: The most passes over `data`.
        learning_rate: The peak rate.
        weight_decay: Decoupled decay of the weights with two or more axes.
        schedule: "plateau" lowers the rate whenever the validation loss stalls, as in
            "The Shear-to-Cosmology Paradigm I", arXiv:2511.22851. "cosine" lowers it
            smoothly to zero at `max_epochs`.
        warmup_epochs: The length of a linear rise of the rate at the start.
        plateau_patience: Epochs without improvement before each reduction.
        plateau_factor: What each reduction multiplies the rate by.
        patience: Epochs without improvement before stopping; None never stops early.
        min_improvement: How far the validation loss must fall to count as improved.
        max_gradient_norm: Longer gradients are scaled down to this length.
        average_epochs: If positive, a moving average of the weights over about this
            many epochs is validated and kept, in place of the weights themselves.
        validation_loss: Replaces `loss` on the validation rows.
        validation_batch_size: `batch_size` by default. Every row is used once, so a
            size that does not divide their number costs one more compilation.
        progress: Whether to show a progress bar, or its label.
        stacked: Whether `model` is an ensemble; see `train_ensemble`.

    Raises:
        FloatingPointError: Every step of an epoch, or every validation, was not
            finite. Fewer such steps are skipped, with a warning.
    """
    rows, validation_rows = count_rows("data", data), count_rows("validation", validation)
    validation_batch_size = batch_size if validation_batch_size is None else validation_batch_size
    _require_options(
        schedule,
        positive={
            "batch_size": batch_size,
            "validation_batch_size": validation_batch_size,
            "max_epochs": max_epochs,
            "learning_rate": learning_rate,
            "plateau_patience": plateau_patience,
            "plateau_factor": plateau_factor,
            "patience": 1 if patience is None else patience,
            "max_gradient_norm": max_gradient_norm,
        },
        non_negative={
            "weight_decay": weight_decay,
            "warmup_epochs": warmup_epochs,
            "min_improvement": min_improvement,
            "average_epochs": average_epochs,
        },
    )
    batch_size = min(batch_size, rows)
    steps = rows // batch_size
    data, validation, context = _resident(data), _resident(validation), jax.device_put(context)

    model.train()
    training_graph, params, *others = nnx.split(model, nnx.Param, ...)
    model.eval()
    validate = partial(_steps.validate, validation_loss or loss, nnx.graphdef(model))
    descend = partial(_steps.descend, loss, training_graph)
    members = (count_rows("the variables of models", (params, others)),) if stacked else ()
    state = best = _steps.start(stacked, params, others[0])
    settings = np.array([weight_decay, max_gradient_norm, max(average_epochs * steps, 1)], "f4")

    rng = host_rng(key)
    records = []
    peak, stalled = np.full(members, float(learning_rate)), np.zeros(members, int)
    lowest, to_beat = np.full(members, np.inf), np.full(members, np.inf)
    running, skipped = np.ones(members, bool), 0
    label = progress if isinstance(progress, str) else "training"
    with tqdm(total=max_epochs, desc=label, unit="epoch", disable=not progress) as bar:
        for epoch in range(max_epochs):
            elapsed = epoch + np.arange(steps) / steps
            pace = np.minimum((elapsed + 1 / steps) / max(warmup_epochs, 1 / steps), 1)
            if schedule == "cosine":
                pace *= np.cos(np.pi / 2 * elapsed / max_epochs) ** 2
            rates = np.multiply.outer(pace, peak * running)
            order = rng.permutation(rows)[: steps * batch_size].reshape(steps, batch_size)
            pieces = []
            for part, batches, index in _visit(data, order):
                state, piece = descend(
                    params, state, part, batches, np.float32(rates[index]), settings, key, context
                )
                pieces.append(piece)
            losses = np.where(running, np.concatenate(pieces), 0)
            if np.isnan(losses).all(axis=0).any():
                raise FloatingPointError(
                    f"the loss or its gradient was not finite in any step of epoch {epoch}: "
                    "check the data, or lower learning_rate"
                )
            skipped += np.isnan(losses).sum()
            score = _mean_over_rows(
                partial(validate, params, state, key, context),
                validation,
                validation_rows,
                validation_batch_size,
            )
            records.append(np.where(running, [np.nanmean(losses, 0), score, rates[-1]], np.nan))
            shown = records[-1][:2, running].mean(axis=1)
            bar.set_postfix(train=f"{shown[0]:.4g}", valid=f"{shown[1]:.4g}", refresh=False)
            bar.update()

            score = _finite_or_worst(records[-1][1])
            if (better := score < lowest).any():
                best = state if better.all() else _steps.choose(better, state, best)
                lowest = np.minimum(lowest, score)
            improved = score < to_beat
            to_beat = np.where(improved, score - min_improvement, to_beat)
            stalled = np.where(improved, 0, stalled + 1)
            running &= stalled != patience
            if not running.any():
                bar.total = epoch + 1
                break
            if schedule == "plateau":
                peak *= np.where(~improved & (stalled % plateau_patience == 0), plateau_factor, 1)

    history = History(*np.stack(records, axis=-1))
    _report_failures(int(skipped), history)
    nnx.update(model, _steps.unravel(params, best.averaged), best.buffers)
    return history


def _finite_or_worst(losses: Any) -> np.ndarray:
    return np.where(np.isfinite(losses), losses, np.inf)


def _require_options(schedule: str, positive: dict, non_negative: dict) -> None:
    if schedule not in ("plateau", "cosine"):
        raise ValueError(f"schedule must be 'plateau' or 'cosine', not {schedule!r}")
    for name, value in positive.items():
        if not value > 0:
            raise ValueError(f"{name} must be positive, not {value}")
    for name, value in non_negative.items():
        if not value >= 0:
            raise ValueError(f"{name} must be zero or positive, not {value}")


def _report_failures(skipped: int, history: History) -> None:
    failed = ~np.isfinite(history.validation_loss) & np.isfinite(history.learning_rate)
    if np.isinf(history.best_loss).any():
        raise FloatingPointError("the validation loss was never finite: check the validation data")
    if skipped or failed.any():
        warnings.warn(
            f"{skipped} training steps were skipped and {failed.sum()} epochs were passed over, "
            "because their loss or gradient was not finite",
            RuntimeWarning,
            stacklevel=3,
        )


def _resident(data: Any) -> Any:
    return jax.device_put(jax.tree.map(native, data)) if fits_device(data) else data


def _visit(data: Any, order: np.ndarray) -> Iterator[tuple[Any, np.ndarray, slice]]:
    """Yield arrays, the rows of each batch within them, and which batches those are."""
    if fits_device(data):
        yield data, order, slice(None)
        return
    leaves, structure = jax.tree.flatten(data)
    for step, rows in enumerate(np.sort(order)):
        batch = jax.tree.unflatten(structure, [native(leaf[rows]) for leaf in leaves])
        yield batch, np.arange(len(rows))[None], slice(step, step + 1)


def _mean_over_rows(evaluate: Callable, data: Any, rows: int, batch_size: int) -> Any:
    whole, rest = np.split(np.arange(rows), [rows - rows % batch_size])
    total = 0.0
    for order in (whole.reshape(-1, batch_size), rest[None]):
        if order.size:
            for part, batches, index in _visit(data, order):
                losses = np.asarray(evaluate(part, batches, order[index, 0]), float)
                total += losses.sum(axis=0) * order.shape[1]
    return total / rows


@partial(jax.jit, static_argnums=(1, 2))
def _initialise(key: Array, constructor: Callable, config: tuple) -> Any:
    return nnx.split(constructor(**dict(config), rngs=nnx.Rngs(key)))
