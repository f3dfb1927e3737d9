"""The HEALPix transform on one zone of rings: Legendre sums, then Fourier sums.

Every ring becomes a complex signal with orders of both signs. For spins 1 and 2 it is
Q + iU. For spin 0 its real and imaginary parts are those that are even and odd
about the equator. In either case the Legendre step yields two sums, u and v:
order +m is u + v, and order -m is the conjugate of u - v in the other hemisphere,
times (-1)^spin.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxlens.geometry.legendre import Table
from jaxlens.geometry.rings import Rings, pad_axis
from jaxlens.geometry.sweep import Sweep


def fenced(function: Callable[[Any], Array], x: Any, after: Array | None) -> Array:
    """`function(x)`, compiled apart from its neighbours and run once the scalar `after` is known.

    On a CPU, XLA would fuse a transposition with the arithmetic before it and walk
    memory in long strides, and would start all zones at once, each in fresh memory.
    It does neither across a branch that depends on data and passes flat arrays.
    Other devices need no fence, and give None.
    """
    if after is None:
        return function(x)
    result = jax.eval_shape(function, x)
    flat = jax.lax.cond(
        (after == after) | jnp.isnan(after),
        lambda flat: function(jax.tree.map(lambda f, y: f.reshape(y.shape), flat, x)).ravel(),
        lambda _: jnp.zeros(result.size, result.dtype),
        jax.tree.map(jnp.ravel, x),
    )
    return flat.reshape(result.shape)


def mix_fields(rectangle: Array, spin: int, fields: int, *, adjoint: bool) -> Array:
    """Turn columns (field, re/im, map) into those whose sums are u and v, or back.

    Spin 0 multiplies its odd degrees by i. With both E and B, u takes E from even
    degrees and iB from odd ones, and v the reverse.
    """
    if spin and fields == 1:
        return rectangle
    even, odd = jnp.unstack(rectangle.reshape(*rectangle.shape[:3], fields, 2, -1), axis=1)

    def times_i(x: Array) -> Array:
        return x[:, :, :, ::-1] * _signs(x, 3) * (1 if adjoint else -1)

    if spin == 0:
        odd = times_i(odd)
    else:
        odd = odd[:, :, ::-1] if adjoint else odd
        even, odd = (jnp.concatenate([x[:, :, :1], times_i(x[:, :, 1:])], 2) for x in (even, odd))
        odd = odd if adjoint else odd[:, :, ::-1]
    return jnp.stack([even, odd], axis=1).reshape(rectangle.shape)


class Zone(eqx.Module):
    """Neighbouring rings with their southern mirror, and their functions of one spin."""

    rings: Rings
    blocks: tuple[Table | Sweep, ...]
    spin: int = eqx.field(static=True)

    def synthesize(self, rectangles: list[Array], steps: Any, maps: Array, *, cpu: bool) -> Array:
        """Write this zone's pixels into `(map, npix)`."""
        rings, count, batch = self.rings, self.rings.alias.size, len(maps)
        fields, few = rectangles[0].shape[-1] // (2 * batch), _maps_at_once(batch, cpu)

        def over_degrees(rectangles: list[Array]) -> Array:
            pairs = zip(self.blocks, rectangles, strict=False)
            return jnp.concatenate([block.synthesize(x, steps, fields) for block, x in pairs])

        sums = fenced(over_degrees, rectangles, maps[0, 0] if cpu else None)[: rings.mmax + 1]
        u, v = jnp.unstack(sums.reshape(len(sums), 2, 2, batch, -1, count), axis=1)
        orders = rings.fold(jnp.concatenate([(u + v)[::-1], _mirror(u - v, self.spin)[1:]]))
        # With an odd length, the strides of the transposition do not collide in the cache.
        orders = pad_axis(orders, 4, count | cpu)

        def over_orders(i: Any, maps: Array) -> Array:
            x = jax.lax.dynamic_slice_in_dim(orders, i * few, few, 2, allow_negative_indices=False)
            x = jax.lax.complex(x[:, 0], x[:, 1])[..., :count].reshape(len(x), -1, count)
            signals = rings.synthesize(x.transpose(1, 2, 0))
            if jnp.iscomplexobj(maps):
                north, south = signals[0::2], signals[1::2]
            else:
                north, south = signals.real + signals.imag, signals.real - signals.imag
            return rings.write(rings.write(maps, north, 0, i * few), south, 1, i * few)

        return jax.lax.fori_loop(0, batch // few, over_orders, maps)

    def adjoint(
        self, rectangles: list[Array], steps: Any, maps: Array, *, cpu: bool
    ) -> list[Array]:
        """Add the adjoint of `synthesize` to the rectangles."""
        rings, (count, kept), batch = self.rings, self.rings.before.shape, len(maps)
        fields, few = rectangles[0].shape[-1] // (2 * batch), _maps_at_once(batch, cpu)
        after = rectangles[0][0, 0, -1, 0] if cpu else None

        def orders_first(x: Array) -> Array:
            x = x[..., :kept].transpose(2, 0, 1)
            return jnp.stack([x.real, -x.imag], axis=1)

        def over_pixels(maps: Array) -> Array:
            north, south = rings.read(maps, 0), rings.read(maps, 1)
            if jnp.iscomplexobj(maps):
                conjugates = jax.lax.collapse(jnp.stack([north, south], axis=1), 0, 2).conj()
            else:
                conjugates = jax.lax.complex(north + south, south - north)
            orders = pad_axis(rings.transpose(conjugates), 2, kept | 9 * cpu)
            return fenced(orders_first, orders, after)

        groups = maps.reshape(-1, few, maps.shape[1])
        orders = fenced(lambda x: jax.lax.map(over_pixels, x), groups, after)
        orders = rings.unfold(jnp.moveaxis(orders, 0, 2).reshape(kept, 2, batch, -1, count))
        plus = orders[rings.mmax :: -1, None]
        minus = jnp.pad(orders[rings.mmax + 1 :], [(1, 0)] + [(0, 0)] * 4)
        minus = _mirror(minus, self.spin)[:, None]
        start, rectangles = 0, list(rectangles)
        for i, block in enumerate(self.blocks):
            size = block.orders
            sums = plus[start : start + size] + _signs(minus, 1) * minus[start : start + size]
            sums = pad_axis(sums, 0, size).reshape(size, 2, 2 * batch, -1)
            rectangles[i] = block.accumulate(rectangles[i], steps, sums, fields)
            start += size
        return rectangles


def _maps_at_once(batch: int, cpu: bool) -> int:
    """A CPU's Fourier transforms are fastest on as few maps as stay in its cache."""
    return max(n for n in range(1, 5) if batch % n == 0) if cpu else batch


def _signs(like: Array, axis: int) -> Array:
    """+1 and -1 along one axis, broadcasting against `like` along the others."""
    return jnp.array([1, -1], like.dtype).reshape([2 if i == axis else 1 for i in range(like.ndim)])


def _mirror(sums: Array, spin: int) -> Array:
    """Conjugate `(m, re/im, map, hemisphere, ring)` and swap the hemispheres."""
    return sums[:, :, :, ::-1] * (_signs(sums, 1) * (-1) ** spin)
