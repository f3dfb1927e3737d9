"""Rays through lens planes: each shell's fields at the displaced rays, and the recurrence.

A ray is six small numbers: kappa, omega, gamma1, gamma2, which are the identity minus its
Jacobian, and the two components of its displacement. All are in the basis of the pixel at
which it is seen. A shell adds to them its `effect` times its lensing weight. Behind some
shells they are therefore P - Q / chi, for two running sums P and Q.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import real_dtype, require
from jaxlens.geometry.base import Geometry
from jaxlens.geometry.double_fourier import both_signs, double_fourier
from jaxlens.geometry.harmonic import scale_modes
from jaxlens.geometry.patch import Patch
from jaxlens.geometry.sightlines import Sightlines
from jaxlens.geometry.sphere import Sphere
from jaxlens.geometry.splines import SplineGrid
from jaxlens.lensing.born import ShellKernels

#: Quintic splines.
DEFAULT_ORDER = 6


def as_order(order: Any) -> int:
    """Check the order of interpolation. Bilinear would lose several per cent of the power."""
    known = isinstance(order, int | np.integer) and order in (4, 6, 8)
    require(known, f"order must be 4, 6 or 8, not {order!r}")
    return int(order)


class LensPlanes(NamedTuple):
    """Each shell as a thin lens, at the centroid of its lensing kernel.

    Attributes:
        running: `(shell, 2)`, its weight in P and in Q.
        nearness: 1 / chi of the plane.
    """

    running: Array
    nearness: Array


def lens_planes(kernels: ShellKernels) -> LensPlanes:
    """Place the planes. One of no width lies at its edge."""
    total, lever, chi_far = kernels[:3]
    chi = chi_far - lever / jnp.where(total > 1e-15, total, 1)
    return LensPlanes(
        jnp.stack([total, total * chi_far - lever], 1), 1 / jnp.where(chi > 0, chi, 1)
    )


class Tracer(eqx.Module):
    """The rays that are seen at some flat pixel indices, and their running sums."""

    lines: Sightlines
    sums: Float[Array, "2 6 ray"]
    order: int = eqx.field(static=True)

    @classmethod
    def start(cls, geometry: Geometry, pixels: Array, order: int, dtype: Any) -> "Tracer":
        """The rays at the observer."""
        return cls(
            Sightlines(geometry, pixels, dtype), jnp.zeros((2, 6, pixels.size), dtype), order
        )

    def cross(
        self,
        geometry: Geometry,
        modes: Array,
        born: Float[Array, "shell 3 ray"],
        planes: LensPlanes,
        watch: Callable[..., Any] | None = None,
        seen: Any = None,
        sources: Any = None,
    ) -> tuple["Tracer", Float[Array, "shell 6 ray"], Any]:
        """Take the rays through a group of shells.

        Args:
            geometry: Where the shells live.
            modes: Their harmonic coefficients, `(shell, modes)`.
            born: Their overdensity and its two components of shear, at the rays' pixels.
            planes: Their weights and places.
            watch: Called at each shell with `seen`, the sums in front of the shell, its
                effect and its row of `sources`. It returns the next `seen`.
            seen: Any tree.
            sources: Any tree of arrays with the shells along their first axis.

        Returns:
            The rays behind the shells, each shell's effect, and `seen`.
        """

        @jax.checkpoint
        def step(state: Any, shell: Any) -> tuple[Any, Array]:
            (sums, seen), (series, born, plane, sources) = state, shell
            grid = _grid(series, geometry, self.order)
            effect = _effect(grid, self.lines, sums[0] - plane.nearness * sums[1], born)
            seen = seen if watch is None else watch(seen, sums, effect, sources)
            return (sums + plane.running[:, None, None] * effect[None], seen), effect

        planes = jax.tree.map(lambda x: x.astype(self.sums.dtype), planes)
        shells = _series(modes, geometry), born, planes, sources
        (sums, seen), effects = jax.lax.scan(step, (self.sums, seen), shells)
        return Tracer(self.lines, sums, self.order), effects, seen


def _series(modes: Array, geometry: Geometry) -> Array:
    """What `_grid` needs of each shell. On the sphere, a group shares the cost."""
    if not isinstance(geometry, Sphere):
        return modes
    ell = geometry.ell
    factors = jnp.sign(ell), -2 * jnp.sign(ell) / jnp.maximum(ell * (ell + 1), 1)
    both = jnp.stack([scale_modes(modes, factor) for factor in factors], 1)
    series = double_fourier(jax.lax.collapse(both, 0, 2), geometry.lmax)
    series = series.reshape(len(modes), 4, *series.shape[2:])
    return jnp.concatenate([series[:, :1], series[:, 2:]], 1)


def _grid(series: Array, geometry: Geometry, order: int) -> SplineGrid:
    """One shell's overdensity, two components of shear and two of deflection."""
    if isinstance(geometry, Patch):
        return SplineGrid(_flat_fields(series, geometry), order, half=False)
    return SplineGrid(_curved_fields(series), order, half=True)


