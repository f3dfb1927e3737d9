"""The tables of a `Sphere`, and which of them a memory budget lets it store."""

import dataclasses
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxlens._arrays import require
from jaxlens._device import memory_budget
from jaxlens.geometry import legendre, rings, sweep
from jaxlens.geometry.basis import Basis, Blocks
from jaxlens.geometry.parity import Cosine
from jaxlens.geometry.quadrature import Excess, Places
from jaxlens.geometry.sphere_kernels import Spin, Tables
from jaxlens.geometry.spherical import mode_tables_nbytes
from jaxlens.geometry.staircase import Grid, Layout, stairs
from jaxlens.geometry.stokes import Bands

#: By default, functions are stored while the plan stays under these bytes, or this share of an
#: accelerator's memory. On a CPU, larger tables take longer to build than they save.
_STORE = 2e9, 1 / 8
#: By default, a plan that needs more is refused. Its transforms would need four times as much.
_LIMIT = 4e9, 1 / 5
#: Below this nside, every ring keeps the functions of each spin, which compiles faster.
_SHARED_FROM = 32


def _stored_nbytes(
    zones: list[list[legendre.BlockShape]], dtype: np.dtype, layouts: int = 1
) -> int:
    """The memory of these zones' tables, and of layouts that cover the last and largest."""
    slots = sum(2 * x.m.size * x.depth for x in zones[-1])
    places = (int(zones[-1][-1].m[-1]) + 1) * (zones[-1][-1].lmax + 1)
    numbers = sum(x.size for zone in zones for x in zone)
    return 4 * layouts * (slots + min(places, 2 * slots)) + numbers * dtype.itemsize


def _store(zones: list[list[legendre.BlockShape]], dtype: np.dtype, pool: Executor) -> list[Blocks]:
    # Only NumPy runs in the pool: JAX's precision and device are set for this thread alone.
    values = [pool.map(lambda x: legendre.tabulate(x, dtype), zone) for zone in zones]
    return [tuple(legendre.Table(jax.device_put(x)) for x in zone) for zone in values]


@dataclasses.dataclass(frozen=True)
class _Functions:
    """The functions of one spin on some zones, whose sizes are known before any is built."""

    zones: list[np.ndarray]
    lmax: int
    spin: int
    dtype: np.dtype
    layouts: int = 1

    @property
    def halved(self) -> bool:
        """Whether a table leaves out the odd functions away from the equator."""
        return not self.spin and len(self.zones) > 2

    @property
    def shapes(self) -> list[list[legendre.BlockShape]]:
        *zones, last = (
            legendre.block_shapes(theta, self.spin, self.lmax, self.dtype, stairs(self.lmax))
            for theta in self.zones
        )
        parities = 1 if self.halved else 2
        return [*([dataclasses.replace(x, parities=parities) for x in y] for y in zones), last]

    @property
    def tiling(self) -> sweep.Tiling:
        return sweep.choose_tiling(self.lmax, self.spin, self.zones[0].size)

    @property
    def mmax(self) -> int:
        return legendre.highest_order(self.zones[-1], self.lmax, self.dtype)

    def nbytes(self, *, stored: bool) -> int:
        """Their memory, with that of their layouts."""
        if stored:
            factors = sum(4 * x.m.size * x.depth for x in self.shapes[-1]) * self.halved
            return (
                _stored_nbytes(self.shapes, self.dtype, self.layouts)
                + factors * self.dtype.itemsize
            )
        seeds = sum(self.tiling.nbytes(theta, self.dtype) for theta in self.zones)
        return seeds + self.tiling.slots(self.mmax) * (8 * self.layouts + 4 * self.dtype.itemsize)

    def build(self, pool: Executor, *, stored: bool) -> tuple[list[Blocks], list[Grid], Any]:
        """The blocks of each zone, and the grids and steps of a `Layout`."""
        if stored:
            return _store(self.shapes, self.dtype, pool), [x.grid for x in self.shapes[-1]], None
        tiling = self.tiling
        blocks: list[Blocks] = [(tiling.sweep(theta, self.dtype),) for theta in self.zones]
        return blocks, [tiling.grid(self.mmax)], tiling.steps(self.mmax, self.dtype)


