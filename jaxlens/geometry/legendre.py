"""The Legendre step of the HEALPix transform, as matrix products over blocks of m.

The functions are lambda_lm(theta) = sqrt((2l + 1) / 4 pi) d^l_{m,-s}(theta) on
northern rings. Degrees are split by the parity of l + m, which gives the south
from the north. A block either stores its values, or stores the state of the
recurrence every `SEGMENT` degrees and regenerates the rest on each use.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

#: Degrees between restarts of the recurrence; float32 loses under 1e-6 over so many.
SEGMENT = 32
#: Orders that are regenerated together: few enough to stay in cache.
CHUNK = 16
#: A staircase of at most so many blocks covers the triangle of (l, m).
_STAIRS = 4


@dataclasses.dataclass(frozen=True)
class BlockShape:
    """Which functions a block holds.

    Attributes:
        theta: Colatitude of each ring.
        m: The orders, padded to a multiple of `CHUNK`.
        first_ell: The first degree of each order, of the same parity as m.
        spin: 0 or 2.
        lmax: The band limit.
    """

    theta: np.ndarray
    m: np.ndarray
    first_ell: np.ndarray
    spin: int
    lmax: int

    @property
    def segments(self) -> int:
        """Restarts of the recurrence per order."""
        return -(-(self.lmax + 1 - int(self.first_ell.min())) // SEGMENT)

    @property
    def helicities(self) -> np.ndarray:
        """The second index of Wigner's d for each function, shaped `(function, 1)`."""
        return np.array([[-2], [2]] if self.spin else [[0]])

    def numbers(self, *, stored: bool) -> int:
        """How many numbers the block keeps, index and coefficients included."""
        functions, restarts = len(self.helicities), self.m.size * self.segments
        if stored:
            return restarts * SEGMENT * (functions * self.theta.size + 1)
        return restarts * (2 * functions * self.theta.size + SEGMENT * (3 * functions + 1))


def highest_order(theta: np.ndarray, lmax: int, dtype: np.dtype) -> int:
    """The largest m that matters on these rings at this precision."""
    return min(lmax, int(lmax * np.sin(theta).max() + _margin(lmax, dtype)))


def _margin(lmax: int, dtype: np.dtype) -> float:
    """How far past m = l sin(theta) the functions take to decay below rounding."""
    return 2 + (4 if dtype == np.float32 else 8) * lmax ** (1 / 3)


