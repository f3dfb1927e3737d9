"""Conditional normalising flows: masked autoregressive, with or without splines."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxlens._arrays import Values, as_floating
from jaxlens.networks.spline import bounded_log, rational_quadratic


class Body(NamedTuple):
    """The weights of a `Flow` after its first product, which `embed` applies.

    None depends on the length of the condition, so all lengths share its compiled programs.
    """

    residual: Any
    entry: Any
    coordinates: Any
    hidden: Any
    exit: Any

    @property
    def width(self) -> int:
        """As for `Flow`."""
        return self.coordinates.shape[1]

    @property
    def dimensions(self) -> int:
        """As for `Flow`."""
        return self.coordinates.shape[2]

    @property
    def bins(self) -> int:
        """As for `Flow`."""
        return (self.exit[0].shape[1] // self.dimensions - 2) // 3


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
        require_sizes(self.config, blocks=0, width=dimensions)

        outputs = (2 + 3 * bins) * dimensions
        shapes = [(width, conditions), (blocks, width, width), (layers, width, width + dimensions)]
        shapes.append((layers, width, width))
        embed, block, entry, hidden = draw_kernels(rngs, shapes)
        self.embed = Dense(embed)
        self.residual = Dense(block)
        self.entry = Dense(entry[..., :width])
        self.coordinates = nnx.Param(entry[..., width:] * math.sqrt(width / dimensions))
        self.hidden = Dense(hidden)
        self.exit = Dense(jnp.zeros((layers, outputs, width), jnp.float32))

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
        noise = draw_noise(key, (*condition.shape[:-1], n, self.dimensions), condition.dtype)
        return self.from_noise(noise, condition[..., None, :])[0]

    def to_noise(self, value: Values, condition: Values) -> tuple[Array, Array]:
        """Map values to the standard normal; also return the log-determinant of that map."""
        value, condition = checked(self, "value", value, condition)
        return body_to_noise(body_of(self), value, embed(self.embed.weights, condition))

    def from_noise(self, noise: Values, condition: Values) -> tuple[Array, Array]:
        """The inverse of `to_noise`, and its own log-determinant."""
        noise, condition = checked(self, "noise", noise, condition)
        return body_from_noise(body_of(self), noise, embed(self.embed.weights, condition))


class MaskedAutoregressiveFlow(nnx.Module):
    """A density q(value | condition) of stacked MADE transformations, arXiv:1705.07057.

    It is `Flow` without the embedding: each layer's two hidden layers see the condition
    directly, which is cheaper when the condition changes at every evaluation. It starts as
    a standard normal.

    Args:
        dimensions: The length of a value.
        conditions: The length of a condition.
        layers: Autoregressive transformations.
        width: Units in each hidden layer.
        bins: Pieces of a spline after each transformation, as in `Flow`. Without them, a
            flow in one dimension can only be Gaussian.
        rngs: Draws the initial weights.

    Attributes:
        active: Ones of shape (layer, unit), not trained. A column of zeros removes a unit and
            a row a layer, so that members of one ensemble can differ in size.
    """

    def __init__(
        self,
        dimensions: int,
        conditions: int,
        *,
        layers: int = 5,
        width: int = 50,
        bins: int = 0,
        rngs: nnx.Rngs,
    ) -> None:
        self.dimensions, self.conditions = dimensions, conditions
        self.layers, self.width, self.bins = layers, width, bins
        require_sizes(self.config, width=dimensions)
        shapes = [(layers, width, dimensions + conditions), (layers, width, width)]
        self.entry, self.hidden = map(Dense, draw_kernels(rngs, shapes))
        self.exit = Dense(jnp.zeros((layers, (2 + 3 * bins) * dimensions, width), jnp.float32))
        self.active = nnx.Variable(jnp.ones((layers, width), jnp.float32))

    @property
    def config(self) -> dict[str, int]:
        """The arguments other than `rngs`, for `jaxlens.storage.save_module`."""
        names = ("dimensions", "conditions", "layers", "width", "bins")
        return {name: getattr(self, name) for name in names}

    def log_prob(self, value: Values, condition: Values) -> Float[Array, "..."]:
        """The normalised log density; the leading axes of the arguments broadcast."""
        return _masked_log_prob(self, *checked(self, "value", value, condition))


def body_of(flow: Flow) -> Body:
    """All the weights that `embed` does not take."""
    layers = flow.residual, flow.entry, flow.hidden, flow.exit
    residual, entry, hidden, exit = (layer.weights for layer in layers)
    return Body(residual, entry, flow.coordinates[...], hidden, exit)


def require_sizes(config: dict[str, int], **least: int) -> None:
    """Check the sizes of a density: at least 1, unless `least` says otherwise."""
    least["bins"] = 0
    for name, size in config.items():
        if size < least.get(name, 1):
            raise ValueError(f"{name} must be at least {least.get(name, 1)}, not {size}")
    if config.get("bins") == 1:
        raise ValueError("bins must be 0 or at least 2: one piece is the identity")


def draw_kernels(rngs: nnx.Rngs, shapes: list) -> list[Array]:
    """Kernels that preserve variance. One draw compiles much faster than one for each."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    draws = jax.random.uniform(rngs.params(), (ends[-1],), jnp.float32, -1, 1)
    return [
        part.reshape(shape) * math.sqrt(3 / shape[-1])
        for part, shape in zip(jnp.split(draws, ends[:-1]), shapes, strict=True)
    ]


