"""Neural posterior estimation."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from jaxlens._arrays import Values
from jaxlens.inference.conditioning import extremes, fit_conditioning
from jaxlens.inference.design import Simulations, prepare_simulations
from jaxlens.inference.few_runs import flattened, has_few_runs, moved_mocks, warn_if_memorable
from jaxlens.inference.posterior import NeuralPosterior
from jaxlens.inference.prior import Prior, unbound
from jaxlens.networks import Flow, initialise, split_rows, train
from jaxlens.networks.data import host_rng

#: Data with more features than this are easy to overfit, and are treated with more care.
_WIDE = 16


def fit_npe(
    key: Array,
    theta: Values,
    x: Values,
    prior: Any,
    groups: Values | None = None,
    proposal: Any = None,
    *,
    validation_fraction: float = 0.1,
    flow: dict[str, int] | None = None,
    move_mocks: bool | None = None,
    **training: Any,
) -> NeuralPosterior:
    """Learn the posterior p(theta | x) from simulations, for any observation.

    This is single-round neural posterior estimation ("Fast epsilon-free Inference of
    Simulation Models with Bayesian Conditional Density Estimation", arXiv:1605.06376).
    Bounded parameters are stretched over the whole line, so no mass can leave the prior.
    The data are standardised and summarised by cross-validated ridge regression, and a
    spline flow learns how the posterior departs from a linear-Gaussian fit. With more
    than 16 features, one flow is trained on the data and their summaries and one on
    the summaries alone, and that of the lower validation loss is kept, and widened if the
    validation rows find it too narrow. The ridge regression's cost grows as the cube of
    the features: compress beyond a few thousand.

    A flow would memorise the parameters of a small suite, and be too narrow. So with under 500
    runs, whose rows repeat their parameters, it is trained on mocks that are moved to other
    parameters, along a cubic fit of the data's mean and a log-linear one of their scatter. Wide
    data are first summarised as by `fit_nle`, which loses what only their scatter says. This
    needs 10 runs, plus 2 for each parameter.

    Args:
        key: Decides the split, the initial weights and the order of the rows.
        theta: The parameters of each simulation, (row, parameter). They must follow the
            prior, or the proposal. Quasi-random designs and repeated rows are fine.
        x: Their data, (row, feature), in any units. Rows with NaN or infinite values
            are dropped, with a warning.
        prior: A NumPyro distribution, or a list of them; see `Prior.from_numpyro`. For a suite
            that follows no known one, give its `design_prior` here or as `proposal`.
        groups: The simulation behind each row. No simulation is used both for training
            and for validation. By default, rows with equal `theta` are one simulation.
        proposal: The distribution, or list of them, that `theta` was drawn from,
            if not the prior. It must cover the prior. The loss is weighted by prior
            over proposal, and rows outside the prior are left out.
        validation_fraction: The share of the simulations that decides when to stop.
        flow: Sizes for `jaxlens.networks.Flow`, such as `{"layers": 4}`.
        move_mocks: Whether to move the mocks; by default only those of a small suite.
        **training: Options of `jaxlens.networks.train`, such as `checkpoint` or `devices`.

    Returns:
        The posterior. Check it on further simulations with `calibrate`.

    Raises:
        ValueError: The marginals or correlations of `theta` are not those of the prior, even
            when weighted by a proposal. `fit_nle` takes simulations placed anywhere.
    """
    prior = Prior.from_numpyro(prior)
    simulations = prepare_simulations(theta, x, prior, groups, proposal)
    options = prior, validation_fraction, flow, training
    if move_mocks is None:
        move_mocks = has_few_runs(simulations.theta, simulations.groups)
        if not move_mocks:
            warn_if_memorable(simulations.theta, simulations.groups)
    if not move_mocks:
        return fit_posterior(key, simulations, *options)
    moved, baseline = moved_mocks(host_rng(key), simulations, prior)
    reduced = baseline.projection.shape[1] < moved.x.shape[1]
    posterior = fit_posterior(key, moved, *options, hide_features=reduced)
    if reduced:
        posterior = replace(posterior, conditioning=flattened(posterior.conditioning, baseline))
    return replace(posterior, x_range=extremes(simulations.x))


def fit_posterior(
    key: Array,
    simulations: Simulations,
    prior: Prior,
    validation_fraction: float,
    flow: dict[str, int] | None,
    training: dict[str, Any],
    start: tuple[Flow, np.ndarray] | None = None,
    hide_features: bool = False,
) -> NeuralPosterior:
    """`fit_npe` on checked rows.

    `start` is a flow to train a copy of, and the conditions that it knows for these rows. Their
    features stay hidden if they were. With `hide_features`, the flow sees only the summaries.
    """
    theta, x, groups, weights = simulations
    split_key, flow_key, train_key = jax.random.split(key, 3)
    rows = split_rows(split_key, groups, validation_fraction)
    stretched, bounded = np.asarray(unbound(prior, theta)), np.isfinite(np.asarray(prior.low))
    conditioning, values, conditions = fit_conditioning(stretched, bounded, x, groups, rows[0])

    wide = x.shape[1] > _WIDE
    sizes = {"dimensions": values.shape[1], "conditions": conditions.shape[1]} | (flow or {})
    options: dict[str, Any] = {
        "batch_size": min(256, max(32, len(rows[0]) // 16)),
        "validation_batch_size": min(len(rows[1]), 8192),
        "max_epochs": 300,
        "learning_rate": 3e-3 if wide else 1e-2,
        "weight_decay": 0.2 if wide else 0.05,
        "warmup_epochs": 1,
        "patience": 10,
        "min_improvement": 0.005,
        "average_epochs": 3,
    } | training

    gates = [0] if hide_features else [1, 0] if wide else [1]
    if start is not None:
        gates = [int(start[1][:, -x.shape[1] :].any())]
    candidates = []
    for gate in gates:
        # Zeroing the columns, where dropping them would do, saves a second compilation.
        conditions[:, -x.shape[1] :] *= gate
        model = initialise(flow_key, Flow, **sizes) if start is None else _copy(*start, conditions)
        data, validation = ((values[r], conditions[r], weights[r]) for r in rows)
        history = train(train_key, model, _loss, data, validation, **options)
        fit = model, history, validation, extremes(conditions)
        candidates.append((history.validation_loss[history.best_epoch], fit))
    _, (model, history, validation, limits) = min(candidates, key=lambda pair: pair[0])

    widening = np.asarray(_widening(model, *validation) if wide else 1, x.dtype)
    conditioning = replace(conditioning, condition_range=limits)
    return NeuralPosterior(model, prior, conditioning, widening, extremes(x), history)


def _copy(flow: Flow, old: np.ndarray, new: np.ndarray) -> Flow:
    """A flow for conditions that were fitted anew, which leaves their signs arbitrary."""
    model = nnx.clone(flow)
    signs = np.where(np.sum(old * new, axis=0) < 0, -1, 1).astype(np.float32)
    model.embed.kernel = nnx.Param(jnp.asarray(flow.embed.kernel[...] * signs[None]))
    return model


def _widening(flow: Flow, values: np.ndarray, conditions: np.ndarray, weights: np.ndarray) -> float:
    """The likeliest width of the flow's normal, if that is above 1.

    Even at its lowest validation loss, a flow has begun to overfit wide data.
    """
    noise = np.asarray(flow.to_noise(values, conditions)[0], float)
    return max(float(np.average(np.mean(noise**2, axis=1), weights=weights)), 1.0) ** 0.5


def _loss(flow: Flow, batch: tuple[Array, Array, Array], key: Array, context: None) -> Array:
    values, conditions, weights = batch
    return -jnp.mean(weights * flow.log_prob(values, conditions))
