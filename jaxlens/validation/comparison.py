"""Summaries side by side: their gains over one another, and whether to trust their FoM."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values, require, whole_number
from jaxlens.inference import Calibration, calibrate
from jaxlens.inference.calibration import standard_error
from jaxlens.inference.marginal import as_subset
from jaxlens.networks.data import number_simulations
from jaxlens.validation.comparison_scores import (
    Estimate,
    Scores,
    column,
    median,
    ratio_of_densities,
    score,
)
from jaxlens.validation.report import _plain, aligned


class HeldOut(NamedTuple):
    """The test rows: their indices, their parameters, and each summary's data for each seed."""

    rows: np.ndarray
    theta: np.ndarray
    x: dict[str, list[np.ndarray]]


class Comparison(eqx.Module):
    """The result of `compare_summaries` or `compare_calibrations`. Print it for a table.

    `comparison[name]` gives a summary's `Scores`.

    Attributes:
        calibrations: For each name, the result of `calibrate` for each seed. One that has a
            `marginal` is scored by it.
        groups: The simulation behind each test row, numbered from 0.
        baseline: The name that gains are over, by default.
        tolerance: How far a coverage may lie from its level.
        posteriors: For each name, each seed's posterior as `fit` returned it, without any view.
            It is empty after `compare_calibrations`.
        held_out: The test set's `rows`, `theta` and `x`; None after `compare_calibrations`.
    """

    calibrations: dict[str, list[Calibration]]
    groups: np.ndarray
    baseline: str
    tolerance: float
    posteriors: dict[str, list[Any]]
    held_out: HeldOut | None

    def __getitem__(self, name: str) -> Scores:
        return score(self._runs(name), self.groups, self.tolerance)

    @property
    def ranking(self) -> list[str]:
        """The names from best to worst by log posterior, with the calibrated ones first."""
        scores = {name: self[name] for name in self.calibrations}
        return sorted(
            scores,
            key=lambda name: (not scores[name].calibrated, -scores[name].log_posterior.value),
        )

    @property
    def best(self) -> str | None:
        """The calibrated summary of the highest log posterior; None if none is calibrated."""
        first = self.ranking[0]
        return first if self[first].calibrated else None

    def gain(self, name: str, over: str | None = None) -> Estimate:
        """exp(difference in held-out log posterior), by default over the baseline.

        For calibrated Gaussian posteriors it is the ratio of the figures of merit. Unlike that
        ratio, overconfidence cannot raise it, and a change of variables does not alter it. The
        error is that of the difference row by row, so what the two summaries share cancels.
        """
        return ratio_of_densities(*self._pair(name, over, "log_prob"), self.groups)

    def fom_ratio(self, name: str, over: str | None = None) -> Estimate:
        """The median over the test rows of one FoM over the other, as papers quote it.

        It means nothing unless both summaries are calibrated.
        """
        return median(np.divide(*self._pair(name, over, "fom")), self.groups)

    def rescore(
        self,
        key: Array,
        *,
        view: Callable[[Any], Any] | None = None,
        marginal: Sequence[int] | np.ndarray | None = None,
        n_samples: int = 500,
    ) -> "Comparison":
        """Score the same posteriors in other variables, without fitting them again.

        The arguments are those of `compare_summaries`, and replace those given to it.
        """
        if self.held_out is None:
            raise ValueError("rescore needs the posteriors, which only compare_summaries keeps")
        _, theta, data = self.held_out
        check_scoring(view, marginal, n_samples, theta.shape[1])

        def test(posterior: Any, x: np.ndarray) -> Calibration:
            viewed = posterior if view is None else view(posterior)
            truth = theta if view is None else viewed.convert(theta)
            return calibrate(key, viewed, truth, x, n_samples, self.groups, marginal=marginal)

        tested = {name: list(map(test, runs, data[name])) for name, runs in self.posteriors.items()}
        return Comparison(
            tested, self.groups, self.baseline, self.tolerance, self.posteriors, self.held_out
        )

    def to_dict(self) -> dict[str, Any]:
        """The numbers, for JSON. Any that is not finite becomes None.

        Under `summaries`, each name has `calibrated`, `coverage_allowed` and `log_prior`. It also
        has `log_posterior`, `gain`, `median_fom`, `fom_ratio`, `coverage_68` and `coverage_95`,
        each with three more keys that end in `_error`, `_spread` and `_seeds`.
        """
        return _plain(
            {
                "baseline": self.baseline,
                "best": self.best,
                "held_out": len(self.groups),
                "simulations": self.groups.max() + 1,
                "tolerance": self.tolerance,
                "summaries": {name: self._entry(name) for name in self.calibrations},
            }
        )

    def __str__(self) -> str:
        titles = ["log posterior", f"gain over {self.baseline}", "FoM", "68% covers", "95% covers"]
        rows, best, allowed = [["summary", *titles]], self.best, []
        for name in self.calibrations:
            scores = self[name]
            fom = scores.median_fom
            digits = int(np.clip(2 - np.floor(np.log10(fom.value)), 0, 12))
            rows.append(
                [
                    name + " *" * (name == best),
                    f"{scores.log_posterior:.3f}",
                    "1" if name == self.baseline else f"{self.gain(name):.3f}",
                    f"{fom:.{digits}f}" + " FAILED" * (not scores.calibrated),
                    f"{scores.coverage_68:.1%}",
                    f"{scores.coverage_95:.1%}",
                ]
            )
            allowed.append(scores.allowed)
        rows.append(["prior", f"{self[self.baseline].log_prior:.3f}", *[""] * 4])
        limits = 100 * np.max(allowed, axis=0)
        rule = f"A FoM fails if a coverage is off by over {100 * self.tolerance:g} points."
        if np.max(allowed) > self.tolerance:
            rule += (
                f" With so few simulations, up to {limits[0]:.1f} at 68% and {limits[1]:.1f} at "
                "95% had to be allowed."
            )
        lines = [
            *aligned(rows),
            f"\nMedian seed +- error from {self.groups.max() + 1} test simulations (standard "
            "deviation over seeds).",
            rule,
            "* best: calibrated, and of the highest log posterior." if best else "All failed.",
        ]
        return "\n".join(lines)

    def _runs(self, name: str) -> list[Calibration]:
        require_name("name", name, self.calibrations)
        return [run if run.marginal is None else run.marginal for run in self.calibrations[name]]

    def _pair(self, name: str, over: str | None, field: str) -> tuple[np.ndarray, np.ndarray]:
        other = self.baseline if over is None else over
        return column(self._runs(name), field), column(self._runs(other), field)

    def _entry(self, name: str) -> dict[str, Any]:
        scores = self[name]
        fields = "log_posterior", "median_fom", "coverage_68", "coverage_95"
        estimates = {field: getattr(scores, field) for field in fields}
        estimates |= {"gain": self.gain(name), "fom_ratio": self.fom_ratio(name)}
        entry = {
            "calibrated": scores.calibrated,
            "coverage_allowed": scores.allowed,
            "log_prior": scores.log_prior,
        }
        for field, estimate in estimates.items():
            entry[field] = estimate.value
            entry |= {f"{field}_{p}": getattr(estimate, p) for p in ("error", "spread", "seeds")}
        return entry


