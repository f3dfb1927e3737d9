"""The exact posterior of one or two parameters, from the masked shear of Gaussian shells."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import Values, as_floating, require, whole_number
from jaxlens.inference.chebyshev import ChebyshevBasis
from jaxlens.inference.field_gaussian import Holes, gaussian_field_terms
from jaxlens.inference.field_model import FieldModel
from jaxlens.inference.prior import Prior
from jaxlens.networks.data import host_rng

#: The largest error of the polynomial in the log likelihood.
_TOLERANCE = 0.05
#: The widest cell, in standard deviations. It adds 2% to a variance.
_WIDEST_CELL = 0.5


class GaussianFieldPosterior(eqx.Module):
    """The posterior that no summary of Gaussian shells can beat.

    `summarise` turns each observation into its `gaussian_field_log_likelihood` at a grid of
    cosmologies. That is the costly step, so give it all the observations at once. Its result
    loses no information, and is the `x_observed` of the other methods and the `x` of
    `calibrate`. They interpolate it by a polynomial, and normalise and sample it on a fine grid
    of cells. All of this runs on the host, and cannot be traced.

    Args:
        model: A `FieldModel` with `lognormal=False` and one or two free parameters.
        degree: That of the polynomial. There are `degree + 1` nodes for each parameter.
            `summarise` raises if the polynomial misses a log likelihood by more than 0.05.
        cells: The cells across each parameter's prior. A posterior whose standard deviation
            spans fewer than two of them raises.

    Attributes:
        prior: That of the model.
        nodes: The cosmologies of the grid, `(node, parameter)`.
    """

    model: FieldModel = eqx.field(repr=False)
    prior: Prior
    nodes: np.ndarray
    basis: ChebyshevBasis = eqx.field(repr=False)
    fit: np.ndarray = eqx.field(repr=False)
    centres: np.ndarray = eqx.field(repr=False)
    cell_terms: np.ndarray = eqx.field(repr=False)
    cell_log_prior: np.ndarray = eqx.field(repr=False)

    def __init__(self, model: FieldModel, *, degree: Any = 10, cells: Any = 200) -> None:
        count = len(model.names)
        require(count <= 2, f"model must have one or two free parameters, not {count}")
        Holes(model)  # Refuses lognormal shells, and masks that hide too much.
        degree, cells = whole_number("degree", degree, 3), whole_number("cells", cells, 8)
        low, high = np.asarray(model.prior.low, float), np.asarray(model.prior.high, float)
        self.model, self.prior, self.basis = model, model.prior, ChebyshevBasis(low, high, degree)
        # With one parameter, a node more than the terms leaves a residual to check.
        roots = np.polynomial.chebyshev.chebpts1(degree + 3 - count)
        self.nodes = self.basis.parameters(_mesh(roots, count).reshape(-1, count))
        self.fit = np.linalg.pinv(self.basis.on_host(self.nodes)).T
        self.centres = low + (high - low) * _mesh((np.arange(cells) + 0.5) / cells, count)
        self.cell_terms = self.basis.on_host(self.centres.reshape(-1, count)).T.copy()
        self.cell_log_prior = np.asarray(self.prior.log_prob(self.centres), float)

    def summarise(self, gamma: Values) -> Float[np.ndarray, "... node"]:
        """The log likelihood of shear `(..., slice, ny, nx)` at `nodes`, less its largest value.

        Raises:
            ValueError: The chi-squared of the likeliest nodes is far from that of the noise.
        """
        chi_squared, norm = gaussian_field_terms(self.model, self.nodes, gamma)
        x = -(chi_squared + norm) / 2
        self.model.require_fit(np.take_along_axis(chi_squared, x.argsort()[..., -4:], axis=-1))
        x -= x.max(-1, keepdims=True)
        self._coefficients(x)
        return x

    def sample(
        self, key: Array, x_observed: Values, n: int | np.integer
    ) -> Float[np.ndarray, "... n parameter"]:
        """Draw `n` independent samples for each result of `summarise`."""
        return self.sample_with_log_prob(key, x_observed, n)[0]

    def sample_with_log_prob(
        self, key: Array, x_observed: Values, n: int | np.integer
    ) -> tuple[Float[np.ndarray, "... n parameter"], Float[np.ndarray, "... n"]]:
        """The samples of `sample`, and their log densities."""
        coefficients, n, rng = self._coefficients(x_observed), whole_number("n", n), host_rng(key)
        batch, centres = coefficients.shape[:-1], self.centres.reshape(-1, self.prior.dimensions)
        theta, log_norm = np.empty((*batch, n, centres.shape[1])), np.empty((*batch, 1))
        for row in np.ndindex(batch):
            mass, log_norm[row] = self._cells(coefficients[row])
            theta[row] = centres[np.searchsorted(mass.cumsum()[:-1], rng.random(n))]
        theta += rng.uniform(-0.5, 0.5, theta.shape) * self._sides
        return theta, self._unnormalised(theta, coefficients[..., None, :]) - log_norm

    def log_prob(self, theta: Values, x_observed: Values) -> Float[np.ndarray, "..."]:
        """The normalised log density; -inf outside the prior. Leading axes broadcast."""
        theta, coefficients = self.prior.as_parameters(theta), self._coefficients(x_observed)
        require(~np.isnan(theta), "theta holds NaN")
        log_norm = np.empty(coefficients.shape[:-1])
        for row in np.ndindex(log_norm.shape):
            log_norm[row] = self._cells(coefficients[row])[1]
        return np.asarray(self._unnormalised(np.asarray(theta), coefficients) - log_norm)

    @property
    def _sides(self) -> np.ndarray:
        return np.asarray(self.prior.high - self.prior.low) / len(self.centres)

    def _coefficients(self, x_observed: Values) -> np.ndarray:
        x = np.asarray(as_floating("x_observed", x_observed))
        if x.shape[-1:] != (len(self.nodes),) or x.dtype.kind == "c":
            raise ValueError(
                f"x_observed must come from summarise, and be real of shape "
                f"(..., {len(self.nodes)}), not {x.dtype} of shape {x.shape}"
            )
        require(np.isfinite(x), "x_observed holds NaN or infinite values")
        coefficients = x @ self.fit
        error = abs(coefficients @ self.basis.on_host(self.nodes).T - x).max()
        require(
            error <= _TOLERANCE,
            f"a polynomial of degree {self.basis.degree} misses the log likelihood by "
            f"{error:.2g}: raise degree, or narrow the priors",
        )
        return coefficients

    def _unnormalised(self, theta: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        terms = self.basis.on_host(np.clip(theta, self.prior.low, self.prior.high))
        return (terms * coefficients).sum(-1) + np.asarray(self.prior.log_prob(theta))

    def _cells(self, coefficients: np.ndarray) -> tuple[np.ndarray, float]:
        """One observation's mass in each cell, and the logarithm of its normalisation."""
        density = (coefficients @ self.cell_terms).reshape(self.cell_log_prior.shape)
        density += self.cell_log_prior
        peak = density.max()
        mass = np.exp(np.maximum(density - peak, -50))
        total = mass.sum()
        for axis in range(mass.ndim):
            # For a Gaussian, the mean square step is that of the cell over the dispersion.
            steps, weights = np.diff(density, axis=axis), np.delete(mass, 0, axis)
            require(
                np.vdot(weights, steps**2) <= _WIDEST_CELL**2 * weights.sum(),
                f"the posterior is too narrow for {len(mass)} cells: raise cells, or narrow "
                "the priors",
            )
        return mass.ravel() / total, float(peak + np.log(total * self._sides.prod()))


def _mesh(values: np.ndarray, dimensions: int) -> np.ndarray:
    return np.stack(np.meshgrid(*[values] * dimensions, indexing="ij"), -1)
