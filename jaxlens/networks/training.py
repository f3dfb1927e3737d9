"""The one training loop, for flows and compressors alike."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import numpy as np
from flax import nnx
from jaxtyping import Array
from tqdm.auto import tqdm

from jaxlens._arrays import require
from jaxlens.networks._checkpoints import Checkpoint
from jaxlens.networks._run import Run
from jaxlens.networks._schedule import Options, finite_or_worst
from jaxlens.networks._steps import Loss
from jaxlens.networks.devices import Team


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
        epoch = finite_or_worst(self.validation_loss).argmin(axis=-1)
        return epoch if epoch.ndim else int(epoch)

    @property
    def best_loss(self) -> Any:
        """The validation loss of the weights that were kept; an array for an ensemble."""
        return finite_or_worst(self.validation_loss).min(axis=-1)

    def member(self, index: int | np.integer) -> "History":
        """The epochs that one member of an ensemble ran."""
        ran = np.isfinite(np.asarray(self.learning_rate[index]))
        return jax.tree.map(lambda values: values[index][ran], self)


def initialise[Module: nnx.Module](
    key: Array, constructor: Callable[..., Module], **config: Any
) -> Module:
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
    checkpoint: str | os.PathLike | None = None,
    checkpoint_seconds: float | int = 60,
    devices: Any = None,
    resident_bytes: float | int | None = None,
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
        data: A pytree of arrays with rows first. Besides JAX and NumPy arrays, these may be
            on disk: columns of a `MockSet`, a `numpy.memmap`, an HDF5 data set, or anything
            else with a `shape` that slices and increasing rows can index.
        validation: Likewise; see `split_rows` and `RowSubset`.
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
        checkpoint: A folder, which any number of trainings may share. The same call, made
            again after a kill, goes on from the last save, and on a CPU ends with the same
            bits; a finished one returns at once. A file is named by the key, the initial
            weights, the options, the data, the context and the traced code of the losses,
            so a changed training starts afresh. For that an array on disk is read once,
            unless it has a `digest` string that identifies its contents. The files are
            temporary: another release starts afresh too, as does a damaged file, with a warning.
        checkpoint_seconds: The least time between saves. They happen at the end of an epoch,
            and within one if `data` is streamed.
        devices: Split each batch between these, such as `jax.devices()`. Only the rounding
            depends on them, though a training may magnify that as it would a change of the
            data's last digit. See `share_rows` for losses that loop over rows. If they belong
            to several processes, each makes the same call and streams only its own rows. The
            first writes the checkpoints, and each gets the model on its default device.
        resident_bytes: A set of up to this size is put on every device, once. A larger one is
            streamed, with the same results: a thread reads a batch at a time, and keeps ahead
            by two groups of batches, each of 8 MB or one batch. The default is 1 GiB, or a third
            of an accelerator's memory.
        stacked: Whether `model` is an ensemble; see `train_ensemble`.

    Raises:
        FloatingPointError: Every step of an epoch, or every validation, was not
            finite. Fewer such steps are skipped, with a warning.
        ValueError: The processes made different calls.
    """
    options = Options(
        batch_size=batch_size,
        validation_batch_size=batch_size
        if validation_batch_size is None
        else validation_batch_size,
        max_epochs=max_epochs,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        schedule=schedule,
        warmup_epochs=warmup_epochs,
        plateau_patience=plateau_patience,
        plateau_factor=plateau_factor,
        patience=patience,
        min_improvement=min_improvement,
        max_gradient_norm=max_gradient_norm,
        average_epochs=average_epochs,
    )
    options.check()
    require(
        resident_bytes is None or resident_bytes >= 0,
        f"resident_bytes must be zero or positive, not {resident_bytes}",
    )
    team, losses = Team(devices), (loss, validation_loss or loss)
    saves = Checkpoint(checkpoint, checkpoint_seconds, team)
    run = Run(key, model, losses, (data, validation), context, options, stacked, team)
    run.resume(saves)

    records = run.schedule.records
    label = progress if isinstance(progress, str) else "training"
    hidden = not (progress and team.leads)
    with tqdm(
        total=max_epochs, initial=len(records), desc=label, unit="epoch", disable=hidden
    ) as bar:
        for shown in run.epochs(saves, resident_bytes):
            bar.set_postfix(train=f"{shown[0]:.4g}", valid=f"{shown[1]:.4g}", refresh=False)
            bar.update()
        bar.total = len(records)

    history = History(*np.stack(records, axis=-1))
    _report_failures(run.skipped, history)
    nnx.update(model, *run.best_variables())
    return history


def _report_failures(skipped: int, history: History) -> None:
    scored, ran = np.isfinite(np.array([history.validation_loss, history.learning_rate]))
    failed = ran & ~scored
    if np.isinf(history.best_loss).any():
        raise FloatingPointError("the validation loss was never finite: check the validation data")
    if skipped or failed.any():
        warnings.warn(
            f"{skipped} training steps were skipped and {failed.sum()} epochs were passed over, "
            "because their loss or gradient was not finite",
            RuntimeWarning,
            stacklevel=3,
        )


@partial(jax.jit, static_argnums=(1, 2))
def _initialise(key: Array, constructor: Callable, config: tuple) -> Any:
    return nnx.split(constructor(**dict(config), rngs=nnx.Rngs(key)))
