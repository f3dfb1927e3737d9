"""Move shells onto other redshift edges."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxlens._arrays import Values, as_floating, is_traced, nan_unless, require, require_good_pixels
from jaxlens.cosmology.background import as_edges, gauss_legendre, line_of_sight
from jaxlens.cosmology.parameters import Cosmology, check_cosmology, common_precision
from jaxlens.lensing.born import weighted_sum

_OVERLAP_NODES = 6
#: Forgives the rounding of edges that were stored in float32, or to six decimals.
_MARGIN = 1e-5


def rebinning_weights(
    cosmo: Cosmology, z_edges: Values, new_edges: Values
) -> Float[Array, "new shells"]:
    """The share of each new shell's comoving thickness that lies in each old one.

    These weights keep the integral of the overdensity along every ray, which is
    what lenses. Weights by volume would keep the mass instead.

    Args:
        cosmo: The cosmology, which turns redshifts into distances.
        z_edges: The edges of the old shells, near to far.
        new_edges: The new edges, within the old. Shells of zero width get no weight.

    Example:
        >>> weights = rebinning_weights(Cosmology(Omega_m=1.0), [0.0, 3.0, 15.0], [0.0, 15.0])
        >>> [round(float(weight), 4) for weight in weights[0]]
        [0.6667, 0.3333]
    """
    z_edges, valid = as_edges("z_edges", z_edges)
    new_edges, valid_new = as_edges("new_edges", new_edges)
    message = "new_edges must lie within z_edges"
    if not is_traced(z_edges, new_edges):
        message = (
            f"the new edges span z = {new_edges[0]:g} to {new_edges[-1]:g}, "
            f"but the shells only {z_edges[0]:g} to {z_edges[-1]:g}"
        )
    within = (new_edges[0] >= z_edges[0] * (1 - _MARGIN)) & (
        new_edges[-1] <= z_edges[-1] * (1 + _MARGIN)
    )
    valid &= valid_new & check_cosmology(cosmo) & require(within, message)
    return _rebinning_weights(cosmo, z_edges, new_edges, valid)


def rebin_shells(
    cosmo: Cosmology, delta: Values, z_edges: Values, new_edges: Values
) -> Float[Array, "new ..."]:
    """Average shells over comoving distance between new edges, with `rebinning_weights`.

    A run's time steps depend on its cosmology, and so do the number and edges of its
    shells. Common edges hide both, exactly so where every new edge is also an old one.

    Elsewhere a trace remains: an old shell that a new edge cuts is shared by two new ones.
    That correlates them and lowers their variance, shot noise included, by a fraction of up
    to half the ratio of old to new thickness. So for maps of single shells, choose new
    shells much thicker than the old. For lensing maps choose thin ones, or keep the run's
    own: `born_convergence` integrates across any shell, and depends least on those.

    Args:
        cosmo: The cosmology.
        delta: The overdensity, `(shell, *pixels)`, near to far, in any pixelisation.
        z_edges: The edges of the shells: one more than there are shells.
        new_edges: The new edges, which must lie within `z_edges`.

    Returns:
        The overdensity, `(new shell, *pixels)`, in the precision of `delta`.
    """
    weights, shells = rebinning_weights(cosmo, z_edges, new_edges), as_floating("delta", delta)
    require(
        shells.dtype.kind != "c" and shells.shape[:1] == weights.shape[1:],
        f"delta must be real, with the {weights.shape[1]} shells of z_edges along its first axis, "
        f"but is {shells.dtype} of shape {shells.shape}",
    )
    require_good_pixels("delta", shells)
    return weighted_sum(weights, shells)


@jax.jit
def _rebinning_weights(cosmo: Cosmology, old: Array, new: Array, valid: Any) -> Array:
    cosmo, old, new = common_precision(cosmo, old, new)
    near = jnp.maximum(new[:-1, None], old[None, :-1])
    far = jnp.maximum(jnp.minimum(new[1:, None], old[None, 1:]), near)
    # A difference of two distances would lose a thin overlap's digits.
    overlap = line_of_sight(cosmo, near, far, gauss_legendre(_OVERLAP_NODES))[2].sum(-1)
    thickness = overlap.sum(-1, keepdims=True)
    return nan_unless(valid, overlap / jnp.where(thickness > 0, thickness, jnp.inf))
