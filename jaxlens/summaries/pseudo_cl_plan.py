"""The tables that correct power spectra for a mask."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import Values, complex_dtype, is_traced, require, whole_number
from jaxlens.cosmology.parameters import as_real
from jaxlens.geometry import Geometry, Patch, Sphere, windows
from jaxlens.geometry._weights import as_weights
from jaxlens.summaries import _coupling
from jaxlens.summaries._coupling import TO_CHANNELS, Coupling
from jaxlens.summaries.bands import (
    BandPlan,
    to_device,
)


class PseudoClPlan(eqx.Module):
    """A mask's coupling of multipoles and its inverse, for `pseudo_cl`.

    This is the estimator of *A unified pseudo-Cl framework*, arXiv:1809.09603. The
    inverse takes spectra to be constant within each band and zero outside the bands.
    Power outside them leaks in, chiefly into the first and last: `predict_pseudo_cl`
    includes that, or add a band at each end and discard it.

    On the sphere the coupling uses the mask's power up to 4 nside by plain quadrature,
    whatever `lmax` is. For maps that are band-limited at 2 nside and analysed with no
    iterations that is exact, however rough the mask. A patch is periodic, so the mask of
    a cut-out should fall to zero at its edges: see `apodise`.

    Args:
        geometry: A `Sphere` or a `Patch`.
        mask: Non-negative weights: `(*pixels)` for all bins, or `(bin, *pixels)`.
        ell_edges: The edges of the bands, as in `BandPlan`.
        beam: What has multiplied each mode of the maps, as a function of an array of
            multipoles. It is corrected for.
        pixel_window: Correct for the window of the geometry's pixels as well.
        mask_lmax: Where to cut the mask's spectrum on the sphere: 4 nside by default
            and at most. NaMaster's default is 3 nside - 1.
        mask_iterations: As in `map_to_alm`, for the mask. NaMaster's default is 3.

    Attributes:
        bands: The geometry and the bands, as `band_powers` takes them.
        mask: `(bin, *pixels)`, with one bin if it is shared.
        window_ell: The multipoles of `windows` and of theory spectra: 0 to 3 nside - 1
            on the sphere, and `spectrum_ell` on a patch.

    Warns:
        UserWarning: If the bands are narrower than the footprint resolves, so that their
            coupling has a condition number above 100.

    Example:
        >>> mask = np.pad(np.ones((6, 6)), 1)
        >>> plan = PseudoClPlan(Patch((8, 8), 10.0), mask, [200, 500, 1000])
        >>> plan.windows("bb", "ee").shape
        (1, 2, 25)
    """

    bands: BandPlan
    mask: Float[Array, "..."] = eqx.field(repr=False)
    window_ell: Float[Array, " node"] = eqx.field(repr=False)
    mask_power: Float[Array, "..."] = eqx.field(repr=False)
    beams: dict[int, Array] = eqx.field(repr=False)
    couplings: dict[tuple[str, ...], Coupling] = eqx.field(repr=False)

    def __init__(
        self,
        geometry: Sphere | Patch,
        mask: Values,
        ell_edges: Values,
        *,
        beam: Callable[[np.ndarray], Values] | None = None,
        pixel_window: bool = False,
        mask_lmax: Any = None,
        mask_iterations: Any = 0,
    ) -> None:
        self.bands = BandPlan(geometry, ell_edges)
        masks, ell = _as_masks(mask, geometry), _coupling.nodes(geometry)
        beams = _beams(geometry, ell, beam, pixel_window)
        if isinstance(geometry, Sphere):
            most = 4 * geometry.nside
            lmax = whole_number("mask_lmax", most if mask_lmax is None else mask_lmax, 0, most)
            iterations = whole_number("mask_iterations", mask_iterations, 0, 1000)
            power = _coupling.sphere_mask_power(masks, lmax, iterations)
        else:
            power = _coupling.patch_mask_power(masks)
        self.couplings = _coupling.couplings(power, self.bands, beams)
        self.mask, self.window_ell, self.mask_power, self.beams = jax.tree.map(
            lambda x: to_device(x, geometry), (masks, ell, power, beams)
        )

    @property
    def geometry(self) -> Geometry:
        """The sphere or patch."""
        return self.bands.geometry

    @property
    def ell(self) -> Float[Array, " band"]:
        """The mean multipole of each band."""
        return self.bands.ell

    def rebin(self, ell_edges: Values) -> "PseudoClPlan":
        """The plan for other bands, without transforming the mask again."""
        bands = BandPlan(self.geometry, ell_edges)
        power, beams = jax.tree.map(lambda x: np.asarray(x, float), (self.mask_power, self.beams))
        new = bands, _coupling.couplings(power, bands, beams)
        return eqx.tree_at(lambda plan: (plan.bands, plan.couplings), self, new)

    def windows(self, measured: str = "ee", true: str = "ee") -> Float[Array, "pair band node"]:
        """The mean of a decoupled band power per unit of a true C_ell at `window_ell`.

        Args:
            measured: The band power's component, such as "bb".
            true: The component of the true spectrum, such as "ee".

        Returns:
            `(pair, band, node)`, with one pair if the mask is shared.
        """
        names = kind_of({measured, true})
        mix = TO_CHANNELS[names]
        share = mix[:, names.index(measured)].conj() * mix[:, names.index(true)] / len(mix)
        return _windows(coupling_of(self, names), share.astype(np.complex64))


def kind_of(components: set[str]) -> tuple[str, ...]:
    """All the components of the kind of spectra that has these."""
    for names in TO_CHANNELS:
        if components and components <= set(names):
            return names
    raise ValueError(f"the spectra {sorted(components)} must be from one of {list(TO_CHANNELS)}")


def coupling_of(plan: PseudoClPlan, names: tuple[str, ...]) -> Coupling:
    """The plan's tables for one kind of spectra."""
    if names not in plan.couplings:
        raise ValueError(f"plan's Sphere has spins={(*plan.beams,)}, which cannot give {names[0]}")
    return plan.couplings[names]


