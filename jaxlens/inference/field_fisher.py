"""All the information in a Gaussian field."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values, is_traced, nan_unless, require
from jaxlens.cosmology.parameters import as_real
from jaxlens.geometry import Geometry, Sphere
from jaxlens.geometry.base import check_spin
from jaxlens.inference._whitening import namespace, precise, whitening
from jaxlens.inference.fisher import Fisher, as_argument, as_point
from jaxlens.simulate.gaussian import as_spectra
from jaxlens.simulate.lognormal import pixel_variance


def gaussian_field_fisher(
    spectra: Callable,
    theta: Values,
    geometry: Geometry,
    *,
    spin: int,
    ell_range: Values = (0, math.inf),
    f_sky: Values = 1.0,
) -> Fisher:
    """The exact Fisher matrix of unmasked, tomographic Gaussian fields of zero mean.

    It is the sum of tr(C^-1 dC/da C^-1 dC/db) / 2 over the real modes (Tegmark, Taylor and
    Heavens, "Karhunen-Loeve eigenvalue problems in cosmology", arXiv:astro-ph/9603021). No
    summary of such fields holds more. A sphere has 2 ell + 1 modes at each multipole up to
    `lmax`. A patch is periodic and has one for each pixel, including those beyond its
    Nyquist multipole. This works under jit, vmap and grad.

    Args:
        spectra: `spectra(theta)` gives signal plus noise in steradians at
            `geometry.spectrum_ell`: `(bin, bin, nodes)`, or `(nodes,)` for one field. It is
            differentiated in forward mode. White noise is the variance of one component
            of a pixel times its area. It is compiled as `simulate` is in `fisher_matrix`.
        theta: The parameters, a vector.
        geometry: A `Patch`, or a `Sphere`, which may be built with `spins=()`.
        spin: 0 for real maps. 2 for shear: `spectra` is then that of the E modes, B modes
            are taken to hold no information, and ell < 2 on a sphere and the mean of a patch
            are left out.
        ell_range: The multipoles [lo, hi) that count. `spectra` may hold anything elsewhere.
        f_sky: The share of `geometry` that is observed. It scales the matrix, which only
            approximates a mask.

    Example:
        The variance of 100 pixels is measured to sqrt(2 / 100):

        >>> from jaxlens.geometry import Patch
        >>> patch = Patch((10, 10), 5.0)
        >>> def white(theta):
        ...     return theta[0] * jnp.ones_like(patch.spectrum_ell)
        >>> gaussian_field_fisher(white, [1.0], patch, spin=0).covariance.round(6).tolist()
        [[0.02]]
    """
    check_spin(spin)
    point, valid = as_point(theta)
    limits, share = as_real("ell_range", ell_range), as_real("f_sky", f_sky)
    require(limits.shape == (2,), f"ell_range must be (lo, hi), not {ell_range}")
    require(share.shape == (), f"f_sky must be a number, not of shape {share.shape}")
    valid &= require((share > 0) & (share <= 1), f"f_sky must be in (0, 1], not {f_sky}")
    low, high = limits
    valid &= require((low >= 0) & (low < high), f"ell_range needs 0 <= lo < hi, not {ell_range}")
    if isinstance(geometry, Sphere):
        message = f"ell_range is {ell_range}, but this Sphere has lmax = {geometry.lmax}"
        valid &= require((high <= geometry.lmax + 1) | (high == np.inf), message)
    else:
        corner = 1.5 * 10800 / min(geometry.sides_arcmin)  # type: ignore[attr-defined]
        message = f"ell_range is {ell_range}, but this Patch has no mode beyond {corner:.0f}"
        valid &= require((high <= corner) | (high == np.inf), message)

    lowest = spin if isinstance(geometry, Sphere) else spin * np.finfo(np.float32).tiny
    results = _differentiate(as_argument(spectra), point, geometry, limits, lowest)
    xp = namespace(results, share)
    modes, covariance, slopes = results if xp is jnp else map(np.asarray, results)
    valid &= require(modes.sum() > 0, f"no mode lies in ell_range = {ell_range}")
    valid &= require(xp.isfinite(slopes), "spectra(theta) has NaN or infinite derivatives")
    root = whitening(
        covariance,
        "spectra(theta) must be finite, symmetric and positive definite at every multipole: "
        "add the noise, or narrow ell_range",
    )
    with jax.default_matmul_precision("highest"):
        white = root[None] @ precise(slopes) @ root.swapaxes(1, 2)[None]
        scores = (white * xp.sqrt(precise(modes))[None, :, None, None]).reshape(len(point), -1)
        matrix = share / 2 * (scores @ scores.T)
    return Fisher(nan_unless(valid, matrix) if is_traced(matrix) else matrix)


@jax.jit
def _differentiate(
    spectra: Any, theta: Array, geometry: Geometry, limits: Array, lowest: Any
) -> tuple[Array, Array, Array]:
    """The modes at each node, C `(node, bin, bin)` and its derivatives, parameters first."""
    # As in `BandPlan`, a multipole within one part in a million of an edge is on it.
    ell = geometry.spectrum_ell * (1 + 1e-6)
    kept = (ell >= jnp.maximum(limits[0], lowest)) & (ell < limits[1])
    # Each real mode adds its C_ell over the area to the variance of a pixel.
    area = geometry.pixel_area_sr * math.prod(geometry.pixel_shape)
    modes = jnp.rint(area * jax.grad(pixel_variance)(jnp.zeros_like(ell), geometry))

    def matrices(point: Array) -> tuple[Array, Array]:
        values = as_spectra("spectra(theta)", spectra(point), geometry)[0]
        values = values[None, None] if values.ndim == 1 else values
        if values.ndim != 3 or values.shape[0] != values.shape[1]:
            raise ValueError(f"spectra(theta) must be (bin, bin, nodes), not {values.shape}")
        unit = jnp.eye(len(values), dtype=values.dtype)[None]
        return (jnp.where(kept[:, None, None], jnp.moveaxis(values, -1, 0), unit),) * 2

    slopes, covariance = jax.jacfwd(matrices, has_aux=True)(theta)
    return (modes * kept).astype(covariance.dtype), covariance, jnp.moveaxis(slopes, -1, 0)
