"""The monotonic spline of "Neural Spline Flows", arXiv:1906.04032, section 3.1."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

#: The spline maps [-BOUND, BOUND] onto itself, and is the identity elsewhere.
BOUND = 3.0


def bounded_log(raw: Array, limit: float) -> Array:
    """A network's output as a logarithm that never passes the limit, nor stops learning."""
    return raw * jax.lax.rsqrt(1 + (raw / limit) ** 2)


def rational_quadratic(
    values: Float[Array, " n"], parameters: Float[Array, "rows n"], inverse: bool = False
) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
    """Apply a spline of its own to each value.

    Args:
        values: Any real numbers.
        parameters: Unconstrained widths, heights and slopes at the left knots, one block
            of rows for each. The first slope is ignored. Zeros give the identity.
        inverse: Whether to apply the inverse.

    Returns:
        The new values, and the logarithms of the slopes of the map that was applied.
    """
    bins = len(parameters) // 3
    # One product tabulates the knots' positions and slopes; it is faster than cumsum.
    summing = np.tril(np.ones((bins + 1, bins)), -1)
    matrix = np.kron(np.diag([1, 1, 0]), summing) + np.kron(
        np.diag([0, 0, 1]), np.eye(*summing.shape)
    )
    positive = jnp.exp(bounded_log(parameters, 3.5))
    table = jnp.matmul(matrix.astype(positive.dtype), positive, precision="highest")
    table = table.reshape(3, bins + 1, -1)
    unit = 2 * BOUND / table[:2, -1]

    # Values outside are swapped for 0, lest the branch not taken spoil the gradient.
    inside = abs(values) < BOUND
    offset = jnp.where(inside, values, 0) + BOUND
    axis = int(inverse)
    index = jnp.sum((offset / unit[axis])[None] >= table[axis, 1:-1], axis=0)
    ends = jnp.stack([index, index + 1])[None]
    x, y, slopes = jnp.take_along_axis(table, ends, axis=1, mode="promise_in_bounds")
    x0, width = x[0] * unit[0], (x[1] - x[0]) * unit[0]
    y0, height = y[0] * unit[1], (y[1] - y[0]) * unit[1]
    left = jnp.where(index == 0, 1, slopes[0])
    right = jnp.where(index == bins - 1, 1, slopes[1])
    secant = height / width
    bend = left + right - 2 * secant

    if inverse:
        # Equations 6-8, with the discriminant as a sum of terms that are not negative.
        u = jnp.clip((offset - y0) / height, 0, 1)
        lean = left * (1 - u) - right * u
        root = jnp.sqrt(lean**2 + 4 * secant**2 * u * (1 - u))
        rise = abs(lean) + root
        near = 2 * secant * jnp.where(lean > 0, u, 1 - u)
        t = jnp.where(lean > 0, near, rise) / (near + rise)
    else:
        t = (offset - x0) / width
    mixed = t * (1 - t)
    denominator = secant + bend * mixed
    numerator = right * t**2 + 2 * secant * mixed + left * (1 - t) ** 2
    log_slope = jnp.log(numerator * (secant / denominator) ** 2)
    if inverse:
        mapped, log_slope = x0 + width * t, -log_slope
    else:
        mapped = y0 + height * (secant * t**2 + left * mixed) / denominator
    return jnp.where(inside, mapped - BOUND, values), jnp.where(inside, log_slope, 0)
