"""Predicted shear correlation functions, averaged over angular bins on the curved sky."""

import itertools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import Values, as_floating, is_traced, require
from jaxlens.cosmology.background import gauss_legendre
from jaxlens.geometry.wigner import wigner_d
from jaxlens.summaries.correlation import data_vector

#: The sum over multipoles fades out as an error function of ell theta, with this centre
#: and width, and ends where that is 3e-7. Beyond it a smooth spectrum's terms cancel.
_FADE, _FADE_WIDTH, _FADE_END = 30.0, 5.0, 55.0
#: The sum for this angle runs to ell = 1.9 million.
_SMALLEST_ARCMIN = 0.1
_SPLINE_DEGREE = 5
#: Terms of the sum tabulated at once.
_CHUNK = 2**23


class TheoryCorrelationPlan(eqx.Module):
    """The matrix from a spectrum at a few multipoles to xi+- in angular bins.

    xi+- is the sum of (2 ell + 1) / (4 pi) C_EE d^ell_(2,+-2)(theta): Chon et al.,
    "Fast estimation of polarization power spectra using correlation functions"
    (arXiv:astro-ph/0303414). It is averaged over each bin's area, as when pairs
    are counted on a wide survey, with C_EE = (ell + 2)(ell - 1) / (ell (ell + 1)) C_kappa.
    The spectrum between the plan's multipoles is a spline, so it must be smooth.

    Build the plan with float64 enabled to use it in float64.

    Args:
        edges_arcmin: Increasing edges of the bins, from 0.1 arcmin to 180 degrees.
        ells_per_decade: The density of the logarithmic grid of multipoles. The
            default resolves the baryon oscillations of lensing spectra.

    Attributes:
        ell: Where to evaluate the spectra: from 2 to 55 / (the first edge in radians).
        edges_arcmin: The edges.
        matrix: `(2, angle, ell)`, for xi+ and xi-.

    Example:
        >>> plan = TheoryCorrelationPlan(np.geomspace(25, 250, 6))
        >>> theory_correlation(1e-7 / plan.ell[None], plan).xi_minus.shape
        (1, 5)
    """

    ell: Float[Array, " ells"]
    edges_arcmin: Float[Array, " edges"]
    matrix: Float[Array, "2 angles ells"]

    def __init__(self, edges_arcmin: Values, ells_per_decade: Any = 16) -> None:
        if is_traced(edges_arcmin):
            raise ValueError("edges_arcmin is traced: build the plan outside jit and pass it in")
        edges = np.asarray(as_floating("edges_arcmin", edges_arcmin))
        require(
            edges.ndim == 1
            and edges.size > 1
            and edges.dtype.kind == "f"
            and (np.diff(edges) > 0).all()
            and np.float32(_SMALLEST_ARCMIN) * (1 - 1e-6) <= edges[0] < edges[-1] <= 180 * 60,
            f"edges_arcmin must be two or more increasing angles from {_SMALLEST_ARCMIN} "
            f"to 10800, not {edges}",
        )
        require(
            3 <= ells_per_decade <= 100,
            f"ells_per_decade must be from 3 to 100, not {ells_per_decade}",
        )
        edges_rad = np.radians(edges.astype(float) / 60)
        lmax = math.ceil(_FADE_END / edges_rad[0])
        count = max(math.ceil(ells_per_decade * math.log10(lmax / 2)), _SPLINE_DEGREE) + 1
        ell = np.geomspace(2, lmax, count)
        theta, averages = _bin_quadrature(edges_rad)
        self.ell, self.edges_arcmin = jnp.asarray(ell), jnp.asarray(edges)
        self.matrix = jnp.asarray(averages @ _point_matrix(ell, theta))


class TheoryCorrelation(eqx.Module):
    """Predicted correlation functions, each `(..., pair, angle)`.

    Attributes:
        xi_plus: <tt> + <xx>.
        xi_minus: <tt> - <xx>.
    """

    xi_plus: Array
    xi_minus: Array

    @property
    def vector(self) -> Float[Array, "..."]:
        """All of xi+, pair by pair, and then all of xi-, as in `ShearCorrelation.vector`."""
        return data_vector(jnp.atleast_2d(self.xi_plus), jnp.atleast_2d(self.xi_minus))


def theory_correlation(spectra: Values, plan: TheoryCorrelationPlan) -> TheoryCorrelation:
    """Turn spectra of the convergence into bin-averaged xi+ and xi- of a pure E-mode shear.

    Args:
        spectra: `(..., pair, ell)` at `plan.ell`, as from `convergence_spectra`.
        plan: The angular bins.
    """
    spectra = as_floating("spectra", spectra)
    if spectra.shape[-1:] != plan.ell.shape or spectra.dtype.kind == "c":
        raise ValueError(
            f"spectra is {spectra.dtype} of shape {spectra.shape}, but must be real and "
            f"end in the {plan.ell.size} multipoles of plan.ell"
        )
    if not is_traced(spectra):
        require(np.isfinite(spectra), "spectra holds NaN, infinite or masked values")
    return _theory_correlation(spectra, plan.matrix)


@jax.jit
def _theory_correlation(spectra: Array, matrix: Array) -> TheoryCorrelation:
    both = jnp.einsum("sal,...l->s...a", matrix.astype(spectra.dtype), spectra, precision="highest")
    return TheoryCorrelation(*both)


def _bin_quadrature(edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Increasing angles, and the `(bin, angle)` weights of means over area."""
    from scipy.linalg import block_diag

    angles, weights = [], []
    for low, high in itertools.pairwise(edges):
        width = math.log(high / low)
        # xi is smooth in log(theta), however fast the terms of its sum oscillate.
        t, dt = gauss_legendre(2 + math.ceil(4 * width + 4 * (high - low)))
        angles.append(low * np.exp(width * t))
        area = np.sin(angles[-1]) * angles[-1] * dt
        weights.append(area / area.sum())
    return np.concatenate(angles), block_diag(*weights)


def _point_matrix(nodes: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """`(2, angle, node)`: xi+- at increasing angles, per unit spectrum at each node."""
    from scipy.interpolate import BSpline, make_interp_spline
    from scipy.special import erfc

    # ell C_ell varies least, so that is what is interpolated, in log(ell).
    spline = make_interp_spline(np.log(nodes), np.diag(nodes), _SPLINE_DEGREE)
    ell = np.arange(2.0, nodes[-1] + 0.5)
    basis = BSpline.design_matrix(np.log(ell), spline.t, spline.k, extrapolate=True)
    factor = (2 * ell + 1) / (4 * np.pi) * (ell + 2) * (ell - 1) / (ell**2 * (ell + 1))
    matrix, done = np.empty((2, theta.size, nodes.size)), 0
    while done < theta.size:
        lmax = min(math.ceil(_FADE_END / theta[done]), int(ell[-1]))
        rows = slice(done, done + max(_CHUNK // lmax, 1))
        phase = np.outer(ell[: lmax - 1], theta[rows])
        fade = erfc((phase - _FADE) / (2**0.5 * _FADE_WIDTH)) * (factor[: lmax - 1, None] / 2)
        for part, spin in zip(matrix, (2, -2), strict=True):
            terms = wigner_d(lmax, 2, spin, np.cos(theta[rows]))[2:] * fade
            part[rows] = (basis[: lmax - 1].T @ terms).T @ spline.c
        done = rows.stop
    return matrix
