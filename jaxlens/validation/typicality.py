"""Does the observation lie among the simulations?"""

import math

import equinox as eqx
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values, require
from jaxlens.inference.calibration import finite_table
from jaxlens.networks.data import host_rng
from jaxlens.validation._inputs import as_real, as_vector, enough_groups

_NEIGHBOURS = 5


class Typicality(eqx.Module):
    """The result of `assess_typicality`. A small p-value means "unlike the simulations".

    Attributes:
        p_value: That of all the observed rows together. Judge the sky by this one.
        row_p_values: That of each row alone, (row,). One in twenty is below 0.05 by chance.
        set_size: How many rows were averaged at once. The test is strongest if that is all.
    """

    p_value: float
    row_p_values: np.ndarray
    set_size: int


def observation_p_value(
    key: Array, observed: Values, x: Values, *, groups: Values | None = None
) -> float:
    """How often a new simulation lies at least as far from the others as the observation.

    A random half of the simulations defines the distance: the mean over the five nearest
    rows, after whitening. So an observation stands out if it breaks a correlation or leaves
    a curved surface, though every feature is within its range. The other half ranks that
    distance, each simulation counting once. For an observation drawn as the simulations
    were, the result is 0.05 or less at most 5% of the time, and likewise at every level.
    It is at least 1 / (1 + half the number of simulations).

    Args:
        key: Splits the simulations.
        observed: The data, (feature,).
        x: Simulated data that no compressor was trained on, (row, feature).
        groups: The simulation behind each row, if rows share them. At least 40 are needed.
    """
    x = finite_table("x", x)
    observed = as_vector("observed", observed, x.shape[1])
    return assess_typicality(key, observed, x, groups=groups).p_value


def assess_typicality(
    key: Array, observed: Values, x: Values, *, groups: Values | None = None
) -> Typicality:
    """Test observations that share their parameters, such as patches of one sky, against mocks.

    Each row is tested as by `observation_p_value`. For the rows together, the chi-squared of
    their mean about the nearest simulations is ranked among those of other simulations' means.
    That finds an offset far smaller than the scatter of one row. So give each simulation as many
    rows as `observed` has, made at one cosmology and as dependent as those are. Use 200
    simulations or more: with a few dozen, the test is as valid but finds little.

    If over a tenth of them have fewer rows, `observed` is tested in sets of that many, and the
    result is e times the geometric mean of their p-values ("Combining p-values via averaging",
    arXiv:1212.4966). That is valid for any dependence, but is cautious and finds much less.

    False alarms are counted over the parameters of the simulations, not at each of them. A
    change in the data that a change of the parameters can imitate is not found, and it is the
    one that biases a posterior: passing this test does not show that a posterior is calibrated.

    Args:
        key: Splits the simulations.
        observed: The data, (row, feature), or (feature,) for one row.
        x: Simulated data that no compressor was trained on, (row, feature).
        groups: The simulation behind each row of `x`. At least 40 are needed.

    Example:
        >>> import jax
        >>> rng = np.random.default_rng(0)
        >>> x, sky = rng.normal(size=(2000, 3)), rng.normal(1, 1, size=(20, 3))
        >>> found = assess_typicality(jax.random.key(0), sky, x, groups=np.arange(2000) // 20)
        >>> found.p_value < 0.02, bool(np.median(found.row_p_values) > 0.1)
        (True, True)
    """
    from scipy.spatial import KDTree

    x, observed = finite_table("x", x), np.atleast_2d(as_real("observed", observed))
    require(
        observed.shape[1:] == x.shape[1:] and len(observed) > 0,
        f"observed must have shape (row, {x.shape[1]}), not {observed.shape}",
    )
    labels = enough_groups(groups, x)
    counts = np.bincount(labels)
    ranking = host_rng(key).permutation(len(counts)) % 2 == 0
    known = x[~ranking[labels]].astype(float)
    rows = np.vstack([x, observed.astype(x.dtype)]) - known.mean(axis=0)
    rows /= np.maximum(known.std(axis=0), 1e-100)
    known = rows[: len(x)][~ranking[labels]]
    variances, axes = np.linalg.eigh(known.T @ known / len(known))
    # With few rows for each feature, the smallest variances are underestimated.
    whitening = axes / np.sqrt(abs(variances) + (x.shape[1] / len(known)) ** 2)

    tested = rows[np.append(ranking[labels], np.ones(len(observed), bool))]
    distances = KDTree(known @ whitening).query(tested @ whitening, _NEIGHBOURS)[0].mean(axis=1)
    shares = 1 / counts[labels[ranking[labels]]]
    p_values = row_p_values = _rank(distances, shares, ranking.sum())

    size = min(len(observed), int(np.quantile(counts, 0.1, method="lower")))
    if size > 1:
        ranking, fitting = ranking & (counts >= size), ~ranking & (counts >= size)
        starts = np.add.outer(counts.cumsum() - counts, range(size))
        sets = labels.argsort(kind="stable").take(starts, mode="clip")
        own = np.resize(np.arange(len(x), len(rows)), (math.ceil(len(observed) / size), size))
        means = rows[np.vstack([sets[ranking], own])].mean(axis=1)
        distances = _set_distances(means, rows[sets[fitting]], whitening)
        p_values = _rank(distances, np.ones(ranking.sum()), ranking.sum())
    if len(p_values) > 1 and (least := math.e / (1 + ranking.sum())) > 0.05:
        raise ValueError(f"x has too few simulations, since no p-value could be below {least:.2f}")
    merged = min(len(p_values), math.e) * np.prod(p_values ** (1 / len(p_values)))
    return Typicality(min(float(merged), 1.0), row_p_values, size)


def _rank(distances: np.ndarray, shares: np.ndarray, simulations: np.integer) -> np.ndarray:
    """The p-values of the distances that follow those of the simulations' rows."""
    usual, found = np.split(distances, [len(shares)])
    return np.minimum((1 + (usual >= found[:, None]) @ shares) / (1 + simulations), 1)


def _set_distances(means: np.ndarray, sets: np.ndarray, whitening: np.ndarray) -> np.ndarray:
    """The chi-squared of each mean about the nearest of the known `(set, row, feature)`.

    Those have similar parameters. Their means show how the parameters can move a mean there,
    and their rows how noise can, which may differ a hundredfold across the prior.
    """
    centres, (count, size, features) = sets.mean(axis=1), sets.shape
    scatter, white = (sets - centres[:, None]) @ whitening, centres @ whitening

    def distance(mean: np.ndarray) -> float:
        near = np.sum((centres - mean) ** 2, axis=1).argsort()[
            : max(_NEIGHBOURS, math.isqrt(count))
        ]
        rows, freedom = np.concatenate(scatter[near]), len(near) * (size - 1)
        noise = rows.T @ rows / freedom
        noise += np.eye(features) * (np.trace(noise) / freedom + 1e-9)
        offset = mean @ whitening - white[near].mean(axis=0)
        return float(offset @ np.linalg.solve(np.cov(white[near].T) + noise / size, offset))

    return np.array([distance(mean) for mean in means])
