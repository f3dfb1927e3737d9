"""What makes a catalogue's maps and their mocks alike: one footprint, and no mean shear."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import require
from jaxlens.geometry import Geometry
from jaxlens.io import CatalogueMaps

_MIRRORED_SIGMA = 3.5


def _bin_axis(maps: CatalogueMaps) -> int:
    return 0 if maps.patch is None else 1


def footprint(maps: CatalogueMaps, bins: int) -> np.ndarray:
    """The pixels with galaxies in every bin, and over half the usual weight.

    It is binary: weights that followed the counts would correlate with the real shear alone.
    """
    axis = _bin_axis(maps)
    require(
        maps.weight.shape[axis] == bins,
        f"the catalogue has {maps.weight.shape[axis]} bins, but the n(z) has {bins}",
    )
    weight, whole = maps.weight.sum(axis), (maps.variance > 0).all(axis)
    typical = weight > np.median(weight[weight > 0]) / 2
    require(
        np.sum(whole & typical) > 0.8 * typical.sum(),
        f"only {np.sum(whole & typical) / typical.sum():.0%} of the catalogue's pixels have "
        "galaxies in every bin: use larger pixels in [size], or fewer bins",
    )
    return whole & typical


def without_mean(gamma: Array, seen: Array, axes: tuple[int, ...]) -> Array:
    """Zero outside the footprint, and less its mean inside.

    A catalogue's additive bias is removed with its mean, so the mocks must lose theirs too.
    """
    seen = jnp.broadcast_to(seen, gamma.shape)
    return jnp.where(seen, gamma - gamma.mean(axes, where=seen, keepdims=True), 0)


def require_same_noise(maps: CatalogueMaps, share: np.ndarray, variance: Any) -> None:
    """Refuse a catalogue whose footprint or depth is not that of the mocks."""
    seen, weights = share > 0, share[share > 0].astype(float) ** 2
    advice = "so it is not the survey that was trained for: run again with it in [catalogue]"
    require(
        maps.variance.shape == variance.shape,
        f"this catalogue has {maps.variance.shape[_bin_axis(maps)]} bins, {advice}",
    )
    new, old = (np.moveaxis(x, _bin_axis(maps), 0)[:, seen] for x in (maps.variance, variance))
    empty = np.sum(~(new > 0).all(0))
    require(not empty, f"this catalogue leaves {empty} of {seen.sum()} pixels empty, {advice}")
    change = (new @ weights) / (old @ weights) - 1
    worst = int(abs(change).argmax())
    # That is the scatter of the power of one draw of the noise.
    require(
        abs(change[worst]) <= seen.sum() ** -0.5,
        f"the noise variance of this catalogue differs by {change[worst]:+.1%} in bin {worst}, "
        + advice,
    )


def require_e_modes(gamma: Array, share: np.ndarray, geometry: Geometry) -> None:
    """Refuse masked shear `(..., bin, *pixels)` whose mirror image is more like lensing.

    Lensing has no B mode, and a wrong sign of one component turns half of its power into one.
    """
    mean = gamma.mean(-1 - len(geometry.pixel_shape))
    power = abs(np.asarray(geometry.to_harmonic(jnp.stack([mean, mean.conj()]), 2, 0))) ** 2
    excess = np.diff(power[..., 0, :] - power[..., 1, :], axis=0)[0]
    excess /= np.maximum(power.sum((0, -2)), np.finfo(power.dtype).tiny)
    ell, scores = np.asarray(geometry.ell), []
    for highest in geometry.band_limit / np.array([1, 2, 4, 8]):
        values = excess[..., ell <= highest]
        scores.append(values.sum() * np.sqrt(np.mean(share > 0) / (np.sum(values**2) + 1e-30)))
    require(
        max(scores) < _MIRRORED_SIGMA,
        f"this catalogue has fewer B modes with e2 negated, at {max(scores):.1f} sigma, so the "
        "signs of its shapes are not those of its layout: check catalogue.convention",
    )
