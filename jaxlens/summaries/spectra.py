"""Power spectra corrected for the mask, and what theory predicts for them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values, as_floating, complex_dtype, nan_unless, require
from jaxlens.cosmology.parameters import as_real
from jaxlens.geometry import Geometry, Sphere
from jaxlens.geometry._weights import as_slices, fits, require_good_where
from jaxlens.summaries._coupling import TO_CHANNELS, Coupling
from jaxlens.summaries.bands import (
    CROSS,
    SCALAR,
    SHEAR,
    BandPlan,
    Spectra,
    auto_spectra,
    band_products,
    masked_modes,
)
from jaxlens.summaries.pseudo_cl_plan import PseudoClPlan, coupling_of, kind_of


def pseudo_cl(
    gamma: Values,
    plan: PseudoClPlan,
    iterations: Any = None,
    *,
    noise_variance: Values | None = None,
    coupled_noise: Values | None = None,
    masked: bool = False,
    decouple: bool = True,
) -> Spectra:
    """Measure the mask-corrected spectra of every pair of bins.

    Noise is taken as independent between pixels, bins and shear components. It is
    subtracted from the coupled auto-spectra, where it is white for any mask.

    Args:
        gamma: Complex shear or real maps, `(..., bin, *pixels)`. Pixels of zero weight
            may hold anything.
        plan: The geometry, mask and bands.
        iterations: As in `map_to_alm`.
        noise_variance: The variance of each component of a pixel before masking: a
            number, one for each bin, or maps that broadcast to `gamma`. Its coupled
            level is the pixel area times the mean over all pixels of mask**2 variance.
        coupled_noise: That level itself, in steradians: a number or one for each bin.
        masked: Whether `gamma` has been multiplied by the mask already.
        decouple: False gives the coupled band powers, less the noise.

    Returns:
        `ee`, `eb`, `be` and `bb`, or `tt` for real maps, each `(..., pair, band)`.
    """
    maps, mask = _with_mask("gamma", as_slices(gamma, plan.geometry), plan)
    coupling = coupling_of(plan, SHEAR if maps.dtype.kind == "c" else SCALAR)
    noise = _noise_level(noise_variance, coupled_noise, maps.shape, mask, plan.geometry)
    return _pseudo_cl(maps, mask, noise, plan.bands, coupling, iterations, masked, decouple)


def pseudo_cl_of_modes(
    modes: Array, plan: PseudoClPlan, noise_variance: Values | None = None
) -> Spectra:
    """`pseudo_cl` of shear that is masked and analysed already: `(..., bin, 2, modes)`."""
    shape = modes.shape[:-2] + plan.geometry.pixel_shape
    mask = _mask_for("modes", shape, plan)
    noise = _noise_level(noise_variance, None, shape, mask, plan.geometry)
    return _of_modes(modes, noise, plan.bands, coupling_of(plan, SHEAR), True)


def cross_pseudo_cl(
    scalar: Values,
    gamma: Values,
    plan: PseudoClPlan,
    iterations: Any = None,
    *,
    masked: bool = False,
    decouple: bool = True,
) -> Spectra:
    """Measure the mask-corrected spectra of real maps with shear.

    Args:
        scalar: Real maps, `(..., bin, *pixels)`, with the batch axes of `gamma`.
        gamma: Complex shear, `(..., bin, *pixels)`. With a shared mask, its number of
            bins may differ from that of `scalar`.
        plan: The geometry, mask and bands. Bin i of both takes mask i.
        iterations: As in `map_to_alm`.
        masked: Whether both have been multiplied by the mask already.
        decouple: False gives the coupled band powers.

    Returns:
        `te` and `tb`, each `(..., pair, band)`. The pairs are all of (scalar i, shear j),
        with j running fastest.
    """
    scalar = plan.geometry.as_maps("scalar", scalar, spin=0)
    require(scalar.ndim >= plan.mask.ndim, "scalar needs an axis of bins: use scalar[None]")
    real = _with_mask("scalar", scalar, plan)
    shear = _with_mask("gamma", as_slices(gamma, plan.geometry, spin=2), plan)
    axis = -plan.mask.ndim
    if real[0].shape[:axis] != shear[0].shape[:axis]:
        raise ValueError(
            f"scalar has shape {real[0].shape} and gamma {shear[0].shape}: their batch axes differ"
        )
    coupling = coupling_of(plan, CROSS)
    return _cross_pseudo_cl(real, shear, plan.bands, coupling, iterations, masked, decouple)


def predict_pseudo_cl(plan: PseudoClPlan, *, decouple: bool = True, **theory: Values) -> Spectra:
    """Apply the bandpower windows to theory, giving the mean of `pseudo_cl` without noise.

    Args:
        plan: The geometry, mask and bands. Its beam and pixel window are applied here.
        decouple: False gives the coupled band powers.
        **theory: Spectra `(..., pair, node)` at `plan.window_ell`, named `ee`, `eb`, `be`
            and `bb`, or `tt`, or `te` and `tb`. Those left out are zero. For simulated
            maps that have no power beyond `lmax`, they may end there.

    Example:
        >>> from jaxlens.geometry import Patch
        >>> plan = PseudoClPlan(Patch((8, 8), 10.0), np.ones((8, 8)), [200, 500, 1000])
        >>> predict_pseudo_cl(plan, ee=np.ones((1, 25))).ee.round(3).tolist()
        [[1.0, 1.0]]
    """
    names = kind_of(set(theory))
    coupling = coupling_of(plan, names)
    spectra = {name: as_floating(name, values) for name, values in theory.items()}
    _, pairs, _, nodes = coupling.matrix.shape
    lengths = {nodes, plan.geometry.lmax + 1} if isinstance(plan.geometry, Sphere) else {nodes}
    shape = next(iter(spectra.values())).shape
    for name, values in spectra.items():
        require(abs(as_real(name, values)) < np.inf, f"{name} must be finite")
        if values.ndim < 2 or values.shape[-1] not in lengths or pairs not in (1, values.shape[-2]):
            raise ValueError(
                f"{name} has shape {values.shape}, but must be (..., "
                f"{pairs if pairs > 1 else 'pair'}, {nodes}), at plan.window_ell"
            )
        require(values.shape == shape, f"{' and '.join(spectra)} must have one shape")
    return _predict(spectra, coupling, names, decouple)


@functools.partial(jax.jit, static_argnums=(5, 6, 7))
def _pseudo_cl(
    maps: Array,
    mask: Array,
    noise: Array | None,
    bands: BandPlan,
    coupling: Coupling,
    iterations: Any,
    masked: bool,
    decouple: bool,
) -> Spectra:
    modes = masked_modes(maps, mask, bands.geometry, iterations, weighted=masked)
    return _of_modes(modes, noise, bands, coupling, decouple)


@functools.partial(jax.jit, static_argnums=4)
def _of_modes(
    modes: Array, noise: Array | None, bands: BandPlan, coupling: Coupling, decouple: bool
) -> Spectra:
    spectra = auto_spectra(modes, bands)
    values, names = spectra.values, spectra.names
    if noise is not None:
        first, second = np.triu_indices(modes.shape[-3])
        autos = np.outer([a == b for a, b in map(tuple, names)], first == second)
        level = jnp.broadcast_to(noise, modes.shape[:-2])[..., first]
        bias = jnp.einsum("...p,kp,b->...kpb", level, autos, coupling.white, precision="highest")
        values -= bias.astype(values.dtype)
    return Spectra(_apply(coupling.inverse, values, names) if decouple else values, names)


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _cross_pseudo_cl(
    scalar: tuple[Array, Array],
    shear: tuple[Array, Array],
    bands: BandPlan,
    coupling: Coupling,
    iterations: Any,
    masked: bool,
    decouple: bool,
) -> Spectra:
    t, eb = (
        jax.lax.collapse(masked_modes(*x, bands.geometry, iterations, weighted=masked), -3, -1)
        for x in (scalar, shear)
    )
    count = t.shape[-2]
    products = band_products(jnp.concatenate([t, eb], axis=-2), bands)[..., :count, count:, :]
    values = products.reshape(*t.shape[:-2], -1, 2, products.shape[-1]).swapaxes(-2, -3)
    return Spectra(_apply(coupling.inverse, values, CROSS) if decouple else values, CROSS)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _predict(
    theory: dict[str, Array], coupling: Coupling, names: tuple[str, ...], decouple: bool
) -> Spectra:
    zero = jnp.zeros_like(next(iter(theory.values())))
    values = jnp.stack([theory.get(name, zero) for name in names], axis=-3)
    values = _apply(coupling.matrix[..., : zero.shape[-1]], values, names)
    return Spectra(_apply(coupling.inverse, values, names) if decouple else values, names)


def _apply(matrices: Array, values: Array, names: tuple[str, ...]) -> Array:
    """Multiply `(..., component, pair, column)` by `(channel, pair, row, column)`."""
    mix = TO_CHANNELS[names].astype(complex_dtype(values.dtype))
    einsum = functools.partial(jnp.einsum, precision="highest")
    channels = einsum("cpab,...cpb->...cpa", matrices, einsum("ck,...kpb->...cpb", mix, values))
    result = einsum("ck,...cpa->...kpa", mix.conj() / len(mix), channels).real
    return result.astype(min(values.dtype, matrices.real.dtype))


def _with_mask(name: str, maps: Any, plan: PseudoClPlan) -> tuple[Any, Any]:
    """Check maps against the plan's mask, and give that their rank."""
    mask = _mask_for(name, maps.shape, plan)
    require_good_where(maps, mask)
    return maps, mask


