"""A training in progress."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array

from jaxlens.networks import _steps
from jaxlens.networks._checkpoints import Checkpoint
from jaxlens.networks._feed import Feed
from jaxlens.networks._identity import digest, digest_code
from jaxlens.networks._schedule import Options, Schedule
from jaxlens.networks._steps import Batches, Loss, Program
from jaxlens.networks.data import host_rng
from jaxlens.networks.devices import Team
from jaxlens.networks.rows import abstract, count_rows


class Run:
    """The arguments of `train`, and how far it has got.

    Attributes:
        state: The weights and the optimiser, on every device.
        best: The state of the lowest validation loss.
        losses: Those of the steps of the current epoch, in groups.
        skipped: How many steps of earlier epochs were not finite.
    """

    def __init__(
        self,
        key: Array,
        model: nnx.Module,
        losses: tuple[Loss, Loss],
        sets: tuple[Any, Any],
        context: Any,
        options: Options,
        stacked: bool,
        team: Team,
    ) -> None:
        self.rows, self.validation_rows = map(count_rows, ("data", "validation"), sets)
        self.sets, self.options, self.team = sets, options, team
        self.batch_size = min(options.batch_size, self.rows)
        steps = self.rows // self.batch_size

        model.train()
        graph, params, *others = nnx.split(model, nnx.Param, ...)
        model.eval()
        self.programs = Program(losses[0], graph), Program(losses[1], nnx.graphdef(model))
        self.members = (count_rows("the variables of models", (params, others)),) if stacked else ()
        self.schedule = Schedule(options, steps, self.members)
        self.settings = np.array(
            [
                options.weight_decay,
                options.max_gradient_norm,
                max(options.average_epochs * steps, 1),
            ],
            "f4",
        )
        self.params, self.key, self.context = params, key, context
        self.start = _steps.start(stacked, params, others[0])
        self.state = self.best = team.replicate(self.start)
        self.losses: list[Any] = []
        self.skipped = 0

    def resume(self, checkpoint: Checkpoint) -> None:
        """Meet the other processes, and take up what an earlier run saved."""
        if not self.team.alone:
            keeps = {"checkpoint": digest(checkpoint.folder is None)}
            self.team.require_same(self._digests(read_disk=False) | keeps)
        if saved := checkpoint.open(self._identity, self.start):
            self.state, self.best = saved["state"], saved["best"]
            self.skipped = int(saved["skipped"])
            self.losses = [saved["losses"]] if saved["losses"].size else []
            for record in saved["records"]:
                self.schedule.add(record)

    def epochs(
        self, checkpoint: Checkpoint, resident_bytes: float | int | None
    ) -> Iterator[np.ndarray]:
        """Train to the end, and yield each epoch's mean training and validation loss."""
        schedule, team = self.schedule, self.team
        if schedule.finished:
            return
        data, validation = (Feed(rows, team, resident_bytes) for rows in self.sets)
        shared = team.mesh, *team.replicate((self.params, self.key, self.context))
        rng = host_rng(self.key)
        for _ in schedule.records:
            rng.permutation(self.rows)
        while not schedule.finished:
            order = rng.permutation(self.rows)[: schedule.steps * self.batch_size]
            rates, running = schedule.rates(), schedule.running.copy()
            for _ in self._descend(shared, data, order.reshape(schedule.steps, -1), rates):
                if checkpoint.due():
                    self._save(checkpoint)
            mean = self._mean_loss()
            record = np.where(
                running, [mean, self._validate(shared, validation), rates[-1]], np.nan
            )
            if (better := schedule.add(record)).any():
                self.best = (
                    _steps.choose(better, self.state, self.best) if self.members else self.state
                )
            if schedule.finished or checkpoint.due():
                self._save(checkpoint)
            yield record[:2, running].mean(axis=1)

    def best_variables(self) -> tuple[Any, Any]:
        """The parameters and the other variables to keep, on this process's device."""
        weights, buffers = self.team.collect((self.best.averaged, self.best.buffers))
        return jax.device_put(_steps.unravel(self.params, np.asarray(weights))), buffers

    def _descend(self, shared: tuple, data: Feed, order: np.ndarray, rates: np.ndarray) -> Iterator:
        """Take the epoch's remaining steps, and yield between groups of them."""
        pending: list[tuple] = []
        for batches, steps in data.visit(order, sum(map(len, self.losses))):
            if pending:
                # Waiting only now lets a group travel to the device while the last one runs.
                self.losses.append(_counted(*pending.pop()))
                yield
            self.state, losses = _steps.descend(
                self.programs[0],
                *shared,
                self.state,
                batches,
                np.float32(rates[steps]),
                self.settings,
            )
            pending.append((losses, batches.count))
        self.losses.append(_counted(*pending.pop()))

    def _mean_loss(self) -> Any:
        """End the steps of an epoch."""
        losses, self.losses = np.where(self.schedule.running, np.concatenate(self.losses), 0), []
        if np.isnan(losses).all(axis=0).any():
            raise FloatingPointError(
                "the loss or its gradient was not finite in any step of epoch "
                f"{len(self.schedule.records)}: check the data, or lower learning_rate"
            )
        self.skipped += int(np.isnan(losses).sum())
        return np.nanmean(losses, 0)

    def _validate(self, shared: tuple, validation: Feed) -> Any:
        total = 0.0
        for order in self._validation_orders():
            losses = [
                _counted(
                    _steps.validate(self.programs[1], *shared, self.state, batches), batches.count
                )
                for batches, _ in validation.visit(order)
            ]
            total += np.concatenate(losses, dtype=float).sum(axis=0) * order.shape[1]
        return total / self.validation_rows

    def _validation_orders(self) -> list[np.ndarray]:
        """The whole batches, and then the rest."""
        rows, size = self.validation_rows, self.options.validation_batch_size
        whole, rest = np.split(np.arange(rows), [rows - rows % size])
        return [order for order in (whole.reshape(-1, size), rest[None]) if order.size]

    def _save(self, checkpoint: Checkpoint) -> None:
        checkpoint.save(
            self.state,
            self.best,
            records=np.reshape(self.schedule.records, (-1, 3, *self.members)),
            losses=np.concatenate(self.losses or [np.zeros((0, *self.members))]),
            skipped=self.skipped,
        )

    def _digests(self, read_disk: bool) -> dict[str, bytes]:
        options = [value if isinstance(value, str) else float(value or 0) for value in self.options]
        parts = {"key": self.key, "model": self.start, "options": options, "context": self.context}
        parts |= {"data": self.sets[0], "validation": self.sets[1]}
        return {name: digest(part, read_disk=read_disk) for name, part in parts.items()}

    def _identity(self) -> list:
        """Digests of all that decides the result. The code is that for one device, unstreamed."""

        def code(step: Callable, index: int, order: np.ndarray, *rest: Any) -> bytes:
            rows = jax.tree.map(abstract, self.sets[index])
            shared = None, *jax.device_put((self.params, self.key, self.context))
            arguments = self.programs[index], *shared, self.start, Batches(rows, order, None), *rest
            return digest_code(step.trace(*arguments))  # type: ignore[attr-defined]

        order = np.zeros((self.schedule.steps, self.batch_size), int)
        rates = np.zeros((len(order), *self.members), np.float32)
        codes = [code(_steps.descend, 0, order, rates, self.settings)]
        codes += [code(_steps.validate, 1, order) for order in self._validation_orders()]
        return [self._digests(read_disk=True), codes]


def _counted(losses: Array, count: Any) -> np.ndarray:
    return np.asarray(losses)[:count]
