"""Where a set of simulations lies in parameter space, and so where a likelihood is known."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import require
from jaxlens.inference.conditioning import extremes, hold
from jaxlens.networks.ridge import affine

_ANCHORS = 256


class Region(eqx.Module):
    """The neighbourhood of the simulated parameters, which need not be convex.

    It is a union of equal balls, cut to the simulations' range plus 5% at each end. Their
    radius is 0.3 standard deviations, or more where that is needed to hold every simulation
    and to span the usual gaps between them.

    Attributes:
        limits: The least and greatest value of each parameter.
        whitening: From parameters, followed by a 1, to units of the balls' radius.
        anchors: The balls' centres in those units.
    """

    limits: np.ndarray | Array
    whitening: np.ndarray | Array
    anchors: np.ndarray | Array

    @classmethod
    def around(cls, theta: np.ndarray) -> "Region":
        """Cover rows of parameters, always putting the next ball on the remotest."""
        white, whitening = whiten(theta)
        anchors, distances = [], np.full(len(white), np.inf)
        for _ in range(_ANCHORS):
            anchors.append(white[distances.argmax()])
            distances = np.minimum(distances, np.linalg.norm(white - anchors[-1], axis=1))
        # With few simulations each is an anchor, and the gaps between them set the radius.
        distinct = np.unique(anchors, axis=0)
        gaps = np.sort(np.linalg.norm(distinct[:, None] - distinct, axis=2), axis=1)[:, 1]
        radius = max(0.3, 1.25 * distances.max(), 1.25 * np.quantile(gaps, 0.9))
        limits = extremes(theta) + np.outer([-0.05, 0.05], np.ptp(theta, axis=0))
        fields = limits, whitening / radius, np.array(anchors) / radius
        return cls(*(field.astype(theta.dtype) for field in fields))


@jax.jit
def excludes(region: Region, theta: Array) -> Array:
    """Whether each row of parameters is far from every simulation."""
    white, squares = affine(theta, region.whitening), (region.anchors**2).sum(axis=1)
    nearest = affine(white, jnp.vstack([-2 * region.anchors.T, squares])).min(axis=1)
    is_remote = nearest + (white**2).sum(axis=1) > 1
    return is_remote | jnp.any(hold(theta, region.limits) != theta, axis=1)


def whiten(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows with zero mean and unit covariance, and the affine map that gives them."""
    centre, scale = theta.mean(axis=0, dtype=float), theta.std(axis=0, dtype=float)
    variances, axes = np.linalg.eigh(np.atleast_2d(np.corrcoef(theta.T)))
    require(variances > 1e-10, "theta has a parameter that is a linear function of the others")
    matrix = axes / np.sqrt(variances) / scale[:, None]
    return (theta - centre) @ matrix, np.vstack([matrix, -centre @ matrix])
