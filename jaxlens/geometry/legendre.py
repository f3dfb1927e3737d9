"""The Legendre step of the HEALPix transform, as matrix products over blocks of m.

The functions are lambda_lm(theta) = sqrt((2l + 1) / 4 pi) d^l_{m,-s}(theta) on
northern rings. Degrees are split by the parity of l + m, which gives the south
from the north. A `Table` stores them; a `sweep.Sweep` regenerates them on each use.
"""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens.geometry.staircase import CHUNK, Grid, depth_from, first_ell

#: Degrees between rescalings of the recurrence, which float64 has the range for.
_SEGMENT = 32


@dataclasses.dataclass(frozen=True)
class BlockShape:
    """Which functions a block holds.

    Attributes:
        theta: Colatitude of each ring.
        m: The orders.
        depth: Degrees of each parity per order, counted down from the band limit.
        spin: 0, 1 or 2.
        lmax: The band limit.
        parities: 1 if it holds only those with l + m even.
    """

    theta: np.ndarray
    m: np.ndarray
    depth: int
    spin: int
    lmax: int
    parities: int = 2

    @property
    def first_ell(self) -> np.ndarray:
        """The first degree of each order. It may lie below m, where rows are padding."""
        return first_ell(self.m, self.depth, self.lmax)

    @property
    def grid(self) -> Grid:
        """Its rectangle of a `Layout`."""
        steps = np.arange(2 * self.depth).reshape(-1, 2).T
        return self.m[:, None, None], self.first_ell[:, None, None] + steps

    @property
    def size(self) -> int:
        """How many numbers its table holds."""
        rows = self.m.size * self.parities * self.depth
        return rows * len(helicities(self.spin)) * self.theta.size


def helicities(spin: int) -> np.ndarray:
    """The second index of Wigner's d for each function, shaped `(function, 1)`."""
    return np.array([[-spin], [spin]] if spin else [[0]])


def versine(theta: np.ndarray) -> np.ndarray:
    """1 - cos(theta), with no cancellation."""
    return 2 * np.sin(theta / 2) ** 2


def ladder(ell: np.ndarray, m: np.ndarray) -> np.ndarray:
    """How much of Y_lm there is in cos(theta) times the degree before it, and the reverse."""
    return np.sqrt(np.maximum(ell**2 - m**2, 0) / abs(4 * ell**2 - 1))


def highest_order(theta: np.ndarray, lmax: int, dtype: np.dtype) -> int:
    """The largest m that matters on these rings at this precision."""
    return min(lmax, int(lmax * _sine(theta) + margin(lmax, dtype)))


def _sine(theta: np.ndarray) -> float:
    """The largest sin(theta); 1 in all of the belt, whose zones then share one compiled kernel."""
    return 1.0 if np.cos(theta.min()) < 2 / 3 - 1e-9 else float(np.sin(theta).max())


def margin(lmax: int, dtype: np.dtype) -> float:
    """How far past m = l sin(theta) the functions take to decay below rounding."""
    return 2 + (3.5 if dtype == np.float32 else 8) * lmax ** (1 / 3)


