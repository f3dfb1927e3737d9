"""From mocks to validated posteriors, for Cl alone and with peaks, moments or a CNN."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxlens import plot
from jaxlens._arrays import Values
from jaxlens.analyses import report
from jaxlens.analyses.des.mocks import Mocks
from jaxlens.analyses.des.sets import TARGETS, Design, simulate, train_compressors
from jaxlens.analyses.des.sizes import SIZES, Size
from jaxlens.analyses.des.summaries import Summaries
from jaxlens.analyses.runs import empty_folder, save_results
from jaxlens.cosmology import RedshiftDistribution
from jaxlens.inference import Chains, calibrate, figure_of_merit, fit_nle
from jaxlens.io import Shells
from jaxlens.survey import des_y3_priors
from jaxlens.validation import ValidationReport, compare_calibrations, credible_intervals, validate

#: Every other parameter varies over its prior in the mocks, and so is marginalised over.
NAMES = ("Omega_m", "S8", "w0")
#: Section 7.6 marginalises over w0 too, and infers the alignments in its place.
ALIGNMENT_NAMES = ("Omega_m", "S8", "A_IA")
#: The compressors whose summaries each analysis joins.
COMBINATIONS = {
    "cl": ("cl",),
    "cl_peaks": ("cl", "peaks"),
    "cl_moments": ("cl", "moments"),
    "cl_cnn": ("cl", "cnn"),
}

_RANGE_SKIES = 3
_DRAWS = 1000


class _Set(NamedTuple):
    """Mocks, and each compressor's estimates `(mock, target)` of them."""

    design: Design
    estimates: dict[str, np.ndarray]

    def x(self, combination: str, names: tuple[str, ...]) -> np.ndarray:
        columns = [TARGETS.index(name) for name in names]
        return np.hstack([self.estimates[part][:, columns] for part in COMBINATIONS[combination]])


