"""The Fisher matrix of any summary, from a simulator."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values, as_floating, is_traced, require, whole_number
from jaxlens.cosmology.parameters import as_real
from jaxlens.inference._whitening import whitening
from jaxlens.inference.fisher import Fisher, as_argument, as_indices, as_point
from jaxlens.inference.linear import LinearCompressor, moped
from jaxlens.networks.data import map_batches

_LEAST_SIMULATIONS = 32
_RELATIVE_STEP = 0.02
#: As shares of a derivative's rms: how far two estimates of it may differ on average, beyond
#: `_SIGMAS` standard errors, and how far autodiff may be from a difference seed by seed.
_LARGEST_BIAS, _SIGMAS, _LARGEST_ROUGHNESS = 0.01, 5, 0.25


class SummaryFisher(Fisher):
    """The result of `fisher_matrix`: a `Fisher`, with the simulations behind it.

    Attributes:
        samples: The summary at `theta`, `(simulation, feature)`.
        derivatives: Its derivatives for other seeds, `(simulation, feature, parameter)`.
    """

    samples: np.ndarray = eqx.field(kw_only=True, repr=False)
    derivatives: np.ndarray = eqx.field(kw_only=True, repr=False)

    def select(self, features: Sequence[int] | np.ndarray) -> "SummaryFisher":
        """The Fisher matrix of the features with these indices, from the same simulations."""
        kept = as_indices("features", features, self.samples.shape[1])
        return _estimate(self.samples[:, kept], self.derivatives[:, kept])

    def moped(self) -> LinearCompressor:
        """The `moped` compressor of this summary.

        The noise of the estimated derivatives and covariance makes it keep somewhat less
        than `matrix`. To measure what it keeps, give the compressed summary to
        `fisher_matrix` with another key.
        """
        samples = self.samples.astype(float)
        slopes = self.derivatives.mean(axis=0, dtype=float).astype(self.samples.dtype)
        return moped(slopes, np.atleast_2d(np.cov(samples.T)), samples.mean(axis=0))


def fisher_matrix(
    key: Array,
    simulate: Callable,
    theta: Values,
    simulations: int | np.integer = 2048,
    derivative_simulations: int | np.integer = 256,
    *,
    method: str = "autodiff",
    step: Values | None = None,
    batch_size: int | np.integer = 64,
) -> SummaryFisher:
    """Estimate the information in the mean of a summary: dmu/da C^-1 dmu/db.

    That is the Fisher matrix of a Gaussian likelihood with a fixed covariance. For any other
    likelihood it is a lower bound, since the scatter and the shape of the distribution may
    depend on the parameters too.

    Two kinds of noise would inflate it, and both are removed. The inverse covariance gets
    the factor of Hartlap, Simon and Schneider, "Why your model parameter confidences might
    be too optimistic" (arXiv:astro-ph/0608064), which is exact for Gaussian summaries, and a
    jackknife takes out the leading bias that heavier tails leave. Derivatives are multiplied
    only between different seeds, which removes the bias described by Coulton and Wandelt,
    "How to estimate Fisher information matrices from simulations" (arXiv:2305.08994). The
    errors come from the jackknife too. They are somewhat large when noise dominates.

    Autodiff misses the jumps of peak counts, histograms and thresholds. So it is compared
    with central differences at the same seeds, and a disagreement raises. Differences are
    compared likewise with those of half the step. A bias passes only if it is within about
    1% of the derivative's rms over seeds, or five standard errors of the comparison.

    Args:
        key: Decides the seeds. They do not depend on `batch_size`.
        simulate: `simulate(key, theta)` gives a real vector, under jit and vmap. A plain
            function is compiled in each call. A `jax.tree_util.Partial` or an `equinox.Module`
            is compiled once, and the plans that it holds are passed as arguments.
        theta: The parameters, a vector.
        simulations: How many give the covariance: at least 32 more than twice the features.
        derivative_simulations: How many other seeds give the derivatives; at least 32. Each
            is also simulated twice for each parameter, or four times for differences.
        method: "autodiff", in forward mode, or "difference" for summaries with jumps.
        step: Half the width of the central difference, for each parameter. By default it is
            2% of the parameter, or 0.02 where that is zero.
        batch_size: How many seeds are simulated at once.

    Raises:
        ValueError: There are too few simulations, one of them fails, the covariance is
            singular, or the derivatives fail their check.

    Example:
        >>> def simulate(key, theta):
        ...     return theta[0] + jax.random.normal(key, (4,))
        >>> round(fisher_matrix(jax.random.key(0), simulate, [1.0]).matrix.item())
        4
    """
    require(not is_traced(key, theta), "key or theta is traced: call fisher_matrix outside jit")
    methods = ("autodiff", "difference")
    require(method in methods, f"method must be one of {methods}, not {method!r}")
    point, function = as_point(theta)[0], as_argument(simulate)
    steps = _as_steps(step, point)
    count = whole_number("simulations", simulations, _LEAST_SIMULATIONS)
    seeds = whole_number("derivative_simulations", derivative_simulations, _LEAST_SIMULATIONS)
    batch = min(whole_number("batch_size", batch_size), count, seeds)
    features = _values.eval_shape(function, key, np.arange(batch), point).shape[1]
    least = 2 * features + _LEAST_SIMULATIONS
    require(count >= least, f"simulations is {count}, but {features} features need {least}")

    def run(kernel: Callable, indices: np.ndarray, at: np.ndarray) -> np.ndarray:
        results = map_batches(lambda part, _: kernel(function, key, part, at), indices, batch)
        what = "values" if kernel is _values else "derivatives"
        require(np.isfinite(results), f"simulate gave NaN or infinite {what} at theta = {at}")
        return results

    def differences(widths: np.ndarray) -> np.ndarray:
        columns = []
        for shift in np.diag(widths):
            above, below = point + shift, point - shift
            change = run(_values, np.arange(seeds), above) - run(_values, np.arange(seeds), below)
            columns.append(change / (above - below).sum())
        return np.stack(columns, axis=-1)

    samples = run(_values, np.arange(seeds, seeds + count), point)
    if method == "autodiff":
        derivatives, check = run(_jacobians, np.arange(seeds), point), differences(steps)
    else:
        derivatives, check = differences(steps), differences(steps / 2)
    _require_agreement(derivatives, check, samples, steps, method)
    return _estimate(samples, derivatives)


def _as_steps(step: Values | None, point: np.ndarray) -> np.ndarray:
    default = _RELATIVE_STEP * np.where(point == 0, 1, abs(point))
    steps = np.asarray(default if step is None else as_real("step", step), point.dtype)
    if steps.shape != point.shape or not np.all((point + steps / 2 > point) & (steps < np.inf)):
        raise ValueError(
            f"step must be {point.size} positive numbers that are large enough to change "
            f"theta in {point.dtype}, not {step}"
        )
    return steps


def _summary(simulate: Any, key: Array, index: Array, theta: Array) -> Array:
    vector = as_floating("the result of simulate", simulate(jax.random.fold_in(key, index), theta))
    if vector.ndim != 1 or vector.size == 0 or vector.dtype.kind == "c":
        raise ValueError(f"simulate must give a real vector, not {vector.dtype}{vector.shape}")
    return vector


@jax.jit
def _values(simulate: Any, key: Array, indices: Array, theta: Array) -> Array:
    return jax.vmap(lambda index: _summary(simulate, key, index, theta))(indices)


@jax.jit
def _jacobians(simulate: Any, key: Array, indices: Array, theta: Array) -> Array:
    return jax.jacfwd(lambda point: _values(simulate, key, indices, point))(theta)


def _require_agreement(
    derivatives: np.ndarray, check: np.ndarray, samples: np.ndarray, steps: np.ndarray, method: str
) -> None:
    """Raise where two estimates of the same seeds' derivatives differ by more than they may."""

    def rms(values: np.ndarray) -> np.ndarray:
        return np.sqrt(np.mean(values.astype(float) ** 2, axis=0))

    gap, size = check.astype(float) - derivatives, rms(derivatives)
    rounding = 30 * np.finfo(samples.dtype).eps * rms(samples)
    negligible = np.outer(rounding + 1e-4 * samples.std(axis=0, dtype=float), 1 / steps)
    noise = _SIGMAS * gap.std(axis=0) / np.sqrt(len(gap) - 1)
    wrong = abs(gap.mean(axis=0)) > _LARGEST_BIAS * size + noise + negligible
    problem = "change when step is halved: use a smaller step"
    if method == "autodiff":
        # Rare jumps hardly show in the mean, but they stand out in the seeds that have them.
        wrong |= rms(gap) > _LARGEST_ROUGHNESS * size + negligible
        problem = (
            "differ between autodiff and finite differences. If the summary has jumps, as counts "
            "and thresholds do, use method='difference'. If it is smooth, use a smaller step"
        )
    features, parameters = (_listed(wrong.any(axis)) for axis in (1, 0))
    require(~wrong, f"the derivatives of features {features} by parameters {parameters} {problem}")


