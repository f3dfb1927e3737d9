"""The part of a likelihood that has a closed form: a Gaussian about a polynomial.

The networks then learn only how the likelihood departs from it, which takes few epochs.
"""

import itertools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import require
from jaxlens.inference.conditioning import extremes, hold
from jaxlens.networks import Standardiser
from jaxlens.networks.data import require_simulations
from jaxlens.networks.ridge import affine, linear_summaries, polynomials, ridge, with_ones

_MOST_TERMS = 36
_SIMULATIONS_PER_FEATURE = 50
#: Residuals of more standard deviations than this are pulled in logarithmically.
_CORE = 8.0


class Baseline(eqx.Module):
    """Turns parameters and data into the condition and the value of a density.

    The value is the whitened difference between the features and a polynomial of the
    parameters. Beyond the simulations' range only the polynomial's linear part goes on.

    Attributes:
        x_scaling: Standardises the data.
        projection: From standardised data, followed by a 1, to whitened features.
        theta_scaling: Standardises the parameters.
        theta_range: The limits of the condition, which is the standardised parameters.
        regression: From the polynomial's terms, followed by a 1, to the features' mean.
        log_jacobian: The log-determinant of the scaling and whitening.
    """

    x_scaling: Standardiser
    projection: np.ndarray | Array
    theta_scaling: Standardiser
    theta_range: np.ndarray | Array
    regression: np.ndarray | Array
    log_jacobian: np.ndarray | Array

    def __call__(self, theta: Array, x: Array) -> tuple[Array, Array, Array]:
        """The value, the condition, and the log-determinant from data to value."""
        # Clipping keeps products finite; infinite data become NaN.
        scaled = jnp.clip(self.x_scaling(x), -1e12, 1e12) + jnp.where(jnp.isfinite(x), 0, jnp.nan)
        condition, mean = hold(self.theta_scaling(theta), self.theta_range), self.mean(theta)
        residual = jnp.subtract(*jnp.broadcast_arrays(affine(scaled, self.projection), mean))
        value, log_det = _pull_in(residual)
        return value, condition, log_det + self.log_jacobian

    @jax.jit
    def mean(self, theta: Array) -> Array:
        """The polynomial: the mean of the whitened features."""
        standard = self.theta_scaling(theta)
        terms = jnp.concatenate([standard, _curved(hold(standard, self.theta_range))], axis=-1)
        return affine(terms, self.regression)


