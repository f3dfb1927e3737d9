"""The likelihoods of one combination of summaries, and their tests."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxlens.analyses import report
from jaxlens.analyses.des.design import Design
from jaxlens.analyses.des.sets import Skies
from jaxlens.analyses.job import Job
from jaxlens.inference import Chains, calibrate, design_prior, figure_of_merit, fit_nle
from jaxlens.validation import ValidationReport, credible_intervals, validate

#: Section 7.6 marginalises over w0 too, and infers the alignments in its place.
ALIGNMENT_NAMES = ("Omega_m", "S8", "A_IA")
#: The compressors whose summaries each analysis joins.
COMBINATIONS = {
    "cl": ("cl",),
    "cl_peaks": ("cl", "peaks"),
    "cl_moments": ("cl", "moments"),
    "cl_cnn": ("cl", "cnn"),
}
DRAWS = 1000


def combine(estimates: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Join each compressor's `(..., target)` into each combination's data."""
    return {
        name: np.concatenate([estimates[part] for part in parts], axis=-1)
        for name, parts in COMBINATIONS.items()
    }


def select(x: np.ndarray, targets: tuple[str, ...], names: tuple[str, ...]) -> np.ndarray:
    """A combination's estimates of some of the targets."""
    starts = range(0, x.shape[-1], len(targets))
    return x[..., [start + targets.index(name) for start in starts for name in names]]


class Set(NamedTuple):
    """Mocks, and the data `(mock, feature)` of each combination."""

    design: Design
    x: dict[str, np.ndarray]


class Fitted(NamedTuple):
    """A combination's entry in the results, its tests, and the observation's samples."""

    entry: dict[str, Any]
    validation: ValidationReport
    chains: Chains
    amplitudes: np.ndarray


def design_densities(skies: Skies) -> tuple[Any, Any]:
    """What the held-out mocks follow, if not the priors of the two likelihoods."""
    if (suite := skies.suite) is None:
        return None, None
    theta = np.column_stack([suite[name] for name in skies.names])
    plane = design_prior(theta[:, :2], suite.labels)
    return design_prior(theta, suite.labels), [plane, skies.priors["A_IA"]]


def fit_combination(
    key: Array, name: str, sets: Mapping[str, Set], skies: Skies, densities: tuple, job: Job
) -> Fitted:
    """Fit, save, sample and validate the likelihoods of one combination."""
    keys, names = jax.random.split(key, 4), skies.names

    def data(label: str, names: tuple[str, ...] = names) -> np.ndarray:
        return select(sets[label].x[name], skies.targets, names)

    def fit(names: tuple[str, ...], stem: str) -> tuple[Any, Chains]:
        design, prior = sets["posteriors"].design, [skies.priors[n] for n in names]
        rows = design.table(names), data("posteriors", names), prior, design.groups
        posterior = fit_nle(keys[0], *rows, **job.training(f"{stem} of {name}") | skies.size.nle)
        job.save(f"{stem}_{name}", posterior, names)
        return posterior, posterior.nuts(keys[1], data("observed", names)[0], DRAWS)

    posterior, chains = fit(names, "likelihood")
    aligned, alignments = fit(ALIGNMENT_NAMES, "alignments")
    x = {label: data(label) for label in sets if label != "posteriors"}
    test, observed, baseline = x.pop("tests"), x.pop("observed"), x.pop("baseline")
    held_out = sets["tests"].design
    validation = validate(
        keys[2],
        posterior,
        held_out.table(names),
        test,
        names=names,
        groups=held_out.groups,
        design=densities[0],
        observed=observed[0],
        baseline=baseline,
        systematics=x,
    ).unblind()  # The sky is simulated, so there is nothing to stay blind to.
    validation = dataclasses.replace(validation, samples=chains.pooled)

    aligned = aligned if densities[1] is None else aligned.with_prior(densities[1])
    rows = held_out.table(ALIGNMENT_NAMES), data("tests", ALIGNMENT_NAMES)
    covered = calibrate(keys[2], aligned, *rows, 128).marginal_coverage([0.68, 0.95])[:, 2]

    samples, amplitudes = chains.pooled, alignments.pooled[:, 2:]
    entry = report.describe_posterior(samples) | {
        # Omega_DE is 1 - Omega_m, which has the same covariance up to a sign.
        "fom_dark_energy": float(figure_of_merit(samples[:, ::2])) if "w0" in names else None,
        "intervals": [dataclasses.asdict(limits) for limits in credible_intervals(samples)],
        "A_IA": dataclasses.asdict(credible_intervals(amplitudes)[0]),
        "A_IA_coverage": covered.tolist(),
        "r_hat": float(max(chains.r_hat.max(), alignments.r_hat.max())),
        "ess": float(min(chains.ess.min(), alignments.ess.min())),
        "footprints": _footprints(
            keys[3], posterior, sets["observed"].design.table(names), observed
        ),
        "validation": validation.to_dict(),
    }
    return Fitted(entry, validation, chains, amplitudes)


def _footprints(key: Array, posterior: Any, theta: np.ndarray, x: np.ndarray) -> list[dict]:
    """Each footprint's posterior, and the smallest (Omega_m, S8) region that holds the truth."""
    # Only Omega_m and S8 are scored, so a true w0 beyond the prior may stand at its edge.
    inside = np.clip(theta, posterior.prior.low, posterior.prior.high)
    scores = calibrate(key, posterior, inside, x, 2 * DRAWS, marginal=(0, 1))
    reached = np.isclose(inside, theta)[:, :2].all(axis=1)
    assert scores.marginal is not None
    credibility = np.where(reached, scores.marginal.credibility, 1)
    return list(map(report.describe_posterior, scores.samples, credibility))
