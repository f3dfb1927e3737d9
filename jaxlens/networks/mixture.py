"""Mixture density networks."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxlens._arrays import Values
from jaxlens.networks.flows import (
    Dense,
    checked,
    dense,
    draw_kernels,
    hidden_layers,
    normal_log_prob,
    paired_columns,
    require_sizes,
)
from jaxlens.networks.spline import bounded_log


class MixtureDensity(nnx.Module):
    """A density q(value | condition) that is a sum of Gaussians with full covariances.

    Two hidden layers give each component's weight, mean and triangular whitening matrix, as
    in "Fast epsilon-free Inference of Simulation Models with Bayesian Conditional Density
    Estimation", arXiv:1605.06376. It starts near a standard normal, so standardise values
    and conditions.

    Args:
        dimensions: The length of a value.
        conditions: The length of a condition.
        components: The number of Gaussians.
        width: Units in each hidden layer.
        rngs: Draws the initial weights.

    Attributes:
        active: Ones of shape (component, unit), not trained. A column of zeros removes a
            unit and a row a component, so that members of one ensemble can differ in size.
    """

    def __init__(
        self,
        dimensions: int,
        conditions: int,
        *,
        components: int = 4,
        width: int = 50,
        rngs: nnx.Rngs,
    ) -> None:
        self.dimensions, self.conditions = dimensions, conditions
        self.components, self.width = components, width
        require_sizes(self.config)
        outputs = components * (1 + dimensions + dimensions**2)
        entry, hidden, exit = draw_kernels(
            rngs, [(width, conditions), (width, width), (outputs, width)]
        )
        self.entry, self.hidden, self.exit = Dense(entry), Dense(hidden), Dense(0.05 * exit)
        # Components that start alike stay alike, so their means are spread by the golden angle.
        angles = 2.4 * np.outer(np.arange(components), np.arange(1, dimensions + 1))
        bias = np.pad(np.cos(angles) / dimensions**0.5, [(0, 0), (1, dimensions**2)])
        self.exit.bias[...] = jnp.asarray(bias.reshape(-1, 1), jnp.float32)
        self.active = nnx.Variable(jnp.ones((components, width), jnp.float32))

    @property
    def config(self) -> dict[str, int]:
        """The arguments other than `rngs`, for `jaxlens.storage.save_module`."""
        names = ("dimensions", "conditions", "components", "width")
        return {name: getattr(self, name) for name in names}

    def log_prob(self, value: Values, condition: Values) -> Float[Array, "..."]:
        """The normalised log density; the leading axes of the arguments broadcast."""
        return _log_prob(self, *checked(self, "value", value, condition))


@jax.jit
def _log_prob(mixture: MixtureDensity, value: Array, condition: Array) -> Array:
    batch, columns, condition = paired_columns(value, condition)
    size, active = mixture.dimensions, mixture.active[...]
    hidden, exit = ((k * active[:1], b) for k, b in (mixture.hidden.weights, mixture.exit.weights))
    outputs = dense(exit, hidden_layers(dense(mixture.entry.weights, condition), hidden))
    outputs = outputs.reshape(mixture.components, 1 + size + size**2, -1)
    logits, means, matrix = jnp.split(outputs, [1, 1 + size], axis=1)

    log_scales, offsets = bounded_log(matrix[:, :: size + 1], 8.0), columns[None] - means
    below = np.tri(size, k=-1, dtype=bool)[None, :, :, None]
    mixed = (matrix.reshape(len(matrix), size, size, -1) * below * offsets[:, None]).sum(axis=2)
    white = (offsets + mixed) * jnp.exp(log_scales)
    log_shares = jax.nn.log_softmax(jnp.where(active[:, :1] > 0, logits[:, 0], -jnp.inf), axis=0)
    each = log_shares + normal_log_prob(white.swapaxes(1, 2)) + log_scales.sum(axis=1)
    return jax.nn.logsumexp(each, axis=0).reshape(batch)
