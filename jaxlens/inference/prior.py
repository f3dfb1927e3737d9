"""Priors as plain arrays, and the map from their support onto the whole real line."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import Values, as_floating, require, whole_number
from jaxlens.inference.prior_mixture import PriorMixture, log_excess
from jaxlens.networks.data import host_rng
from jaxlens.storage import read_field


class Prior(eqx.Module):
    """A Gaussian cut to a box; uniform and normal priors are its limits.

    The density is `exp(log_norm - |whitening (theta - centre)|^2 / 2)` between `low` and
    `high`, edges included. Build one with `from_numpyro`, or fit one to a suite of simulations
    with `design_prior`.

    Attributes:
        low: The lower edges, or -inf.
        high: The upper edges, or inf.
        centre: The peak of the Gaussian.
        whitening: The inverse Cholesky factor of its covariance; zero where it is flat.
        log_norm: The log density at `centre`.
        mixture: After `design_prior`, what multiplies that density; otherwise None.
    """

    low: np.ndarray | Array
    high: np.ndarray | Array
    centre: np.ndarray | Array
    whitening: np.ndarray | Array
    log_norm: np.ndarray | Array
    mixture: PriorMixture | None = None

    @classmethod
    def from_numpyro(cls, prior: Any) -> "Prior":
        """Convert a NumPyro distribution, or a list of them for consecutive parameters.

        Each is a `Uniform`, `Normal`, `MultivariateNormal`, or `TruncatedNormal` with both
        edges, with or without `to_event` and `expand`. A `Prior` is returned as it is, and a
        list may hold one result of `design_prior`.
        """
        from scipy.linalg import block_diag

        if isinstance(prior, cls):
            return prior
        blocks = factors(prior)
        low, high, centre, whitening, log_norm = zip(*map(_describe, blocks), strict=True)
        starts = np.cumsum([0, *map(len, low)]).tolist()
        mixtures = [
            block.mixture.embed(start, starts[-1])
            for block, start in zip(blocks, starts, strict=False)
            if isinstance(block, cls) and block.mixture is not None
        ]
        require(len(mixtures) < 2, "prior may hold only one design_prior: fit them together")
        lows, highs, peak = map(np.concatenate, (low, high, centre))
        return cls(lows, highs, peak, block_diag(*whitening), np.array(sum(log_norm)), *mixtures)

    @property
    def dimensions(self) -> int:
        """The number of parameters."""
        return self.low.shape[-1]

    def log_prob(self, theta: Values) -> Float[Array, "..."]:
        """The normalised log density of `theta` (..., parameter); -inf outside the box."""
        return _log_prob(self, self.as_parameters(theta))

    def sample(self, key: Array, n: int | np.integer) -> Float[np.ndarray, "n parameter"]:
        """Draw `n` independent rows in float64. This runs on the host, so it cannot be traced."""
        quantiles = host_rng(key).uniform(2.0**-53, 1, (whole_number("n", n), self.dimensions))
        return from_quantiles(self, quantiles)

    def as_parameters(self, theta: Values) -> Any:
        """Convert `theta`, checking its last axis. A lone parameter may be a scalar."""
        array = as_floating("theta", theta)
        array = array[None] if array.ndim == 0 else array
        if array.shape[-1] != self.dimensions or np.iscomplexobj(array):
            raise ValueError(
                f"theta must be real, with the prior's {self.dimensions} parameters along "
                f"its last axis, not {array.dtype} of shape {array.shape}"
            )
        return array


#: Stored posteriors whose prior has a mixture are of this version, and the others of version 1.
NEWEST_VERSION = 2


def stored_version(prior: Prior) -> int:
    """The oldest version of a posterior's file whose readers understand this prior."""
    return 1 if prior.mixture is None else NEWEST_VERSION


def read_prior(arrays: dict[str, np.ndarray], version: int) -> Prior:
    """The prior among the arrays of a stored posterior."""
    mixture = None if version == 1 else read_field(arrays, PriorMixture, "prior/mixture")
    return read_field(arrays, Prior, "prior", mixture=mixture)


def factors(distribution: Any) -> Sequence[Any]:
    """A distribution as the list of its independent blocks of parameters."""
    return (
        distribution if isinstance(distribution, list | tuple) and distribution else [distribution]
    )


def _describe(distribution: Any) -> tuple[Any, ...]:
    """The fields of `Prior` for one NumPyro distribution."""
    import numpyro.distributions as dist
    from scipy.stats import truncnorm

    if isinstance(base := distribution, Prior):
        return base.low, base.high, base.centre, base.whitening, base.log_norm
    while isinstance(base, dist.Independent | dist.ExpandedDistribution):
        base = base.base_dist
    truncated = isinstance(base, dist.TwoSidedTruncatedDistribution)
    gaussian = base.base_dist if truncated else base
    if not isinstance(gaussian, dist.Uniform | dist.Normal | dist.MultivariateNormal):
        raise ValueError(
            "prior must be a NumPyro Uniform, Normal, MultivariateNormal or two-sided "
            f"TruncatedNormal, or a list of those, not {type(base).__name__}; "
            "for other priors, infer a function of the parameter, such as its logarithm"
        )
    if len(shape := distribution.shape() or (1,)) > 1:
        raise ValueError(f"prior must describe one vector of parameters, not shape {shape}")

    def vector(value: Any) -> np.ndarray:
        return np.broadcast_to(np.asarray(value, float), shape)

    low, high = vector(getattr(base, "low", -np.inf)), vector(getattr(base, "high", np.inf))
    require(low < high, f"prior must have low < high, not {low} and {high}")
    if isinstance(base, dist.Uniform):
        require(np.isfinite(high - low), f"prior must have finite edges, not {low} and {high}")
        return low, high, (low + high) / 2, np.zeros(shape * 2), -np.log(high - low).sum()

    require(np.isfinite(low) == np.isfinite(high), "prior must have both edges, or neither")
    centre = vector(gaussian.loc)
    if isinstance(base, dist.MultivariateNormal):
        root = np.asarray(base.scale_tril, float)
    else:
        root = np.diag(vector(gaussian.scale))
    scale = np.diag(root)
    require(np.isfinite(centre + scale) & (scale > 0), "prior needs a finite, positive width")
    limits = (low - centre) / scale, (high - centre) / scale
    nearest = np.clip(0, *limits)
    log_norm = np.sum(truncnorm.logpdf(nearest, *limits) + nearest**2 / 2 - np.log(scale))
    return low, high, centre, np.linalg.inv(root), log_norm


