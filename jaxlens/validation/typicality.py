"""Does the observation lie among the simulations?"""

import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values
from jaxlens.inference.calibration import finite_table
from jaxlens.networks.data import host_rng
from jaxlens.validation._inputs import as_vector, enough_groups

_NEIGHBOURS = 5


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
    from scipy.spatial import KDTree

    x = finite_table("x", x)
    observed = as_vector("observed", observed, x.shape[1]).astype(x.dtype)
    labels = enough_groups(groups, x)
    ranking = host_rng(key).permutation(labels.max() + 1) % 2 == 0
    known = x[~ranking[labels]].astype(float)
    tested = np.vstack([observed, x[ranking[labels]]])

    centre, scale = known.mean(axis=0), np.maximum(known.std(axis=0), 1e-100)
    known, tested = (known - centre) / scale, (tested - centre) / scale
    variances, axes = np.linalg.eigh(known.T @ known / len(known))
    # With few rows for each feature, the smallest variances are underestimated.
    whitening = axes / np.sqrt(abs(variances) + (x.shape[1] / len(known)) ** 2)
    distances = KDTree(known @ whitening).query(tested @ whitening, _NEIGHBOURS)[0].mean(axis=1)
    shares = 1 / np.bincount(labels)[labels[ranking[labels]]]
    return min(float((1 + shares @ (distances[1:] >= distances[0])) / (1 + ranking.sum())), 1.0)
