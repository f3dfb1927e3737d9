"""What the size of a piece of work depends on: the kind of device, and its memory."""

import jax


def on_cpu() -> bool:
    """Whether JAX computes on a CPU, where work is cut to fit a cache."""
    return jax.default_backend() == "cpu"


def memory_budget(least: float | int, share: float) -> float | int:
    """A share of the bytes that JAX may use on its accelerator, or `least` if that is more."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
    return max(least, share * limit)
