"""Fourier series at moving points: B-splines on a grid twice as fine as the series needs.

The series is divided by the spline's own transform first, so nothing is smoothed. What is
left is aliasing: a wave of frequency k, on a grid of n points, comes with a copy of relative
amplitude (k / (n - k))^order.
"""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Complex, Float

from jaxlens._arrays import real_dtype
from jaxlens.geometry.rings import _smooth_size, take


def _pieces(order: int) -> np.ndarray:
    """The splines that reach a cell, as polynomials about its middle, by de Boor's recurrence."""
    x = np.polynomial.Polynomial([0.5, 1])
    pieces: list[Any] = [1]
    for degree in range(1, order):
        rising = [p * (x + (degree - 1 - i)) / degree for i, p in enumerate(pieces)]
        falling = [p * (i + 1 - x) / degree for i, p in enumerate(pieces)]
        pieces = [down + up for down, up in zip([*falling, 0], [0, *rising], strict=True)]
    return np.array([piece.coef[::-1] for piece in pieces])


def _value(piece: Any, x: Array) -> Array:
    return functools.reduce(lambda total, term: total * x + term, piece)


class SplineGrid(eqx.Module):
    """Real periodic fields of two coordinates, which are counted in whole periods.

    Args:
        series: The coefficients, with frequencies from 0 to M in the column coordinate and
            from -K to K in the row coordinate. Negative M follow from the fields being real.
        order: The even number of grid points, along each axis, that make a value.
        half: Whether only row coordinates from 0 to 1/2 will be asked for.
    """

    values: Float[Array, "row column field"]
    shape: tuple[int, int] = eqx.field(static=True)
    order: int = eqx.field(static=True)

    def __init__(self, series: Complex[Array, "field m k"], order: int, *, half: bool) -> None:
        highest, dtype = series.shape[2] // 2, real_dtype(series.dtype)
        rows, columns = (_smooth_size(4 * max(n, 8)) for n in (highest, series.shape[1] - 1))
        m, k = np.arange(series.shape[1]) / columns, np.arange(-highest, highest + 1) / rows
        for wave in m[None, :, None], k[None, None]:
            # The phase moves the grid, so that a point's first spline has the point's index + 1.
            series *= (np.exp(-1j * np.pi * order * wave) / np.sinc(wave) ** order).astype(
                series.dtype
            )
        gap = jnp.zeros((*series.shape[:2], rows - k.size), series.dtype)
        series = jnp.concatenate([series[..., highest:], gap, series[..., :highest]], 2)
        kept = (rows // 2 + 2 if half else rows) + order
        series = _wrapped(jnp.fft.ifft(series), kept).swapaxes(1, 2)
        values = _wrapped(jnp.fft.irfft(series, columns), columns + order)
        self.values = values.transpose(1, 2, 0) * dtype.type(rows * columns)
        self.shape, self.order = (rows, columns), order

    def __call__(
        self,
        start: Float[Array, "2 point"],
        step: Float[Array, "2 point"] | None = None,
        fields: int | None = None,
    ) -> Float[Array, "field point"]:
        """The first `fields` fields at the (row, column) coordinates `start + step`.

        The sum is formed within a cell, so that a small step keeps its digits.
        """
        size = np.array(self.shape, np.int32)[:, None]
        cell, place = jnp.divmod(start * size.astype(start.dtype), 1)
        if step is not None:
            place += step * size.astype(start.dtype)
            whole = jnp.floor(place)
            cell, place = cell + whole, place - whole
        row, column = (cell.astype(jnp.int32) + 1) % size
        rows, width, _ = self.values.shape
        corner = jnp.minimum(row, rows - self.order) * width + column
        flat = self.values[..., :fields].reshape(rows * width, -1)
        return _interpolate(self.order, width, flat, place - 0.5, corner).T


def _sum_taps(
    order: int, width: int, flat: Array, place: Array, corner: Array, slope: int | None = None
) -> Array:
    """The spline at `place` from the middles of cells, or its slope along one axis."""
    pieces = _pieces(order).astype(place.dtype)
    slopes = pieces[:, :-1] * np.arange(order - 1, 0, -1, dtype=place.dtype)
    row_pieces, column_pieces = (slopes if slope == axis else pieces for axis in range(2))
    down, across = place[..., None]

    # Within the loop, the weights and the taps fuse into one pass, which is many times
    # faster than a reduction. Without it, so would all that leads up to them.
    def add_row(total: Array, row: tuple[Any, ...]) -> tuple[Array, None]:
        taps = (take(flat, corner + (row[0] + j), 0) for j in range(order))
        pairs = zip(column_pieces, taps, strict=True)
        line = sum(_value(piece, across) * tap for piece, tap in pairs)
        return total + _value(row[1], down) * line, None

    total = jnp.zeros((corner.size, flat.shape[1]), jnp.result_type(flat, place))
    return jax.lax.scan(add_row, total, (width * jnp.arange(order), row_pieces))[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _interpolate(order: int, width: int, flat: Array, place: Array, corner: Array) -> Array:
    """`_sum_taps`. Differentiating its weights instead would reduce over the fields at each tap."""
    return _sum_taps(order, width, flat, place, corner)


@functools.partial(_interpolate.defjvp, symbolic_zeros=True)
def _interpolate_jvp(order: int, width: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (flat, place, corner), (change, step, _) = primals, tangents
    value = _interpolate(order, width, *primals)
    terms = []
    if not isinstance(change, SymbolicZero):
        terms.append(_sum_taps(order, width, change, place, corner))
    if not isinstance(step, SymbolicZero):
        terms += [
            _sum_taps(order, width, flat, place, corner, i) * step[i, :, None] for i in (0, 1)
        ]
    return value, sum(terms, jnp.zeros_like(value))


def _wrapped(x: Array, length: int) -> Array:
    """Cut the last axis to a length, or continue it periodically."""
    return jnp.concatenate([x[..., :length], x[..., : max(length - x.shape[-1], 0)]], -1)