def affordable_features(groups: np.ndarray, dimensions: int) -> int:
    """How many features the training simulations can support; raise if they are too few."""
    simulations = require_simulations("training", groups, 10 + 2 * dimensions)
    return min(32, max(simulations // _SIMULATIONS_PER_FEATURE, 2 * dimensions))


def fit_baseline(
    theta: np.ndarray, x: np.ndarray, groups: np.ndarray, training: np.ndarray, max_features: int
) -> tuple[Baseline, np.ndarray, np.ndarray]:
    """Fit to the `training` rows alone; return also every row's value and condition."""
    x_scaling, theta_scaling = Standardiser.fit(x[training]), Standardiser.fit(theta[training])
    scaled, standard = (
        np.clip((rows.astype(float) - scaling.centre) / scaling.scale, -1e12, 1e12)
        for rows, scaling in [(x, x_scaling), (theta, theta_scaling)]
    )
    if x.shape[1] > max_features:
        projection, features = _summaries(standard, scaled, groups, training, max_features)
        log_scale = 0.0
    else:
        kept = _independent_columns(scaled[training])
        projection, features = np.eye(x.shape[1] + 1)[:, kept], scaled[:, kept]
        log_scale = np.log(np.asarray(x_scaling.scale, float)[kept]).sum()

    design = with_ones(np.hstack([standard, _curved(standard)]))
    linear = [*range(theta.shape[1]), -1]
    regression = np.zeros((design.shape[1], features.shape[1]))
    # Outliers must not steer the fit.
    weights = 1 / (1 + np.mean(np.maximum(abs(scaled[training]) - 3, 0) ** 2, axis=1))
    root_weights = np.sqrt(weights)[:, None]
    regression[linear] = np.linalg.lstsq(
        root_weights * design[training][:, linear], root_weights * features[training]
    )[0]
    # Curvature is added along whitened axes, each with as much as cross-validation allows.
    residuals = (features - design @ regression)[training]
    whitening = _whitening(residuals)
    curvature, left_out = ridge(
        design[training], residuals @ whitening, weights, groups[training], [0]
    )
    errors = (residuals @ whitening - fit for fit in (left_out, design[training] @ curvature))
    optimism = np.divide(
        *(weights @ (_pull_in(error)[0] ** 2).sum(axis=1) + 1e-9 for error in errors)
    )
    regression += curvature @ np.linalg.inv(whitening)
    residuals = features - design @ regression
    # New rows scatter more than fitted ones. Cross-validation has measured that for the
    # curvature; each linear term, and each feature of the covariance, adds 2 / simulations.
    fitted = (len(linear) + features.shape[1]) / len(np.unique(groups[training]))
    residuals[training] *= np.sqrt(max(optimism, 1) * (1 + 2 * fitted))
    whitening = _whitening(residuals[training])

    limits = extremes(standard) + np.outer([-0.1, 0.1], np.ptp(standard, axis=0))
    log_jacobian = np.log(np.diag(whitening)).sum() - log_scale
    projection, limits, regression, log_jacobian, values, conditions = (
        np.asarray(a, x.dtype)
        for a in (
            projection @ whitening,
            limits,
            regression @ whitening,
            log_jacobian,
            _pull_in(residuals @ whitening)[0],
            standard,
        )
    )
    baseline = Baseline(x_scaling, projection, theta_scaling, limits, regression, log_jacobian)
    return baseline, values, conditions


def _curved(standard: Any) -> Any:
    """The quadratic and cubic monomials, or as many of those degrees as are affordable."""
    size = standard.shape[-1]
    terms = [
        (*factors, size)[:3]
        for degree in (2, 3)
        if math.comb(size + degree, degree) <= _MOST_TERMS
        for factors in itertools.combinations_with_replacement(range(size), degree)
    ]
    # Picking the factors by products compiles much faster than slicing them out.
    picks = np.eye(size + 1, dtype=standard.dtype)[:, np.array(terms, int).reshape(-1, 3).T]
    if isinstance(standard, np.ndarray):
        return np.tensordot(with_ones(standard), picks, 1).prod(axis=1)
    first, second, third = jnp.split(affine(standard, picks.reshape(size + 1, -1)), 3, axis=-1)
    return first * second * third


def _pull_in(residuals: Any) -> tuple[Any, Any]:
    """Shrink outliers, so that they neither wreck training nor overflow; and the log slope."""
    xp = np if isinstance(residuals, np.ndarray) else jnp
    core = xp.clip(residuals, -_CORE, _CORE)
    log_excess = xp.log1p(abs(residuals - core))
    return core + xp.sign(residuals) * log_excess, -log_excess.sum(axis=-1)


def _whitening(residuals: np.ndarray) -> np.ndarray:
    """An upper triangular matrix that gives rows unit covariance, if outliers are set aside."""
    scaling = Standardiser.fit(residuals)
    # A row is shrunk as a whole, which keeps the relations among its features.
    remoteness = np.max(abs(residuals - scaling.centre) / scaling.scale, axis=1, keepdims=True)
    shrunk = residuals / np.maximum(remoteness / _CORE, 1)
    covariance = shrunk.T @ shrunk / len(shrunk) + 1e-11 * np.eye(shrunk.shape[1])
    return np.linalg.inv(np.linalg.cholesky(covariance)).T


def _independent_columns(scaled: np.ndarray) -> np.ndarray:
    """The features that are neither constant nor linear in those before them."""
    require(len(scaled) > 2 * scaled.shape[1], "x needs more than two training rows per feature")
    novelty = abs(np.diag(np.linalg.qr(scaled - scaled.mean(axis=0), mode="r")))
    kept = np.flatnonzero(novelty > 1e-5 * np.sqrt(len(scaled)))
    require(kept.size > 0, "x never varies")
    return kept


def _summaries(
    standard: np.ndarray, scaled: np.ndarray, groups: np.ndarray, training: np.ndarray, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """A projection of wide data, and each row's summaries from a fit that did not see it.

    They are the ridge predictions of those functions of the parameters of which the data
    explain at least 2%, and more than chance would.
    """
    targets = polynomials(standard[training])
    projection, summaries = (
        a[:, : targets.shape[1]] for a in linear_summaries(scaled, targets, groups, training)
    )
    explained = summaries[training].T @ targets / len(targets)
    shares, axes = np.linalg.eigh((explained + explained.T) / 2)
    least = max(0.02, targets.shape[1] / len(np.unique(groups[training])))
    axes = axes[:, ::-1][:, : np.clip(np.sum(shares > least), 1, most)]
    return projection @ axes, summaries @ axes
