"""Conditional normalising flows: masked autoregressive, with or without splines."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxlens._arrays import Values, as_floating
from jaxlens.networks.spline import bounded_log, rational_quadratic


class Flow(nnx.Module):
    """A density q(value | condition), built on a standard normal.

    A residual network embeds the condition. Each layer then shifts and scales every
    coordinate given the embedding and the coordinates before it ("Masked Autoregressive
    Flow for Density Estimation", arXiv:1705.07057), applies a rational-quadratic spline
    that depends on the same ("Neural Spline Flows", arXiv:1906.04032), and reverses
    the order. It starts as a standard normal, so standardise values and conditions.
    Their leading axes broadcast. The weights are float32; results follow the input.

    Args:
        dimensions: The length of a value.
        conditions: The length of a condition.
        bins: Pieces of each spline. 0 leaves the splines out: that is the affine masked
            autoregressive flow, which in one dimension can only be Gaussian.
        layers: Autoregressive layers.
        width: Units in each hidden layer.
        blocks: Residual blocks of the embedding.
        rngs: Draws the initial weights.
    """

    def __init__(
        self,
        dimensions: int,
        conditions: int,
        *,
        bins: int = 8,
        layers: int = 2,
        width: int = 64,
        blocks: int = 4,
        rngs: nnx.Rngs,
    ) -> None:
        self.dimensions, self.conditions, self.bins = dimensions, conditions, bins
        self.layers, self.width, self.blocks = layers, width, blocks
        least = {"bins": 0, "blocks": 0, "width": dimensions}
        for name, size in self.config.items():
            if size < least.get(name, 1):
                raise ValueError(f"{name} must be at least {least.get(name, 1)}, not {size}")
        if bins == 1:
            raise ValueError("bins must be 0 or at least 2: one piece is the identity")

        outputs = (2 + 3 * bins) * dimensions
        shapes = [(width, conditions), (blocks, width, width), (layers, width, width + dimensions)]
        shapes.append((layers, width, width))
        # One draw for all the weights compiles much faster than one for each.
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        draws = jax.random.uniform(rngs.params(), (ends[-1],), jnp.float32, -1, 1)
        embed, block, entry, hidden = (
            part.reshape(shape) * math.sqrt(3 / shape[-1])
            for part, shape in zip(jnp.split(draws, ends[:-1]), shapes, strict=True)
        )
        self.embed = _Dense(embed)
        self.residual = _Dense(block)
        self.entry = _Dense(entry[..., :width])
        self.coordinates = nnx.Param(entry[..., width:] * math.sqrt(width / dimensions))
        self.hidden = _Dense(hidden)
        self.exit = _Dense(jnp.zeros((layers, outputs, width), jnp.float32))

    @property
    def config(self) -> dict[str, int]:
        """The arguments other than `rngs`, for `jaxlens.storage.save_module`."""
        names = ("dimensions", "conditions", "bins", "layers", "width", "blocks")
        return {name: getattr(self, name) for name in names}

    def log_prob(self, value: Values, condition: Values) -> Float[Array, "..."]:
        """The normalised log density, of shape `(...)`."""
        noise, log_det = self.to_noise(value, condition)
        return normal_log_prob(noise) + log_det

    def sample(self, key: Array, condition: Values, n: int) -> Float[Array, "... n dimensions"]:
        """Draw `n` values for each condition."""
        condition = as_floating("condition", condition)
        noise = jax.random.normal(key, (*condition.shape[:-1], n, self.dimensions), condition.dtype)
        return self.from_noise(noise, condition[..., None, :])[0]

    def to_noise(self, value: Values, condition: Values) -> tuple[Array, Array]:
        """Map values to the standard normal; also return the log-determinant of that map."""
        return _to_noise(self, *self._checked("value", value, condition))

    def from_noise(self, noise: Values, condition: Values) -> tuple[Array, Array]:
        """The inverse of `to_noise`, and its own log-determinant."""
        return _from_noise(self, *self._checked("noise", noise, condition))

    def _checked(self, name: str, value: Values, condition: Values) -> list[Any]:
        arrays = []
        for label, given, size in [
            (name, value, self.dimensions),
            ("condition", condition, self.conditions),
        ]:
            arrays.append(as_floating(label, given))
            if arrays[-1].shape[-1:] != (size,):
                raise ValueError(f"{label} must have shape (..., {size}), not {arrays[-1].shape}")
        return arrays


class _Dense(nnx.Module):
    """The weights of one layer, or of a stack of them."""

    def __init__(self, kernel: Array) -> None:
        self.kernel = nnx.Param(kernel)
        self.bias = nnx.Param(jnp.zeros((*kernel.shape[:-1], 1), kernel.dtype))

    @property
    def weights(self) -> tuple[Array, Array]:
        return self.kernel[...], self.bias[...]


def normal_log_prob(noise: Array) -> Array:
    """The log density of a standard normal over the last axis."""
    return -0.5 * jnp.sum(noise**2 + math.log(2 * math.pi), axis=-1)


# Below, the batch is the last axis, so that the splines' arithmetic is on whole rows.


def _dense(weights: tuple[Array, Any], inputs: Array) -> Array:
    return jnp.matmul(weights[0], inputs, precision="highest") + weights[1]


def _prepare(flow: Flow, value: Array, condition: Array) -> tuple[tuple[int, ...], Array, Any]:
    """The batch shape, the values as columns, and each layer's masked weights and context."""
    batch = jnp.broadcast_shapes(value.shape[:-1], condition.shape[:-1])
    embedding = _dense(flow.embed.weights, condition.reshape(-1, flow.conditions).T)
    embedding, _ = jax.lax.scan(
        lambda state, weights: (state + _dense(weights, jax.nn.silu(state)), None),
        embedding,
        flow.residual.weights,
        unroll=True,
    )
    kernel, bias = flow.entry.weights
    context = _dense((kernel.reshape(-1, flow.width), bias.reshape(-1, 1)), embedding)
    padding = (1,) * (len(batch) + 1 - condition.ndim)
    context = context.reshape(flow.layers, flow.width, *padding, *condition.shape[:-1])

    # A hidden unit of degree k sees the first k coordinates.
    coordinate = np.arange(flow.dimensions)
    degree = np.arange(flow.width) % flow.dimensions
    output = np.tile(coordinate, 2 + 3 * flow.bins)
    hidden, exit = flow.hidden.weights, flow.exit.weights
    layers = (
        context,
        flow.coordinates[...] * np.greater.outer(degree, coordinate)[None],
        (hidden[0] * np.greater_equal.outer(degree, degree)[None], hidden[1]),
        (exit[0] * np.greater_equal.outer(output, degree)[None], exit[1]),
    )
    columns = jnp.broadcast_to(value, (*batch, flow.dimensions)).reshape(-1, flow.dimensions).T
    return batch, columns.astype(jnp.result_type(columns, context)), layers


def _conditioner(layer: Any, columns: Array, batch: tuple[int, ...]) -> Array:
    context, coordinates, hidden, _ = layer
    units = _dense((coordinates, 0), columns)
    units = jax.nn.silu(units.reshape(len(units), *batch) + context).reshape(units.shape)
    return units + jax.nn.silu(_dense(hidden, units))


@jax.jit
def _to_noise(flow: Flow, value: Array, condition: Array) -> tuple[Array, Array]:
    batch, columns, layers = _prepare(flow, value, condition)

    def apply(columns: Array, layer: Any) -> tuple[Array, Array]:
        outputs = _dense(layer[-1], _conditioner(layer, columns, batch))
        affine, spline = jnp.split(outputs.reshape(2 + 3 * flow.bins, -1), [2])
        log_det = bounded_log(affine[1], 4.0)
        mapped = (columns.ravel() - affine[0]) * jnp.exp(log_det)
        if flow.bins:
            mapped, log_slope = rational_quadratic(mapped, spline)
            log_det += log_slope
        return mapped.reshape(columns.shape)[::-1], log_det.reshape(columns.shape)

    # Unrolled, the few layers train twice as fast and compile no slower.
    columns, log_det = jax.lax.scan(apply, columns, layers, unroll=min(flow.layers, 4))
    return columns.T.reshape(*batch, flow.dimensions), log_det.sum((0, 1)).reshape(batch)


@jax.jit
def _from_noise(flow: Flow, noise: Array, condition: Array) -> tuple[Array, Array]:
    batch, columns, layers = _prepare(flow, noise, condition)

    def undo(targets: Array, layer: Any) -> tuple[Array, Array]:
        def solve(known: Array, inputs: Any) -> tuple[Array, Array]:
            index, mapped, exit = inputs
            outputs = _dense(exit, _conditioner(layer, known, batch))
            log_scale, log_slope = bounded_log(outputs[1], 4.0), jnp.zeros_like(mapped)
            if flow.bins:
                mapped, log_slope = rational_quadratic(mapped, outputs[2:], inverse=True)
            solved = mapped * jnp.exp(-log_scale) + outputs[0]
            return known.at[index].set(solved), log_slope - log_scale

        exits = [w.reshape(-1, flow.dimensions, w.shape[-1]).swapaxes(0, 1) for w in layer[-1]]
        inputs = jnp.arange(flow.dimensions), targets[::-1], tuple(exits)
        return jax.lax.scan(solve, jnp.zeros_like(targets), inputs)

    columns, log_det = jax.lax.scan(undo, columns, layers, reverse=True)
    return columns.T.reshape(*batch, flow.dimensions), log_det.sum((0, 1)).reshape(batch)
