"""The Transformer of *The Shear-to-Cosmology Paradigm I* (arXiv:2511.22851), and its loss."""

import functools
import os
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxlens import storage
from jaxlens._arrays import Values, as_floating, require, require_good_pixels
from jaxlens.networks.data import Standardiser, map_batches
from jaxlens.networks.devices import share_rows
from jaxlens.networks.stem import FilterStem, Scaling

_ROWS_AT_ONCE = 16


class Prediction(eqx.Module):
    """What a `ShearTransformer` makes of a batch.

    Attributes:
        features: The summary that a posterior is fitted to.
        mean: The Gaussian head's estimate of each parameter.
        sigma: Its width. The loss drives it to 7% of the parameter's spread
            whatever the data, so it is no error bar.
    """

    features: Float[Array, "... feature"]
    mean: Float[Array, "... parameter"]
    sigma: Float[Array, "... parameter"]


class _Block(nnx.Module):
    """Self-attention and a feed-forward layer, each normalised first and added to its input."""

    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.norms = nnx.List([nnx.LayerNorm(width, rngs=rngs) for _ in range(2)])
        small = nnx.initializers.variance_scaling(0.05, "fan_in", "normal")
        self.attend = nnx.Linear(width, 3 * width, rngs=rngs)
        self.merge = nnx.Linear(width, width, kernel_init=small, rngs=rngs)
        self.expand = nnx.Linear(width, 2 * width, rngs=rngs)
        self.contract = nnx.Linear(2 * width, width, kernel_init=small, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        projected = self.attend(self.norms[0](x)).reshape(*x.shape[:2], 3, self.heads, -1)
        query, key, value = jnp.unstack(projected, axis=2)
        x += self.merge(nnx.dot_product_attention(query, key, value).reshape(x.shape))
        return x + self.contract(nnx.gelu(self.expand(self.norms[1](x))))


class ShearTransformer(nnx.Module):
    """Compress tomographic patches into features, and predict parameters from them.

    It has the paper's four parts: an embedding along redshift, a Transformer block
    that merges the two components, Transformer encoders over the sky, and for each
    parameter two layers that give a mean and a log-variance. The paper gives no
    sizes. A `FilterStem` follows the embedding, so the components that are merged
    are the E and B modes. Pixels that are zero in every slice count as masked.

    Call `adapt` once before training.

    Args:
        slices: Redshift slices of the input.
        parameters: How many to predict.
        spin: 2 for (g1, g2), and 0 for (kappa, kappa).
        features: The length of the summary.
        modes: Combinations of slices that the embedding keeps.
        scales: Octaves of the stem's filters.
        hidden: Rectified units of the stem's layer on each pixel.
        tokens_per_side: Each block becomes the square of this many tokens.
        width: The size of a token.
        heads: Attention heads; they must divide `width`.
        depth: The number of encoders.
        rngs: Draws the weights.
    """

    def __init__(
        self,
        *,
        slices: int = 16,
        parameters: int = 2,
        spin: int = 2,
        features: int = 128,
        modes: int = 3,
        scales: int = 5,
        hidden: int = 16,
        tokens_per_side: int = 2,
        width: int = 64,
        heads: int = 4,
        depth: int = 2,
        rngs: nnx.Rngs,
    ) -> None:
        if spin not in (0, 2):
            raise ValueError(f"spin must be 0 or 2, not {spin}")
        if width % heads or not 1 <= modes <= slices:
            raise ValueError(f"{heads=} must divide {width=}, and {modes=} be at most {slices=}")
        stem = {
            "slices": slices,
            "modes": modes,
            "scales": scales,
            "hidden": hidden,
            "width": width,
            "tokens_per_side": tokens_per_side,
            "spin": spin,
        }
        rest = {"parameters": parameters, "features": features, "heads": heads, "depth": depth}
        self.config = nnx.static(tuple((stem | rest).items()))
        self.stem = FilterStem(**stem, rngs=rngs)
        self.merger = _Block(width, heads, rngs)
        self.encoders = nnx.List([_Block(width, heads, rngs) for _ in range(depth)])
        orthogonal = nnx.initializers.orthogonal()
        self.summarise = nnx.Linear(2 * width, features, kernel_init=orthogonal, rngs=rngs)
        self.heads = nnx.List(
            nnx.Sequential(
                nnx.Linear(features, width, rngs=rngs), nnx.gelu, nnx.Linear(width, 2, rngs=rngs)
            )
            for _ in range(parameters)
        )
        self.centre = Scaling(jnp.zeros(parameters, jnp.float32))
        self.spread = Scaling(jnp.ones(parameters, jnp.float32))

    def adapt(self, maps: Values, theta: Values) -> None:
        """Take the scales of the input and of the parameters from training data.

        Args:
            maps: A few hundred inputs.
            theta: Parameters `(row, parameter)` that span the prior.
        """
        scaling = Standardiser.fit(self._as_parameters(theta))
        self.centre[...] = jnp.asarray(scaling.centre, jnp.float32)
        self.spread[...] = jnp.asarray(scaling.scale, jnp.float32)
        _adapt(self.stem, self._as_input(maps))

    def __call__(self, maps: Values) -> Prediction:
        """Compress `(..., 2, slice, block, ny, nx)`, as `shear_to_channels` lays it out."""
        maps = self._as_input(maps)
        return _predict(*nnx.split(self), maps)

    def features(self, maps: Any) -> Float[np.ndarray, "row feature"]:
        """The features of many rows. They are read a batch at a time, so they may be on disk."""
        require(len(maps.shape) == 6, f"maps must be (row, 2, slice, block, ny, nx): {maps.shape}")
        return map_batches(lambda batch, _: self(batch).features, maps, _ROWS_AT_ONCE)

    def save(
        self,
        path: str | os.PathLike,
        *,
        overwrite: bool = False,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the sizes, weights and scales, in the format of `jaxlens.storage`.

        The arguments are those of `Compressor.save`.
        """
        storage.save_module(
            path,
            "shear-transformer",
            self,
            dict(self.config),
            overwrite=overwrite,
            metadata=metadata,
        )

    @classmethod
    def load(cls, path: str | os.PathLike) -> Any:
        """Read a file written by `save`."""
        return storage.load_module(path, "shear-transformer", cls)

    def _forward(self, maps: Array) -> Prediction:
        pairs = self.stem(maps.reshape(-1, *maps.shape[-5:]))
        tokens = self.merger(jax.lax.collapse(pairs, 0, 2)).sum(1).reshape(pairs[:, :, 0].shape)
        for encoder in self.encoders:
            tokens = encoder(tokens)
        # The field is statistically homogeneous, so tokens carry no position.
        # The stem's tokens also bypass the blocks, whose training would blur their fine detail.
        features = self.summarise(jnp.concatenate([tokens, pairs[:, :, 0]], axis=-1).mean(1))
        mean, log_variance = jnp.stack([head(features) for head in self.heads], 1).transpose(
            2, 0, 1
        )
        centre, spread = self.centre[...][None], self.spread[...][None]
        flat = Prediction(features, centre + spread * mean, spread * jnp.exp(log_variance / 2 - 2))
        return jax.tree.map(lambda x: x.reshape(*maps.shape[:-5], x.shape[-1]), flat)

    def _as_input(self, maps: Values) -> Any:
        maps, slices = as_floating("maps", maps), dict(self.config)["slices"]
        if maps.shape[-5:-3] != (2, slices) or maps.dtype.kind == "c":
            raise ValueError(
                f"maps is {maps.dtype} of shape {maps.shape}, but must be real and end in "
                f"(2, {slices}, block, ny, nx): see shear_to_channels"
            )
        require_good_pixels("maps", maps)
        return maps

    def _as_parameters(self, theta: Values) -> Any:
        theta = as_floating("theta", theta)
        if theta.shape[1:] != (len(self.heads),):
            raise ValueError(f"theta has shape {theta.shape}, not (row, {len(self.heads)})")
        require_good_pixels("theta", theta)
        return theta


@nnx.jit
def _adapt(stem: FilterStem, maps: Array) -> None:
    stem.adapt(maps.reshape(-1, *maps.shape[-5:]))


@functools.partial(jax.jit, static_argnums=0)
def _predict(graph: Any, state: Any, maps: Array) -> Prediction:
    # A saved network then gives the same features on a GPU as on a CPU.
    with jax.default_matmul_precision("highest"):
        return nnx.merge(graph, state)._forward(maps)


def transformer_loss(
    model: ShearTransformer, maps: Values, theta: Values, beta: float = 0.01
) -> Float[Array, ""]:
    """The paper's loss (its eq. 1), averaged over a batch, in standardised parameters.

    It is the squared error of a draw from the head's Gaussian, plus `beta` times
    that Gaussian's divergence from a unit one. The draw is averaged over exactly.

    Args:
        model: The network.
        maps: `(row, 2, slice, block, ny, nx)`.
        theta: The true parameters, `(row, parameter)`.
        beta: The weight of the divergence.
    """
    prediction, theta = share_rows(type(model).__call__, model, maps), model._as_parameters(theta)
    if theta.shape != prediction.mean.shape:
        raise ValueError(f"theta has shape {theta.shape}, but maps need {prediction.mean.shape}")
    centre, spread = model.centre[...][None], model.spread[...][None]
    mean, variance = (prediction.mean - centre) / spread, (prediction.sigma / spread) ** 2
    inference = ((prediction.mean - theta) / spread) ** 2 + variance
    divergence = (mean**2 + variance - jnp.log(variance) - 1) / 2
    return (inference + beta * divergence).sum(1).mean()