def _listed(flags: np.ndarray) -> str:
    return np.array2string(np.flatnonzero(flags), threshold=12)


def _estimate(samples: np.ndarray, derivatives: np.ndarray) -> SummaryFisher:
    """The unbiased matrix, and its errors from leaving out each simulation in turn."""
    (n, features), (m, _, parameters) = samples.shape, derivatives.shape
    centred = samples - samples.mean(axis=0, dtype=float)
    rare = (samples != np.median(samples, axis=0)).sum(axis=0) < 2
    require(~rare, f"features {_listed(rare)} of simulate hardly ever vary: leave them out")
    singular = (
        "the covariance of simulate is singular: leave out features that follow from the others, "
        "such as one bin of a histogram whose total is fixed"
    )
    root = whitening(centred.T @ centred, singular)
    white, slopes = centred @ root.T, root @ derivatives
    mean = slopes.mean(axis=0)
    noise = slopes - mean

    squares = noise.swapaxes(1, 2) @ noise
    product = mean.T @ mean - squares.sum(axis=0) / (m * (m - 1))
    means = mean - noise / (m - 1)
    others = squares.sum(axis=0) - m / (m - 1) * squares
    without_seed = means.swapaxes(1, 2) @ means - others / ((m - 1) * (m - 2))

    # By Sherman and Morrison, leaving a sample out adds a term along it to the inverse covariance.
    remainder = (n - 1) / n - np.sum(white**2, axis=1)
    require(remainder > 1e-6, singular)
    along = white @ mean
    change = along[:, :, None] * along[:, None]
    for a, b in itertools.product(range(parameters), repeat=2):
        shared = noise[..., a].T @ noise[..., b] / (m * (m - 1))
        change[:, a, b] -= np.sum(white @ shared * white, axis=1)
    hartlap = n - features - 2
    without_sample = (hartlap - 1) * (product + change / remainder[:, None, None])

    matrix = n * hartlap * product - (n - 1) * without_sample.mean(axis=0)
    scatter = _jackknife(without_sample) + _jackknife(hartlap * without_seed)
    return SummaryFisher((matrix + matrix.T) / 2, scatter, samples=samples, derivatives=derivatives)


def _jackknife(replicates: np.ndarray) -> np.ndarray:
    """The covariance of an estimate, from its values without each simulation."""
    offsets = replicates - replicates.mean(axis=0)
    return (1 - 1 / len(offsets)) * np.tensordot(offsets, offsets, (0, 0))
