"""The tables of a `Sphere`, and which Legendre functions a memory budget lets it store."""

import dataclasses
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxlens._arrays import require
from jaxlens.geometry import legendre, rings, sweep
from jaxlens.geometry.spherical import mode_tables_nbytes
from jaxlens.geometry.staircase import Layout, depth_from, staircase, stairs
from jaxlens.geometry.zone import Zone

#: By default, functions are stored while the plan stays under this. Larger tables take
#: longer to build than they save.
_STORE_GB = 1.7
#: By default, a plan that needs more is refused. Its transforms would need over 16 GB.
_LIMIT_GB = 4.0


@dataclasses.dataclass(frozen=True)
class _Spin:
    """The sizes of one spin's tables, known before any is built."""

    nside: int
    lmax: int
    spin: int
    dtype: np.dtype

    @property
    def zones(self) -> list[tuple[np.ndarray, np.ndarray, int]]:
        """The rings of each zone, their colatitudes, and their highest order."""
        zones = [
            (x, rings.colatitude(self.nside, x)) for x in rings.zone_rings(self.nside, self.spin)
        ]
        return [
            (x, theta, legendre.highest_order(theta, self.lmax, self.dtype)) for x, theta in zones
        ]

    @property
    def shapes(self) -> list[list[legendre.BlockShape]]:
        return [
            legendre.block_shapes(x, self.spin, self.lmax, self.dtype) for _, x, _ in self.zones
        ]

    @property
    def tiling(self) -> sweep.Tiling:
        return sweep.choose_tiling(self.lmax, self.spin, self.zones[0][0].size)

    def nbytes(self, *, stored: bool) -> int:
        """The memory of the Legendre step, with its layout."""
        if not stored:
            sizes = [(ring.size, mmax) for ring, _, mmax in self.zones]
            return self.tiling.nbytes(sizes, self.dtype.itemsize)
        slots = sum(2 * m.size * depth_from(int(m[0]), self.lmax) for m in stairs(self.lmax))
        return 8 * slots + sum(x.size for zone in self.shapes for x in zone) * self.dtype.itemsize

    def build(self, pool: Executor, *, stored: bool) -> tuple[list[Any], Layout]:
        """The blocks of each zone, and their layout."""
        if not stored:
            sweeps = [(self.tiling.sweep(theta, self.dtype),) for _, theta, _ in self.zones]
            return sweeps, self.tiling.layout(self.dtype)
        # Only NumPy runs in the pool: JAX's precision and device are set for this thread alone.
        zones = [pool.map(lambda x: legendre.tabulate(x, self.dtype), z) for z in self.shapes]
        blocks = [tuple(legendre.Table(jax.device_put(x)) for x in zone) for zone in zones]
        return blocks, staircase(self.lmax)


def build_tables(
    nside: int, lmax: int, spins: list[int], dtype: np.dtype, memory_gb: float | int | None
) -> tuple[dict[int, tuple[Zone, ...]], dict[int, Layout]]:
    """Each spin's zones and layout. Spins are stored in their order, as far as they fit."""
    plans = [_Spin(nside, lmax, spin, dtype) for spin in spins]
    # Spins whose zones are the same share their Fourier tables.
    distinct = {(x[0], x[-1]): (nside, x, mmax, dtype) for p in plans for x, _, mmax in p.zones}
    costs = [(plan.nbytes(stored=True), plan.nbytes(stored=False)) for plan in plans]
    least = sum(map(min, costs)) + mode_tables_nbytes(lmax, dtype)
    least += sum(rings.rings_nbytes(*arguments) for arguments in distinct.values())
    store_gb, limit_gb = (_STORE_GB, _LIMIT_GB) if memory_gb is None else (memory_gb, memory_gb)
    require(
        least <= limit_gb * 1e9,
        f"{nside=} with {lmax=} needs at least {least / 1e9:.3g} GB of tables, and several times "
        f"that to transform, but the limit is {limit_gb:g} GB: raise memory_gb, or lower nside",
    )
    spare, zones, layouts = max(store_gb * 1e9 - least, 0), {}, {}
    with ThreadPoolExecutor(4) as pool, jax.ensure_compile_time_eval():
        fourier = {key: rings.build_rings(*arguments) for key, arguments in distinct.items()}
        for plan, cost in zip(plans, costs, strict=True):
            extra = cost[0] - min(cost)
            blocks, layouts[plan.spin] = plan.build(pool, stored=extra <= spare)
            spare -= extra if extra <= spare else 0
            zones[plan.spin] = tuple(
                Zone(fourier[ring[0], ring[-1]], own, plan.spin)
                for (ring, _, _), own in zip(plan.zones, blocks, strict=True)
            )
    return zones, layouts
