"""Angular spectra in the Limber approximation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import Values, nan_unless, require
from jaxlens.cosmology.background import (
    as_edges,
    distance,
    gauss_legendre,
    lensing_kernel,
    line_of_sight,
)
from jaxlens.cosmology.parameters import (
    Cosmology,
    as_real,
    check_cosmology,
    common_precision,
    require_within,
)
from jaxlens.cosmology.power import K_RANGE, model_power
from jaxlens.cosmology.redshift import RedshiftDistribution, as_sources
from jaxlens.cosmology.table import PowerTable, check_table, interpolate, trusted

_LIGHTCONE_NODES = 192
_SHELL_NODES = 4

#: The share of a spectrum that may come from beyond a `PowerTable`'s wavenumbers.
_EXTRAPOLATED_SHARE = 0.01


def convergence_spectra(
    cosmo: Cosmology,
    ell: Values,
    sources: RedshiftDistribution | Values,
    *,
    z_range: Values | None = None,
    power: PowerTable | None = None,
) -> Float[Array, "pairs ells"]:
    """Tomographic spectra of the convergence, in steradians.

    C_ab is the integral of q_a q_b P(k, z) / chi^2 over chi, with the lensing
    kernels q and k = (ell + 1/2) / chi: LoVerde and Afshordi, "Extended Limber
    approximation" (arXiv:0809.5112), at lowest order. No pixel window or spin
    factor is applied.

    Args:
        cosmo: The cosmology.
        ell: A vector of multipoles.
        sources: The redshifts of source planes, or a `RedshiftDistribution`.
        z_range: Count only the matter between two redshifts, as in a lightcone
            that ends before the sources do.
        power: A spectrum to use in place of halofit.

    Returns:
        One row for each pair of sources, in the order of `numpy.triu_indices`.

    Example:
        >>> convergence_spectra(Cosmology(), [100, 1000], [0.5, 1.0]).shape
        (3, 2)
    """
    ell, valid = _as_multipoles(ell)
    z, weights, valid_sources = as_sources(sources)
    valid &= valid_sources & check_cosmology(cosmo)
    farthest = (z * (weights != 0).any(0)).max()
    if z_range is None:
        span = farthest * np.array([0, 1], z.dtype)
    else:
        span, valid_range = as_edges("z_range", z_range)
        if span.size != 2:
            raise ValueError(f"z_range must be two redshifts, but has shape {span.shape}")
        span = span * (span <= farthest) + farthest * (span > farthest)
        valid &= valid_range
    if power is not None:
        valid &= check_table(power, span)
    spectra, covered = _convergence_spectra(cosmo, ell, z, weights, span, power, valid)
    require_covered(power, covered)
    return spectra


def shell_spectra(
    cosmo: Cosmology, ell: Values, z_edges: Values, *, power: PowerTable | None = None
) -> Float[Array, "shells ells"]:
    """Spectra of the overdensity of shells, in steradians.

    A shell's overdensity is the mean over each pixel's volume, as when the
    particles of an N-body run are counted, so its radial weight grows as chi^2.
    In the Limber approximation different shells are uncorrelated. For ell below
    about chi / (the shell's width) that overstates each shell's own power, but
    sums over many shells, such as the convergence, remain right.

    Args:
        cosmo: The cosmology.
        ell: A vector of multipoles.
        z_edges: The edges of the shells, near to far. Zero width gives zero power.
        power: A spectrum to use in place of halofit.
    """
    ell, valid = _as_multipoles(ell)
    z_edges, valid_shells = check_shells(cosmo, z_edges, power)
    spectra, covered = _shell_spectra(cosmo, ell, z_edges, power, valid & valid_shells)
    require_covered(power, covered)
    return spectra


def check_shells(cosmo: Cosmology, z_edges: Values, power: PowerTable | None) -> tuple[Any, Any]:
    """Convert `z_edges`, and say whether `project_shells` may be called."""
    z_edges, valid = as_edges("z_edges", z_edges)
    if power is not None:
        valid &= check_table(power, z_edges)
    return z_edges, valid & check_cosmology(cosmo)


def require_covered(power: PowerTable | None, covered: Any) -> None:
    """Raise if a concrete Limber integral leant on a table's extrapolation."""
    if power is not None:
        require(
            covered,
            f"power has too short a range of k: over {_EXTRAPOLATED_SHARE:.0%} of a spectrum comes "
            "from outside it. Extend the PowerTable, or build it with extrapolate=True",
        )


def project_shells(
    cosmo: Cosmology, ell: Array, z_edges: Array, power: PowerTable | None
) -> tuple[Array, Array]:
    """`shell_spectra`, unchecked, and whether `power` covers each multipole."""
    near, far = z_edges[:-1], z_edges[1:]
    filled = far > near
    rule = gauss_legendre(_SHELL_NODES)
    z, chi, dchi = line_of_sight(cosmo, near, jnp.where(filled, far, near + 1), rule)
    volume = chi**2 * dchi
    total = volume.sum(-1, keepdims=True)
    return _project(cosmo, ell, z, chi, volume / total * (filled[:, None] / total), power)


def _as_multipoles(ell: Values) -> tuple[Any, Any]:
    ell = as_real("ell", ell)
    if ell.ndim > 1:
        raise ValueError(f"ell must be a vector, but has shape {ell.shape}")
    return ell.reshape(-1), require_within("ell", ell, 0, 1e7)


def _project(
    cosmo: Cosmology, ell: Array, z: Array, chi: Array, weights: Array, power: PowerTable | None
) -> tuple[Array, Array]:
    """Sum P((ell + 1/2) / chi, z) over nodes with `(spectra, nodes)` weights.

    `z` and `chi` have one row for each spectrum, or one row for all.
    """
    k = jnp.clip((ell[None, None] + 0.5) / chi[..., None], *K_RANGE)

    def integral(values: Array) -> Array:
        return jnp.einsum("sn,snl->sl", weights, values, precision="highest")

    if power is None:
        return integral(model_power(cosmo, k, z[..., None])), jnp.ones(ell.shape, bool)
    values = interpolate(power, k, z[..., None])
    spectra = integral(values)
    outside = integral(jnp.where(trusted(power, k), 0, values))
    return spectra, ~(abs(outside) > _EXTRAPOLATED_SHARE * abs(spectra)).any(0)


@jax.jit
def _shell_spectra(
    cosmo: Cosmology, ell: Array, z_edges: Array, power: PowerTable | None, valid: Any
) -> tuple[Array, Array]:
    spectra, covered = project_shells(*common_precision(cosmo, ell, z_edges, power))
    return nan_unless(valid & covered.all(), spectra), covered


@jax.jit
def _convergence_spectra(
    cosmo: Cosmology,
    ell: Array,
    z_source: Array,
    weights: Array,
    span: Array,
    power: PowerTable | None,
    valid: Any,
) -> tuple[Array, Array]:
    cosmo, ell, z_source, weights, span, power = common_precision(
        cosmo, ell, z_source, weights, span, power
    )
    # Squaring crowds the nodes towards the observer, in front of the nearest sources.
    t, dt = gauss_legendre(_LIGHTCONE_NODES)
    filled = span[1] > span[0]
    far = jnp.where(filled, span[1:], span[:1] + 1)
    z, chi, dchi = line_of_sight(cosmo, span[:1], far, (t**2, 2 * t * dt))
    chi_source = distance(cosmo, z_source)[:, None]
    behind = chi_source > chi
    efficiency = jnp.where(behind, 1 - chi / jnp.where(behind, chi_source, 1), 0)
    kernel = jnp.matmul(weights, efficiency, precision="highest")
    kernel *= lensing_kernel(cosmo, z, chi) / chi
    first, second = np.triu_indices(len(weights))
    pairs = kernel[first] * kernel[second] * dchi * filled
    spectra, covered = _project(cosmo, ell, z, chi, pairs, power)
    return nan_unless(valid & covered.all(), spectra), covered
