"""The spectra of all pairs of fields, from their harmonic coefficients."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex, Float, Int

from jaxlens.geometry.rings import take
from jaxlens.geometry.sphere import Sphere


def group_products(
    modes: Complex[Array, "*batch field modes"],
    index: Int[Array, "group size"],
    amplitude: Float[Array, "group size"],
) -> Float[Array, "*batch field field group"]:
    """Sum amplitude**2 Re(a conj(b)) over each group of modes, for all fields a and b."""

    def one_group(group: tuple[Array, Array]) -> Array:
        chosen = take(modes, group[0], modes.ndim - 1)
        scale = jnp.broadcast_to(group[1].astype(chosen.real.dtype), chosen.shape)
        parts = jnp.concatenate([chosen.real * scale, chosen.imag * scale], axis=-1)
        return jnp.einsum("...am,...bm->...ab", parts, parts, precision="highest")

    # One group at a time stays in the cache.
    return jnp.moveaxis(jax.lax.map(one_group, (index, amplitude)), 0, -1)


@jax.jit
def cross_spectra(
    modes: Complex[Array, "*batch field modes"], geometry: Sphere
) -> Float[Array, "*batch field field nodes"]:
    """C_ell = sum over m of a_lm conj(b_lm) / (2 ell + 1), for ell from 0 to `lmax`."""
    ell, m = jnp.indices((geometry.lmax + 1,) * 2, sparse=True)
    index = jnp.where(m <= ell, m * (2 * geometry.lmax + 1 - m) // 2, 0) + ell
    copies = ((m <= ell) * (1 + (m > 0))).astype(modes.real.dtype)
    return group_products(modes, index, jnp.sqrt(copies / (2 * ell + 1)))