def _mask_for(name: str, shape: tuple[int, ...], plan: PseudoClPlan) -> Array:
    if not fits(plan.mask.shape, shape):
        raise ValueError(f"plan has masks for {len(plan.mask)} bins, but {name} has shape {shape}")
    with jax.ensure_compile_time_eval():
        return plan.mask.reshape((1,) * (len(shape) - plan.mask.ndim) + plan.mask.shape)


def _noise_level(
    variance: Values | None,
    level: Values | None,
    map_shape: tuple[int, ...],
    mask: Any,
    geometry: Geometry,
) -> Any:
    """The coupled noise of each bin, which broadcasts to `(..., bin)`."""
    if variance is None and level is None:
        return None
    require(variance is None or level is None, "give noise_variance or coupled_noise, not both")
    name, given = ("coupled_noise", level) if variance is None else ("noise_variance", variance)
    noise, axes = as_floating(name, given), len(geometry.pixel_shape)  # type: ignore[arg-type]
    shape = noise.shape
    if variance is None or shape[-axes:] != geometry.pixel_shape:
        shape += (1,) * axes
    if noise.dtype.kind == "c" or not fits(shape, map_shape):
        raise ValueError(
            f"{name} is {noise.dtype} of shape {noise.shape}, but must be real and broadcast "
            f"to the bins of gamma, whose shape is {map_shape}"
        )
    area = None if variance is None else geometry.pixel_area_sr
    with jax.ensure_compile_time_eval():
        noise = noise.reshape((1,) * (len(map_shape) - len(shape)) + shape)
        noise = _couple_noise(noise, mask, area, axes)
        require(~jnp.isnan(noise), f"{name} must be finite and non-negative within the mask")
    return noise


@functools.partial(jax.jit, static_argnums=(2, 3))
def _couple_noise(noise: Array, mask: Array, area: float | None, axes: int) -> Array:
    """Couple a variance, given the pixel area; without it, only check a level."""
    pixels = tuple(range(-axes, 0))
    noise = noise if area is None else jnp.where(mask != 0, noise, 0)
    valid = ((noise >= 0) & (noise < jnp.inf)).all(pixels)
    return nan_unless(valid, (noise if area is None else area * mask**2 * noise).mean(pixels))