def block_shapes(
    theta: np.ndarray, spin: int, lmax: int, dtype: np.dtype, stairs: list[np.ndarray]
) -> list[BlockShape]:
    """The part of each of the `stairs` that matters on these rings."""
    shapes, orders = [], (highest_order(theta, lmax, dtype) // CHUNK + 1) * CHUNK
    for m in stairs:
        if m[0] < orders:
            lowest = max(int(m[0]), int((m[0] - margin(lmax, dtype)) / _sine(theta)))
            # Another shape needs kernels of its own, which a small saving does not repay.
            lowest = lowest if 8 * (lowest - m[0]) > lmax - m[0] else int(m[0])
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


def recurrence_coefficients(m: np.ndarray, ell: np.ndarray, spin: int) -> np.ndarray:
    """Those of `next_degree` from `ell (..., m)`, shaped `(..., 3, m, function, 1)`.

    They are zero below the lowest degree of an order, so that its value waits there.
    """
    ell, m, n = ell[..., None, None].astype(float), m[:, None, None], helicities(spin)
    started = ell >= np.maximum(m, abs(n))
    ell = np.maximum(ell, np.maximum(m, abs(n)))

    def epsilon(j: np.ndarray) -> np.ndarray:
        return np.sqrt((j**2 - m**2) * (j**2 - n**2) / np.maximum(j**2 * (4 * j**2 - 1), 1))

    slope = 1 / epsilon(ell + 1)
    carry = slope * epsilon(ell)
    offset = slope * (1 - m * n / np.maximum(ell * (ell + 1), 1)) - carry - 1
    return np.stack([offset * started, slope * started, carry * started], axis=-4)


def odd_signs(functions: int) -> np.ndarray:
    """Spin -s in the north is spin +s in the south, but for this sign at odd l + m."""
    return np.array([[1.0], [-1.0]])[:functions]


def lowest_degree(m: np.ndarray, spin: int, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first non-zero function of each order, as mantissa and power of two."""
    m, n = m[:, None, None], helicities(spin)
    mu, nu = abs(m - n), abs(m + n)
    log_gamma = np.vectorize(math.lgamma)
    binomial = log_gamma(mu + nu + 1) - log_gamma(mu + 1) - log_gamma(nu + 1)
    log2 = (binomial + np.log((mu + nu + 1) / (4 * np.pi))) / (2 * np.log(2))
    log2 = log2 + mu * np.log2(np.sin(theta / 2)) + nu * np.log2(np.cos(theta / 2))
    # The extra sign is that of Q + iU = -sum (E + iB) sY_lm, where sY_lm holds (-1)^s.
    sign = np.where(n >= m, 1, (-1) ** mu) * (-1 if spin == 2 else 1)
    exponent = np.floor(log2)
    return sign * np.exp2(log2 - exponent), exponent.astype(np.int32)


def _recur(shape: BlockShape, out: np.ndarray) -> None:
    """Run the recurrence in float64, filling `(m, parity, degree, function, ring)`."""
    value, exponent = lowest_degree(shape.m, shape.spin, shape.theta)
    rise, x = np.zeros_like(value), versine(shape.theta)
    run_up = max(-(-int((shape.first_ell - shape.m).max()) // _SEGMENT), 0)
    segments = -(-2 * shape.depth // _SEGMENT)
    degrees = np.arange(-run_up * _SEGMENT, segments * _SEGMENT).reshape(-1, _SEGMENT, 1)
    for segment, steps in enumerate(
        recurrence_coefficients(shape.m, shape.first_ell + degrees, shape.spin), -run_up
    ):
        # Powers of two are kept apart, as sin(theta)^m underflows even float64.
        shift = np.frexp(abs(value) + abs(rise))[1]
        value, rise, exponent = np.ldexp(value, -shift), np.ldexp(rise, -shift), exponent + shift
        scale = np.ldexp((exponent > -300).astype(float), exponent)
        scales = scale, scale * odd_signs(out.shape[3])
        for j, coefficients in enumerate(steps, segment * _SEGMENT):
            if 0 <= j < 2 * shape.depth and j % 2 < shape.parities:
                np.multiply(value, scales[j % 2], out=out[:, j % 2, j // 2], casting="same_kind")
            value, rise = next_degree(value, rise, coefficients, x)


def tabulate(shape: BlockShape, dtype: np.dtype) -> np.ndarray:
    """Compute the values of a `Table` on the host."""
    orders, functions = shape.m.size, len(helicities(shape.spin))
    values = np.empty((orders, shape.parities, shape.depth, functions, shape.theta.size), dtype)
    for start in range(0, orders, 4 * CHUNK):
        part = slice(start, start + 4 * CHUNK)
        _recur(dataclasses.replace(shape, m=shape.m[part]), values[part])
    return values.reshape(orders, shape.parities, shape.depth, -1)


class Table(eqx.Module):
    """The stored functions of a run of orders on a zone of rings.

    Attributes:
        values: `(m, parity, degree, function x ring)`, with degrees up to the band limit.
            If it has one parity, that serves both parities of the coefficients.
    """

    values: Float[Array, "..."]

    @property
    def orders(self) -> int:
        """How many orders it covers."""
        return len(self.values)

    def synthesize(self, rectangle: Array, steps: Any) -> Array:
        """Sum a rectangle over degrees, into `(m, parity, column, function x ring)`.

        A table has no use for the `steps` of the `Layout`.
        """
        orders, parities, depth, width = self.values.shape
        rows = rectangle[:orders, :, :, -depth:].reshape(orders, parities, -1, depth)
        return product(rows, -1, self.values, -2).reshape(orders, 2, -1, width)

    def accumulate(self, rectangle: Array, steps: Any, sums: Array) -> Array:
        """Add the transpose of `synthesize` to a rectangle `(m, parity, degree, column)`."""
        orders, parities, depth, width = self.values.shape
        sums = sums.reshape(orders, parities, -1, width)
        widths = (0, len(rectangle) - orders), (0, 0), (rectangle.shape[2] - depth, 0), (0, 0)
        return rectangle + jnp.pad(product(self.values, -1, sums, -1), widths)


def product(left: Array, left_axis: int, right: Array, right_axis: int) -> Array:
    """Matrix products over one of the last two axes of each, in which nothing is transposed."""
    batch = tuple(range(left.ndim - 2))
    axes = ((left.ndim + left_axis,), (right.ndim + right_axis,)), (batch, batch)
    return jax.lax.dot_general(left, right, axes, precision="highest")
