"""Exact rotation of harmonic coefficients, and so of band-limited maps."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Inexact, Int

from jaxlens._arrays import (
    Values,
    as_floating,
    complex_dtype,
    real_dtype,
    require,
    require_good_pixels,
)
from jaxlens.geometry.base import Geometry, require_spin
from jaxlens.geometry.frames import as_rotation
from jaxlens.geometry.rings import take
from jaxlens.geometry.spherical import Spherical
from jaxlens.geometry.wigner import quarter_turns

#: The degrees are tabulated in at most this many runs, each padded to its highest.
_RUNS = 8
_HIGHEST_DEGREE = 2048


class RotationPlan(eqx.Module):
    """One rotation of the sky, for `rotate_alm` and `rotate_maps`.

    Any rotation is three turns about the pole with two fixed quarter turns between them.
    The tables are those of the quarter turn, and take 1.6 lmax^3 bytes in float32.

    Args:
        sky: A `Sphere` or a `GridSphere`, which sets the band limit and the precision.
        rotation: Two frames, as in `("galactic", "equatorial")`, from the first to the
            second; or a 3 x 3 matrix R, which moves what is in direction v to `R @ v`.
        memory_gb: Refuse to build larger tables than this.

    Example:
        >>> from jaxlens.geometry import Sphere
        >>> plan = RotationPlan(Sphere(1, spins=()), np.diag([1, -1, -1]))
        >>> round(float(rotate_alm([0, 1, 0, 0, 0, 0], plan)[1].real), 5)
        -1.0
    """

    sky: Spherical
    phases: Complex[Array, "3 nalm"] = eqx.field(repr=False)
    #: For each run, Wigner's d at a right angle: `(ell, parity of n, m, n // 2)`.
    tables: tuple[Float[Array, "..."], ...] = eqx.field(repr=False)
    #: For each run, the packed place of each `(ell, parity of n, n // 2)`.
    places: tuple[Int[Array, "..."], ...] = eqx.field(repr=False)
    #: Where the real and the imaginary part of each mode lie among the runs' products.
    results: Int[Array, "2 nalm"] = eqx.field(repr=False)

    def __init__(self, sky: Geometry, rotation: Any, *, memory_gb: float | int = 3.8) -> None:
        if not isinstance(sky, Spherical):
            raise ValueError("sky must be a Sphere or a GridSphere; a Patch has apply_symmetry")
        lmax, phases = sky.lmax, _phases(rotation, sky)
        runs = np.array_split(np.arange(lmax + 1), min(_RUNS, 1 + lmax // 32))
        sizes = [2 * (int(run[-1]) // 2 + 1) for run in runs]
        numbers = sum(run.size * size**2 for run, size in zip(runs, sizes, strict=True))
        gigabytes = numbers * sky.dtype.itemsize / 1e9
        require(
            gigabytes <= memory_gb and lmax <= _HIGHEST_DEGREE,
            f"{lmax=} needs {gigabytes:.3g} GB of tables, but the limits are {memory_gb=} and "
            f"lmax={_HIGHEST_DEGREE}: lower lmax, or use regrid_maps",
        )
        tables, places, results, start = [], [], np.zeros((2, sky.degree.size), np.int32), 0
        for run, size in zip(runs, sizes, strict=True):
            ell, m = np.broadcast_arrays(run[:, None], np.arange(size))
            exists = m <= ell
            place = (m * (2 * lmax + 1 - m) // 2 + ell) * exists
            # The negative orders cancel the imaginary parts where ell + m + n is even,
            # and the real parts where it is odd.
            for part, result in enumerate(results):
                row = 2 * (ell - run[0]) + (ell + m + part) % 2
                result[place[exists]] = start + (row * size + m)[exists]
            start += 2 * ell.size
            places.append(jax.device_put(np.int32(place.reshape(run.size, -1, 2).swapaxes(1, 2))))
            tables.append(jax.device_put(_table(run, size, sky.dtype)))
        self.sky, self.tables, self.places = sky, tuple(tables), tuple(places)
        self.phases, self.results = phases, jax.device_put(results)

    def with_rotation(self, rotation: Any) -> "RotationPlan":
        """The plan of another rotation, which shares this one's tables."""
        return eqx.tree_at(lambda plan: plan.phases, self, _phases(rotation, self.sky))


