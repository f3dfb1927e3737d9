"""Photometric redshifts: Gaussian scatter about the true redshift, and its inverse."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import Values, as_floating, nan_unless, on_host, require
from jaxlens.cosmology.redshift import RedshiftDistribution, cells_between

_matmul = functools.partial(jnp.matmul, precision="highest")


def photoz_probability(
    z: Values, photoz_edges: Values, sigma_z: Values = 0.05
) -> Float[Array, "bins nodes"]:
    """The chance that a galaxy at each true redshift lands in each photo-z bin.

    The photo-z is Gaussian about z with width `sigma_z` (1 + z) (section 3.3 of
    *The Shear-to-Cosmology Paradigm I*, arXiv:2511.22851), truncated at zero.

    Args:
        z: True redshifts, `(nodes,)`.
        photoz_edges: Finite, increasing edges of the bins.
        sigma_z: The scatter at redshift zero.
    """
    nodes, z_valid = _as_redshifts("z", z, 1)
    edges, edges_valid = _as_redshifts("photoz_edges", photoz_edges, 2)
    edges_valid &= require(edges[1:] > edges[:-1], f"photoz_edges must increase: {edges}")
    sigma, sigma_valid = _as_scatter(sigma_z)
    return _probability(nodes, edges, sigma, z_valid & edges_valid & sigma_valid)


def scatter_photoz(nz: RedshiftDistribution, sigma_z: Values = 0.05) -> RedshiftDistribution:
    """The photo-z distribution of galaxies whose true redshifts follow `nz`.

    Each node collects the photo-z that are nearer to it than to any other. Those
    more than half a step off either end of the grid are dropped.
    """
    return RedshiftDistribution(nz.z, _matmul(nz.weights, _scatter_matrix(nz, sigma_z).T))


def deconvolve_photoz(
    photoz: RedshiftDistribution, sigma_z: Values = 0.05, iterations: int | np.integer = 20
) -> RedshiftDistribution:
    """Invert `scatter_photoz`: find true redshifts that explain a photo-z distribution.

    The Richardson-Lucy iteration keeps every weight non-negative. It starts from
    `photoz`, so structure much finer than the scatter, which the data cannot fix,
    stays as it is there, and a node with no photo-z gets no true redshifts.

    Args:
        photoz: The photo-z distribution, on nodes closer together than the scatter.
        sigma_z: The scatter is `sigma_z` (1 + z).
        iterations: More sharpen the result, and amplify noise in `photoz`.
    """
    if iterations < 1:
        raise ValueError(f"iterations must be at least 1, not {iterations}")
    valid = require(on_host(photoz.weights) >= 0, "photoz must not have negative weights")
    scatter = _scatter_matrix(photoz, sigma_z)
    weights = _richardson_lucy(photoz.weights, scatter, valid, int(iterations))
    return RedshiftDistribution(photoz.z, weights)


def cell_edges(z: Any) -> Array:
    """The bounds of the redshifts that each of two or more nodes stands for."""
    low, high = cells_between(z)
    return jnp.maximum(jnp.append(low, high[-1]), 0)


def _as_redshifts(name: str, value: Values, least: int) -> tuple[Any, Any]:
    z = on_host(as_floating(name, value))
    if z.ndim != 1 or z.size < least:
        raise ValueError(f"{name} must list at least {least} redshifts, but has shape {z.shape}")
    return z, require((z >= 0) & (z < np.inf), f"{name} must be finite and non-negative")


def _as_scatter(sigma_z: Values) -> tuple[Any, Any]:
    sigma = on_host(as_floating("sigma_z", sigma_z))
    message = f"sigma_z must be one positive, finite number, not {sigma_z}"
    require(sigma.ndim == 0, message)
    return sigma, require((sigma > 0) & (sigma < np.inf), message)


def _scatter_matrix(nz: RedshiftDistribution, sigma_z: Values) -> Array:
    if len(nz.z) < 2:
        raise ValueError("a distribution needs at least two redshift nodes to be scattered over")
    return _between_nodes(nz.z, *_as_scatter(sigma_z))


@jax.jit
def _between_nodes(z: Array, sigma_z: Array, valid: Any) -> Array:
    return _probability(z, cell_edges(z), sigma_z, valid)


@jax.jit
def _probability(z: Array, edges: Array, sigma_z: Array, valid: Any) -> Array:
    width = np.sqrt(2).item() * sigma_z * (1 + z[None])
    distance = (edges[:, None] - z[None]) / width
    # Differences of the nearer tail keep small probabilities accurate.
    above, below = jax.lax.erfc(distance), jax.lax.erfc(-distance)
    mass = jnp.where(distance[:-1] > 0, above[:-1] - above[1:], below[1:] - below[:-1])
    return nan_unless(valid, jnp.maximum(mass, 0) / jax.lax.erfc(-z[None] / width))


@functools.partial(jax.jit, static_argnums=3)
def _richardson_lucy(observed: Array, scatter: Array, valid: Any, iterations: int) -> Array:
    observed = nan_unless(valid, observed.astype(jnp.result_type(observed, scatter)))
    on_grid = scatter.sum(0, keepdims=True)
    floor = 1e-12 * observed.sum(-1, keepdims=True)

    def step(_: Any, true: Array) -> Array:
        ratio = observed / (_matmul(true, scatter.T) + floor)
        return true * _matmul(ratio, scatter) / on_grid

    return jax.lax.fori_loop(0, iterations, step, observed)