def _excess(places: Places, spin: int, weights: Any, pool: Executor) -> tuple[Excess, ...]:
    shapes = places.shapes(spin)
    bases = [Basis(Layout(places.lmax, [x.grid for x in zone]), spin) for zone in shapes]
    return tuple(map(Excess, bases, _store(shapes, places.dtype, pool), weights))


def build_tables(
    nside: int, lmax: int, spins: list[int], dtype: np.dtype, memory_gb: float | int | None
) -> Tables:
    """The tables of these spins. What saves the most time gets the budget first."""
    zones = rings.zone_rings(nside)
    theta = [rings.colatitude(nside, ring) for ring in zones]
    fourier = [
        (nside, r, legendre.highest_order(t, lmax, dtype), dtype)
        for r, t in zip(zones, theta, strict=True)
    ]
    # The first zone reaches 0.2 rad from the pole. Beyond it all spins share the scalar functions.
    polar = 1 if nside >= _SHARED_FROM else len(zones)
    sharing = [spin for spin in spins if not spin or polar < len(zones)]
    functions = {spin: _Functions(theta[:polar], lmax, spin, dtype) for spin in spins if spin}
    if sharing:
        shared = theta[0 if 0 in spins else polar :]
        functions = {
            0: _Functions(shared, lmax + max(sharing) + 1, 0, dtype, len(sharing))
        } | functions
    costs = {s: (x.nbytes(stored=True), x.nbytes(stored=False)) for s, x in functions.items()}
    size = sum(map(min, costs.values())) + mode_tables_nbytes(lmax, dtype)
    size += sum(rings.rings_nbytes(*arguments) for arguments in fourier)
    size += sum(Bands.nbytes(lmax, spin, dtype) for spin in sharing if spin)
    store_gb, limit_gb = (
        memory_budget(*default) / 1e9 if memory_gb is None else memory_gb
        for default in (_STORE, _LIMIT)
    )
    require(
        size <= limit_gb * 1e9,
        f"{nside=} with {lmax=} needs at least {size / 1e9:.3g} GB of tables, and several times "
        f"that to transform, but the limit is {limit_gb:.3g} GB: raise memory_gb, or lower nside",
    )
    with ThreadPoolExecutor(4) as pool, jax.ensure_compile_time_eval():
        places, excess, built = Places(nside, lmax, dtype), {}, {}
        if places.exist:
            extra = sum(_stored_nbytes([x], dtype) for spin in spins for x in places.shapes(spin))
            if size + extra + places.nbytes <= limit_gb * 1e9:
                size, weights = size + extra + places.nbytes, places.weights()
                excess = {spin: _excess(places, spin, weights, pool) for spin in spins}
        for spin, cost in costs.items():
            extra = cost[0] - min(cost)
            stored = extra <= max(store_gb * 1e9 - size, 0)
            size, built[spin] = size + extra * stored, functions[spin].build(pool, stored=stored)
        halved = sharing and functions[0].halved and built[0][2] is None
        cosine = Cosine(built[0][1], dtype) if halved else None

        def plan(spin: int) -> Spin:
            own = Basis(Layout(lmax, *built[spin][1:]), spin) if spin else None
            blocks, scalar = built[spin][0] if spin else [], None
            if spin in sharing:
                bands = Bands(lmax, spin, dtype) if spin else None
                scalar = Basis(Layout(lmax + spin, *built[0][1:]), 0, bands, cosine)
            return Spin(own, tuple(blocks), scalar, excess.get(spin, ()))

        return Tables(
            tuple(rings.build_rings(*arguments) for arguments in fourier),
            tuple(built[0][0]) if sharing else (),
            {spin: plan(spin) for spin in spins},
        )
