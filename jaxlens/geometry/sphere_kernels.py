"""HEALPix synthesis, its adjoint and Jacobi iteration, zone by zone."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxlens._arrays import real_dtype
from jaxlens.geometry._schedule import fenced
from jaxlens.geometry.basis import Basis, Blocks
from jaxlens.geometry.quadrature import Excess
from jaxlens.geometry.rings import Rings
from jaxlens.geometry.zone import Zone


class Spin(eqx.Module):
    """What one spin has of its own.

    Attributes:
        own: How its coefficients meet its own functions; None for spin 0.
        polar: Those functions, on the first zones.
        scalar: How they meet the scalar functions of the other zones, if there are any.
        excess: The error of the quadrature; empty if only whole transforms give it.
    """

    own: Basis | None
    polar: tuple[Blocks, ...]
    scalar: Basis | None
    excess: tuple[Excess, ...]

    @property
    def regenerates(self) -> bool:
        """Whether any of its functions are computed in each transform."""
        return any(x.layout.steps is not None for x in (self.own, self.scalar) if x)


class Tables(eqx.Module):
    """All the tables of a `Sphere`.

    Attributes:
        rings: The Fourier step of each zone, from the pole to the equator.
        scalar: The scalar functions, on as many of the last zones as need them.
        spins: The rest.
    """

    rings: tuple[Rings, ...]
    scalar: tuple[Blocks, ...]
    spins: dict[int, Spin]


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The transforms of one spin, between `(map, field, nalm)` and rows of `(map, npix)`."""

    tables: Tables
    spin: int
    fields: int
    lmax: int
    npix: int
    cpu: bool

    def synthesize(self, alm: Array, maps: Array, first: Any) -> Array:
        """Write the maps of these coefficients, from row `first` on."""
        alm = self._defined(alm)
        for basis, zones in self._parts():
            rectangles = basis.spread(alm, self._after(maps))
            for i, (zone, blocks) in enumerate(zones[::-1]):
                if basis.cosine and i == 1:
                    rectangles = fenced(basis.cosine.apply, rectangles, self._after(maps))
                sums = basis.sums(blocks, rectangles, self.fields, self._after(maps))
                maps = zone.to_pixels(sums, maps, first)
        return maps

    def adjoint(self, maps: Array, first: Any, count: int) -> Array:
        """The adjoint of `synthesize`, for `count` rows."""
        shape, terms = (count, self.fields, (self.lmax + 1) * (self.lmax + 2) // 2), []
        after = self._after(maps)
        for basis, zones in self._parts():
            rectangles = basis.zeros(count, self.fields, real_dtype(maps.dtype))
            # The sum starts with a zone that fills the rectangles, which then need no zeros.
            for i, (zone, blocks) in enumerate([*zones[-2::-1], zones[-1]]):
                if basis.cosine and i == len(zones) - 1:
                    rectangles = basis.cosine.transpose(rectangles)
                sums = zone.from_pixels(maps, first, count, after)
                fence = after if i else None
                rectangles = basis.accumulate(blocks, rectangles, sums, self.fields, fence)
                after = self._after(rectangles[0])
            terms.append(basis.collect(rectangles, shape, after))
        return self._defined(sum(terms[1:], terms[0]))

    def solve(self, alm: Array, iterations: int) -> Array:
        """Turn the `adjoint` of some maps into their analysis. This matrix is symmetric."""
        start = self._weighted(self._defined(alm))

        def excess(alm: Array) -> Array:
            if parts := self.tables.spins[self.spin].excess:
                terms = [part(alm, self._after(alm)) for part in parts]
                return self._defined(sum(terms[1:], terms[0]))
            maps = jnp.zeros((len(alm), self.npix), (alm if self.spin else alm.real).dtype)
            return self._weighted(self.adjoint(self.synthesize(alm, maps, 0), 0, len(alm))) - alm

        if not iterations:
            return start
        return jax.lax.fori_loop(0, iterations, lambda _, alm: start - excess(alm), start)

    def _parts(self) -> Iterator[tuple[Basis, list[tuple[Zone, Blocks]]]]:
        """Each basis, with the zones that it serves from the pole to the equator."""
        plan, rings = self.tables.spins[self.spin], self.tables.rings
        if plan.own:
            pairs = zip(rings, plan.polar, strict=False)
            yield plan.own, [(Zone(x, 0, 0, self.cpu), blocks) for x, blocks in pairs]
        if plan.scalar:
            cosines = 1 if plan.scalar.cosine else 0
            yield (
                plan.scalar,
                [
                    (Zone(rings[i], self.spin, cosines * (i < -1), self.cpu), self.tables.scalar[i])
                    for i in range(len(plan.polar) - len(rings), 0)
                ],
            )

    def _after(self, x: Array) -> Array | None:
        return x[(0,) * x.ndim] if self.cpu else None

    def _weighted(self, alm: Array) -> Array:
        """The adjoint counts each m > 0 twice, once for -m."""
        orders = jnp.where(jnp.arange(alm.shape[2]) <= self.lmax, 4.0, 2.0)[None, None]
        return alm * (orders * (math.pi / self.npix))

    def _defined(self, alm: Array) -> Array:
        """Drop the degrees below the spin, and the imaginary part at m = 0."""
        place = jnp.arange(alm.shape[2])[None, None]
        exists = (place >= self.spin) & ((place != self.lmax + 1) | (self.spin < 2))
        return jax.lax.complex(alm.real * exists, alm.imag * (exists & (place > self.lmax)))
