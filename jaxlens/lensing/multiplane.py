"""Multi-plane ray tracing: convergence, shear, rotation and ray positions in one pass."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxlens._arrays import Values, real_dtype, require_good_pixels
from jaxlens.cosmology.background import as_edges
from jaxlens.cosmology.parameters import Cosmology, common_precision
from jaxlens.cosmology.redshift import RedshiftDistribution, as_sources
from jaxlens.geometry.base import Geometry
from jaxlens.geometry.harmonic import scale_modes
from jaxlens.geometry.sightlines import Sightlines, require_sightlines
from jaxlens.lensing.born import lensing_weights, shell_kernels
from jaxlens.lensing.lens_planes import DEFAULT_ORDER, LensPlanes, Tracer, as_order, lens_planes
from jaxlens.lensing.shell_groups import Pass, is_stream, pass_through


class Rays(eqx.Module):
    """The rays that are seen at each pixel, from `raytrace`.

    Each attribute is `(source, *pixels)`, in the basis of the pixel: (theta, phi) on the
    sphere and (x, y) on a patch. For an n(z), each is the mean over a bin's galaxies.
    The Jacobian of the source's position with respect to the image's is::

        [[1 - kappa - gamma1,     omega - gamma2],
         [   -omega - gamma2, 1 - kappa + gamma1]]

    Attributes:
        kappa: The convergence.
        gamma: The shear, g1 + i g2.
        omega: The angle by which images turn, from the first axis towards the second.
        reduced_shear: gamma / (1 - kappa). A bin's is the mean of this ratio, not the
            ratio of its means.
        displacement_rad: From the pixel's centre to the source: south + i east, or x + i y.
    """

    kappa: Any
    gamma: Any
    omega: Any
    reduced_shear: Any
    displacement_rad: Any

    def positions_rad(self, geometry: Geometry) -> tuple[Array, Array]:
        """Where the rays meet the sources: (theta, phi), or on a patch (x, y).

        A patch's origin is the centre of its first pixel, and positions are not wrapped.
        float32 rounds these angles to 0.1 arcsec; `displacement_rad` keeps its digits.
        """
        require_sightlines(geometry)
        return _positions(geometry.as_maps("rays", self.displacement_rad, spin=2), geometry)


def raytrace(
    cosmo: Cosmology,
    delta: Any,
    z_edges: Values,
    sources: RedshiftDistribution | Values,
    geometry: Geometry,
    *,
    order: Any = DEFAULT_ORDER,
    iterations: Any = None,
    allow_missing_matter: bool = False,
) -> Rays:
    """Trace a ray back from each pixel's centre, through every shell, to every source.

    Each shell is a thin lens with the weights of `lensing_weights`. It acts where the
    nearer shells have deflected the ray, on the bundle that they have distorted. The linear
    terms are exactly `born_convergence` and its `shear_from_convergence`: only the change
    of a field along the displacement is interpolated, so nothing is smoothed.

    Modes beyond the band limit, and a shell's mean, add to the convergence but neither
    deflect rays nor move with them. A patch is periodic.

    Args:
        cosmo: The cosmology.
        delta: The overdensities, near to far, of which at most eight are held at a time.
            Either an array `(shell, *pixels)`, with any batch axes after the first; or a
            function from a traced index to a map, such as `stream_lognormal` returns, which
            must answer for every shell of `z_edges`; or, outside `jit`, an iterator over maps
            or a `numpy.memmap`.
        z_edges: The edges of the shells. To batch runs with different numbers of shells,
            pad them with `pad_shells`.
        sources: The redshifts of source planes, or a `RedshiftDistribution`.
        geometry: A `Sphere` with spins 0 and 2, or a `Patch`.
        order: The grid points along each axis that make an interpolated value: 4, 6 or 8.
            With 6, the terms beyond Born are good to 0.3% at the band limit.
        iterations: For the analysis of each shell, as in `map_to_alm`.
        allow_missing_matter: As for `lensing_weights`.

    Example:
        >>> import numpy as np
        >>> from jaxlens.geometry import Patch
        >>> delta = np.random.default_rng(0).normal(size=(2, 8, 8))
        >>> rays = raytrace(Cosmology(), delta, [0.0, 0.5, 1.0], [1.0], Patch((8, 8), 2.0), order=4)
        >>> rays.omega.shape
        (1, 8, 8)
    """
    require_sightlines(geometry)
    lensing = lensing_weights(cosmo, z_edges, sources, allow_missing_matter=allow_missing_matter)
    z, shares, _ = as_sources(sources)
    shares = shares if isinstance(sources, RedshiftDistribution) else None
    weights, beyond = _weigh(cosmo, as_edges("z_edges", z_edges)[0], z, shares, lensing)
    context = _Context(geometry, beyond, len(lensing), as_order(order), iterations)

    def trace(shells: Any) -> Rays:
        return pass_through(_PASS, "delta", shells, weights, context, geometry)

    if not is_stream(delta):
        delta = geometry.as_maps("delta", delta, spin=0)
        for _ in range(delta.ndim - 1 - len(geometry.pixel_shape)):
            require_good_pixels("delta", delta)
            trace = jax.vmap(trace, 1, 1)
    return trace(delta)


class _Context(eqx.Module):
    geometry: Geometry
    #: The galaxies beyond the last shell, as in `_Weights`.
    beyond: Array | None
    sources: int = eqx.field(static=True)
    order: int = eqx.field(static=True)
    iterations: Any = eqx.field(static=True)


class _Weights(NamedTuple):
    planes: LensPlanes
    lensing: Array  # (shell, source)
    #: (shell, 4, bin): a bin's share in the shell, and its mean weights of P, Q and the
    #: shell's own effect. None for source planes.
    galaxies: Array | None


@jax.jit
def _weigh(
    cosmo: Cosmology, z_edges: Array, z: Array, shares: Array | None, lensing: Array
) -> tuple[_Weights, Array | None]:
    cosmo, z_edges, z, shares = common_precision(cosmo, z_edges, z, shares)
    kernels = shell_kernels(cosmo, z_edges, z)
    if shares is None:
        return _Weights(lens_planes(kernels), lensing.T, None), None
    behind = (z[None] > z_edges[:, None]).astype(z.dtype)
    inside = behind - jnp.pad(behind[1:], [(0, 1), (0, 0)])
    # A source on a shell's far edge is in that shell, with the whole of its weight.
    own = jnp.where(z[None] == z_edges[1:, None], kernels.lever[:, None], kernels.own[None])
    nearness = inside / kernels.chi_source[None]
    terms = jnp.stack([inside, -nearness, nearness * jnp.pad(own, [(0, 1), (0, 0)])], 1)
    share = jnp.matmul(inside, shares.T, precision="highest")
    means = jnp.matmul(terms, abs(shares).T[None], precision="highest")
    means /= jnp.where(means[:, :1] > 1e-12, means[:, :1], 1)
    galaxies = jnp.concatenate([share[:, None], means], 1)
    return _Weights(lens_planes(kernels), lensing.T, galaxies[:-1]), galaxies[-1]


def _start(context: _Context, dtype: Any) -> tuple[Tracer, Array, Array | None]:
    """The rays, the sources' sums, and what their reduced shear has in addition to shear."""
    pixels = jnp.arange(math.prod(context.geometry.pixel_shape), dtype=jnp.int32)
    sums, excess = (jnp.zeros((context.sources, n, pixels.size), dtype) for n in (6, 2))
    tracer = Tracer.start(context.geometry, pixels, context.order, dtype)
    return tracer, sums, None if context.beyond is None else excess


