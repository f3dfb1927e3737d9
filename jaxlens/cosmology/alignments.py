"""The amplitude of intrinsic alignments in the non-linear alignment (NLA) model."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxlens._arrays import Values, nan_unless
from jaxlens.cosmology.background import as_redshifts, growth
from jaxlens.cosmology.parameters import (
    Cosmology,
    as_real,
    check_cosmology,
    common_precision,
    require_within,
)

#: C1 = 5e-14 / (h^2 Msun / Mpc^3) times the critical density.
_C1_RHO_CRIT = 0.01388
_PIVOT_REDSHIFT = 0.62


def alignment_amplitude(
    cosmo: Cosmology, z: Values, A_IA: Values = 1.0, eta_IA: Values = 0.0
) -> Float[Array, "..."]:
    """kappa_IA / delta: the convergence that aligned galaxies mimic, per unit overdensity.

    This is -A_IA C1 rho_crit Omega_m / D(z) ((1 + z) / 1.62)^eta_IA, with
    C1 rho_crit = 0.01388 and the growth factor of wCDM, which is 1 today: eq. 12
    of "Dark Energy Survey Year 3 results: likelihood-free, simulation-based wCDM
    inference" (arXiv:2403.02314).

    Args:
        cosmo: The cosmology.
        z: The redshifts of the galaxies; the result has their shape.
        A_IA: One amplitude, from -100 to 100. A positive one aligns galaxies
            radially with overdensities, against lensing.
        eta_IA: One exponent of its evolution, from -20 to 20.

    Example:
        >>> round(float(alignment_amplitude(Cosmology(Omega_m=0.3), 0.0)), 6)
        -0.004164
    """
    z, valid = as_redshifts("z", z)
    A_IA, eta_IA, valid_alignments = as_alignments(A_IA, eta_IA)
    valid &= valid_alignments & check_cosmology(cosmo)
    return _alignment_amplitude(cosmo, z, A_IA, eta_IA, valid)


def as_alignments(A_IA: Values, eta_IA: Values) -> tuple[Any, Any, Any]:
    """Convert the two parameters of the model, and say whether they are valid."""
    values, valid = [], True
    for name, given, limit in (("A_IA", A_IA, 100), ("eta_IA", eta_IA, 20)):
        value = as_real(name, given)
        if value.ndim:
            raise ValueError(
                f"{name} must be one number, but has shape {value.shape}: map over it with jax.vmap"
            )
        valid &= require_within(name, value, -limit, limit)
        # A Python number adopts the precision of other input.
        values.append(float(given) if type(given) in (int, float) else value)  # type: ignore[arg-type]
    return values[0], values[1], valid


def nla_factor(cosmo: Cosmology, z: Array, eta_IA: Any) -> Array:
    """`alignment_amplitude` for A_IA = 1, unchecked."""
    evolution = jnp.exp(eta_IA * jnp.log((1 + z) / (1 + _PIVOT_REDSHIFT)))
    return -_C1_RHO_CRIT * cosmo.Omega_m / growth(cosmo, z) * evolution


@jax.jit
def _alignment_amplitude(cosmo: Cosmology, z: Array, A_IA: Any, eta_IA: Any, valid: Any) -> Array:
    cosmo, z, A_IA, eta_IA = common_precision(cosmo, z, A_IA, eta_IA)
    return nan_unless(valid, A_IA * nla_factor(cosmo, z, eta_IA))
