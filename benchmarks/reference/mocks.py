"""Eq. 14 of arXiv:2403.02314 as it is written: a sum over source planes, with healpy."""

import healpy as hp
import numpy as np
from scipy.integrate import cumulative_trapezoid, solve_ivp


def shear_of(kappa, lmax):
    nside = hp.get_nside(kappa)
    ell = np.maximum(np.arange(lmax + 1.0), 1)
    factor = np.sqrt((ell + 2) * (ell - 1) / (ell * (ell + 1)))
    e = hp.almxfl(hp.map2alm(kappa, lmax, iter=0), factor)
    q, u = hp.alm2map_spin([e, 0 * e], nside, 2, lmax)
    return q + 1j * u


def growth(Omega_m, w0, z):
    def slopes(log_a, state):
        matter = Omega_m / (Omega_m + (1 - Omega_m) * np.exp(-3 * w0 * log_a))
        drag = 0.5 - 1.5 * w0 * (1 - matter)
        return state[1], 1.5 * matter * state[0] - drag * state[1]

    solution = solve_ivp(slopes, (-12, 0), (1, 1), dense_output=True, rtol=1e-9).sol
    return solution(-np.log1p(z))[0] / solution(0)[0]


def plane_weights(Omega_m, w0, z_edges, z_source):
    """The convergence of each source plane per unit overdensity of each shell."""
    z = np.linspace(0, max(z_edges[-1], z_source.max()), 20001)
    hubble = np.sqrt(Omega_m * (1 + z) ** 3 + (1 - Omega_m) * (1 + z) ** (3 + 3 * w0))
    chi = cumulative_trapezoid(1 / hubble, z, initial=0)
    reach = np.minimum(np.asarray(z_edges)[None], z_source[:, None])
    first, second = (
        np.diff(np.interp(reach, z, cumulative_trapezoid((1 + z) * chi**n, chi, initial=0)))
        for n in (1, 2)
    )
    return 1.5 * Omega_m * (first - second / np.interp(z_source, z, chi)[:, None])


def shear_planes(Omega_m, w0, delta, z_edges, z_source, lmax):
    """Born shear, summed before it is transformed."""
    kappa = plane_weights(Omega_m, w0, z_edges, z_source).astype(delta.dtype) @ delta
    return np.stack([shear_of(plane, lmax) for plane in kappa])


def mock_shear(
    Omega_m, w0, delta, z_edges, z, nz, lmax, A_IA, eta_IA, m, source_bias, noise, pixels=...
):
    """`nz` is `(bin, len(z))`, normalised. `noise` and the result are `(bin, pixels)`."""
    gamma, delta = np.stack([shear_of(shell, lmax)[pixels] for shell in delta]), delta[:, pixels]
    lensing = plane_weights(Omega_m, w0, z_edges, z)
    aligned = -A_IA * 0.01388 * Omega_m / growth(Omega_m, w0, z) * ((1 + z) / 1.62) ** eta_IA
    holder = np.searchsorted(z_edges, z) - 1
    signal, number = 0, 0
    for shell in range(len(delta)):
        inside = nz * (holder == shell)
        weights = inside @ lensing
        weights[:, shell] += inside @ aligned
        galaxies = 1 + source_bias * delta[shell]
        summed = weights[:, : shell + 1] @ gamma[: shell + 1].view(gamma.real.dtype)
        signal += galaxies * summed.view(complex)
        number += np.outer(inside.sum(1), galaxies)
    return (1 + np.asarray(m))[:, None] * signal / number + noise / np.sqrt(number)
