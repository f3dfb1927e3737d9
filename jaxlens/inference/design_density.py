"""The distribution that an existing suite of simulations follows, as a prior."""

import math
from typing import NamedTuple

import numpy as np

from jaxlens._arrays import Values, as_floating, require
from jaxlens.inference.calibration import finite_table, standard_error
from jaxlens.inference.design import unlike_prior
from jaxlens.inference.prior import Prior
from jaxlens.inference.prior_mixture import PriorMixture
from jaxlens.inference.region import whiten
from jaxlens.networks.data import number_simulations

_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_FOLDS = 5
_FEWEST_POINTS, _MOST_POINTS = 20, 20_000
#: No further fold is tested once this many independent points have been.
_ENOUGH_TESTED = 1500
_STEPS = 80
#: The standard errors by which the points may depart from their density: well within what
#: `fit_npe` allows, so that subsets of them pass too.
_MISFIT = 3.5


class _Gaussians(NamedTuple):
    """A mixture being fitted. The first component is the standard normal, and stays so."""

    shares: np.ndarray
    centres: np.ndarray
    covariances: np.ndarray


def design_prior(
    theta: Values,
    groups: Values | None = None,
    *,
    low: Values | None = None,
    high: Values | None = None,
) -> Prior:
    """Fit a smooth density to the parameters of simulations that no one drew from a prior.

    `fit_npe` learns the posterior under the distribution of its simulations, and only that
    posterior covers on held-out ones. Use the result as `prior`, as the `proposal` for a prior
    of your own, or as the `design` of `validate`. It says where a suite has runs, and is no
    belief about the Universe. Fit it to all the runs, held-out ones included, so that its box
    holds them. It sees no data, so nothing leaks.

    The density is a uniform one plus up to 32 Gaussians in the stretched box. Cross-validation
    chooses their number, which is zero unless they gain two standard errors. More are added
    while the points' marginals or correlations depart from it. Steps within the box
    are smoothed over a few spacings of the points. The fit is deterministic.

    Args:
        theta: (row, parameter). Repeated rows count once, here and in `fit_npe` with the
            result. For parameters that have known priors, leave them out and give `fit_npe` a
            list such as `[design_prior(cosmologies), Uniform(-3, 3)]`.
        groups: The simulation behind each row. It matters only if rows of one simulation
            differ in some parameters.
        low: The lower edges, (parameter,). By default they lie one mean spacing below the
            least values.
        high: Likewise, the upper edges.

    Raises:
        ValueError: There are under 20 distinct points, or no density describes them.

    Example:
        >>> theta = np.random.default_rng(0).uniform(0, 2, (100, 2))
        >>> prior = design_prior(theta, low=[0, 0], high=[2, 2])
        >>> round(float(np.exp(prior.log_prob([0.5, 1.0]))), 3)
        0.25
    """
    from scipy.special import ndtri

    points, labels = _distinct(finite_table("theta", theta), groups)
    count, size = labels.max() + 1, points.shape[1]
    least = max(_FEWEST_POINTS, 4 * size)
    require(
        count >= least,
        f"design_prior needs at least {least} runs with distinct groups and theta, not {count}",
    )
    require(np.ptp(points, axis=0) > 0, "theta has a parameter that never varies")
    whiten(points)
    low, high = _box(points, count, low, high)

    # A point on an edge would be stretched to infinity.
    stretched = ndtri(np.clip((points - low) / (high - low), 0.1 / count, 1 - 0.1 / count))
    used = np.random.default_rng(0).permutation(len(points))[:_MOST_POINTS]
    terms, weight = _terms(stretched[used]), min(count / len(used), 1)
    least = _best_size(terms, np.unique(labels[used], return_inverse=True)[1], weight)

    flat = (low + high) / 2, np.zeros((size, size)), np.array(-np.log(high - low).sum())
    fit, shares = _uniform(size), np.full(len(points), 1 / len(points))
    for components in 0, *_SIZES:
        fit = _improve(_split(fit, components), terms, weight) if components else fit
        prior = Prior(low, high, *flat, PriorMixture.of(*fit))
        if components >= least and not unlike_prior(points, shares, prior, labels, _MISFIT):
            return prior
    suspects = unlike_prior(points, shares, prior, labels)
    require(
        not suspects,
        f"no smooth density describes theta (columns {suspects}), as when many runs share one "
        "value: leave out those parameters or those runs",
    )
    return prior


