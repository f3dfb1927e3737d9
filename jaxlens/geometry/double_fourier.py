"""Fields on the sphere as Fourier series in both colatitude and longitude.

Continued over the poles, a band-limited field is a trigonometric polynomial on a torus.
So are the components of its derivatives in the (theta, phi) basis. The coefficients are
sums over degrees of Wigner's d at a right angle: see "A novel sampling theorem on the
sphere" (arXiv:1110.6298). The functions are generated as they are used, so this needs no
plan and runs on a traced geometry.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex

from jaxlens._arrays import real_dtype

#: Degrees times frequencies in one run of the recurrence: few enough to stay in cache.
_BLOCK = 2**16
#: Runs of frequencies, each of which skips the degrees below it.
_BANDS = 5


def double_fourier(
    alm: Complex[Array, "field nalm"], lmax: int
) -> Complex[Array, "field 2 order frequency"]:
    """The series of real fields f, and of their eastward slopes, (df / dphi) / sin(theta).

    Returns:
        The coefficients of exp(i m phi + i k theta), for m and k from 0 to `lmax`.
        `both_signs` adds the negative k. Negative m follow from the fields being real.
    """
    size, dtype = lmax + 1, real_dtype(alm.dtype)
    ell = jnp.arange(size + size % 2).reshape(-1, 2).T[None]
    m = jnp.arange(size)[:, None, None]
    rows = alm[:, jnp.where((m <= ell) & (ell <= lmax), m * (2 * lmax + 1 - m) // 2 + ell, 0)]
    norm = jnp.sqrt((2 * ell + 1).astype(dtype) / (4 * math.pi)) * ((m <= ell) & (ell <= lmax))
    rows *= (norm * jnp.array([1, -1j, -1, 1j], alm.dtype)[m % 4])[None]
    rows = jnp.concatenate([rows.real, rows.imag]).transpose(1, 2, 3, 0)

    blocks = math.ceil(size / max(16, _BLOCK // size))
    k, bands = np.arange(blocks * math.ceil(size / blocks)).reshape(blocks, -1), []
    for band in np.array_split(k, min(blocks, _BANDS)):
        lowest = int(band[0, 0]) // 2
        block = functools.partial(_over_degrees, rows[:, :, lowest:], ell[0, :, lowest:])
        # A gradient then keeps the functions of one block, not of all.
        bands.append(jax.lax.map(jax.checkpoint(block, prevent_cse=False), band))
    sums = jnp.concatenate(bands).transpose(4, 2, 1, 0, 3).reshape(2, len(alm), 2, size, -1)
    sums = jax.lax.complex(sums[0], sums[1])[..., :size]
    # Degrees of the parity of k make the field, and the others its slope.
    return jnp.where((jnp.arange(size) % 2 == 0).reshape(1, 1, 1, -1), sums, sums[:, ::-1])


def both_signs(series: Complex[Array, "order frequency"], spin: int) -> Complex[Array, "order k"]:
    """Extend a component of the given spin to k from -lmax to lmax."""
    sign = 1 - 2 * ((np.arange(len(series))[:, None] + spin) % 2)
    return jnp.concatenate([series[:, :0:-1] * sign.astype(real_dtype(series.dtype)), series], 1)


def _over_degrees(rows: Array, ell: Array, k: Array) -> Array:
    """Sum `(m, parity, degree, column)` into `(m, parity, k, column)`.

    The recurrence runs down in m from m = ell, where it is stable. Its first values are
    as small as 2^-ell, so each function carries a count of the factors that it still owes.
    """
    dtype = rows.dtype
    bits = 2 * np.finfo(dtype).nmant
    first, exponent = _highest_order(ell[:, None], k[None, :, None], len(rows), dtype)
    owed = jnp.maximum(-exponent // bits, 0)
    first = jnp.ldexp(first, exponent + owed * bits)
    ell, k = ell[:, None].astype(dtype), k[None, :, None].astype(dtype)
    m = jnp.arange(len(rows), dtype=dtype)[:, None, None, None]
    above, below = (
        jnp.sqrt(jnp.maximum((ell[None] - n) * (ell[None] + n + 1), 1)) for n in (m + 1, m)
    )

    def lower(state: Any, step: Any) -> tuple[Any, Array]:
        (value, before, owed), (m, slope, carry, row) = state, step
        large = (abs(value) > 1) & (owed > 0)
        scale = jnp.where(large, 2.0**-bits, 1).astype(dtype)
        new = jnp.where(ell == m, first, (slope * k * value + carry * before) * scale)
        owed -= large
        sums = jnp.matmul(jnp.where(owed == 0, new, 0), row, precision="highest")
        return (new, value * scale, owed), sums

    start = jnp.zeros_like(first), jnp.zeros_like(first), owed
    return jax.lax.scan(lower, start, (m, -2 / below, -above / below, rows), reverse=True)[1]


def _highest_order(ell: Array, k: Array, size: int, dtype: np.dtype) -> tuple[Array, Array]:
    """d^l_kl(pi / 2) times the factor that all orders share, as a number and a power of two.

    That factor is d^l_k0 for even l + k, and sqrt(l (l + 1)) d^l_k1 for odd. Either way the
    product is (-1)^a sqrt((2l)!) / (2^(l + a + b) a! b!), with a, b = (l +- k) // 2.
    """
    logs = np.array([math.lgamma(n + 1) for n in range(2 * size + 2)]) / math.log(2)
    a, b = (ell + k) // 2, abs(ell - k) // 2

    def parts(table: np.ndarray, index: Array) -> tuple[Array, Array]:
        whole, rest = np.divmod(table, 1)
        return jnp.asarray(whole, jnp.int32)[index], jnp.asarray(rest, dtype)[index]

    terms = parts(logs[::2] / 2, ell), parts(-logs, a), parts(-logs, b)
    whole, rest = (x + y + z for x, y, z in zip(*terms, strict=True))
    value = jnp.where(k <= ell, jnp.where(a % 2 == 0, 1, -1) * jnp.exp2(rest), 0)
    return value, (whole - ell - a - b).astype(jnp.int32)
