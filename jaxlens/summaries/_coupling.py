"""How masks couple modes, in float64 on the host.

For two fields of spins m and n, the coupling acts separately on these channels:

=======  =========================
(m, n)   spectrum
=======  =========================
(0, 0)   TT
(2, 0)   TE + i TB
(2, 2)   EE + BB + i (BE - EB)
(2, -2)  EE - BB + i (BE + EB)
=======  =========================

Each table is `(pair, band, node)`: for each pair of masks, the mean coupled power
in a band per unit of true power at a node.
"""

import functools
import math
import warnings
from collections.abc import Callable

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Inexact

from jaxlens._arrays import require
from jaxlens.geometry import Patch, Sphere
from jaxlens.geometry.wigner import wigner_d
from jaxlens.summaries.bands import (
    CROSS,
    SCALAR,
    SHEAR,
    BandPlan,
    band_of,
    fourier_plane,
    to_device,
)

Channel = tuple[int, int]
#: Gives the table of a channel for some pairs (i, j) of masks, numbered row by row.
Tabulator = Callable[[Channel, np.ndarray], np.ndarray]

#: For each kind of spectra, its channels.
CHANNELS: dict[tuple[str, ...], list[Channel]] = {
    SCALAR: [(0, 0)],
    CROSS: [(2, 0)],
    SHEAR: [(2, 2), (2, -2)],
}
#: The matrices from components to channels. Their columns are orthogonal as real vectors.
TO_CHANNELS = {
    SCALAR: np.array([[1]]),
    CROSS: np.array([[1, 1j]]),
    SHEAR: np.array([[1, -1j, 1j, 1], [1, 1j, 1j, -1]]),
}
#: Beyond this condition number, neighbouring bands are nearly degenerate.
_WORST_CONDITION = 100


class Coupling(eqx.Module):
    """The coupling of one kind of spectra. A shared mask has one pair.

    Attributes:
        matrix: From true spectra, before the beam, to coupled band powers.
        inverse: From coupled band powers to decoupled ones.
        white: The coupled band powers of white noise of unit level.
    """

    matrix: Inexact[Array, "channel pair band node"]
    inverse: Inexact[Array, "channel pair band band"]
    white: Float[Array, " band"]