def _curved_fields(series: Array) -> Array:
    # The shear needs only derivatives along theta, given Poisson's equation.
    delta, potential, east = (both_signs(x, s) for x, s in zip(series, (0, 0, 1), strict=True))
    k = jnp.arange(1 - len(delta), len(delta), dtype=real_dtype(series.dtype))[None]
    return jnp.stack([delta, -(k**2) * potential - delta, 1j * k * east, 1j * k * potential, east])


def _flat_fields(series: Array, geometry: Patch) -> Array:
    dtype = real_dtype(series.dtype)
    (ny, nx), (dy, dx) = geometry.shape, geometry.sides_arcmin
    m, k = np.arange(nx // 2 + 1)[:, None], np.arange(-(ny // 2), ny // 2 + 1)[None]
    delta = series.reshape(ny, -1)[k[0] % ny].T / math.sqrt(geometry.pixel_area_sr * ny * nx)
    # A wave at the Nyquist frequency is shared between the two signs.
    delta *= jnp.where(2 * m == nx, 0.5, 1) * jnp.where(2 * abs(k) == ny, 0.5, 1)
    x, y = jnp.asarray(21600 * m / (nx * dx), dtype), jnp.asarray(21600 * k / (ny * dy), dtype)
    delta = jnp.where(x**2 + y**2 > 0, delta, 0)
    half = delta / jnp.where(x**2 + y**2 > 0, x**2 + y**2, 1)
    return jnp.stack(
        [delta, (x**2 - y**2) * half, 2 * x * y * half, -2j * x * half, -2j * y * half]
    )


def _effect(grid: SplineGrid, lines: Sightlines, rays: Array, born: Array) -> Array:
    """What a shell of unit weight adds to rays that reach it in the given state."""
    kappa, omega, gamma1, gamma2 = rays[:4]
    step, turn = lines.move(rays[4:])
    moved = grid(lines.start, step).astype(rays.dtype)
    delta, shear, deflection = moved[0], (moved[1], moved[2]), (moved[3], moved[4])
    if turn is not None:
        shear, deflection = _turned(_turned(shear, turn), turn), _turned(deflection, turn)
    # Only the change along the displacement is interpolated, so the Born term stays exact.
    k, g1, g2 = born + (jnp.stack([delta, *shear]) - grid(lines.start, fields=3).astype(rays.dtype))
    return jnp.stack(
        [
            k - (k * kappa + g1 * gamma1 + g2 * gamma2),
            g1 * gamma2 - g2 * gamma1 - k * omega,
            g1 - (g1 * kappa + g2 * omega + k * gamma1),
            g2 - (g2 * kappa - g1 * omega + k * gamma2),
            -deflection[0],
            -deflection[1],
        ]
    )


def _turned(pair: tuple[Array, Array], turn: Array) -> tuple[Array, Array]:
    return pair[0] * turn[0] - pair[1] * turn[1], pair[0] * turn[1] + pair[1] * turn[0]