def compare_calibrations(
    calibrations: Mapping[str, Calibration | Sequence[Calibration]],
    groups: Values | None = None,
    *,
    baseline: str | None = None,
    tolerance: float | int | np.floating = 0.03,
) -> Comparison:
    """Compare posteriors that `calibrate` has already tested, by the rules of `compare_summaries`.

    Args:
        calibrations: For each name, one result or a list with one for each training seed. All
            must be of the same test rows, in the same order and the same variables. One that
            has a `marginal` is scored by it.
        groups: The simulation behind each test row. It may be left out if all are independent.
        baseline: The name that gains are over; by default the first.
        tolerance: How far a coverage may lie from its level.
    """
    baseline = check_options(calibrations, baseline, tolerance)
    runs = {n: [c] if isinstance(c, Calibration) else list(c) for n, c in calibrations.items()}
    counts = {len(seeds) for seeds in runs.values()}
    require(
        0 not in counts and len(counts - {1}) <= 1,
        f"calibrations must hold one seed or equally many for each name, not {sorted(counts)}",
    )
    rows = np.arange(len(runs[baseline][0].log_prob))
    labels = number_simulations(groups, rows[:, None])
    require(labels.max() > 0, "calibrations must be of more than one simulation")
    comparison = Comparison(runs, labels, baseline, float(tolerance), {}, None)
    first = comparison._runs(baseline)[0]
    for name in runs:
        for run in comparison._runs(name):
            require(
                _same_test(run, first),
                f"calibrations of {name!r} and {baseline!r} differ in their test rows, their "
                "variables or their prior",
            )
            require(~np.isnan(run.log_prob + run.fom), f"calibrations of {name!r} hold NaN")
            excess = abs(run.log_posterior_error - standard_error(run.log_prob, rows))
            require(
                groups is not None or not excess > 0.02 * run.log_posterior_error,
                f"groups is needed, since test rows of {name!r} share simulations",
            )
    return comparison


def _same_test(one: Calibration, other: Calibration) -> bool:
    if one.mean.shape != other.mean.shape or not abs(one.log_prior - other.log_prior) < 1e-3:
        return False
    return one.theta is None or other.theta is None or np.allclose(one.theta, other.theta, 1e-5, 0)


def check_options(named: Mapping[str, Any], baseline: str | None, tolerance: Any) -> str:
    """Check what both constructors take, and return the baseline."""
    require(len(named) > 0, "there must be at least one summary")
    require(0 < tolerance < 0.5, f"tolerance must be a fraction such as 0.03, not {tolerance}")
    baseline = next(iter(named)) if baseline is None else baseline
    require_name("baseline", baseline, named)
    return baseline


def check_scoring(view: Any, marginal: Any, n_samples: Any, dimensions: int) -> None:
    """Check how posteriors are to be scored, before any time goes into them."""
    whole_number("n_samples", n_samples, dimensions + 1)
    if marginal is not None:
        as_subset("marginal", marginal, dimensions)
        require(view is None, "give view or marginal, not both: fit only the parameters to score")


def require_name(argument: str, name: str, named: Mapping[str, Any]) -> None:
    """Raise unless there is a summary of that name."""
    require(name in named, f"{argument} must be one of {list(named)}, not {name!r}")
