"""The Legendre step for the coefficients of one spin, on any rings.

Its result is the *sums* `(m, parity, re/im, signal, ring)`: the Fourier coefficients, for
m >= 0, of the parts of real signals that are even and odd about the equator. A scalar map is
one signal, and any other is two, Q and U.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxlens.geometry import stokes
from jaxlens.geometry._schedule import fenced, row_major
from jaxlens.geometry.legendre import Table
from jaxlens.geometry.parity import Cosine
from jaxlens.geometry.rings import pad_axis
from jaxlens.geometry.staircase import Layout
from jaxlens.geometry.sweep import Sweep

#: The functions on one zone of rings, for each rectangle of a `Layout` that matters there.
Blocks = tuple[Table | Sweep, ...]


class Basis(eqx.Module):
    """How coefficients meet one kind of Legendre function.

    Attributes:
        layout: Their arrangement in rectangles.
        spin: The spin of the functions.
        bands: None, unless scalar functions serve a field with spin.
        cosine: None, unless the zones away from the equator have only even functions.
    """

    layout: Layout
    spin: int = eqx.field(static=True)
    bands: stokes.Bands | None = None
    cosine: Cosine | None = None

    def spread(self, alm: Array, after: Array | None) -> list[Array]:
        """Turn `(map, field, nalm)` into the rectangles that `sums` takes."""

        def split(alm: Array) -> Array:
            size = self.layout.packed.size
            alm = self.bands.widen(alm) if self.bands else pad_axis(alm[..., :size], 2, size + 1)
            return jnp.stack([alm.real, alm.imag])

        parts = fenced(split, alm, after)
        parts = fenced(self.bands.apply, parts, after) if self.bands else parts
        rectangles = self.layout.spread(jax.lax.collapse(parts, 0, 3))
        return rectangles if after is None else row_major(rectangles)

    def sums(self, blocks: Blocks, rectangles: list[Array], fields: int, after: Any) -> Array:
        """Sum over degrees on one zone."""

        def over_degrees(rectangles: list[Array]) -> Array:
            pairs = zip(blocks, rectangles, strict=True)
            return jnp.concatenate([block.synthesize(x, self.layout.steps) for block, x in pairs])

        sums = fenced(over_degrees, rectangles[: len(blocks)], after)
        if self.spin:
            return stokes.from_helicities(sums, self.spin, fields)
        return sums.reshape(len(sums), 2, 2, -1, sums.shape[-1])

    def zeros(self, maps: int, fields: int, dtype: Any) -> list[Array]:
        """Empty rectangles for `accumulate`."""
        parities, columns = 1 if self.cosine else 2, 4 * maps * (2 if self.bands else fields)
        shapes = (
            (len(x), parities, x.shape[2], columns // parities) for x in self.layout.rectangles
        )
        return [jnp.zeros(shape, dtype) for shape in shapes]

    def accumulate(
        self, blocks: Blocks, rectangles: list[Array], sums: Array, fields: int, after: Any
    ) -> list[Array]:
        """Add the transpose of `sums` to the rectangles."""

        def over_rings(rectangles: list[Array]) -> list[Array]:
            start, totals = 0, []
            for block, total in zip(blocks, rectangles, strict=True):
                part = pad_axis(sums[start : start + block.orders], 0, block.orders)
                totals.append(block.accumulate(total, self.layout.steps, part))
                start += block.orders
            return totals

        sums = stokes.to_helicities(sums, self.spin, fields) if self.spin else sums
        sums = sums.reshape(len(sums), 2, -1, sums.shape[-1])
        return fenced(over_rings, rectangles[: len(blocks)], after) + rectangles[len(blocks) :]

    def collect(self, rectangles: list[Array], shape: tuple[int, ...], after: Any) -> Array:
        """The transpose of `spread`, into `(map, field, nalm)` of this shape."""
        maps, fields, nalm = shape
        parts = fenced(jnp.transpose, self.layout.collect(rectangles), after)
        parts = parts.reshape(2, maps, -1, parts.shape[-1])
        if (bands := self.bands) is None:
            return pad_axis(jax.lax.complex(*parts), 2, nalm)
        return bands.narrow(
            fenced(lambda x: jax.lax.complex(*bands.transpose(x, fields)), parts, after)
        )
