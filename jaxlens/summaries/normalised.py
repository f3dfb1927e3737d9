"""Summaries in a form whose scatter hardly depends on the amplitude of the field.

Over a wide prior the power varies tenfold, and its scatter with it. A posterior is learnt
faster from logarithms and ratios, which hold the same information.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import Values, as_floating, nan_unless, on_host, require
from jaxlens.summaries._grids import flatten
from jaxlens.summaries.moments import Moments


def normalised_spectra(spectra: Values) -> Float[Array, "*batch feature"]:
    """The logarithm of each auto-spectrum, and the correlation coefficient of each other pair.

    Args:
        spectra: `(..., pair, band)`, such as the `ee` of `band_powers`. The auto-spectra must be
            positive, so leave the noise in.

    Returns:
        `(..., pair x band)`.

    Example:
        >>> normalised_spectra([[1.0], [0.25], [1.0]]).tolist()
        [0.0, 0.25, 0.0]
    """
    values = as_floating("spectra", spectra)
    pairs = values.shape[-2] if values.ndim > 1 and values.dtype.kind == "f" else 0
    bins = math.isqrt(2 * pairs)
    require(
        0 < pairs == bins * (bins + 1) // 2,
        f"spectra must be real (..., pair, band), with all pairs of bins, not {values.shape}",
    )
    require(abs(on_host(values)) < np.inf, "spectra holds NaN or infinite values")
    autos = on_host(values)[..., _autos(bins), :]
    require(autos > 0, "spectra must have positive auto-spectra: do not subtract the noise")
    return _normalised_spectra(values)


@jax.jit
def normalised_moments(moments: Moments) -> Float[Array, "*batch feature"]:
    """The `vector` of moments, each over the standard deviations of the maps in its product.

    The second moments become `normalised_spectra`, and the fourth are given as logarithms.
    A map that is zero everywhere gives NaN.
    """
    bins = moments.absolute.shape[-2]
    sigma, (i, j) = jnp.sqrt(moments.second[..., _autos(bins), :]), np.triu_indices(bins)
    pairs = sigma[..., i, :] * sigma[..., j, :]
    pair, last = np.nonzero(j[:, None] <= np.arange(bins))
    return flatten(
        sigma.shape[:-2],
        moments.absolute / sigma,
        _normalised_spectra(moments.second),
        moments.third / pairs[..., pair, :] / sigma[..., last, :],
        jnp.log(moments.fourth / sigma**2 / sigma**2),
        moments.squeezed / pairs[..., None, :-1] / sigma[..., None, :, 1:],
    )


def _autos(bins: int) -> np.ndarray:
    return np.flatnonzero(np.equal(*np.triu_indices(bins)))


@jax.jit
def _normalised_spectra(values: Array) -> Array:
    bins = math.isqrt(2 * values.shape[-2])
    autos, (i, j) = values[..., _autos(bins), :], np.triu_indices(bins)
    roots = jnp.sqrt(nan_unless((autos > 0) & (autos < np.inf), autos))
    ratios = values / roots[..., i, :] / roots[..., j, :]
    return jax.lax.collapse(ratios.at[..., _autos(bins), :].set(2 * jnp.log(roots)), -2)
