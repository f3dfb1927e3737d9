"""The numbers that an analysis reports for each summary, and their table."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxlens.inference import figure_of_merit
from jaxlens.validation import Comparison, Interval, credible_intervals
from jaxlens.validation.report import aligned

#: The titles of the cells of `scores`.
SCORES = ("FoM", "log posterior", "gain", "68% covers", "95% covers")
#: The entries of a run's results that those of a catalogue repeat.
SHARED = ("parameters", "default", "baseline", "prior", "limits", "held_out", "band_limit", "runs")

#: An observation whose p-value is at most this is flagged as out of distribution.
_ATYPICAL = 0.01
_LOGNORMAL = (
    "The mocks are lognormal, so only two-point summaries are recommended for real galaxies. "
    "For the others, train with --runs."
)


def describe_posterior(samples: Any, credibility: Any = None) -> dict[str, Any]:
    """The moments of one posterior, and the level of the smallest region that holds the truth.

    The figure of merit is that of the first two parameters.
    """
    return {
        "mean": np.asarray(samples, float).mean(axis=0).tolist(),
        "covariance": np.cov(samples, rowvar=False).tolist(),
        "fom": float(figure_of_merit(samples[:, :2])),
    } | ({} if credibility is None else {"credibility": float(credibility)})


def describe_observation(samples: Mapping[str, Any]) -> dict[str, Any]:
    """The moments and limits of the samples under "", and the limits of any other parameter."""
    limits = {n: list(map(dataclasses.asdict, credible_intervals(x))) for n, x in samples.items()}
    entry = describe_posterior(samples[""]) | {"intervals": limits.pop("")}
    return entry | {name: interval for name, (interval,) in limits.items()}


def describe_typicality(p_value: float, groups: Any) -> dict[str, Any]:
    """Whether an observation is like the mocks. Among few, it fails if it is beyond nearly all."""
    lowest = 1 / (1 + math.ceil(len(np.unique(groups)) / 2))
    return {"p_value": p_value, "typical": p_value > max(_ATYPICAL, 1.1 * lowest)}


def failed_tests(entry: Mapping[str, Any], undecided: bool = False) -> list[str]:
    """The tests on mocks that a summary failed, or else those that too few could not decide."""
    checks = entry.get("validation", {}).get("checks", {})
    missed = (n for n, check in checks.items() if check["passed"] is False and n != "observation")
    return [name for name in missed if checks[name]["undecided"] == undecided]


def held_out_scores(entry: Mapping[str, Any]) -> dict[str, Any]:
    """The parts of a summary's entry that say whether to trust it, whatever is observed."""
    own = "calibrated", "coverage", "log_p", "gain", "A_IA_coverage"
    scores = {name: x for name, x in entry.items() if name.startswith(own)}
    return scores | {"failed": failed_tests(entry), "undecided": failed_tests(entry, True)}


def describe_summaries(
    observed: Mapping[str, dict[str, Any]],
    held_out: Comparison,
    caveats: Sequence[str],
    two_point_only: bool,
) -> dict[str, Any]:
    """The entries `summaries`, `default`, `baseline` and `caveats` of `results.json`.

    The default is the best of those that failed nothing. If all did, it is marked as failed.
    """
    scored = held_out.to_dict()["summaries"]
    ranking = [name for name in held_out.ranking if name in ("xi", "cl") or not two_point_only]
    sound = (n for n in ranking if scored[n]["calibrated"] and not failed_tests(observed[n]))
    return {
        "summaries": {name: entry | scored[name] for name, entry in observed.items()},
        "default": next(sound, ranking[0]),
        "baseline": held_out.baseline,
        "caveats": [_LOGNORMAL] * two_point_only + list(caveats),
    }


def _estimates(entry: Mapping[str, Any]) -> list[str]:
    errors = np.sqrt(np.diag(entry["covariance"]))
    return [f"{mean:.3f} +- {error:.3f}" for mean, error in zip(entry["mean"], errors, strict=True)]


def scores(entry: Mapping[str, Any]) -> list[str]:
    """A summary's figure of merit, beside the held-out numbers that say whether to trust it."""
    return [
        f"{entry['fom']:.0f}" + ("" if entry["calibrated"] else " (failed)"),
        f"{entry['log_posterior']:.2f} +- {entry['log_posterior_error']:.2f}",
        f"{entry['gain']:.2f} +- {entry['gain_error']:.2f}",
        f"{entry['coverage_68']:.1%}",
        f"{entry['coverage_95']:.1%}",
    ]


