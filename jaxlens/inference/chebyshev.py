"""Polynomials that stand in for smooth, costly functions of a few cosmological parameters."""

import itertools

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens.inference.quasi_random import unit_cube


class ChebyshevBasis(eqx.Module):
    """Products of Chebyshev polynomials in the logarithms of parameters, up to a total degree.

    Args:
        low: The lower edge of each parameter.
        high: Its upper edge, of the same sign.
        degree: The highest sum of the degrees in one product.
    """

    centre: np.ndarray | Array
    log_reach: np.ndarray | Array
    degrees: np.ndarray | Array
    degree: int = eqx.field(static=True)

    def __init__(self, low: np.ndarray, high: np.ndarray, degree: int) -> None:
        self.centre, self.log_reach = low * np.sqrt(high / low), np.log(high / low) / 2
        every = itertools.product(range(degree + 1), repeat=len(low))
        self.degrees = np.array([each for each in every if sum(each) <= degree])
        self.degree = degree

    def nodes(self, per_term: int) -> np.ndarray:
        """Parameters for a least-squares fit, which crowd to the edges as Chebyshev's nodes do."""
        terms, dimensions = self.degrees.shape
        cube = unit_cube(np.random.default_rng(0), per_term * terms, dimensions)
        return self.parameters(np.cos(np.pi * cube))

    def parameters(self, x: np.ndarray) -> np.ndarray:
        """The parameters at which the polynomials' arguments, from -1 to 1, are `x`."""
        return np.asarray(self.centre) * np.exp(x * np.asarray(self.log_reach))

    def on_host(self, theta: np.ndarray) -> np.ndarray:
        """The terms `(..., term)` at `theta` (..., parameter), in float64."""
        x = np.log(np.asarray(theta, float) / np.asarray(self.centre)) / np.asarray(self.log_reach)
        each = np.polynomial.chebyshev.chebvander(x, self.degree)
        return each[..., np.arange(x.shape[-1]), np.asarray(self.degrees)].prod(-1)

    def __call__(self, theta: Array) -> Array:
        """The terms at one vector of parameters, differentiably."""
        x = (jnp.log(theta / self.centre) / self.log_reach).astype(theta.dtype)
        rows = [jnp.ones_like(x), x]
        while len(rows) <= self.degree:
            rows.append(2 * x * rows[-1] - rows[-2])
        each = jnp.stack(rows)[self.degrees, np.arange(len(x))[None]]
        return each.prod(-1)
