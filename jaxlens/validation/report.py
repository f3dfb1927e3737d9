"""The results of `validate`, as a table and as JSON."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxlens.inference import Calibration, figure_of_merit
from jaxlens.validation.blinding import Blinded
from jaxlens.validation.intervals import credible_intervals
from jaxlens.validation.shifts import Shift
from jaxlens.validation.tarp import Tarp

_VERDICTS = {True: "pass", False: "FAIL", None: "skipped"}


class Check(eqx.Module):
    """One line of a report.

    Attributes:
        passed: The verdict, or None if the test was skipped.
        value: The number that decided it.
        detail: That number in words, or why the test was skipped.
        rule: What passes.
        undecided: Whether it did not pass, but chance could explain that.
    """

    passed: bool | None
    value: float | None
    detail: str
    rule: str = ""
    undecided: bool = False

    @property
    def verdict(self) -> str:
        """The result in a word: "pass", "FAIL", "undecided" or "skipped"."""
        return "undecided" if self.undecided else _VERDICTS[self.passed]


class ValidationReport(eqx.Module):
    """The result of `validate`. Print it for a table.

    Attributes:
        names: The parameters.
        plane: The indices of those of most interest.
        checks: Each test's verdict, by name.
        calibration: The held-out scores of all the parameters; those of the plane are
            `calibration.marginal`.
        tarp: The TARP test.
        mean_mock: The posterior of the mean held-out data, against the mean parameters.
        ensemble: Each member's posterior, against that of the whole ensemble.
        systematics: The posterior of the baseline and of each contaminated set.
        samples: The observation's posterior samples, `Blinded` until `unblind`; or None.
    """

    names: tuple[str, ...]
    plane: tuple[int, ...]
    checks: dict[str, Check]
    calibration: Calibration
    tarp: Tarp
    mean_mock: Shift
    ensemble: list[Shift]
    systematics: dict[str, Shift]
    samples: np.ndarray | Blinded | None

    @property
    def passed(self) -> bool:
        """Whether no test failed or is undecided. Skipped tests do not count."""
        return all(check.passed is not False for check in self.checks.values())

    @property
    def blind(self) -> bool:
        """Whether the observation's posterior is hidden."""
        return isinstance(self.samples, Blinded)

    def unblind(self) -> "ValidationReport":
        """A copy with the observation's real posterior, and its members'."""
        samples, ensemble = jax.tree.map(
            lambda leaf: leaf.unblind() if isinstance(leaf, Blinded) else leaf,
            (self.samples, self.ensemble),
        )
        return dataclasses.replace(self, samples=samples, ensemble=ensemble)

    def to_dict(self) -> dict[str, Any]:
        """The numbers, for JSON. Any that is not finite becomes None.

        A blind observation has its `covariance` and `fom`, but no `mean` or `intervals`.
        Every `fom` but that under `joint` is of the plane.
        """
        levels = np.linspace(0, 1, 21)
        return _plain(
            {
                "passed": self.passed,
                "parameters": self.names,
                "plane": [self.names[k] for k in self.plane],
                "checks": self.checks,
                "held_out": len(self.calibration.log_prob),
                "joint": _scores(self.calibration),
                "marginal": _scores(self.calibration.marginal),
                "tarp": {
                    "deviation": self.tarp.deviation,
                    "limit": self.tarp.limit,
                    "p_value": self.tarp.p_value,
                    "levels": levels,
                    "coverage": self.tarp.coverage(levels),
                },
                "mean_mock": self.mean_mock,
                "ensemble": self.ensemble,
                "systematics": self.systematics,
                "observation": None if self.samples is None else self._observation(),
            }
        )

    def _observation(self) -> dict[str, Any]:
        samples = np.asarray(self.unblind().samples)
        centred = samples - samples.mean(axis=0)
        entry = {
            "blind": self.blind,
            "covariance": np.atleast_2d(np.cov(centred.T)),
            "fom": float(figure_of_merit(centred[:, self.plane])),
        }
        if self.blind:
            return entry
        intervals = dict(zip(self.names, credible_intervals(samples), strict=True))
        return entry | {"mean": samples.mean(axis=0), "intervals": intervals}

    def __str__(self) -> str:
        rows = [["test", "result", "measured", "passes if"]]
        rows += [[name, c.verdict, c.detail, c.rule] for name, c in self.checks.items()]
        verdicts = [check.verdict for check in self.checks.values()]
        undecided = f"{count} undecided, " if (count := verdicts.count("undecided")) else ""
        scores, plane = _scores(self.calibration.marginal), [self.names[k] for k in self.plane]
        lines = [
            *aligned(rows),
            f"\n{verdicts.count('pass')} passed, {verdicts.count('FAIL')} failed, {undecided}"
            f"{verdicts.count('skipped')} skipped.",
            f"({', '.join(plane)}) on {len(self.calibration.log_prob)} held-out mocks: "
            f"log posterior {scores['log_posterior']:.2f} +- {scores['log_posterior_error']:.2f}, "
            f"median FoM {scores['median_fom']:.4g}",
        ]
        if self.samples is not None:
            entry = self._observation()
            widths = [f"+- {sigma:.2g}" for sigma in np.sqrt(np.diag(entry["covariance"]))]
            limits = widths if self.blind else entry["intervals"].values()
            parts = ", ".join(f"{n} {limit}" for n, limit in zip(self.names, limits, strict=True))
            state = "blind" if self.blind else "68%"
            lines.append(f"Observation ({state}): {parts}; FoM {entry['fom']:.4g}")
        return "\n".join(lines)


def aligned(rows: list[list[str]]) -> list[str]:
    """The lines of a table with its columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _scores(held_out: Any) -> dict[str, Any]:
    scores = ("log_posterior", "log_posterior_error", "log_prior")
    return (
        {name: getattr(held_out, name) for name in scores}
        | {f"coverage_{level}": held_out.coverage(level / 100) for level in (68, 95)}
        | {"median_fom": np.median(held_out.fom)}
    )


def _plain(value: Any) -> Any:
    """Nested results as the types of JSON, without their samples."""
    if isinstance(value, eqx.Module):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        value.pop("samples", None)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
