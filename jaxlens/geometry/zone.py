"""Between the Legendre sums on a zone of rings and its pixels.

Each real signal becomes one complex signal with orders of both signs. Its real and imaginary
parts are those that are even and odd about the equator.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxlens.geometry._schedule import fenced, in_groups, part_of, with_part
from jaxlens.geometry.rings import Rings, pad_axis

#: A CPU's Fourier transforms take about this many numbers at a time.
_CACHED = 2**19


@dataclasses.dataclass(frozen=True)
class Zone:
    """Neighbouring rings with their southern mirror.

    Attributes:
        rings: Their Fourier transforms.
        sines: The power of sin(theta) by which the sums are too large.
        cosines: The same for cos(theta), and their odd part alone.
        cpu: Whether to work in pieces that fit a cache.
    """

    rings: Rings
    sines: int
    cosines: int
    cpu: bool

    def to_pixels(self, sums: Array, maps: Array, first: Any) -> Array:
        """Write the zone's pixels into `(map, npix)`, from map `first` on."""
        rings, signals, (before, secant) = self.rings, 1 + jnp.iscomplexobj(maps), self._factors()

        def some_maps(start: Any, size: int, maps: Array) -> Array:
            def both_signs(sums: Array) -> Array:
                x = part_of(sums[: rings.mmax + 1], start * signals, size * signals, 3)
                odd_real, odd_imag = x[:, 1, 0] * secant, x[:, 1, 1] * secant
                plus = jax.lax.complex(x[:, 0, 0] - odd_imag, odd_real + x[:, 0, 1])
                minus = jax.lax.complex(x[:, 0, 0] + odd_imag, odd_real - x[:, 0, 1])
                # With an odd length, the strides of the transposition do not collide in the cache.
                return pad_axis(rings.arrange(plus, minus) * before, 1, size * signals | self.cpu)

            orders = fenced(both_signs, sums, maps[0, 0] if self.cpu else None)
            pixels = rings.synthesize(orders[:, : size * signals].transpose(1, 2, 0))
            for hemisphere, x in enumerate([pixels.real + pixels.imag, pixels.real - pixels.imag]):
                x = rings.pack(jax.lax.complex(x[0::2], x[1::2]) if signals == 2 else x, hemisphere)
                corner = jnp.int32(first + start), jnp.int32(rings.spans[hemisphere][0])
                maps = jax.lax.dynamic_update_slice(maps, x, corner, allow_negative_indices=False)
            return maps

        return self._in_groups(some_maps, sums.shape[3] // signals, signals, maps)

    def from_pixels(self, maps: Array, first: Any, batch: int, after: Array | None) -> Array:
        """The transpose of `to_pixels`, for `batch` maps."""
        rings, signals, (before, secant) = self.rings, 1 + jnp.iscomplexobj(maps), self._factors()

        def some_maps(start: Any, size: int, sums: Array) -> Array:
            north, south = (
                rings.unpack(part_of(maps, first + start, size)[:, slice(*span)], hemisphere)
                for hemisphere, span in enumerate(rings.spans)
            )
            even, odd = north + south, south - north
            if signals == 2:
                pair = jax.lax.complex(even.real, odd.real), jax.lax.complex(even.imag, odd.imag)
                conjugates = jax.lax.collapse(jnp.stack(pair, axis=1), 0, 2)
            else:
                conjugates = jax.lax.complex(even, odd)
            orders = fenced(lambda x: rings.transpose(x).transpose(2, 0, 1), conjugates, after)
            plus, minus = rings.separate(orders * before)
            total, gap = plus + minus, minus - plus
            parts = [total.real, gap.imag, -total.imag * secant, gap.real * secant]
            return with_part(sums, jnp.stack(parts, axis=1), start * signals, 2)

        shape = (rings.mmax + 1, 4, batch * signals, secant.size)
        sums = fenced(
            lambda _: self._in_groups(some_maps, batch, signals, jnp.zeros(shape, secant.dtype)),
            (),
            after,
        )
        return sums.reshape(len(sums), 2, 2, *shape[2:])

    def _factors(self) -> tuple[Array, Array]:
        """What multiplies `(order, signal, ring)`, and what its odd part in addition."""
        cosecant, secant = self.rings.reciprocals[:, None, None]
        return self.rings.before[:, None] * cosecant**self.sines, secant**self.cosines

    def _in_groups(self, update: Any, maps: int, signals: int, state: Array) -> Array:
        numbers = signals * self.rings.before.shape[1] * self.rings.length
        return in_groups(update, maps, _CACHED // numbers if self.cpu else maps, state)
