"""The filter stem: from patches of shear to tokens that hold variances and skewnesses.

Cosmology sits in the second and third moments of the field, which a linear
embedding of pixels hides from the layers above it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxlens.geometry.patch import Patch

_PACE = 0.03
#: Directions with less than this share of the largest variance are not whitened fully.
_FLOOR = 1e-4


class Scaling(nnx.Variable):
    """A constant that is measured from data, saved with a model and never trained."""


class Slow(nnx.Module):
    """Weights that learn `_PACE` times as fast as the rest, from a fixed start.

    The whitening that follows them magnifies every change, so at full pace the
    layers above would chase a moving input.
    """

    def __init__(self, start: Array | np.ndarray) -> None:
        self.start = Scaling(jnp.asarray(start, jnp.float32))
        self.change = nnx.Param(jnp.zeros(start.shape, jnp.float32))

    def __call__(self) -> Array:
        """The present weights."""
        return self.start[...] + _PACE * self.change[...]


class FilterStem(nnx.Module):
    """Embed redshift, filter at several scales, apply a layer to each pixel, and pool.

    Args:
        slices: Redshift slices of the input.
        modes: Combinations of them that are kept.
        scales: Filters: differences of Gaussians whose widths double from one pixel on.
        hidden: Rectified units of the layer on each pixel. It also has a squared unit
            for each pair of modes at each scale.
        width: The size of a token.
        tokens_per_side: A block is pooled into the square of this many tokens.
        spin: 2 turns the two components into E and B; 0 takes them as they are.
        rngs: Draws the weights.
    """

    def __init__(
        self,
        *,
        slices: int,
        modes: int,
        scales: int,
        hidden: int,
        width: int,
        tokens_per_side: int,
        spin: int,
        rngs: nnx.Rngs,
    ) -> None:
        self.tokens_per_side, self.spin = tokens_per_side, spin
        # A convolution whose kernel spans every slice and one pixel. Both
        # components share it, so that it commutes with rotations.
        cosines = np.cos(np.pi * np.outer(np.arange(modes), np.arange(slices) + 0.5) / slices)
        self.redshift = Slow(cosines * np.sqrt(2 / slices))
        self.gain = Scaling(jnp.ones((modes, scales), jnp.float32))
        # Rectified units start mostly on the first mode, which has the most signal.
        weights = jax.random.normal(rngs.params(), (hidden, modes, scales), jnp.float32)
        weights *= 0.3 ** np.arange(modes)[None, :, None] / scales**0.5
        self.rectified = Slow(weights.reshape(hidden, -1))
        self.bias = Slow(np.linspace(-1, 0.5, hidden))
        # Squared units start as sums of two modes in a band: together, their covariance.
        pairs = _pairs(modes)
        self.squared = Slow(np.kron(pairs, np.eye(scales)))
        moments = hidden + len(pairs) * (scales + 2) + 1
        self.centre = Scaling(jnp.zeros(moments, jnp.float32))
        self.whitening = Scaling(jnp.eye(moments, dtype=jnp.float32))
        self.first = nnx.Linear(
            moments, width, kernel_init=nnx.initializers.orthogonal(), rngs=rngs
        )
        self.second = nnx.Linear(modes, width, rngs=rngs)

    def adapt(self, maps: Array) -> None:
        """Start from the principal redshift modes of some input, and whiten what follows."""
        # Correlating neighbouring pixels keeps white noise out of the modes.
        covariance = jnp.einsum("bcikyx,bcjkyx->ij", maps[..., :-1, :-1], maps[..., 1:, 1:])
        vectors = jnp.linalg.eigh(covariance)[1][:, ::-1]
        self.redshift.start[...] = vectors[:, : len(self.redshift())].T.astype(jnp.float32)
        rms = jnp.sqrt(jnp.mean(self._filter(self._embed(maps))[0] ** 2, axis=(2, 3, 4)))
        self.gain[...] /= jnp.where(rms > 0, rms, 1).astype(jnp.float32)
        # All moments rise and fall with the amplitude. What tells Omega_m from
        # sigma8 is their small differences, which gradient descent is slow to find.
        moments = jax.lax.collapse(self._moments(maps)[0], 0, 2).astype(jnp.float32)
        variances, axes = jnp.linalg.eigh(jnp.cov(moments.T))
        self.centre[...] = moments.mean(0)
        self.whitening[...] = axes * jax.lax.rsqrt(variances + _FLOOR * variances[-1])[None]

    def __call__(self, maps: Array) -> Float[Array, "batch token 2 width"]:
        """Turn `(batch, 2, slice, block, ny, nx)` into a pair of tokens for each cell."""
        first, second = self._moments(maps)
        first = (first - self.centre[...][None, None]) @ self.whitening[...]
        return jnp.stack([self.first(first), self.second(second)], axis=2)

    def _moments(self, maps: Array) -> tuple[Array, Array]:
        """The pooled units of E and the pooled squares of B, each `(batch, token, moment)`."""
        batch, _, _, blocks, ny, nx = maps.shape
        seen = jnp.any(maps[:, 0] != 0, axis=1).astype(maps.dtype)
        # Cells are normalised by the whole sample's area, so that their mean is the sample's.
        area = jnp.maximum(seen.mean((1, 2, 3)), 1 / seen[0].size)[:, None, None]
        seen = seen.reshape(1, batch * blocks, ny, nx).swapaxes(1, 2)
        rows, columns = (_cells(n, self.tokens_per_side).astype(maps.dtype) for n in (ny, nx))

        def pool(x: Array) -> Array:
            sums = jnp.einsum("cybj,yi->bijc", jnp.tensordot(x * seen, columns, 1), rows)
            return jnp.log1p(sums.reshape(batch, -1, len(x)) / area)

        # Shear that is uniform over a block is neither E nor B, yet it measures
        # the largest scales. So the mean shear of cells and blocks is squared too.
        embedded, gain = self._embed(maps), self.gain[...][None, :, -1]
        pairs = _pairs(gain.size).astype(maps.dtype) * gain
        cells = jnp.einsum("cmbkyx,yi,xj->cmbkij", embedded, rows, columns)
        cells = jnp.einsum("pm,cmbkij->cbkijp", pairs, cells)
        whole = jnp.broadcast_to(cells.mean((3, 4), keepdims=True), cells.shape)
        uniform = (jnp.concatenate([cells, whole], axis=-1) ** 2).mean(0)
        uniform = jnp.log1p(jax.lax.collapse(uniform, 1, 4) / area**2)

        bands, second = self._filter(embedded)
        bands = jax.lax.collapse(bands, 0, 2)
        linear = jnp.tensordot(self.rectified(), bands, 1) + self.bias()[:, None, None, None]
        parts = jax.nn.relu(linear), jnp.tensordot(self.squared(), bands, 1) ** 2, seen
        return jnp.concatenate([*map(pool, parts), uniform], axis=-1), pool(second**2)

    def _embed(self, maps: Array) -> Array:
        return jnp.einsum("mz,bczkyx->cmbkyx", self.redshift(), maps)

    def _filter(self, maps: Array) -> tuple[Array, Array]:
        """Bands of E, `(mode, scale, y, sample x block, x)`, and B with no scale axis."""
        ny, nx = maps.shape[-2:]
        first, second = maps
        if self.spin:
            phase = Patch((ny, nx), 1.0).spin_phase.conj().at[0, 0].set(0)[None, None, None]
            spectrum = jnp.fft.fft2(jax.lax.complex(first, second))
            e_and_b = jnp.fft.ifft2(spectrum * phase.astype(spectrum.dtype))
            first, second = e_and_b.real, e_and_b.imag
        first, second = (jax.lax.collapse(x, 1, 3).swapaxes(1, 2) for x in (first, second))
        # A Gaussian is one matrix on the rows and one on the columns; the batch
        # axes are laid out so that neither product has to move data.
        modes, scales = self.gain[...].shape
        rows = jnp.tile(_gaussians(ny, scales).astype(maps.dtype), (modes, 1, 1, 1))
        columns = jnp.tile(_gaussians(nx, scales).astype(maps.dtype), (modes, 1, 1, 1))
        smoothed = jnp.einsum("msiy,mybx->msibx", rows, first)
        smoothed = jnp.einsum("msybx,msjx->msybj", smoothed, columns)
        differences = jnp.eye(scales, dtype=maps.dtype) - jnp.eye(scales, k=1, dtype=maps.dtype)
        bands = jnp.einsum(
            "mts,msybx->mtybx", self.gain[...][..., None] * differences[None], smoothed
        )
        return bands, second * self.gain[...][:, 0, None, None, None]


def _pairs(modes: int) -> np.ndarray:
    """Unit vectors along each mode and each sum of two."""
    pairs = np.eye(modes)[np.stack(np.triu_indices(modes))].sum(0)
    return pairs / np.linalg.norm(pairs, axis=1, keepdims=True)


def _gaussians(n: int, scales: int) -> Array:
    """Smoothing matrices `(scale, n, n)`: none at first, then by 1, 2, 4, ... pixels."""
    sigma = jnp.exp2(jnp.arange(scales) - 1.0).at[0].set(0.1)[:, None, None]
    lag = jnp.arange(n)[None, :, None] - jnp.arange(n)[None, None]
    kernels = jnp.exp(-0.5 * (lag / sigma) ** 2)
    return kernels / kernels.sum(-1, keepdims=True)


def _cells(n: int, cells: int) -> Array:
    """The matrix `(pixel, cell)` that averages over equal runs of pixels."""
    return jax.nn.one_hot(jnp.arange(n) * cells // n, cells) * (cells / n)
