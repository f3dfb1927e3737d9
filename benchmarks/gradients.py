"""The row that holds a gradient against its own forward pass."""

import jax

from benchmarks.cases.case import gradient_of
from benchmarks.harness import compare


def compare_gradient(title, function, varied, data):
    """Time the gradient of `function(varied, data)` with respect to `varied`."""
    arguments = jax.device_put((varied, data))
    forward = jax.jit(function)
    gradient = jax.jit(lambda *arguments: gradient_of(function)(*arguments)[0])
    compare(
        f"Gradient: {title}",
        lambda: gradient(*arguments),
        {"our forward pass": lambda: forward(*arguments)},
        error=None,
        budget_s=1,
        targets={"our forward": 1 / 3},
    )