def nodes(geometry: Sphere | Patch) -> np.ndarray:
    """The multipoles at which true spectra are tabulated."""
    if isinstance(geometry, Sphere):
        return np.arange(3.0 * geometry.nside)
    ny, nx = geometry.shape
    return fourier_plane(geometry)[0][: ny // 2 + 1, : nx // 2 + 1].ravel()


def sphere_mask_power(masks: np.ndarray, lmax: int, iterations: int) -> np.ndarray:
    """The cross-spectra `(mask, mask, lmax + 1)` of HEALPix masks."""
    import healpy

    alm = [healpy.map2alm(mask, lmax, iter=iterations) for mask in masks]
    return np.array([[healpy.alm2cl(a, b) for b in alm] for a in alm])


def patch_mask_power(masks: np.ndarray) -> np.ndarray:
    """The same for flat masks, as the mean products `(mask, mask, ny, nx)` at each lag."""
    modes = np.fft.rfft2(masks, norm="forward")
    return np.fft.irfft2(modes.conj()[:, None] * modes, masks.shape[1:], norm="forward")


def couplings(
    power: np.ndarray, bands: BandPlan, beams: dict[int, np.ndarray]
) -> dict[tuple[str, ...], Coupling]:
    """Tabulate and invert the coupling of each kind of spectra that the beams' spins allow."""
    geometry, edges = bands.geometry, bands.ell_edges
    assert isinstance(geometry, Sphere | Patch)
    ell = nodes(geometry)
    inside = band_of(ell, edges) == np.arange(len(edges) - 1)[:, None]
    first, second = np.triu_indices(len(power))
    if isinstance(geometry, Sphere):
        mean = inside / inside.sum(1, keepdims=True)
        white = {spin: mean @ (ell >= spin) for spin in beams}
        table = _sphere_tables(power, mean, math.ceil(edges[-1]))
    else:
        white = dict.fromkeys(beams, np.ones(len(inside)))
        table = _patch_tables(power, geometry, edges)

    result, condition = {}, 1.0
    for kind, channels in CHANNELS.items():
        m, n = channels[0]
        if m not in beams or n not in beams:
            continue
        require(white[m] > 0, "ell_edges has a band below ell = 2, where shear has no modes")
        pairs = np.arange(len(power) ** 2) if kind == CROSS else first * len(power) + second
        matrix = np.stack([table(channel, pairs) for channel in channels]) * (beams[m] * beams[n])
        binned = matrix @ inside.T
        diagonal = binned.diagonal(axis1=2, axis2=3)[:, :, None]
        require(diagonal != 0, "beam is zero throughout a band of ell_edges")
        condition = max(condition, np.linalg.cond(binned / diagonal).max())
        parts = matrix, np.linalg.inv(binned), white[m]
        result[kind] = Coupling(*(to_device(x, geometry) for x in parts))
    if condition > _WORST_CONDITION:
        warnings.warn(
            f"the mask does not resolve these bands: their coupling has condition number "
            f"{condition:.2g}, so decoupled spectra are unreliable. Widen the bands of ell_edges",
            UserWarning,
            stacklevel=3,
        )
    return result


def _sphere_tables(power: np.ndarray, mean: np.ndarray, top: int) -> Tabulator:
    """Average the rows of M_ll' by `mean (band, node)`, which is zero from ell = `top` on.

    M_ll' = (l' + 1/2) integral of xi(x) d^l_mn(x) d^l'_mn(x) dx, with xi the masks'
    correlation function. The integrand is a polynomial, so the quadrature is exact.
    """
    from scipy.special import roots_legendre

    ell, mask_ell = np.arange(mean.shape[1]), np.arange(power.shape[2])
    x, weights = roots_legendre((mask_ell.size + ell.size + top) // 2)
    terms = power.reshape(-1, mask_ell.size) * (2 * mask_ell + 1) / (4 * np.pi)
    legendre = wigner_d(max(mask_ell.size, ell.size) - 1, 0, 0, x)
    xi = terms @ legendre[: mask_ell.size] * weights

    @functools.cache
    def functions(m: int, n: int) -> np.ndarray:
        if n < 0:  # The nodes are symmetric about 0.
            return functions(m, -n)[:, ::-1] * (-1.0) ** ell[:, None]
        return wigner_d(ell.size - 1, m, n, x) if m else legendre[: ell.size]

    def table(channel: Channel, pairs: np.ndarray) -> np.ndarray:
        d = functions(*channel)
        rows = (xi[pairs, None] * (mean @ d)).reshape(-1, x.size)
        return (rows @ d.T * (ell + 0.5)).reshape(len(pairs), *mean.shape)

    return table


def _patch_tables(power: np.ndarray, patch: Patch, edges: tuple[float, ...]) -> Tabulator:
    """Sum over each band by a circular convolution.

    Two wavevectors are coupled by the masks' power at their difference, times the
    turn of the spin between them.
    """
    ell, turn = fourier_plane(patch)
    band = band_of(ell, edges)
    # The mirror image of a Nyquist wavevector is not its opposite, so its turn differs.
    mirror = np.roll(turn[::-1, ::-1], (1, 1), (0, 1))
    phases = {(0, 0): 1, (2, 2): 1, (2, 0): turn, (2, -2): turn * mirror}

    def table(channel: Channel, pairs: np.ndarray) -> np.ndarray:
        xi, phase, rows = power.reshape(-1, *patch.shape)[pairs], phases[channel], []
        for inside in (band == b for b in range(len(edges) - 1)):
            lags = np.fft.fft2(inside * np.conj(phase) / inside.sum())
            rows.append(_fold(_fold(np.fft.ifft2(xi * lags) * phase)).reshape(len(xi), -1))
        return np.stack(rows, axis=1)

    return table


def _fold(plane: np.ndarray) -> np.ndarray:
    """Add the last axis's negative frequencies to its positive ones, and swap the last axes."""
    n = plane.shape[-1]
    half = plane[..., : n // 2 + 1].copy()
    half[..., 1 : (n + 1) // 2] += plane[..., : n // 2 : -1]
    return half.swapaxes(-1, -2)
