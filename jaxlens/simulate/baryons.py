"""What feedback from galaxies does to the matter power spectrum."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxlens._arrays import Values, nan_unless
from jaxlens.cosmology.parameters import as_real, require_within
from jaxlens.cosmology.power import as_wavenumbers_and_redshifts


def baryon_suppression(
    k: Values,
    z: Values,
    log10_mass: Values = 14.079,
    ejection: Values = 0.5,
    k_stars: Values = 55.0,
) -> Float[Array, "..."]:
    """The matter power spectrum with baryons, over that without.

    This is the fitting function of Schneider and Teyssier, "A new method to quantify the
    effects of baryons on the matter power spectrum" (arXiv:1510.06034), with their
    fiducial values. For baryonified lognormal shells, multiply `matter_power` by it and
    pass the result as a `PowerTable`.

    Args:
        k: Wavenumbers in h/Mpc.
        z: Redshifts, which broadcast against `k`.
        log10_mass: Of the haloes below which most gas is expelled, in Msun/h; 12 to 16.
        ejection: How far the gas goes, eta_b; 0.01 to 2.
        k_stars: Where stars begin to raise the power, in h/Mpc; 1 or more.

    Example:
        >>> round(float(baryon_suppression(3.0, 0.0)), 2)
        0.8
    """
    k, z, valid = as_wavenumbers_and_redshifts(k, z)
    values = []
    for name, given, low, high in (
        ("log10_mass", log10_mass, 12, 16),
        ("ejection", ejection, 0.01, 2),
        ("k_stars", k_stars, 1, 1e6),
    ):
        values.append(value := as_real(name, given))
        if value.ndim:
            raise ValueError(f"{name} must be one number, but has shape {value.shape}")
        valid &= require_within(name, value, low, high)
    return _suppression(k, z, *values, valid)


@jax.jit
def _suppression(
    k: Array, z: Array, log10_mass: Array, ejection: Array, k_stars: Array, valid: Any
) -> Array:
    depth = (0.105 * log10_mass - 1.27) / (1 + (z / 2.3) ** 2.5)
    k_gas = 0.7 * (1 - depth) ** 4 * ejection**-1.6
    gas = 1 - depth + depth / (1 + (k / k_gas) ** 3)
    return nan_unless(valid, gas * (1 + (k / k_stars) ** 2)).astype(jnp.result_type(k, z))
