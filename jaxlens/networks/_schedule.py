"""The options of a training, and the decisions that it takes between epochs."""

from typing import Any, NamedTuple

import numpy as np

_MAY_BE_ZERO = ("weight_decay", "warmup_epochs", "min_improvement", "average_epochs")


class Options(NamedTuple):
    """Those options of `train` that decide its result."""

    batch_size: Any
    validation_batch_size: Any
    max_epochs: Any
    learning_rate: Any
    weight_decay: Any
    schedule: Any
    warmup_epochs: Any
    plateau_patience: Any
    plateau_factor: Any
    patience: Any
    min_improvement: Any
    max_gradient_norm: Any
    average_epochs: Any

    def check(self) -> None:
        """Raise if any is out of range."""
        numbers = self._asdict() | {"patience": 1 if self.patience is None else self.patience}
        if numbers.pop("schedule") not in ("plateau", "cosine"):
            raise ValueError(f"schedule must be 'plateau' or 'cosine', not {self.schedule!r}")
        for name, value in numbers.items():
            if name in _MAY_BE_ZERO and not value >= 0:
                raise ValueError(f"{name} must be zero or positive, not {value}")
            if name not in _MAY_BE_ZERO and not value > 0:
                raise ValueError(f"{name} must be positive, not {value}")


class Schedule:
    """The rate of each member, and when it stops. All of it follows from the `records`.

    Attributes:
        records: For each epoch so far, the fields of `History`.
        running: Whether each member is still learning.
    """

    def __init__(self, options: Options, steps: int, members: tuple[int, ...]) -> None:
        self.options, self.steps = options, steps
        self.records: list[np.ndarray] = []
        self.peak = np.full(members, float(options.learning_rate))
        self.lowest, self.to_beat = np.full(members, np.inf), np.full(members, np.inf)
        self.stalled, self.running = np.zeros(members, int), np.ones(members, bool)

    @property
    def finished(self) -> bool:
        """Whether no epoch is left."""
        return bool(len(self.records) >= self.options.max_epochs or not self.running.any())

    def rates(self) -> np.ndarray:
        """The rate of each step of the coming epoch, and each member."""
        options, steps = self.options, self.steps
        elapsed = len(self.records) + np.arange(steps) / steps
        pace = np.minimum((elapsed + 1 / steps) / max(options.warmup_epochs, 1 / steps), 1)
        if options.schedule == "cosine":
            pace *= np.cos(np.pi / 2 * elapsed / options.max_epochs) ** 2
        return np.multiply.outer(pace, self.peak * self.running)

    def add(self, record: np.ndarray) -> Any:
        """End an epoch, and tell for each member whether it was the best so far."""
        self.records.append(record)
        options, score = self.options, finite_or_worst(record[1])
        better, improved = score < self.lowest, score < self.to_beat
        self.lowest = np.minimum(self.lowest, score)
        self.to_beat = np.where(improved, score - options.min_improvement, self.to_beat)
        self.stalled = np.where(improved, 0, self.stalled + 1)
        self.running &= self.stalled != options.patience
        if options.schedule == "plateau":
            lowered = ~improved & (self.stalled % options.plateau_patience == 0)
            self.peak *= np.where(lowered, options.plateau_factor, 1)
        return better


def finite_or_worst(losses: Any) -> np.ndarray:
    """Losses with infinity in place of NaN."""
    return np.where(np.isfinite(losses), losses, np.inf)
