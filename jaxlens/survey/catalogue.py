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
from jaxlens.geometry.projection import sky_positions
from jaxlens.geometry.sphere import Sphere
from jaxlens.survey.placing import Placed, on_patches, on_sphere

#: The signs that take each convention's (e1, e2) to the (theta, phi) basis.
_CONVENTIONS = {"healpix": (1, 1), "iau": (1, -1), "treecorr": (-1, 1), "dorian": (-1, -1)}


class BinnedShear(eqx.Module):
    """A catalogue as maps.

    Attributes:
        gamma: The weighted mean ellipticity in the map's frame; 0 in empty pixels.
        weight: The sum of the weights. `weight > 0` is the mask.
    """

    gamma: Complex[Array, "..."]
    weight: Float[Array, "..."]


def bin_catalogue(
    ra_deg: Values,
    dec_deg: Values,
    e1: Values,
    e2: Values,
    geometry: Patch | Sphere,
    *,
    centre_ra_deg: Any = None,
    centre_dec_deg: Any = None,
    convention: str,
    weights: Values | None = None,
) -> BinnedShear:
    """Average galaxy shapes in the pixels of a patch or of the sphere.

    On a patch, the projection and frame are those of `PatchCutter`: x points east and y
    north. Galaxies outside it are left out. On the sphere, each galaxy is
    parallel-transported to the centre of its pixel.

    No response, multiplicative bias or mean ellipticity is corrected for, and sums have the
    precision of the shapes. For a survey's files, use `io.read_catalogue`.

    Args:
        ra_deg: `(galaxies,)` right ascensions. Positions cannot be traced.
        dec_deg: Their declinations.
        e1: `(..., galaxies)` first components of the ellipticity.
        e2: The second components.
        geometry: The pixels.
        centre_ra_deg: The right ascension of a patch's centre. The sphere takes none.
        centre_dec_deg: Its declination.
        convention: The axes to which `e1` and `e2` refer. `"treecorr"` is (west,
            north), as in the DES Y3 and KiDS-1000 catalogues. `"healpix"` is
            (south, east), as on jaxlens's sphere. `"iau"` is (north, east). `"dorian"`
            is minus `"healpix"`, as read from DORIAN's distortion matrix.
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
    sign1, sign2 = convention_signs(convention)
    ra, dec = sky_positions(ra_deg, dec_deg)
    require(dec.ndim == 1, f"ra_deg must have shape (galaxies,), not {dec.shape}")
    e1, e2, weights = _columns(
        len(dec),
        e1=e1,
        e2=e2,
        weights=np.ones(len(dec), np.float32) if weights is None else weights,
    )
    require(_usable(on_host(weights)), "weights must be finite and not negative")

    placed = _place(geometry, ra, dec, centre_ra_deg, centre_dec_deg)
    # Galaxies outside keep their rows, so that the program does not depend on their number.
    pixel = np.full(len(dec), math.prod(geometry.pixel_shape), np.int32)
    rotation = np.zeros(len(dec), complex)
    pixel[placed.galaxies], rotation[placed.galaxies] = placed.pixel, placed.rotation

    e1, e2 = zero_outside("e1", sign1 * e1, weights), zero_outside("e2", sign2 * e2, weights)
    return _bin(e1, e2, weights, pixel, rotation, geometry.pixel_shape)


def convention_signs(convention: Any) -> tuple[int, int]:
    """The signs that take a convention's (e1, e2) to the (theta, phi) basis."""
    require(
        isinstance(convention, str) and convention in _CONVENTIONS,
        f"convention must be one of {', '.join(_CONVENTIONS)}, not {convention!r}",
    )
    return _CONVENTIONS[convention]


def _place(geometry: Patch | Sphere, ra: np.ndarray, dec: np.ndarray, *centre_deg: Any) -> Placed:
    require(
        [(angle is None) == isinstance(geometry, Sphere) for angle in centre_deg],
        "a Patch needs centre_ra_deg and centre_dec_deg, and a Sphere takes neither",
    )
    require(len(ra) > 0, "ra_deg holds no galaxy")
    if isinstance(geometry, Sphere):
        return on_sphere(geometry.nside, ra, dec, np.float64)
    centre = np.stack(sky_positions(centre_deg[0], centre_deg[1], "centre_"))
    require(centre.ndim == 1, "centre_ra_deg and centre_dec_deg must be single numbers")
    (placed,) = on_patches(geometry, centre[None], ra, dec)
    require(
        len(placed.pixel) > 0,
        "no galaxy lies in the patch: check the centre, and that angles are in degrees",
    )
    return placed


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
    e1: Array, e2: Array, weights: Array, pixel: Array, rotation: Array, shape: tuple[int, ...]
) -> BinnedShear:
    def total(values: Array) -> Array:
        sums = jnp.zeros((*values.shape[:-1], math.prod(shape)), values.dtype)
        return sums.at[..., pixel].add(values, mode="drop").reshape(values.shape[:-1] + shape)

    weights = nan_unless(_usable(weights).all(-1, keepdims=True), weights)
    weighted = weights * (e1 + 1j * e2)
    weighted *= jnp.broadcast_to(rotation.astype(weighted.dtype), weighted.shape)
    weight = total(weights)
    return BinnedShear(total(weighted) / jnp.where(weight == 0, 1, weight), weight)
