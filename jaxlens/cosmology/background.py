"""Distances and linear growth."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import Values, nan_unless, require
from jaxlens.cosmology.parameters import (
    Cosmology,
    as_real,
    check_cosmology,
    common_precision,
    expand,
    require_within,
)

#: c / H0 in Mpc/h.
HUBBLE_DISTANCE = 2997.92458

_MAX_REDSHIFT = 1e6
_DISTANCE_NODES = 16
_GROWTH_TERMS = 24


def comoving_distance(cosmo: Cosmology, z: Values) -> Float[Array, "..."]:
    """The comoving distance in Mpc/h, with the shape of `z`.

    The integral of c dz / H is a Gauss-Legendre sum in sqrt(a), where the
    integrand is smooth and bounded at every redshift.

    Example:
        >>> round(float(comoving_distance(Cosmology(), 1.0)), 1)
        2312.7
    """
    z, valid = as_redshifts("z", z)
    return _comoving_distance(cosmo, z, valid & check_cosmology(cosmo))


def growth_factor(cosmo: Cosmology, z: Values) -> Float[Array, "..."]:
    """The linear growth factor, 1 today, with the shape of `z`.

    This is the closed form for constant w of Silveira and Waga, "Decaying Lambda
    cosmologies and power spectrum" (Phys. Rev. D 50, 4890).
    """
    z, valid = as_redshifts("z", z)
    return _growth_factor(cosmo, z, valid & check_cosmology(cosmo))


def redshift_at_distance(cosmo: Cosmology, chi: Values) -> Float[Array, "..."]:
    """Invert `comoving_distance` for `chi` in Mpc/h, which must lie within the horizon."""
    chi = as_real("chi", chi)
    valid = check_cosmology(cosmo) & require_within("chi", chi, 0, np.inf)
    z = _redshift_at_distance(cosmo, chi, valid)
    require(jnp.isfinite(z), "chi reaches beyond the horizon")
    return z


def as_redshifts(name: str, z: Values) -> tuple[Any, Any]:
    """Convert redshifts, and say whether they are valid."""
    z = as_real(name, z)
    return z, require_within(name, z, 0, _MAX_REDSHIFT)


def as_edges(name: str, z_edges: Values) -> tuple[Any, Any]:
    """Convert the edges of shells, and say whether they are valid."""
    z_edges, valid = as_redshifts(name, z_edges)
    if z_edges.ndim != 1 or z_edges.size < 2:
        raise ValueError(f"{name} must be a vector of two or more, but has shape {z_edges.shape}")
    ordered = z_edges[1:] >= z_edges[:-1]
    return z_edges, valid & require(ordered, f"{name} must never decrease: order it near to far")


def gauss_legendre(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights on (0, 1)."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2


def matter_fraction(cosmo: Cosmology, log_a: Array) -> Array:
    """Omega_m at a scale factor."""
    return cosmo.Omega_m / _scaled_density(cosmo, log_a)


def distance(cosmo: Cosmology, z: Array) -> Array:
    """`comoving_distance`, unchecked."""
    return _distance_at_depth(cosmo, -jnp.expm1(-jnp.log1p(z) / 2))


def growth(cosmo: Cosmology, z: Array) -> Array:
    """`growth_factor`, unchecked."""
    # After a quadratic transformation the hypergeometric series converges quickly:
    # D / a = (1 - t)^(2p) 2F1(2p, -p/2; 1 + 5p/2; t).
    p = -1 / (3 * cosmo.w0)
    n = jnp.arange(_GROWTH_TERMS, dtype=z.dtype)
    series = jnp.cumprod((2 * p + n) * (n - p / 2) / ((1 + 2.5 * p + n) * (n + 1)))
    root = jnp.sqrt(matter_fraction(cosmo, -jnp.log1p(jnp.append(z, 0))))
    t = (1 - root) / (1 + root)
    suppression = (1 - t) ** (2 * p) * (1 + t * jnp.polyval(series[::-1], t, unroll=_GROWTH_TERMS))
    return suppression[:-1].reshape(z.shape) / (suppression[-1] * (1 + z))


def line_of_sight(
    cosmo: Cosmology, near: Array, far: Array, rule: tuple[np.ndarray, np.ndarray]
) -> tuple[Array, Array, Array]:
    """Lay a quadrature rule on (0, 1) between pairs of redshifts, linearly in log(1 + z).

    Returns:
        z, chi and the weight dchi of each node, along a new last axis.
    """
    width = jnp.log1p((far - near) / (1 + near))[..., None]
    log_a = -jnp.log1p(near)[..., None] - width * expand(rule[0], near)
    slope = HUBBLE_DISTANCE * jnp.exp(log_a / 2) * jax.lax.rsqrt(_scaled_density(cosmo, log_a))
    chi = _distance_at_depth(cosmo, -jnp.expm1(log_a / 2))
    return jnp.expm1(-log_a), chi, slope * width * expand(rule[1], near)


def lensing_kernel(cosmo: Cosmology, z: Array, chi: Array) -> Array:
    """The convergence per unit overdensity and Mpc/h, for sources at infinite distance."""
    return 1.5 * cosmo.Omega_m / HUBBLE_DISTANCE**2 * chi * (1 + z)


def _scaled_density(cosmo: Cosmology, log_a: Array) -> Array:
    """a^3 (H / H0)^2."""
    return cosmo.Omega_m + (1 - cosmo.Omega_m) * jnp.exp(-3 * cosmo.w0 * log_a)


def _distance_at_depth(cosmo: Cosmology, depth: Array) -> Array:
    """The distance at a depth of 1 - sqrt(a)."""
    nodes, weights = gauss_legendre(_DISTANCE_NODES)
    log_a = 2 * jnp.log1p(-depth[..., None] * expand(nodes, depth))
    terms = expand(weights, depth) * jax.lax.rsqrt(_scaled_density(cosmo, log_a))
    return 2 * HUBBLE_DISTANCE * depth * terms.sum(-1)


@jax.jit
def _comoving_distance(cosmo: Cosmology, z: Array, valid: Any) -> Array:
    return nan_unless(valid, distance(*common_precision(cosmo, z)))


@jax.jit
def _growth_factor(cosmo: Cosmology, z: Array, valid: Any) -> Array:
    return nan_unless(valid, growth(*common_precision(cosmo, z)))


@jax.jit
def _redshift_at_distance(cosmo: Cosmology, chi: Array, valid: Any) -> Array:
    cosmo, chi = common_precision(cosmo, chi)

    # The distance is convex in the depth, so Newton's method descends from this bound.
    def newton(_: Any, depth: Array) -> Array:
        slope = 2 * HUBBLE_DISTANCE * jax.lax.rsqrt(_scaled_density(cosmo, 2 * jnp.log1p(-depth)))
        return depth - (_distance_at_depth(cosmo, depth) - chi) / slope

    start = jnp.minimum(chi / (2 * HUBBLE_DISTANCE), 1 - _MAX_REDSHIFT**-0.5)
    # Two steps from the solution give its first three derivatives.
    depth = jax.lax.stop_gradient(jax.lax.fori_loop(0, 6, newton, start))
    depth = jax.lax.fori_loop(0, 2, newton, depth)
    return nan_unless(valid, jnp.expm1(-2 * jnp.log1p(-depth)))
