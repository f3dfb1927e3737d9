"""The part of a posterior that has a closed form: linear summaries and a linear-Gaussian fit."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens.networks import Standardiser
from jaxlens.networks.ridge import affine, linear_summaries, polynomials, ridge, tame, with_ones


class Conditioning(eqx.Module):
    """Turns data into the condition of a flow, and sets the units of the flow's values.

    The flow models `root^-1 (stretched theta - mean)`, where `mean` is linear in the
    summaries. Conditions are held within the range that the flow was trained on.

    Attributes:
        scaling: Standardises the data.
        projection: From standardised data, followed by a 1, to the summaries.
        condition_range: The limits of the condition, which is the summaries followed by
            the data. Limits of zero hide a feature from the flow.
        regression: From the summaries, followed by a 1, to the mean.
        mean_range: The limits of the mean. They keep a remote observation from pressing
            a bounded parameter closer to its edge than floating point resolves.
        root: The Cholesky factor of the covariance about the mean.
    """

    scaling: Standardiser
    projection: np.ndarray | Array
    condition_range: np.ndarray | Array
    regression: np.ndarray | Array
    mean_range: np.ndarray | Array
    root: np.ndarray | Array

    def __call__(self, x: Array) -> tuple[Array, Array]:
        """The condition and the mean for data of shape (..., feature)."""
        # Clipping keeps the product finite; nothing so remote is a meaningful observation.
        scaled = jnp.clip(self.scaling(x), -1e12, 1e12)
        summaries = tame(affine(scaled, self.projection))
        condition = jnp.concatenate([summaries, tame(scaled)], axis=-1)
        mean = affine(summaries, self.regression)
        return hold(condition, self.condition_range), hold(mean, self.mean_range)


def fit_conditioning(
    stretched: np.ndarray,
    bounded: np.ndarray,
    x: np.ndarray,
    groups: np.ndarray,
    training: np.ndarray,
) -> tuple[Conditioning, np.ndarray, np.ndarray]:
    """Fit to the `training` rows alone; return also every row's flow value and condition.

    The summaries are ridge predictions of polynomials of the parameters. Those of a
    training row come from a fit that left its simulation out. Otherwise they would be
    better than any observation's, and the flow would learn to be overconfident.
    """
    stretched = stretched.astype(float)
    scaling = Standardiser.fit(x[training])
    scaled = np.clip((x.astype(float) - scaling.centre) / scaling.scale, -1e12, 1e12)
    targets = polynomials(stretched[training])
    projection, summaries = linear_summaries(scaled, targets, groups, training)
    summaries = tame(summaries)

    design = with_ones(summaries)
    regression, _ = ridge(
        design[training], stretched[training], np.ones(len(training)), groups[training], [0]
    )
    means = design @ regression
    residuals = stretched - means
    covariance = np.atleast_2d(np.cov(residuals[training].T))
    root = np.linalg.cholesky(covariance + 1e-10 * np.diag(stretched.var(axis=0)))
    values = np.linalg.solve(root, residuals.T).T
    conditions = np.concatenate([summaries, tame(scaled)], axis=1)
    mean_range = np.where(bounded, extremes(means), [[-np.inf], [np.inf]])
    fields = projection, extremes(conditions), regression, mean_range, root
    conditioning = Conditioning(scaling, *(field.astype(x.dtype) for field in fields))
    return conditioning, values.astype(x.dtype), conditions.astype(x.dtype)


def extremes(rows: np.ndarray) -> np.ndarray:
    """The least and the greatest value of each column."""
    return np.stack([rows.min(axis=0), rows.max(axis=0)])


def hold(values: Array, limits: np.ndarray | Array) -> Array:
    """Clip each column to limits like those of `extremes`."""
    return jnp.clip(*jnp.broadcast_arrays(values, limits[0], limits[1]))
