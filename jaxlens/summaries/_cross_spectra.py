"""The spectra of all pairs of fields, from their harmonic coefficients."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex, Float, Int

from jaxlens.geometry.sphere import Sphere


def group_products(
    modes: Complex[Array, "*batch field modes"],
    index: Int[Array, "group size"],
    amplitude: Float[Array, "group size"],
) -> Float[Array, "*batch field field group"]:
    """Sum amplitude**2 Re(a conj(b)) over each group of modes, for all fields a and b."""
    flat = modes.reshape(-1, *modes.shape[-2:])

    def products(fields: Array) -> Array:
        # With the fields last, a mode is one row to gather.
        rows = jnp.take(jnp.concatenate([fields.real, fields.imag]).T, index, axis=0, mode="clip")
        rows = (rows * amplitude[..., None].astype(rows.dtype)).reshape(len(index), -1, len(fields))
        return jnp.einsum("gma,gmb->abg", rows, rows, precision="highest")

    return jax.vmap(products)(flat).reshape(*modes.shape[:-1], modes.shape[-2], len(index))


@jax.jit
def cross_spectra(
    modes: Complex[Array, "*batch field modes"], geometry: Sphere
) -> Float[Array, "*batch field field nodes"]:
    """C_ell = sum over m of a_lm conj(b_lm) / (2 ell + 1), for ell from 0 to `lmax`."""
    ell, m = jnp.indices((geometry.lmax + 1,) * 2, sparse=True)
    index = jnp.where(m <= ell, m * (2 * geometry.lmax + 1 - m) // 2, 0) + ell
    copies = ((m <= ell) * (1 + (m > 0))).astype(modes.real.dtype)
    return group_products(modes, index, jnp.sqrt(copies / (2 * ell + 1)))
