"""The results of the analysis as text: the paper's table 2, and the verdicts."""

from collections.abc import Mapping
from typing import Any

from jaxlens.analyses.report import SCORES, failed_tests, regions, scores, sources
from jaxlens.validation import Interval
from jaxlens.validation.report import aligned


def _verdict(entry: Mapping[str, Any]) -> str:
    atypical = ["observation"] * (entry["validation"]["checks"]["observation"]["passed"] is False)
    kinds = {"FAILS": failed_tests(entry) + atypical, "undecided:": failed_tests(entry, True)}
    return "; ".join(f"{word} {', '.join(x)}" for word, x in kinds.items() if x) or "passes"


def table(results: Mapping[str, Any]) -> str:
    """The contents of `results.json` as text."""
    summaries = results["summaries"]
    limits = [["summary", *results["parameters"], "A_IA", "FoM (Omega_DE, w0)", "R-hat", "ESS"]]
    verdicts = [["summary", *SCORES, "those of A_IA", "FoM ratio", "validation"]]
    for name, entry in summaries.items():
        label = name + " *" * (name == results["default"])
        intervals = (str(Interval(**x)) for x in (*entry["intervals"], entry["A_IA"]))
        chains = f"{entry['r_hat']:.3f}", f"{entry['ess']:.0f}"
        fom = "-" if entry["fom_dark_energy"] is None else f"{entry['fom_dark_energy']:.0f}"
        limits.append([label, *intervals, fom, *chains])
        covered = ", ".join(f"{share:.1%}" for share in entry["A_IA_coverage"])
        ratio = f"{entry['fom_ratio']:.2f} +- {entry['fom_ratio_error']:.2f}"
        verdict = _verdict(entry)
        verdicts.append([label, *scores(entry), covered, ratio, verdict])
    truth = (f"{value:.3f}" for value in (*results["truth"], results["true_A_IA"]))
    limits.append(["truth", *truth, "", "", ""])
    prior = results["prior"]
    verdicts.append(["prior", f"{prior['fom']:.0f}", f"{prior['log_prior']:.2f}", *[""] * 6])
    lines = [
        "68% limits",
        *aligned(limits),
        f"\n(Omega_m, S8). All but the FoM are over {results['held_out']} held-out mocks.",
        *aligned(verdicts),
        "\n* recommended. validation.txt has every test.",
        "The gain is exp(difference in log posterior) over cl, and the FoM ratio the median over "
        "the mocks. The paper's FoM ratio for cl_cnn is 2.26, at nside 512.",
        *sources(results),
        f"\nThe footprints have {results['area_deg2']:.0f} deg^2 each, and any two overlap "
        f"by at most {results['footprint_overlap']:.1%}. The first is the observation.",
        *regions(results, "footprints"),
    ]
    return "\n".join(lines)
