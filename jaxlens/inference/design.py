"""Checks on a set of simulations, and their weights when not drawn from the prior."""

import itertools
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlens._arrays import Values, require
from jaxlens.inference.prior import Prior, factors, from_quantiles, to_quantiles
from jaxlens.inference.quasi_random import unit_cube
from jaxlens.networks.data import as_table, number_simulations

#: Departures from the prior are refused beyond this many standard errors. Chance exceeds it
#: less than once in a million for each parameter.
_SIGNIFICANCE = 5.5
#: The share of a prior that may lie where a fitted proposal has no simulations.
_MOST_UNCOVERED = 0.03
_REMEDIES = (
    "give the distribution that it was drawn from as proposal, fit one with design_prior, or use "
    "fit_nle"
)


class Simulations(NamedTuple):
    """The usable rows: parameters, data, simulation labels and importance weights."""

    theta: np.ndarray
    x: np.ndarray
    groups: np.ndarray
    weights: np.ndarray


def as_simulations(
    theta: Values, x: Values, prior: Prior, groups: Values | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Parameters, data and simulation labels on the host, with one row for each."""
    theta, x = prior.as_parameters(as_table("theta", theta)), as_table("x", x)
    theta, x = np.asarray(theta), np.asarray(x)
    require(
        len(x) == len(theta),
        f"theta and x must have one row for each simulation, not shapes {theta.shape}, {x.shape}",
    )
    require(np.isfinite(theta), "theta holds NaN or infinite values")
    require(np.ptp(theta, axis=0) > 0, "theta has a parameter that never varies")
    return theta, x, number_simulations(groups, theta)


def prepare_simulations(
    theta: Values, x: Values, prior: Prior, groups: Values | None, proposal: Any
) -> Simulations:
    """Check the rows against the prior, weight them, and drop those that cannot be used."""
    theta, x, labels = as_simulations(theta, x, prior, groups)
    low, high = np.asarray(prior.low), np.asarray(prior.high)
    rounding = 4 * np.finfo(np.float32).eps * abs(theta)
    inside = np.all((theta + rounding >= low) & (theta - rounding <= high), axis=1)
    if proposal is None:
        require(
            inside,
            f"theta lies outside the prior in {np.sum(~inside)} rows: check the order of the "
            f"parameters, or {_REMEDIES}",
        )
        weights = np.ones(len(theta))
    else:
        require(inside.any(), "theta lies outside the prior in every row")
        weights = _importance_weights(theta, inside, prior, proposal)
    source = [prior] if proposal is None else factors(proposal)
    if any(isinstance(block, Prior) and block.mixture is not None for block in source):
        # A design's density is that of its distinct points, however often each was simulated.
        points = number_simulations(None, theta)
        weights = weights / np.bincount(points)[points]
        if proposal is not None:
            _require_cover(prior, Prior.from_numpyro(proposal), len(np.unique(labels)))
    given = None if groups is None else labels[inside]
    _compare_with_prior(theta[inside], weights[inside], prior, given, proposal is not None)

    keep = succeeded(x, "the posterior is conditional on a simulation that succeeds") & inside
    weights = (weights[keep] / weights[keep].mean()).astype(x.dtype)
    return Simulations(theta[keep], x[keep], labels[keep], weights)


def succeeded(x: np.ndarray, consequence: str) -> np.ndarray:
    """Which rows are finite, with a warning of the consequence of dropping the others."""
    finite = np.isfinite(x).all(axis=1)
    require(finite.any(), "x holds NaN or infinite values in every row")
    if not finite.all():
        _warn(
            f"dropped {np.sum(~finite)} of {len(x)} rows, whose x is NaN or infinite; {consequence}"
        )
    return finite


def _warn(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=5)


def _importance_weights(
    theta: np.ndarray, inside: np.ndarray, prior: Prior, proposal: Any
) -> np.ndarray:
    """Prior over proposal, up to a constant."""
    blocks = factors(proposal)
    if not all(isinstance(block, Prior) or hasattr(block, "support") for block in blocks):
        raise ValueError(
            f"proposal must be a NumPyro distribution, a Prior, or a list of them: {proposal!r}"
        )
    shapes = [(b.dimensions,) if isinstance(b, Prior) else b.shape() or (1,) for b in blocks]
    if any(len(shape) > 1 for shape in shapes) or np.sum(shapes) != prior.dimensions:
        raise ValueError(f"proposal must describe {prior.dimensions} parameters, not {shapes}")

    log_ratio = np.asarray(prior.log_prob(np.clip(theta, prior.low, prior.high)), float)
    for block, columns in zip(blocks, np.split(theta, np.cumsum(shapes)[:-1], axis=1), strict=True):
        log_ratio -= _log_proposal(block, columns)
    require(np.isfinite(log_ratio[inside]), "proposal must have a finite density at every theta")
    return np.exp(np.where(inside, log_ratio - log_ratio[inside].max(), -np.inf))


def _log_proposal(block: Any, theta: np.ndarray) -> np.ndarray:
    if isinstance(block, Prior):
        density = np.asarray(block.log_prob(theta))
        require(density > -np.inf, "theta lies outside the proposal")
        return density
    values = jax.device_put(theta.reshape(-1, *block.shape()))
    with jax.numpy_rank_promotion("allow"):
        require(block.support(values), "theta lies outside the proposal")
        return np.asarray(block.log_prob(values)).reshape(len(theta), -1).sum(axis=1)


def _require_cover(prior: Prior, proposal: Prior, simulations: int) -> None:
    """Raise if much of the prior lies where the proposal expects not even one simulation."""
    draws = from_quantiles(prior, unit_cube(np.random.default_rng(0), 4096, prior.dimensions))
    ratios = np.exp(np.asarray(proposal.log_prob(draws), float) - np.asarray(prior.log_prob(draws)))
    expected = simulations * np.cumsum(np.sort(ratios)) / len(draws)
    uncovered = np.mean(expected < 1)
    require(
        uncovered < _MOST_UNCOVERED + 1 / simulations,
        f"the design does not cover the prior: {uncovered:.0%} of it lies where no simulation is "
        "expected, and weights cannot make up for that. Narrow the prior, or use the design's own",
    )


def _compare_with_prior(
    theta: np.ndarray, weights: np.ndarray, prior: Prior, groups: np.ndarray | None, weighted: bool
) -> None:
    """Raise if the weighted rows do not follow the prior."""
    shares = weights / weights.sum()
    sets = _draws(theta, shares)[1]
    effective = 1 / np.sum(sets**2)
    if effective < 0.05 * len(sets):
        counted = f"{len(sets)} sets of parameters count as {effective:.0f}"
        require(
            weighted,
            f"theta does not follow the prior: it repeats some rows so often that {counted}. "
            "Drop the repeats, or use fit_nle",
        )
        _warn(f"proposal is so unlike the prior that {counted}: simulate nearer to the prior")

    if suspects := unlike_prior(theta, shares, prior, groups):
        advice = (
            "even when weighted: proposal must be the distribution that theta was drawn from, "
            "and must cover the prior. If it does not, or is unknown, use fit_nle"
            if weighted
            else f"so the posterior would be that under theta's own distribution: {_REMEDIES}"
        )
        raise ValueError(f"theta does not follow the prior (columns {suspects}), {advice}")


def unlike_prior(
    theta: np.ndarray,
    shares: np.ndarray,
    prior: Prior,
    groups: Values | None,
    significance: float = _SIGNIFICANCE,
) -> list[int]:
    """The columns whose marginals (Kolmogorov's test) or correlations are not the prior's."""
    # Parameters that a simulation's rows share go first, so that their quantiles are shared too.
    values = np.array([len(np.unique(column)) for column in theta.T])
    quantiles = to_quantiles(prior, theta, np.argsort(values > 0.9 * values.max(), kind="stable"))
    labels = number_simulations(groups, theta)
    gridded = [_is_evenly_spaced(column) for column in theta.T]
    if groups is None and all(gridded):
        labels = np.arange(len(theta))
    departures = np.array(
        [
            _marginal_departure(column, shares, labels if even else None)
            for column, even in zip(quantiles.T, gridded, strict=True)
        ]
    )
    for pair in map(list, itertools.combinations(range(theta.shape[1]), 2)):
        departures[pair] = np.maximum(departures[pair], _correlation(quantiles[:, pair], shares))
    # A few values among many rows are too coarse, whatever their distribution.
    coarse = values < min(8, (labels.max() + 1) / 10)
    return np.flatnonzero((departures > significance) | coarse).tolist()


def _is_evenly_spaced(values: np.ndarray) -> bool:
    """Whether most gaps are like the next, as on a grid. Among random draws, one in nine is."""
    gaps = np.diff(np.unique(values))
    return bool(2 * np.sum(abs(np.diff(np.log(gaps))) < np.log(1.25)) >= len(gaps) - 1)


def _draws(values: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows in order, and their total shares.

    Rows that repeat a value are one draw of it, even if other parameters were drawn anew.
    """
    distinct, draw = np.unique(values, axis=0, return_inverse=True)
    return distinct, np.bincount(draw.ravel(), shares)


def _marginal_departure(
    quantiles: np.ndarray, shares: np.ndarray, labels: np.ndarray | None
) -> float:
    """The largest gap from a uniform distribution function, over its largest standard error.

    Gridded or rounded values coincide by chance, so there `labels` tell the draws apart, and
    a gap of two steps is forgiven.
    """
    step = 0 if labels is None else np.median(np.diff(np.unique(np.append(quantiles, [0, 1]))))
    draws, shares = _draws(
        np.column_stack([quantiles, *([] if labels is None else [labels])]), shares
    )
    quantiles = draws[:, 0]
    below, squares = np.cumsum(shares), np.cumsum(shares**2)
    # Unequal weights can make the variance larger than their effective number suggests.
    variances = squares * (1 - below) ** 2 + (squares[-1] - squares) * below**2
    gap = np.maximum(below - quantiles, quantiles - below + shares).max() - 2 * step
    return float(gap / np.sqrt(max(variances.max(), squares[-1] / 4)))


def _correlation(quantiles: np.ndarray, shares: np.ndarray) -> float:
    """The correlation of two uniform columns, in standard errors."""
    quantiles, shares = _draws(quantiles, shares)
    terms = 12 * shares * np.prod(quantiles - 0.5, axis=1)
    return float(abs(terms.sum()) / np.sqrt(max(np.sum(terms**2), np.sum(shares**2))))
