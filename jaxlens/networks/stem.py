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


class Scaling(nnx.Variable):
    """A constant that is measured from data, saved with a model and never trained."""


class FilterStem(nnx.Module):
    """Embed redshift, filter at several scales, apply a layer to each pixel, and pool.

    Args:
        slices: Redshift slices of the input.
        modes: Combinations of them that are kept.
        scales: Filters: differences of Gaussians whose widths double from one pixel on.
        hidden: Units of the layer on each pixel; half are rectified, half squared.
        width: The size of a token.
        tokens_per_side: A block is pooled into the square of this many tokens.
        spin: 2 turns the two components into E and B; 0 filters each on its own.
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
        channels = modes * scales
        # A convolution whose kernel spans every slice and one pixel. Both
        # components share it, so that it commutes with rotations.
        cosines = np.cos(np.pi * np.outer(np.arange(modes), np.arange(slices) + 0.5) / slices)
        self.redshift = nnx.Param(jnp.asarray(cosines * np.sqrt(2 / slices), jnp.float32))
        self.gain = Scaling(jnp.ones((modes, scales), jnp.float32))
        weights = jax.random.normal(rngs.params(), (2, hidden // 2, channels), jnp.float32)
        self.weights = nnx.Param(weights / channels**0.5)
        self.bias = nnx.Param(jnp.zeros((2, hidden // 2), jnp.float32))
        self.first = nnx.Linear(hidden // 2 * 2 + channels + 1, width, rngs=rngs)
        self.second = nnx.Linear(modes, width, rngs=rngs)

    def adapt(self, maps: Array) -> None:
        """Start from the principal redshift modes of some input, each band with unit variance."""
        # Correlating neighbouring pixels keeps white noise out of the modes.
        covariance = jnp.einsum("bcikyx,bcjkyx->ij", maps[..., :-1, :-1], maps[..., 1:, 1:])
        vectors = jnp.linalg.eigh(covariance)[1][:, ::-1]
        self.redshift[...] = vectors[:, : len(self.redshift[...])].T.astype(jnp.float32)
        rms = jnp.sqrt(jnp.mean(self._filter(maps)[0] ** 2, axis=(2, 3, 4)))
        self.gain[...] /= jnp.where(rms > 0, rms, 1).astype(jnp.float32)

    def __call__(self, maps: Array) -> Float[Array, "batch token 2 width"]:
        """Turn `(batch, 2, slice, block, ny, nx)` into a pair of tokens for each cell."""
        batch, _, _, blocks, ny, nx = maps.shape
        seen = jnp.any(maps[:, 0] != 0, axis=1).astype(maps.dtype)
        # Cells are normalised by the whole sample's area, so that their mean is the sample's.
        area = jnp.maximum(seen.mean((1, 2, 3)), 1 / seen[0].size)[:, None, None]
        seen = seen.reshape(1, batch * blocks, ny, nx).swapaxes(1, 2)
        rows, columns = (_cells(n, self.tokens_per_side).astype(maps.dtype) for n in (ny, nx))

        def pool(x: Array) -> Array:
            sums = jnp.einsum("cybj,yi->bijc", jnp.tensordot(x * seen, columns, 1), rows)
            return jnp.log1p(sums.reshape(batch, -1, len(x)) / area) - 0.5

        bands, second = self._filter(maps)
        bands = jax.lax.collapse(bands, 0, 2)
        linear, squared = (
            jnp.tensordot(weights, bands, 1) + bias[:, None, None, None]
            for weights, bias in zip(self.weights[...], self.bias[...], strict=True)
        )
        parts = jax.nn.relu(linear), squared**2, bands**2, seen
        first = jnp.concatenate([pool(x) for x in parts], axis=-1)
        return jnp.stack([self.first(first), self.second(pool(second**2))], axis=2)

    def _filter(self, maps: Array) -> tuple[Array, Array]:
        """Bands of E, `(mode, scale, y, sample x block, x)`, and B with no scale axis."""
        ny, nx = maps.shape[-2:]
        first, second = jnp.einsum("mz,bczkyx->cmbkyx", self.redshift[...], maps)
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


def _gaussians(n: int, scales: int) -> Array:
    """Smoothing matrices `(scale, n, n)`: none at first, then by 1, 2, 4, ... pixels."""
    sigma = jnp.exp2(jnp.arange(scales) - 1.0).at[0].set(0.1)[:, None, None]
    lag = jnp.arange(n)[None, :, None] - jnp.arange(n)[None, None]
    kernels = jnp.exp(-0.5 * (lag / sigma) ** 2)
    return kernels / kernels.sum(-1, keepdims=True)


def _cells(n: int, cells: int) -> Array:
    """The matrix `(pixel, cell)` that averages over equal runs of pixels."""
    return jax.nn.one_hot(jnp.arange(n) * cells // n, cells) * (cells / n)
