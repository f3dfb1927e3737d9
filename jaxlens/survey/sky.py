"""One pass through a lightcone, which keeps the sums that a mock is linear in."""

import functools
import itertools
import math
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from jaxlens._arrays import (
    Values,
    as_floating,
    nan_unless,
    real_dtype,
    require,
    require_good_pixels,
)
from jaxlens.cosmology import Cosmology, RedshiftDistribution
from jaxlens.cosmology.alignments import as_alignments, nla_factor
from jaxlens.cosmology.background import as_edges
from jaxlens.cosmology.limber import WIDEST_CELL
from jaxlens.cosmology.parameters import as_real, common_precision
from jaxlens.geometry.harmonic import scale_modes
from jaxlens.lensing.born import lensing_weights, shell_kernels
from jaxlens.survey.mock_plan import MockPlan

#: The most shells in memory, and in one transform, at a time.
_SHELLS_AT_ONCE = 8
#: Source planes in each shell, for the terms that involve the sources' own overdensity.
_PLANES = 16
#: The width in redshift that is given to a cell of n(z) that has none.
_THINNEST = 1e-6


class TracedSky(eqx.Module):
    """The sums over shells in eq. 14 of arXiv:2403.02314, from `trace_sky`.

    Each is `(footprint, bin, n)`, for the n pixels of the footprint:
    `plan.footprints.spread` turns it into maps.

    Attributes:
        lensing: The sum of n(z) gamma.
        alignment: The sum of n(z) gamma_IA, for A_IA = 1.
        overdensity: The sum of n(z) delta.
        clustered_lensing: The sum of n(z) delta gamma.
        clustered_alignment: The sum of n(z) delta gamma_IA, for A_IA = 1.
    """

    lensing: Any
    alignment: Any
    overdensity: Any
    clustered_lensing: Any
    clustered_alignment: Any


class _Weights(NamedTuple):
    """What each shell adds to the sums; the shells lie along the first axis.

    The shear behind some shells is A - B / chi, for two running sums A and B.
    """

    running: Array  # (shell, 2): to A and B
    seen: Array  # (shell, 3, bin): of A, B and the shell's own shear, for the galaxies in it
    lensing: Array  # (shell, bin)
    alignment: Array  # (shell, bin)


def trace_sky(
    key: Array,
    cosmo: Cosmology,
    shells: Any,
    z_edges: Values,
    plan: MockPlan,
    *,
    eta_IA: Values = 0.0,
    dz: Values = 0.0,
) -> TracedSky:
    """Do the costly half of `mock_shear`, which describes the arguments, for `observe_sky`.

    The key only chooses among the plan's realisations of n(z).
    """
    z_edges, _ = as_edges("z_edges", z_edges)
    _, eta_IA, valid = as_alignments(1.0, eta_IA)
    dz = as_real("dz", dz)
    nz = _draw_redshifts(key, plan.nz)
    lensing = lensing_weights(
        cosmo, z_edges, nz.shift(dz), allow_missing_matter=plan.allow_missing_matter
    )
    weights = _weigh(cosmo, z_edges, nz, dz, eta_IA, lensing, valid)
    if callable(shells):
        shell = jax.eval_shape(shells, np.int32(0))
        _as_shells(jax.ShapeDtypeStruct((1, *shell.shape), shell.dtype), plan)
        if isinstance(shells, Sized):
            _require_count(len(shells), weights)
        stream = shells if isinstance(shells, Partial | eqx.Module) else Partial(shells)
    elif isinstance(shells, Iterator | np.memmap):
        return _trace_on_host(iter(shells), weights, plan)
    else:
        delta = _as_shells(shells, plan)
        _require_count(len(delta), weights)
        stream = Partial(_pick, delta)
    return _trace(stream, weights, plan)


