"""What the samplers share: their target in the unbounded space, their warning, their threads."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxlens.inference.prior import Prior, bound, log_stretch


class ConvergenceWarning(UserWarning):
    """A sampler failed its checks, so its result must not be used as it is."""


def log_target(log_likelihood: Callable, prior: Prior, stretched: Array, *arguments: Any) -> Array:
    """Likelihood times prior, as a density of the stretched parameters; NaN becomes -inf."""
    theta = bound(prior, stretched)
    value = log_likelihood(theta, *arguments)
    if jnp.shape(value) != theta.shape[:-1]:
        raise ValueError(f"log_likelihood must return a scalar, not shape {jnp.shape(value)}")
    value = value + prior.log_prob(theta) - log_stretch(prior, stretched)
    return jnp.where(jnp.isnan(value), -jnp.inf, value).astype(stretched.dtype)


@jax.jit
def prior_extent(prior: Prior) -> tuple[Array, Array]:
    """The centre and Cholesky factor of a Gaussian that spans the stretched prior."""
    bounded = jnp.isfinite(prior.low)
    identity = jnp.eye(prior.dimensions, dtype=prior.whitening.dtype)
    whitening = jnp.where(bounded[:, None], identity, prior.whitening)
    root = jax.lax.linalg.triangular_solve(whitening, identity, left_side=True, lower=True)
    return jnp.where(bounded, 0, prior.centre), root


def in_threads(function: Callable, items: Sequence) -> list:
    """`function` of each item, on the host, with the items shared among the cores.

    One observation's sampler is too small for XLA to spread, and how long it runs depends
    on the observation. The first item goes alone, so that programs are compiled once.
    """
    # These settings belong to a thread.
    x64, device = jax.config.read("jax_enable_x64"), jax.config.jax_default_device  # type: ignore[attr-defined]

    def call(item: Any) -> Any:
        with jax.enable_x64(x64), jax.default_device(device):
            return jax.device_get(function(item))

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        return [*pool.map(call, items[:1]), *pool.map(call, items[1:])]
