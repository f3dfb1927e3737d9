"""The matter power spectrum: Eisenstein-Hu and halofit."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import Values, nan_unless
from jaxlens.cosmology.background import as_redshifts, growth, matter_fraction
from jaxlens.cosmology.parameters import (
    Cosmology,
    as_real,
    check_cosmology,
    common_precision,
    import_jax_cosmo,
    require_within,
)

#: The wavenumbers, in h/Mpc, between which float32 holds the transfer function.
K_RANGE = (1e-8, 1e6)

#: The nodes of every integral over wavenumber, and the radii searched for the nonlinear scale.
_LOG_K = np.linspace(math.log(1e-4), math.log(K_RANGE[1]), 320)
_LOG_R = np.linspace(math.log(1e-5), math.log(300.0), 40)


def matter_power(
    cosmo: Cosmology, k: Values, z: Values, *, linear: bool = False
) -> Float[Array, "..."]:
    """The matter power spectrum in (Mpc/h)^3.

    The linear spectrum is that of Eisenstein and Hu, "Baryonic features in the
    matter transfer function" (arXiv:astro-ph/9709112), with acoustic
    oscillations and without neutrino free streaming. The nonlinear one is from
    Takahashi et al., "Revising the halofit model for the nonlinear matter power
    spectrum" (arXiv:1208.2701), which was fitted for k < 30 h/Mpc and z < 10.
    Where no scale above 1e-5 Mpc/h has collapsed, it fades into the linear one.

    Args:
        cosmo: The cosmology.
        k: Wavenumbers in h/Mpc, from 1e-8 to 1e6.
        z: Redshifts. They broadcast against `k`, so `z[:, None]` gives a table.
        linear: Whether to leave out halofit.

    Example:
        >>> matter_power(Cosmology(), [0.1, 1.0, 10.0], [[0.0], [1.0]]).shape
        (2, 3)
    """
    k, z, valid = as_wavenumbers_and_redshifts(k, z)
    return _matter_power(cosmo, k, z, valid & check_cosmology(cosmo), linear)


def as_wavenumbers_and_redshifts(k: Values, z: Values) -> tuple[Any, Any, Any]:
    """Convert `k` and `z` to arrays of one rank, and say whether they are valid."""
    k = as_real("k", k)
    z, valid = as_redshifts("z", z)
    try:
        rank = len(np.broadcast_shapes(k.shape, z.shape))
    except ValueError:
        raise ValueError(
            f"k of shape {k.shape} and z of shape {z.shape} do not broadcast: "
            "pass z[:, None] for a table"
        ) from None
    valid &= require_within("k", k, *K_RANGE)
    k, z = (array.reshape((1,) * (rank - array.ndim) + array.shape) for array in (k, z))
    return k, z, valid


def model_power(cosmo: Cosmology, k: Array, z: Array, linear: bool = False) -> Array:
    """`matter_power`, unchecked, for `k` and `z` of one rank."""
    # One call of the transfer function serves the integrals and the result: half the program.
    every_k = jnp.concatenate([jnp.asarray(np.exp(_LOG_K), k.dtype), k.ravel()])
    transfer = import_jax_cosmo().transfer.Eisenstein_Hu(cosmo, every_k)
    shape = (jnp.exp(cosmo.n_s / 2 * jnp.log(every_k)) * transfer) ** 2
    on_nodes = shape[: _LOG_K.size] * jnp.asarray(np.exp(3 * _LOG_K), k.dtype)
    top_hat, gaussians = (jnp.asarray(window, k.dtype) for window in _windows())
    amplitude = cosmo.sigma8**2 / jnp.dot(top_hat, on_nodes, precision="highest")
    growth_squared = growth(cosmo, z) ** 2
    power = amplitude * shape[_LOG_K.size :].reshape(k.shape) * growth_squared
    if linear:
        return power
    moments = jnp.matmul(gaussians, amplitude * on_nodes, precision="highest")
    return _halofit(cosmo, k, z, power, *_nonlinear_scale(moments, jnp.log(growth_squared)))


@functools.cache
def _windows() -> tuple[np.ndarray, np.ndarray]:
    """Weights from k^3 P to sigma8^2, and to its moments in (kR)^2 under Gaussian filters."""
    step = (_LOG_K[1] - _LOG_K[0]) / (2 * np.pi**2)
    x = 8 * np.exp(_LOG_K)
    top_hat = (3 * (np.sin(x) - x * np.cos(x)) / x**3) ** 2
    y = np.exp(2 * np.add.outer(_LOG_R, _LOG_K))
    gaussians = np.stack([y**order * np.exp(-y) for order in range(4)])
    return step * top_hat, step * np.where(gaussians > 1e-20, gaussians, 0)


def _nonlinear_scale(moments: Array, log_growth_squared: Array) -> tuple[Array, ...]:
    """Solve D sigma(R) = 1 by cubic Hermite interpolation.

    Returns:
        log R, the effective index and the curvature there (Takahashi et al., eq.
        A5), and log(D sigma(R))^2, which is negative if there is no solution.
    """
    u1, u2, u3 = moments[1:] / moments[:1]
    # Derivatives are by log R^2; that of -log sigma^2 is u1.
    du1, du2 = u1 - u2 + u1**2, 2 * u2 - u3 + u1 * u2
    values = jnp.stack([jnp.asarray(_LOG_R, u1.dtype), 2 * u1 - 3, 4 * du1])
    slopes = jnp.stack([0.5 / u1, 2 * du1 / u1, 4 * (du1 - du2 + 2 * u1 * du1) / u1])
    nodes = -jnp.log(moments[0])

    target = jnp.maximum(log_growth_squared, nodes[0])
    i = jnp.searchsorted(nodes[1:-1], target, method="compare_all")
    width = (nodes[i + 1] - nodes[i])[None]
    t = (target - nodes[i])[None] / width
    rise = values[:, i + 1] - values[:, i]
    bend = (1 - t) * (width * slopes[:, i] - rise) - t * (width * slopes[:, i + 1] - rise)
    return *(values[:, i] + t * (rise + (1 - t) * bend)), log_growth_squared - target


def _halofit(
    cosmo: Cosmology,
    k: Array,
    z: Array,
    linear: Array,
    log_radius: Array,
    n: Array,
    curvature: Array,
    log_variance: Array,
) -> Array:
    """Takahashi et al., eqs. A1-A14, with products of powers taken as sums of logarithms."""
    matter = matter_fraction(cosmo, -jnp.log1p(z))
    dark = (1 - matter) * (1 + cosmo.w0)
    ln10 = math.log(10)
    log_a = ln10 * (
        1.5222
        + n * (2.8553 + n * (2.3706 + n * (0.9903 + n * 0.2250)))
        - 0.6038 * curvature
        + 0.1749 * dark
    )
    log_b = ln10 * (-0.5642 + n * (0.5864 + n * 0.5716) - 1.5474 * curvature + 0.2279 * dark)
    log_c = ln10 * (0.3698 + n * (2.0404 + n * 0.8161) + 0.5869 * curvature)
    log_nu = ln10 * (5.2105 + 3.6902 * n)
    gamma = 0.1971 - 0.0843 * n + 0.8460 * curvature
    alpha = abs(6.0835 + n * (1.3373 - 0.1959 * n) - 5.5274 * curvature)
    beta = 2.0379 + n * (-0.7354 + n * (0.3157 + n * (1.2490 + n * 0.3980))) - 0.1682 * curvature
    f1, f2, f3 = matter**-0.0307, matter**-0.0585, matter**0.0743

    y, log_k = k * jnp.exp(log_radius), jnp.log(k)
    log_y = log_k + log_radius
    delta = linear * k**3 / (2 * math.pi**2)
    two_halo = linear * jnp.exp(beta * jnp.log1p(delta) - y / 4 - y**2 / 8) / (1 + alpha * delta)
    rise = jnp.exp(log_a + 3 * (f1 * log_y - log_k + log_variance))
    fall = 1 + jnp.exp(log_b + f2 * log_y) + jnp.exp((3 - gamma) * (log_c + jnp.log(f3) + log_y))
    one_halo = 2 * math.pi**2 * rise / fall * jax.nn.sigmoid(2 * log_y - log_nu)
    return two_halo + one_halo


@functools.partial(jax.jit, static_argnames="linear")
def _matter_power(cosmo: Cosmology, k: Array, z: Array, valid: Any, linear: bool) -> Array:
    cosmo, k, z = common_precision(cosmo, k, z)
    return nan_unless(valid, model_power(cosmo, k, z, linear))
