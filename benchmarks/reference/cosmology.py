"""Background, halofit, Born, Limber and xi+- in plain NumPy and SciPy, in float64."""

import itertools

import numpy as np
from scipy.integrate import cumulative_simpson, quad, simpson, solve_ivp
from scipy.optimize import brentq
from scipy.special import eval_jacobi

HUBBLE_DISTANCE = 2997.92458


def expansion(cosmo, z):
    matter, dark = cosmo.Omega_m, 1 - cosmo.Omega_m
    return np.sqrt(matter * (1 + z) ** 3 + dark * (1 + z) ** (3 + 3 * cosmo.w0))


def matter_fraction(cosmo, z):
    return cosmo.Omega_m * (1 + z) ** 3 / expansion(cosmo, z) ** 2


def distance(cosmo, z):
    def slope(x):
        return HUBBLE_DISTANCE * np.exp(x) / expansion(cosmo, np.expm1(x))

    return np.array([quad(slope, 0, np.log1p(end), epsrel=1e-12)[0] for end in z])


def growth(cosmo, z):
    """Integrate the equation of the growth rate from deep in the matter era."""

    def change(log_a, state):
        rate, matter = state[1], matter_fraction(cosmo, np.expm1(-log_a))
        return rate, 1.5 * matter - rate**2 - rate * (0.5 - 1.5 * cosmo.w0 * (1 - matter))

    run = solve_ivp(change, (-30, 0), (0, 1), "DOP853", dense_output=True, rtol=1e-12, atol=1e-12)
    return np.exp(run.sol(-np.log1p(z))[0] - run.y[0, -1])


def halofit(cosmo, k, linear_today, z):
    """arXiv:1208.2701, from a linear spectrum on a fine, wide, logarithmic grid of k."""
    rows = []
    for redshift, factor in zip(z, growth(cosmo, z), strict=True):
        delta = factor**2 * linear_today * k**3 / (2 * np.pi**2)

        def log_variance(log_r, delta=delta):
            return np.log(np.trapezoid(delta * np.exp(-(k**2) * np.exp(2 * log_r)), np.log(k)))

        log_r, step = brentq(log_variance, -12, 5), 1e-2
        below, above = log_variance(log_r - step), log_variance(log_r + step)
        n, curve = -3 - (above - below) / (2 * step), -(above + below) / step**2
        matter = matter_fraction(cosmo, redshift)
        terms = np.array([1, n, n**2, n**3, n**4, curve, (1 - matter) * (1 + cosmo.w0)])
        a = 10 ** (terms @ [1.5222, 2.8553, 2.3706, 0.9903, 0.2250, -0.6038, 0.1749])
        b = 10 ** (terms @ [-0.5642, 0.5864, 0.5716, 0, 0, -1.5474, 0.2279])
        c = 10 ** (terms @ [0.3698, 2.0404, 0.8161, 0, 0, 0.5869, 0])
        gamma = terms @ [0.1971, -0.0843, 0, 0, 0, 0.8460, 0]
        alpha = abs(terms @ [6.0835, 1.3373, -0.1959, 0, 0, -5.5274, 0])
        beta = terms @ [2.0379, -0.7354, 0.3157, 1.2490, 0.3980, -0.1682, 0]
        y = k * np.exp(log_r)
        two_halo = delta * (1 + delta) ** beta / (1 + alpha * delta) * np.exp(-y / 4 - y**2 / 8)
        one_halo = a * y ** (3 * matter**-0.0307) / (1 + 10 ** (5.2105 + 3.6902 * n) / y**2)
        one_halo /= 1 + b * y ** (matter**-0.0585) + (c * matter**0.0743 * y) ** (3 - gamma)
        rows.append((two_halo + one_halo) * 2 * np.pi**2 / k**3)
    return np.array(rows)


def _path(cosmo, near, far, count):
    z = np.expm1(np.linspace(np.log1p(near), np.log1p(far), count))
    steps = cumulative_simpson(HUBBLE_DISTANCE / expansion(cosmo, z), x=z, initial=0)
    return z, distance(cosmo, [near]) + steps


def lensing_weights(cosmo, z_edges, z_sources):
    weights = np.zeros((len(z_sources), len(z_edges) - 1))
    for s, chi_source in enumerate(distance(cosmo, z_sources)):
        for i, (near, far) in enumerate(itertools.pairwise(np.minimum(z_edges, z_sources[s]))):
            if far > near:
                z, chi = _path(cosmo, near, far, 201)
                weights[s, i] = simpson((1 + z) * chi * (1 - chi / chi_source), x=chi)
    return 1.5 * cosmo.Omega_m / HUBBLE_DISTANCE**2 * weights


def alignment_amplitude(cosmo, z, A_IA, eta_IA):
    return -A_IA * 0.01388 * cosmo.Omega_m / growth(cosmo, z) * ((1 + z) / 1.62) ** eta_IA


def convergence_spectra(cosmo, ell, z_sources, weights, power, z_range, aligned=None):
    """Limber's integral for `power(k, z)`, by Simpson's rule.

    `aligned(z)` is each bin's dn/dz times the amplitude of its alignments.
    """
    z, chi = _path(cosmo, max(z_range[0], 1e-6), z_range[1], 2001)
    efficiency = weights @ np.maximum(1 - chi / distance(cosmo, z_sources)[:, None], 0)
    kernel = 1.5 * cosmo.Omega_m / HUBBLE_DISTANCE**2 * (1 + z) * efficiency
    if aligned is not None:
        kernel = kernel + aligned(z) * expansion(cosmo, z) / (HUBBLE_DISTANCE * chi)
    values = power((ell[:, None] + 0.5) / chi, z)
    pairs = zip(*np.triu_indices(len(weights)), strict=True)
    return np.array([simpson(kernel[i] * kernel[j] * values, x=chi) for i, j in pairs])


def bin_averaged_correlation(spectra, edges_arcmin, angles=24):
    """xi+ and xi- from convergence `spectra` at ell = 2, 3, ..., by a sum over all of them."""
    ell = np.arange(spectra.shape[-1])[:, None] + 2
    e_mode = spectra * ((2 * ell + 1) / (4 * np.pi) * (ell + 2) * (ell - 1) / (ell * (ell + 1))).T
    t, dt = np.polynomial.legendre.leggauss(angles)
    plus, minus = [], []
    for near, far in itertools.pairwise(np.cos(np.radians(np.asarray(edges_arcmin) / 60))):
        x = (near + far + (near - far) * t) / 2
        plus.append(e_mode @ (eval_jacobi(ell - 2, 0, 4, x) * (1 + x) ** 2 / 4) @ dt / 2)
        minus.append(e_mode @ (eval_jacobi(ell - 2, 4, 0, x) * (1 - x) ** 2 / 4) @ dt / 2)
    return np.stack(plus, -1), np.stack(minus, -1)