def block_shapes(theta: np.ndarray, spin: int, lmax: int, dtype: np.dtype) -> list[BlockShape]:
    """Cover the (l, m) that matter on these rings with a few rectangles."""
    chunks = highest_order(theta, lmax, dtype) // CHUNK + 1
    stairs = min(_STAIRS, -(-chunks // 6))
    shapes = []
    for m in np.array_split(np.arange(chunks * CHUNK).reshape(chunks, CHUNK), stairs):
        m = m.ravel()
        lowest = int((m[0] - _margin(lmax, dtype)) / np.sin(theta).max())
        shapes.append(BlockShape(theta, m, np.maximum(m, lowest - (lowest + m) % 2), spin, lmax))
    return shapes


def _step(value: Any, rise: Any, coefficients: Any, versine: Any) -> tuple[Any, Any]:
    """Advance by one degree, in NumPy or JAX.

    The state is a value and its rise over the previous degree, and the variable
    is 1 - cos(theta). The usual three-term form cancels badly near the poles.
    """
    offset, slope, carry = coefficients
    rise = (offset - slope * versine) * value + carry * rise
    return value + rise, rise


def _coefficients(shape: BlockShape, ell: np.ndarray) -> np.ndarray:
    """Those of `_step` from `ell (..., m)`, shaped `(..., 3, m, function, 1)`.

    They are zero below the lowest degree of an order, so that its value waits there.
    """
    ell, m, n = ell[..., None, None].astype(float), shape.m[:, None, None], shape.helicities
    started = ell >= np.maximum(m, abs(n))
    ell = np.maximum(ell, np.maximum(m, abs(n)))

    def epsilon(j: np.ndarray) -> np.ndarray:
        return np.sqrt((j**2 - m**2) * (j**2 - n**2) / np.maximum(j**2 * (4 * j**2 - 1), 1))

    slope = 1 / epsilon(ell + 1)
    carry = slope * epsilon(ell)
    offset = slope * (1 - m * n / np.maximum(ell * (ell + 1), 1)) - carry - 1
    return np.stack([offset * started, slope * started, carry * started], axis=-4)


def _lowest_degree(shape: BlockShape) -> tuple[np.ndarray, np.ndarray]:
    """The first non-zero function of each order, as mantissa and power of two."""
    m, n = shape.m[:, None, None], shape.helicities
    mu, nu = abs(m - n), abs(m + n)
    log_gamma = np.vectorize(math.lgamma)
    binomial = log_gamma(mu + nu + 1) - log_gamma(mu + 1) - log_gamma(nu + 1)
    log2 = (binomial + np.log((mu + nu + 1) / (4 * np.pi))) / (2 * np.log(2))
    log2 = log2 + mu * np.log2(np.sin(shape.theta / 2)) + nu * np.log2(np.cos(shape.theta / 2))
    # The extra sign for spin 2 is that of Q + iU = -sum (E + iB) 2Y_lm.
    sign = np.where(n >= m, 1, (-1) ** mu) * (-1 if shape.spin else 1)
    exponent = np.floor(log2)
    return sign * np.exp2(log2 - exponent), exponent.astype(np.int32)


def _recur(shape: BlockShape, out: np.ndarray, *, stored: bool) -> None:
    """Run the recurrence in float64, filling either a table or the restart states."""
    versine = 2 * np.sin(shape.theta / 2) ** 2
    value, exponent = _lowest_degree(shape)
    rise = np.zeros_like(value)
    run_up = -(-int((shape.first_ell - shape.m).max()) // SEGMENT)
    degrees = np.arange(-run_up * SEGMENT, shape.segments * SEGMENT).reshape(-1, SEGMENT, 1)
    for segment, steps in enumerate(_coefficients(shape, shape.first_ell + degrees), -run_up):
        # Powers of two are kept apart, as sin(theta)^m underflows even float64.
        shift = np.frexp(abs(value) + abs(rise))[1]
        value, rise, exponent = np.ldexp(value, -shift), np.ldexp(rise, -shift), exponent + shift
        scale = np.ldexp((exponent > -300).astype(float), exponent)
        if segment >= 0 and not stored:
            out[:, 0, segment], out[:, 1, segment] = value * scale, rise * scale
        for j, coefficients in enumerate(steps):
            if segment >= 0 and stored:
                np.multiply(value, scale, out=out[:, j % 2, j // 2, segment], casting="same_kind")
            value, rise = _step(value, rise, coefficients, versine)


class LegendreBlock(eqx.Module):
    """The functions of a range of m on a range of rings.

    Attributes:
        index: Where each (m, parity, degree) lies in healpy's packed layout; past
            the end for padding.
        values: The table `(m, parity, degree, function x ring)`, or the restart
            states `(m, 2, segment, function, ring)`.
        coefficients: None for a table; else the recurrence's, `(m, SEGMENT, 3,
            segment, function, 1)`.
        versine: 1 - cos(theta) of each ring.
    """

    index: Int[Array, "m 2 degree"]
    values: Float[Array, "..."]
    coefficients: Float[Array, "..."] | None
    versine: Float[Array, " ring"]

    def synthesize(self, alm: Array) -> Array:
        """Sum `(nalm, column)` over degrees, into `(m, parity, column, function x ring)`."""
        rows = alm.at[self.index].get(mode="fill", fill_value=0)
        return self._multiply(lambda table, x: _product(x, 2, table, 2), rows)

    def accumulate(self, alm: Array, sums: Array) -> Array:
        """Add the adjoint of `synthesize` to `alm`; `sums` has its last two axes swapped."""
        rows = self._multiply(lambda table, x: _product(table, 3, x, 2), sums)
        return alm.at[self.index].add(rows, mode="drop")

    def _multiply(self, product: Callable[[Array, Array], Array], operand: Array) -> Array:
        if self.coefficients is None:
            return product(self.values, operand)
        chunks = jax.tree.map(
            lambda x: x.reshape(-1, CHUNK, *x.shape[1:]), (self.values, self.coefficients, operand)
        )
        result = jax.lax.map(lambda c: product(self._regenerate(c[0], c[1]), c[2]), chunks)
        return result.reshape(-1, *result.shape[2:])

    def _regenerate(self, states: Array, coefficients: Array) -> Array:
        """Run all segments of a chunk of orders side by side."""
        orders, _, segments, functions, rings = states.shape
        versine = self.versine.reshape(1, 1, 1, rings)

        def two_degrees(j: Any, carried: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            table, even, rise = carried
            steps = jax.lax.dynamic_slice_in_dim(coefficients, 2 * j, 2, axis=1)
            odd, rise = _step(even, rise, jnp.unstack(steps[:, 0], axis=1), versine)
            table = jax.lax.dynamic_update_index_in_dim(table, jnp.stack([even, odd], 1), j, 2)
            return table, *_step(odd, rise, jnp.unstack(steps[:, 1], axis=1), versine)

        table = jnp.empty((orders, 2, SEGMENT // 2, segments, functions, rings), states.dtype)
        table, *_ = jax.lax.fori_loop(
            0, SEGMENT // 2, two_degrees, (table, states[:, 0], states[:, 1])
        )
        return table.reshape(orders, 2, -1, functions * rings)


def _product(left: Array, left_axis: int, right: Array, right_axis: int) -> Array:
    """One matrix product per (m, parity), laid out so that no table is transposed."""
    axes = (((left_axis,), (right_axis,)), ((0, 1), (0, 1)))
    return jax.lax.dot_general(left, right, axes, precision="highest")


def tabulate(shape: BlockShape, dtype: np.dtype, *, stored: bool) -> tuple[np.ndarray | None, ...]:
    """Compute the fields of a `LegendreBlock` on the host."""
    orders, segments, lmax = shape.m.size, shape.segments, shape.lmax
    inner = (segments, len(shape.helicities), shape.theta.size)
    values = np.empty((orders, 2, *((SEGMENT // 2, *inner) if stored else inner)), dtype)
    for start in range(0, orders, 4 * CHUNK):
        part = slice(start, start + 4 * CHUNK)
        rows = dataclasses.replace(shape, m=shape.m[part], first_ell=shape.first_ell[part])
        _recur(rows, values[part], stored=stored)

    offsets = np.arange(segments * SEGMENT).reshape(segments, SEGMENT)
    coefficients = None
    if stored:
        values = values.reshape(orders, 2, segments * SEGMENT // 2, -1)
    else:
        steps = _coefficients(shape, shape.first_ell + offsets[..., None])
        coefficients = steps.transpose(3, 1, 2, 0, 4, 5).astype(dtype, order="C")

    m = shape.m[:, None, None]
    ell = shape.first_ell[:, None, None] + offsets.reshape(segments, -1, 2).T.reshape(2, -1)
    exists = (ell >= shape.spin) & (ell <= lmax)
    index = np.where(exists, m * (2 * lmax + 1 - m) // 2 + ell, (lmax + 1) * (lmax + 2) // 2)
    versine = (2 * np.sin(shape.theta / 2) ** 2).astype(dtype)
    return index.astype(np.int32), values, coefficients, versine
