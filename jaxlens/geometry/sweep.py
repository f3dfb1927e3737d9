"""The Legendre step without a table: the recurrence runs in each transform, tile by tile.

A tile is a run of orders by some degrees, on one zone of rings. It is filled, multiplied
while it is in the cache, and overwritten by the next. Only the first function of each order
is kept, so memory grows as nside^2.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlens._device import on_cpu
from jaxlens.geometry import legendre
from jaxlens.geometry.staircase import Grid

#: Smaller functions are scaled up to 2 to this power, where float32 still has all its digits.
_FLOOR = -100
#: They may gain this many powers of two before they are scaled down again, and stay negligible.
_HEADROOM = 72

_at = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
_put = functools.partial(jax.lax.dynamic_update_index_in_dim, allow_negative_indices=False)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How the triangle of (l, m) is cut into tiles.

    Attributes:
        lmax: The band limit.
        spin: 0, 1 or 2.
        orders: The orders in a tile.
        degrees: The degrees in a tile, a multiple of 16. Those of each order start at l = m.
    """

    lmax: int
    spin: int
    orders: int
    degrees: int

    @property
    def functions(self) -> int:
        """The functions of each degree and order."""
        return len(legendre.helicities(self.spin))

    def runs(self, mmax: int) -> np.ndarray:
        """The orders `(run, order)`, in as many runs as reach `mmax`."""
        return np.arange((mmax // self.orders + 1) * self.orders).reshape(-1, self.orders)

    def counts(self, mmax: int) -> np.ndarray:
        """The number of tiles in each of `runs`."""
        return (self.lmax - self.runs(mmax)[:, 0]) // self.degrees + 1

    def nbytes(self, theta: np.ndarray, dtype: np.dtype) -> int:
        """The memory of a `sweep`."""
        orders = self.runs(legendre.highest_order(theta, self.lmax, dtype)).size
        return self.functions * theta.size * orders * (dtype.itemsize + 2)

    def slots(self, mmax: int) -> int:
        """The size of the `grid`."""
        return int(self.counts(mmax).sum()) * self.orders * self.degrees

    def grid(self, mmax: int) -> Grid:
        """One rectangle with all tiles one after another."""
        counts = self.counts(mmax)
        m = np.repeat(self.runs(mmax), counts, axis=0)
        first = m + self.degrees * np.concatenate([np.arange(n) for n in counts])[:, None]
        offsets = np.arange(self.degrees).reshape(-1, 2).T
        return m.reshape(-1, 1, 1), first.reshape(-1, 1, 1) + offsets

    def steps(self, mmax: int, dtype: np.dtype) -> Array:
        """The recurrence that fills the `grid`, for its `Layout`."""
        m, first = (x[:, 0, 0].reshape(-1, self.orders) for x in self.grid(mmax))
        offsets = np.arange(self.degrees)[:, None]
        steps = np.empty((len(m), self.degrees, 4, self.orders, 1), dtype)
        for orders, ell, out in zip(m, first, steps, strict=True):
            # Each step leads to its row from the degree before.
            step = legendre.recurrence_coefficients(orders, ell + offsets - 1, self.spin)
            out[:, :3] = step.mean(axis=3)
            out[:, 3] = (step[:, 0, :, 0] - step[:, 0, :, -1]) / 2
        return jax.device_put(steps.reshape(-1, *steps.shape[2:]))

    def sweep(self, theta: np.ndarray, dtype: np.dtype) -> "Sweep":
        """What one zone needs to fill its tiles."""
        mmax, versine = legendre.highest_order(theta, self.lmax, dtype), legendre.versine(theta)
        runs, counts, margin = self.runs(mmax), self.counts(mmax), legendre.margin(self.lmax, dtype)
        value, exponent = legendre.lowest_degree(runs.ravel(), self.spin, theta)
        matters = runs.reshape(-1, 1, 1) <= self.lmax * np.sin(theta) + margin
        lowest = (runs[:, 0] - margin) / np.sin(theta).max()
        idle = np.clip((lowest - runs[:, 0]) // self.degrees, 0, counts)
        first = counts.cumsum() - counts
        seeds = np.ldexp(value * matters, np.maximum(exponent, _FLOOR)).astype(dtype)
        excess = (np.maximum(_FLOOR - exponent, 0) * matters).astype(np.int16)
        # The harmonic mean is central in a narrow zone, and as small as the ring at the pole.
        centre = (2 / (1 / versine.min() + 1 / versine.max())).astype(dtype)
        tables = (
            seeds.reshape(*runs.shape, -1),
            excess.reshape(*runs.shape, -1),
            np.stack([first, first + idle, first + counts], axis=1).astype(np.int32),
            centre,
            np.tile(versine - centre, (1, self.functions)).astype(dtype),
            np.repeat(legendre.odd_signs(self.functions), theta.size)[None].astype(dtype),
        )
        return Sweep(self, *jax.device_put(tables))


def choose_tiling(lmax: int, spin: int, rings: int) -> Tiling:
    """Tiles for zones of so many rings: a CPU needs them in its cache, a GPU needs them few."""
    numbers = 2**12 if on_cpu() else 2**19
    orders = min(numbers // (rings * len(legendre.helicities(spin))), lmax // 8)
    return Tiling(lmax, spin, max(orders, 1), min(16 * (lmax // 128 + 1), 128))


def _period(lmax: int) -> int:
    """The degrees between rescalings, over which no function outgrows `_HEADROOM`.

    The first n steps are the steepest. They gain sqrt((2 m cos^2 theta)^n / n!), where
    m < lmax sin(theta) if the function matters, and 2 sin(theta) cos^2(theta) < 0.77.
    """
    gain = (16 * math.log2(0.77 * lmax + 1) - math.log2(math.factorial(16))) / 2
    return 16 if gain <= _HEADROOM else 8


class Sweep(eqx.Module):
    """All the functions of one spin on a zone of rings. It is used like a `legendre.Table`.

    Attributes:
        tiling: The size of the tiles.
        seeds: The first function of each order; the last axis is function x ring.
        excess: The power of two by which it is too large, since sin(theta)^m underflows.
        spans: The first tile of each run, the first that matters here, and one past the last.
        centre: A typical 1 - cos(theta) of the zone.
        versine: Each ring's difference from it. Rounding the whole would move the ring
            enough to matter at high degrees.
        signs: +1 for the first function and -1 for the second.
    """

    tiling: Tiling = eqx.field(static=True)
    seeds: Float[Array, "run order width"]
    excess: Int[Array, "run order width"]
    spans: Int[Array, "run 3"]
    centre: Float[Array, ""]
    versine: Float[Array, "1 width"]
    signs: Float[Array, "1 width"]

    @property
    def orders(self) -> int:
        """How many orders it covers."""
        return len(self.seeds) * self.tiling.orders

    def synthesize(self, rectangle: Array, steps: Any) -> Array:
        """Sum the rectangle over degrees, into `(m, parity, column, function x ring)`."""
        orders, width = self.seeds.shape[1:]
        tiles = rectangle.reshape(-1, orders, *rectangle.shape[1:])
        zero = jnp.zeros((orders, rectangle.shape[2], width), rectangle.dtype)

        def add(sums: tuple[Array, ...], tile: Any, tables: Any) -> tuple[Array, ...]:
            terms = zip(sums, jnp.unstack(_at(tiles, tile), axis=1), tables, strict=True)
            return tuple(total + legendre.product(x, -1, t, -2) for total, x, t in terms)

        def one_run(tables: Any, inputs: Any) -> tuple[Any, Array]:
            tables, sums = self._fill(add, (zero, zero), tables, inputs, steps)
            return tables, jnp.stack(sums, axis=1)

        _, sums = jax.lax.scan(one_run, self._tables(), (self.seeds, self.excess, self.spans))
        return sums.reshape(self.orders, 2, -1, width)

    def accumulate(self, rectangle: Array, steps: Any, sums: Array) -> Array:
        """Add the transpose of `synthesize` to the rectangle `(m, parity, degree, column)`."""
        runs, orders, width = self.seeds.shape

        def one_run(carried: Any, inputs: Any) -> tuple[Any, None]:
            parts = jnp.unstack(inputs[0], axis=1)

            def add(tiles: Array, tile: Any, tables: Any) -> Array:
                rows = [legendre.product(t, -1, x, -1) for x, t in zip(parts, tables, strict=True)]
                return _put(tiles, _at(tiles, tile) + jnp.stack(rows, axis=1), tile, 0)

            return self._fill(add, carried[1], carried[0], inputs[1:], steps), None

        sums = sums.reshape(runs, orders, 2, -1, width)
        start = self._tables(), rectangle.reshape(-1, orders, *rectangle.shape[1:])
        (_, tiles), _ = jax.lax.scan(one_run, start, (sums, self.seeds, self.excess, self.spans))
        return tiles.reshape(rectangle.shape)

    def _tables(self) -> tuple[Array, Array]:
        """Room for a tile's even and odd degrees, each `(m, degree, function x ring)`."""
        shape = self.tiling.orders, self.tiling.degrees // 2, self.seeds.shape[2]
        return jnp.zeros(shape, self.seeds.dtype), jnp.zeros(shape, self.seeds.dtype)

    def _fill(
        self, use: Callable[..., Any], total: Any, tables: Any, inputs: Any, steps: Array
    ) -> tuple[Any, Any]:
        """Fill the tiles of one run in turn, and `use` each to update `total`."""
        seeds, excess, (first, live, stop) = inputs
        rows, pairs = self.tiling.degrees // 2, _period(self.tiling.lmax) // 2
        periods, signs = rows // pairs, self.signs if self.tiling.spin else 1

        def advance(value: Array, rise: Array, step: Any) -> tuple[Array, Array]:
            offset, slope, carry, split = jnp.unstack(_at(steps, step))
            offset -= slope * self.centre
            offset = offset + split * signs if self.tiling.spin else offset
            return legendre.next_degree(value, rise, (offset, slope, carry), self.versine)

        def one_tile(tile: Any, carried: Any) -> Any:
            # The tables are the state. Each row is read back through `row`, an index that XLA
            # cannot tell is `here`, so that it computes the rows in place and keeps no copies.
            def two_degrees(j: Any, state: Any, factor: Any = 1) -> Any:
                even, odd, rise, row = state
                value, rise = advance(_at(odd, row, 1) * signs * factor, rise * factor, 2 * j)
                here, row = (jax.lax.rem(x, jnp.int32(rows)) for x in (j, row + 1))
                even = _put(even, value, here, 1)
                value, rise = advance(_at(even, row, 1), rise, 2 * j + 1)
                return even, _put(odd, value * signs, here, 1), rise, row

            def one_period(i: Any, carried: Any) -> Any:
                state, excess = carried
                factor, excess = _rescaling(state[2], excess)
                state = two_degrees(i * pairs, state, factor)
                state = jax.lax.fori_loop(
                    np.int32(1), np.int32(pairs), lambda j, s: two_degrees(i * pairs + j, s), state
                )
                return state, excess

            # The recurrence runs through the tiles that do not matter, but they are not used.
            bounds = jnp.where(tile == live, first, tile) * periods, (tile + 1) * periods
            state, excess = jax.lax.fori_loop(*bounds, one_period, carried[0])
            return (state, excess), use(carried[1], tile, state[:2])

        odd = _put(tables[1], seeds * signs, rows - 1, 1)
        start = (tables[0], odd, jnp.zeros_like(seeds), jnp.int32(rows - 1)), excess.astype("int32")
        (state, _), total = jax.lax.fori_loop(live, stop, one_tile, (start, total))
        return state[:2], total


def _rescaling(rise: Array, excess: Array) -> tuple[Array, Array]:
    """The power of two that takes functions back to `_FLOOR`, and the excess that is left.

    While a function is negligible it grows steeply, so its rise tells its size.
    """
    bits = jax.lax.bitcast_convert_type(abs(rise).astype(jnp.float32), jnp.int32)
    shift = jnp.clip((bits >> 23) - (127 + _FLOOR), 0, excess)
    factor = jax.lax.bitcast_convert_type((127 - shift) << 23, jnp.float32)
    return factor.astype(rise.dtype), excess - shift