def table(results: Mapping[str, Any]) -> str:
    """The `results.json` of the CSST-like analysis, or of a catalogue, as text."""
    others = ["A_IA"] * ("A_IA" in results["summaries"][results["default"]])
    rows = [["summary", *results["parameters"], *others, *SCORES, "observation's p"]]
    for name, entry in results["summaries"].items():
        label = name + " *" * (name == results["default"])
        p_value = f"{entry['p_value']:.3f}" + " OUT OF DISTRIBUTION" * (not entry["typical"])
        limits = [*entry.get("intervals", []), *(entry[other] for other in others)]
        estimates = [str(Interval(**interval)) for interval in limits] or _estimates(entry)
        rows.append([label, *estimates, *scores(entry), p_value])
    prior = results["prior"]
    last = *[""] * len(others), f"{prior['fom']:.0f}", f"{prior['log_prior']:.2f}"
    rows.append(["prior", *_estimates(prior), *last])
    if "truth" in results:
        rows.append(["truth", *(f"{value:.3f}" for value in results["truth"])])
    lines = aligned([row + [""] * (len(rows[0]) - len(row)) for row in rows])
    lines.append(
        f"\n* recommended. The log posterior, the gain over {results['baseline']} and the coverage "
        f"are over {results['held_out']} held-out mocks.\nA small p-value means that the "
        "observation is unlike the mocks, so that its posterior cannot be trusted."
    )
    for name, entry in results["summaries"].items():
        if entry.get("failed"):
            lines.append(f"{name} FAILED these tests on mocks: {', '.join(entry['failed'])}.")
        if entry.get("undecided"):
            lines.append(f"{name}: too few runs to decide {', '.join(entry['undecided'])}.")
        lines += [f"{name}: {warning}." for warning in entry.get("warnings", [])[:1]]
    lines += sources(results)
    if "observed_group" in results:
        lines.append(f"\nThe table above is for sky group {results['observed_group']}.")
        lines += regions(results, "groups")
    return "\n".join(lines)


def sources(results: Mapping[str, Any]) -> list[str]:
    """What the mocks leave out, and what they were made of, if of N-body runs."""
    caveats = [f"CAUTION: {caveat}" for caveat in results.get("caveats", [])]
    if "runs" not in results:
        return caveats
    runs, limits = results["runs"], results.get("limits", {})
    split = ", ".join(f"{count} for {part}" for part, count in runs["cosmologies"].items())
    ranges = ", ".join(f"{name} {low:.3g} to {high:.3g}" for name, (low, high) in limits.items())
    return [
        f"\n{runs['used']} of {runs['found']} runs were used. Their cosmologies: {split}.",
        f"The mocks are N-body to z = {runs['z_max']:.3g} and to a multipole of "
        f"{runs['band_limit']}, and lognormal beyond.",
        f"The priors are uniform: {ranges}. The held-out scores and the row of the prior are for "
        "the density of the runs."
        if limits
        else "The prior is the density of the runs in Omega_m and sigma8.",
        *caveats,
    ]


def regions(results: Mapping[str, Any], kind: str) -> list[str]:
    """Omega_m and S8 in each part of the observed sky, which each summary lists under `kind`.

    The table has the baseline and the recommended summary, and the counts have them all.
    """
    summaries, columns = results["summaries"], [*results["parameters"][:2], "truth at"]
    shown = dict.fromkeys([results["baseline"], results["default"]])
    rows = [[kind, *(f"{name}: {c}" for name in shown for c in columns)]]
    for index, entries in enumerate(zip(*(summaries[name][kind] for name in shown), strict=True)):
        cells = ([*_estimates(e)[:2], f"{e['credibility']:.1%}"] for e in entries)
        rows.append([str(index), *(cell for part in cells for cell in part)])
    lines = ["'truth at' is the smallest credible region that holds the truth.\n", *aligned(rows)]
    for name, summary in summaries.items():
        levels = np.array([entry["credibility"] for entry in summary[kind]])
        lines.append(
            f"{name}: the truth lies in the 68% region for {np.sum(levels <= 0.68)} of "
            f"{len(levels)} {kind}, and in the 95% region for {np.sum(levels <= 0.95)}."
        )
    return lines
