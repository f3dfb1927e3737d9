"""What the samplers share: where they start, their failures and their threads."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxlens.inference.prior import Prior


class ConvergenceWarning(UserWarning):
    """A sampler failed its checks, so its result must not be used as it is."""


class ConvergenceError(RuntimeError):
    """Importance sampling failed its checks, so there is no result."""


@jax.jit
def prior_extent(prior: Prior) -> tuple[Array, Array]:
    """The centre and Cholesky factor of a Gaussian that spans the stretched prior."""
    bounded = jnp.isfinite(prior.low)
    identity = jnp.eye(prior.dimensions, dtype=prior.whitening.dtype)
    whitening = jnp.where(bounded[:, None], identity, prior.whitening)
    root = jax.lax.linalg.triangular_solve(whitening, identity, left_side=True, lower=True)
    return jnp.where(bounded, 0, prior.centre), root


def in_threads(function: Callable, items: Any, per_core: int = 1) -> list:
    """`function` of each item, on the host, with the items shared among the cores.

    One observation's sampler is too small for XLA to spread, and how long it runs depends
    on the observation. The first item goes alone, so that programs are compiled once. Many short
    programs need two threads `per_core`, so that one is dispatched while another runs.
    """
    # These settings belong to a thread.
    x64, device = jax.config.read("jax_enable_x64"), jax.config.jax_default_device

    def call(item: Any) -> Any:
        with jax.enable_x64(x64), jax.default_device(device):
            return jax.device_get(function(item))

    with ThreadPoolExecutor(per_core * min(os.cpu_count() or 1, 16)) as pool:
        return [*pool.map(call, items[:1]), *pool.map(call, items[1:])]
