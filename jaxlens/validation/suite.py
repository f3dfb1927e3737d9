"""Every test of a posterior in one call, and the rules by which each passes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values, require
from jaxlens.inference import Calibration, calibrate
from jaxlens.inference.calibration import finite_table, standard_error
from jaxlens.inference.design import unlike_prior
from jaxlens.validation import shifts
from jaxlens.validation._inputs import as_names, as_vector, enough_groups
from jaxlens.validation.blinding import blind_with
from jaxlens.validation.comparison_scores import LEVELS, chance_misses
from jaxlens.validation.report import Check, ValidationReport
from jaxlens.validation.shifts import Shift
from jaxlens.validation.tarp import FALSE_ALARMS, Tarp, tarp_coverage
from jaxlens.validation.typicality import observation_p_value

#: The 68% and 95% regions must each cover within this of nominal.
COVERAGE_TOLERANCE = 0.05

_BIAS_SIGMA = 0.1
_MEAN_MOCK_SIGMA = 1.0
_MEMBER_SIGMA = 0.5
_MEMBER_WIDTH = 1.5
_SYSTEMATIC_SIGMA = 0.3
_OBSERVATION_ALARMS = 0.05


def validate(
    key: Array,
    posterior: Any,
    theta: Values,
    x: Values,
    *,
    names: Sequence[str],
    groups: Values | None = None,
    design: Any = None,
    observed: Values | None = None,
    baseline: Values | None = None,
    systematics: Mapping[str, Values] | None = None,
    plane: Sequence[int] | None = None,
    blind: bool = True,
    fiducial: Values | None = None,
    n_samples: int = 500,
) -> ValidationReport:
    """Run the tests in sections 7.2 to 7.5 of arXiv:2403.02314, and give each a verdict.

    The held-out mocks are sampled once, for all the tests of coverage. A test whose input
    is missing is reported as skipped. A coverage that misses its level by more than 5 points
    never passes. If chance could explain the miss (2.5 standard errors), it is reported as
    undecided: test more simulations.

    Args:
        key: Draws the samples.
        posterior: Has `prior`, `sample`, `sample_with_log_prob` and `log_prob`, as the
            results of `fit_npe` and `fit_nle` do. If it has `member` and `weights`, its
            members are compared at the observation, or else at the mean mock.
        theta: Parameters drawn from the posterior's prior, (row, parameter). About 1,000
            simulations are needed to measure coverage well, and fewer than 40 raise.
        x: Their data, which neither the posterior nor its compressor has seen, (row, feature).
        names: The name of each parameter.
        groups: The simulation behind each row. By default, rows with equal `theta` are one.
        design: The distribution that `theta` follows, if not the prior: usually the result of
            `design_prior`. The held-out mocks are then tested with `posterior.with_prior(design)`,
            which tests the likelihood wherever they lie, even outside the prior. The observation,
            the members and the systematics keep the posterior's own prior.
        observed: The observation, (feature,).
        baseline: Data of clean mocks of one cosmology, (row, feature).
        systematics: For each name, data of the same mocks with a contamination.
        plane: Indices of the parameters of most interest, whose marginal is tested too. By
            default they are the first two.
        blind: Whether to hide the location of the observation's posterior until `unblind`.
        fiducial: The mean of the blind posterior; by default that of `theta`.
        n_samples: Samples for each held-out row.

    Raises:
        ValueError: `theta` does not follow the prior, so even an exact posterior would not cover.
    """
    theta, x = finite_table("theta", theta), finite_table("x", x)
    dimensions, features = theta.shape[1], x.shape[1]
    names, keep = as_names(names, dimensions), shifts.as_plane(plane, dimensions)
    require(
        design is None or hasattr(posterior, "with_prior"),
        "design needs a posterior whose prior can be changed, as that of fit_nle. To test one "
        "of fit_npe on such runs, train it with the design as its prior",
    )
    tested = posterior if design is None else posterior.with_prior(design)
    labels, prior = enough_groups(groups, theta), posterior.prior
    shares = np.full(len(theta), 1 / len(theta))
    suspects = unlike_prior(prior.as_parameters(theta), shares, tested.prior, groups)
    require(
        not suspects,
        f"theta does not follow the posterior's prior (columns {suspects}), so no test of "
        "coverage would mean anything: simulate from that prior, or see design_prior",
    )
    fiducial = as_vector("fiducial", theta.mean(0) if fiducial is None else fiducial, dimensions)
    data = None if observed is None else as_vector("observed", observed, features)
    require((baseline is None) == (not systematics), "give baseline and systematics together")
    held_key, tarp_key, split_key, key = jax.random.split(key, 4)

    contaminated = {}
    if baseline is not None and systematics:
        clean = shifts.mean_data("baseline", baseline, features)[None]
        contaminated = shifts.systematic_shifts(key, posterior, clean, systematics, plane=keep)
    held_out = calibrate(held_key, tested, theta, x, n_samples, labels, marginal=keep)
    tarp = tarp_coverage(tarp_key, theta, held_out.samples, x, groups=labels)
    mean_mock = shifts.mean_mock_shift(key, tested, theta, x, plane=keep)
    members = []
    if shifts.count_members(posterior) > 1:
        where = shifts.mean_data("x", x) if data is None else data
        members = shifts.ensemble_shifts(key, posterior, where, plane=keep)

    samples: Any = None
    typical = Check(None, None, "no observation was given")
    if data is not None:
        typical = _typical(observation_p_value(split_key, data, x, groups=labels))
        samples = real = shifts.draw(key, posterior, data)
        if blind:
            samples = blind_with(real, real, fiducial, prior)
            members = [
                dataclasses.replace(m, samples=blind_with(m.samples, real, fiducial, prior))
                for m in members
            ]

    checks = {
        "information": _information(held_out),
        "coverage": _coverage(held_out, labels),
        "marginal coverage": _coverage(held_out.marginal, labels),
        "TARP": _tarp(tarp),
        "bias": _bias(held_out, theta, labels, names),
        "mean mock": _mean_mock(mean_mock, names),
        "ensemble": _ensemble(members),
        **_systematics(contaminated, names),
        "observation": typical,
    }
    return ValidationReport(
        names, tuple(keep), checks, held_out, tarp, mean_mock, members, contaminated, samples
    )


def _information(held_out: Calibration) -> Check:
    gain, error = held_out.log_posterior - held_out.log_prior, held_out.log_posterior_error
    detail = f"{gain:.2f} +- {error:.2f} above the log prior"
    return Check(gain > 0.01 + 2 * error, gain, detail, "> 0.01 + 2 errors")


def _coverage(held_out: Any, labels: np.ndarray) -> Check:
    covered = {level: held_out.credibility <= level for level in LEVELS}
    misses = np.array([abs(rows.mean() - level) for level, rows in covered.items()])
    detail = ", ".join(
        f"{100 * rows.mean():.1f} +- {100 * standard_error(rows, labels):.1f} at {level:.0%}"
        for level, rows in covered.items()
    )
    rule = f"within {100 * COVERAGE_TOLERANCE:g} points"
    missed, miss = misses.round(9) > COVERAGE_TOLERANCE, float(misses.max())
    by_chance = misses <= chance_misses(held_out.credibility[None], labels)
    if missed.any() and by_chance[missed].all():
        return Check(False, miss, f"{detail}: too few simulations to tell", rule, undecided=True)
    return Check(not missed.any(), miss, detail, rule)


def _tarp(tarp: Tarp) -> Check:
    detail = f"off by {100 * tarp.deviation:.1f} points, p = {tarp.p_value:.3f}"
    return Check(tarp.passed, tarp.p_value, detail, f"p > {FALSE_ALARMS}")


def _bias(
    held_out: Calibration, theta: np.ndarray, labels: np.ndarray, names: Sequence[str]
) -> Check:
    """Coverage feels a bias only at second order, and misses half a standard deviation."""
    sigma = np.sqrt(np.diagonal(held_out.covariance, axis1=1, axis2=2))
    pulls = (held_out.mean.astype(float) - theta) / sigma
    biases, errors = pulls.mean(axis=0), np.array([standard_error(p, labels) for p in pulls.T])
    excess = abs(biases) - 3 * errors
    k = int(excess.argmax())
    detail = f"{biases[k]:+.2f} +- {errors[k]:.2f} sigma in {names[k]}"
    rule = f"each < {_BIAS_SIGMA} + 3 errors"
    return Check(bool(excess[k] < _BIAS_SIGMA), float(biases[k]), detail, rule)


def _worst(shift: Shift, names: Sequence[str]) -> tuple[float, str]:
    k = int(abs(shift.each).argmax())
    return float(abs(shift.each[k])), f"{shift.each[k]:+.2f} sigma in {names[k]}"


def _mean_mock(shift: Shift, names: Sequence[str]) -> Check:
    size, detail = _worst(shift, names)
    return Check(size < _MEAN_MOCK_SIGMA, size, detail, f"each < {_MEAN_MOCK_SIGMA:g} sigma")


def _ensemble(members: list[Shift]) -> Check:
    if not members:
        return Check(None, None, "the posterior is not an ensemble")
    size = max(float(abs(member.each).max()) for member in members)
    factor = max(float(np.exp(abs(np.log(member.widths)).max())) for member in members)
    return Check(
        size < _MEMBER_SIGMA and factor < _MEMBER_WIDTH,
        size,
        f"means {size:.2f} sigma, widths x {factor:.2f}",
        f"< {_MEMBER_SIGMA} sigma, < x {_MEMBER_WIDTH}",
    )


def _systematics(sets: dict[str, Shift], names: Sequence[str]) -> dict[str, Check]:
    return {
        f"systematics: {name}": Check(
            shift.largest < _SYSTEMATIC_SIGMA,
            shift.largest,
            f"{shift.plane:.2f} in the plane, {_worst(shift, names)[1]}",
            f"each < {_SYSTEMATIC_SIGMA} sigma",
        )
        for name, shift in sets.items()
        if name != "baseline"
    } or {"systematics": Check(None, None, "no contaminated mocks were given")}


def _typical(p_value: float) -> Check:
    detail = f"p = {p_value:.3f} among the simulations"
    return Check(p_value > _OBSERVATION_ALARMS, p_value, detail, f"p > {_OBSERVATION_ALARMS}")
