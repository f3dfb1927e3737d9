"""The recipes' shells: their redshift edges, and their lognormal model."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens.simulate import LognormalModel, lognormal_model

#: The fewest shells of mocks that stand for a real sky. With 12, the nearest bin's spectra
#: are 5% above those of a finer lightcone.
FINE_SHELLS = 32

#: No lognormal field fits a very thin shell. This is a width in redshift over 1 + z.
_THINNEST_REST = 0.1
_WIDER_SHIFTS = (4.0, 16.0)


def shell_edges(count: int, depth: float) -> np.ndarray:
    """Thinner shells nearby keep the spectra of the lowest bin close to Limber's."""
    steps = np.expm1(np.linspace(0, 1, count + 1) ** 1.3 * np.log1p(depth))
    return np.append(steps[:-1], depth)


def edges_through(count: int, depth: float, reach: float) -> tuple[np.ndarray, int]:
    """`shell_edges` with one moved to where N-body runs end, and how many shells they fill."""
    edges = shell_edges(count, depth)
    if reach >= depth:
        return edges, count
    reach = min(reach, depth - _THINNEST_REST * (1 + depth))
    near = 1 + int(np.argmin(abs(edges[1:-1] - reach)))
    edges[near] = reach
    return edges, near


@jax.custom_batching.custom_vmap
def _any_in_batch(flags: Array) -> Array:
    """One answer for all the rows of a `vmap`, which would otherwise run both sides of a branch."""
    return flags.any()


_any_in_batch.def_vmap(lambda _size, _batched, flags: (_any_in_batch(flags), False))


@jax.jit
def shell_model(cosmo: Any, z_edges: Any, geometry: Any, **options: Any) -> LognormalModel:
    """`lognormal_model`, with less skewness in any shell whose spectrum cannot have it.

    That happens at the corners of wide suites, as when baryons are half of the matter. It
    keeps their spectra right, where a NaN would end the job.
    """
    model = lognormal_model(cosmo, z_edges, geometry, **options)

    def retry(model: LognormalModel, wider: Any) -> tuple[LognormalModel, None]:
        missed = jnp.isnan(model.shift)
        again = {**options, "shift": jnp.where(missed, wider, model.shift)}

        def widened() -> LognormalModel:
            new = lognormal_model(cosmo, z_edges, geometry, **again)
            return jax.tree.map(functools.partial(jnp.where, missed.any()), new, model)

        return jax.lax.cond(_any_in_batch(missed), widened, lambda: model), None

    return jax.lax.scan(retry, model, jnp.array(_WIDER_SHIFTS, model.shift.dtype))[0]
