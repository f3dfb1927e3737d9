"""HEALPix synthesis and its adjoint, joined into one linear JAX primitive.

As a primitive, the transform is its own derivative, its transpose is the
adjoint, and `vmap` widens the matrix products: none of them goes through the
recurrence or keeps a table as a residual.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from jaxlens._arrays import complex_dtype, real_dtype
from jaxlens.geometry.legendre import LegendreBlock
from jaxlens.geometry.rings import Rings


class Zone(eqx.Module):
    """Neighbouring rings with their southern mirror, and their functions of one spin."""

    rings: Rings
    blocks: tuple[LegendreBlock, ...]


def _synthesize_zone(zone: Zone, columns: Array, batch: int, spin: int) -> tuple[Array, Array]:
    """The northern and southern rings of a zone, each `(map, ring, pixel)`."""
    _, rings, orders = zone.rings.phases.shape
    sums = jnp.concatenate([block.synthesize(columns) for block in zone.blocks])
    sums = sums.reshape(len(sums), -1).T
    sums = sums.reshape(2, 2, -1, batch, 1 + spin // 2, rings, sums.shape[-1])[..., :orders]
    even, odd = jax.lax.complex(sums[:, 0], sums[:, 1])
    north, south = even + odd, even - odd  # (E or B, map, function, ring, m)
    if spin == 0:
        # Two real rings ride on one complex signal.
        e = jnp.stack([north[0, :, 0]] * 2)
        b = jnp.stack([south[0, :, 0]] * 2)
    else:
        # +m needs spin +2 and -m spin -2; the two swap in the south.
        both = jnp.concatenate([north, south[:, :, ::-1]], axis=1).swapaxes(1, 2)
        e, b = both[0], both[1] if len(both) == 2 else jnp.zeros_like(both[0])
    signals = zone.rings.synthesize(e[0] + _times_i(b[0]), (e[1] - _times_i(b[1])).conj())
    return (signals.real, signals.imag) if spin == 0 else (signals[:batch], signals[batch:])


def _adjoint_zone(zone: Zone, columns: Array, maps: Array, fields: int, spin: int) -> Array:
    """Add the adjoint of `_synthesize_zone` to `columns`."""
    north, south = zone.rings.read(maps, 0), zone.rings.read(maps, 1)
    signals = jax.lax.complex(north, south) if spin == 0 else jnp.concatenate([north, south])
    plus, minus = zone.rings.adjoint(signals)
    minus = minus.conj()
    if spin == 0:
        north, south = (plus + minus)[None, :, None], _times_i(minus - plus)[None, :, None]
    else:
        both = jnp.stack([jnp.stack([plus, minus], 1), _times_i(jnp.stack([-plus, minus], 1))])
        north, south = both[:fields, : len(maps)], both[:fields, len(maps) :, ::-1]
    sums = jnp.stack([north + south, north - south])
    sums = jnp.stack([sums.real, sums.imag], 1).reshape(2, columns.shape[1], -1, plus.shape[-1])
    sums = sums.transpose(3, 0, 2, 1)
    start = 0
    for block in zone.blocks:
        part = sums[start : start + len(block.index)]
        part = jnp.pad(part, ((0, len(block.index) - len(part)), (0, 0), (0, 0), (0, 0)))
        columns = block.accumulate(columns, part)
        start += len(block.index)
    return columns


def _times_i(z: Array) -> Array:
    return jax.lax.complex(-z.imag, z.real)


def _real_at_m_zero(imaginary: Array, lmax: int) -> Array:
    return jnp.where(jax.lax.broadcasted_iota(int, imaginary.shape, 2) > lmax, imaginary, 0)


def _result(x: Any, *_: Any, adjoint: bool, spin: int, sizes: tuple[int, ...], **__: Any) -> Any:
    """The shape and type of the primitive's result."""
    fields, lmax, npix = sizes
    if adjoint:
        shape = (x.shape[0], fields, (lmax + 1) * (lmax + 2) // 2)
        return jax.core.ShapedArray(shape, complex_dtype(x.dtype))
    return jax.core.ShapedArray((x.shape[0], npix), x.dtype if spin else real_dtype(x.dtype))


def _evaluate(
    x: Array, *tables: Array, adjoint: bool, spin: int, sizes: tuple[int, ...], tree: Any
) -> Array:
    zones, (fields, lmax, _), batch = tree.unflatten(tables), sizes, len(x)
    result = _result(x, adjoint=adjoint, spin=spin, sizes=sizes)
    if batch == 0:
        return jnp.zeros(result.shape, result.dtype)
    if adjoint:
        columns = jnp.zeros((result.shape[-1], 2 * fields * batch), real_dtype(x.dtype))
        for zone in zones:
            columns = _adjoint_zone(zone, columns, x, fields, spin)
        real, imaginary = columns.T.reshape(2, fields, batch, -1).swapaxes(1, 2)
        return jax.lax.complex(real, _real_at_m_zero(imaginary, lmax))
    parts = jnp.stack([x.real, _real_at_m_zero(x.imag, lmax)])
    columns = parts.swapaxes(1, 2).reshape(-1, x.shape[-1]).T
    maps = jnp.empty(result.shape, result.dtype)
    for zone in zones:
        for hemisphere, rings in enumerate(_synthesize_zone(zone, columns, batch, spin)):
            maps = zone.rings.write(maps, rings, hemisphere)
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


def _batch(operands: Any, axes: Any, **params: Any) -> tuple[Array, int]:
    if any(axis is not None for axis in axes[1:]):
        raise ValueError("a Sphere cannot be batched: give it in_axes=None")
    x = jnp.moveaxis(operands[0], axes[0], 0)
    result = _transform.bind(jax.lax.collapse(x, 0, 2), *operands[1:], **params)
    return result.reshape(x.shape[:2] + result.shape[1:]), 0


_transform = Primitive("healpix_transform")
_transform.def_impl(jax.jit(_evaluate, static_argnames=("adjoint", "spin", "sizes", "tree")))
_transform.def_abstract_eval(_result)
ad.primitive_jvps[_transform] = _jvp
ad.primitive_transposes[_transform] = _transpose
batching.fancy_primitive_batchers[_transform] = lambda _, *args, **params: _batch(*args, **params)
mlir.register_lowering(_transform, mlir.lower_fun(_evaluate, multiple_results=False))


def transform(
    x: Array, zones: tuple[Zone, ...], *, adjoint: bool, spin: int, sizes: tuple[int, int, int]
) -> Array:
    """Synthesise `(map, field, nalm)` into `(map, npix)`, or apply the adjoint.

    Args:
        x: Coefficients, or maps for the adjoint, at the precision of the zones.
        zones: The tables for this spin.
        adjoint: Which way to go.
        spin: 0 or 2.
        sizes: The number of fields (2 for E and B, else 1), lmax and npix.
    """
    tables, tree = jax.tree.flatten(zones)
    return _transform.bind(x, *tables, adjoint=adjoint, spin=spin, sizes=sizes, tree=tree)
