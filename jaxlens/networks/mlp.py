"""The networks that compress vectors, such as spectra and peak counts."""

from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxlens.networks.data import Standardiser
from jaxlens.networks.ridge import affine, tame
from jaxlens.networks.stem import Scaling


def logits(unit: np.ndarray) -> np.ndarray:
    """What the sigmoid of `Perceptron` must be given to return `unit`."""
    return 2 * np.arctanh(unit / 2)


class Perceptron(nnx.Module):
    """Layers with layer normalisation and ReLU, which correct a linear estimate.

    The output is `4 sigmoid(estimate + correction) - 2`. Parameters are rescaled to
    [-1, 1], so they fill the middle half of its range. The correction starts at zero.

    Args:
        inputs: The length of the input, which begins with the estimate of each parameter.
        outputs: How many parameters it predicts.
        width: Units in each hidden layer.
        depth: The number of hidden layers.
        rngs: Draws the weights.
    """

    def __init__(
        self, *, inputs: int, outputs: int, width: int, depth: int, rngs: nnx.Rngs
    ) -> None:
        def linear(before: int, after: int, **options: Any) -> nnx.Linear:
            return nnx.Linear(before, after, precision="highest", rngs=rngs, **options)

        self.layers = nnx.List([linear(*pair) for pair in pairwise([inputs] + depth * [width])])
        # The layer that follows makes a scale redundant.
        self.norms = nnx.List(
            [nnx.LayerNorm(width, use_scale=False, rngs=rngs) for _ in range(depth)]
        )
        self.last = linear(width, outputs, kernel_init=nnx.initializers.zeros)

    def __call__(self, inputs: Array, targets: Array) -> Float[Array, "batch output"]:
        """Predict the rescaled parameters whose indices are `targets` from `(batch, input)`."""
        hidden = inputs = tame(inputs)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            hidden = jax.nn.relu(norm(layer(hidden)))
        # The division makes the speed of learning independent of the width.
        correction = self.last(hidden) / hidden.shape[-1] ** 0.5
        return 4 * jax.nn.sigmoid(inputs[:, targets] + correction) - 2


class VectorNetwork(nnx.Module):
    """One member of an ensemble: a `Perceptron` of the given sizes, and its targets."""

    def __init__(self, *, outputs: int, rngs: nnx.Rngs, **sizes: int) -> None:
        self.config = nnx.static(tuple((sizes | {"outputs": outputs}).items()))
        self.targets = Scaling(jnp.arange(outputs, dtype=jnp.int32))
        self.head = Perceptron(outputs=outputs, rngs=rngs, **sizes)

    def __call__(self, inputs: Array) -> Float[Array, "1 batch output"]:
        """Predict from the output of a `LinearStem`, as if for a single face."""
        return self.head(inputs, self.targets[...])[None]


class LinearStem(nnx.Module):
    """What all networks of an ensemble share: standardised features and linear summaries.

    Args:
        features: The length of the data.
        summaries: The number of linear summaries.
        all_features: Whether the features follow the summaries in the output.
    """

    def __init__(self, *, features: int, summaries: int, all_features: bool) -> None:
        config = {"features": features, "summaries": summaries, "all_features": all_features}
        self.config = nnx.static(tuple(config.items()))
        self.shape, self.all_features = (features,), all_features
        self.centre = Scaling(np.zeros(features, np.float32))
        self.scale = Scaling(np.ones(features, np.float32))
        self.projection = Scaling(np.zeros((features + 1, summaries), np.float32))

    def __call__(self, x: Array) -> Float[Array, "batch input"]:
        """The input of the networks, for `(batch, feature)`."""
        scaled = Standardiser(self.centre[...], self.scale[...])(x)
        summaries = affine(scaled, self.projection[...])
        return jnp.concatenate([summaries, scaled], axis=1) if self.all_features else summaries
