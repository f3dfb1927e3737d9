"""Parameters for a set of simulations, spread more evenly than chance would spread them."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import whole_number
from jaxlens.inference.prior import Prior, factors, from_quantiles
from jaxlens.networks.data import host_rng


def quasi_random_design(
    key: Array, prior: Any, n: int | np.integer, *, method: str = "sobol"
) -> Float[np.ndarray, "n parameter"]:
    """Draw parameters that follow a prior without the clumps and gaps of random draws.

    A scrambled low-discrepancy sequence goes through the prior's inverse distribution
    functions, as in section 4.2 of "Dark Energy Survey Year 3 results: likelihood-free,
    simulation-based wCDM inference", arXiv:2403.02314. Each row on its own is a draw from
    the prior. With the same key, a longer design begins with the shorter one.

    Args:
        key: Scrambles the sequence.
        prior: What `Prior.from_numpyro` takes; a list may also hold `LogUniform` entries.
        n: The number of rows. Sobol's sequence is most even at powers of 2.
        method: "sobol" or "halton".

    Returns:
        A float64 NumPy array of shape (row, parameter).

    Example:
        >>> import jax, numpyro.distributions as dist
        >>> prior = [dist.Uniform(0, 4), dist.LogUniform(0.06, 0.14)]
        >>> theta = quasi_random_design(jax.random.key(0), prior, 64)
        >>> np.bincount(theta[:, 0].astype(int))
        array([16, 16, 16, 16])
    """
    import numpyro.distributions as dist

    blocks = factors(prior)
    logarithmic = [isinstance(block, dist.LogUniform) for block in blocks]
    priors = [
        Prior.from_numpyro(block.base_dist if log else block)
        for block, log in zip(blocks, logarithmic, strict=True)
    ]
    ends = np.cumsum([part.dimensions for part in priors])
    cube = unit_cube(host_rng(key), whole_number("n", n), int(ends[-1]), method)
    columns = map(from_quantiles, priors, np.split(cube, ends[:-1], axis=1))
    return np.hstack([np.exp(c) if log else c for c, log in zip(columns, logarithmic, strict=True)])


def unit_cube(
    rng: np.random.Generator, n: int, dimensions: int, method: str = "sobol"
) -> np.ndarray:
    """The first `n` points of a scrambled sequence, strictly inside the unit cube."""
    from scipy.stats import qmc

    if method == "sobol":
        points = qmc.Sobol(dimensions, seed=rng).random_base2((n - 1).bit_length())[:n]
    elif method == "halton":
        points = qmc.Halton(dimensions, seed=rng).random(n)
    else:
        raise ValueError(f"method must be 'sobol' or 'halton', not {method!r}")
    return np.clip(points, 2.0**-31, 1 - 2.0**-31)
