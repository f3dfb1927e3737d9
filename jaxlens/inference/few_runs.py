"""Training rows at new parameters, made from many mocks of a few runs.

A flow memorises a hundred cosmologies before it has learnt the shape of a posterior, however many
mocks each has. The data's mean and scatter are far easier to learn. So each mock is moved to other
parameters along those, and keeps its own departure from them.
"""

import warnings
from dataclasses import replace

import numpy as np

from jaxlens.inference.baseline import Baseline, affordable_features, fit_baseline
from jaxlens.inference.conditioning import Conditioning
from jaxlens.inference.design import Simulations
from jaxlens.inference.prior import Prior, from_quantiles, to_quantiles
from jaxlens.networks.ridge import ridge, with_ones

_FEW_RUNS = 500
_ROWS = 8192


def count_runs(theta: np.ndarray, groups: np.ndarray) -> int:
    """The number of simulations, where those at the same parameters count once."""
    return min(len(np.unique(groups)), len(np.unique(theta, axis=0)))


def has_few_runs(theta: np.ndarray, groups: np.ndarray) -> bool:
    """Whether the runs are few, and each set of parameters has two rows or more on average."""
    return count_runs(theta, groups) < _FEW_RUNS and 2 * len(np.unique(theta, axis=0)) <= len(theta)


def warn_if_memorable(theta: np.ndarray, groups: np.ndarray) -> None:
    """Warn if the rows of few runs differ in some parameters, but share others."""
    runs = count_runs(theta, groups)
    values = min(len(np.unique(np.column_stack([groups, column]), axis=0)) for column in theta.T)
    if runs < _FEW_RUNS and 2 * values <= len(theta):
        warnings.warn(
            f"the rows share some parameters within only {runs} runs, which a flow can memorise, "
            "so the posterior may be too narrow: pass move_mocks=True, or leave out of theta the "
            "parameters that were drawn for each row",
            UserWarning,
            stacklevel=3,
        )


def moved_mocks(
    rng: np.random.Generator, simulations: Simulations, prior: Prior
) -> tuple[Simulations, Baseline]:
    """Equally many moved rows of each run, and the fit that moved them.

    Their data vary only along the directions that the baseline keeps.
    """
    from scipy.special import ndtr, ndtri

    theta, x, groups, weights = simulations
    _, labels, counts = np.unique(groups, return_inverse=True, return_counts=True)
    most = affordable_features(labels, prior.dimensions)
    baseline, residuals, standard = fit_baseline(theta, x, labels, np.arange(len(x)), most)

    each = max(_ROWS, len(x)) // len(counts)
    places = (counts.cumsum() - counts)[:, None] + np.arange(each) % counts[:, None]
    rows = labels.argsort(kind="stable")[places.ravel()]
    # This step leaves the prior as it is, and shortens as the runs crowd together.
    step = min(1.5 * count_runs(theta, groups) ** (-1 / (prior.dimensions + 4)), 1)
    normal = ndtri(np.clip(to_quantiles(prior, theta), 1e-4, 1 - 1e-4))[rows]
    normal = np.sqrt(1 - step**2) * normal + step * rng.normal(size=normal.shape)
    moved = from_quantiles(prior, ndtr(normal)).astype(theta.dtype)

    # Otherwise quiet mocks would land where the data are noisy, and narrow the posterior there.
    log_variances = np.log(residuals.astype(float) ** 2 + 0.01)
    slopes = ridge(with_ones(standard), log_variances, np.ones(len(x)), labels, [0])[0][:-1]
    growth = np.exp((np.asarray(baseline.theta_scaling(moved)) - standard[rows]) @ slopes / 2)

    projection, scaling = np.asarray(baseline.projection, float), baseline.x_scaling
    features = np.asarray(baseline.mean(moved), float) + growth * residuals[rows] - projection[-1]
    data = scaling.centre + scaling.scale * (features @ np.linalg.pinv(projection[:-1]))
    weights = (weights * counts[labels])[rows]
    weights = (weights / weights.mean()).astype(x.dtype)
    return Simulations(moved, data.astype(x.dtype), labels[rows], weights), baseline


def flattened(conditioning: Conditioning, baseline: Baseline) -> Conditioning:
    """Make summaries that were fitted to moved mocks blind to the directions that those lack."""
    inner, outer = conditioning.scaling, baseline.x_scaling
    kept, old = np.asarray(baseline.projection[:-1], float), np.asarray(conditioning.projection)
    slopes = old[:-1] / np.asarray(inner.scale, float)[:, None]
    new = np.vstack(
        [
            kept @ np.linalg.pinv(kept) @ (outer.scale[:, None] * slopes),
            old[-1] + (outer.centre - inner.centre) @ slopes,
        ]
    )
    return replace(conditioning, scaling=outer, projection=new.astype(old.dtype))
