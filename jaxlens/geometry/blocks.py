"""A layout of non-overlapping blocks on the sphere."""

import numpy as np
from jaxtyping import Float


def sky_block_centres() -> tuple[Float[np.ndarray, "27 4"], Float[np.ndarray, "27 4"]]:
    """Centres of 108 non-overlapping 12.8 degree blocks, in 27 groups of four.

    The blocks of a group are neighbours at one declination, as in figure 4 of
    *The Shear-to-Cosmology Paradigm I* (arXiv:2511.22851), which gives no
    coordinates. Ours are nine rows of twelve, 14 degrees apart from declination
    -56 to 56, with alternate rows staggered. They cover 43% of the sky.

    Returns:
        `ra_deg` and `dec_deg`, each `(group, block)`, for `PatchCutter`.

    Example:
        >>> ra_deg, dec_deg = sky_block_centres()
        >>> ra_deg[13].tolist(), dec_deg[13].tolist()
        ([120.0, 150.0, 180.0, 210.0], [0.0, 0.0, 0.0, 0.0])
    """
    row, column = np.mgrid[-4:5, :12]
    return (30.0 * column + 15.0 * (row % 2)).reshape(27, 4), (14.0 * row).reshape(27, 4)
