"""A posterior over (Omega_m, sigma8), seen in (Omega_m, S8)."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxlens._arrays import Values, as_floating


def _stretch(theta: Any) -> Array:
    """S8 / sigma8."""
    return jnp.sqrt(theta[..., 0] / 0.3)


def to_s8(theta: Values) -> Array:
    """Turn the sigma8 of `(..., parameter)`, which starts with Omega_m and sigma8, into S8."""
    return _to_s8(as_floating("theta", theta), None)[0]


@jax.jit
def _to_s8(theta: Array, log_prob: Array | None) -> tuple[Array, Any]:
    stretch = _stretch(theta)
    log_prob = None if log_prob is None else log_prob - jnp.log(stretch)
    return theta.at[..., 1].multiply(stretch), log_prob


@jax.jit
def _to_sigma8(theta: Array) -> tuple[Array, Array]:
    """Also the logarithm of the Jacobian."""
    stretch = _stretch(theta)
    return theta.at[..., 1].divide(stretch), jnp.log(stretch)


class InS8(eqx.Module):
    """Changes the variables of a posterior or prior; `calibrate` accepts the result.

    It is also a `view` for `compare_summaries`. Any parameters after the first two are unchanged.

    Attributes:
        base: The density over Omega_m and sigma8.
    """

    base: Any

    @property
    def prior(self) -> "InS8":
        """The posterior's prior, in the same variables."""
        return InS8(self.base.prior)

    def convert(self, theta: Values) -> Array:
        """The base's parameters in the new variables."""
        return to_s8(theta)

    def log_prob(self, theta: Values, *x: Values) -> Array:
        """The log density at Omega_m and S8."""
        values, jacobian = _to_sigma8(as_floating("theta", theta))
        return self.base.log_prob(values, *x) - jacobian

    def sample_with_log_prob(self, key: Array, x: Values, n: int) -> tuple[Array, Array]:
        """Samples of Omega_m and S8, and their log densities."""
        return _to_s8(*self.base.sample_with_log_prob(key, x, n))
