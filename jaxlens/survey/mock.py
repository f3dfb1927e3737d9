"""Mock shear maps: eq. 14 of the DES Year 3 simulation-based analysis."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from jaxlens._arrays import Values, nan_unless, real_dtype
from jaxlens.cosmology import Cosmology
from jaxlens.cosmology.parameters import as_real, require_within
from jaxlens.survey._deviates import normal_pair
from jaxlens.survey.mock_plan import MockPlan
from jaxlens.survey.sky import TracedSky, trace_sky

#: The fewest galaxies in a pixel, over the mean. Linear bias would empty the deepest voids.
_EMPTIEST = 0.05


def mock_shear(
    key: Array,
    cosmo: Cosmology,
    shells: Any,
    z_edges: Values,
    plan: MockPlan,
    *,
    A_IA: Values = 0.0,
    eta_IA: Values = 0.0,
    m: Values = 0.0,
    dz: Values = 0.0,
    source_bias: Values = 1.0,
) -> Complex[Array, "footprint bin ..."]:
    """Observe a lightcone: lensing, alignments, source clustering, shear bias and noise.

    This is eq. 14 of "Dark Energy Survey Year 3 results: likelihood-free,
    simulation-based wCDM inference" (arXiv:2403.02314). With n(z) normalised to 1, and
    N = sum n (1 + b delta), a pixel holds::

        (1 + m) sum n (1 + b delta) (gamma + gamma_IA) / N  +  noise / sqrt(N)

    Lensing is in the Born approximation, unless the plan has `multiplane=True`, and
    gamma_IA is that of `alignment_amplitude`.
    N is kept above 0.05, which linear bias breaks only in the deepest voids. In the
    terms with delta or gamma_IA, the galaxies of each node of n(z) are spread over its
    cell, unless that is wider than 0.15 (1 + z), when the node is a source plane.

    It is `trace_sky` and then `observe_sky`, with the two halves of the key. Call those
    to redraw the noise, `A_IA`, `m` and `source_bias` without tracing the sky again.

    Args:
        key: Draws the noise, and one of the plan's realisations of n(z).
        cosmo: The cosmology.
        shells: The overdensities, near to far, of which eight are held at a time.
            Either an array `(shell, *pixels)`; or a function from a traced index to a
            map, such as `stream_lognormal` returns, which must answer for every shell
            of `z_edges`; or, outside `jit`, an iterator over maps or a `numpy.memmap`.
        z_edges: The edges of the shells. To batch runs with different numbers of shells,
            pad them with `pad_shells`.
        plan: The survey.
        A_IA: The amplitude of intrinsic alignments: one, one for each bin,
            `(footprint, 1)` or `(footprint, bin)`.
        eta_IA: The exponent of their evolution.
        m: The multiplicative bias, shaped as `A_IA` may be.
        dz: The shift of n(z): one, or one for each bin.
        source_bias: The linear bias b of the sources, shaped as `A_IA` may be. 0 turns
            source clustering off.

    Returns:
        g1 + i g2, `(footprint, bin, *pixels)`. Every footprint is moved to the survey's
        own place, and is zero outside `plan.mask`.
    """
    sky_key, noise_key = jax.random.split(key)
    sky = trace_sky(sky_key, cosmo, shells, z_edges, plan, eta_IA=eta_IA, dz=dz)
    return observe_sky(noise_key, sky, plan, A_IA=A_IA, m=m, source_bias=source_bias)


def observe_sky(
    key: Array | None,
    sky: TracedSky,
    plan: MockPlan,
    *,
    A_IA: Values = 0.0,
    m: Values = 0.0,
    source_bias: Values = 1.0,
) -> Complex[Array, "footprint bin ..."]:
    """Do the cheap half of `mock_shear`, which describes the arguments, on a traced sky.

    The key draws the noise; None leaves it out.
    """
    A, valid_A = _per_map("A_IA", A_IA, -100, 100, sky, plan)
    m, valid_m = _per_map("m", m, -1, 1, sky, plan)
    b, valid_b = _per_map("source_bias", source_bias, 0, 10, sky, plan)
    return _observe(key, sky, plan, A, m, b, valid_A & valid_m & valid_b)


def mock_noise_variance(
    sky: TracedSky, plan: MockPlan, *, source_bias: Values = 1.0
) -> Float[Array, "footprint bin ..."]:
    """The variance of each component of the noise in `observe_sky`, for `pseudo_cl` to subtract.

    It follows the clustering of the sources, as the variance of real rotated shapes does.
    """
    return _variance(sky, plan, *_per_map("source_bias", source_bias, 0, 10, sky, plan))


def _per_map(
    name: str, given: Values, low: int, high: int, sky: TracedSky, plan: MockPlan
) -> tuple[Any, Any]:
    """Give a nuisance parameter the rank of a sky's sums, and say whether it is valid."""
    footprints, pixels = plan.footprints.pixels.shape
    if sky.lensing.shape != (footprints, plan.bins, pixels):
        raise ValueError(
            f"sky has shape {sky.lensing.shape}, but plan traces {(footprints, plan.bins, pixels)}"
            ": use the plan that traced it, and map over batches with jax.vmap"
        )
    value, shapes = as_real(name, given), [(), (plan.bins,), (footprints, 1), sky.lensing.shape[:2]]
    if value.shape not in shapes:
        raise ValueError(f"{name} has shape {value.shape}, but must have one of {shapes}")
    return value.reshape(*(1, 1, *value.shape)[-2:], 1), require_within(name, value, low, high)


