"""The numbers that an analysis reports for each summary, and their table."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlens.inference import Calibration, figure_of_merit

#: A summary is recommended only if both of its coverages are this close to nominal.
COVERAGE_TOLERANCE = 0.05


def describe_posterior(samples: Any, credibility: Any = None) -> dict[str, Any]:
    """The moments of one posterior, and the level of the smallest region that holds the truth."""
    return {
        "mean": np.asarray(samples, float).mean(axis=0).tolist(),
        "covariance": np.cov(samples, rowvar=False).tolist(),
        "fom": float(figure_of_merit(samples)),
    } | ({} if credibility is None else {"credibility": float(credibility)})


def describe_calibration(held_out: Calibration) -> dict[str, Any]:
    """How a summary does on held-out mocks."""
    coverage = [float(held_out.coverage(level)) for level in (0.68, 0.95)]
    return {
        "log_posterior": held_out.log_posterior,
        "log_posterior_error": held_out.log_posterior_error,
        "log_prior": held_out.log_prior,
        "coverage_68": coverage[0],
        "coverage_95": coverage[1],
        "calibrated": bool(np.allclose(coverage, [0.68, 0.95], rtol=0, atol=COVERAGE_TOLERANCE)),
        "median_fom": float(np.median(held_out.fom)),
    }


def recommend(summaries: Mapping[str, dict[str, Any]]) -> str:
    """The calibrated summary with the best held-out log posterior; never the best FoM."""
    return max(summaries, key=lambda s: (summaries[s]["calibrated"], summaries[s]["log_posterior"]))


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _estimates(entry: Mapping[str, Any]) -> list[str]:
    errors = np.sqrt(np.diag(entry["covariance"]))
    return [f"{mean:.3f} +- {error:.3f}" for mean, error in zip(entry["mean"], errors, strict=True)]


def table(results: Mapping[str, Any]) -> str:
    """The contents of `results.json` as text."""
    names, summaries = results["parameters"], results["summaries"]
    rows = [["summary", *names, "FoM", "log posterior", "68% covers", "95% covers"]]
    for name, entry in summaries.items():
        rows.append(
            [
                name + " *" * (name == results["default"]),
                *_estimates(entry),
                f"{entry['fom']:.0f}" + ("" if entry["calibrated"] else " (failed)"),
                f"{entry['log_posterior']:.2f} +- {entry['log_posterior_error']:.2f}",
                f"{entry['coverage_68']:.1%}",
                f"{entry['coverage_95']:.1%}",
            ]
        )
    prior = results["prior"]
    rows.append(["prior", *_estimates(prior), f"{prior['fom']:.0f}", f"{prior['log_prior']:.2f}"])
    rows.append(["truth", *(f"{value:.3f}" for value in results["truth"])])
    lines = _aligned([row + [""] * (len(rows[0]) - len(row)) for row in rows])
    lines.append(
        f"\n* recommended. The last three columns are over {results['held_out']} held-out mocks."
    )
    if "observed_group" in results:
        lines.append(
            f"\nThe table above is for sky group {results['observed_group']}. Below, 'truth at' is "
            "the smallest credible region that holds the truth.\n"
        )
        lines += _groups(results)
    return "\n".join(lines)


def _groups(results: Mapping[str, Any]) -> list[str]:
    summaries, columns = results["summaries"], [*results["parameters"], "truth at"]
    rows = [["group", *(f"{name}: {c}" for name in summaries for c in columns)]]
    for index, entries in enumerate(zip(*(s["groups"] for s in summaries.values()), strict=True)):
        cells = ([*_estimates(entry), f"{entry['credibility']:.1%}"] for entry in entries)
        rows.append([str(index), *(cell for part in cells for cell in part)])
    lines = _aligned(rows)
    for name, summary in summaries.items():
        levels = np.array([entry["credibility"] for entry in summary["groups"]])
        lines.append(
            f"{name}: the truth lies in the 68% region for {np.sum(levels <= 0.68)} of "
            f"{len(levels)} groups, and in the 95% region for {np.sum(levels <= 0.95)}."
        )
    return lines
