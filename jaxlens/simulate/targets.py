"""What simulated shells should look like: their spectra on a geometry, and their skewness."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens.cosmology.limber import project_shells
from jaxlens.cosmology.parameters import Cosmology
from jaxlens.cosmology.table import PowerTable
from jaxlens.geometry.base import Geometry

#: The spacing in log(ell + 1/2) at which spectra are computed, before cubic interpolation.
_STEP = 0.15

#: The range of ell R that contributes to the variance in a disc of radius R.
_DISC_RANGE = (0.03, 12.0)


def shell_targets(
    cosmo: Cosmology, z_edges: Array, geometry: Geometry, power: PowerTable | None
) -> tuple[Array, Array, Array]:
    """Compute each shell's statistics from one short table of its Limber spectrum.

    Returns:
        The spectra at `geometry.spectrum_ell`, the lognormal shifts before
        `physical_shift` caps them, and whether `power` covers the geometry's multipoles.
    """
    dtype = z_edges.dtype
    side = math.sqrt(geometry.pixel_area_sr)
    # The mean of a patch stands for all the modes below its fundamental, and
    # takes the power at half of that. On the sphere this floor is 0.
    floor = max(math.pi / (max(geometry.pixel_shape) * side), 0.5)
    log_nu, disc = _table(floor, side / math.sqrt(math.pi))
    nu = jnp.asarray(np.exp(log_nu), dtype)
    table, covered = project_shells(cosmo, nu - 0.5, z_edges, power)
    table *= nu[None]

    wanted = jnp.maximum(geometry.spectrum_ell.astype(dtype) + 0.5, floor)
    gap = abs((jnp.log(wanted)[None] - jnp.asarray(log_nu, dtype)[:, None]) / _STEP)
    spectra = jnp.matmul(table, _cubic(gap) / wanted[None], precision="highest")
    variance, slope = jnp.matmul(jnp.asarray(disc, dtype), table.T, precision="highest")
    covered |= (nu < floor) | (nu > wanted.max())
    return spectra, _shift(variance, slope), covered.all()


def physical_shift(shift: Array) -> Array:
    """Cap shifts at 1, above which densities could be negative."""
    return jnp.where((shift > 1) | (shift <= 0), 1, shift)


def _cubic(gap: Array) -> Array:
    """The Catmull-Rom weight of a node, a number of steps away."""
    inner = 1 + gap**2 * (1.5 * gap - 2.5)
    outer = (1 - gap) * (2 - gap) ** 2 / 2
    return jnp.where(gap < 1, inner, jnp.where(gap < 2, outer, 0))


@functools.cache
def _table(floor: float, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Nodes in log nu, for nu = ell + 1/2, and weights on nu C for a disc of `radius`.

    The two rows of weights give the variance and its derivative by log radius.
    """
    from scipy.special import j1

    start = math.log(min(floor, max(_DISC_RANGE[0] / radius, 0.5))) - _STEP
    log_nu = np.arange(start, math.log(_DISC_RANGE[1] / radius) + _STEP, _STEP)
    fine = np.linspace(log_nu[0], log_nu[-1], 16 * log_nu.size)
    hats = np.maximum(1 - abs(np.subtract.outer(fine, log_nu)) / _STEP, 0)
    x = np.exp(fine) * radius
    window = (2 * j1(x) / x) ** 2
    measure = np.exp(fine) * (fine[1] - fine[0]) / (2 * np.pi)
    # By parts, the derivative falls on the spectrum, so that the integral converges quickly.
    variance = (window * measure) @ hats
    derivative = np.gradient(np.eye(log_nu.size), _STEP, axis=0, edge_order=2)
    return log_nu, np.stack([variance, -variance - variance @ derivative])


def _shift(variance: Array, slope: Array) -> Array:
    """Solve 3 / shift + variance / shift^3 = S3, for the tree-level S3 of a disc.

    S3 is that of Bernardeau, "The angular correlation hierarchy in the
    quasilinear regime" (arXiv:astro-ph/9502089).
    """
    variance = jnp.where(variance == 0, 1, variance)
    skewness = 36 / 7 + 1.5 * slope / variance
    sigma = jnp.sqrt(variance)
    return 1 / (2 / sigma * jnp.sinh(jnp.arcsinh(skewness * sigma / 2) / 3))
