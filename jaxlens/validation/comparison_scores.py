"""A summary's held-out scores, with their errors over test simulations and training seeds."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import numpy as np

from jaxlens.inference import Calibration
from jaxlens.inference.calibration import standard_error

LEVELS = (0.68, 0.95)
#: Chance takes a calibrated posterior's coverage this many errors from its level once in 80.
_CHANCE_ERRORS = 2.5


class Estimate(eqx.Module):
    """A number measured on test simulations, for each of several training seeds.

    Attributes:
        value: That of the median seed.
        error: Its standard error from the finite number of test simulations. Rows of one
            simulation do not count as independent.
        seeds: The value for each seed.
    """

    value: float
    error: float
    seeds: np.ndarray

    @property
    def spread(self) -> float:
        """The standard deviation over the seeds; NaN for a single one."""
        known = len(self.seeds) > 1 and np.isfinite(self.seeds).all()
        return float(np.std(self.seeds, ddof=1)) if known else math.nan

    def __format__(self, spec: str) -> str:
        spec = spec or ".3g"
        spread = f" ({self.spread:{spec}})" if len(self.seeds) > 1 else ""
        return f"{self.value:{spec}} +- {self.error:{spec}}{spread}"

    def __str__(self) -> str:
        return format(self)


class Scores(eqx.Module):
    """How one summary does on the test simulations.

    Attributes:
        log_posterior: The mean log posterior density at the true parameters.
        log_prior: The same for the prior.
        median_fom: The median over the test rows of 1 / sqrt(det covariance).
        coverage_68: How often the 68% highest-density region holds the truth.
        coverage_95: Likewise.
        allowed: How far those two may lie from 68% and 95%: the tolerance, or 2.5 times the
            scatter that a calibrated posterior would show, if that is more.
    """

    log_posterior: Estimate
    log_prior: float
    median_fom: Estimate
    coverage_68: Estimate
    coverage_95: Estimate
    allowed: tuple[float, float]

    @property
    def calibrated(self) -> bool:
        """Whether most seeds have both coverages within `allowed`. If not, the FoM has failed."""
        seeds = np.column_stack([self.coverage_68.seeds, self.coverage_95.seeds])
        return bool(np.all(abs(seeds - LEVELS).round(9) <= self.allowed, axis=1).mean() > 0.5)


def score(runs: Sequence[Calibration], labels: np.ndarray, tolerance: float) -> Scores:
    """Gather the seeds of one summary."""
    credibility = column(runs, "credibility")
    coverage_68, coverage_95 = (mean(credibility <= level, labels) for level in LEVELS)
    allowed_68, allowed_95 = np.maximum(chance_misses(credibility, labels), tolerance).tolist()
    log_posterior, fom = mean(column(runs, "log_prob"), labels), median(column(runs, "fom"), labels)
    return Scores(
        log_posterior, runs[0].log_prior, fom, coverage_68, coverage_95, (allowed_68, allowed_95)
    )


def chance_misses(credibility: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How far chance may take a calibrated coverage from each of `LEVELS`, given (seed, row)."""
    # The scatter must not come from the coverage itself: one of 100% would have none.
    per_sigma = np.median([standard_error(c, labels) / (c.std() + 1e-9) for c in credibility])
    return _CHANCE_ERRORS * per_sigma * np.sqrt([p * (1 - p) for p in LEVELS])


def column(runs: Sequence[Calibration], name: str) -> np.ndarray:
    """One field of each seed's calibration, (seed, row)."""
    return np.array([getattr(run, name) for run in runs], float)


def mean(values: np.ndarray, labels: np.ndarray) -> Estimate:
    """The mean over the rows of (seed, row)."""
    rows = _of_median_seed(values)
    return Estimate(float(rows.mean()), standard_error(rows, labels), values.mean(axis=1))


def median(values: np.ndarray, labels: np.ndarray) -> Estimate:
    """The median over the rows of (seed, row). Its error follows from that of its rank."""
    seeds, errors = np.median(values, axis=1), []
    for seed in _middle(seeds):
        rank_error = min(standard_error(values[seed] <= seeds[seed], labels), 0.25)
        low, high = np.quantile(values[seed], [0.5 - 2 * rank_error, 0.5 + 2 * rank_error])
        errors.append((high - low) / 4)
    return Estimate(float(np.median(seeds)), float(np.mean(errors)), seeds)


def ratio_of_densities(top: np.ndarray, bottom: np.ndarray, labels: np.ndarray) -> Estimate:
    """The exponential of the difference between the `mean`s of two sets of log densities."""
    with np.errstate(invalid="ignore", over="ignore"):
        rows = _of_median_seed(top) - _of_median_seed(bottom)
        value, seeds = np.exp(rows.mean()), np.exp(top.mean(axis=1) - bottom.mean(axis=1))
    return Estimate(float(value), float(value) * standard_error(rows, labels), seeds)


def _middle(seeds: np.ndarray) -> np.ndarray:
    """The one or two seeds that make the median."""
    return np.argsort(seeds)[(len(seeds) - 1) // 2 : len(seeds) // 2 + 1]


def _of_median_seed(values: np.ndarray) -> Any:
    return values[_middle(values.mean(axis=1))].mean(axis=0)
