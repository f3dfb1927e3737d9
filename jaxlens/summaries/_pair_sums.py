"""Exact sums over the pairs of pixels of a patch, binned by separation.

A sum of f(p) g(p') K(p - p') is a sum over the modes of zero-padded maps. Each
kernel here is even in both x and y or odd in both, so real cosine and sine
transforms suffice, and the four modes (+-kx, +-ky) share one kernel value. The
transforms are matrix products, which skip the padding. About the patch's centre,
cosines see only a map's even part and sines its odd part, which halves the work.
Half-integer frequencies leave no constant or Nyquist mode to treat apart.
"""

import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens.geometry import Patch

#: A separation this close below an edge, relatively, is taken to lie on it.
_EDGE_TOLERANCE = 1e-6

#: A bound on a sum's rounding error, in epsilons of the sum of its terms' moduli.
ROUNDING = 8

#: Rows of modes are a multiple of this long, which fills a CPU's vectors.
_LANES = 8

_matmul = functools.partial(jnp.matmul, precision="highest")


class PatchPairSums(eqx.Module):
    """Fourier bases of a padded patch, and each angular bin's kernels in them.

    Sums run over ordered pairs of pixels and come back as `(..., pair, angle)`.
    """

    waves_y: Float[Array, "2 ky half_ny"]
    waves_x: Float[Array, "2 half_nx kx"]
    count: Float[Array, "ky kx angle"]
    separation: Float[Array, "ky kx angle"]
    cos4: Float[Array, "ky kx angle"]
    sin4: Float[Array, "ky kx angle"]

    def __init__(self, patch: Patch, edges_arcmin: np.ndarray) -> None:
        edges = edges_arcmin / patch.pixel_arcmin * (1 - _EDGE_TOLERANCE)
        lags = [np.arange(min(n, math.ceil(edges[-1]))) for n in patch.shape]
        waves, to_modes = [], []
        for n, lag, step in zip(patch.shape, lags, (1, _LANES), strict=True):
            modes, half = step * math.ceil((n + lag[-1]) / (2 * step)), math.ceil(n / 2)
            # The lowest frequencies are the largest terms, so sums round less if they come last.
            k = np.pi * (np.arange(modes, 0, -1) - 0.5) / modes
            waves.append(_cos_and_sin(k, np.arange(half) + 0.5 - half))
            to_modes.append(_cos_and_sin(k, lag) * np.where(lag > 0, 2, 1) / modes)

        y, x = np.meshgrid(*lags, indexing="ij")
        radius, phi = np.hypot(x, y), np.arctan2(y, x)
        inside = (
            (radius > 0) & (edges[:-1, None, None] <= radius) & (radius < edges[1:, None, None])
        )

        def kernel(values: np.ndarray | float, parity: int) -> Array:
            table = to_modes[0][parity] @ (inside * values) @ to_modes[1][parity].T
            return jnp.asarray(table.transpose(1, 2, 0))

        self.waves_y, self.waves_x = jnp.asarray(waves[0]), jnp.asarray(waves[1].mT)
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
        power1, power2 = _power(g1), _power(g2)
        odd = _binned(_products(g1, _quadrature(g2)), self.sin4)
        plus = _binned(power1 + power2, self.count)
        minus = _binned(power1 - power2, self.cos4) + odd + odd.swapaxes(-2, -3)
        return by_pair(plus), by_pair(minus)

    def of_weights(self, weights: Array) -> tuple[Array, Array]:
        """Sum w w', which is exactly zero where no pair exists, and w w' times separation."""
        modes = self._transform(weights)
        power = _power(modes)
        weight = _binned(power, self.count)
        own_power = functools.reduce(jnp.add, (m * m for m in modes))
        size = jnp.sqrt(_binned(own_power, abs(self.count)))
        noise = ROUNDING * jnp.finfo(size.dtype).eps * bin_products([size], [size])
        weight = jnp.where(weight <= noise, 0, weight)
        return by_pair(weight), by_pair(_binned(power, self.separation))

    def _transform(self, maps: Array) -> Array:
        """The cos-cos, cos-sin, sin-cos and sin-sin coefficients, `(4, ky, ..., bin, kx)`.

        With y first and x last, neither product needs anything transposed.
        """
        *batch, ny, nx = maps.shape
        waves_y, waves_x = self.waves_y.astype(maps.dtype), self.waves_x.astype(maps.dtype)
        maps = jnp.pad(maps.reshape(-1, ny, nx).swapaxes(0, 1), [(0, ny % 2), (0, 0), (0, nx % 2)])
        parts = jnp.stack([part for half in _fold(maps, 2) for part in _fold(half, 0)])
        rows = _matmul(parts.reshape(2, -1, parts.shape[-1]), waves_x)
        modes = _matmul(jnp.concatenate([waves_y, waves_y]), rows.reshape(4, parts.shape[1], -1))
        return modes.reshape(*modes.shape[:2], *batch, -1)


