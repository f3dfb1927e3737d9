"""The part of a posterior that has a closed form: linear summaries and a linear-Gaussian fit.

Given hundreds of noisy numbers and a few thousand rows, a network memorises the noise
before it finds the signal. Ridge regression finds the signal's directions at once.
"""

import itertools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens.networks import Standardiser

_FOLDS = 10
_MOST_TERMS = 24
_PENALTIES = 10.0 ** np.arange(-8, 3, 0.5)
#: The best linear predictor spends noise on straightening the response, which a network can do
#: for free. So wide data are also summarised with at least these penalties.
_FLOORS = [0, 1e-3, 1e-1]


class Conditioning(eqx.Module):
    """Turns data into the condition of a flow, and sets the units of the flow's values.

    The flow models `root^-1 (stretched theta - mean)`, where `mean` is linear in the
    summaries. Conditions are held within the range that the flow was trained on.

    Attributes:
        scaling: Standardises the data.
        projection: From standardised data, followed by a 1, to the summaries.
        condition_range: The limits of the condition, which is the summaries followed by
            the data. Limits of zero hide a feature from the flow.
        regression: From the summaries, followed by a 1, to the mean.
        mean_range: The limits of the mean. They keep a remote observation from pressing
            a bounded parameter closer to its edge than floating point resolves.
        root: The Cholesky factor of the covariance about the mean.
    """

    scaling: Standardiser
    projection: np.ndarray | Array
    condition_range: np.ndarray | Array
    regression: np.ndarray | Array
    mean_range: np.ndarray | Array
    root: np.ndarray | Array

    def __call__(self, x: Array) -> tuple[Array, Array]:
        """The condition and the mean for data of shape (..., feature)."""
        # Clipping keeps the product finite; nothing so remote is a meaningful observation.
        scaled = jnp.clip(self.scaling(x), -1e12, 1e12)
        summaries = _tame(_affine(scaled, self.projection))
        condition = jnp.concatenate([summaries, _tame(scaled)], axis=-1)
        mean = _affine(summaries, self.regression)
        return _hold(condition, self.condition_range), _hold(mean, self.mean_range)


def fit_conditioning(
    stretched: np.ndarray,
    bounded: np.ndarray,
    x: np.ndarray,
    groups: np.ndarray,
    training: np.ndarray,
) -> tuple[Conditioning, np.ndarray, np.ndarray]:
    """Fit to the `training` rows alone; return also every row's flow value and condition.

    The summaries are ridge predictions of polynomials of the parameters. Those of a
    training row come from a fit that left its simulation out. Otherwise they would be
    better than any observation's, and the flow would learn to be overconfident.
    """
    stretched = stretched.astype(float)
    scaling = Standardiser.fit(x[training])
    scaled = np.clip((x.astype(float) - scaling.centre) / scaling.scale, -1e12, 1e12)
    design = _with_ones(scaled)
    # Rows of large amplitude are usually the noisy ones, and outliers must not steer the fit.
    weights = 1 / (1 + np.mean(scaled[training] ** 2, axis=1))
    folds = np.unique(groups[training], return_inverse=True)[1] % _FOLDS
    targets = _polynomials(stretched[training])
    floors = _FLOORS if x.shape[1] > targets.shape[1] * len(_FLOORS) else _FLOORS[:1]
    projection, left_out = _ridge(design[training], targets, weights, folds, floors)
    summaries = design @ projection
    summaries[training] = left_out
    summaries = _tame(summaries)

    design = _with_ones(summaries)
    regression, _ = _ridge(
        design[training], stretched[training], np.ones(len(training)), folds, [0]
    )
    means = design @ regression
    residuals = stretched - means
    covariance = np.atleast_2d(np.cov(residuals[training].T))
    root = np.linalg.cholesky(covariance + 1e-10 * np.diag(stretched.var(axis=0)))
    values = np.linalg.solve(root, residuals.T).T
    conditions = np.concatenate([summaries, _tame(scaled)], axis=1)
    mean_range = np.where(bounded, extremes(means), [[-np.inf], [np.inf]])
    fields = projection, extremes(conditions), regression, mean_range, root
    conditioning = Conditioning(scaling, *(field.astype(x.dtype) for field in fields))
    return conditioning, values.astype(x.dtype), conditions.astype(x.dtype)


def extremes(rows: np.ndarray) -> np.ndarray:
    """The least and the greatest value of each column."""
    return np.stack([rows.min(axis=0), rows.max(axis=0)])


def _hold(values: Array, limits: np.ndarray | Array) -> Array:
    return jnp.clip(*jnp.broadcast_arrays(values, limits[0], limits[1]))


def _tame(values: Any) -> Any:
    """Leave [-3, 3] alone, and grow logarithmically beyond."""
    xp = np if isinstance(values, np.ndarray) else jnp
    core = xp.clip(values, -3, 3)
    return core + xp.arcsinh(values - core)


def _affine(inputs: Array, matrix: np.ndarray | Array) -> Array:
    product = jnp.matmul(inputs, matrix[:-1], precision="highest")
    return product + jax.lax.broadcast_to_rank(matrix[-1], product.ndim)


def _with_ones(columns: np.ndarray) -> np.ndarray:
    return np.column_stack([columns, np.ones(len(columns))])


def _polynomials(stretched: np.ndarray) -> np.ndarray:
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


def _ridge(
    design: np.ndarray, targets: np.ndarray, weights: np.ndarray, folds: np.ndarray, floors: list
) -> tuple[np.ndarray, np.ndarray]:
    """Weighted ridge regression, with each target's penalty chosen by cross-validation.

    The last column of `design` is the constant, which is not penalised. Each of the
    `floors` on the penalty gives another block of outputs.

    Returns:
        The coefficients, and each row's prediction by the fit without its fold.
    """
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
