"""Is a posterior calibrated, and how tight is it?"""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import Values, as_floating, nan_unless, on_host, require
from jaxlens.inference.design import as_table
from jaxlens.inference.marginal import as_subset, kernel_densities, marginal_log_prior, quadrature
from jaxlens.inference.posterior import OutOfRangeWarning
from jaxlens.inference.quasi_random import quasi_random_design
from jaxlens.inference.sampling import ConvergenceError, ConvergenceWarning
from jaxlens.networks.data import number_simulations

#: Samples drawn at once by `calibrate`: few enough to stay in cache.
_SAMPLES_AT_ONCE = 2**13
#: The share of rows for which the sampler may fail.
_MOST_FAILED = 0.01


def pit(theta: Values, samples: Values) -> Float[Array, "... parameter"]:
    """The probability integral transform: the posterior mass below the truth.

    Over held-out simulations it is uniform for a calibrated posterior, U-shaped for an
    overconfident one and tilted for a biased one. With k of n samples below the truth,
    it is (k + 1/2) / (n + 1); ties count half.

    Args:
        theta: The true parameters, (..., parameter).
        samples: Posterior samples, (..., sample, parameter).
    """
    theta, samples = _finite("theta", theta), _finite("samples", samples)
    if samples.ndim < 2 or samples.shape[:-2] + samples.shape[-1:] != theta.shape:
        raise ValueError(
            f"samples must have shape (..., sample, parameter) to match theta {theta.shape}, "
            f"not {samples.shape}"
        )
    return _pit(theta, samples)


def gaussian_pit(theta: Values, mean: Values, sigma: Values) -> Float[Array, "..."]:
    """The `pit` of independent Gaussians, such as a network's head. Arguments broadcast."""
    sigma = _finite("sigma", sigma)
    require(on_host(sigma) > 0, "sigma must be positive")
    return _gaussian_pit(_finite("theta", theta), _finite("mean", mean), sigma)


def figure_of_merit(samples: Values) -> Float[Array, "..."]:
    """1 / sqrt(det covariance) of samples of shape (..., sample, parameter).

    Select the parameters first, as in `samples[..., :2]`. An overconfident posterior
    scores well here, so quote it beside the results of `calibrate`.
    """
    samples = _finite("samples", samples)
    if samples.ndim < 2 or samples.shape[-2] <= samples.shape[-1]:
        raise ValueError(
            "samples must have shape (..., sample, parameter), with more samples than "
            f"parameters, not {samples.shape}"
        )
    return _figure_of_merit(samples)


class Calibration(eqx.Module):
    """A posterior's performance on each held-out simulation, from `calibrate`.

    Attributes:
        log_prob: The log posterior density at the true parameters, (row,).
        credibility: The posterior mass of higher density than the truth, (row,).
        pit: The marginal posterior mass below the truth, (row, parameter).
        mean: The posterior mean, (row, parameter).
        covariance: The posterior covariance, (row, parameter, parameter).
        fom: The figure of merit of all the parameters, (row,). From n samples of two
            parameters, it is high by about 2 / n.
        log_posterior: The mean of `log_prob`: the score by which to compare summaries.
        log_posterior_error: Its standard error.
        log_prior: The mean log prior density at the true parameters.
        samples: The posterior samples, (row, sample, parameter).
        marginal: All of the above for a subset of the parameters, if that was asked for.
        theta: The true parameters, (row, parameter).
    """

    log_prob: np.ndarray
    credibility: np.ndarray
    pit: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray
    fom: np.ndarray
    log_posterior: float
    log_posterior_error: float
    log_prior: float
    samples: np.ndarray
    marginal: "Calibration | None" = None
    theta: np.ndarray | None = None

    def coverage(self, levels: Values) -> np.ndarray | np.floating:
        """How often the joint highest-density region of each level holds the truth."""
        return np.mean(as_levels(levels)[..., None] >= self.credibility, axis=-1)

    def marginal_coverage(self, levels: Values) -> np.ndarray:
        """How often each parameter's equal-tailed interval holds it: `(*levels, parameter)`."""
        return np.mean(as_levels(levels)[..., None, None] >= abs(2 * self.pit - 1), axis=-2)


