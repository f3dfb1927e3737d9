"""A Fisher matrix, and the forecasts that follow from it."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values, is_traced, nan_unless, require
from jaxlens.cosmology.parameters import as_real
from jaxlens.inference._whitening import namespace, precise, whitening

#: Information must exceed twice its Monte Carlo error in every direction.
_LARGEST_RELATIVE_ERROR = 0.5


class Fisher(eqx.Module):
    """The result of `gaussian_field_fisher` or `fisher_matrix`.

    Concrete results are NumPy float64, because the inverse of a nearly degenerate matrix
    needs the digits. A forecast describes a Gaussian posterior around one point: where that
    is as wide as the prior, or the degeneracy curves, the real posterior differs.

    Attributes:
        matrix: The Fisher matrix, `(parameter, parameter)`.
        scatter: The Monte Carlo covariance of its entries, with four axes; None if it is exact.

    Example:
        >>> fisher = Fisher(np.diag([4.0, 9.0, 0.0])).with_prior([np.inf, np.inf, 0.1])
        >>> round(float(fisher.fom([0, 1])), 6)
        6.0
    """

    matrix: np.ndarray | Array
    scatter: np.ndarray | None = eqx.field(default=None, repr=False)

    @property
    def error(self) -> np.ndarray:
        """The Monte Carlo standard error of each entry of `matrix`."""
        if self.scatter is None:
            return np.zeros(self.matrix.shape)
        return np.sqrt(np.einsum("abab->ab", self.scatter))

    @property
    def covariance(self) -> np.ndarray | Array:
        """The inverse of `matrix`.

        Raises:
            ValueError: Some combination of parameters is unconstrained, or the information
                on it is less than twice its Monte Carlo error.
        """
        advice = "fix a parameter, or add a prior by with_prior"
        if self.scatter is not None:
            advice = f"use more simulations, {advice}"
        message = f"the Fisher matrix leaves a combination of parameters undetermined: {advice}"
        root = whitening(self.matrix, message)
        if self.scatter is not None and not is_traced(root):
            noise = np.einsum("ia,jb,kc,ld,abcd->ijkl", *[root] * 4, self.scatter, optimize=True)
            largest = np.linalg.eigvalsh(noise.reshape(root.size, root.size))[-1]
            require(largest < _LARGEST_RELATIVE_ERROR**2, message)
        with jax.default_matmul_precision("highest"):
            return root.swapaxes(-1, -2) @ root

    def fom(self, parameters: Sequence[int] | np.ndarray | None = None) -> Any:
        """1 / sqrt(det covariance), as in `figure_of_merit`.

        Args:
            parameters: The indices of those to keep; all by default. The others are
                marginalised over.
        """
        kept = self._indices(parameters)
        block = self.covariance[..., kept[:, None], kept]
        xp = namespace(block)
        return xp.exp(-xp.linalg.slogdet(block)[1] / 2)

    def fom_error(self, parameters: Sequence[int] | np.ndarray | None = None) -> float:
        """The Monte Carlo standard error of `fom`, to first order."""
        kept = self._indices(parameters)
        if self.scatter is None:
            return 0.0
        rows = self.covariance[kept]
        slope = self.fom(kept) / 2 * rows.T @ np.linalg.solve(rows[:, kept], rows)
        return float(np.sqrt(np.einsum("ab,abcd,cd", slope, self.scatter, slope)))

    def with_prior(self, sigma: Values) -> "Fisher":
        """Add independent Gaussian priors.

        Args:
            sigma: The standard deviation of each parameter; `numpy.inf` for no prior. That
                of a uniform prior is its width over sqrt(12), but a Gaussian stands in for
                its edges only roughly.
        """
        if self.scatter is None and not is_traced(self.matrix):
            diagonal = np.diagonal(self.matrix, axis1=-2, axis2=-1)
            require(diagonal >= 0, "the Fisher matrix has a negative diagonal")
        widths, size = precise(as_real("sigma", sigma)), self.matrix.shape[-1]
        require(widths.shape == (size,), f"sigma must have shape ({size},), not {widths.shape}")
        valid = require(widths > 0, "sigma must be positive; numpy.inf means no prior")
        xp = namespace(widths, self.matrix)
        prior = xp.broadcast_to(xp.diag(widths**-2), self.matrix.shape)
        prior = nan_unless(valid, prior) if is_traced(valid) else prior
        return Fisher(self.matrix + prior, self.scatter)

    def _indices(self, parameters: Any) -> np.ndarray:
        size = self.matrix.shape[-1]
        return np.arange(size) if parameters is None else as_indices("parameters", parameters, size)


def as_indices(name: str, indices: Any, size: int) -> np.ndarray:
    """Check a list of distinct indices."""
    kept = np.asarray(indices)
    valid = kept.ndim == 1 and kept.dtype.kind in "iu" and np.all((kept >= 0) & (kept < size))
    if not valid or not 0 < len(kept) == len(set(kept.tolist())):
        raise ValueError(f"{name} must be distinct indices from 0 to {size - 1}, not {indices}")
    return kept


def as_point(theta: Values) -> tuple[Any, Any]:
    """Convert the point of a forecast, and say whether it is finite."""
    point = as_real("theta", theta)
    require(point.ndim == 1 and point.size, f"theta must be a vector, not of shape {point.shape}")
    return point, require(abs(point) < np.inf, "theta holds NaN or infinite values")


def as_argument(function: Callable) -> Any:
    """A function as a pytree, so that it can be passed through jit with the arrays it holds."""
    if isinstance(function, eqx.Module | jax.tree_util.Partial):
        return function
    # A new function is traced anew, so it sees the present values of the globals that it reads.
    return jax.tree_util.Partial(lambda *arguments: function(*arguments))
