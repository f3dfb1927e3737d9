"""Checks on a set of simulations, and their weights when not drawn from the prior."""

import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlens._arrays import Values, as_floating, require
from jaxlens.inference.prior import Prior, factors, to_quantiles

#: Departures from the prior are reported beyond about this many standard errors.
_SIGNIFICANCE = 4.5


class Simulations(NamedTuple):
    """The usable rows: parameters, data, simulation labels and importance weights."""

    theta: np.ndarray
    x: np.ndarray
    groups: np.ndarray
    weights: np.ndarray


def as_table(name: str, value: Values) -> np.ndarray:
    """A real (row, column) array on the host; a vector is one column."""
    table = np.asarray(as_floating(name, value))
    if table.ndim not in (1, 2) or table.size == 0 or np.iscomplexobj(table):
        raise ValueError(
            f"{name} must be real and of shape (row, column), not {table.dtype} of shape "
            f"{table.shape}"
        )
    return table.reshape(len(table), -1)


def as_rows(
    theta: Values, x: Values, prior: Prior, groups: Values | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Parameters, data and simulation labels on the host, with one row for each."""
    theta, x = prior.as_parameters(as_table("theta", theta)), as_table("x", x)
    theta, x = np.asarray(theta), np.asarray(x)
    labels = np.arange(len(theta)) if groups is None else np.asarray(groups)
    if len(x) != len(theta) or labels.shape != (len(theta),):
        raise ValueError(
            f"theta, x and groups must have one row for each simulation, not shapes "
            f"{theta.shape}, {x.shape} and {labels.shape}"
        )
    require(np.isfinite(theta), "theta holds NaN or infinite values")
    require(np.ptp(theta, axis=0) > 0, "theta has a parameter that never varies")
    return theta, x, labels


def prepare_simulations(
    theta: Values, x: Values, prior: Prior, groups: Values | None, proposal: Any
) -> Simulations:
    """Check the rows against the prior, weight them, and drop those that cannot be used."""
    theta, x, labels = as_rows(theta, x, prior, groups)
    low, high = np.asarray(prior.low), np.asarray(prior.high)
    rounding = 4 * np.finfo(np.float32).eps * abs(theta)
    inside = np.all((theta + rounding >= low) & (theta - rounding <= high), axis=1)
    if proposal is None:
        require(
            inside,
            f"theta lies outside the prior in {np.sum(~inside)} rows: check the order of the "
            "parameters, or give the distribution they were drawn from as proposal",
        )
        weights = np.ones(len(theta))
    else:
        require(inside.any(), "theta lies outside the prior in every row")
        weights = _importance_weights(theta, inside, prior, proposal)
    _compare_with_prior(theta[inside], weights[inside], prior, proposal is not None)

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
    if not all(hasattr(block, "support") for block in blocks):
        raise ValueError(f"proposal must be a NumPyro distribution or a list of them: {proposal!r}")
    shapes = [block.shape() or (1,) for block in blocks]
    if any(len(shape) > 1 for shape in shapes) or np.sum(shapes) != prior.dimensions:
        raise ValueError(f"proposal must describe {prior.dimensions} parameters, not {shapes}")

    log_ratio = np.asarray(prior.log_prob(np.clip(theta, prior.low, prior.high)), float)
    for block, columns in zip(blocks, np.split(theta, np.cumsum(shapes)[:-1], axis=1), strict=True):
        values = jax.device_put(columns.reshape(-1, *block.shape()))
        with jax.numpy_rank_promotion("allow"):
            require(block.support(values), "theta lies outside the proposal")
            log_ratio -= np.reshape(block.log_prob(values), (len(theta), -1)).sum(axis=1)
    require(np.isfinite(log_ratio[inside]), "proposal must have a finite density at every theta")
    return np.exp(np.where(inside, log_ratio - log_ratio[inside].max(), -np.inf))


def _compare_with_prior(
    theta: np.ndarray, weights: np.ndarray, prior: Prior, weighted: bool
) -> None:
    """Warn if the marginals (Kolmogorov's test) or the correlations are not the prior's."""
    # Rows that repeat a set of parameters are one draw.
    distinct, draw = np.unique(theta, axis=0, return_inverse=True)
    shares = np.bincount(draw.ravel(), weights) / weights.sum()
    effective = 1 / np.sum(shares**2)
    if weighted and effective < 0.05 * len(distinct):
        _warn(
            f"proposal is so unlike the prior that {len(distinct)} sets of parameters count "
            f"as {effective:.0f}: simulate nearer to the prior"
        )
    quantiles = to_quantiles(prior, distinct)
    order = np.argsort(quantiles, axis=0)
    gaps = np.cumsum(shares[order], axis=0) - np.take_along_axis(quantiles, order, axis=0)
    centred = np.sqrt(12) * (quantiles - 0.5)
    correlations = np.triu(centred.T @ (centred * shares[:, None]), 1)
    departures = np.maximum(2 * abs(gaps).max(axis=0), abs(correlations).max(axis=0))
    if suspects := np.flatnonzero(departures * np.sqrt(effective) > _SIGNIFICANCE).tolist():
        advice = (
            "even when weighted: proposal must be the distribution that theta was drawn from, "
            "and must cover the prior"
            if weighted
            else "so the posterior will be that under theta's own distribution: give that "
            "distribution as proposal"
        )
        _warn(f"theta does not follow the prior (columns {suspects}), {advice}")
