"""Tests of accuracy with random points (TARP)."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values, require
from jaxlens.inference.calibration import as_levels, finite_table
from jaxlens.inference.conditioning import fit_conditioning
from jaxlens.networks.data import host_rng
from jaxlens.validation._inputs import as_real, enough_groups

#: How often an exact posterior fails.
FALSE_ALARMS = 0.01

_LEVELS = np.arange(1, 100) / 100
_FLIPS = 999
_FOLDS = 5


class Tarp(eqx.Module):
    """The result of `tarp_coverage`.

    Attributes:
        credibility: The fraction of the samples nearer to the reference than the truth, (row,).
        references: The reference points, in the parameters' units, (row, parameter).
        scale: The unit of distance along each parameter, (parameter,).
        deviation: The largest distance of the coverage from that of an exact posterior.
        limit: The deviation that chance exceeds once in 100 times.
        p_value: How often chance exceeds `deviation`; at least 0.001.
    """

    credibility: np.ndarray
    references: np.ndarray
    scale: np.ndarray
    deviation: float
    limit: float
    p_value: float

    @property
    def passed(self) -> bool:
        """Whether `p_value` is above 0.01."""
        return self.p_value > FALSE_ALARMS

    def coverage(self, levels: Values) -> np.ndarray | np.floating:
        """How often the ball of each credibility around the reference holds the truth."""
        levels = as_levels(levels)[..., None]
        return np.mean((self.credibility < levels) | (levels == 1), axis=-1)


def tarp_coverage(
    key: Array,
    theta: Values,
    samples: Values,
    x: Values | None = None,
    *,
    references: Values | None = None,
    groups: Values | None = None,
) -> Tarp:
    """Test the coverage of balls around reference points, which needs only samples.

    This is the test of "Sampling-Based Accuracy Testing of Posterior Estimators for General
    Inference" (arXiv:2302.03026). The parameters' units do not matter.

    A posterior that ignores the data passes unless the references depend on them. So each
    reference is a ridge regression of `theta` on `x`, fitted to other simulations, plus a
    random step as large as that regression's errors. Distances are in units of those errors,
    so that the worst measured parameter does not hide the others.

    The p-value comes from flipping the sign of each simulation's share of the deviation
    at random, so rows that share a simulation may be correlated in any way.

    Args:
        key: Draws the references and the signs.
        theta: True parameters drawn from the prior, (row, parameter).
        samples: Each row's posterior samples, (row, sample, parameter).
        x: Each row's data, (row, feature).
        references: Your own points in place of `x`, (row, parameter), in the units of
            `theta`. A row's point may depend on its data, but not on its `theta`. Distances
            are then in units of the range of `theta`, as in the `tarp` package with
            `norm=True` (which expects references that are rescaled already).
        groups: The simulation behind each row; at least 40 are needed. By default, rows with
            equal `theta` are one simulation.
    """
    theta = finite_table("theta", theta).astype(float)
    samples, (rows, dimensions) = as_real("samples", samples), theta.shape
    require(
        samples.ndim == 3 and samples.shape[::2] == theta.shape and samples.size > 0,
        f"samples must have shape ({rows}, sample, {dimensions}), not {samples.shape}",
    )
    labels, scale, rng = enough_groups(groups, theta), np.ptp(theta, axis=0), host_rng(key)
    require(scale > 0, "theta has a parameter that never varies")
    if x is not None and references is None:
        points, scale = _regressed(rng, theta, finite_table("x", x), labels)
    elif x is None and references is not None:
        points = finite_table("references", references).astype(float)
        require(
            points.shape == theta.shape,
            f"references must have the shape of theta, {theta.shape}, not {points.shape}",
        )
    else:
        raise ValueError("give either x, from which references are made, or references")

    credibility = _nearer(samples, theta, points, scale)
    count = samples.shape[1]
    expected = np.mean(np.arange(count + 1)[:, None] / count < _LEVELS, axis=0)
    shares = np.zeros((labels.max() + 1, len(_LEVELS)))
    np.add.at(shares, labels, ((credibility[:, None] < _LEVELS) - expected) / rows)
    deviation = float(abs(shares.sum(axis=0)).max())
    chance = abs(rng.choice([-1.0, 1.0], (_FLIPS, len(shares))) @ shares).max(axis=1)
    limit = np.quantile(chance, 1 - FALSE_ALARMS, method="higher")
    p_value = (1 + np.sum(chance >= deviation)) / (1 + _FLIPS)
    return Tarp(credibility, points, scale, deviation, float(limit), float(p_value))


def _nearer(
    samples: np.ndarray, theta: np.ndarray, points: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """The fraction of each row's samples that lie nearer to its point than `theta` does."""

    def squared(x: np.ndarray, rows: slice) -> Any:
        # NumPy is slow along a short last axis, and beyond the cache.
        return sum(((x[rows, :, i] - points[rows, i, None]) / s) ** 2 for i, s in enumerate(scale))

    step = max(2**15 // samples.shape[1], 1)
    parts = (slice(start, start + step) for start in range(0, len(theta), step))
    return np.concatenate(
        [np.mean(squared(samples, rows) < squared(theta[:, None], rows), axis=1) for rows in parts]
    )


def _regressed(
    rng: np.random.Generator, theta: np.ndarray, x: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Draws from linear-Gaussian posteriors that have not seen the row, and their errors."""
    require(
        len(x) == len(theta),
        f"theta and x must have equally many rows, not {len(theta)} and {len(x)}",
    )
    folds = rng.permutation(labels.max() + 1)[labels] % _FOLDS
    steps, references = rng.normal(size=theta.shape), np.empty_like(theta)
    unbounded = np.zeros(theta.shape[1], bool)
    for fold in range(_FOLDS):
        training, rest = np.flatnonzero(folds != fold), folds == fold
        fit, residuals, _ = fit_conditioning(theta, unbounded, x.astype(float), labels, training)
        references[rest] = (theta + (steps - residuals) @ np.transpose(fit.root))[rest]
    return references, (references - theta).std(axis=0) / 2**0.5
