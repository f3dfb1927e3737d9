"""The full sky in HEALPix pixels."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Complex, Inexact

from jaxlens._arrays import complex_dtype, real_dtype, whole_number
from jaxlens.geometry.sphere_kernels import Tables
from jaxlens.geometry.sphere_tables import build_tables
from jaxlens.geometry.sphere_transform import transform
from jaxlens.geometry.spherical import Spherical, as_precision, as_spins, mode_tables

#: Jacobi steps that bring a band-limited round trip under 1e-4 at lmax = 2 nside, from nside 2 on.
DEFAULT_ITERATIONS = 5


class Sphere(Spherical):
    """HEALPix pixels in RING order, with the tables of their harmonic transforms.

    Build one per resolution and pass it as an argument through `jax.jit`: a
    closure would bake the tables into the program. Modes are in healpy's packed
    layout.

    Args:
        nside: The resolution; it need not be a power of two.
        lmax: The band limit: 2 nside by default, and at most 3 nside - 1. Analysis
            does not invert synthesis accurately much above 2 nside.
        spins: Which of 0, 1 and 2 to prepare.
        dtype: The precision of the tables. "float64" needs JAX's 64-bit mode. A
            transform's result has the lower of this and its input's precision.
        memory_gb: The most that the plan may hold. Legendre functions that do not fit are
            regenerated in each transform. By default they are stored if the plan then
            stays under 2 GB, and a plan that needs over 4 GB even without them is refused.
            On an accelerator these rise to an eighth and a fifth of its memory.

    Example:
        >>> sky = Sphere(4)
        >>> sky.lmax, sky.pixel_shape
        (8, (192,))
    """

    nside: int = eqx.field(static=True)
    tables: Tables = eqx.field(repr=False)

    def __init__(
        self,
        nside: Any,
        lmax: Any = None,
        spins: Any = (0, 2),
        dtype: Any = "float32",
        *,
        memory_gb: float | int | None = None,
    ) -> None:
        self.nside = nside = whole_number("nside", nside, 1, 8192)
        self.lmax = lmax = whole_number(
            "lmax", 2 * nside if lmax is None else lmax, 0, 3 * nside - 1
        )
        spins, dtype = as_spins(spins, (0, 1, 2)), as_precision(dtype)
        self.tables = build_tables(nside, lmax, spins, dtype, memory_gb)
        self.degree, self.polynomials, self.lag_weights = mode_tables(lmax, dtype)

    @property
    def spins(self) -> tuple[int, ...]:
        """Those that it can transform."""
        return tuple(sorted(self.tables.spins))

    @property
    def pixel_shape(self) -> tuple[int, ...]:
        """`(12 nside**2,)`."""
        return (12 * self.nside**2,)

    @property
    def pixel_area_sr(self) -> float:
        """The solid angle of one pixel."""
        return math.pi / (3 * self.nside**2)

    def to_harmonic(
        self, maps: Array, spin: int = 0, iterations: int | None = None
    ) -> Complex[Array, "..."]:
        """Analyse maps by quadrature and then Jacobi iteration, as healpy does."""
        steps = DEFAULT_ITERATIONS if iterations is None else iterations
        steps = whole_number("iterations", steps, 0, 1000)
        flat = self.as_maps("maps", maps, spin=spin).reshape(-1, *self.pixel_shape)
        alm = self._transform(flat, spin, 2 if spin else 1, steps)
        return alm.reshape(maps.shape[:-1] + alm.shape[(1 if spin else 2) :])

    def from_harmonic(self, modes: Array, spin: int = 0) -> Inexact[Array, "..."]:
        """Synthesise maps. The imaginary part of an m = 0 coefficient is ignored."""
        batch, fields = (modes.shape[:-2], modes.shape[-2]) if spin else (modes.shape[:-1], 1)
        flat = modes.reshape(-1, fields, self.degree.size).astype(complex_dtype(modes.dtype))
        return self._transform(flat, spin, fields, None).reshape(batch + self.pixel_shape)

    def pair_from_harmonic(self, modes: Array) -> Complex[Array, "..."]:
        """Synthesise two scalar fields straight into one complex map."""
        flat = modes.reshape(-1, 2, self.degree.size).astype(complex_dtype(modes.dtype))
        return self._transform(flat, 0, 2, None).reshape(modes.shape[:-2] + self.pixel_shape)

    def as_maps(self, name: str, maps: Any, *, spin: int | None = None) -> Any:
        """Convert an argument to maps on this sphere, or say why it is none."""
        shape = jnp.shape(maps) if hasattr(maps, "shape") else ()
        if shape and shape[-1] != 12 * math.isqrt(shape[-1] // 12) ** 2:
            raise ValueError(
                f"{name} has shape {shape}: {shape[-1]} is no HEALPix size (12 nside**2), "
                f"and this Sphere has {self.pixel_shape[0]} pixels"
            )
        return super().as_maps(name, maps, spin=spin)

    def _transform(self, x: Array, spin: int, fields: int, iterations: int | None) -> Array:
        if spin not in self.spins:
            raise ValueError(f"spin {spin} is needed, but this Sphere has spins={self.spins}")
        precision = min(real_dtype(x.dtype), self.dtype)
        x = x.astype(complex_dtype(self.dtype) if jnp.iscomplexobj(x) else self.dtype)
        sizes = (fields, self.lmax, self.pixel_shape[0])
        result = transform(x, self.tables, iterations=iterations, spin=spin, sizes=sizes)
        return result.astype(complex_dtype(precision) if jnp.iscomplexobj(result) else precision)
