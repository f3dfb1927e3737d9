"""Angular spectra in the Limber approximation."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import Values, is_traced, nan_unless, on_host, require
from jaxlens.cosmology.alignments import as_alignments, nla_factor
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
#: A cell of n(z) wider than this, over 1 + z, is a source plane and not part of a density.
WIDEST_CELL = 0.15
#: The share of the integral of n(z)^2 that may lie in structure finer than the quadrature.
_UNRESOLVED_SHARE = 1 / 3


class AlignmentSpectra(eqx.Module):
    """The terms of a spectrum with intrinsic alignments, each `(pairs, ells)`.

    Attributes:
        gg: Lensing with lensing.
        gi: Lensing with alignments, GI + IG. It is linear in A_IA.
        ii: Alignments with alignments. It is quadratic in A_IA.
    """

    gg: Array
    gi: Array
    ii: Array

    @property
    def total(self) -> Array:
        """The observed spectrum."""
        return self.gg + self.gi + self.ii


def convergence_spectra(
    cosmo: Cosmology,
    ell: Values,
    sources: RedshiftDistribution | Values,
    *,
    z_range: Values | None = None,
    power: PowerTable | None = None,
    A_IA: Values = 0.0,
    eta_IA: Values = 0.0,
    nodes: int | np.integer = _LIGHTCONE_NODES,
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
        A_IA: The amplitude of intrinsic alignments. Unless it is a concrete zero, the
            result is the total of `alignment_spectra`, which needs an n(z).
        eta_IA: The exponent of their evolution.
        nodes: The points of the integral along the line of sight; time grows with them.

    Returns:
        One row for each pair of sources, in the order of `numpy.triu_indices`.

    Example:
        >>> convergence_spectra(Cosmology(), [100, 1000], [0.5, 1.0]).shape
        (3, 2)
    """
    return _source_spectra(cosmo, ell, sources, z_range, power, A_IA, eta_IA, nodes, parts=False)


def alignment_spectra(
    cosmo: Cosmology,
    ell: Values,
    sources: RedshiftDistribution | Values,
    *,
    z_range: Values | None = None,
    power: PowerTable | None = None,
    A_IA: Values = 1.0,
    eta_IA: Values = 0.0,
    nodes: int | np.integer = _LIGHTCONE_NODES,
) -> AlignmentSpectra:
    """The lensing, cross and intrinsic terms of `convergence_spectra`, with its arguments.

    In the NLA model, a bin's kernel q gains `alignment_amplitude` times dn/dchi:
    Bridle and King, "Dark energy constraints from cosmic shear power spectra"
    (arXiv:0705.0166). For that density each node of the n(z) is spread evenly over
    its cell, so source planes, and cells wider than 0.15 (1 + z), are refused.

    Between two different bins, II misses structure in n(z) that is finer than the
    integral's steps: about 0.012 (1 + z) by default, for sources that reach z = 3.
    An n(z) with a third of its squared density in such structure needs more `nodes`.

    Example:
        >>> z = np.linspace(0, 2, 101)
        >>> nz = RedshiftDistribution(z, z**2 * np.exp(-z / 0.2))
        >>> parts = alignment_spectra(Cosmology(), [100], nz, A_IA=1)
        >>> bool(parts.gi[0, 0] < 0 < parts.ii[0, 0] < parts.total[0, 0] < parts.gg[0, 0])
        True
    """
    terms = _source_spectra(cosmo, ell, sources, z_range, power, A_IA, eta_IA, nodes, parts=True)
    return AlignmentSpectra(*terms)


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


def _source_spectra(
    cosmo: Cosmology,
    ell: Values,
    sources: RedshiftDistribution | Values,
    z_range: Values | None,
    power: PowerTable | None,
    A_IA: Values,
    eta_IA: Values,
    nodes: int | np.integer,
    parts: bool,
) -> Any:
    require(nodes >= 8, f"nodes must be at least 8, not {nodes}")
    ell, valid = _as_multipoles(ell)
    z, weights, valid_sources = as_sources(sources)
    A_IA, eta_IA, valid_alignments = as_alignments(A_IA, eta_IA)
    valid &= valid_sources & valid_alignments & check_cosmology(cosmo)
    occupied, reach, alignments = (weights != 0).any(0), z, None
    if parts or is_traced(A_IA) or A_IA != 0:
        cells, valid_cells = _as_cells(sources, occupied)
        valid &= valid_cells
        reach, alignments = cells[1], (cells, A_IA, eta_IA)
    farthest = (reach * occupied).max().clip(0)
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
    spectra, covered, resolved = _convergence_spectra(
        cosmo, ell, z, weights, span, power, alignments, valid, int(nodes), parts
    )
    require_covered(power, covered)
    if alignments is not None:
        require(resolved, f"sources has spikes too narrow for alignments with {nodes=}: raise it")
    return spectra


