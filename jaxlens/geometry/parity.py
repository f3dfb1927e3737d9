"""Sums over the scalar functions that are odd about the equator, from the even ones alone.

Times cos(theta), an odd function is a sum of its two even neighbours. That halves the table, on
every zone but the one at the equator, where dividing by the cosine would magnify rounding.
"""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens.geometry.legendre import ladder
from jaxlens.geometry.staircase import Grid


class Cosine(eqx.Module):
    """Multiplies the odd half of each rectangle by cos(theta). Its last odd degree must be empty.

    Attributes:
        factors: For each rectangle, what a degree keeps and what it takes from the one before.
    """

    factors: tuple[Float[Array, "..."], ...]

    def __init__(self, grids: Sequence[Grid], dtype: np.dtype) -> None:
        odd = np.array([[False], [True]])
        self.factors = jax.device_put(
            tuple(
                np.array([np.where(odd, ladder(ell, m), 1), odd * ladder(ell - 1, m)], dtype)
                for m, ell in grids
            )
        )

    def apply(self, rectangles: list[Array]) -> list[Array]:
        """Rectangles `(m, parity, column, degree)` for even functions."""
        return [
            own[:, :, None] * x + previous[:, :, None] * _shifted(x, 3, 1)
            for x, (own, previous) in zip(rectangles, self.factors, strict=True)
        ]

    def transpose(self, rectangles: list[Array]) -> list[Array]:
        """Turn the even functions' `(m, 1, degree, parity x column)` into the usual rectangles."""
        split = (x.reshape(len(x), x.shape[2], 2, -1).swapaxes(1, 2) for x in rectangles)
        return [
            own[..., None] * x + _shifted(previous[..., None] * x, 2, -1)
            for x, (own, previous) in zip(split, self.factors, strict=True)
        ]


def _shifted(x: Array, axis: int, step: int) -> Array:
    widths = [(step, -step, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), widths)
