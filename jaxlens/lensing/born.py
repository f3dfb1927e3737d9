"""Convergence in the Born approximation: one matrix from shells to sources."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxlens._arrays import Values, as_floating, is_traced, nan_unless, require, require_good_pixels
from jaxlens.cosmology.background import (
    as_edges,
    distance,
    gauss_legendre,
    lensing_kernel,
    line_of_sight,
)
from jaxlens.cosmology.parameters import Cosmology, check_cosmology, common_precision
from jaxlens.cosmology.redshift import RedshiftDistribution, as_sources

_KERNEL_NODES = 6

#: The share of a bin that may lie beyond the last shell.
_MISSING_SHARE = 0.01


def lensing_weights(
    cosmo: Cosmology,
    z_edges: Values,
    sources: RedshiftDistribution | Values,
    *,
    allow_missing_matter: bool = False,
) -> Float[Array, "sources shells"]:
    """The convergence of each source per unit overdensity of each shell.

    The kernel 1.5 Omega_m (H0/c)^2 (1 + z) chi (1 - chi / chi_s) is integrated
    across each shell, up to the source if that lies inside.

    Args:
        cosmo: The cosmology.
        z_edges: The edges of the shells, near to far. Shells of zero width, which
            pad a short lightcone, have zero weight.
        sources: The redshifts of source planes, or a `RedshiftDistribution`.
        allow_missing_matter: Accept a plane, or over 1% of a bin, beyond the last
            shell. Those sources are then lensed by the given shells alone.

    Example:
        >>> weights = lensing_weights(Cosmology(Omega_m=1.0), [0.0, 0.5, 1.0], [1.0])
        >>> round(float(weights.sum()), 5)
        0.11987
    """
    z_edges, valid = as_edges("z_edges", z_edges)
    z, weights, valid_sources = as_sources(sources)
    valid &= valid_sources & check_cosmology(cosmo)
    if not allow_missing_matter:
        # The margin forgives rounding in a source placed on the last edge.
        beyond = (weights * (z > z_edges[-1] * (1 + 1e-6))[None]).sum(-1)
        message = "sources lie beyond the last shell: pass allow_missing_matter=True if intended"
        if not is_traced(beyond, z_edges):
            message = (
                f"{beyond.max():.1%} of sources[{beyond.argmax()}] lies beyond the last shell, "
                f"z = {z_edges[-1]:g}: truncate the n(z), or pass allow_missing_matter=True"
            )
        valid &= require(beyond <= _MISSING_SHARE, message)
    return _lensing_weights(cosmo, z_edges, z, weights, valid)


def born_convergence(
    cosmo: Cosmology,
    delta: Values,
    z_edges: Values,
    sources: RedshiftDistribution | Values,
    *,
    allow_missing_matter: bool = False,
) -> Float[Array, "sources ..."]:
    """Sum shells along unperturbed rays, with `lensing_weights`.

    Args:
        cosmo: The cosmology.
        delta: The overdensity, `(shell, *pixels)`, near to far, in any
            pixelisation. Batch axes go after the first.
        z_edges: The edges of the shells: one more than there are shells.
        sources: The redshifts of source planes, or a `RedshiftDistribution`.
        allow_missing_matter: As for `lensing_weights`.

    Returns:
        The convergence, `(source, *pixels)`, in the precision of `delta`.
    """
    weights = lensing_weights(cosmo, z_edges, sources, allow_missing_matter=allow_missing_matter)
    shells = as_floating("delta", delta)
    if shells.dtype.kind == "c":
        raise ValueError(f"delta must be real, but is {shells.dtype}")
    if shells.shape[:1] != weights.shape[1:]:
        raise ValueError(
            f"delta has shape {shells.shape}, but z_edges bounds {weights.shape[1]} shells, "
            "which must lie along its first axis"
        )
    require_good_pixels("delta", shells)
    return weighted_sum(weights, shells)


@jax.jit
def weighted_sum(weights: Array, delta: Array) -> Array:
    """Multiply `(shell, *pixels)` by `(sum, shell)`, in the precision of the maps."""
    return jnp.tensordot(weights.astype(delta.dtype), delta, 1, precision="highest")


class ShellKernels(NamedTuple):
    """The lensing kernel, integrated over whole shells and up to each source plane.

    A plane behind a shell gets `lever + total (chi_source - chi_far)` from it, and one
    inside it gets `own`; both are then divided by `chi_source`.
    """

    total: Array
    lever: Array
    chi_far: Array
    own: Array
    chi_source: Array


def shell_kernels(cosmo: Cosmology, z_edges: Array, z_source: Array) -> ShellKernels:
    """Integrate the kernel, unchecked. A source at z = 0 is given a distance of 1."""
    shells = z_edges.size - 1
    holder = jnp.searchsorted(z_edges[1:], z_source, side="right", method="compare_all")
    starts, ends = jnp.append(z_edges[:-1], z_edges[holder]), jnp.append(z_edges[1:], z_source)
    z, chi, dchi = line_of_sight(cosmo, starts, ends, gauss_legendre(_KERNEL_NODES))
    chi_end = distance(cosmo, ends)
    kernel = lensing_kernel(cosmo, z, chi) * dchi
    lever, own = jnp.split((kernel * (chi_end[:, None] - chi)).sum(-1), [shells])
    chi_far, chi_source = jnp.split(chi_end, [shells])
    chi_source = jnp.where(chi_source > 0, chi_source, 1)
    return ShellKernels(kernel[:shells].sum(-1), lever, chi_far, own, chi_source)


@jax.jit
def _lensing_weights(
    cosmo: Cosmology, z_edges: Array, z_source: Array, weights: Array, valid: Any
) -> Array:
    cosmo, z_edges, z_source, weights = common_precision(cosmo, z_edges, z_source, weights)
    total, lever, chi_far, own, chi_source = shell_kernels(cosmo, z_edges, z_source)
    whole = lever[None] + total[None] * (chi_source[:, None] - chi_far[None])
    part = jnp.where(z_source[:, None] > z_edges[None, :-1], own[:, None], 0)
    planes = jnp.where(z_source[:, None] >= z_edges[None, 1:], whole, part) / chi_source[:, None]
    return nan_unless(valid, jnp.matmul(weights, planes, precision="highest"))
