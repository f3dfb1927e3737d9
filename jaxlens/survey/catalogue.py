"""Bin a shape catalogue into a shear map."""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from jaxlens._arrays import Values, as_floating, nan_unless, on_host, require, zero_outside
from jaxlens.geometry.patch import Patch
from jaxlens.geometry.projection import about_centre, pixel_coordinates, shear_rotation

#: The signs that take each convention's (e1, e2) to the (theta, phi) basis.
_CONVENTIONS = {"healpix": (1, 1), "iau": (1, -1), "treecorr": (-1, 1)}


class BinnedShear(eqx.Module):
    """A catalogue as maps.

    Attributes:
        gamma: The weighted mean ellipticity in the patch's frame; 0 in empty pixels.
        weight: The sum of the weights. `weight > 0` is the mask.
    """

    gamma: Complex[Array, "... ny nx"]
    weight: Float[Array, "... ny nx"]


def bin_catalogue(
    ra_deg: Values,
    dec_deg: Values,
    e1: Values,
    e2: Values,
    patch: Patch,
    *,
    centre_ra_deg: Any,
    centre_dec_deg: Any,
    convention: str,
    weights: Values | None = None,
) -> BinnedShear:
    """Average galaxy shapes in the pixels of a patch.

    The projection and frame are those of `PatchCutter`: x points east and y
    north. Galaxies outside the patch are left out. No response, multiplicative
    bias or mean ellipticity is corrected for.

    Args:
        ra_deg: `(galaxies,)` right ascensions. Positions cannot be traced.
        dec_deg: Their declinations.
        e1: `(..., galaxies)` first components of the ellipticity.
        e2: The second components.
        patch: The pixels.
        centre_ra_deg: The right ascension of the patch's centre.
        centre_dec_deg: Its declination.
        convention: The axes to which `e1` and `e2` refer. `"treecorr"` is (west,
            north), as in the DES Y3 and KiDS-1000 catalogues. `"healpix"` is
            (south, east), as on jaxlens's sphere. `"iau"` is (north, east).
        weights: `(..., galaxies)`, not negative; equal by default. The shape of a
            galaxy of zero weight is ignored, even if it is NaN.

    Example:
        >>> binned = bin_catalogue(
        ...     [10, 10], [0, 0], [0.1, 0.3], [0, 0], Patch((1, 1), 5.0), weights=[1, 3],
        ...     centre_ra_deg=10, centre_dec_deg=0, convention="treecorr",
        ... )
        >>> round(float(binned.gamma.real[0, 0]), 3), float(binned.weight[0, 0])
        (0.25, 4.0)
    """
    require(
        convention in _CONVENTIONS,
        f"convention must be one of {', '.join(_CONVENTIONS)}, not {convention!r}",
    )
    centre_dec, offset, dec = about_centre(ra_deg, dec_deg, centre_ra_deg, centre_dec_deg)
    require(dec.ndim == 1, f"ra_deg must have shape (galaxies,), not {dec.shape}")
    e1, e2, weights = _columns(
        len(dec),
        e1=e1,
        e2=e2,
        weights=np.ones(len(dec), np.float32) if weights is None else weights,
    )
    require(_usable(on_host(weights)), "weights must be finite and not negative")

    row, column = np.rint(pixel_coordinates(patch, centre_dec, offset, dec))
    ny, nx = patch.shape
    inside = (row >= 0) & (row < ny) & (column >= 0) & (column < nx)
    require(
        inside.any(),
        "no galaxy lies in the patch: check the centre, and that angles are in degrees",
    )
    pixel = (np.where(inside, row, ny) * nx + np.where(inside, column, 0)).astype(np.int32)

    sign1, sign2 = _CONVENTIONS[convention]
    e1, e2 = zero_outside("e1", sign1 * e1, weights), zero_outside("e2", sign2 * e2, weights)
    return _bin(e1, e2, weights, pixel, shear_rotation(centre_dec, offset, dec), patch.shape)


def _columns(galaxies: int, **columns: Values) -> list[Any]:
    """Check real columns and broadcast their leading axes."""
    arrays = [as_floating(name, column) for name, column in columns.items()]
    for name, array in zip(columns, arrays, strict=True):
        require(
            array.shape[-1:] == (galaxies,) and array.dtype.kind == "f",
            f"{name} must be real and end in {galaxies} galaxies, "
            f"but is {array.dtype} of shape {array.shape}",
        )
    with jax.ensure_compile_time_eval():
        return list(jnp.broadcast_arrays(*arrays))


def _usable(weights: Any) -> Any:
    return (weights >= 0) & (weights < math.inf)


@functools.partial(jax.jit, static_argnames="shape")
def _bin(
    e1: Array, e2: Array, weights: Array, pixel: Array, rotation: Array, shape: tuple[int, int]
) -> BinnedShear:
    def total(values: Array) -> Array:
        sums = jnp.zeros((*values.shape[:-1], math.prod(shape)), values.dtype)
        return sums.at[..., pixel].add(values, mode="drop").reshape(values.shape[:-1] + shape)

    weights = nan_unless(_usable(weights).all(-1, keepdims=True), weights)
    weighted = weights * (e1 + 1j * e2)
    weighted *= jnp.broadcast_to(rotation.astype(weighted.dtype), weighted.shape)
    weight = total(weights)
    return BinnedShear(total(weighted) / jnp.where(weight == 0, 1, weight), weight)
