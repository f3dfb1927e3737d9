"""One pass through a lightcone, which keeps the sums that a mock is linear in."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values, as_floating, nan_unless
from jaxlens.cosmology import Cosmology, RedshiftDistribution
from jaxlens.cosmology.alignments import as_alignments, nla_factor
from jaxlens.cosmology.background import as_edges
from jaxlens.cosmology.limber import WIDEST_CELL
from jaxlens.cosmology.parameters import as_real, common_precision
from jaxlens.geometry.harmonic import scale_modes
from jaxlens.lensing.born import lensing_weights, shell_kernels, weighted_sum
from jaxlens.lensing.lens_planes import DEFAULT_ORDER, LensPlanes, Tracer, lens_planes
from jaxlens.lensing.shell_groups import Pass, keep, pass_through
from jaxlens.survey.mock_plan import MockPlan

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

    planes: LensPlanes  # its `running`, (shell, 2), is to A and B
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
    return pass_through(_PASS, "shells", shells, weights, plan, plan.geometry)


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
    kernels = shell_kernels(cosmo, z_edges, z.ravel())
    own, chi = kernels.own, kernels.chi_source
    factors = [jnp.ones_like(chi), -1 / chi, own / chi, nla_factor(cosmo, z.ravel(), eta_IA)]
    sums = jnp.einsum(
        "bsp,fsp->sfb", mass, jnp.stack(factors).reshape(-1, *z.shape), precision="highest"
    )
    # Whatever lensing_weights found wrong spoils every sum.
    sums = nan_unless(valid & jnp.isfinite(lensing).all(), sums)
    return _Weights(lens_planes(kernels), sums[:, :3], nan_unless(valid, lensing.T), sums[:, 3])


class _Component(NamedTuple):
    """The sums of g1, or of g2, over the plan's cover."""

    running: Array  # (2, pixel): A and B
    lensing: Array  # (bin, pixel), as are the rest
    alignment: Array
    clustered_lensing: Array
    clustered_alignment: Array


def _empty(plan: MockPlan, dtype: Any) -> tuple[Array, list[_Component], Tracer | None]:
    """The sources' overdensity, the sums of both components, and any rays."""
    pixels, tracer = plan.cover.pixels, None
    running, sums = (jnp.zeros((rows, pixels.size), dtype) for rows in (2, plan.bins))
    if plan.multiplane:
        tracer = Tracer.start(plan.geometry, pixels, DEFAULT_ORDER, dtype)
    return sums, [_Component(running, *[sums] * 4)] * 2, tracer


def _add(state: Any, delta: Array, weights: _Weights, plan: MockPlan) -> Any:
    """Add a group of shells to the sums."""
    (overdensity, components, tracer), geometry = state, plan.geometry

    def gather(maps: Array) -> Array:
        return plan.cover.gather(maps).astype(overdensity.dtype)

    modes = geometry.to_harmonic(delta[:, None], 0, plan.iterations)
    modes = modes if plan.window is None else scale_modes(modes, geometry.per_mode(plan.window))
    shear = geometry.from_harmonic(scale_modes(modes, geometry.shear_factor), 2)
    lensed = gamma = [keep(gather(part)) for part in (shear.real, shear.imag)]
    if tracer is not None:
        # The lenses' convergence has the band limit and the window of their shear.
        born = jnp.stack([gather(geometry.from_harmonic(modes)), *gamma], 1)
        tracer, effects, _ = tracer.cross(geometry, modes[:, 0], born, weights.planes)
        lensed = [effects[:, 2], effects[:, 3]]
    delta = gather(delta)
    sources = [_total(weights.seen[:, i], delta) for i in (0, 1)]
    components = [
        _add_component(*parts, delta, sources, weights)
        for parts in zip(components, gamma, lensed, strict=True)
    ]
    return overdensity + sources[0], components, tracer


def _add_component(
    sums: _Component,
    gamma: Array,
    lensed: Array,
    delta: Array,
    sources: list[Array],
    weights: _Weights,
) -> _Component:
    """No map is broadcast here: on a CPU, the sum in its gradient would cost more than the rest."""
    nearer = np.triu(np.ones((len(delta),) * 2, np.float32), 1)
    clustered = _total(weights.seen[:, 2], delta * lensed)
    for i, earlier in enumerate(jnp.unstack(sums.running)):
        within_group = _total(weights.planes.running[:, i, None] * nearer, lensed)
        clustered += _total(weights.seen[:, i], delta * within_group)
        clustered += sources[i] * jnp.stack([earlier] * len(clustered))
    added = _Component(
        running=_total(weights.planes.running, lensed),
        lensing=_total(weights.lensing, lensed),
        alignment=_total(weights.alignment, gamma),
        clustered_lensing=clustered,
        clustered_alignment=_total(weights.alignment, delta * gamma),
    )
    return jax.tree.map(jnp.add, sums, added)


def _total(weights: Array, maps: Array) -> Array:
    return weighted_sum(weights.T, maps)


def _finish(state: Any, plan: MockPlan) -> TracedSky:
    overdensity, components, _ = state
    shear = jax.tree.map(jax.lax.complex, *components)._asdict()
    del shear["running"]
    return jax.tree.map(plan.cover.cut, TracedSky(overdensity=overdensity, **shear))


_PASS = Pass(_empty, _add, _finish)
