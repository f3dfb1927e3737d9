"""The numbers that an analysis reports for each summary, and their table."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlens.inference import figure_of_merit
from jaxlens.validation import Comparison
from jaxlens.validation.report import aligned

#: The titles of the cells of `scores`.
SCORES = ("FoM", "log posterior", "gain", "68% covers", "95% covers")


def describe_posterior(samples: Any, credibility: Any = None) -> dict[str, Any]:
    """The moments of one posterior, and the level of the smallest region that holds the truth.

    The figure of merit is that of the first two parameters.
    """
    return {
        "mean": np.asarray(samples, float).mean(axis=0).tolist(),
        "covariance": np.cov(samples, rowvar=False).tolist(),
        "fom": float(figure_of_merit(samples[:, :2])),
    } | ({} if credibility is None else {"credibility": float(credibility)})


def describe_summaries(observed: Mapping[str, dict[str, Any]], held_out: Comparison) -> dict:
    """The entries `summaries`, `default` and `baseline` of `results.json`.

    If every summary fails its coverage, the default is one of them, and is marked as failed.
    """
    scored = held_out.to_dict()["summaries"]
    return {
        "summaries": {name: entry | scored[name] for name, entry in observed.items()},
        "default": held_out.ranking[0],
        "baseline": held_out.baseline,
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
    """The contents of the CSST-like analysis's `results.json` as text."""
    rows = [["summary", *results["parameters"], *SCORES, "observation's p"]]
    for name, entry in results["summaries"].items():
        label = name + " *" * (name == results["default"])
        p_value = f"{entry['p_value']:.3f}" + " OUT OF DISTRIBUTION" * (not entry["typical"])
        rows.append([label, *_estimates(entry), *scores(entry), p_value])
    prior = results["prior"]
    rows.append(["prior", *_estimates(prior), f"{prior['fom']:.0f}", f"{prior['log_prior']:.2f}"])
    rows.append(["truth", *(f"{value:.3f}" for value in results["truth"])])
    lines = aligned([row + [""] * (len(rows[0]) - len(row)) for row in rows])
    lines.append(
        f"\n* recommended. The log posterior, the gain over {results['baseline']} and the coverage "
        f"are over {results['held_out']} held-out mocks.\nA small p-value means that the "
        "observation is unlike the mocks, so that its posterior cannot be trusted."
    )
    if "observed_group" in results:
        lines.append(f"\nThe table above is for sky group {results['observed_group']}.")
        lines += regions(results, "groups")
    return "\n".join(lines)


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
