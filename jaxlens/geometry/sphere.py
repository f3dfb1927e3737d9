"""The full sky in HEALPix pixels."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Inexact, Int

from jaxlens._arrays import complex_dtype, real_dtype, whole_number
from jaxlens.geometry import legendre, rings
from jaxlens.geometry.base import Geometry
from jaxlens.geometry.sphere_transform import transform
from jaxlens.geometry.staircase import Layout
from jaxlens.geometry.zone import Zone

#: Jacobi steps that bring a band-limited round trip under 1e-4 at lmax = 2 nside, from nside 2 on.
DEFAULT_ITERATIONS = 5


class Sphere(Geometry):
    """HEALPix pixels in RING order, with the tables of their harmonic transforms.

    Build one per resolution and pass it as an argument through `jax.jit`: a
    closure would bake the tables into the program. Modes are in healpy's packed
    layout.

    Args:
        nside: The resolution; it need not be a power of two.
        lmax: The band limit: 2 nside by default, and at most 3 nside - 1. Analysis
            does not invert synthesis accurately much above 2 nside.
        spins: Which of 0 and 2 to prepare.
        dtype: The precision of the tables. "float64" needs JAX's 64-bit mode. A
            transform's result has the lower of this and its input's precision.
        memory_gb: The most that the Legendre tables may take; spin 2 is served
            first. What does not fit is regenerated in each transform, with the same results.

    Example:
        >>> sky = Sphere(4)
        >>> sky.lmax, sky.pixel_shape
        (8, (192,))
    """

    nside: int = eqx.field(static=True)
    lmax: int = eqx.field(static=True)
    zones: dict[int, tuple[Zone, ...]] = eqx.field(repr=False)
    degree: Int[Array, " nalm"] = eqx.field(repr=False)
    layout: Layout = eqx.field(repr=False)
    polynomials: Float[Array, "ell lag"] = eqx.field(repr=False)
    lag_weights: Float[Array, " lag"] = eqx.field(repr=False)

    def __init__(
        self,
        nside: Any,
        lmax: Any = None,
        spins: Any = (0, 2),
        dtype: Any = "float32",
        *,
        memory_gb: float | int = 3.8,
    ) -> None:
        self.nside = nside = whole_number("nside", nside, 1, 8192)
        self.lmax = lmax = whole_number(
            "lmax", 2 * nside if lmax is None else lmax, 0, 3 * nside - 1
        )
        if np.ndim(spins) != 1 or not set(spins) <= {0, 2}:
            raise ValueError(f"spins must be a sequence that holds only 0 and 2, not {spins}")
        dtype = np.dtype(dtype)
        if dtype not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float32 or float64, not {dtype}")
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise ValueError("dtype is float64, but JAX is in 32-bit mode: enable jax_enable_x64")
        with jax.ensure_compile_time_eval():
            self.zones = _build_zones(
                nside, lmax, sorted(set(spins), reverse=True), dtype, memory_gb
            )
            self.layout = Layout(lmax)
            self.degree = jax.device_put(np.triu_indices(lmax + 1)[1].astype(np.int32))
            tables = _gauss_legendre(lmax)
            self.polynomials, self.lag_weights = (jax.device_put(x.astype(dtype)) for x in tables)

    @property
    def dtype(self) -> np.dtype:
        """The precision of the tables."""
        return self.polynomials.dtype

    @property
    def nbytes(self) -> int:
        """The memory that the plan holds."""
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self))

    @property
    def pixel_shape(self) -> tuple[int, ...]:
        """`(12 nside**2,)`."""
        return (12 * self.nside**2,)

    @property
    def pixel_area_sr(self) -> float:
        """The solid angle of one pixel."""
        return math.pi / (3 * self.nside**2)

    @property
    def band_limit(self) -> float:
        """`lmax`."""
        return float(self.lmax)

    @property
    def ell(self) -> Float[Array, " modes"]:
        """The degree of each coefficient."""
        return self.degree.astype(self.dtype)

    @property
    def shear_factor(self) -> Float[Array, " modes"]:
        """sqrt((l + 2)(l - 1) / (l (l + 1))), and 0 below l = 2."""
        ell = jnp.maximum(self.ell, 1)
        return jnp.sqrt((ell + 2) * (ell - 1) / (ell * (ell + 1)))

    def to_harmonic(
        self, maps: Array, spin: int = 0, iterations: int | None = None
    ) -> Complex[Array, "..."]:
        """Analyse maps by quadrature and then Jacobi iteration, as healpy does."""
        steps = DEFAULT_ITERATIONS if iterations is None else iterations
        steps = whole_number("iterations", steps, 0, 1000)
        fields = 1 + spin // 2
        flat = maps.reshape(-1, *self.pixel_shape)
        # The adjoint counts each m > 0 twice, once for -m.
        weights = jnp.where(self._m_is_zero, 1.0, 0.5)[None, None] * self.pixel_area_sr

        def analyse(residual: Array) -> Array:
            return self._transform(residual, spin, fields, adjoint=True) * weights

        def improve(alm: Array, _: None) -> tuple[Array, None]:
            return alm + analyse(flat - self._transform(alm, spin, fields, adjoint=False)), None

        alm = analyse(flat)
        if steps:
            alm, _ = jax.lax.scan(improve, alm, length=steps)
        return alm.reshape(maps.shape[:-1] + alm.shape[(1 if spin else 2) :])

    def from_harmonic(self, modes: Array, spin: int = 0) -> Inexact[Array, "..."]:
        """Synthesise maps. The imaginary part of an m = 0 coefficient is ignored."""
        batch, fields = (modes.shape[:-2], modes.shape[-2]) if spin else (modes.shape[:-1], 1)
        flat = modes.reshape(-1, fields, self.degree.size).astype(complex_dtype(modes.dtype))
        return self._transform(flat, spin, fields, adjoint=False).reshape(batch + self.pixel_shape)

    def white_modes(self, key: Array, shape: tuple[int, ...], dtype: Any) -> Complex[Array, "..."]:
        """Draw the coefficients of real Gaussian fields with C_ell = 1."""
        z = jax.random.normal(key, shape + self.degree.shape, complex_dtype(dtype))
        return jnp.where(jnp.broadcast_to(self._m_is_zero, z.shape), math.sqrt(2) * z.real, z)

    @property
    def spectrum_ell(self) -> Float[Array, " nodes"]:
        """0 to `lmax`."""
        return jnp.arange(self.lmax + 1, dtype=self.dtype)

    def per_mode(self, spectrum: Array) -> Float[Array, "..."]:
        """Repeat each C_ell for its orders."""
        if spectrum.shape[-1] != self.lmax + 1:
            raise ValueError(
                f"spectrum has {spectrum.shape[-1]} multipoles, but lmax = {self.lmax} "
                f"needs {self.lmax + 1}"
            )
        return spectrum[..., self.degree]

    def correlation_from_spectrum(self, spectrum: Array) -> Float[Array, "..."]:
        """The correlation at zero lag and at Gauss-Legendre nodes in cos(theta)."""
        modes = (2 * self.spectrum_ell + 1) / (4 * math.pi)
        weighted = spectrum * jnp.broadcast_to(modes, spectrum.shape)
        return jnp.matmul(weighted, self.polynomials, precision="highest").astype(spectrum.dtype)

    def spectrum_from_correlation(self, correlation: Array) -> Float[Array, "..."]:
        """Project on to Legendre polynomials; power up to 3 lmax does not alias."""
        weighted = correlation * jnp.broadcast_to(self.lag_weights, correlation.shape)
        spectrum = jnp.matmul(weighted, self.polynomials.T, precision="highest")
        return spectrum.astype(correlation.dtype)

    def as_maps(self, name: str, maps: Any, *, spin: int | None = None) -> Any:
        """Convert an argument to maps on this sphere, or say why it is none."""
        shape = jnp.shape(maps) if hasattr(maps, "shape") else ()
        if shape and shape[-1] != 12 * math.isqrt(shape[-1] // 12) ** 2:
            raise ValueError(
                f"{name} has shape {shape}: {shape[-1]} is no HEALPix size (12 nside**2), "
                f"and this Sphere has {self.pixel_shape[0]} pixels"
            )
        return super().as_maps(name, maps, spin=spin)

    @property
    def _m_is_zero(self) -> Array:
        return jnp.arange(self.degree.size) <= self.lmax

    def _defined_part(self, alm: Array, spin: int) -> Array:
        """Drop the degrees below the spin, and the imaginary part at m = 0."""
        exists = (self.degree >= spin)[None, None]
        return jax.lax.complex(
            alm.real * exists, alm.imag * (exists & ~self._m_is_zero[None, None])
        )

    def _transform(self, x: Array, spin: int, fields: int, *, adjoint: bool) -> Array:
        if spin not in self.zones:
            raise ValueError(f"spin {spin} is needed, but this Sphere has spins={(*self.zones,)}")
        precision = min(real_dtype(x.dtype), self.dtype)
        x = x.astype(complex_dtype(self.dtype) if jnp.iscomplexobj(x) else self.dtype)
        x = x if adjoint else self._defined_part(x, spin)
        sizes = (fields, self.lmax, self.pixel_shape[0])
        result = transform(
            x, self.zones[spin], self.layout, adjoint=adjoint, spin=spin, sizes=sizes
        )
        result = self._defined_part(result, spin) if adjoint else result
        return result.astype(complex_dtype(precision) if adjoint or spin else precision)


def _build_zones(
    nside: int, lmax: int, spins: list[int], dtype: np.dtype, memory_gb: float | int
) -> dict[int, tuple[Zone, ...]]:
    """Tabulate every zone, storing Legendre blocks for as long as memory lasts."""
    zones = [(spin, ring) for spin in spins for ring in rings.zone_rings(nside, spin)]
    shapes = [
        legendre.block_shapes(rings.colatitude(nside, ring), spin, lmax, dtype)
        for spin, ring in zones
    ]
    flat = [shape for group in shapes for shape in group]
    least = sum(shape.numbers(stored=False) for shape in flat) * dtype.itemsize
    spare = memory_gb * 1e9 - least
    if not spare >= 0:
        raise ValueError(
            f"{nside=} with {lmax=} needs at least {least / 1e9:.3g} GB of tables, but "
            f"{memory_gb=}: raise it, or lower lmax"
        )
    stored = []
    for shape in flat:
        extra = (shape.numbers(stored=True) - shape.numbers(stored=False)) * dtype.itemsize
        stored.append(extra <= spare)
        spare -= extra * stored[-1]
    with ThreadPoolExecutor(4) as pool:
        tables = pool.map(lambda s, keep: legendre.tabulate(s, dtype, stored=keep), flat, stored)
        built: dict[int, tuple[Zone, ...]] = dict.fromkeys(spins, ())
        for (spin, ring), group in zip(zones, shapes, strict=True):
            mmax = legendre.highest_order(group[0].theta, lmax, dtype)
            blocks = (legendre.LegendreBlock(s.depth, *jax.device_put(next(tables))) for s in group)
            built[spin] += (Zone(rings.build_rings(nside, ring, mmax, dtype), tuple(blocks)),)
    return built


def _gauss_legendre(lmax: int) -> tuple[np.ndarray, np.ndarray]:
    """P_ell at zero lag and at 2 lmax + 1 nodes, and the weights over the sphere."""
    from scipy.special import roots_legendre

    nodes, weights = roots_legendre(2 * lmax + 1)
    polynomials = np.polynomial.legendre.legvander(np.append(1.0, nodes[::-1]), lmax)
    return np.ascontiguousarray(polynomials.T), 2 * np.pi * np.append(0.0, weights[::-1])
