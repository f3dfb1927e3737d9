"""Active learning: where to run the next simulations."""

import warnings

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import Values, require, whole_number
from jaxlens.inference.likelihood import ExtrapolationWarning, LikelihoodPosterior
from jaxlens.inference.region import excludes, whiten
from jaxlens.networks.data import host_rng
from jaxlens.networks.ridge import with_ones


def propose_simulations(
    key: Array,
    posterior: LikelihoodPosterior,
    x_observed: Values,
    n: int | np.integer,
    *,
    exclusion: float | int | None = None,
    candidates: int | None = None,
) -> Float[np.ndarray, "n parameter"]:
    """Choose parameters that matter for an observation, where the ensemble disagrees.

    They are drawn in proportion to the prior times the standard deviation of the members'
    likelihoods, with a hard exclusion zone round each simulation and each other: sections
    2.5 and 4.2 of "Dark Energy Survey Year 3 results: likelihood-free, simulation-based wCDM
    inference", arXiv:2403.02314. Away from every simulation the members may agree for want
    of data, so they count as disagreeing fully.

    The enlarged design no longer follows the prior, so it suits `fit_nle` only. Parameters
    that the posterior leaves out must still be drawn from their priors. The result reveals
    the posterior: keep it unseen in a blind analysis.

    Args:
        key: Decides the draws.
        posterior: From `fit_nle`, with at least two members.
        x_observed: One observation, (feature,).
        n: The number of new simulations.
        exclusion: The zone's radius, in units in which the simulations so far have unit
            covariance. By default it is half the median distance between neighbours.
        candidates: The posterior samples to choose among; by default `50 n`, or 2,048.

    Returns:
        A NumPy array of shape (row, parameter), within the prior.
    """
    from scipy.spatial import KDTree
    from scipy.special import softmax

    n, weights = whole_number("n", n), np.asarray(posterior.weights, float)
    count = whole_number("candidates", max(2048, 50 * n) if candidates is None else candidates, n)
    require(np.count_nonzero(weights) > 1, "posterior must have at least two members")
    require(np.ndim(x_observed) <= 1, "x_observed must be one observation")
    require(exclusion is None or exclusion >= 0, f"exclusion must be 0 or more, not {exclusion}")
    draw_key, order_key = jax.random.split(key)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ExtrapolationWarning)
        theta = np.asarray(posterior.sample(draw_key, x_observed, count))

    # The candidates follow prior times likelihood, which leaves the relative scatter as weight.
    members = [posterior.member(k).log_likelihood(theta, x_observed) for k in range(len(weights))]
    likelihoods = softmax(np.array(members, float), axis=0)
    scatter = np.sqrt(weights @ (likelihoods / (weights @ likelihoods) - 1) ** 2)
    scatter = np.where(excludes(posterior.region, theta), np.maximum(scatter, 1), scatter)
    order = np.argsort(-scatter / host_rng(order_key).exponential(size=count))

    used, whitening = whiten(np.asarray(posterior.design))
    white, tree = with_ones(theta) @ whitening, KDTree(used)
    radius = np.median(tree.query(used, 2)[0][:, 1]) / 2 if exclusion is None else exclusion
    is_free, chosen = tree.query(white)[0] > radius, []
    for index in order:
        if is_free[index]:
            chosen.append(index)
            if len(chosen) == n:
                return theta[chosen]
            is_free &= np.linalg.norm(white - white[index], axis=1) > radius
    raise ValueError(
        f"only {len(chosen)} of n={n} simulations fit in the posterior with "
        f"exclusion={radius:.3g}: lower exclusion, or raise candidates"
    )