def _as_masks(mask: Values, geometry: Geometry) -> np.ndarray:
    """Convert to float64 `(bin, *pixels)`."""
    if is_traced(mask):
        raise ValueError("mask is traced: build the plan outside jit, or use band_powers")
    masks = np.asarray(as_weights("mask", mask, geometry), float)
    if masks.ndim > len(geometry.pixel_shape) + 1 or masks.size == 0:
        raise ValueError(f"mask has shape {masks.shape}, but must be one map or one for each bin")
    flat = masks.reshape(-1, math.prod(geometry.pixel_shape))
    largest = flat.max(axis=1)
    require(largest > 0, "mask is zero everywhere")
    require(
        (largest > 1e-10) & (largest < 1e12),
        "the largest weight of mask must lie between 1e-10 and 1e12: rescale it",
    )
    require(flat @ flat.T > 0, "mask has bins that do not overlap: give each its own plan")
    return flat.reshape(-1, *geometry.pixel_shape)


def _beams(
    geometry: Sphere | Patch,
    ell: np.ndarray,
    beam: Callable[..., Values] | None,
    pixel_window: bool,
) -> dict[int, np.ndarray]:
    """What has multiplied the modes at `ell`, for each spin of the geometry."""
    given = np.ones_like(ell) if beam is None else np.asarray(as_real("beam", beam(ell)), float)
    require(given.shape == ell.shape, f"beam gave shape {given.shape} for {ell.size} multipoles")
    require(np.isfinite(given), "beam must be finite")
    spins = [s for s in (2, 0) if isinstance(geometry, Patch) or s in geometry.spins]
    if not pixel_window:
        return dict.fromkeys(spins, given)
    if isinstance(geometry, Sphere):
        return {
            s: given * np.asarray(windows.healpix_window(geometry.nside, ell, s)) for s in spins
        }
    # The quadrant is the start of the half plane.
    return dict.fromkeys(spins, given * np.asarray(windows.pixel_window(geometry))[: ell.size])


@jax.jit
def _windows(coupling: Coupling, share: Array) -> Array:
    share = share.astype(complex_dtype(coupling.matrix.dtype))
    parts = share, coupling.inverse, coupling.matrix
    return jnp.einsum("c,cpab,cpbn->pan", *parts, precision="highest").real
