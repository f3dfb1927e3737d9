"""Q and U of a field of spin 1 or 2, as two real fields that are summed like scalars.

Q_lm = E W + iB X and U_lm = B W - iE X, where W and X are half the sum and the difference of
the functions of both helicities. Times sin(theta)^spin, W and X are short sums of scalar
functions of nearby degrees. So E and B together cost two scalar transforms, with the scalar
table. Dividing by the sine would magnify rounding near the poles, which keep the true functions.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlens.geometry.legendre import ladder
from jaxlens.geometry.rings import take
from jaxlens.geometry.staircase import packed_place


def _along(values: list[int], like: Array, axis: int) -> Array:
    """Two numbers along one axis, which broadcast against `like`."""
    return jnp.array(values, like.dtype).reshape([2 if i == axis else 1 for i in range(like.ndim)])


def _turned(x: Array, axis: int) -> Array:
    """(a, b) to (ib, -ia), for axes (re/im, map, field) from `axis` on. It is its own transpose."""
    return jnp.flip(x, (axis, axis + 2)) * (_along([-1, 1], x, axis) * _along([1, -1], x, axis + 2))


def _stokes(w: Array, x: Array, axis: int) -> Array:
    """Q and U from the sums of E, and of B if there is one, with W and with X."""
    if w.shape[axis + 2] == 2:
        return w + _turned(x, axis)
    return w * _along([1, 0], w, axis + 2) + _turned(x, axis) * _along([0, 1], w, axis + 2)


def from_helicities(sums: Array, spin: int, fields: int) -> Array:
    """Turn `(m, parity, column, function x ring)` into `(m, parity, re/im, signal, ring)`.

    The first parity is that of l + m, and the second that about the equator.
    """
    sums = sums.reshape(len(sums), 2, 2, -1, fields, 2, sums.shape[-1] // 2)

    def halves(x: Array) -> Array:
        first, second = jnp.unstack(x, axis=5)
        return (first + _along([1, -1], second, 1) * second) / 2

    w, x = halves(sums), halves(sums[:, ::-1])
    return jax.lax.collapse(_stokes(x, w, 2) if spin % 2 else _stokes(w, x, 2), 3, 5)


def to_helicities(sums: Array, spin: int, fields: int) -> Array:
    """The transpose of `from_helicities`."""
    sums = sums.reshape(*sums.shape[:3], -1, 2, 1, sums.shape[-1])
    signs = _along([1, 0], sums, 5) + _along([0, 1], sums, 5) * _along([1, -1], sums, 1)
    w, x = (y[:, :, :, :, :fields] * signs / 2 for y in (sums, _turned(sums, 2)))
    both = x + w[:, ::-1] if spin % 2 else w + x[:, ::-1]
    return both.reshape(len(sums), 2, -1, 2 * sums.shape[-1])


class Bands(eqx.Module):
    """From E and B to the scalar coefficients of Q and U times sin(theta)^spin, and back.

    Their band limit is higher by the spin. In its packed order, the map is a band matrix.

    Attributes:
        diagonals: What each coefficient gives to the degrees from l - spin to l + spin. The
            first and every other one belong to W, and the rest to X. Both ends are padded.
        sources: The place of that coefficient in E and B.
        places: The reverse, counted from the first coefficient with a whole band.
    """

    diagonals: Float[Array, "band wide"]
    sources: Int[Array, " wide"]
    places: Int[Array, " nalm"]

    def __init__(self, lmax: int, spin: int, dtype: np.dtype) -> None:
        m, ell = np.triu_indices(lmax + spin + 1)
        exists = (ell >= spin) & (ell <= lmax)
        diagonals = _diagonals(np.maximum(ell, spin).astype(float), m, spin) * exists
        self.diagonals, self.sources, self.places = jax.device_put(
            (
                np.pad(diagonals.astype(dtype), [(0, 0), (spin, spin + 1)]),
                np.pad(packed_place(lmax, ell, m) * exists, (spin, spin + 1)).astype(np.int32),
                np.maximum(np.flatnonzero(ell <= lmax) - spin, 0).astype(np.int32),
            )
        )

    @staticmethod
    def nbytes(lmax: int, spin: int, dtype: np.dtype) -> int:
        """The memory that it holds."""
        return (lmax + spin + 2) ** 2 // 2 * ((2 * spin + 1) * dtype.itemsize + 8)

    def widen(self, alm: Array) -> Array:
        """Put `(..., nalm)` in the order of the diagonals."""
        return take(alm, self.sources, alm.ndim - 1)

    def apply(self, parts: Array) -> Array:
        """Turn widened `(re/im, map, field, wide)` into Q and U, which end in one more zero."""
        band, size = len(self.diagonals), self.diagonals.shape[1] - len(self.diagonals) + 1
        terms = [
            (parts * row[None, None, None])[..., band - 1 - k :][..., :size]
            for k, row in enumerate(self.diagonals)
        ]
        return _stokes(sum(terms[2::2], terms[0]), sum(terms[3::2], terms[1]), 0)

    def transpose(self, parts: Array, fields: int) -> Array:
        """The transpose of `apply`, for `narrow`."""
        rows = self.diagonals[:, None, None, None, len(self.diagonals) - 1 : -len(self.diagonals)]
        terms = [parts[..., k:][..., : rows.shape[-1]] * row for k, row in enumerate(rows)]
        both = sum(terms[2::2], terms[0]) + _turned(sum(terms[3::2], terms[1]), 0)
        return both[:, :, :fields]

    def narrow(self, alm: Array) -> Array:
        """Put the result of `transpose` in healpy's order. Degrees below the spin are arbitrary."""
        return take(alm, self.places, alm.ndim - 1)


def _diagonals(ell: np.ndarray, m: np.ndarray, spin: int) -> np.ndarray:
    """W and X as derivatives of Y_lm, reduced with its recurrences for cos and sin d/dtheta."""
    lowest, lower, upper, highest = (ladder(ell + k, m) for k in range(-1, 3))
    if spin == 1:
        return np.stack([-(ell + 1) * lower, -m, ell * upper]) / np.sqrt(ell * (ell + 1))
    below, above = (ell + 1) * (ell + 2), ell * (ell - 1)
    rows = [
        -below * lower * lowest,
        -2 * m * (ell + 2) * lower,
        ell * (ell + 1) - 2 * m**2 - above * upper**2 - below * lower**2,
        2 * m * (ell - 1) * upper,
        -above * upper * highest,
    ]
    return np.stack(rows) / np.sqrt(below * above)
