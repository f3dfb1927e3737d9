"""The full sky on Gauss-Legendre and McEwen-Wiaux grids, transformed by s2fft."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Inexact

from jaxlens._arrays import complex_dtype, real_dtype, require, whole_number
from jaxlens.geometry.s2fft_layout import import_s2fft, pack, unpack
from jaxlens.geometry.spherical import Spherical, as_precision, as_spins, mode_tables
from jaxlens.geometry.wigner import spin_harmonics

_SAMPLINGS = ("gl", "mw", "mwss")


class GridSphere(Spherical):
    """Point samples on one of s2fft's grids, on which harmonic transforms are exact.

    Maps are `(..., theta, phi)`, as in s2fft with L = lmax + 1. Shear and modes are as on a
    `Sphere`. Kaiser-Squires, `smooth`, `filter_maps`, `rotate_maps`, `alm_to_map` and
    `map_to_alm` accept this geometry, and ignore `iterations`. Its pixels differ in
    area, so mocks and summaries do not.

    The transforms are s2fft's precomputed ones. Their tables are computed on the host in
    float64, so float32 is accurate. See *Differentiable and accelerated spherical harmonic
    and Wigner transforms*, arXiv:2311.14670.

    Args:
        lmax: The band limit.
        sampling: "gl" (Gauss-Legendre) or "mw" (McEwen-Wiaux), both of L by 2 L - 1
            points, or "mwss" (its symmetric form), of L + 1 by 2 L.
        spins: Which of 0 and 2 to prepare.
        dtype: As for a `Sphere`.
        memory_gb: Refuse if the tables and a transform's copy of one need more than this.
    """

    sampling: str = eqx.field(static=True)
    pixels: tuple[int, int] = eqx.field(static=True)
    #: For each spin, the harmonics `(m, ring, ell)` for synthesis and for analysis.
    tables: dict[int, tuple[Array, Array]] = eqx.field(repr=False)
    #: The quadrature of analysis, which resamples McEwen-Wiaux maps to twice the rings.
    ring_weights: Float[Array, " ring"] = eqx.field(repr=False)
    ring_areas: Float[Array, " theta"] = eqx.field(repr=False)

    def __init__(
        self,
        lmax: Any,
        sampling: str,
        spins: Any = (0, 2),
        dtype: Any = "float32",
        *,
        memory_gb: float | int = 3.8,
    ) -> None:
        self.lmax = lmax = whole_number("lmax", lmax, 2, 2**14)
        require(
            sampling in _SAMPLINGS,
            f"sampling must be one of {', '.join(_SAMPLINGS)}, not {sampling!r}; "
            "HEALPix maps belong on a Sphere",
        )
        spins, dtype, size = as_spins(spins), as_precision(dtype), lmax + 1
        # In units of L^3 numbers, which is one table of spin 0 on L rings.
        orders = [1 + spin // 2 for spin in spins]
        tables, copy = (1, 2) if sampling == "gl" else (3, 4)
        numbers = (tables * sum(orders) + copy * max(orders, default=0)) * size**3
        gigabytes = numbers * dtype.itemsize / 1e9
        require(
            gigabytes <= memory_gb,
            f"{lmax=} needs {gigabytes:.3g} GB, but {memory_gb=}: raise it, or lower lmax",
        )
        s2fft = import_s2fft()
        samples, quadrature = s2fft.sampling.s2_samples, s2fft.utils.quadrature
        self.sampling, self.pixels = sampling, samples.f_shape(size, sampling)
        rings = [self.theta_rad] + ([] if sampling == "gl" else [samples.thetas(2 * size, "mwss")])
        weights = (
            quadrature.quad_weights_transform(size, "gl" if sampling == "gl" else "mwss"),
            quadrature.quad_weights(size, sampling),
        )
        self.tables = {}
        with jax.ensure_compile_time_eval():
            for spin in spins:
                both = [jax.device_put(spin_harmonics(lmax, spin, x, dtype)) for x in rings]
                self.tables[spin] = both[0], both[-1]
            self.ring_weights, self.ring_areas = (jax.device_put(x.astype(dtype)) for x in weights)
        self.degree, self.polynomials, self.lag_weights = mode_tables(lmax, dtype)

    @property
    def theta_rad(self) -> Float[np.ndarray, " theta"]:
        """The colatitude of each row."""
        return import_s2fft().sampling.s2_samples.thetas(self.lmax + 1, self.sampling)

    @property
    def phi_rad(self) -> Float[np.ndarray, " phi"]:
        """The longitude of each column."""
        return import_s2fft().sampling.s2_samples.phis_equiang(self.lmax + 1, self.sampling)

    @property
    def pixel_shape(self) -> tuple[int, ...]:
        """The numbers of colatitudes and of longitudes."""
        return self.pixels

    @property
    def pixel_area_sr(self) -> float:
        """Raises `ValueError`, since the pixels differ; see `quadrature_sr`."""
        raise ValueError(
            "this needs pixels of equal area, which a GridSphere lacks: "
            "move the maps to a Sphere with map_to_alm and alm_to_map"
        )

    @property
    def quadrature_sr(self) -> Float[Array, "theta 1"]:
        """The weights that integrate a band-limited map over the sphere."""
        return self.ring_areas[:, None]

    def to_harmonic(
        self, maps: Array, spin: int = 0, iterations: int | None = None
    ) -> Complex[Array, "..."]:
        """Analyse maps by the grid's sampling theorem."""
        transform = import_s2fft().precompute_transforms.spherical.forward_transform_jax
        table = self._tables(spin)[1] * self.ring_weights[None, :, None]
        return pack(self._each(transform, maps, table, spin), spin)

    def from_harmonic(self, modes: Array, spin: int = 0) -> Inexact[Array, "..."]:
        """Synthesise maps. The imaginary part of an m = 0 coefficient is ignored."""
        transform = import_s2fft().precompute_transforms.spherical.inverse_transform_jax
        return self._each(transform, unpack(modes, spin), self._tables(spin)[0], spin)

    def _tables(self, spin: int) -> tuple[Array, Array]:
        if spin not in self.tables:
            raise ValueError(f"spin {spin} is needed, but this grid has spins={(*self.tables,)}")
        return self.tables[spin]

    def _each(self, transform: Callable[..., Array], x: Array, table: Array, spin: int) -> Array:
        """Apply one of s2fft's transforms over the leading axes, at the lower precision."""
        precision = min(real_dtype(x.dtype), self.dtype)
        x = x.astype(complex_dtype(precision) if jnp.iscomplexobj(x) else precision)
        options = self.lmax + 1, self.sampling, spin == 0, spin, None
        kernel = table.astype(precision).transpose(1, 2, 0)
        flat = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
        with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
            result = jax.vmap(lambda one: transform(one, kernel, *options))(flat)
        return result.reshape(x.shape[:-2] + result.shape[1:])