def checked(density: Any, name: str, value: Values, condition: Values) -> list[Any]:
    """The arguments of a conditional density as arrays, with their last axes checked."""
    arrays = []
    for label, given, size in [
        (name, value, density.dimensions),
        ("condition", condition, density.conditions),
    ]:
        arrays.append(as_floating(label, given))
        if arrays[-1].shape[-1:] != (size,):
            raise ValueError(f"{label} must have shape (..., {size}), not {arrays[-1].shape}")
    return arrays


class Dense(nnx.Module):
    """The weights of one layer, or of a stack of them."""

    def __init__(self, kernel: Array) -> None:
        self.kernel = nnx.Param(kernel)
        self.bias = nnx.Param(jnp.zeros((*kernel.shape[:-1], 1), kernel.dtype))

    @property
    def weights(self) -> tuple[Array, Array]:
        """The kernel and the bias."""
        return self.kernel[...], self.bias[...]


def normal_log_prob(noise: Array) -> Array:
    """The log density of a standard normal over the last axis."""
    return -0.5 * jnp.sum(noise**2 + math.log(2 * math.pi), axis=-1)


def draw_noise(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """The numbers of `jax.random.normal`, which is slow to compile for a short last axis."""
    return jax.random.normal(key, (math.prod(shape),), dtype).reshape(shape)


def _silu(x: Array) -> Array:
    """`jax.nn.silu`, in a form that compiles and runs faster."""
    return x / 2 + x / 2 * jnp.tanh(x / 2)


# Below, the batch is the last axis, so that the splines' arithmetic is on whole rows.


def dense(weights: tuple[Array, Any], inputs: Array) -> Array:
    """A kernel and a bias applied to columns."""
    return jnp.matmul(weights[0], inputs, precision="highest") + weights[1]


@jax.jit
def embed(weights: tuple[Array, Array], condition: Array) -> Array:
    """The first product of a `Flow`: from (..., condition) to (width, ...)."""
    product = dense(weights, condition.reshape(-1, condition.shape[-1]).T)
    return product.reshape(len(product), *condition.shape[:-1])


def _prepare(flow: Body, value: Array, embedded: Array) -> tuple[Any, Array, Any, Callable]:
    """The batch shape, the values as columns, each layer's masked weights, and `conditioner`."""
    batch = jnp.broadcast_shapes(value.shape[:-1], embedded.shape[1:])
    embedding, _ = jax.lax.scan(
        lambda state, weights: (state + dense(weights, _silu(state)), None),
        embedded.reshape(flow.width, -1),
        flow.residual,
        unroll=True,
    )
    padding = (1,) * (len(batch) + 1 - embedded.ndim)

    def conditioner(layer: Any) -> Callable:
        """A layer's function from columns to its last hidden units."""
        entry, coordinates, hidden, _ = layer
        context = dense(entry, embedding).reshape(flow.width, *padding, *embedded.shape[1:])

        def units(columns: Array) -> Array:
            first = dense((coordinates, 0), columns).reshape(flow.width, *batch) + context
            return hidden_layers(first.reshape(flow.width, -1), hidden)

        return units

    masks, hidden, exit = _masks(flow), flow.hidden, flow.exit
    layers = (
        flow.entry,
        flow.coordinates * masks[0],
        (hidden[0] * masks[1], hidden[1]),
        (exit[0] * masks[2], exit[1]),
    )
    columns = _columns(value, batch).astype(jnp.result_type(value, embedding))
    return batch, columns, layers, conditioner


def _columns(rows: Array, batch: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(rows, (*batch, rows.shape[-1])).reshape(-1, rows.shape[-1]).T


def paired_columns(value: Array, condition: Array) -> tuple[tuple[int, ...], Array, Array]:
    """The batch shape, and both arguments as columns of one type."""
    batch = jnp.broadcast_shapes(value.shape[:-1], condition.shape[:-1])
    dtype = jnp.result_type(value, condition)
    return batch, _columns(value, batch).astype(dtype), _columns(condition, batch).astype(dtype)


def _masks(flow: Body | MaskedAutoregressiveFlow) -> tuple[np.ndarray, ...]:
    """Of the first, hidden and last kernels. A unit of degree k sees the first k coordinates."""
    coordinate = np.arange(flow.dimensions)
    degree = np.arange(flow.width) % flow.dimensions
    output = np.tile(coordinate, 2 + 3 * flow.bins)
    return (
        np.greater.outer(degree, coordinate)[None],
        np.greater_equal.outer(degree, degree)[None],
        np.greater_equal.outer(output, degree)[None],
    )


def hidden_layers(first: Array, second: tuple[Array, Array]) -> Array:
    """Two hidden layers with a skip, given the input of the first and weights of the second."""
    units = _silu(first)
    return units + _silu(dense(second, units))


def _transform(columns: Array, outputs: Array, bins: int) -> tuple[Array, Array]:
    """One layer towards the normal, given its network's outputs, and each log slope."""
    shift, raw, spline = jnp.split(outputs, [len(columns), 2 * len(columns)])
    log_det = bounded_log(raw, 4.0)
    mapped = (columns - shift) * jnp.exp(log_det)
    if bins:
        flat, log_slope = rational_quadratic(mapped.ravel(), spline.reshape(3 * bins, -1))
        mapped, log_det = flat.reshape(columns.shape), log_det + log_slope.reshape(columns.shape)
    return mapped[::-1], log_det


@jax.jit
def _masked_log_prob(flow: MaskedAutoregressiveFlow, value: Array, condition: Array) -> Array:
    batch, columns, condition = paired_columns(value, condition)
    masks, active = _masks(flow), flow.active[...][:, None, :]
    entry, hidden, exit = flow.entry.weights, flow.hidden.weights, flow.exit.weights
    sees = np.pad(masks[0], [(0, 0), (0, 0), (0, flow.conditions)], constant_values=True)
    layers = (
        (entry[0] * sees, entry[1]),
        (hidden[0] * masks[1] * active, hidden[1]),
        (exit[0] * masks[2] * active, exit[1]),
        active[:, 0, 0] > 0,
    )

    def apply(columns: Array, layer: Any) -> tuple[Array, Array]:
        units = hidden_layers(dense(layer[0], jnp.concatenate([columns, condition])), layer[1])
        return _transform(columns, dense(layer[2], units), flow.bins)

    def step(columns: Array, layer: Any) -> tuple[Array, Array]:
        return jax.lax.cond(layer[3], apply, lambda c, _: (c, jnp.zeros_like(c)), columns, layer)

    columns, log_det = jax.lax.scan(step, columns, layers)
    return (normal_log_prob(columns.T) + log_det.sum((0, 1))).reshape(batch)


@jax.jit
def body_to_noise(flow: Body, value: Array, embedded: Array) -> tuple[Array, Array]:
    """`Flow.to_noise`, given the result of `embed`."""
    batch, columns, layers, conditioner = _prepare(flow, value, embedded)

    def apply(columns: Array, layer: Any) -> tuple[Array, Array]:
        return _transform(columns, dense(layer[-1], conditioner(layer)(columns)), flow.bins)

    # Unrolled, the few layers train twice as fast and compile no slower.
    columns, log_det = jax.lax.scan(apply, columns, layers, unroll=min(len(flow.coordinates), 4))
    return columns.T.reshape(*batch, flow.dimensions), log_det.sum((0, 1)).reshape(batch)


@jax.jit
def body_from_noise(flow: Body, noise: Array, embedded: Array) -> tuple[Array, Array]:
    """`Flow.from_noise`, given the result of `embed`."""
    batch, columns, layers, conditioner = _prepare(flow, noise, embedded)

    def undo(targets: Array, layer: Any) -> tuple[Array, Array]:
        units = conditioner(layer)

        def solve(known: Array, inputs: Any) -> tuple[Array, Array]:
            index, mapped, exit = inputs
            outputs = dense(exit, units(known))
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
