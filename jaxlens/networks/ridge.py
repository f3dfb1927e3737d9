"""Linear summaries of wide data, by cross-validated ridge regression.

Given hundreds of noisy numbers and a few thousand rows, a network memorises the noise
before it finds the signal. Ridge regression finds the signal's directions at once.
"""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

_FOLDS = 10
_MOST_TERMS = 24
_PENALTIES = 10.0 ** np.arange(-8, 3, 0.5)
#: The best linear predictor spends noise on straightening the response, which a network can do
#: for free. So wide data are also summarised with at least these penalties.
_FLOORS = [0, 1e-3, 1e-1]


def linear_summaries(
    scaled: np.ndarray, targets: np.ndarray, groups: np.ndarray, training: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Predict `targets`, which are given for the `training` rows, from standardised data.

    Returns:
        The matrix for `affine`, and every row's summaries, of which the first are the best
        predictions. Those of a training row come from a fit that left its simulation out.
    """
    design = with_ones(scaled)
    # Rows of large amplitude are usually the noisy ones, and outliers must not steer the fit.
    weights = 1 / (1 + np.mean(scaled[training] ** 2, axis=1))
    floors = _FLOORS[: summaries_per_target(scaled.shape[1], targets.shape[1])]
    projection, left_out = ridge(design[training], targets, weights, groups[training], floors)
    summaries = design @ projection
    summaries[training] = left_out
    return projection, summaries


def summaries_per_target(features: int, targets: int) -> int:
    """How many summaries `linear_summaries` makes for each target."""
    return len(_FLOORS) if features > targets * len(_FLOORS) else 1


def tame(values: Any) -> Any:
    """Leave [-3, 3] alone, and grow logarithmically beyond."""
    xp = np if isinstance(values, np.ndarray) else jnp
    core = xp.clip(values, -3, 3)
    return core + xp.arcsinh(values - core)


def affine(inputs: Array, matrix: np.ndarray | Array) -> Array:
    """The product with a matrix whose last row is the intercept."""
    product = jnp.matmul(inputs, matrix[:-1], precision="highest")
    return product + jax.lax.broadcast_to_rank(matrix[-1], product.ndim)


def with_ones(columns: np.ndarray) -> np.ndarray:
    """Append the constant column."""
    return np.column_stack([columns, np.ones(len(columns))])


def polynomials(stretched: np.ndarray) -> np.ndarray:
    """Uncorrelated, unit-variance polynomials of the parameters' quantiles, up to cubic."""
    from scipy.special import erf

    rows, dimensions = stretched.shape
    u = erf((stretched - stretched.mean(axis=0)) / stretched.std(axis=0) / math.sqrt(2))
    degrees = [k for k in (2, 3) if math.comb(dimensions + k, k) <= min(_MOST_TERMS, rows)]
    terms = [
        u[:, list(factors)].prod(axis=1)
        for degree in (0, 1, *degrees)
        for factors in itertools.combinations_with_replacement(range(dimensions), degree)
    ]
    return np.linalg.qr(np.column_stack(terms))[0][:, 1:] * math.sqrt(rows)


def ridge(
    design: np.ndarray, targets: np.ndarray, weights: np.ndarray, groups: np.ndarray, floors: list
) -> tuple[np.ndarray, np.ndarray]:
    """Weighted ridge regression, with each target's penalty chosen by cross-validation.

    The last column of `design` is the constant, which is not penalised. Each of the
    `floors` on the penalty gives another block of outputs.

    Returns:
        The coefficients, and each row's prediction by the fit without its fold.
    """
    folds = np.unique(groups, return_inverse=True)[1] % _FOLDS
    both = np.column_stack([design, targets]) * np.sqrt(weights / weights.sum())[:, None]
    size = design.shape[1] - 1

    def solve(products: np.ndarray) -> np.ndarray:
        """Coefficients of shape (penalty, column, target)."""
        means = products[size] / products[size, size]
        centred = products - np.outer(means, products[size])
        variances, axes = np.linalg.eigh(centred[:size, :size])
        shrunk = 1 / (np.maximum(variances, 0) + _PENALTIES[:, None])
        slopes = axes @ (shrunk[:, :, None] * (axes.T @ centred[:size, size + 1 :]))
        return np.concatenate(
            [slopes, (means[size + 1 :] - means[:size] @ slopes)[:, None]], axis=1
        )

    products = both.T @ both
    predictions = np.empty((len(_PENALTIES), *targets.shape))
    for fold in np.unique(folds):
        part = both[folds == fold]
        coefficients = solve(products - part.T @ part)
        predictions[:, folds == fold] = design[folds == fold] @ coefficients
    errors = weights @ (predictions - targets) ** 2
    best = np.maximum.outer(np.searchsorted(_PENALTIES, floors), errors.argmin(axis=0)).ravel()
    target = np.tile(np.arange(targets.shape[1]), len(floors))
    return solve(products)[best, :, target].T, predictions[best, :, target].T
