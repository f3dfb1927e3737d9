"""The wavelet scattering transform of the convergence."""

import functools
import itertools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from jaxlens._arrays import Values, is_traced, require, whole_number
from jaxlens.geometry import Geometry, Patch, Sphere
from jaxlens.simulate.gaussian import safe_sqrt
from jaxlens.summaries._grids import Grid, as_masked, coarsest_factor, flatten, summarise, times
from jaxlens.summaries.bands import to_device

#: The finest Morlet wavelet's envelope in pixels, and its wavenumber in radians per pixel.
_WIDTH, _WAVENUMBER = 0.8, 0.75 * math.pi


class _Morlets(eqx.Module):
    """One scale's wavelets, from the modes of a patch to the centres of its blocks."""

    grid: Grid
    transfer: Complex[Array, "orientation ny nx"]

    def __init__(self, fine: Patch, factor: int, pixels: float | int, orientations: int) -> None:
        self.grid = Grid(fine, factor)
        transfer = _morlet_transfer(fine.shape, pixels, orientations, (factor - 1) / 2)
        norm = math.sqrt(math.prod(fine.shape) / fine.pixel_area_sr) / factor**2
        self.transfer = to_device(transfer * norm, fine)

    def moduli(self, modes: Array) -> Array:
        """Turn `(..., modes)` into `(..., orientation, pixel)`."""
        ny, nx = self.transfer.shape[1:]
        half = modes.reshape(*modes.shape[:-1], 1, ny, nx // 2 + 1)
        mirror = jnp.roll(half[..., ::-1, (nx - 1) // 2 : 0 : -1], 1, axis=-2).conj()
        plane = times(jnp.concatenate([half, mirror], axis=-1), self.transfer)
        for axis in (-2, -1):  # Adding the aliases samples the fine map exactly.
            plane = functools.reduce(jnp.add, jnp.split(plane, self.grid.factor, axis))
        field = jax.lax.collapse(jnp.fft.ifft2(plane), -2)
        return safe_sqrt(field.real**2 + field.imag**2)


class _Needlet(eqx.Module):
    """One scale's wavelet, from the modes of a sphere to the centres of its blocks."""

    grid: Grid
    window: Float[Array, " modes"]

    def __init__(self, fine: Sphere, factor: int, centre: float) -> None:
        self.grid = Grid(fine, factor)
        ell = np.triu_indices(int(self.grid.geometry.band_limit) + 1)[1]
        octaves = np.log2(np.clip(ell / centre, 0.5, 2))
        self.window = to_device(np.sin(np.pi / 2 * (1 - abs(octaves))), fine)

    def moduli(self, modes: Array) -> Array:
        """Turn `(..., modes)` into `(..., 1, pixel)`."""
        field = self.grid.geometry.from_harmonic(times(self.grid.crop(modes), self.window))
        return abs(field)[..., None, :]


class ScatteringPlan(eqx.Module):
    """The wavelets of `wavelet_scattering`: one scale per octave, from the finest up.

    A patch is periodic, and has Kymatio's Morlet wavelets: scale j has a Gaussian envelope
    of 0.8 * 2**j pixels and a wavelength of 8/3 * 2**j. Build its plan with float64
    enabled to get float64 accuracy. The sphere has real, isotropic needlets:
    cos(pi/2 log2(ell / ell_j)) within an octave of ell_j = lmax / 2**(j + 1). So
    coefficients from the two geometries cannot be compared.

    Args:
        geometry: A `Sphere`, or a `Patch` of square pixels. Shear on a sphere needs
            both its spins.
        scales: The number of octaves. 2**scales may reach a patch's shorter side, or
            half of `lmax`.
        orientations: The number of directions in half a turn, 4 by default. An even
            number treats x and y alike. On the sphere it is 1.
        coarsen: Sample scale j on a grid that is up to 2**j times coarser. False uses
            every pixel, which is slower and moves a coefficient by a small part of its
            scatter between skies.

    Attributes:
        ell: The central multipole of each scale.
    """

    geometry: Geometry
    ell: tuple[float, ...] = eqx.field(static=True)
    wavelets: tuple[_Morlets | _Needlet, ...] = eqx.field(repr=False)

    def __init__(
        self, geometry: Geometry, scales: Any = 4, orientations: Any = None, *, coarsen: bool = True
    ) -> None:
        require(not is_traced(geometry), "geometry is traced: build the plan outside jit")
        if isinstance(geometry, Patch):
            span, finest = min(geometry.shape), _WAVENUMBER / math.pi * geometry.band_limit
            count = whole_number("orientations", 4 if orientations is None else orientations, 1, 64)
        else:
            span, finest = int(geometry.band_limit) // 2, geometry.band_limit / 2
            require(orientations in (None, 1), "orientations must be 1 on a Sphere, or left out")
        scales = whole_number("scales", scales, 1, span.bit_length() - 1)
        self.geometry, self.ell = geometry, tuple(finest / 2**j for j in range(scales))
        fine: Any = geometry
        wavelets: list[_Morlets | _Needlet] = []
        for j, centre in enumerate(self.ell):
            factor = coarsest_factor(fine, 2 if coarsen and j else 1)
            if isinstance(geometry, Patch):
                pixels = 2**j * geometry.pixel_arcmin / fine.pixel_arcmin
                wavelets.append(_Morlets(fine, factor, pixels, count))
            else:
                wavelets.append(_Needlet(fine, factor, centre))
            fine = wavelets[-1].grid.geometry
        self.wavelets = tuple(wavelets)


class Scattering(eqx.Module):
    """Scattering coefficients of the convergence k, averaged over footprint and orientations.

    Attributes:
        s1: The mean of U_j = abs(k * psi_j), `(..., bin, scale)`.
        s2: The mean of abs(U_j1 * psi_j2), `(..., bin, pair)`. The pairs j1 < j2 are
            ordered as `numpy.triu_indices(scales, 1)`.
    """

    s1: Float[Array, "... bin scale"]
    s2: Float[Array, "... bin pair"]

    @property
    def vector(self) -> Float[Array, "*batch feature"]:
        """`s1` and `s2`, each flattened, joined in that order."""
        return flatten(self.s1.shape[:-2], self.s1, self.s2)


def wavelet_scattering(
    gamma: Values, plan: ScatteringPlan, weights: Values | None = None, iterations: Any = None
) -> Scattering:
    """Measure the first and second scattering coefficients of each bin's mass map.

    This follows Cheng, Ting, Menard and Bruna, *A new approach to observational cosmology
    using the scattering transform* (arXiv:2006.08561). The maps are weighted, and turned
    into E-mode convergence if they are shear. Means are over the pixels that every bin
    observes. Elsewhere a modulus is replaced by its mean before the second wavelet, which
    would otherwise measure the mask.

    Noise is not removed, nor all of the mask's effect, so compare with mocks that are
    treated alike. Under a mask, subtract the mean of real maps first. The coefficients are
    positive, and their logarithms are closer to Gaussian. Batches run as in `map_moments`.

    Args:
        gamma: Complex shear or real maps, `(..., bin, *pixels)`. Pixels of zero weight
            may hold anything.
        plan: The geometry and the wavelets.
        weights: A mask or weights, as in `map_moments`.
        iterations: As in `map_to_alm`, for `gamma`. The moduli get plain quadrature.

    Example:
        >>> plan = ScatteringPlan(Patch((8, 8), 10.0), scales=2)
        >>> plan.ell, wavelet_scattering(np.ones((3, 8, 8)), plan).s2.shape
        ((810.0, 405.0), (3, 1))
    """
    return _scattering(*as_masked(gamma, weights, plan.geometry), plan, iterations)


@functools.partial(jax.jit, static_argnums=3)
def _scattering(maps: Array, weights: Array, plan: ScatteringPlan, iterations: Any) -> Scattering:
    def summary(modes: Array, seen: Array) -> tuple[Array, Array]:
        # Along axis 2: the map, then the modulus at each finer scale and orientation.
        sources, first, second = modes[:, :, None], [], []
        for j, wavelet in enumerate(plan.wavelets):
            grid, moduli = wavelet.grid, wavelet.moduli(sources)
            seen = grid.pool(seen)
            area = seen / seen.sum(1, keepdims=True)
            means = jnp.einsum("nbsox,nx->nbso", moduli, area, precision="highest")
            first.append(means[:, :, 0].mean(-1))
            second.append(means[:, :, 1:].reshape(*modes.shape[:2], j, means.shape[3] ** 2).mean(3))
            if j + 1 < len(plan.wavelets):
                ripple = (moduli[:, :, 0] - means[:, :, 0, :, None]) * seen[:, None, None]
                ripple = ripple.reshape(*ripple.shape[:3], *grid.geometry.pixel_shape)
                fresh = grid.geometry.to_harmonic(ripple, 0, 0)
                sources = jnp.concatenate([grid.crop(sources), fresh], 2)
        j1, j2 = np.triu_indices(len(first), 1)
        return jnp.stack(first, 2), jnp.concatenate(second, 2)[:, :, j2 * (j2 - 1) // 2 + j1]

    return Scattering(*summarise(summary, maps, weights, plan.geometry, iterations))


def _morlet_transfer(
    shape: tuple[int, int], pixels: float | int, orientations: int, offset: float
) -> np.ndarray:
    """The `fft2` of wavelets `pixels` times the finest, sampled `offset` from the pixels."""
    turn = np.exp(-1j * np.pi * np.arange(orientations) / orientations)[:, None, None]
    slant = min(4 / orientations, 1)
    wave, envelope = np.zeros((2, orientations, *shape), complex)
    for row, column in itertools.product((-1, 0, 1), repeat=2):
        y = 2 * np.pi * (np.fft.fftfreq(shape[0])[:, None] + row)
        x = 2 * np.pi * (np.fft.fftfreq(shape[1])[None] + column)
        k, shift = (x + 1j * y) * turn * pixels, np.exp(1j * (x + y) * offset)
        for total, centre in ((wave, _WAVENUMBER), (envelope, 0)):
            squared = (k.real - centre) ** 2 + (k.imag / slant) ** 2
            total += shift * np.exp(-(_WIDTH**2) * squared / 2)
    return wave - envelope * (wave / envelope[:, :1, :1])[:, :1, :1]
