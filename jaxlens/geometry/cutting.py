"""Cut flat patches out of HEALPix maps."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Inexact, Int, UInt32

from jaxlens._arrays import Values, as_floating, require, require_good_pixels
from jaxlens.geometry.base import require_spin
from jaxlens.geometry.interpolation import RingStencil, fixed_longitude
from jaxlens.geometry.patch import Patch
from jaxlens.geometry.projection import pixel_positions, shear_rotation, sky_positions

#: Beyond this the projection doubles areas in the corners.
_LONGEST_SIDE_DEG = 90
#: Lagrange weights of higher order overflow float32.
_HIGHEST_ORDER = 24


class PatchCutter(eqx.Module):
    """Where the pixels of some patches lie on a HEALPix grid; the plan of `cut_patches`.

    Each patch is a stereographic projection about its centre, with x (the
    column) pointing east and y (the row) north. At a pole those directions are
    the limit along the meridian `ra_deg`. The projection keeps shapes, and
    magnifies lengths by 1 + r^2 / 4 at r radians from the centre: 0.6% in the
    corners of a 12.8 degree block. Centres at one declination share their tables.

    Args:
        nside: The resolution of the maps, which are in RING order.
        patch: The shape and pixel size of every patch.
        ra_deg: Right ascensions of the centres, of any shape.
        dec_deg: Their declinations.
        order: The even number of pixels that the Lagrange stencil takes on each
            ring. 2 is bilinear and 4 bicubic; higher orders span about half as
            many rings. See `cut_patches` for the accuracy.
    """

    stencil: RingStencil
    #: For each centre, its row in the tables below.
    row: Int[Array, "*centres"]
    centre_longitude: UInt32[Array, "*centres"]
    longitude: UInt32[Array, "rows points"]
    first_ring: Int[Array, "rows points"]
    ring_weights: Float[Array, "rows width points"]
    rotation: Complex[Array, "rows points"]
    patch: Patch

    def __init__(
        self, nside: Any, patch: Patch, ra_deg: Values, dec_deg: Values, order: Any = 8
    ) -> None:
        require(
            1 <= nside <= 8192 and nside == int(nside),
            f"nside must be an integer from 1 to 8192, not {nside}",
        )
        require(
            order in range(2, _HIGHEST_ORDER + 1, 2),
            f"order must be an even integer from 2 to {_HIGHEST_ORDER}, not {order}",
        )
        side_deg = max(patch.shape) * patch.pixel_arcmin / 60
        require(
            side_deg <= _LONGEST_SIDE_DEG,
            f"patch spans {side_deg:g} degrees; more than {_LONGEST_SIDE_DEG} is far from flat",
        )
        ra, dec = sky_positions(ra_deg, dec_deg)
        require(ra.size > 0, "ra_deg and dec_deg are empty")
        declinations, row = np.unique(dec, return_inverse=True)

        self.patch = patch
        self.stencil = RingStencil(int(nside), int(order))
        self.row = jnp.asarray(row.reshape(ra.shape), jnp.int32)
        self.centre_longitude = jnp.asarray(fixed_longitude(np.atleast_1d(ra)).reshape(ra.shape))
        tables = zip(*(self._tabulate(float(centre)) for centre in declinations), strict=True)
        self.longitude, self.first_ring, self.ring_weights, self.rotation = (
            jnp.asarray(np.stack(table)) for table in tables
        )

    def _tabulate(self, centre_dec: float) -> tuple[np.ndarray, ...]:
        ra_offset, dec = (angle.ravel() for angle in pixel_positions(self.patch, centre_dec))
        return (
            fixed_longitude(ra_offset),
            *self.stencil.across_rings(np.pi / 2 - dec),
            shear_rotation(centre_dec, ra_offset, dec),
        )


def cut_patches(maps: Values, plan: PatchCutter, *, spin: Any = None) -> Inexact[Array, "..."]:
    """Sample HEALPix maps at the pixel centres of flat patches.

    Real maps are scalars. Complex maps are shear: each pixel of the stencil is
    parallel-transported to the point sampled, and the result is rotated into the
    patch's frame. E and B modes keep their signs.

    At the default order the rms error is 3e-4 at ell = nside / 2, 5e-3 at nside and
    5e-2 at 1.5 nside, where 0.03%, 0.8% and 7% of the power is lost. Bilinear
    interpolation loses 5%, 19% and 36%. To keep more, raise `order` or, better,
    synthesise the maps at a higher nside. In the dozen pixels round a pole the
    error is up to 2e-3 at nside / 2 and 4e-2 at nside.

    The result is a point sample, not an average over the patch's pixel, so remove
    power beyond `patch.band_limit` first. The weights can be negative: cut masks
    with `order=2`, which stays within the range of the map.

    Args:
        maps: `(..., npix)` in RING order.
        plan: The centres and the patch.
        spin: Must be 2 for complex maps, to confirm that they are shear.

    Returns:
        `(..., *centres, ny, nx)`, where `centres` is the shape of the plan's `ra_deg`.

    Example:
        >>> plan = PatchCutter(8, Patch((4, 6), 60.0), ra_deg=[0, 90], dec_deg=[0, 90])
        >>> cut_patches(np.ones((3, 768)), plan).shape
        (3, 2, 4, 6)
    """
    maps = as_floating("maps", maps)
    require_spin(maps, spin)
    nside = plan.stencil.nside
    require(
        maps.shape[-1:] == (12 * nside**2,),
        f"maps has shape {maps.shape}, but the plan's nside {nside} has {12 * nside**2} pixels",
    )
    require_good_pixels("maps", maps)
    return _cut(maps, plan)


@jax.jit
def _cut(maps: Array, plan: PatchCutter) -> Array:
    columns = plan.stencil.prepare(maps.reshape(math.prod(maps.shape[:-1]), maps.shape[-1]))

    def cut_one(columns: Array, centre: tuple[Array, Array]) -> tuple[Array, Array]:
        row, longitude = centre
        columns, values = plan.stencil.interpolate(
            columns, plan.first_ring[row], plan.ring_weights[row], plan.longitude[row] + longitude
        )
        if maps.dtype.kind == "c":
            values *= plan.rotation[row].astype(maps.dtype)[:, None]
        return columns, values.T

    _, patches = jax.lax.scan(cut_one, columns, (plan.row.ravel(), plan.centre_longitude.ravel()))
    return patches.swapaxes(0, 1).reshape(maps.shape[:-1] + plan.row.shape + plan.patch.shape)
