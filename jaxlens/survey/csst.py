"""A photometric survey like that of the China Space Station Survey Telescope."""

import jax
import numpy as np

from jaxlens._arrays import Values, as_floating
from jaxlens.cosmology import RedshiftDistribution
from jaxlens.survey.photoz import cell_edges, deconvolve_photoz, photoz_probability
from jaxlens.survey.survey import Survey

#: The paper's 23 source planes.
CSST_SOURCE_PLANES = (*(n / 10 for n in range(2, 19)), 2.0, 2.2, 2.4, 2.8, 3.2, 3.6)


def csst_survey(
    bins: int | np.integer = 4,
    subsets: int | np.integer = 8,
    z_max: Values | None = None,
    *,
    z: Values = CSST_SOURCE_PLANES,
    photoz: RedshiftDistribution | None = None,
    sigma_z: Values = 0.05,
    density_arcmin2: Values = 26.0,
    sigma_e: Values = 0.288,
    bin_fractions: Values | None = None,
) -> Survey:
    """Build the survey of *The Shear-to-Cosmology Paradigm I*, arXiv:2511.22851.

    As in its sections 3.3 and 4.1, the photo-z distribution is deconvolved into
    true redshifts, which are scattered again and cut by photo-z into bins, and
    those into subsets of equal number. This runs on the host, on concrete values.

    Args:
        bins: The number of photo-z bins.
        subsets: The number of slices in each bin.
        z_max: Drop the galaxies whose true redshift is higher, such as those
            beyond a lightcone's last shell. The density falls, the bins are drawn
            from the survivors, and planes beyond `z_max` give way to one at it.
        z: Increasing source planes. Each galaxy is shared between the two around
            it so as to keep its mean redshift, or moves to the first or last. By
            default 2.5% lie below the first, which raises the nearest slice's signal;
            a grid from zero avoids that. More than 1% beyond the last is an error.
        photoz: The photo-z distribution of all galaxies, on a fine grid. The paper
            gives no formula; the default is z^2 exp(-z / 0.3) up to z = 4.
        sigma_z: The photo-z scatter is `sigma_z` (1 + z).
        density_arcmin2: Galaxies per square arcminute in all, before `z_max` acts.
        sigma_e: The dispersion of each component of the intrinsic ellipticity.
        bin_fractions: The relative numbers of galaxies in the bins. The paper
            favours the low bins; by default numbers fall linearly from 1.2 to 0.8.

    Returns:
        A survey of `bins * subsets` slices, in order of photo-z.

    Example:
        >>> survey = csst_survey()
        >>> survey.nz.weights.shape, round(float(survey.density_arcmin2.sum()), 3)
        ((32, 23), 26.0)
    """
    fractions = _slice_fractions(bins, subsets, bin_fractions)
    planes = np.asarray(as_floating("z", z))
    if planes.ndim != 1 or planes.size == 0 or not np.all(np.diff(planes) > 0):
        raise ValueError(f"z must list increasing source planes, not {planes}")
    if np.ndim(density_arcmin2) != 0:
        raise ValueError("density_arcmin2 must be one number, for all galaxies together")

    with jax.ensure_compile_time_eval():
        nodes, mass = _true_redshifts(photoz, sigma_z, z_max)
        if z_max is not None:
            last = np.asarray(z_max, planes.dtype)
            nodes, planes = np.minimum(nodes, last), np.unique(np.minimum(planes, last))
        beyond = mass[nodes > planes[-1]].sum() / mass.sum()
        if beyond > 0.01:
            raise ValueError(
                f"z ends at {planes[-1]:g}, with {beyond:.1%} of the galaxies beyond it: "
                "extend it, or drop them with z_max"
            )
        slices = _cut_by_photoz(nodes, mass, sigma_z, fractions)
        sharing = np.stack([np.interp(nodes, planes, row) for row in np.eye(len(planes))], axis=1)
        nz = RedshiftDistribution(planes, slices @ sharing)
        return Survey(nz, mass.sum() * fractions * np.asarray(density_arcmin2), sigma_e, bins)


def _slice_fractions(
    bins: int | np.integer, subsets: int | np.integer, bin_fractions: Values | None
) -> np.ndarray:
    if bins < 1 or subsets < 1:
        raise ValueError(f"bins and subsets must be at least 1, not {bins} and {subsets}")
    shares = np.linspace(1.2, 0.8, bins) if bin_fractions is None else np.asarray(bin_fractions)
    if shares.shape != (bins,) or not np.all((shares > 0) & (shares < np.inf)):
        raise ValueError(f"bin_fractions must be {bins} positive numbers, not {bin_fractions}")
    return np.repeat(shares / shares.sum() / subsets, subsets)


def _true_redshifts(
    photoz: RedshiftDistribution | None, sigma_z: Values, z_max: Values | None
) -> tuple[np.ndarray, np.ndarray]:
    """Nodes, and the fraction of all galaxies that survives at each."""
    if photoz is None:
        grid = np.arange(0.005, 4, 0.01)
        photoz = RedshiftDistribution(grid, (grid**2 * np.exp(-grid / 0.3))[None])
    if len(photoz.weights) != 1:
        raise ValueError(f"photoz must be one distribution, but has {len(photoz.weights)} bins")
    mass = np.asarray(deconvolve_photoz(photoz, sigma_z).weights[0], float)
    mass /= mass.sum()
    if z_max is not None:
        edges = np.asarray(cell_edges(photoz.z))
        mass *= np.clip((np.asarray(z_max, float).item() - edges[:-1]) / np.diff(edges), 0, 1)
        if not mass.sum() > 0:
            raise ValueError(f"z_max is {z_max}, which leaves no galaxies")
    return np.asarray(photoz.z), mass


def _cut_by_photoz(
    nodes: np.ndarray, mass: np.ndarray, sigma_z: Values, fractions: np.ndarray
) -> np.ndarray:
    """The mass `(slice, node)` between the photo-z quantiles that give `fractions`."""
    grid = np.linspace(0, nodes[-1] + 6 * np.asarray(sigma_z) * (1 + nodes[-1]), 2001)
    joint = np.asarray(photoz_probability(nodes, grid, sigma_z), float) * mass
    below = np.pad(joint, ((1, 0), (0, 0))).cumsum(0)
    cdf = below.sum(1) / below[-1].sum()
    quantiles = np.append(0, fractions.cumsum())
    return np.diff([np.interp(quantiles, cdf, column) for column in below.T]).T