def calibrate(
    key: Array,
    posterior: Any,
    theta: Values,
    x: Values,
    n_samples: int = 500,
    groups: Values | None = None,
    *,
    marginal: Sequence[int] | np.ndarray | None = None,
) -> Calibration:
    """Test a posterior on simulations that neither it nor its compressor has seen.

    The prior itself has perfect coverage, so also check that `log_posterior` exceeds
    `log_prior`.

    Dropping a row for which the sampler fails would flatter the posterior, so such a row is
    answered with the prior, and named in a `ConvergenceWarning`. If over 1% of the rows fail,
    `ConvergenceError` is raised.

    Args:
        key: Draws the samples.
        posterior: Has `sample_with_log_prob`, `log_prob` and `prior`, as the result of
            `fit_npe` does.
        theta: True parameters drawn from the prior, (row, parameter).
        x: Their data, (row, feature).
        n_samples: Samples for each row. Coverage is accurate to 1 / `n_samples`, apart
            from the scatter of the rows.
        groups: The simulation behind each row, by default that of equal `theta`. It
            enters only the standard error.
        marginal: Indices of parameters whose marginal posterior is also to be tested, on
            the same samples. Its density at the truth comes from quadrature over the other
            parameters, and its highest-density regions from a kernel estimate, at a cost
            that grows as `n_samples` squared.
    """
    theta, x = finite_table("theta", theta), finite_table("x", x)
    rows, dimensions = theta.shape
    require(len(x) == rows, f"theta and x must have equally many rows, not {rows} and {len(x)}")
    labels = number_simulations(groups, theta)
    require(n_samples > dimensions, f"n_samples must exceed {dimensions}, not {n_samples}")
    keep = None if marginal is None else as_subset("marginal", marginal, dimensions)
    log_prior = np.asarray(posterior.prior.log_prob(theta), float)
    require(np.isfinite(log_prior), "theta lies outside the prior")

    def score(posterior: Any, index: Any, block: np.ndarray) -> list[tuple]:
        """The per-row results of a block, for all the parameters and then for those kept."""
        truth, data = theta[block], x[block]
        drawn = posterior.sample_with_log_prob(jax.random.fold_in(key, index), data, n_samples)
        samples, densities = map(np.asarray, drawn)
        subset: list[tuple] = []
        if keep is None:
            log_prob = np.asarray(posterior.log_prob(truth, data))
        else:
            log_prob, *subset = _marginalise(posterior, keep, truth, data, samples, densities)
        summary = _summarise(truth, log_prob, samples, densities)
        return [(truth, log_prob, log_prior[block], samples, *summary), *subset]

    failed: set[int] = set()

    def score_pieces(index: Any, block: np.ndarray) -> list[list[tuple]]:
        """A block at once, or row by row if the sampler fails for any."""
        try:
            return [score(posterior, index, block)]
        except ConvergenceError as error:
            if len(block) == 1:
                failed.add(int(block[0]))
                if len(failed) > _MOST_FAILED * rows:
                    message = f"over {_MOST_FAILED:.0%} of the rows failed: {sorted(failed)}"
                    raise ConvergenceError(f"{message}. In the last, {error}") from None
                return [score(_Uninformed(posterior.prior), index, block)]
        return [score_pieces(rows + row[0], row)[0] for row in block[:, None]]

    size = max(_SAMPLES_AT_ONCE // n_samples, 1)
    blocks = np.arange(math.ceil(rows / size) * size).reshape(-1, size) % rows
    with warnings.catch_warnings():
        # Among thousands of rows a few are always remote, and their effect is being measured.
        warnings.simplefilter("ignore", OutOfRangeWarning)
        pieces = [piece for pair in enumerate(blocks) for piece in score_pieces(*pair)]
    if failed:
        message = f"the sampler failed for rows {sorted(failed)}, which are scored as the prior"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    joint, *subset = zip(*pieces, strict=True)
    return _gather(joint, labels, _gather(subset[0], labels, None) if subset else None)


def finite_table(name: str, value: Values) -> np.ndarray:
    """A (row, column) array on the host, without NaN or infinite values."""
    return _finite(name, as_table(name, value))


def standard_error(values: np.ndarray, labels: np.ndarray) -> float:
    """The error of the mean of `values`, where only rows of different label are independent."""
    if labels.max() == 0 or not np.isfinite(values).all():
        return math.nan
    totals = np.bincount(labels, values - values.mean())
    return math.sqrt(totals.var(ddof=1) * len(totals)) / len(values)


class _Uninformed(NamedTuple):
    """The posterior that ignores its one row of data."""

    prior: Any

    def log_prob(self, theta: Any, _: Any) -> Array:
        return self.prior.log_prob(theta)

    def sample_with_log_prob(self, key: Array, x: Any, n: int) -> tuple:
        samples = quasi_random_design(key, self.prior, n)[None].astype(x.dtype)
        return samples, self.prior.log_prob(samples)


def _marginalise(
    posterior: Any, keep: list[int], theta: Any, x: Any, samples: Any, densities: Any
) -> tuple[np.ndarray, tuple]:
    """A block's joint log densities at the truth, and its per-row results for `keep`."""
    from scipy.special import logsumexp

    mean, covariance = map(np.asarray, _moments(samples))
    nodes, log_weights = quadrature(theta, keep, mean, covariance, posterior.prior)
    # One call for both, since a likelihood has to be normalised for each observation.
    values = np.asarray(posterior.log_prob(np.hstack([theta[:, None], nodes]), x[:, None]))
    log_prob = logsumexp(values[:, 1:] + log_weights, axis=1)
    log_prior = marginal_log_prior(theta, keep, posterior.prior)
    own, kept = values[:, 0], samples[..., keep]
    if len(keep) < theta.shape[1]:
        estimates = np.asarray(kernel_densities(theta[:, keep], kept))
        own, densities = estimates[:, 0], estimates[:, 1:]
    summary = _summarise(theta[:, keep], own, kept, densities)
    return values[:, 0], (theta[:, keep], log_prob, log_prior, kept, *summary)


def _gather(blocks: tuple, labels: np.ndarray, marginal: Calibration | None) -> Calibration:
    columns = (np.concatenate(parts)[: len(labels)] for parts in zip(*blocks, strict=True))
    theta, log_prob, log_prior, samples, credibility, ranks, mean, covariance, fom = columns
    log_prob = log_prob.astype(float)
    scores = float(log_prob.mean()), standard_error(log_prob, labels), float(log_prior.mean())
    return Calibration(
        log_prob, credibility, ranks, mean, covariance, fom, *scores, samples, marginal, theta
    )


def _finite(name: str, value: Values) -> Any:
    array = as_floating(name, value)
    require(abs(on_host(array)) < np.inf, f"{name} holds NaN or infinite values")
    return array


def as_levels(levels: Values) -> np.ndarray:
    """Credibility levels as an array, checked to be fractions."""
    array = np.asarray(levels, float)
    require((array >= 0) & (array <= 1), f"levels must lie between 0 and 1, not {levels}")
    return array


@jax.jit
def _pit(theta: Array, samples: Array) -> Array:
    offsets = theta[..., None, :] - samples
    rank = 0.5 + jnp.sign(offsets).sum(axis=-2) / (2 * (samples.shape[-2] + 1))
    return nan_unless(jnp.isfinite(offsets).all(axis=-2), rank)


@jax.jit
def _gaussian_pit(theta: Array, mean: Array, sigma: Array) -> Array:
    theta, mean, sigma = jnp.broadcast_arrays(theta, mean, sigma)
    valid = (sigma > 0) & jnp.isfinite(theta + mean + sigma)
    return nan_unless(valid, jax.lax.erfc((mean - theta) / sigma / math.sqrt(2)) / 2)


@jax.jit
def _figure_of_merit(samples: Array) -> Array:
    # QR does not square the condition number, as forming the covariance would.
    centred = samples - samples.mean(axis=-2, keepdims=True)
    root = jnp.linalg.qr(centred / math.sqrt(samples.shape[-2] - 1), mode="r")
    return 1 / abs(jnp.diagonal(root, axis1=-2, axis2=-1)).prod(axis=-1)


@jax.jit
def _moments(samples: Array) -> tuple[Array, Array]:
    mean = samples.mean(axis=1)
    centred = samples - mean[:, None]
    products = jnp.einsum("rsi,rsj->rij", centred, centred, precision="highest")
    return mean, products / (samples.shape[1] - 1)


@jax.jit
def _summarise(theta: Array, log_prob: Array, samples: Array, densities: Array) -> tuple:
    # A truth of zero density lies outside every region.
    least = jnp.finfo(log_prob.dtype).min / 2
    credibility = 1 - _pit(jnp.maximum(log_prob, least)[:, None], densities[..., None])[:, 0]
    return credibility, _pit(theta, samples), *_moments(samples), _figure_of_merit(samples)
