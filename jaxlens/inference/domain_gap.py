"""How a few accurate simulations differ from many cheap mocks, and mocks corrected for it.

Everything here describes the data given the parameters, so it does not matter how the accurate
runs are distributed. It works on the host, in float64.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from jaxlens.inference.design import Simulations
from jaxlens.networks import Standardiser

#: The mocks' mean is a polynomial of at most this degree, with this many rows for each term.
_DEGREE, _ROWS_PER_TERM = 5, 50
#: A priori, each degree of a polynomial in the gap is smaller than the last by this factor.
_DECAY = 0.3
#: The candidates for the variance of the gap's slopes, over that of a run's noise.
_RATIOS = 10.0 ** np.arange(-3, 4.1, 0.5)
#: Along an informative axis, the variance of the mocks' mean exceeds this share of the noise.
_LEAST_SIGNAL = 0.1
#: The runs supply half the scatter once there are this many, with this many rows for a feature.
_HALF_RUNS, _HALF_ROWS = 16, 4


class Residuals(NamedTuple):
    """The rows of the mocks, followed by those of the runs, about the mocks' mean.

    Attributes:
        mean: The mocks' mean at each row's parameters, (row, feature).
        scale: Their scatter there, likewise.
        white: The rest, along axes in which the mocks have unit covariance.
        axes: From those axes to the features, in units of `scale`.
        informative: Whether the parameters move the mocks along each axis.
        design: The functions of the parameters in which the gap is linear, (row, term).
    """

    mean: np.ndarray
    scale: np.ndarray
    white: np.ndarray
    axes: np.ndarray
    informative: np.ndarray
    design: np.ndarray


def about_mocks(mocks: Simulations, theta: np.ndarray, x: np.ndarray) -> Residuals:
    """Fit the mean and the scatter of the mocks as functions of the parameters."""
    rows, scaling = len(mocks.x), Standardiser.fit(mocks.x)
    scaled = (np.vstack([mocks.x, x]).astype(float) - scaling.centre) / scaling.scale
    terms, degrees = _monomials(np.vstack([mocks.theta, theta]).astype(float), rows)

    def regress(columns: np.ndarray, values: np.ndarray) -> np.ndarray:
        return columns @ np.linalg.lstsq(columns[:rows], values[:rows])[0]

    mean = regress(terms, scaled)
    size = abs(scaled - mean)
    scale = size[:rows].mean(axis=0)
    for _ in range(4):  # The last estimate keeps the logarithm of a small residual finite.
        scale = np.exp(regress(terms[:, degrees <= 2], np.log(size + scale / 4 + 1e-6)))
    offsets = (scaled - mean) / scale
    variances, axes = np.linalg.eigh(offsets[:rows].T @ offsets[:rows] / rows)
    whitening = axes / np.sqrt(abs(variances) + 1e-6)

    signal = mean / scale @ whitening
    signal -= signal[:rows].mean(axis=0)
    strengths, turn = np.linalg.eigh(signal[:rows].T @ signal[:rows] / rows)
    whitening = whitening @ turn
    design = np.hstack([signal / math.sqrt(strengths.sum() + 1e-6), terms * _DECAY**degrees])
    return Residuals(
        np.asarray(scaling.centre + scaling.scale * mean),
        scaling.scale * scale,
        offsets @ whitening,
        np.linalg.inv(whitening),
        strengths > _LEAST_SIGNAL,
        design,
    )


def corrected_mocks(
    rng: np.random.Generator, residuals: Residuals, labels: np.ndarray, used: np.ndarray
) -> np.ndarray:
    """The mocks' data, made to resemble the runs.

    Each row is moved by the gap at its parameters, and by a draw of that gap's error. Part of
    its scatter is replaced by that of a random row of the runs: more, the more runs there are.

    Args:
        rng: Draws the errors and the rows.
        residuals: The result of `about_mocks`.
        labels: The run behind each of its last rows.
        used: Which of those rows to learn from.
    """
    rows = len(residuals.white) - len(labels)
    white, design = (values[rows:][used] for values in (residuals.white, residuals.design))
    members = np.unique(labels[used])[:, None] == labels[used]
    average = members / members.sum(axis=1, keepdims=True)
    wanted = np.vstack([residuals.design[:rows], design])
    gap, variance = _regress(average @ design, average @ white, residuals.informative, wanted)
    donors = rng.choice(len(white), rows, p=average.mean(axis=0))
    share = min(
        len(members) / (len(members) + _HALF_RUNS),
        len(white) / (len(white) + _HALF_ROWS * white.shape[1]),
    )
    moved = (
        rng.normal(gap[:rows], np.sqrt(variance[:rows]))
        + math.sqrt(1 - share) * residuals.white[:rows]
        + math.sqrt(share) * (white - gap[rows:])[donors]
    )
    return residuals.mean[:rows] + residuals.scale[:rows] * (moved @ residuals.axes)


def _monomials(theta: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Products of the standardised parameters, as many as `rows` can fit, and their degrees."""
    unit, dimensions = (theta - theta[:rows].mean(0)) / theta[:rows].std(0), theta.shape[1]
    factors = [
        list(chosen)
        for degree in range(_DEGREE + 1)
        if degree <= 1 or _ROWS_PER_TERM * math.comb(dimensions + degree, degree) <= rows
        for chosen in itertools.combinations_with_replacement(range(dimensions), degree)
    ]
    terms = np.column_stack([unit[:, chosen].prod(axis=1) for chosen in factors])
    return terms, np.array([len(chosen) for chosen in factors])


def _regress(
    design: np.ndarray, targets: np.ndarray, informative: np.ndarray, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Bayesian ridge regression: the mean and variance of each target at the `wanted` rows.

    Each target has its own unknown noise, and one of `_RATIOS`. How common each ratio is, is
    learnt from all the targets. Otherwise the many that have no slope would each keep a little
    of their noise, and together those would pass for information on the parameters. A slope
    that is missed in an `informative` target is a bias, so those are presumed to have one.
    """
    runs, centre, level = len(design), design.mean(axis=0), targets.mean(axis=0)
    design, wanted, targets = design - centre, wanted - centre, targets - level
    strengths, axes = np.linalg.eigh(design.T @ design)
    spread = 1 / (abs(strengths) + 1 / _RATIOS[:, None])
    products, wanted = (design @ axes).T @ targets, wanted @ axes
    misfit = np.maximum(np.sum(targets**2, axis=0) - spread @ products**2, 1e-30)
    evidence = np.log(spread / _RATIOS[:, None]).sum(axis=1)[:, None] - (runs - 1) * np.log(misfit)
    evidence = np.exp(np.maximum(evidence - evidence.max(axis=0), -1000) / 2)

    counts = np.ones((len(_RATIOS), 1))
    for _ in range(100):
        weights = evidence * np.where(informative, _RATIOS[:, None] >= 1, counts)
        weights /= weights.sum(axis=0)
        counts = weights[:, ~informative].sum(axis=1, keepdims=True) + 2 / len(_RATIOS)
    noise = weights * misfit / (runs - 3)
    mean = level + wanted @ (spread.T @ weights * products)
    return mean, noise.sum(axis=0) / runs + wanted**2 @ (spread.T @ noise)
