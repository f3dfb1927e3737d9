"""How a prior that was fitted to a design departs from a uniform one."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

#: No quantile that float64 resolves lies beyond this many standard deviations.
_REACH = 8.0


class PriorMixture(eqx.Module):
    """Gaussians over the stretched parameters, in which a uniform prior is a standard normal.

    The stretch maps the box onto all of space, so the density is normalised exactly, and its
    marginals and conditionals have closed forms.

    Attributes:
        shares: (component,), which sum to 1.
        centres: (component, parameter).
        whitenings: The inverse Cholesky factors of the covariances.
    """

    shares: np.ndarray | Array
    centres: np.ndarray | Array
    whitenings: np.ndarray | Array

    @classmethod
    def of(cls, shares: Any, centres: Any, covariances: Any) -> "PriorMixture":
        """Build one from its covariances, on the host."""
        return cls(shares, centres, np.tril(np.linalg.inv(np.linalg.cholesky(covariances))))

    def select(self, columns: Any) -> "PriorMixture":
        """The marginal of some parameters, in the given order."""
        roots = np.linalg.inv(np.asarray(self.whitenings, float))[:, columns]
        return self.of(self.shares, np.asarray(self.centres)[:, columns], roots @ roots.mT)

    def embed(self, first: int, dimensions: int) -> "PriorMixture":
        """The same among more parameters, whose distributions it leaves alone."""
        count, size = self.centres.shape
        centres, own = np.zeros((count, dimensions)), slice(first, first + size)
        whitenings = np.tile(np.eye(dimensions), (count, 1, 1))
        centres[:, own], whitenings[:, own, own] = self.centres, self.whitenings
        return PriorMixture(self.shares, centres, whitenings)

    def to_quantiles(self, uniform: np.ndarray) -> np.ndarray:
        """Each parameter's quantile given the earlier ones, from those under the uniform prior."""
        from scipy.special import ndtr, ndtri

        stretched = np.clip(ndtri(np.clip(uniform, 0, 1)), -_REACH, _REACH)
        columns = []
        for k, column in enumerate(stretched.T):
            shares, means, sigmas = self._conditional(stretched[:, :k])
            columns.append((shares * ndtr((column - means) / sigmas)).sum(axis=0))
        return np.column_stack(columns)

    def from_quantiles(self, quantiles: np.ndarray) -> np.ndarray:
        """The inverse of `to_quantiles`, by bisection."""
        from scipy.special import ndtr

        stretched = np.zeros(quantiles.shape)
        for k, column in enumerate(stretched.T):
            shares, means, sigmas = self._conditional(stretched[:, :k])
            for step in _REACH / 2.0 ** np.arange(1, 33):
                below = (shares * ndtr((column - means) / sigmas)).sum(axis=0)
                column += np.where(below < quantiles[:, k], step, -step)
        return ndtr(stretched)

    def _conditional(self, earlier: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The shares, means and widths of the next parameter, each (component, row)."""
        from scipy.special import softmax

        shares, centres, whitenings = (np.asarray(a, float) for a in jax.tree.leaves(self))
        k, scales = earlier.shape[1], np.diagonal(whitenings, axis1=1, axis2=2)
        white = whitenings[:, : k + 1, :k] @ (earlier.T - centres[:, :k, None])
        heights = np.log(shares) + np.log(scales[:, :k]).sum(axis=1)
        shares = softmax(heights[:, None] - (white[:, :k] ** 2).sum(axis=1) / 2, axis=0)
        sigmas = 1 / scales[:, k, None]
        return shares, centres[:, k, None] - sigmas * white[:, k], sigmas


@jax.jit
def log_excess(mixture: PriorMixture, stretched: Array) -> Array:
    """The log of the mixture over a standard normal, at points (..., parameter)."""
    points = stretched.reshape(1, -1, stretched.shape[-1])
    offsets = points - mixture.centres[:, None]
    white = (offsets[:, :, None] * mixture.whitenings[:, None]).sum(axis=-1)
    heights = jnp.log(mixture.shares) + jnp.log(jnp.diagonal(mixture.whitenings, 0, 1, 2)).sum(1)
    each = heights[:, None] + ((points - white) * (points + white)).sum(axis=-1) / 2
    return jax.nn.logsumexp(each, axis=0).reshape(stretched.shape[:-1])
