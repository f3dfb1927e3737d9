"""An N-body run in any layout, whose shells are degraded and rebinned as they are read."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import _LARGEST_PIXEL, Values, require
from jaxlens.cosmology import Cosmology
from jaxlens.io._degrade import LARGEST_NSIDE, as_divisor, shared_subpixels, sum_subpixels
from jaxlens.io._files import naming
from jaxlens.io._npy import Header
from jaxlens.lensing.rebin import rebinning_weights

#: Each shell's number from the nearest, how errors name it, and its pixels.
type Maps = Iterator[tuple[int, str, np.ndarray]]

_EDGE_BLOCK = 128
#: How far apart the two records of one edge may be, in redshift over 1 + z.
_EDGE_ROUNDING = 1e-5


class Shells(eqx.Module):
    """A lightcone, near to far.

    Attributes:
        delta: The overdensity against each shell's own mean, float32, in RING order.
            It is an average over pixels, so it carries their window.
        z_edges: The shells' redshift edges, from 0.
        cosmology: The run's cosmology.
        native_nside: The resolution of the files.
    """

    delta: Float[np.ndarray | Array, "shell npix"]
    z_edges: Float[np.ndarray | Array, " edge"]
    cosmology: Cosmology
    native_nside: int = eqx.field(static=True)

    @property
    def nside(self) -> int:
        """The resolution of `delta`."""
        return math.isqrt(self.delta.shape[-1] // 12)


class Source(NamedTuple):
    """Where a layout keeps its shells.

    `load` is given the numbers of the shells wanted, in the sequence of `order`, and
    yields at least those. Counts that baryons have displaced may be negative.
    """

    load: Callable[[list[int]], Maps]
    order: Sequence[int]
    holds: Literal["counts", "displaced counts", "delta"] = "counts"


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """An N-body run that has been checked but not read; see `open_run` and `find_runs`.

    It holds no open file, and any number of threads may read it at once.

    Attributes:
        path: The run's folder or file; None for arrays in memory.
        layout: `"gower_street"`, `"cosmogrid"`, `"gadget"` or `"arrays"`.
        cosmology: The run's cosmology, as Python floats.
        z_edges: The shells' redshift edges in float64, near to far, from 0.
        native_nside: The resolution of the files.
        variant: Which of a CosmoGrid run's sets of shells this is; None in other layouts.
    """

    path: Path | None
    layout: str
    cosmology: Cosmology
    z_edges: np.ndarray = dataclasses.field(repr=False)
    native_nside: int
    _source: Source = dataclasses.field(repr=False)
    variant: str | None = None

    def read(
        self, nside: Any = None, z_edges: Values | None = None, *, max_gigabytes: Any = 8
    ) -> Shells:
        """Read all the shells, one at a time.

        Args:
            nside: The resolution to degrade to, a divisor of the native one, which is the default.
            z_edges: Edges to rebin to, as `rebin_shells` does, within the run's own.
            max_gigabytes: Refuse to allocate more than this.

        Returns:
            The shells, as NumPy arrays on the host.
        """
        nside, weights = self._plan(nside, z_edges)
        self._require_memory(len(weights), nside, max_gigabytes)
        delta = np.zeros((len(weights), 12 * nside**2), np.float32)
        collections.deque(self._accumulate(delta, weights, nside), maxlen=0)
        edges = np.array(self.z_edges if z_edges is None else z_edges, float)
        return Shells(delta, edges, self.cosmology, self.native_nside)

    def stream(
        self, nside: Any = None, z_edges: Values | None = None, *, max_gigabytes: Any = 8
    ) -> Iterator[np.ndarray]:
        """Yield the rows of `read(nside, z_edges).delta`, near to far.

        Memory does not grow with the number of shells, unless a compressed file holds
        them in another order: degraded shells then wait for the nearer ones.
        """
        nside, weights = self._plan(nside, z_edges)
        started, yielded, held = np.zeros(len(weights), bool), 0, 0
        for shell, finished in self._schedule(weights).items():
            started |= weights[:, shell] != 0
            yielded, held = finished, max(held, int(started[yielded:].sum()))
        self._require_memory(held, nside, max_gigabytes)
        return self._stream(weights, nside)

    def _plan(self, nside: Any, z_edges: Any) -> tuple[int, np.ndarray]:
        """The resolution, and the weight of each stored shell in each new one."""
        count, native = len(self.z_edges) - 1, self.native_nside
        with naming(self.path or "the arrays"):
            nside = native if nside is None else as_divisor(nside, native, "run")
            if z_edges is None:
                return nside, np.eye(count, dtype=np.float32)
            weights = rebinning_weights(self.cosmology, pad_edges(self.z_edges), z_edges)
        return nside, np.asarray(weights, np.float32)[:, :count]

    def _require_memory(self, held: int, nside: int, max_gigabytes: Any) -> None:
        # The shells held, working copies of one, two stored in float64, and a table of subpixels.
        gigabytes = 12 * ((4 * held + 24) * nside**2 + 20 * self.native_nside**2) / 1e9
        require(
            gigabytes <= max_gigabytes,
            f"{held} shells of {self.path or 'the arrays'} at nside {nside} need {gigabytes:.3g} "
            f"GB: pass a lower nside, or raise max_gigabytes from {max_gigabytes}",
        )

    def _schedule(self, weights: np.ndarray) -> dict[int, int]:
        """The stored shells to read, in turn, and how many new ones are whole after each."""
        wanted = [shell for shell in self._source.order if weights[:, shell].any()]
        turns = np.arange(len(wanted))
        last_turn = np.where(weights[:, wanted] != 0, turns, 0).max(1, initial=0)
        finished = np.searchsorted(np.maximum.accumulate(last_turn), turns, "right")
        return dict(zip(wanted, finished.tolist(), strict=True))

    def _accumulate(self, sums: Any, weights: np.ndarray, nside: int) -> Iterator[int]:
        """Add each stored shell to the new ones, and yield how many of those are whole."""
        schedule = self._schedule(weights)
        subpixels = shared_subpixels(self.native_nside, nside)
        for shell, label, stored in self._source.load(list(schedule)):
            if shell not in schedule:
                continue
            require(stored.shape == (12 * self.native_nside**2,), f"{label} has changed its size")
            delta = overdensity(label, stored, subpixels, self._source.holds)
            del stored
            for new in np.flatnonzero(weights[:, shell]).tolist():
                sums[new] += weights[new, shell] * delta
            yield schedule.pop(shell)
        require(not schedule, f"{self.path} has lost shells since it was opened")

    def _stream(self, weights: np.ndarray, nside: int) -> Iterator[np.ndarray]:
        sums: Any = collections.defaultdict(lambda: np.zeros(12 * nside**2, np.float32))
        progress, finished = self._accumulate(sums, weights, nside), 0
        for new in range(len(weights)):
            # The last shell waits for the end of the file, where an archive has its checksum.
            while finished <= new or new == len(weights) - 1:
                if (step := next(progress, None)) is None:
                    break
                finished = step
            yield sums[new]
            del sums[new]


def shared_nside(headers: Iterable[Header]) -> int:
    """Check that all shells are numerical HEALPix maps of one resolution."""
    headers = list(headers)
    for label, shape, dtype in headers:
        nside = math.isqrt(math.prod(shape) // 12)
        require(
            shape == (12 * nside**2,) and 1 <= nside <= LARGEST_NSIDE,
            f"{label} has a shell of shape {shape}, "
            f"not a HEALPix map's at nside 1 to {LARGEST_NSIDE}",
        )
        require(dtype.kind in "iuf", f"{label} holds {dtype}, not real numbers")
    [((usual,), _)] = collections.Counter(header.shape for header in headers).most_common(1)
    for label, (size,), _ in headers:
        require(size == usual, f"{label} has {size} pixels, but other shells have {usual}")
    return math.isqrt(usual // 12)


def stacked_nside(header: Header, count: int) -> int:
    """`shared_nside`, for `count` shells in one array."""
    require(
        header.shape[:1] == (count,),
        f"{header.label} has shape {header.shape}, but the redshifts are those of {count} shells",
    )
    return shared_nside([header._replace(shape=header.shape[1:])])


def pad_edges(edges: np.ndarray) -> np.ndarray:
    """Repeat the last edge, so that runs of any depth share one compilation."""
    return np.pad(edges, (0, -len(edges) % _EDGE_BLOCK), "edge")


def join_edges(near: np.ndarray, far: np.ndarray) -> np.ndarray:
    """The edges of shells that are listed near to far, and must fill the lightcone from z = 0."""
    require(near.size > 0, "it lists no shells")
    edges = np.append(0.0, far)
    sound = (abs(near - edges[:-1]) <= _EDGE_ROUNDING * (1 + edges[:-1])) & (far > edges[:-1])
    sound &= np.isfinite(far)
    bad = int(np.argmin(sound))
    require(
        sound,
        f"a shell is missing or repeated: the lightcone is whole to z = {edges[bad]:g}, "
        f"but the next shell spans {near[bad]:g} to {far[bad]:g}",
    )
    return edges


def overdensity(
    label: str, stored: np.ndarray, subpixels: list[np.ndarray] | None, holds: str
) -> np.ndarray:
    """Check and degrade one map of what `Source.holds` names, and give its float32 overdensity."""
    if holds == "delta":
        low, high = float(stored.min()), float(stored.max())
        require(
            low > -_LARGEST_PIXEL and high < _LARGEST_PIXEL,
            f"{label} holds NaN, infinite or UNSEEN values",
        )
        require(
            low < 0 or low == high,
            f"{label} is nowhere negative, so it is a density and not an overdensity",
        )
    elif holds == "counts" and stored.dtype.kind != "u":
        require(stored.min() >= 0, f"{label} holds negative or NaN values, so not particle counts")
    sums = sum_subpixels(stored, subpixels)
    if holds == "delta":
        sums *= sums.size / stored.size
    else:
        mean = sums.mean()
        require(0 < mean < math.inf, f"{label} has a mean count of {mean:g}, so no overdensity")
        sums -= mean
        sums /= mean
    return sums.astype(np.float32)
