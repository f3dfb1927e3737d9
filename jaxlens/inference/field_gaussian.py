"""The exact likelihood and Fisher matrix of the masked shear of Gaussian shells.

Without a mask the covariance C, in units of the noise, is a small matrix for each Fourier
mode, and so is its inverse P. With the hidden pixels h, that of the observed ones has the
inverse P - P[:, h] P[h, h]^-1 P[h, :] and the determinant det C det P[h, h]. So only a matrix
over the hidden pixels is ever factorised.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import Values, require
from jaxlens.inference.field_model import FieldModel
from jaxlens.inference.fisher import Fisher
from jaxlens.lensing import shear_from_convergence

#: The largest dense matrix, of 290 MB.
_MOST_HIDDEN = 6000
#: Pixels of observations that are transformed at once.
_PIXELS_AT_ONCE = 2**19


def gaussian_field_log_likelihood(
    model: FieldModel, theta: Values, gamma: Values
) -> Float[np.ndarray, "..."]:
    """The normalised log density of the unmasked pixels, with the shells integrated out.

    This runs on the host in float64. It factorises one matrix for each row of `theta`,
    which all the observations share. The matrix has a row for each component of each masked
    pixel of each slice, and more than 6,000 are refused.

    Args:
        model: A `FieldModel` with `lognormal=False`.
        theta: Parameters within the prior, `(..., parameter)`.
        gamma: Observations, `(..., slice, ny, nx)`. Masked pixels may hold anything.

    Returns:
        The leading axes of `gamma`, followed by those of `theta`.
    """
    return np.asarray(-gaussian_field_terms(model, theta, gamma).sum(axis=0) / 2)


def gaussian_field_terms(model: FieldModel, theta: Values, gamma: Values) -> np.ndarray:
    """The two terms of minus twice the log likelihood: chi-squared, and the normalisation."""
    from scipy import fft, linalg

    holes, theta, gamma = Holes(model), model.prior.as_parameters(theta), model.as_observed(gamma)
    points = [model.as_theta(point) for point in theta.reshape(-1, theta.shape[-1])]
    maps, sigma = gamma.reshape(-1, *gamma.shape[-3:]), np.asarray(model.noise_sigma, float)
    size = max(_PIXELS_AT_ONCE // maps[0].size, 1)
    squares, pieces = [], []
    for start in range(0, len(maps), size):
        scaled = maps[start : start + size] / sigma[:, None, None]
        modes = fft.rfft2(np.stack([scaled.real, scaled.imag], 2), norm="ortho")
        e_modes = (modes * holes.response.conj()).sum(2).reshape(len(scaled), len(sigma), -1)
        pieces.append(np.ascontiguousarray(e_modes.T))
        squares.append((abs(scaled) ** 2).sum((1, 2, 3)))
    constant = model.mask.sum() * np.log(2 * np.pi * sigma**2).sum()

    def at(point: Any) -> np.ndarray:
        inverse, log_det = holes.inverse(_signal(model, point)[0])
        wiener = np.eye(len(sigma)) - inverse
        root = holes.factorise(wiener)
        explained = []
        for e_modes in pieces:
            filtered = (wiener @ e_modes.view(float)).view(complex)
            inside = linalg.solve_triangular(
                root, holes.shear_inside(filtered.T).T, lower=True, check_finite=False
            )
            products = np.einsum(
                "kar,kar,k->r", e_modes.view(float), filtered.view(float), holes.copies
            )
            explained.append(products.reshape(-1, 2).sum(1) + (inside**2).sum(0))
        chi2 = np.concatenate(squares) - np.concatenate(explained)
        norm = log_det + 2 * (np.log(np.diag(root)).sum() + constant)
        return np.stack(np.broadcast_arrays(chi2, norm))

    return np.stack([*map(at, points)], -1).reshape(2, *gamma.shape[:-3], *theta.shape[:-1])


def masked_field_fisher(model: FieldModel, theta: Values) -> Fisher:
    """The exact Fisher matrix of `gaussian_field_log_likelihood`, whose limits it shares.

    Without a mask it is that of `gaussian_field_fisher`. The derivatives are those of the
    model's table.

    Args:
        model: A `FieldModel` with `lognormal=False`.
        theta: One vector of parameters, within the prior.
    """
    from scipy.linalg import cho_solve

    holes = Holes(model)
    signal, slopes = (np.asarray(x, float) for x in _signal(model, model.as_theta(theta)))
    inverse, _ = holes.inverse(signal)
    root = holes.factorise(np.eye(inverse.shape[-1]) - inverse)

    def solved(kernel: np.ndarray) -> np.ndarray:
        return cho_solve((root, True), holes.between(kernel), check_finite=False)

    scores = inverse @ slopes
    singles = [solved(score @ inverse) for score in scores]
    matrix = np.einsum("ikab,jkba,k->ij", scores, scores, holes.copies)
    for i, j in zip(*np.triu_indices(len(matrix)), strict=True):
        double = solved(scores[i] @ scores[j] @ inverse)
        matrix[i, j] += np.sum(singles[i] * singles[j].T) - 2 * np.trace(double)
        matrix[j, i] = matrix[i, j]
    return Fisher(matrix / 2)


class Holes:
    """Operators on E modes, `(mode, slice, slice)`, as matrices over the hidden pixels.

    Their rows run over the slices, then the two components, then the pixels.
    """

    def __init__(self, model: FieldModel) -> None:
        require(not model.lognormal, "model must have lognormal=False; else use sample_field")
        self.shape, self.hidden = model.patch.shape, np.nonzero(~np.asarray(model.mask))
        self.size = 2 * len(model.noise_sigma) * len(self.hidden[0])
        require(
            self.size <= _MOST_HIDDEN,
            f"mask hides {self.size} numbers (2 components x slices x pixels), but the exact "
            f"likelihood is limited to {_MOST_HIDDEN}: use larger pixels, or sample_field",
        )
        point = np.zeros(self.shape)
        point[0, 0] = 1
        shear = np.asarray(shear_from_convergence(point, model.patch), complex)
        response = np.fft.rfft2([shear.real, shear.imag])
        # Each mode turns and keeps its size, which float32 would not know well enough.
        norm = np.linalg.norm(response, axis=0)
        self.response = response / np.where(norm > 0.5, norm, np.inf)
        self.copies = model.copies * (norm > 0.5).ravel()

    def inverse(self, signal: Any) -> tuple[np.ndarray, float]:
        """The inverse of signal plus unit noise in each mode, and the whole log determinant."""
        covariance = np.asarray(signal, float) + np.eye(signal.shape[-1])
        return np.linalg.inv(covariance), float(np.linalg.slogdet(covariance)[1] @ self.copies)

    def between(self, kernel: np.ndarray) -> np.ndarray:
        """An operator's elements between the hidden pixels."""
        slices = kernel.shape[-1]
        plane = np.moveaxis(kernel, 0, -1).reshape(slices, 1, slices, 1, self.shape[0], -1)
        turned = plane * self.response[:, None, None] * self.response.conj()
        lags = np.fft.irfft2(turned, self.shape).reshape(2 * slices, 2 * slices, *self.shape)
        dy, dx = (np.subtract.outer(at, at) for at in self.hidden)
        return lags[:, :, dy, dx].swapaxes(1, 2).reshape(self.size, self.size)

    def factorise(self, wiener: np.ndarray) -> np.ndarray:
        """The Cholesky factor of P[h, h], given the filter 1 - P."""
        from scipy.linalg import cholesky

        return cholesky(np.eye(self.size) - self.between(wiener), lower=True, check_finite=False)

    def shear_inside(self, e_modes: np.ndarray) -> np.ndarray:
        """The shear of `(row, slice, mode)` in the hidden pixels, `(row, size)`."""
        from scipy.fft import irfft2

        plane = np.ascontiguousarray(e_modes).reshape(*e_modes.shape[:2], 1, self.shape[0], -1)
        maps = irfft2(plane * self.response, self.shape, norm="ortho", overwrite_x=True)
        return maps[..., *self.hidden].reshape(len(maps), self.size)


@jax.jit
def _signal(model: FieldModel, theta: Array) -> tuple[Array, Array]:
    """The covariance of the E modes over the noise, `(mode, slice, slice)`, and its slopes."""

    def covariance(theta: Array) -> tuple[Array, Array]:
        spectra, _, weights = model.targets(theta)
        weights /= model.noise_sigma[:, None]
        power = model.patch.per_mode(model.windowed(spectra)) / model.patch.pixel_area_sr
        return (jnp.einsum("as,sk,bs->kab", weights, power, weights, precision="highest"),) * 2

    slopes, signal = jax.jacfwd(covariance, has_aux=True)(theta)
    return signal, jnp.moveaxis(slopes, -1, 0)
