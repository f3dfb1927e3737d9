"""How user input becomes arrays: bad concrete values raise, bad traced ones give NaN."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

#: Anything that a user may pass where an array is meant.
type Values = Array | np.ndarray | np.generic | Sequence[Any] | complex | float | int

#: healpy marks bad pixels with -1.6375e30; no physical map comes near this.
_LARGEST_PIXEL = 1e30


def whole_number(name: str, value: Any, low: int = 1, high: int = 2**31 - 1) -> int:
    """Check a size or a count."""
    if not isinstance(value, int | np.integer) or not low <= value <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!r}")
    return int(value)


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a tracer, so that its value cannot be inspected."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def as_floating(name: str, value: Values) -> Any:
    """Convert to a real or complex floating array in native byte order.

    Host data stay in NumPy and JAX arrays stay where they are. Call this outside
    the jit boundary, which rejects big-endian arrays. Masked entries become NaN.
    """
    if is_traced(value) or isinstance(value, Array):
        array = jnp.asarray(value)
    else:
        array = np.asanyarray(value)  # type: ignore[assignment]
        if array.dtype.kind not in "biufc":
            raise ValueError(f"{name} must hold numbers, not {array.dtype}")
    if jnp.issubdtype(array.dtype, jnp.inexact):
        dtype = np.promote_types(array.dtype, np.float32)
    else:
        dtype = np.dtype(float)
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if isinstance(array, np.ndarray):
        return np.asarray(np.ma.filled(array.astype(dtype, copy=False), np.nan))
    return array if array.dtype == dtype else array.astype(dtype)


def on_host(value: Any) -> Any:
    """A concrete value as a NumPy array; a tracer unchanged.

    Conditions written with operators and methods then work on both, and
    concrete ones stay concrete inside the caller's jit.
    """
    return value if is_traced(value) else np.asarray(value)


def require(condition: Any, message: str) -> Any:
    """Raise `ValueError` unless a concrete condition holds everywhere.

    Returns:
        Whether it holds, to be handed to `nan_unless` in case it is traced.
    """
    if is_traced(condition):
        return jnp.all(condition)
    if not np.all(condition):
        raise ValueError(message)
    return True


def nan_unless(valid: Any, value: Array) -> Array:
    """Turn a value and its derivatives into NaN where a traced check failed."""
    # 0 / 0 at run time: XLA's CPU compiler assumes away a constant NaN that reaches exp.
    flag = jnp.asarray(valid).astype(real_dtype(value.dtype))
    return value * (flag / flag)


@jax.jit
def has_bad_pixels(maps: Array) -> Array:
    return ~jnp.all(abs(maps.real) + abs(maps.imag) < _LARGEST_PIXEL)


def plainly_good(maps: Any) -> bool:
    """Whether one pass, with no copy, shows that concrete maps in main memory have no bad pixel.

    False proves nothing: the maps may be on an accelerator, or merely have huge values.
    """
    if isinstance(maps, Array) and [device.platform for device in maps.devices()] != ["cpu"]:
        return False
    flat = np.asarray(maps).ravel("K")
    parts = flat.view(flat.real.dtype)
    # BLAS would leave its threads spinning on the cores that XLA needs next.
    return float(np.einsum("i,i", parts, parts)) < _LARGEST_PIXEL


def require_good_pixels(name: str, maps: Any) -> None:
    """Raise if a concrete map holds NaN, inf, UNSEEN or masked entries.

    Traced maps are left alone, so that linear kernels stay transposable.
    """
    if is_traced(maps) or plainly_good(maps):
        return
    with jax.ensure_compile_time_eval():
        if has_bad_pixels(maps):
            raise ValueError(
                f"{name} holds NaN, infinite, UNSEEN or masked values: "
                "give a mask that excludes them, or fill them"
            )


def zero_outside(name: str, maps: Any, weights: Any) -> Array:
    """Zero the pixels of zero weight, whatever they hold, and check the rest."""
    with jax.ensure_compile_time_eval():
        maps = jnp.where(jnp.broadcast_to(weights != 0, maps.shape), maps, 0)
    require_good_pixels(name, maps)
    return maps


def complex_dtype(dtype: Any) -> np.dtype:
    """The complex type with the precision of a real or complex one."""
    return np.promote_types(dtype, np.complex64)


def real_dtype(dtype: Any) -> np.dtype:
    """The real type with the precision of a real or complex one."""
    return np.finfo(dtype).dtype


def as_callable_tree(function: Callable) -> Any:
    """A function as an argument of `jax.jit`.

    A bare function is compiled anew. JAX would know it by its identity, and so silently reuse
    whatever arrays it had read from its surroundings in an earlier call.
    """
    if isinstance(function, Partial | eqx.Module):
        return function
    return Partial(lambda *arguments: function(*arguments))
