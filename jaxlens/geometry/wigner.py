"""Wigner's d functions on the host, for sums over multipoles."""

import math

import numpy as np

from jaxlens.geometry.legendre import BlockShape, next_degree, recurrence_coefficients, tabulate
from jaxlens.geometry.staircase import depth_from


def wigner_d(lmax: int, m: int, n: int, cos_theta: np.ndarray) -> np.ndarray:
    """Tabulate d^ell_mn(theta) in float64, with the recurrence of the harmonic transform.

    d^ell_00 is the Legendre polynomial, and d^2_20 = sqrt(3 / 8) sin^2(theta).

    Args:
        lmax: The last degree.
        m: 0, 2 or -2.
        n: 0, 2 or -2.
        cos_theta: A vector of values from -1 to 1.

    Returns:
        `(lmax + 1, len(cos_theta))`, zero for ell below `abs(m)` or `abs(n)`.
    """
    if not {m, n} <= {-2, 0, 2}:
        raise ValueError(f"m and n must be 0, 2 or -2, not {m} and {n}")
    m, n = abs(m), (-n if m < 0 else n)
    x, ell, first = np.asarray(cos_theta, float), np.arange(lmax + 1), max(m, abs(n))
    steps = recurrence_coefficients(np.array([m]), ell[:, None], abs(n))[..., 0, int(n > 0), 0]
    mu, nu = abs(m - n), abs(m + n)
    value = math.sqrt(math.comb(mu + nu, mu) * (2 * first + 1))
    value = value * ((1 - x) / 2) ** (mu // 2) * ((1 + x) / 2) ** (nu // 2)
    table, rise, versine = np.zeros((lmax + 1, x.size)), np.zeros_like(x), 1 - x
    for degree in range(first, lmax + 1):
        np.multiply(value, 1 / math.sqrt(2 * degree + 1), out=table[degree])
        value, rise = next_degree(value, rise, steps[degree], versine)
    return table


def spin_harmonics(lmax: int, spin: int, theta: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Tabulate sY_lm(theta, 0) as `(m, theta, ell)`, on any rings, the poles included.

    Orders run from 0 to `lmax` for spin 0, and from `-lmax` for spin 2.
    """
    size = lmax + 1
    table = np.zeros((2 * size - 1 if spin else size, theta.size, size), dtype)
    for m in np.array_split(np.arange(size), 1 + lmax // 32):
        shape = BlockShape(np.maximum(theta, 1e-30), m, depth_from(int(m[0]), lmax), spin, lmax)
        block = tabulate(shape, dtype).swapaxes(1, 2)
        block = block.reshape(m.size, 2 * shape.depth, -1, theta.size)
        for order, first, rows in zip(m, shape.first_ell, block, strict=True):
            ell = np.arange(max(int(order), spin), size)
            if spin:
                # Undo the signs with which the HEALPix transform stores both helicities.
                table[lmax - order][:, ell] = -rows[ell - first, 1].T * (-1) ** ell
            table[order - size][:, ell] = rows[ell - first, 0].T * (-1 if spin else 1)
    return table


def quarter_turns(ell: np.ndarray, size: int) -> np.ndarray:
    """Tabulate d^ell_mn(pi / 2) as `(ell, m, n)` for m and n below `size`, up to ell = 2048.

    The recurrence runs down in m from m = ell, the direction in which it is stable.
    """
    from scipy.special import gammaln

    degree, n = ell[:, None], np.arange(size)
    # The first values are as small as 2^-ell, so all are kept 2^1000 times too large.
    binomial = gammaln(2 * degree + 1) - gammaln(degree + n + 1) - gammaln(abs(degree - n) + 1)
    first = np.exp(binomial / 2 + (1000 - degree) * math.log(2))
    first *= (-1.0) ** (degree - n) * (n <= degree)
    table = np.zeros((ell.size, size + 2, size))
    for m in range(int(ell.max()), -1, -1):
        below, above = (np.sqrt(np.maximum((degree - k) * (degree + k + 1), 1)) for k in (m, m + 1))
        rest = (2 * n * table[:, m + 1] - above * table[:, m + 2]) / below
        table[:, m] = np.where(degree == m, first, rest)
    return table[:, :size] * 2.0**-1000
