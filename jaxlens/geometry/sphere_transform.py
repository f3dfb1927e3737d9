"""HEALPix synthesis, its adjoint and analysis, joined into one linear JAX primitive.

As a primitive, the transform is its own derivative, its transpose is the
adjoint, and `vmap` widens the matrix products: none of them goes through the
recurrence or keeps a table as a residual.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from jaxlens._arrays import complex_dtype, real_dtype
from jaxlens.geometry._schedule import in_groups, part_of, with_part
from jaxlens.geometry.sphere_kernels import Kernels, Tables

#: A CPU takes this many real signals at a time. For more, XLA's products copy the table.
_SIGNALS = 16


def _result(x: Any, *_: Any, adjoint: bool, spin: int, sizes: tuple[int, ...], **__: Any) -> Any:
    """The shape and type of the primitive's result."""
    fields, lmax, npix = sizes
    if adjoint:
        shape = (x.shape[0], fields, (lmax + 1) * (lmax + 2) // 2)
        return jax.core.ShapedArray(shape, complex_dtype(x.dtype))
    dtype = x.dtype if spin or fields == 2 else real_dtype(x.dtype)
    return jax.core.ShapedArray((x.shape[0], npix), dtype)


def _evaluate(
    x: Array,
    *tables: Array,
    adjoint: bool,
    iterations: int | None,
    spin: int,
    sizes: tuple[int, int, int],
    tree: Any,
    cpu: bool,
) -> Array:
    kernels = Kernels(tree.unflatten(tables), spin, *sizes, cpu)
    result = _result(x, adjoint=adjoint, spin=spin, sizes=sizes)
    zeros = jnp.zeros(result.shape, result.dtype)

    def solve(alm: Array) -> Array:
        return alm if iterations is None else kernels.solve(alm, iterations)

    def some_maps(first: Any, count: int, out: Array) -> Array:
        if adjoint:
            return with_part(out, solve(kernels.adjoint(x, first, count)), first, 0)
        return kernels.synthesize(solve(part_of(x, first, count)), out, first)

    # Each group pays for the recurrence again.
    signals = _SIGNALS * (4 if kernels.tables.spins[spin].regenerates else 1)
    most = signals // (2 if spin else kernels.fields) if cpu else len(x)
    return in_groups(some_maps, len(x), most, zeros) if len(x) else zeros


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Array, Array]:
    # The tables are constants of the geometry: only the first operand varies.
    tangent = _transform.bind(ad.instantiate_zeros(tangents[0]), *primals[1:], **params)
    return _transform.bind(*primals, **params), tangent


def _transpose(cotangent: Any, _: Any, *tables: Any, adjoint: bool, **params: Any) -> list[Any]:
    # JAX transposes without conjugating.
    cotangent = ad.instantiate_zeros(cotangent).conj()
    result = _transform.bind(cotangent, *tables, adjoint=not adjoint, **params).conj()
    return [result] + [None] * len(tables)


def _batch(operands: Any, axes: Any, **params: Any) -> tuple[Array, int | None]:
    if any(axis is not None for axis in axes[1:]):
        raise ValueError("a Sphere cannot be batched: give it in_axes=None")
    if axes[0] is None:
        return _transform.bind(*operands, **params), None
    x = jnp.moveaxis(operands[0], axes[0], 0)
    result = _transform.bind(jax.lax.collapse(x, 0, 2), *operands[1:], **params)
    return result.reshape(x.shape[:2] + result.shape[1:]), 0


def _eagerly(*operands: Any, **params: Any) -> Array:
    # A debugging mode would evaluate the primitive again, without end.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        return _compiled(*operands, **params)


_transform = Primitive("healpix_transform")
_STATIC = ("adjoint", "iterations", "spin", "sizes", "tree")
_compiled = jax.jit(_transform.bind, static_argnames=_STATIC)
_transform.def_impl(_eagerly)
_transform.def_abstract_eval(_result)
ad.primitive_jvps[_transform] = _jvp
ad.primitive_transposes[_transform] = _transpose
batching.fancy_primitive_batchers[_transform] = lambda _, *args, **params: _batch(*args, **params)
for _platform in (None, "cpu"):
    _lowering = functools.partial(_evaluate, cpu=_platform == "cpu")
    mlir.register_lowering(_transform, mlir.lower_fun(_lowering, multiple_results=False), _platform)


def transform(
    x: Array, tables: Tables, *, iterations: int | None, spin: int, sizes: tuple[int, int, int]
) -> Array:
    """Synthesise `(map, field, nalm)` into `(map, npix)`, or analyse those.

    Args:
        x: Coefficients or maps, at the precision of the tables.
        tables: Those of a `Sphere`.
        iterations: The Jacobi steps of an analysis, or None for synthesis.
        spin: 0, 1 or 2.
        sizes: The number of fields (2 for E and B, or for a complex scalar), lmax and npix.
    """
    leaves, tree = jax.tree.flatten(Tables(tables.rings, tables.scalar, {spin: tables.spins[spin]}))
    adjoint = iterations is not None
    return _transform.bind(
        x, *leaves, adjoint=adjoint, iterations=iterations, spin=spin, sizes=sizes, tree=tree
    )
