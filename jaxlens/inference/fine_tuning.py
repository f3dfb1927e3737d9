"""Pre-training on cheap mocks, then fine-tuning on a few N-body runs."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values, require
from jaxlens.inference.calibration import finite_table, standard_error
from jaxlens.inference.design import Simulations, prepare_simulations
from jaxlens.inference.domain_gap import about_mocks, corrected_mocks
from jaxlens.inference.npe import fit_posterior
from jaxlens.inference.posterior import NeuralPosterior, to_noise
from jaxlens.inference.prior import to_quantiles, unbound
from jaxlens.networks.data import host_rng, number_simulations

_FEWEST_RUNS = 8
_FOLDS = 4
#: Along every direction, the runs must spread at least this share as far as the prior.
_LEAST_SPREAD = 0.2
#: The mocks nearest to a run that show how far from the posterior its truth should lie.
_NEIGHBOURS = 200
_TRAINING = {"max_epochs": 16, "learning_rate": 3e-3, "schedule": "cosine", "average_epochs": 1}


def fine_tune_npe(
    key: Array,
    posterior: NeuralPosterior,
    theta: Values,
    x: Values,
    groups: Values | None,
    mock_theta: Values,
    mock_x: Values,
    *,
    mock_groups: Values | None = None,
    mock_proposal: Any = None,
    **training: Any,
) -> NeuralPosterior:
    """Adapt a posterior that was trained on cheap mocks to a few accurate runs.

    The aim is that of Saoulis et al., "Transfer learning for multifidelity simulation-based
    inference in cosmology" (arXiv:2505.21215). A flow would memorise a few cosmologies, so it
    is never trained on the runs themselves:

    1. The gap between the runs and the mocks' mean at the same parameters is fitted by Bayesian
       linear regression, with each run as one point.
    2. The mocks are moved by that gap and by draws of its error, which grows away from the
       runs. They also take on part of the runs' scatter.
    3. The linear summaries are fitted to these mocks, and a copy of the flow is trained further.
    4. All that is cross-validated in four folds of runs. The pre-trained posterior is kept
       unless the fine-tuned one beats it on the held-out runs by a standard error, and still
       beats it once widened. The result is widened as far as they ask, plus a standard error.

    The data may be any summary, such as fixed statistics or a frozen compressor's features.
    Coverage holds on average over sets of runs. With eight, the 68% region of one set has
    covered as little as 50%, and with 32 as little as 61%. It rests on the gap being smooth,
    so spread the runs over the prior.

    Args:
        key: Decides the folds, the corrected mocks and the training.
        posterior: The result of `fit_npe` on the mocks. It is left unchanged.
        theta: The parameters of each row of the runs, (row, parameter). They must lie within
            the prior, but need not follow it.
        x: Their data, (row, feature), such as sky patches with fresh noise.
        groups: The run behind each row; None makes rows with equal `theta` one run. Runs that
            share their initial phases or their parameters are not independent: give them one
            label. At least 8 are needed, and twice one more than the number of parameters.
        mock_theta: The parameters of the mocks, as for `fit_npe`. Those that trained
            `posterior` will do.
        mock_x: Their data. No compressor may have been trained on them.
        mock_groups: Their `groups`, as for `fit_npe`.
        mock_proposal: Their `proposal`, as for `fit_npe`.
        **training: Options of `jaxlens.networks.train`, for each of the five trainings.

    Returns:
        A posterior for data like the runs'. If fine-tuning did not help, it is `posterior`
        but for its `widening`. Check it on further runs with `calibrate`.

    Raises:
        ValueError: There are too few runs, or they cover too little of the prior.
    """
    theta, x, labels = _as_runs(posterior, theta, x, groups)
    mocks = _as_mocks(posterior, mock_theta, mock_x, mock_groups, mock_proposal)
    residuals, rng = about_mocks(mocks, theta, x), host_rng(key)
    start = posterior.flow, np.asarray(_condition(posterior.conditioning, mocks.x)[0])

    def tune(used: np.ndarray) -> tuple[NeuralPosterior, Simulations]:
        moved = corrected_mocks(rng, residuals, labels, used).astype(mocks.x.dtype)
        rows, options = mocks._replace(x=moved), _TRAINING | training
        return fit_posterior(key, rows, posterior.prior, 0.1, None, options, start), rows

    folds, held_out = rng.permutation(labels.max() + 1)[labels] % _FOLDS, np.empty((3, len(x)))
    for fold in range(_FOLDS):
        held_out[:, folds == fold] = _test(*tune(folds != fold), theta, x)[:, folds == fold]
    before, after = (
        np.stack([np.bincount(labels, row) / np.bincount(labels) for row in rows])
        for rows in (_test(posterior, mocks, theta, x), held_out)
    )
    factor, dimensions = _widening(before), theta.shape[1]
    tuned = _score(after, _widening(after), dimensions)
    gains = tuned - _score(before, 1.0, dimensions)
    if gains.mean() > _error(gains) and tuned.mean() > _score(before, factor, dimensions).mean():
        posterior, factor = tune(np.ones(len(x), bool))[0], _widening(after)
    widening = np.asarray(posterior.widening)
    return replace(posterior, widening=np.asarray(widening * factor, widening.dtype))


def _require_features(name: str, x: Values, posterior: NeuralPosterior) -> None:
    """Refuse data with other features than the posterior's."""
    shape, features = np.shape(x), posterior.x_range.shape[-1]
    require(
        (shape[1:] or (1,)) == (features,),
        f"{name} must have the posterior's {features} features, (row, {features}), not {shape}",
    )