def rotate_alm(alm: Values, plan: RotationPlan) -> Complex[Array, "..."]:
    """Rotate the coefficients `(..., nalm)` of real fields; E and B rotate as scalars do."""
    alm = as_floating("alm", alm)
    require(
        alm.shape[-1:] == plan.sky.degree.shape,
        f"alm has shape {alm.shape}, but lmax = {plan.sky.lmax} has {plan.sky.degree.size} modes",
    )
    require_good_pixels("alm", alm)
    return _rotate_alm(alm, plan)


def rotate_maps(
    maps: Values, plan: RotationPlan, iterations: Any = None, *, spin: Any = None
) -> Inexact[Array, "..."]:
    """Rotate band-limited maps of the whole sky, through their harmonic coefficients.

    Nothing below `lmax` is smoothed, and everything above it is lost. So a mask's edge
    rings and pixel noise loses variance: rotate survey maps with `regrid_maps`.

    Args:
        maps: Real maps are scalars. Complex ones are shear, in the (theta, phi) basis
            of the old frame before and of the new one after.
        plan: The sky and the rotation.
        iterations: As in `map_to_alm`.
        spin: Must be 2 for complex maps, to confirm that they are shear.
    """
    maps = plan.sky.as_maps("maps", maps)
    require_spin(maps, spin)
    require_good_pixels("maps", maps)
    return _rotate_maps(maps, plan, iterations)


@functools.partial(jax.jit, static_argnums=2)
def _rotate_maps(maps: Array, plan: RotationPlan, iterations: Any) -> Array:
    spin = 2 * jnp.iscomplexobj(maps)
    alm = plan.sky.to_harmonic(maps, spin, iterations)
    return plan.sky.from_harmonic(_rotate_alm(alm, plan), spin)


@jax.jit
def _rotate_alm(alm: Array, plan: RotationPlan) -> Array:
    def turn(modes: Array, phase: Array) -> tuple[Array, None]:
        columns = jnp.concatenate([modes.real, modes.imag], axis=1)
        products = [
            jax.lax.collapse(jnp.matmul(table, take(columns, place, 0), precision="highest"), 0, 3)
            for table, place in zip(plan.tables, plan.places, strict=True)
        ]
        real, imag = jnp.split(jnp.concatenate(products), 2, axis=1)
        modes = jax.lax.complex(take(real, plan.results[0], 0), take(imag, plan.results[1], 0))
        return modes * phase[:, None], None

    modes = alm.reshape(-1, alm.shape[-1]).T.astype(plan.phases.dtype) * plan.phases[0, :, None]
    modes, _ = jax.lax.scan(turn, modes, plan.phases[1:])
    precision = min(real_dtype(alm.dtype), plan.sky.dtype)
    return modes.T.reshape(alm.shape).astype(complex_dtype(precision))


def _phases(rotation: Any, sky: Spherical) -> Array:
    """The three turns about the pole, in the order in which they act."""
    # Unlike a matrix, a quaternion gives Euler's angles with no special case at the poles.
    x, y, z, w = as_rotation(rotation).as_quat()
    mean, half_difference = np.arctan2(z, w) + np.pi / 2, np.arctan2(-x, y)
    tilt = 2 * np.arctan2(np.hypot(x, y), np.hypot(z, w))
    angles = [mean - half_difference, tilt - np.pi, mean + half_difference]
    phases = np.exp(-1j * np.outer(angles, np.triu_indices(sky.lmax + 1)[0]))
    return jax.device_put(phases.astype(complex_dtype(sky.dtype)))


def _table(run: np.ndarray, size: int, dtype: np.dtype) -> np.ndarray:
    """A run's quarter turns, with each n > 0 counted twice, once for -n."""
    table = np.empty((run.size, 2, size, size // 2), dtype)
    for start in range(0, run.size, 16):
        part = quarter_turns(run[start : start + 16], size)
        part[..., 1:] *= 2
        table[start : start + 16] = np.moveaxis(part.reshape(len(part), size, -1, 2), 3, 1)
    return table
