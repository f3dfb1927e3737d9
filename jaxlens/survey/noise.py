"""Shape noise."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex

from jaxlens._arrays import Values, is_traced, on_host, require, require_good_pixels
from jaxlens.geometry import Geometry
from jaxlens.survey._deviates import normal_pair
from jaxlens.survey.survey import Survey


def add_shape_noise(
    key: Array,
    gamma: Values,
    survey: Survey,
    geometry: Geometry,
    *,
    per_galaxy: bool = False,
    counts: Values | None = None,
) -> Complex[Array, "..."]:
    """Observe shear through the mean ellipticity of the galaxies in each pixel.

    A galaxy of intrinsic ellipticity e is seen with (e + g) / (1 + e conj(g)), and
    a pixel holds their mean (eqs. 6 and 7 of *The Shear-to-Cosmology Paradigm I*,
    arXiv:2511.22851). Every galaxy feels its slice's shear g. As in the paper, each
    component of e is Gaussian and is not clipped: for `sigma_e` = 0.288, 0.24% of
    galaxies have a modulus above 1, and removing them would lower `sigma_e` by 0.7%.

    By default the mean of N galaxies is drawn at once, from the Gaussian with the
    same mean, g, and the same covariance. Its components are uncorrelated, each
    with variance ``sigma_e**2 / N * (1 - |g|**2)**2 * (1 + 2 t + 6 t**2 + 24 t**3)``,
    where ``t = 2 sigma_e**2 |g|**2``. For `sigma_e` = 0.288 that series is good to
    1e-5 where the modulus of g is below 0.3, and to 1e-3 below 0.5. At zero shear
    the two methods have exactly the same distribution.

    Args:
        key: A JAX random key. Pixels, slices and batch entries are independent,
            and an entry's noise does not depend on how many follow it.
        gamma: Complex (reduced) shear of modulus below 1, `(..., slice, *pixels)`.
        survey: The density and shape dispersion of each slice.
        geometry: The sphere or patch of the maps.
        per_galaxy: Draw every galaxy: N times slower, but in no more memory, for
            derivatives too. If N is not whole, one galaxy gets the partial weight
            that makes the effective number N, which must then be at least 1.
        counts: Galaxies in each pixel, such as Poisson draws, which broadcast to
            `gamma`. Pixels with none come back as zero: mask them. By default
            every pixel has the survey's mean number.

    Returns:
        Noisy shear with the shape of `gamma`.
    """
    maps = geometry.as_maps("gamma", gamma, spin=2)
    expected = (survey.slices, *geometry.pixel_shape)
    if maps.shape[-len(expected) :] != expected:
        raise ValueError(
            f"gamma has shape {maps.shape}, but must end in {expected}: "
            f"one map for each of the survey's {survey.slices} slices"
        )
    require_good_pixels("gamma", maps)
    if not is_traced(maps):
        require(abs(on_host(maps)) < 1, "gamma must have a modulus below 1")
    if counts is not None:
        counts = _as_counts(counts, maps.shape, geometry)
    if per_galaxy and not is_traced(counts, survey):
        with jax.ensure_compile_time_eval():
            number = on_host(survey.galaxies_per_pixel(geometry) if counts is None else counts)
        require(
            (number == 0) | (number >= 1),
            "per_galaxy needs at least one galaxy in an occupied pixel: give whole counts",
        )
    return _add_shape_noise(key, maps, survey, geometry, counts, per_galaxy)


def _as_counts(counts: Values, shape: tuple[int, ...], geometry: Geometry) -> Any:
    maps = geometry.as_maps("counts", counts, spin=0)
    padded = (1,) * (len(shape) - maps.ndim) + maps.shape
    if maps.ndim > len(shape) or any(n not in (1, m) for n, m in zip(padded, shape, strict=True)):
        raise ValueError(f"counts has shape {maps.shape}, which does not broadcast to {shape}")
    number = on_host(maps)
    require((number >= 0) & (number < np.inf), "counts must be finite and non-negative")
    return maps.reshape(padded)


@functools.partial(jax.jit, static_argnums=5)
def _add_shape_noise(
    key: Array,
    gamma: Array,
    survey: Survey,
    geometry: Geometry,
    counts: Array | None,
    per_galaxy: bool,
) -> Array:
    g1, g2 = gamma.real, gamma.imag
    pixels = (1,) * len(geometry.pixel_shape)
    per_slice = (1,) * (gamma.ndim - len(pixels) - 1) + (-1, *pixels)
    sigma = survey.sigma_e.reshape(per_slice).astype(g1.dtype)
    if counts is None:
        counts = survey.galaxies_per_pixel(geometry).reshape(per_slice)
    empty = counts == 0
    number = jnp.where(empty, 1, counts).astype(g1.dtype)
    valid = (number < jnp.inf) & (number >= (1 if per_galaxy else 0)) & (sigma >= 0)
    mean = _galaxy_mean if per_galaxy else _gaussian_mean
    e1, e2 = mean(key, g1, g2, sigma, jnp.where(valid, number, 1))
    seen = jax.lax.complex(jnp.where(empty, 0, e1), jnp.where(empty, 0, e2))
    # XLA never repeats a division, so ending on one stops it from drawing the noise
    # afresh for each reader of the real or imaginary part.
    return seen / jnp.where(valid & (g1**2 + g2**2 < 1), 1, jnp.nan).astype(g1.dtype)


def _gaussian_mean(
    key: Array, g1: Array, g2: Array, sigma: Array, number: Array
) -> tuple[Array, Array]:
    square = g1**2 + g2**2
    t = 2 * sigma**2 * square
    spread = sigma * jax.lax.rsqrt(number) * (1 - square) * jnp.sqrt(1 + t * (2 + t * (6 + 24 * t)))
    n1, n2 = normal_pair(key, g1.shape, g1.dtype)
    return g1 + spread * n1, g2 + spread * n2


def _sum_galaxies(
    key: Array, g1: Array, g2: Array, sigma: Array, number: Array
) -> tuple[Array, Array]:
    """The weighted mean of eq. 6, adding one galaxy to every pixel at a time."""
    whole = jnp.floor(number)
    rest = number - whole
    # Solves (whole + partial)**2 = number * (whole + partial**2).
    partial = whole * rest / (whole + jnp.sqrt(whole * number * (1 - rest)))
    gamma = jax.lax.complex(g1, g2)

    def add_galaxy(index: Array, total: Array) -> Array:
        n1, n2 = normal_pair(jax.random.fold_in(key, index), g1.shape, g1.dtype)
        shape = jax.lax.complex(sigma * n1, sigma * n2)
        weight = jnp.where(index < whole, 1, jnp.where(index == whole, partial, 0))
        return total + weight * (shape + gamma) / (1 + shape * gamma.conj())

    total = jax.lax.fori_loop(0, whole.max().astype(int) + 1, add_galaxy, jnp.zeros_like(gamma))
    return total.real / (whole + partial), total.imag / (whole + partial)


_galaxy_mean = jax.custom_jvp(_sum_galaxies)


@_galaxy_mean.defjvp
def _galaxy_mean_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Pixels are independent, so four forward passes give every derivative.

    Reverse mode then needs no record of the loop, whose length is traced.
    """
    key, *inputs = primals

    def shifted(shift: Array) -> tuple[Any, Any]:
        mean = _sum_galaxies(key, *(x + dx for x, dx in zip(inputs, shift, strict=True)))
        return mean, mean

    slopes, mean = jax.jacfwd(shifted, has_aux=True)(jnp.zeros(len(inputs), inputs[0].dtype))
    return mean, tuple(
        sum(slope[..., i] * dx for i, dx in enumerate(tangents[1:])) for slope in slopes
    )