def _add(state: Any, delta: Array, weights: _Weights, context: _Context) -> Any:
    (tracer, sums, excess), geometry = state, context.geometry
    modes = geometry.to_harmonic(delta, 0, context.iterations)
    gamma = geometry.from_harmonic(scale_modes(modes[:, None], geometry.shear_factor), 2)
    born = jnp.stack([delta, gamma.real, gamma.imag], 1).reshape(len(delta), 3, -1)
    watch = None if excess is None else _add_excess
    tracer, effects, excess = tracer.cross(
        geometry, modes, born, weights.planes, watch, excess, weights.galaxies
    )
    added = jnp.tensordot(weights.lensing.astype(sums.dtype), effects, (0, 0), precision="highest")
    return tracer, sums + added, excess


def _add_excess(excess: Array, sums: Array, effect: Array, galaxies: Array) -> Array:
    """Add gamma / (1 - kappa) - gamma, for each bin's galaxies in one shell at their mean place."""
    share, p, q, own = galaxies.astype(sums.dtype)[:, :, None, None]

    def seen(part: slice) -> Array:
        return p * sums[None, 0, part] + q * sums[None, 1, part] + own * effect[None, part]

    kappa = jnp.where(share == 0, 0, seen(slice(1)))
    return excess + share * kappa / (1 - kappa) * seen(slice(2, 4))


def _finish(state: Any, context: _Context) -> Rays:
    tracer, sums, excess = state
    if context.beyond is None:
        reduced = sums[:, 2:4] / (1 - sums[:, :1])
    else:
        reduced = sums[:, 2:4] + _add_excess(
            excess, tracer.sums, 0 * tracer.sums[0], context.beyond
        )
    pairs = (jax.lax.complex(x[:, 0], x[:, 1]) for x in (sums[:, 2:4], reduced, sums[:, 4:]))
    gamma, reduced, displacement = pairs
    maps = sums[:, 0], gamma, sums[:, 1], reduced, displacement
    return Rays(*(x.reshape(-1, *context.geometry.pixel_shape) for x in maps))


_PASS = Pass(_start, _add, _finish)


@jax.jit
def _positions(displacement: Array, geometry: Geometry) -> tuple[Array, Array]:
    flat = displacement.reshape(-1, math.prod(geometry.pixel_shape))
    dtype = real_dtype(flat.dtype)
    lines = Sightlines(geometry, jnp.arange(flat.shape[1], dtype=jnp.int32), dtype)
    place = lines.start[None] + jax.vmap(lines.move)(jnp.stack([flat.real, flat.imag], 1))[0]
    row, column = (place[:, i].reshape(displacement.shape) for i in range(2))
    if lines.meridian is None:
        return column * lines.periods_rad[1], row * lines.periods_rad[0]
    return 2 * math.pi * jnp.clip(row, 0, 0.5), 2 * math.pi * (column % 1)