def pad_shells(delta: Values, z_edges: Values, count: Any) -> tuple[Array, Array]:
    """Lengthen a lightcone to `count` shells with empty ones of zero width, which weigh nothing.

    Returns:
        The shells and their edges. Padded runs stack into a batch for `jax.vmap`.
    """
    delta, (z_edges, _) = as_floating("delta", delta), as_edges("z_edges", z_edges)
    if delta.shape[:1] != (z_edges.size - 1,) or count < len(delta):
        raise ValueError(
            f"delta of shape {delta.shape} must hold the {z_edges.size - 1} shells that z_edges "
            f"bounds, and count = {count} must be no fewer"
        )
    padding = [(0, count - len(delta))] + [(0, 0)] * (delta.ndim - 1)
    return jnp.pad(delta, padding), jnp.pad(z_edges, padding[0], mode="edge")


def _pick(delta: Array, index: Array) -> Array:
    return delta[index]


def _as_shells(shells: Any, plan: MockPlan) -> Any:
    if not isinstance(shells, jax.ShapeDtypeStruct):
        shells = plan.geometry.as_maps("shells", shells, spin=0)
        require_good_pixels("shells", shells)
    if shells.shape[1:] != plan.geometry.pixel_shape or shells.dtype.kind != "f":
        raise ValueError(
            f"each of shells must be one real map of shape {plan.geometry.pixel_shape}, "
            f"not {shells.dtype} of shape {shells.shape[1:]}: map over batches with jax.vmap"
        )
    return shells


def _require_count(count: int, weights: _Weights) -> None:
    expected = len(weights.running)
    require(count == expected, f"shells holds {count} maps, but z_edges bounds {expected} shells")


@jax.jit
def _draw_redshifts(key: Array, realisations: RedshiftDistribution) -> RedshiftDistribution:
    index = jax.random.randint(key, (), 0, len(realisations.z)) if len(realisations.z) > 1 else 0
    return jax.tree.map(lambda leaf: leaf[index], realisations)


@jax.jit
def _weigh(
    cosmo: Cosmology,
    z_edges: Array,
    nz: RedshiftDistribution,
    dz: Array,
    eta_IA: Any,
    lensing: Array,
    valid: Any,
) -> _Weights:
    cosmo, z_edges, nz, dz, eta_IA = common_precision(cosmo, z_edges, nz, dz, eta_IA)
    steps = jnp.linspace(0, 1, _PLANES + 1, dtype=z_edges.dtype)
    bounds = z_edges[:-1, None] + jnp.outer(jnp.diff(z_edges), steps)
    z = (bounds[:, 1:] + bounds[:, :-1]) / 2

    is_plane = nz.cells[1] - nz.cells[0] > WIDEST_CELL * (1 + nz.z)
    cells = jnp.where(is_plane[None], nz.z[None], nz.cells)

    def galaxies(weights: Array, shift: Array) -> Array:
        low, high = cells[:, None, None] + shift
        below = jnp.clip((bounds[..., None] - low) / jnp.maximum(high - low, _THINNEST), 0, 1)
        return jnp.matmul(jnp.diff(below, axis=1), weights, precision="highest")

    mass = jax.vmap(galaxies)(nz.weights, jnp.broadcast_to(dz, len(nz.weights)))
    total, lever, chi_far, own, chi = shell_kernels(cosmo, z_edges, z.ravel())
    factors = [jnp.ones_like(chi), -1 / chi, own / chi, nla_factor(cosmo, z.ravel(), eta_IA)]
    sums = jnp.einsum(
        "bsp,fsp->sfb", mass, jnp.stack(factors).reshape(-1, *z.shape), precision="highest"
    )
    # Whatever lensing_weights found wrong spoils every sum.
    sums = nan_unless(valid & jnp.isfinite(lensing).all(), sums)
    running = jnp.stack([total, total * chi_far - lever], 1)
    return _Weights(running, sums[:, :3], nan_unless(valid, lensing.T), sums[:, 3])


