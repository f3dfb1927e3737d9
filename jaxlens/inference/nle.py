"""Neural likelihood estimation."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values, require, whole_number
from jaxlens.inference.baseline import affordable_features, fit_baseline
from jaxlens.inference.conditioning import extremes
from jaxlens.inference.design import as_simulations, succeeded
from jaxlens.inference.few_runs import count_runs, has_few_runs
from jaxlens.inference.likelihood import DENSITIES, LikelihoodPosterior
from jaxlens.inference.prior import Prior
from jaxlens.inference.region import Region
from jaxlens.networks import ensemble_weights, initialise_ensemble, split_rows, train_ensemble

#: Each member's number of transformations, or of Gaussians, and its width.
_MEMBERS = {
    "maf": [(3, 50), (5, 40), (5, 50), (6, 40)],
    "mdn": [(2, 50), (3, 40), (4, 50), (5, 40)],
}
#: The noise on a small suite's parameters, in standard deviations, is this over its runs.
_BLUR_RUNS, _MOST_BLUR = 40, 0.7


def fit_nle(
    key: Array,
    theta: Values,
    x: Values,
    prior: Any,
    groups: Values | None = None,
    *,
    density: str = "maf",
    members: Values | None = None,
    bins: int | None = None,
    validation_fraction: float = 0.1,
    validation_rows: Values | None = None,
    max_features: int | None = None,
    drop_failed: bool = False,
    **training: Any,
) -> LikelihoodPosterior:
    """Learn the likelihood p(x | theta) from simulations placed anywhere, and apply a prior.

    This is section 2.2 of "Dark Energy Survey Year 3 results: likelihood-free,
    simulation-based wCDM inference", arXiv:2403.02314. An ensemble of densities learns how
    the data depart from a Gaussian about a polynomial of the parameters. The likelihood is
    their mean, weighted by `exp(-loss)` on validation rows that all share.

    The networks would memorise the cosmic variance of a small suite. So with under 500 runs,
    whose rows repeat their parameters, they are shown those parameters with a little noise.

    A parameter left out of `theta` is marginalised over the distribution that it had in the
    simulations (section 2.5). So leave out only those drawn from their prior.

    Args:
        key: Decides the split, the initial weights and the order of the rows.
        theta: The parameters of each simulation, (row, parameter). They need not follow the
            prior, nor lie within it, but should cover the posterior.
        x: Their data, (row, feature): continuous numbers in any units. Features that are
            constant, or linear in others, are ignored.
        prior: A NumPyro distribution, or a list of them; see `Prior.from_numpyro`. It plays
            no part in training, and `LikelihoodPosterior.with_prior` changes it.
        groups: The simulation behind each row. No simulation is used both for training
            and for validation. By default, rows with equal `theta` are one simulation.
        density: "maf" for masked autoregressive flows, "mdn" for mixtures of Gaussians.
        members: For each member, its number of transformations (or of Gaussians) and its
            width. The default flows are (3, 50), (5, 40), (5, 50) and (6, 40).
        bins: Pieces of a spline after each transformation of a flow. By default there are
            none, as in the paper, except for one or two features, where affine flows are
            too stiff: in one dimension they can only be Gaussian.
        validation_fraction: The share of the simulations that decides when to stop.
        validation_rows: The indices of the validation rows, or a boolean mask, in place of that.
        max_features: Data with more features are replaced by at most this many linear
            summaries. That keeps what their mean says of the parameters, but not what only
            their scatter says. The default is one for every 50 training simulations, at least
            two for each parameter, and at most 32. With more, the noise of the learnt
            covariance makes the posterior too narrow ("The Effect of Covariance Estimator
            Error on Cosmological Parameter Constraints", arXiv:1304.2593).
        drop_failed: Whether to drop rows whose `x` is NaN or infinite. That biases the
            posterior, unless the chance of failure is the same for all parameters.
        **training: Options of `jaxlens.networks.train`, such as `checkpoint` or `devices`.

    Returns:
        The posterior. Check it with `calibrate`, on further simulations from the prior.
    """
    prior = Prior.from_numpyro(prior)
    require(density in DENSITIES, f"density must be 'maf' or 'mdn', not {density!r}")
    require(density == "maf" or not bins, "bins applies only to density='maf'")
    theta, x, groups = as_simulations(theta, x, prior, groups)
    keep = _usable(x, drop_failed)
    split_key, network_key, train_key = jax.random.split(key, 3)
    split = split_rows(split_key, groups, validation_fraction, validation_rows)
    rows = [np.flatnonzero(np.isin(np.flatnonzero(keep), side)) for side in split]
    require(rows[1].size > 0, "x holds NaN or infinite values in every validation row")
    theta, x, groups = theta[keep].astype(x.dtype), x[keep], groups[keep]

    affordable = affordable_features(groups[rows[0]], prior.dimensions)
    max_features = affordable if max_features is None else max_features
    design = np.unique(theta, axis=0)
    region = Region.around(design)
    if x.shape[1] <= whole_number("max_features", max_features):
        _warn_if_discrete(x)
    baseline, values, conditions = fit_baseline(theta, x, groups, rows[0], max_features)

    sizes = _MEMBERS[density] if members is None else members
    networks = _initialise(network_key, density, sizes, bins, values.shape[1], prior.dimensions)
    options: dict[str, Any] = {
        "batch_size": min(256, max(32, len(rows[0]) // 24)),
        "validation_batch_size": min(len(rows[1]), 8192),
        "max_epochs": 300,
        "learning_rate": 3e-3,
        "weight_decay": 0.05,
        "warmup_epochs": 1,
        "plateau_patience": 3,
        "patience": 7,
        "min_improvement": 0.005,
        "average_epochs": 3,
    } | training
    data, validation = ((values[r], conditions[r]) for r in rows)
    # Both losses get a context, so that they share the program that validates.
    blur = np.asarray(min(_BLUR_RUNS / count_runs(theta, groups), _MOST_BLUR), x.dtype)
    loss: Any = _blurred_loss if has_few_runs(theta, groups) else _loss
    options = {"validation_loss": _loss, "context": blur} | options
    history = train_ensemble(train_key, networks, loss, data, validation, **options)
    weights = ensemble_weights(history.best_loss).astype(x.dtype)
    parts = networks, weights, baseline, prior, design, region, extremes(x), history
    return LikelihoodPosterior(*parts).with_prior(prior)


def _usable(x: np.ndarray, drop_failed: bool) -> np.ndarray:
    failed = np.sum(~np.isfinite(x).all(axis=1))
    require(
        drop_failed or not failed,
        f"x holds NaN or infinite values in {failed} of {len(x)} rows. Dropping them biases a "
        "likelihood if failure depends on theta: mend the simulator, use fit_npe, or pass "
        "drop_failed=True if it does not",
    )
    return succeeded(x, "the posterior is biased if failure depends on theta")


def _warn_if_discrete(x: np.ndarray) -> None:
    """A density grows without limit on a repeated value, at a rate unrelated to its chance."""
    shares = np.array([np.unique(column, return_counts=True)[1].max() for column in x.T]) / len(x)
    if columns := np.flatnonzero((shares > 0.2) & (shares < 1)).tolist():
        warnings.warn(
            f"x repeats one value in over a fifth of its rows (columns {columns}), which no "
            "density can describe: add a little noise to simulations and observations alike",
            UserWarning,
            stacklevel=3,
        )


def _initialise(
    key: Array, density: str, members: Any, bins: int | None, dimensions: int, conditions: int
) -> Any:
    """Members as large as the largest, each with its own part of that switched on."""
    sizes = np.asarray(members)
    if sizes.shape[1:] != (2,) or sizes.dtype.kind not in "iu" or sizes.min() < 1:
        raise ValueError(f"members must be pairs of positive integers, not {members!r}")
    counts, widths = sizes[:, 0], np.maximum(sizes[:, 1], dimensions)
    count, width = int(counts.max()), int(widths.max())
    config = {"dimensions": dimensions, "conditions": conditions, "width": width}
    if density == "maf":
        config |= {"layers": count, "bins": (8 if dimensions <= 2 else 0) if bins is None else bins}
    else:
        config |= {"components": count}
    networks = initialise_ensemble(key, len(sizes), DENSITIES[density], **config)
    rows, units = np.arange(count) < counts[:, None], np.arange(width) < widths[:, None]
    networks.active[...] = jnp.asarray(np.float32(rows[:, :, None] & units[:, None]))
    return networks


def _loss(network: Any, batch: tuple[Array, Array], key: Array, context: Any) -> Array:
    return -jnp.mean(network.log_prob(*batch))


def _blurred_loss(network: Any, batch: tuple[Array, Array], key: Array, blur: Array) -> Array:
    values, conditions = batch
    noise = jax.random.normal(key, conditions.shape, conditions.dtype)
    return _loss(network, (values, jnp.sqrt(1 - blur**2) * conditions + blur * noise), key, None)