def run_des(
    key: Array,
    out: str | Path,
    size: Size = SIZES["quick"],
    shells: Shells | None = None,
    *,
    mask: Values | None = None,
    nz: RedshiftDistribution | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Run the DES Year 3 simulation-based analysis (arXiv:2403.02314) on a simulated sky.

    Args:
        key: Decides every mock and every training.
        out: A new or empty folder for the figures, the models and the reports.
        size: One of `SIZES`, or your own.
        shells: An N-body lightcone to observe, in place of a mock of `FIDUCIAL`. Its
            cosmology sets its ray tracing and the truth, and never the training.
        mask: A footprint, as for `Mocks`.
        nz: Four redshift distributions, likewise.
        progress: Whether to show progress bars.

    Returns:
        The contents of `results.json`.
    """
    mocks = Mocks(size, shells, mask, nz)
    out, keys = empty_folder(out), jax.random.split(key, 8)
    gamma, truth = _observation(keys[0], mocks, shells)
    typical = simulate(keys[1], mocks, Design.fiducial(_RANGE_SKIES), lambda maps: maps)
    summaries = Summaries(keys[2], mocks, size, typical)
    compressors = train_compressors(keys[3], mocks, summaries, size, out, progress)
    for name, compressor in compressors.items():
        compressor.save(out / f"compressor_{name}.npz")

    def compress(maps: Array) -> dict[str, np.ndarray]:
        return {name: compressors[name].summarise(x) for name, x in summaries(maps).items()}

    def make(key: Array, design: Design, purpose: str, **options: Any) -> _Set:
        label = f"simulating for {purpose}" if progress else None
        made = simulate(key, mocks, design, compress, label, threads=size.threads, **options)
        return _Set(design, made)

    def fresh(key: Array, purpose: str, *counts: int) -> _Set:
        design_key, mocks_key = jax.random.split(key)
        return make(mocks_key, Design.draw(design_key, *counts), purpose)

    # One key for all, so that only the contamination differs.
    fiducial = Design.fiducial(size.fiducial_skies)
    contaminations: dict[str, dict[str, Any]] = {
        "baseline": {},
        "source bias 0.5": {"source_bias": 0.5},
        "source bias 1.5": {"source_bias": 1.5},
        "baryons": {"power": mocks.baryonified_power(fiducial.row(0))},
    }
    sets = {name: make(keys[4], fiducial, name, **c) for name, c in contaminations.items()}
    sets["training"] = fresh(keys[5], "likelihoods", size.likelihood_skies, size.likelihood_draws)
    sets["test"] = fresh(keys[6], "tests", size.test_skies)
    sets["observed"] = _Set(truth, compress(gamma))

    entries, reports, chains, alignments = {}, {}, {}, {}
    for name in COMBINATIONS:
        fitted = _infer(keys[7], name, sets, size, out, progress)
        entries[name], reports[name], chains[name], alignments[name] = fitted

    theta, A_IA = truth.table(NAMES)[0], truth.table(("A_IA",))[0]
    plot.corner(chains, NAMES, theta).savefig(out / "corner.png")
    plot.marginals(alignments, ["A_IA"], A_IA).savefig(out / "alignments.png")
    plot.coverage({name: r.tarp for name, r in reports.items()}).savefig(out / "tarp.png")
    text = "\n\n".join(f"== {name} ==\n{r}" for name, r in reports.items())
    (out / "validation.txt").write_text(text + "\n")
    prior = sets["training"].design.table(NAMES)
    calibrations = {name: r.calibration for name, r in reports.items()}
    comparison = compare_calibrations(calibrations, sets["test"].design.groups, baseline="cl")
    results = {
        "parameters": list(NAMES),
        "truth": theta.tolist(),
        "true_A_IA": A_IA.item(),
        **report.describe_summaries(entries, comparison),
        "prior": report.describe_posterior(prior) | {"log_prior": comparison["cl"].log_prior},
        "held_out": len(sets["test"].design.groups),
        "area_deg2": float(np.mean(mocks.share)) * 360**2 / np.pi,
        "footprint_overlap": float(np.max(mocks.plan.footprints.overlap)),
        "band_limit": mocks.sphere.lmax,
        "z_max": float(mocks.z_edges[-1]),
    }
    return save_results(out, results, key, size)


def _observation(key: Array, mocks: Mocks, shells: Shells | None) -> tuple[Array, Design]:
    """Four footprints of one sky, of which the first is the observation, and their parameters."""
    sky_key, noise_key = jax.random.split(key)
    truth = Design.fiducial(1)
    if shells is None:
        sky = mocks.sky(sky_key, truth.row(0))
    else:
        sky = mocks.sky_of_shells(sky_key, truth.row(0), shells)
        truth.skies.update({n: np.array([getattr(shells.cosmology, n)]) for n in NAMES})
    return mocks.observe(noise_key, sky, truth.row(0)), truth


def _infer(
    key: Array, name: str, sets: dict[str, _Set], size: Size, out: Path, progress: bool
) -> tuple[dict[str, Any], ValidationReport, Chains, np.ndarray]:
    """Fit, sample and validate one combination: its results, report, chains and A_IA."""
    keys, priors = jax.random.split(key, 4), des_y3_priors()

    def fit(names: tuple[str, ...], stem: str) -> tuple[Any, Chains]:
        design, prior = sets["training"].design, [priors[n] for n in names]
        rows = design.table(names), sets["training"].x(name, names), prior, design.groups
        posterior = fit_nle(keys[0], *rows, progress=progress and f"{stem} of {name}", **size.nle)
        posterior.save(out / f"{stem}_{name}.npz")
        return posterior, posterior.nuts(keys[1], sets["observed"].x(name, names)[0], _DRAWS)

    posterior, chains = fit(NAMES, "likelihood")
    aligned, alignments = fit(ALIGNMENT_NAMES, "alignments")
    x = {label: mocks.x(name, NAMES) for label, mocks in sets.items() if label != "training"}
    test, observed, baseline = x.pop("test"), x.pop("observed"), x.pop("baseline")
    held_out = sets["test"].design
    validation = validate(
        keys[2],
        posterior,
        held_out.table(NAMES),
        test,
        names=NAMES,
        groups=held_out.groups,
        observed=observed[0],
        baseline=baseline,
        systematics=x,
    ).unblind()  # The sky is simulated, so there is nothing to stay blind to.

    rows = held_out.table(ALIGNMENT_NAMES), sets["test"].x(name, ALIGNMENT_NAMES)
    covered = calibrate(keys[2], aligned, *rows, 128).marginal_coverage([0.68, 0.95])[:, 2]

    samples, amplitudes = chains.pooled, alignments.pooled[:, 2:]
    entry = report.describe_posterior(samples) | {
        # Omega_DE is 1 - Omega_m, which has the same covariance up to a sign.
        "fom_dark_energy": float(figure_of_merit(samples[:, ::2])),
        "intervals": [dataclasses.asdict(limits) for limits in credible_intervals(samples)],
        "A_IA": dataclasses.asdict(credible_intervals(amplitudes)[0]),
        "A_IA_coverage": covered.tolist(),
        "r_hat": float(max(chains.r_hat.max(), alignments.r_hat.max())),
        "ess": float(min(chains.ess.min(), alignments.ess.min())),
        "footprints": _footprints(keys[3], posterior, sets["observed"].design, observed),
        "validation": validation.to_dict(),
    }
    return entry, validation, chains, amplitudes


def _footprints(key: Array, posterior: Any, truth: Design, x: np.ndarray) -> list[dict[str, Any]]:
    """Each footprint's posterior, and the smallest (Omega_m, S8) region that holds the truth."""
    theta, prior = truth.table(NAMES), posterior.prior
    # Only Omega_m and S8 are scored, so a true w0 beyond the prior may stand at its edge.
    inside = np.clip(theta, prior.low, prior.high)
    scores = calibrate(key, posterior, inside, x, 2 * _DRAWS, marginal=(0, 1))
    reached = np.isclose(inside, theta)[:, :2].all(axis=1)
    assert scores.marginal is not None
    credibility = np.where(reached, scores.marginal.credibility, 1)
    return list(map(report.describe_posterior, scores.samples, credibility))
