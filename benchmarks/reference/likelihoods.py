"""The densities of likelihood estimation in float64, and a survey whose likelihood is known."""

import numpy as np
from scipy import stats
from scipy.special import log_softmax, logsumexp, softmax

from benchmarks.reference.flows import limited, silu, spline

#: The edges of the DES paper's prior on (Omega_m, S8, w).
LOW, HIGH = np.array([0.15, 0.5, -1]), np.array([0.52, 1, -1 / 3])
_NOISE = np.array([[0.04, 0, 0], [-0.01, 0.025, 0], [0.05, -0.1, 0.25]])


def _layer(weights, name, index, inputs):
    return weights[f"{name}/kernel"][index] @ inputs + weights[f"{name}/bias"][index][:, 0]


def maf_log_prob(weights, value, condition):
    """One value of one flow, a coordinate at a time, from `storage.module_arrays`."""
    value, total = np.array(value, float), 0.0
    size = len(value)
    for layer, active in enumerate(weights["active"]):
        if not active.any():
            continue
        degree = np.arange(len(active)) % size
        first, second, given = np.zeros(len(active)), np.zeros(len(active)), value.copy()
        for k in range(size):
            new = (degree == k) & (active > 0)
            inputs = np.concatenate([np.where(np.arange(size) < k, given, 0), condition])
            first[new] = silu(_layer(weights, "entry", layer, inputs))[new]
            second[new] = silu(_layer(weights, "hidden", layer, first))[new]
            shift, raw, *knots = _layer(weights, "exit", layer, first + second)[k::size]
            moved = (given[k] - shift) * np.exp(limited(raw, 4.0))
            value[k], log_slope = spline(moved, np.array(knots)) if knots else (moved, 0)
            total += limited(raw, 4.0) + log_slope
        value = value[::-1]
    return total + stats.norm.logpdf(value).sum()


def mdn_log_prob(weights, value, condition):
    """One value of one mixture, by SciPy's multivariate normal."""
    size, active = len(value), weights["active"]
    first = silu(_layer(weights, "entry", ..., np.asarray(condition, float))) * active[0]
    units = first + silu(_layer(weights, "hidden", ..., first)) * active[0]
    rows = _layer(weights, "exit", ..., units).reshape(len(active), -1)[active.any(axis=1)]
    densities = []
    for row in rows:
        matrix = row[1 + size :].reshape(size, size)
        root = np.exp(limited(np.diag(matrix), 8.0))[:, None] * (np.tril(matrix, -1) + np.eye(size))
        covariance = np.linalg.inv(root.T @ root)
        densities.append(stats.multivariate_normal.logpdf(value, row[1 : 1 + size], covariance))
    return logsumexp(log_softmax(rows[:, 0]) + densities)


def slcp_log_likelihood(theta, x):
    """The task SLCP of arXiv:2101.04653, for rows of `theta`: four points from one Gaussian."""
    mean_a, mean_b, root_a, root_b, slope = np.asarray(theta, float).T[:, :, None]
    a, b = root_a**2 + 1e-12, root_b**2 + 1e-12
    u = (x[::2] - mean_a) / a
    v = (x[1::2] - mean_b) / b * np.cosh(slope) - u * np.sinh(slope)
    return (np.log(np.cosh(slope) / (2 * np.pi * a * b)) - (u**2 + v**2) / 2).sum(axis=1)


def slcp_log_evidence(x, n=100):
    """Its mean over the prior, by quadrature of the two widths and the slope.

    The two means are Gaussian given those: the first is integrated on nodes, the second exactly.
    """
    from scipy.special import ndtr, ndtri

    a, b = np.geomspace(1e-3, 9, n)[:, None, None], np.geomspace(1e-3, 9, n)[:, None]
    steps = np.log(9e3) / (n - 1) * np.r_[0.5, np.ones(n - 2), 0.5]
    centre, scatter = x.reshape(4, 2).mean(axis=0), 3 * np.cov(x.reshape(4, 2).T)
    below, above = (ndtr(2 * (edge - centre[0]) / a) for edge in (-3, 3))
    u = ndtri(np.clip(below + (above - below) * (np.arange(16) + 0.5) / 16, 1e-15, 1 - 1e-15))
    total = 0.0
    for slope in (np.arange(n) + 0.5) * 6 / n - 3:
        cosh, sinh = np.cosh(slope), np.sinh(slope)
        low, high = (ndtr(2 * (edge - centre[1]) / b * cosh - u * sinh) for edge in (-3, 3))
        inside = (above - below) * (high - low).mean(axis=-1, keepdims=True)
        chi2 = cosh**2 * (scatter[0, 0] / a**2 + scatter[1, 1] / b**2)
        chi2 -= 2 * cosh * sinh * scatter[0, 1] / (a * b)
        density = (cosh / (2 * np.pi * a * b)) ** 3 / 4 * np.exp(-chi2 / 2) * inside
        total += steps @ (density * np.sqrt(a * b))[..., 0] @ steps * 6 / n
    return np.log(total / 6**5)


def gower_street_design(folder):
    """(Omega_m, S8, w) of the 791 runs."""
    file = folder / "gower_street" / "gower_street_runs.csv"
    omega_m, sigma8, w = np.loadtxt(file, delimiter=",", skiprows=2, usecols=(3, 4, 5)).T
    return np.column_stack([omega_m, sigma8 * np.sqrt(omega_m / 0.3), w])


def _response(theta):
    omega_m, s8, w = theta.T
    mean = [0.3 * np.log(omega_m), s8**2 / 1.6 * (omega_m / 0.3) ** (0.1 * (1 + w)), w + omega_m]
    return np.column_stack(mean), s8[:, None] / 0.8


def simulate(rng, theta):
    """Three curved, saturating summaries with DES-like errors that grow with S8."""
    mean, amplitude = _response(theta)
    return np.tanh(mean + amplitude * rng.normal(size=mean.shape) @ _NOISE.T)


def exact_moments(nodes, x):
    """Posterior means and deviations for rows of `x`, given many draws from the prior."""
    mean, amplitude = _response(nodes)
    a, b = np.linalg.solve(_NOISE, mean.T), np.linalg.solve(_NOISE, np.arctanh(x).T)
    chi2 = ((a**2).sum(0)[:, None] - 2 * a.T @ b + (b**2).sum(0)) / amplitude**2
    weights = softmax(-chi2 / 2 - 3 * np.log(amplitude), axis=0).T
    return weights @ nodes, np.sqrt(weights @ nodes**2 - (weights @ nodes) ** 2)
