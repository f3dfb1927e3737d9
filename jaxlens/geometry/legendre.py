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
from jaxtyping import Array, Float

from jaxlens.geometry.rings import pad_axis
from jaxlens.geometry.staircase import CHUNK, depth_from, first_ell, stairs

#: Degrees between restarts of the recurrence; float32 loses under 1e-6 over so many.
SEGMENT = 32


@dataclasses.dataclass(frozen=True)
class BlockShape:
    """Which functions a block holds.

    Attributes:
        theta: Colatitude of each ring.
        m: The orders.
        depth: Degrees of each parity per order, counted down from the band limit.
        spin: 0, 1 or 2.
        lmax: The band limit.
    """

    theta: np.ndarray
    m: np.ndarray
    depth: int
    spin: int
    lmax: int

    @property
    def first_ell(self) -> np.ndarray:
        """The first degree of each order. It may lie below m, where rows are padding."""
        return first_ell(self.m, self.depth, self.lmax)

    @property
    def segments(self) -> int:
        """Restarts of the recurrence per order."""
        return -(-2 * self.depth // SEGMENT)

    @property
    def helicities(self) -> np.ndarray:
        """The second index of Wigner's d for each function, shaped `(function, 1)`."""
        return np.array([[-self.spin], [self.spin]] if self.spin else [[0]])

    def numbers(self, *, stored: bool) -> int:
        """How many numbers the block keeps."""
        functions = len(self.helicities) * self.m.size
        if stored:
            return functions * 2 * self.depth * self.theta.size
        return functions * self.segments * (2 * self.theta.size + 3 * SEGMENT)


def highest_order(theta: np.ndarray, lmax: int, dtype: np.dtype) -> int:
    """The largest m that matters on these rings at this precision."""
    return min(lmax, int(lmax * _sine(theta) + _margin(lmax, dtype)))


def _sine(theta: np.ndarray) -> float:
    """The largest sin(theta); 1 in all of the belt, whose zones then share one compiled kernel."""
    return 1.0 if np.cos(theta.min()) < 2 / 3 - 1e-9 else float(np.sin(theta).max())


def _margin(lmax: int, dtype: np.dtype) -> float:
    """How far past m = l sin(theta) the functions take to decay below rounding."""
    return 2 + (3.5 if dtype == np.float32 else 8) * lmax ** (1 / 3)


def block_shapes(theta: np.ndarray, spin: int, lmax: int, dtype: np.dtype) -> list[BlockShape]:
    """The part of each rectangle of the `Layout` that matters on these rings."""
    shapes, orders = [], (highest_order(theta, lmax, dtype) // CHUNK + 1) * CHUNK
    for m in stairs(lmax):
        if m[0] < orders:
            lowest = max(int(m[0]), int((m[0] - _margin(lmax, dtype)) / _sine(theta)))
            shapes.append(BlockShape(theta, m[m < orders], depth_from(lowest, lmax), spin, lmax))
    return shapes


def next_degree(value: Any, rise: Any, coefficients: Any, versine: Any) -> tuple[Any, Any]:
    """Advance by one degree, in NumPy or JAX.

    The state is a value and its rise over the previous degree, and the variable
    is 1 - cos(theta). The usual three-term form cancels badly near the poles.
    """
    offset, slope, carry = coefficients
    rise = (offset - slope * versine) * value + carry * rise
    return value + rise, rise


def recurrence_coefficients(shape: BlockShape, ell: np.ndarray) -> np.ndarray:
    """Those of `next_degree` from `ell (..., m)`, shaped `(..., 3, m, function, 1)`.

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


def _odd_signs(functions: int) -> np.ndarray:
    """Spin -s in the north is spin +s in the south, but for this sign at odd l + m."""
    return np.array([[1.0], [-1.0]])[:functions]


def _lowest_degree(shape: BlockShape) -> tuple[np.ndarray, np.ndarray]:
    """The first non-zero function of each order, as mantissa and power of two."""
    m, n = shape.m[:, None, None], shape.helicities
    mu, nu = abs(m - n), abs(m + n)
    log_gamma = np.vectorize(math.lgamma)
    binomial = log_gamma(mu + nu + 1) - log_gamma(mu + 1) - log_gamma(nu + 1)
    log2 = (binomial + np.log((mu + nu + 1) / (4 * np.pi))) / (2 * np.log(2))
    log2 = log2 + mu * np.log2(np.sin(shape.theta / 2)) + nu * np.log2(np.cos(shape.theta / 2))
    # The extra sign is that of Q + iU = -sum (E + iB) sY_lm, where sY_lm holds (-1)^s.
    sign = np.where(n >= m, 1, (-1) ** mu) * (-1 if shape.spin == 2 else 1)
    exponent = np.floor(log2)
    return sign * np.exp2(log2 - exponent), exponent.astype(np.int32)


def _recur(shape: BlockShape, out: np.ndarray, *, stored: bool) -> None:
    """Run the recurrence in float64, filling either a table or the restart states."""
    versine = 2 * np.sin(shape.theta / 2) ** 2
    value, exponent = _lowest_degree(shape)
    rise = np.zeros_like(value)
    run_up = max(-(-int((shape.first_ell - shape.m).max()) // SEGMENT), 0)
    degrees = np.arange(-run_up * SEGMENT, shape.segments * SEGMENT).reshape(-1, SEGMENT, 1)
    for segment, steps in enumerate(
        recurrence_coefficients(shape, shape.first_ell + degrees), -run_up
    ):
        # Powers of two are kept apart, as sin(theta)^m underflows even float64.
        shift = np.frexp(abs(value) + abs(rise))[1]
        value, rise, exponent = np.ldexp(value, -shift), np.ldexp(rise, -shift), exponent + shift
        scale = np.ldexp((exponent > -300).astype(float), exponent)
        scales = scale, scale * _odd_signs(len(shape.helicities))
        if segment >= 0 and not stored:
            out[:, 0, segment], out[:, 1, segment] = value * scale, rise * scale
        for j, coefficients in enumerate(steps, segment * SEGMENT):
            if stored and 0 <= j < 2 * shape.depth:
                np.multiply(value, scales[j % 2], out=out[:, j % 2, j // 2], casting="same_kind")
            value, rise = next_degree(value, rise, coefficients, versine)


class LegendreBlock(eqx.Module):
    """The functions of a run of orders on a zone of rings.

    Attributes:
        depth: Degrees of each parity, counted down from the band limit.
        values: The table `(m, parity, degree, function x ring)`, or the restart
            states `(m, 2, segment, function, ring)`.
        coefficients: None for a table; else the recurrence's, `(m, SEGMENT, 3,
            segment, function, 1)`.
        versine: 1 - cos(theta) of each ring.
    """

    depth: int = eqx.field(static=True)
    values: Float[Array, "..."]
    coefficients: Float[Array, "..."] | None
    versine: Float[Array, " ring"]

    def synthesize(self, rectangle: Array, fields: int) -> Array:
        """Sum a rectangle of the `Layout` over degrees.

        One field gives `(m, parity, column, function x ring)`. Two fields are summed
        over both parities, into the same shape with the field in place of the parity.
        """
        rows = rectangle[: len(self.values), :, -self.depth :]
        if self.coefficients is not None:
            rows = pad_axis(rows, 2, self.values.shape[2] * SEGMENT // 2)
        sums = self._multiply(lambda table, x: _product(x, 2, table, 2), rows, fields)
        return sums.reshape(len(sums), 2, -1, sums.shape[-1])

    def accumulate(self, rectangle: Array, sums: Array, fields: int) -> Array:
        """Add the transpose of `synthesize` to a rectangle."""
        rows = self._multiply(lambda table, x: _product(table, 3, x, 3), sums, fields)
        rows = rows.reshape(len(rows), 2, -1, rows.shape[-1])
        orders = (0, len(rectangle) - len(rows), 0)
        degrees = (rectangle.shape[2] - self.depth, self.depth - rows.shape[2], 0)
        widths = orders, (0, 0, 0), degrees, (0, 0, 0)
        return rectangle + jax.lax.pad(rows, jnp.zeros((), rows.dtype), widths)

    def _multiply(self, product: Callable[..., Array], operand: Array, fields: int) -> Array:
        def apply(*arrays: Array) -> Array:
            return product(*(x.reshape(len(x), 2 // fields, -1, x.shape[-1]) for x in arrays))

        if self.coefficients is None:
            return apply(self.values, operand)
        chunks = jax.tree.map(
            lambda x: x.reshape(-1, CHUNK, *x.shape[1:]), (self.values, self.coefficients, operand)
        )
        result = jax.lax.map(lambda c: apply(self._regenerate(c[0], c[1]), c[2]), chunks)
        return jax.lax.collapse(result, 0, 2)

    def _regenerate(self, states: Array, coefficients: Array) -> Array:
        """Run all segments of a chunk of orders side by side."""
        orders, _, segments, functions, rings = states.shape
        versine = self.versine.reshape(1, 1, 1, rings)
        signs = _odd_signs(functions).astype(states.dtype)[None, None]

        def two_degrees(j: Any, carried: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            table, even, rise = carried
            steps = jax.lax.dynamic_slice_in_dim(coefficients, 2 * j, 2, axis=1)
            odd, rise = next_degree(even, rise, jnp.unstack(steps[:, 0], axis=1), versine)
            both = jnp.stack([even, odd * signs], axis=1)
            table = jax.lax.dynamic_update_index_in_dim(table, both, j, 3)
            return table, *next_degree(odd, rise, jnp.unstack(steps[:, 1], axis=1), versine)

        table = jnp.empty((orders, 2, segments, SEGMENT // 2, functions, rings), states.dtype)
        table, *_ = jax.lax.fori_loop(
            0, SEGMENT // 2, two_degrees, (table, states[:, 0], states[:, 1])
        )
        return table.reshape(orders, 2, -1, functions * rings)


def _product(left: Array, left_axis: int, right: Array, right_axis: int) -> Array:
    """One matrix product per (m, parity), laid out so that no table is transposed."""
    axes = (((left_axis,), (right_axis,)), ((0, 1), (0, 1)))
    return jax.lax.dot_general(left, right, axes, precision="highest")


def tabulate(shape: BlockShape, dtype: np.dtype, *, stored: bool) -> tuple[np.ndarray | None, ...]:
    """Compute the arrays of a `LegendreBlock` on the host."""
    orders, length = shape.m.size, shape.depth if stored else shape.segments
    values = np.empty((orders, 2, length, len(shape.helicities), shape.theta.size), dtype)
    for start in range(0, orders, 4 * CHUNK):
        part = slice(start, start + 4 * CHUNK)
        _recur(dataclasses.replace(shape, m=shape.m[part]), values[part], stored=stored)
    versine = (2 * np.sin(shape.theta / 2) ** 2).astype(dtype)
    if stored:
        return values.reshape(orders, 2, length, -1), None, versine
    offsets = np.arange(length * SEGMENT).reshape(length, SEGMENT, 1)
    steps = recurrence_coefficients(shape, shape.first_ell + offsets).transpose(3, 1, 2, 0, 4, 5)
    return values, steps.astype(dtype, order="C"), versine
