"""Redshift distributions of sources."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from jaxlens._arrays import Values, is_traced, nan_unless, on_host, require
from jaxlens.cosmology.background import as_edges, as_redshifts
from jaxlens.cosmology.parameters import as_real

#: The negative weight that a calibrated bin may hold, as a fraction of its total.
_NEGATIVE_FRACTION = 0.05


class RedshiftDistribution(eqx.Module):
    """The share of each tomographic bin's galaxies at each of some redshifts.

    Every node acts as a source plane, so nothing is interpolated and no spike is
    missed. A density on an uneven grid must be multiplied by the cell widths first.

    Args:
        z: The redshifts of the nodes, in ascending order.
        weights: The mass at each node, `(bins, len(z))` or `(len(z),)` for one
            bin, in any normalisation. Calibrated distributions dip below zero;
            negative weights are kept, up to 5% of a bin's total.
        cells: `(2, len(z))`: the lowest and highest redshift of the galaxies that
            each node stands for. By default cells meet half way between nodes.
            Intrinsic alignments and source clustering, which need a density, use them.

    Attributes:
        z: `(nodes,)`.
        weights: `(bins, nodes)`; each row sums to 1.
        cells: `(2, nodes)`. They may overlap, and may reach below z = 0.

    Example:
        >>> RedshiftDistribution([0.5, 1.0], [[3, 1], [0, 7]]).mean_z.tolist()
        [0.625, 1.0]
    """

    z: Any
    weights: Any
    cells: Any

    def __init__(self, z: Values, weights: Values, *, cells: Values | None = None) -> None:
        z, valid = as_redshifts("z", z)
        weights = as_real("weights", weights)
        if z.ndim != 1 or weights.ndim > 2 or weights.shape[-1:] != z.shape or not weights.size:
            raise ValueError(
                "z must be a vector and weights (bins, len(z)), neither empty, "
                f"but their shapes are {z.shape} and {weights.shape}"
            )
        weights = weights.reshape(-1, z.size)
        valid &= require(z[1:] >= z[:-1], "z must be sorted in ascending order")
        valid &= require(abs(weights) < np.inf, "weights holds NaN, infinite or masked values")
        total = weights.sum(-1, keepdims=True)
        valid &= require(total > 0, "weights has an empty bin: each must have a positive sum")
        weights = weights / total
        valid &= require(
            abs(weights).sum(-1) <= 1 + 2 * _NEGATIVE_FRACTION,
            f"weights has a bin with over {_NEGATIVE_FRACTION:.0%} of negative weight",
        )
        cells = cells_between(z) if cells is None else as_real("cells", cells)
        if cells.shape != (2, z.size):
            raise ValueError(f"cells must have shape {(2, z.size)}, not {cells.shape}")
        valid &= require(cells[0] <= cells[1], "cells must be rows of lower and upper limits")
        self.z, self.cells = z, cells
        self.weights = _nan_if_traced(valid, weights)

    @classmethod
    def from_histogram(cls, z_edges: Values, counts: Values) -> "RedshiftDistribution":
        """Place the `(bins, len(z_edges) - 1)` counts of a histogram at its cells' centres."""
        z_edges, valid = as_edges("z_edges", z_edges)
        counts = as_real("counts", counts)
        if counts.shape[-1:] != (z_edges.size - 1,):
            raise ValueError(
                f"counts has shape {counts.shape}, but z_edges bounds {z_edges.size - 1} cells"
            )
        low, high = z_edges[:-1], z_edges[1:]
        return cls((low + high) / 2, _nan_if_traced(valid, counts), cells=[low, high])

    @property
    def mean_z(self) -> Any:
        """The mean redshift of each bin."""
        return (self.weights * self.z[None]).sum(-1)

    def shift(self, dz: Values) -> "RedshiftDistribution":
        """Move every galaxy from z to z + dz: n(z) becomes n(z - dz).

        The nodes themselves move, so the result is exact and smooth in `dz`.
        Galaxies that would pass z = 0 stay there, neither lensed nor aligned.

        Args:
            dz: One shift, or one for each bin. In the second case every bin gets
                its own copy of the nodes.
        """
        dz = as_real("dz", dz)
        bins, nodes = self.weights.shape
        if dz.shape not in ((), (bins,)):
            raise ValueError(f"dz has shape {dz.shape}, but there are {bins} bins")
        valid = require(abs(dz) < np.inf, "dz must be finite")
        z = (on_host(self.z)[None] + dz.reshape(-1, 1)).ravel()
        cells = (on_host(self.cells)[:, None] + dz.reshape(1, -1, 1)).reshape(2, -1)
        z, weights = z * (z >= 0), _nan_if_traced(valid, on_host(self.weights))
        if dz.ndim == 0:
            return RedshiftDistribution(z, weights, cells=cells)
        order = z.argsort()
        own = np.eye(bins, dtype=weights.dtype)[:, :, None] * weights[:, None]
        own = own.reshape(bins, bins * nodes)
        if is_traced(z):
            own, cells = jnp.asarray(own), jnp.asarray(cells)
        return RedshiftDistribution(z[order], own[:, order], cells=cells[:, order])

    def truncate(self, z_max: Values) -> "RedshiftDistribution":
        """Drop the galaxies beyond `z_max` and renormalise, keeping the nodes."""
        z_max, valid = as_redshifts("z_max", z_max)
        if z_max.ndim:
            raise ValueError(f"z_max must be one redshift, but has shape {z_max.shape}")
        weights = on_host(self.weights) * (on_host(self.z) <= z_max)[None]
        require(weights.sum(-1) > 0, "z_max leaves a bin empty")
        return RedshiftDistribution(self.z, _nan_if_traced(valid, weights), cells=self.cells)


def as_sources(sources: RedshiftDistribution | Values) -> tuple[Any, Any, Any]:
    """Convert an n(z) or source planes to nodes, `(sources, nodes)` weights, and validity."""
    if isinstance(sources, RedshiftDistribution):
        if np.ndim(sources.z) != 1:
            raise ValueError("sources is a batch of distributions: map over it with jax.vmap")
        z, valid = as_redshifts("sources.z", sources.z)
        return z, as_real("sources.weights", sources.weights), valid
    z, valid = as_redshifts("sources", sources)
    if z.ndim > 1 or not z.size:
        raise ValueError(
            f"sources must be a RedshiftDistribution or a vector of redshifts, not shape {z.shape}"
        )
    return z.reshape(-1), np.eye(z.size, dtype=z.dtype), valid


def cells_between(z: Any) -> Any:
    """Cells that meet half way between nodes; those at the ends are symmetric."""
    gap = np.clip(np.arange(z.size) + np.array([[-1], [0]]), 0, max(z.size - 2, 0))
    steps = z[np.minimum(gap + 1, z.size - 1)] - z[gap]
    return z[None] + steps * np.array([[-0.5], [0.5]], z.dtype)


def _nan_if_traced(valid: Any, value: Any) -> Any:
    """`nan_unless`, but host data that passed concrete checks stay on the host."""
    return nan_unless(valid, jnp.asarray(value)) if is_traced(valid) else value
