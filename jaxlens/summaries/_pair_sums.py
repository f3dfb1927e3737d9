"""Exact sums over the pairs of pixels of a patch, binned by separation.

A sum of f(p) g(p') K(p - p') is a sum over the modes of zero-padded maps. Each
kernel here is even in both x and y or odd in both, so real cosine and sine
transforms suffice, and the four modes (+-kx, +-ky) share one kernel value. The
transforms are matrix products, which skip the padding. Half-integer frequencies
leave no constant or Nyquist mode to treat apart.
"""

import functools
import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens.geometry import Patch

#: A separation this close below an edge, relatively, is taken to lie on it.
_EDGE_TOLERANCE = 1e-6

#: A bound on a sum's rounding error, in epsilons of the sum of its terms' moduli.
ROUNDING = 8


class PatchPairSums(eqx.Module):
    """Fourier bases of a padded patch, and each angular bin's kernels in them.

    Sums run over ordered pairs of pixels and come back as `(..., pair, angle)`.
    """

    waves_y: Float[Array, "2 ky ny"]
    waves_x: Float[Array, "2 kx nx"]
    count: Float[Array, "kx angle ky"]
    separation: Float[Array, "kx angle ky"]
    cos4: Float[Array, "kx angle ky"]
    sin4: Float[Array, "kx angle ky"]

    def __init__(self, patch: Patch, edges_arcmin: np.ndarray) -> None:
        edges = edges_arcmin / patch.pixel_arcmin * (1 - _EDGE_TOLERANCE)
        lags = [np.arange(min(n, math.ceil(edges[-1]))) for n in patch.shape]
        waves, to_modes = [], []
        for n, lag in zip(patch.shape, lags, strict=True):
            modes = math.ceil((n + lag[-1]) / 2)
            # The lowest frequencies are the largest terms, so sums round less if they come last.
            k = np.pi * (np.arange(modes, 0, -1) - 0.5) / modes
            waves.append(_cos_and_sin(k, np.arange(n)))
            to_modes.append(_cos_and_sin(k, lag) * np.where(lag > 0, 2, 1) / modes)

        y, x = np.meshgrid(*lags, indexing="ij")
        radius, phi = np.hypot(x, y), np.arctan2(y, x)
        inside = (
            (radius > 0) & (edges[:-1, None, None] <= radius) & (radius < edges[1:, None, None])
        )

        def kernel(values: np.ndarray | float, parity: int) -> Array:
            table = to_modes[0][parity] @ (inside * values) @ to_modes[1][parity].T
            return jnp.asarray(table.transpose(2, 0, 1))

        self.waves_y, self.waves_x = (jnp.asarray(table) for table in waves)
        self.count = kernel(1.0, 0)
        self.separation = kernel(radius * patch.pixel_arcmin, 0)
        self.cos4 = kernel(np.cos(4 * phi), 0)
        self.sin4 = kernel(np.sin(4 * phi), 1)

    @property
    def dtype(self) -> np.dtype:
        """The precision of the tables."""
        return self.count.dtype

    def of_shear(self, gamma: Array, weights: Array) -> tuple[Array, Array]:
        """Sum w w' (tt + xx) and w w' (tt - xx)."""
        g1, g2 = (self._transform(part * weights) for part in (gamma.real, gamma.imag))
        power1, power2 = bin_products(g1, g1), bin_products(g2, g2)
        odd = _binned(bin_products(g1, _quadrature(g2)), self.sin4)
        plus = _binned(power1 + power2, self.count)
        minus = _binned(power1 - power2, self.cos4) + odd + odd.swapaxes(-2, -3)
        return by_pair(plus), by_pair(minus)

    def of_weights(self, weights: Array) -> tuple[Array, Array]:
        """Sum w w', which is exactly zero where no pair exists, and w w' times separation."""
        modes = self._transform(weights)
        power = bin_products(modes, modes)
        weight = _binned(power, self.count)
        own_power = functools.reduce(jnp.add, (m * m for m in modes))
        size = jnp.sqrt(_binned(own_power, abs(self.count)))
        noise = ROUNDING * jnp.finfo(size.dtype).eps * bin_products([size], [size])
        weight = jnp.where(weight <= noise, 0, weight)
        return by_pair(weight), by_pair(_binned(power, self.separation))

    def _transform(self, maps: Array) -> list[Array]:
        """The cos-cos, cos-sin, sin-cos and sin-sin coefficients, each `(kx, ..., bin, ky)`.

        In this order, every product runs along last axes, so nothing is transposed.
        """
        halves = [inner_products(waves, maps) for waves in self.waves_x.astype(maps.dtype)]
        return [
            inner_products(half, waves)
            for waves in self.waves_y.astype(maps.dtype)
            for half in halves
        ]


def _cos_and_sin(k: np.ndarray, position: np.ndarray) -> np.ndarray:
    phase = np.outer(k, position)
    return np.stack([np.cos(phase), np.sin(phase)])


def _quadrature(modes: list[Array]) -> list[Array]:
    """The partners of the four coefficients in sin(ky (y - y')) sin(kx (x - x'))."""
    cc, cs, sc, ss = modes
    return [ss, -sc, -cs, cc]


def inner_products(first: Array, second: Array) -> Array:
    return jnp.tensordot(first, second, (-1, -1), precision="highest")


def bin_products(first: list[Array], second: list[Array]) -> Array:
    """The sum of the terms' outer products over the bins, their last axis but one."""
    terms = (f[..., :, None, :] * g[..., None, :, :] for f, g in zip(first, second, strict=True))
    return functools.reduce(jnp.add, terms)


def _binned(power: Array, kernel: Array) -> Array:
    """Sum `(kx, ..., ky)` into `(..., angle)`, row by row: one long sum rounds far worse."""
    rows = jnp.einsum("x...y,xay->x...a", power, kernel.astype(power.dtype), precision="highest")
    # XLA's CPU backend would merge a plain sum with the products, at twice the cost.
    return jnp.tensordot(jnp.ones(len(rows), rows.dtype), rows, 1, precision="highest")


def by_pair(sums: Array) -> Array:
    """Turn `(..., bin, bin, angle)` into `(..., pair, angle)`."""
    first, second = np.triu_indices(sums.shape[-2])
    return sums[..., first, second, :]
