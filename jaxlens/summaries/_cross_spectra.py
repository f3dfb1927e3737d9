"""The spectra of all pairs of fields, from their harmonic coefficients."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex, Float

from jaxlens.geometry.sphere import Sphere


@jax.jit
def cross_spectra(
    modes: Complex[Array, "*batch field modes"], geometry: Sphere
) -> Float[Array, "*batch field field nodes"]:
    """C_ell = sum over m of a_lm conj(b_lm) / (2 ell + 1), for ell from 0 to `lmax`."""
    lmax = geometry.lmax
    flat = modes.reshape(-1, *modes.shape[-2:])
    ell = jnp.arange(lmax + 1).reshape(1, 1, -1)

    def add_order(total: Array, m: Array) -> tuple[Array, None]:
        # An order's degrees are contiguous, and those before ell = m belong to other orders.
        row = jax.lax.dynamic_slice_in_dim(flat, m * (2 * lmax + 1 - m) // 2, lmax + 1, axis=2)
        re, im = jnp.where(ell >= m, row.real, 0), jnp.where(ell >= m, row.imag, 0)
        products = re[:, :, None] * re[:, None] + im[:, :, None] * im[:, None]
        return total + jnp.where(m > 0, 2, 1) * products, None

    total = jnp.zeros((*flat.shape[:2], flat.shape[1], lmax + 1), flat.real.dtype)
    total, _ = jax.lax.scan(add_order, total, jnp.arange(lmax + 1))
    return (total / (2 * ell[None] + 1)).reshape(modes.shape[:-1] + total.shape[-2:])
