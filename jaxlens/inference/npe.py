"""Neural posterior estimation."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values
from jaxlens.inference.conditioning import fit_conditioning
from jaxlens.inference.design import prepare_simulations
from jaxlens.inference.posterior import NeuralPosterior
from jaxlens.inference.prior import Prior, unbound
from jaxlens.networks import Flow, initialise, split_rows, train

_TRAINING = {
    "batch_size": 256,
    "max_epochs": 400,
    "learning_rate": 4e-3,
    "weight_decay": 0.2,
    "warmup_epochs": 1,
    "plateau_patience": 6,
    "patience": 15,
    "average_epochs": 5,
}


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
    **training: Any,
) -> NeuralPosterior:
    """Learn the posterior p(theta | x) from simulations."""
    prior = Prior.from_numpyro(prior)
    theta, x, groups, weights = prepare_simulations(theta, x, prior, groups, proposal)
    split_key, flow_key, train_key = jax.random.split(key, 3)
    rows = split_rows(split_key, groups, validation_fraction)
    stretched = np.asarray(unbound(prior, theta))
    conditioning, values, conditions = fit_conditioning(stretched, x, groups, rows[0])
    options = _TRAINING | {"validation_batch_size": len(rows[1])} | training
    sizes = {"dimensions": values.shape[1], "conditions": conditions.shape[1]} | (flow or {})

    candidates = []
    for gate in (1, 0):
        conditions[:, -x.shape[1] :] *= gate
        model = initialise(flow_key, Flow, **sizes)
        data, validation = ((values[r], conditions[r], weights[r]) for r in rows)
        history = train(train_key, model, _loss, data, validation, **options)
        gated = replace(conditioning, gate=np.asarray(gate, x.dtype))
        x_range = np.stack([x.min(axis=0), x.max(axis=0)])
        candidates.append(NeuralPosterior(model, prior, gated, x_range, history))
    return min(candidates, key=lambda fit: np.nanmin(fit.history.validation_loss))


def _loss(flow: Flow, batch: tuple[Array, Array, Array], key: Array, context: None) -> Array:
    values, conditions, weights = batch
    return -jnp.mean(weights * flow.log_prob(values, conditions))
