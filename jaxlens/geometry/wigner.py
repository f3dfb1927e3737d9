"""Wigner's d functions on the host, for sums over multipoles."""

import math

import numpy as np

from jaxlens.geometry.legendre import BlockShape, next_degree, recurrence_coefficients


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
    shape = BlockShape(np.empty(0), np.array([m]), 0, abs(n), lmax)
    steps = recurrence_coefficients(shape, ell[:, None])[..., 0, int(n > 0), 0]
    mu, nu = abs(m - n), abs(m + n)
    value = math.sqrt(math.comb(mu + nu, mu) * (2 * first + 1))
    value = value * ((1 - x) / 2) ** (mu // 2) * ((1 + x) / 2) ** (nu // 2)
    table, rise, versine = np.zeros((lmax + 1, x.size)), np.zeros_like(x), 1 - x
    for degree in range(first, lmax + 1):
        np.multiply(value, 1 / math.sqrt(2 * degree + 1), out=table[degree])
        value, rise = next_degree(value, rise, steps[degree], versine)
    return table