def _chunks(weights: _Weights) -> _Weights:
    """Split the shells into equal groups, padding the last with shells of no weight."""
    count = len(weights.running)
    groups = math.ceil(count / _SHELLS_AT_ONCE)
    size = math.ceil(count / groups)

    def split(x: Array) -> Array:
        padding = [(0, groups * size - count)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(groups, size, *x.shape[1:])

    return jax.tree.map(split, weights)


def _empty(plan: MockPlan, dtype: Any) -> tuple[Array, TracedSky]:
    """The running sums and the sky, with g1 and g2 along an axis of their own."""

    def zeros(*shape: int) -> Array:
        return jnp.zeros(shape + plan.footprints.pixels.shape, dtype)

    return zeros(2, 2), TracedSky(*(zeros(plan.bins, parts) for parts in (2, 2, 1, 2, 2)))


def _add(state: Any, delta: Array, weights: _Weights, plan: MockPlan) -> tuple[Array, TracedSky]:
    """Add a group of shells to the running sums and to the sky."""
    (running, sky), geometry = state, plan.geometry
    factor = geometry.shear_factor
    factor = factor if plan.window is None else factor * geometry.per_mode(plan.window)
    modes = geometry.to_harmonic(delta[:, None], 0, plan.iterations)
    gamma = plan.footprints.gather(geometry.from_harmonic(scale_modes(modes, factor), 2))
    gamma = jnp.stack([gamma.real, gamma.imag], 1)
    delta = plan.footprints.gather(delta)[:, None]

    def total(weight: Any, maps: Array) -> Array:
        weight, maps = weight.astype(running.dtype), maps.astype(running.dtype)
        return jnp.tensordot(weight, maps, (0, 0), precision="highest")

    nearer = np.triu(np.ones((len(delta),) * 2, np.float32), 1)
    ahead = running[None] + total(nearer[..., None] * weights.running[:, None], gamma)
    shear = delta[:, None] * jnp.concatenate([ahead, gamma[:, None]], 1)
    added = TracedSky(
        lensing=total(weights.lensing, gamma),
        alignment=total(weights.alignment, gamma),
        overdensity=total(weights.seen[:, 0], delta),
        clustered_lensing=total(*(jax.lax.collapse(x, 0, 2) for x in (weights.seen, shear))),
        clustered_alignment=total(weights.alignment, shear[:, 2]),
    )
    return running + total(weights.running, gamma), jax.tree.map(jnp.add, sky, added)


@jax.jit
def _finish(sky: TracedSky) -> TracedSky:
    def join(x: Array) -> Array:
        return (x[:, 0] if x.shape[1] == 1 else jax.lax.complex(x[:, 0], x[:, 1])).swapaxes(0, 1)

    return jax.tree.map(join, sky)


@jax.jit
def _trace(stream: Any, weights: _Weights, plan: MockPlan) -> TracedSky:
    chunks = _chunks(weights)
    shape = chunks.running.shape[:2]
    indices = np.minimum(np.arange(math.prod(shape), dtype=np.int32), len(weights.running) - 1)

    # A gradient then keeps the two running sums of each group, and none of its maps.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(state: Any, group: Any) -> tuple[Any, None]:
        return _add(state, jax.vmap(stream)(group[0]), group[1], plan), None

    start = _empty(plan, real_dtype(jax.eval_shape(stream, indices[0]).dtype))
    return _finish(jax.lax.scan(step, start, (indices.reshape(shape), chunks))[0][1])


_add_in_place = jax.jit(_add, donate_argnums=0)


def _trace_on_host(shells: Iterator[Any], weights: _Weights, plan: MockPlan) -> TracedSky:
    chunks, state, count = _chunks(weights), None, 0
    groups, size = chunks.running.shape[:2]
    for group in range(groups):
        # Each is copied as it comes, since a reader may reuse its buffer.
        maps = [jnp.array(_as_shells(x[None], plan)) for x in itertools.islice(shells, size)]
        count += len(maps)
        if not maps:
            break
        delta = jnp.concatenate(maps + maps[-1:] * (size - len(maps)))
        state = state or _empty(plan, delta.dtype)
        state = _add_in_place(state, delta, _Weights(*(x[group] for x in chunks)), plan)
    _require_count(count + sum(1 for _ in shells), weights)
    assert state is not None
    return _finish(state[1])