@jax.jit
def mock_noise(key: Array, plan: MockPlan) -> Complex[Array, "footprint bin ..."]:
    """Noise alone, without source clustering, shaped as the result of `mock_shear`."""
    return plan.footprints.spread(_noise(key, plan, plan.variance.dtype) * plan.occupied[None])


def _noise(key: Array, plan: MockPlan, dtype: Any) -> Array:
    copies = plan.footprints.pixels
    if plan.catalogue is None:
        sigma = jnp.sqrt(plan.variance).astype(dtype)[None]
        return jax.lax.complex(*normal_pair(key, (len(copies), *sigma.shape[1:]), dtype)) * sigma
    catalogue = plan.catalogue
    noise = jax.lax.map(
        lambda key: catalogue.draw(key)[:, copies[0]], jax.random.split(key, len(copies))
    )
    return noise.astype(np.promote_types(dtype, np.complex64))


@jax.jit
def _observe(
    key: Array | None, sky: TracedSky, plan: MockPlan, A: Array, m: Array, b: Array, valid: Any
) -> Array:
    dtype = real_dtype(sky.lensing.dtype)
    A, m, b = (nan_unless(valid, x.astype(dtype)) for x in (A, m, b))
    share, boost = _clustering(sky, plan, b)
    signal = sky.lensing + A * sky.alignment
    signal += b * (sky.clustered_lensing + A * sky.clustered_alignment)
    gamma = signal * ((1 + m) * share)
    if key is not None:
        gamma += _noise(key, plan, dtype) * jnp.sqrt(boost)
    return plan.footprints.spread(gamma * plan.occupied[None])


@jax.jit
def _variance(sky: TracedSky, plan: MockPlan, b: Array, valid: Any) -> Array:
    _, boost = _clustering(sky, plan, nan_unless(valid, b.astype(sky.overdensity.dtype)))
    return plan.footprints.spread(boost * (plan.variance * plan.occupied)[None].astype(boost.dtype))


def _clustering(sky: TracedSky, plan: MockPlan, b: Array) -> tuple[Array, Array]:
    """1 / N, and the factor on the variance of the noise."""
    share = 1 / jnp.maximum(1 + b * sky.overdensity, _EMPTIEST)
    if not plan.steady_noise:
        return share, share
    # Spectra weight a pixel by its inverse variance, and then see this mean of the factor.
    weights = jnp.where(plan.occupied, 1 / jnp.maximum(plan.variance, 1e-20), 0)
    weights = (weights / weights.sum(-1, keepdims=True))[None].astype(share.dtype)
    return share, share / (weights * share).sum(-1, keepdims=True)