def _independent_parts(prior: Prior) -> tuple[np.ndarray, np.ndarray, list[Any]]:
    """A centre and a matrix that make the parameters independent, and each one's distribution."""
    from scipy.stats import truncnorm, uniform

    low, high, centre, whitening = (
        np.asarray(a, float) for a in (prior.low, prior.high, prior.centre, prior.whitening)
    )
    flat = np.diag(whitening) == 0
    matrix = whitening + np.diag(flat)
    limits = (np.stack([low, high]) - centre) * np.diag(matrix)
    parts = [
        uniform(a, b - a) if is_flat else truncnorm(a, b)
        for is_flat, a, b in zip(flat, *limits, strict=True)
    ]
    return centre, matrix, parts


def to_quantiles(prior: Prior, theta: np.ndarray, order: np.ndarray | None = None) -> np.ndarray:
    """Numbers that are independent and uniform on (0, 1), if the rows follow the prior.

    Under a mixture, each depends on its own parameter and on those before it in `order`.
    """
    centre, matrix, parts = _independent_parts(prior)
    white = matrix @ (theta - centre).T
    quantiles = np.column_stack([part.cdf(row) for part, row in zip(parts, white, strict=True)])
    if prior.mixture is not None:
        order = np.arange(prior.dimensions) if order is None else order
        quantiles[:, order] = prior.mixture.select(order).to_quantiles(quantiles[:, order])
    return quantiles


def from_quantiles(prior: Prior, quantiles: np.ndarray) -> np.ndarray:
    """The inverse of `to_quantiles`."""
    centre, matrix, parts = _independent_parts(prior)
    if prior.mixture is not None:
        quantiles = prior.mixture.from_quantiles(quantiles)
    white = [part.ppf(row) for part, row in zip(parts, quantiles.T, strict=True)]
    return centre + np.linalg.solve(matrix, np.array(white)).T


def _edges(prior: Prior, like: Array) -> tuple[Array, Array, Array]:
    """Which entries are bounded, and their edges, with (0, 1) standing in elsewhere."""
    low, high = (
        jnp.broadcast_to(e, like.shape).astype(like.dtype) for e in (prior.low, prior.high)
    )
    bounded = jnp.isfinite(low)
    return bounded, jnp.where(bounded, low, 0), jnp.where(bounded, high, 1)


def is_outside(prior: Prior, theta: Array) -> Array:
    """Whether any parameter lies beyond an edge, or is infinite. NaN does not."""
    bounded, low, high = _edges(prior, theta)
    return jnp.any(bounded & ((theta < low) | (theta > high)) | jnp.isinf(theta), axis=-1)


@jax.jit
def _log_prob(prior: Prior, theta: Array) -> Array:
    offset = theta - jnp.broadcast_to(prior.centre, theta.shape)
    white = jnp.matmul(offset, prior.whitening.T, precision="highest")
    density = prior.log_norm - (white**2).sum(-1) / 2
    if prior.mixture is not None:
        density += log_excess(prior.mixture, unbound(prior, theta))
    return jnp.where(is_outside(prior, theta), -jnp.inf, density.astype(theta.dtype))


@jax.jit
def unbound(prior: Prior, theta: Array) -> Array:
    """Stretch bounded parameters over the line, so that a uniform becomes a standard normal.

    A value on an edge, or beyond it, is taken to lie just inside.
    """
    bounded, low, high = _edges(prior, theta)
    position = jnp.where(bounded, (2 * theta - low - high) / (high - low), 0)
    limit = 1 - 2.0**-23
    stretched = math.sqrt(2) * jax.lax.erf_inv(jnp.clip(position, -limit, limit))
    return jnp.where(bounded, stretched, theta)


def bound(prior: Prior, stretched: Array) -> Array:
    """The inverse of `unbound`."""
    bounded, low, high = _edges(prior, stretched)
    theta = low + (high - low) * (1 + jax.lax.erf(stretched / math.sqrt(2))) / 2
    return jnp.where(bounded, jnp.clip(theta, low, high), stretched)


def log_stretch(prior: Prior, stretched: Array) -> Array:
    """The log-determinant of `unbound`, given its result."""
    bounded, low, high = _edges(prior, stretched)
    each = (stretched**2 + math.log(2 * math.pi)) / 2 - jnp.log(high - low)
    return jnp.where(bounded, each, 0).sum(-1)
