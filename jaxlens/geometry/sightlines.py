"""Points that start at pixel centres and are displaced, on the sphere or on a patch."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlens.geometry.base import ARCMIN, Geometry
from jaxlens.geometry.patch import Patch
from jaxlens.geometry.rings import colatitude
from jaxlens.geometry.sphere import Sphere


def require_sightlines(geometry: Any) -> None:
    """Refuse a geometry on which rays cannot be traced."""
    if not isinstance(geometry, Sphere | Patch):
        raise ValueError(f"rays are traced on a Sphere or a Patch, not a {type(geometry).__name__}")


class Sightlines(eqx.Module):
    """Some pixels' centres, in coordinates that count whole periods.

    The coordinates are (theta, phi) / 2 pi on the sphere. On a patch they are (y, x) over
    its sides, with 0 at the centre of the first pixel.

    Attributes:
        start: The coordinates of each point.
        meridian: The sine and cosine of its colatitude; None on a patch.
        periods_rad: The period of each coordinate.
    """

    start: Float[Array, "2 point"]
    meridian: Float[Array, "2 point"] | None
    periods_rad: tuple[float, float] = eqx.field(static=True)

    def __init__(self, geometry: Geometry, pixels: Int[Array, " point"], dtype: Any) -> None:
        if isinstance(geometry, Patch):
            (ny, nx), (dy, dx) = geometry.shape, geometry.sides_arcmin
            row, column = (x.astype(dtype) for x in jnp.divmod(pixels, nx))
            self.start, self.meridian = jnp.stack([row / ny, column / nx]), None
            self.periods_rad = ny * dy * ARCMIN, nx * dx * ARCMIN
            return
        assert isinstance(geometry, Sphere)
        nside, ring = geometry.nside, np.arange(1, 4 * geometry.nside)
        from_pole = np.minimum(ring, 4 * nside - ring)
        length, theta = 4 * np.minimum(from_pole, nside), colatitude(nside, from_pole)
        theta = np.where(ring > 2 * nside, np.pi - theta, theta)
        offset = np.where((from_pole <= nside) | ((from_pole - nside) % 2 == 0), 0.5, 0)
        first = jnp.asarray(np.cumsum(length) - length, jnp.int32)
        index = jnp.searchsorted(first, pixels, side="right") - 1
        table = jnp.asarray(
            [theta / (2 * math.pi), offset, length, np.sin(theta), np.cos(theta)], dtype
        )
        row, shift, count, sine, cosine = table[:, index]
        self.start = jnp.stack([row, ((pixels - first[index]).astype(dtype) + shift) / count])
        self.meridian, self.periods_rad = jnp.stack([sine, cosine]), (2 * math.pi, 2 * math.pi)

    def move(
        self, displacement: Float[Array, "2 point"]
    ) -> tuple[Float[Array, "2 point"], Float[Array, "2 point"] | None]:
        """Displace the points by (south, east), or on a patch (x, y), in radians.

        On the sphere a point n goes to the direction of n + displacement, over a pole if
        need be. No large numbers are subtracted, so small steps keep their digits.

        Returns:
            The step in the coordinates. Then the cosine and sine of the angle by which a
            vector's components turn as it is carried back along the great circle; None on
            a patch.
        """
        periods = np.array(self.periods_rad, displacement.dtype)[:, None]
        if self.meridian is None:
            return displacement[::-1] / periods, None
        (south, east), (sine, cosine) = displacement, self.meridian
        # The new direction is (x, east, z), in axes that put the start at longitude 0.
        x = sine + south * cosine
        x = jnp.where(x**2 + east**2 < 1e-24, 1e-12, x)
        radius = jnp.sqrt(x**2 + east**2)
        excess = jnp.where(x > 0, east**2 / (radius + abs(x)), radius - x)
        step = jnp.arctan2(
            jnp.stack([south + excess * cosine, east]), jnp.stack([1 + excess * sine, x])
        )
        tilt = east * sine / (1 + jnp.sqrt(1 + south**2 + east**2))
        turn = jnp.stack([x + east * tilt, east * cosine - south * tilt]) / radius[None]
        return step / periods, turn
