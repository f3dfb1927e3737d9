"""The redshift edges of the recipes' shells."""

import numpy as np

#: The fewest shells of mocks that stand for a real sky. With 12, the nearest bin's spectra
#: are 5% above those of a finer lightcone.
FINE_SHELLS = 32

#: No lognormal field fits a very thin shell.
_THINNEST_REST = 0.1


def shell_edges(count: int, depth: float) -> np.ndarray:
    """Thinner shells nearby keep the spectra of the lowest bin close to Limber's."""
    steps = np.expm1(np.linspace(0, 1, count + 1) ** 1.3 * np.log1p(depth))
    return np.append(steps[:-1], depth)


def edges_through(count: int, depth: float, reach: float) -> tuple[np.ndarray, int]:
    """`shell_edges` with one moved to where N-body runs end, and how many shells they fill."""
    edges = shell_edges(count, depth)
    if reach >= depth:
        return edges, count
    reach = min(reach, depth - _THINNEST_REST)
    near = 1 + int(np.argmin(abs(edges[1:-1] - reach)))
    edges[near] = reach
    return edges, near