def _as_cells(sources: RedshiftDistribution | Values, occupied: Any) -> tuple[Any, Any]:
    """The cells of an n(z), and whether they make a density."""
    message = (
        "intrinsic alignments need a density of galaxies, but sources holds planes: give a "
        f"RedshiftDistribution whose cells have widths between 0 and {WIDEST_CELL} (1 + z)"
    )
    if not isinstance(sources, RedshiftDistribution):
        raise ValueError(message)
    cells = as_real("sources.cells", sources.cells)
    width = (cells[1] - cells[0]) / (1 + on_host(sources.z))
    return cells, require((width > 0) & (width <= WIDEST_CELL) | ~occupied, message)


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


def _step_densities(cells: Array, weights: Array, edges: Array) -> tuple[Array, Array]:
    """The integrals of each bin's n(z), and of its square, between neighbouring `edges`."""
    low, high = cells[..., None]
    overlap = jnp.minimum(high, edges[None, 1:]) - jnp.maximum(low, edges[None, :-1])
    density = weights / jnp.where(high > low, high - low, 1).T
    both = jnp.stack([density, density**2])
    mass, squares = jnp.matmul(both, jnp.maximum(overlap, 0), precision="highest")
    return mass, squares


@functools.partial(jax.jit, static_argnames=("nodes", "parts"))
def _convergence_spectra(
    cosmo: Cosmology,
    ell: Array,
    z_source: Array,
    weights: Array,
    span: Array,
    power: PowerTable | None,
    alignments: tuple[Array, Any, Any] | None,
    valid: Any,
    nodes: int,
    parts: bool,
) -> tuple[Any, Array, Any]:
    cosmo, ell, z_source, weights, span, power, alignments = common_precision(
        cosmo, ell, z_source, weights, span, power, alignments
    )
    # Squaring crowds the nodes towards the observer, in front of the nearest sources.
    t, dt = gauss_legendre(nodes)
    filled, du = span[1] > span[0], 2 * t * dt
    far = jnp.where(filled, span[1:], span[:1] + 1)
    z, chi, dchi = line_of_sight(cosmo, span[:1], far, (t**2, du))
    chi_source = distance(cosmo, z_source)[:, None]
    behind = chi_source > chi
    efficiency = jnp.where(behind, 1 - chi / jnp.where(behind, chi_source, 1), 0)
    kernel = jnp.matmul(weights, efficiency, precision="highest")
    kernel *= lensing_kernel(cosmo, z, chi) / chi
    first, second = np.triu_indices(len(weights))
    terms, resolved = [kernel[first] * kernel[second]], jnp.array(True)

    if alignments is not None:
        # Each point of the rule takes the galaxies of the step that its weight stands for.
        cells, A_IA, eta_IA = alignments
        u = np.append(0, du.cumsum())
        edges = line_of_sight(cosmo, span[:1], far, (u, u))[0][0]
        mass, squares = _step_densities(cells, weights, edges)
        dz = jnp.diff(edges)[None]
        smoothed = (mass**2 / jnp.where(dz > 0, dz, 1)).sum(1)
        resolved = ~filled | (smoothed >= (1 - _UNRESOLVED_SHARE) * squares.sum(1)).all()
        factor = A_IA * nla_factor(cosmo, z, eta_IA) / (chi * dchi)
        products = jnp.where(
            (first == second)[:, None], squares[first] * dz, mass[first] * mass[second]
        )
        cross = kernel[first] * mass[second] + mass[first] * kernel[second]
        terms += [factor * cross, factor**2 * products]

    pairs = jnp.concatenate(terms) if parts else sum(terms[1:], terms[0])
    spectra, covered = _project(cosmo, ell, z, chi, pairs * dchi * filled, power)
    spectra = nan_unless(valid & covered.all() & resolved, spectra)
    return tuple(jnp.split(spectra, 3)) if parts else spectra, covered, resolved