def _distinct(theta: np.ndarray, groups: Values | None) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, and labels that join those linked through any simulation."""
    from scipy.sparse import coo_matrix
    from scipy.sparse.csgraph import connected_components

    points, index = np.unique(theta, axis=0, return_inverse=True)
    links = index.ravel(), len(points) + number_simulations(groups, theta)
    graph = coo_matrix((np.ones(len(theta)), links), shape=(links[1].max() + 1,) * 2)
    return points.astype(float), connected_components(graph, directed=False)[1][: len(points)]


def _box(
    points: np.ndarray, count: np.integer, low: Values | None, high: Values | None
) -> tuple[np.ndarray, np.ndarray]:
    """The given edges, or else the unbiased estimates of those of a uniform distribution."""
    margin, edges = np.ptp(points, axis=0) / (count - 1), []
    for name, given, sign in ("low", low, -1), ("high", high, 1):
        extreme = sign * (sign * points).max(axis=0)
        edge = np.atleast_1d(as_floating(name, extreme + sign * margin if given is None else given))
        require(
            edge.shape == margin.shape and np.isfinite(edge).all(),
            f"{name} must hold {len(margin)} finite edges, one for each parameter, not {given}",
        )
        require(
            sign * (edge - extreme.astype(edge.dtype)) >= 0,
            f"theta reaches {extreme}, beyond {name}={edge}: leave those runs out, or move it",
        )
        edges.append(edge.astype(float))
    return edges[0], edges[1]


def _uniform(size: int) -> _Gaussians:
    return _Gaussians(np.ones(1), np.zeros((1, size)), np.eye(size)[None])


def _best_size(terms: np.ndarray, labels: np.ndarray, weight: float) -> int:
    """The number of Gaussians that gives held-out simulations the highest density."""
    count = labels.max() + 1
    folds = np.random.default_rng(1).permutation(count)[labels] % _FOLDS
    tests = [folds == k for k in range(min(_FOLDS, -(-_ENOUGH_TESTED * _FOLDS // count)))]
    tested = np.concatenate([labels[test] for test in tests])

    def held_out(fits: list[_Gaussians]) -> np.ndarray:
        pairs = zip(fits, tests, strict=True)
        return np.concatenate([_assign(fit, terms[:, test])[1] for fit, test in pairs])

    fits = [_uniform(math.isqrt(len(terms)) - 1)] * len(tests)
    flat, gains = held_out(fits), []
    for components in _SIZES:
        pairs = zip(fits, tests, strict=True)
        fits = [_improve(_split(fit, components), terms[:, ~test], weight) for fit, test in pairs]
        gains.append(held_out(fits) - flat)
        best = int(np.argmax(np.mean(gains, axis=1)))
        if len(gains) - best > 3:
            break
    error = standard_error(gains[best], np.unique(tested, return_inverse=True)[1])
    return _SIZES[best] if gains[best].mean() > 2 * error else 0


def _terms(points: np.ndarray) -> np.ndarray:
    """The products of pairs among 1 and the parameters, (term, point).

    A log Gaussian is linear in them, and their sums are its sufficient statistics.
    """
    rows = np.vstack([np.ones(len(points)), points.T])
    return (rows[:, None] * rows).reshape(-1, len(points))


def _assign(fit: _Gaussians, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The part of each point that each component explains, and its log density plus a constant."""
    whitenings = np.linalg.inv(np.linalg.cholesky(fit.covariances))
    affine = np.concatenate([-whitenings @ fit.centres[..., None], whitenings], axis=2)
    forms = -(affine.mT @ affine).reshape(len(affine), -1) / 2
    forms[:, 0] += np.log(fit.shares) + np.linalg.slogdet(whitenings)[1]
    parts = forms @ terms
    highest = parts.max(axis=0)
    parts = np.exp(np.maximum(parts - highest, -50))
    totals = parts.sum(axis=0)
    return parts / totals, highest + np.log(totals)


def _split(fit: _Gaussians, components: int) -> _Gaussians:
    """Halve the heaviest Gaussians along their longest axes, until there are that many."""
    shares, centres, covariances = map(list, fit)
    while len(shares) <= components:
        k = 0 if len(shares) == 1 else 1 + int(np.argmax(shares[1:]))
        variances, axes = np.linalg.eigh(covariances[k])
        step = 0.7 * np.sqrt(variances[-1]) * axes[:, -1] * (k > 0)
        shares[k] = shares[k] / 2
        shares.append(shares[k])
        centres.append(centres[k] + step)
        covariances.append(covariances[k] - np.outer(step, step) if k else covariances[k] / 2)
        if k:
            centres[k], covariances[k] = centres[k] - step, covariances[-1]
    return _Gaussians(*map(np.array, (shares, centres, covariances)))


def _improve(fit: _Gaussians, terms: np.ndarray, weight: float) -> _Gaussians:
    """Expectation-maximisation, where each point counts as `weight` independent ones."""
    size, previous = fit.centres.shape[1], -np.inf
    # This keeps a Gaussian from collapsing onto a few points.
    guess = np.diag(terms[1 : size + 1].var(axis=1)) / (len(fit.shares) - 1) ** (2 / size)
    for _ in range(_STEPS):
        parts, log_density = _assign(fit, terms)
        if abs(log_density.mean() - previous) < 1e-5:
            break
        previous = log_density.mean()
        sums = weight * (parts @ terms.T).reshape(-1, size + 1, size + 1)
        counts = sums[:, :1, :1]
        centres = sums[:, 1:, :1] / counts
        scatter = sums[:, 1:, 1:] - counts * centres * centres.mT
        variances, axes = np.linalg.eigh((scatter + size * guess) / (counts + size))
        # Any wider than the standard normal would soar at the edges of the box.
        covariances = axes * np.minimum(variances, 1)[:, None] @ axes.mT
        centres[0], covariances[0] = 0, np.eye(size)
        shares = counts.ravel() + 0.5
        fit = _Gaussians(shares / shares.sum(), centres[..., 0], covariances)
    return fit
