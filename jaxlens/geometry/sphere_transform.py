"""HEALPix synthesis and its adjoint, joined into one linear JAX primitive.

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
from jaxlens.geometry.staircase import Layout
from jaxlens.geometry.zone import Zone, fenced, mix_fields


def _result(x: Any, *_: Any, adjoint: bool, spin: int, sizes: tuple[int, ...], **__: Any) -> Any:
    """The shape and type of the primitive's result."""
    fields, lmax, npix = sizes
    if adjoint:
        shape = (x.shape[0], fields, (lmax + 1) * (lmax + 2) // 2)
        return jax.core.ShapedArray(shape, complex_dtype(x.dtype))
    return jax.core.ShapedArray((x.shape[0], npix), x.dtype if spin else real_dtype(x.dtype))


def _evaluate(
    x: Array, *tables: Array, adjoint: bool, spin: int, sizes: tuple[int, ...], tree: Any, cpu: bool
) -> Array:
    (zones, layout), fields, batch = tree.unflatten(tables), sizes[0], len(x)
    result = _result(x, adjoint=adjoint, spin=spin, sizes=sizes)
    if batch == 0:
        return jnp.zeros(result.shape, result.dtype)
    mix = functools.partial(mix_fields, spin=spin, fields=fields, adjoint=adjoint)

    def transposed(matrix: Array) -> Array:
        return fenced(jnp.transpose, matrix, matrix[0, 0] if cpu else None)

    if adjoint:
        dtype = real_dtype(x.dtype)
        rectangles = [jnp.zeros((*i.shape, 2 * fields * batch), dtype) for i in layout.rectangles]
        for zone in zones:
            rectangles = zone.adjoint(rectangles, layout.steps, x, cpu=cpu)
        parts = transposed(layout.collect(list(map(mix, rectangles)))).reshape(fields, 2, batch, -1)
        return jax.lax.complex(parts[:, 0], parts[:, 1]).swapaxes(0, 1)
    parts = jnp.stack([x.real, x.imag]).transpose(2, 0, 1, 3).reshape(-1, x.shape[-1])
    rectangles = list(map(mix, layout.spread(transposed(parts))))
    maps = jnp.zeros(result.shape, result.dtype)
    for zone in zones:
        maps = zone.synthesize(rectangles, layout.steps, maps, cpu=cpu)
    return maps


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


_transform = Primitive("healpix_transform")
_transform.def_impl(jax.jit(_transform.bind, static_argnames=("adjoint", "spin", "sizes", "tree")))
_transform.def_abstract_eval(_result)
ad.primitive_jvps[_transform] = _jvp
ad.primitive_transposes[_transform] = _transpose
batching.fancy_primitive_batchers[_transform] = lambda _, *args, **params: _batch(*args, **params)
for _platform in (None, "cpu"):
    _lowering = functools.partial(_evaluate, cpu=_platform == "cpu")
    mlir.register_lowering(_transform, mlir.lower_fun(_lowering, multiple_results=False), _platform)


def transform(
    x: Array,
    zones: tuple[Zone, ...],
    layout: Layout,
    *,
    adjoint: bool,
    spin: int,
    sizes: tuple[int, int, int],
) -> Array:
    """Synthesise `(map, field, nalm)` into `(map, npix)`, or apply the adjoint.

    Args:
        x: Coefficients, or maps for the adjoint, at the precision of the zones.
        zones: The tables for this spin.
        layout: The arrangement of the coefficients.
        adjoint: Which way to go.
        spin: 0, 1 or 2.
        sizes: The number of fields (2 for E and B, else 1), lmax and npix.
    """
    tables, tree = jax.tree.flatten((zones, layout))
    return _transform.bind(x, *tables, adjoint=adjoint, spin=spin, sizes=sizes, tree=tree)