def _as_mocks(
    posterior: NeuralPosterior, theta: Values, x: Values, groups: Values | None, proposal: Any
) -> Simulations:
    """The checks of `fit_npe`, with errors that say which rows are meant."""
    _require_features("mock_x", x, posterior)
    try:
        mocks = prepare_simulations(theta, x, posterior.prior, groups, proposal)
    except ValueError as error:
        raise ValueError(f"among the mocks, {error}") from error
    least = max(200, 2 * mocks.x.shape[1])
    require(len(mocks.x) >= least, f"mock_x needs at least {least} rows, not {len(mocks.x)}")
    return mocks


def _as_runs(
    posterior: NeuralPosterior, theta: Values, x: Values, groups: Values | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Parameters, data and labels of runs that are many and varied enough."""
    prior = posterior.prior
    theta, x = prior.as_parameters(finite_table("theta", theta)), finite_table("x", x)
    _require_features("x", x, posterior)
    require(len(x) == len(theta), f"theta has {len(theta)} rows, but x has {len(x)}")
    outside = np.isinf(np.asarray(prior.log_prob(theta)))
    require(~outside, f"theta lies outside the prior in {outside.sum()} rows: leave those runs out")
    labels, distinct = number_simulations(groups, theta), np.unique(theta, axis=0)
    runs, least = min(labels.max() + 1, len(distinct)), max(_FEWEST_RUNS, 2 * theta.shape[1] + 2)
    require(
        runs >= least,
        f"fine-tuning needs at least {least} runs with distinct groups and theta, not {runs}. "
        "Test the pre-trained posterior on them with calibrate and assess_typicality instead",
    )
    require(
        len(np.unique(np.column_stack([theta, labels]), axis=0)) == len(distinct),
        "groups splits rows of equal theta, which would leak between folds: give them one label",
    )
    variances = np.linalg.eigvalsh(np.atleast_2d(np.cov(to_quantiles(prior, distinct).T)))
    spread = math.sqrt(12 * abs(variances[0]))
    require(
        spread >= _LEAST_SPREAD,
        f"along one direction theta spreads only {spread:.0%} as far as the prior, so the runs "
        "say nothing of the rest of it: add runs there, or narrow the prior",
    )
    return theta, x, labels


def _test(
    posterior: NeuralPosterior, mocks: Simulations, theta: np.ndarray, x: np.ndarray
) -> np.ndarray:
    """For each row: the mean square of the flow's noise, that expected, and the log volume.

    The mean square is 1 over the prior, but less at its centre. So the expected one is that of
    the nearest of the `mocks` that trained the posterior, over that of them all.
    """
    from scipy.spatial import KDTree

    both = np.vstack([mocks.theta, theta]), np.vstack([mocks.x, x]).astype(mocks.x.dtype)
    squares, log_volume = map(np.asarray, _noise(posterior._without_history(), *both))
    usual, quantiles = squares[: -len(x)], to_quantiles(posterior.prior, both[0])
    count = min(_NEIGHBOURS, len(usual) // 4)
    nearest = KDTree(quantiles[: -len(x)]).query(quantiles[-len(x) :], count)[1]
    expected = usual[nearest].mean(axis=1) / np.average(usual, weights=mocks.weights)
    return np.stack([squares[-len(x) :], expected, log_volume[-len(x) :]])


def _widening(runs: np.ndarray) -> float:
    """The widening that the runs' means of `_test` ask for, plus its error, and at least 1."""
    squares, expected, _ = runs
    ratio = squares.mean() / expected.mean()
    return math.sqrt(max(ratio + _error(squares - ratio * expected) / expected.mean(), 1))


def _score(runs: np.ndarray, widening: float, dimensions: int) -> np.ndarray:
    """Each run's mean log posterior after a widening, up to a term that no posterior changes."""
    squares, _, log_volume = runs
    return -dimensions * (squares / widening**2 / 2 + math.log(widening)) - log_volume


def _error(runs: np.ndarray) -> float:
    return standard_error(runs, np.arange(len(runs)))


@jax.jit
def _condition(conditioning: Any, x: Array) -> tuple[Array, Array]:
    return conditioning(x)


@jax.jit
def _noise(parts: tuple, theta: Array, x: Array) -> tuple[Array, Array]:
    noise, log_det = to_noise(parts, unbound(parts[1], theta), x)
    return jnp.mean(noise**2, axis=1), -log_det
