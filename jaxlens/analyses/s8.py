"""A posterior over (Omega_m, sigma8), seen in (Omega_m, S8)."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from jaxlens._arrays import Values


def _stretch(theta: Any) -> Array:
    """S8 / sigma8."""
    return jnp.sqrt(theta[..., 0] / 0.3)


def to_s8(theta: Values) -> Array:
    """Turn the sigma8 of `(..., parameter)`, which starts with Omega_m and sigma8, into S8."""
    values = jnp.asarray(theta)
    return values.at[..., 1].multiply(_stretch(values))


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
        values = jnp.asarray(theta)
        stretch = _stretch(values)
        return self.base.log_prob(values.at[..., 1].divide(stretch), *x) - jnp.log(stretch)

    def sample_with_log_prob(self, key: Array, x: Values, n: int) -> tuple[Array, Array]:
        """Samples of Omega_m and S8, and their log densities."""
        samples, log_prob = self.base.sample_with_log_prob(key, x, n)
        return to_s8(samples), log_prob - jnp.log(_stretch(samples))
