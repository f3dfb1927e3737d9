"""Harmonic coefficients between healpy's packed layout and s2fft's rectangle."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex

from jaxlens._arrays import (
    Values,
    as_floating,
    complex_dtype,
    is_traced,
    require,
    require_good_pixels,
)
from jaxlens.geometry.base import check_spin


@functools.cache
def import_s2fft() -> Any:
    """Import s2fft without its warning about float32, which concerns recursions that we avoid."""
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        import s2fft.precompute_transforms.spherical
        import s2fft.sampling.reindex
    return s2fft


def alm_to_s2fft(alm: Values, spin: Any = 0) -> Complex[Array, "..."]:
    """Convert coefficients to those that `s2fft.inverse(flm, L, spin)` takes, for L = lmax + 1.

    Args:
        alm: `(..., nalm)` in healpy's packed layout, or `(..., 2, nalm)`, E and B, for spin 2.
        spin: 0 or 2.

    Returns:
        `(..., L, 2 L - 1)`, with order m in column `L - 1 + m`. For spin 2 these are
        -(E + iB), the spin +2 coefficients of g1 + i g2.
    """
    check_spin(spin)
    alm = as_floating("alm", alm)
    count = alm.shape[-1] if alm.ndim else 0
    size = math.isqrt(2 * count)
    require(
        0 < count == size * (size + 1) // 2 and (not spin or alm.shape[-2:-1] == (2,)),
        f"alm has shape {alm.shape}, but spin {spin} needs "
        f"(..., {'2, ' if spin else ''}(lmax + 1)(lmax + 2) / 2)",
    )
    require_good_pixels("alm", alm)
    return unpack(alm, int(spin))


def alm_from_s2fft(flm: Values, spin: Any = 0) -> Complex[Array, "..."]:
    """Invert `alm_to_s2fft`.

    Args:
        flm: `(..., L, 2 L - 1)`, as from `s2fft.forward`: of a real map for spin 0, and of
            g1 + i g2 for spin 2. Traced ones are not checked: spin 0 keeps a map's real part.
        spin: 0 or 2.
    """
    check_spin(spin)
    flm = as_floating("flm", flm)
    require(
        flm.ndim > 1 and flm.shape[-1] == 2 * flm.shape[-2] - 1,
        f"flm has shape {flm.shape}, but must be (..., L, 2 L - 1)",
    )
    require_good_pixels("flm", flm)
    if not spin and not is_traced(flm):
        with jax.ensure_compile_time_eval():
            require(_is_real(flm), "flm is not of a real map: pass spin=2 if it is of shear")
    return pack(flm, int(spin))


@functools.partial(jax.jit, static_argnums=1)
def unpack(alm: Array, spin: int) -> Array:
    """`alm_to_s2fft` without its checks; `(..., 1, nalm)` is a pure E mode."""
    size = math.isqrt(2 * alm.shape[-1])
    spread = functools.partial(import_s2fft().sampling.reindex.flm_hp_to_2d_fast, L=size)
    flm = jax.vmap(spread)(alm.reshape(-1, alm.shape[-1]).astype(complex_dtype(alm.dtype)))
    flm = flm.at[..., size - 1].set(flm[..., size - 1].real).at[:, :spin].set(0)
    flm = flm.reshape(alm.shape[:-1] + flm.shape[1:])
    if not spin:
        return flm
    e, *b = jnp.unstack(flm, axis=-3)
    return -(e + 1j * sum(b))


@functools.partial(jax.jit, static_argnums=1)
def pack(flm: Array, spin: int) -> Array:
    """`alm_from_s2fft` without its checks."""
    real, imag = _parts(flm.at[..., :spin, :].set(0))
    fields = -jnp.stack([real, imag], axis=-3) if spin else real
    collect = functools.partial(import_s2fft().sampling.reindex.flm_2d_to_hp_fast, L=flm.shape[-2])
    alm = jax.vmap(collect)(fields.reshape(-1, *flm.shape[-2:]))
    return alm.reshape(fields.shape[:-2] + alm.shape[1:])


def _parts(flm: Array) -> tuple[Array, Array]:
    """Split coefficients into a + ib, where a and b have the symmetry of real maps."""
    flm = flm.astype(complex_dtype(flm.dtype))
    odd = jnp.broadcast_to((jnp.arange(flm.shape[-1]) - flm.shape[-2]) % 2 == 0, flm.shape)
    mirrored = jnp.where(odd, -1, 1) * flm[..., ::-1].conj()
    return (flm + mirrored) / 2, (flm - mirrored) / 2j


@jax.jit
def _is_real(flm: Array) -> Array:
    real, imag = (abs(part).max((-2, -1)) for part in _parts(flm))
    return imag <= 1e-3 * real