def _fold(maps: Array, axis: int) -> tuple[Array, Array]:
    """The sum and the difference of the first half of an axis and the mirrored second."""
    first, second = jnp.split(maps, 2, axis)
    return first + jnp.flip(second, axis), first - jnp.flip(second, axis)


def _cos_and_sin(k: np.ndarray, position: np.ndarray) -> np.ndarray:
    phase = np.outer(k, position)
    return np.stack([np.cos(phase), np.sin(phase)])


def _quadrature(modes: Array) -> Array:
    """The partners of the four coefficients in sin(ky (y - y')) sin(kx (x - x'))."""
    return modes[::-1] * np.reshape([1, -1, -1, 1], (4, *[1] * (modes.ndim - 1))).astype(
        modes.dtype
    )


def inner_products(first: Array, second: Array) -> Array:
    return jnp.tensordot(first, second, (-1, -1), precision="highest")


def bin_products(first: list[Array], second: list[Array]) -> Array:
    """The sum of the terms' outer products over the bins, their last axis but one."""
    terms = (f[..., :, None, :] * g[..., None, :, :] for f, g in zip(first, second, strict=True))
    return functools.reduce(jnp.add, terms)


@jax.custom_jvp
def _products(first: Array, second: Array) -> Array:
    """`bin_products` of the terms along the first axis."""
    return bin_products(list(first), list(second))


@jax.custom_jvp
def _power(modes: Array) -> Array:
    return _products(modes, modes)


@_products.defjvp
def _products_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    first, second = primals
    change = _bin_by_bin(tangents[0], second) + _bin_by_bin(tangents[1], first).swapaxes(-2, -3)
    return _products(first, second), change


@_power.defjvp
def _power_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    half = _bin_by_bin(*tangents, *primals)
    return _power(*primals), half + half.swapaxes(-2, -3)


def _bin_by_bin(tangent: Array, other: Array) -> Array:
    """`_products`, in a form whose transpose adds arrays elementwise, with no slow reduction."""
    return jnp.stack([(tangent * x[..., None, :]).sum(0) for x in jnp.unstack(other, axis=-2)], -2)


def _binned(power: Array, kernel: Array) -> Array:
    """Sum `(ky, ..., kx)` into `(..., angle)`, row by row: one long sum rounds far worse."""
    rows = jnp.einsum("y...x,yxa->y...a", power, kernel.astype(power.dtype), precision="highest")
    # XLA's CPU backend would merge a plain sum with the products, at twice the cost.
    return jnp.tensordot(jnp.ones(len(rows), rows.dtype), rows, 1, precision="highest")


def by_pair(sums: Array) -> Array:
    """Turn `(..., bin, bin, angle)` into `(..., pair, angle)`."""
    first, second = np.triu_indices(sums.shape[-2])
    return sums[..., first, second, :]
