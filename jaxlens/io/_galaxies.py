"""Select the galaxies of a catalogue, chunk by chunk, and calibrate each bin."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxlens._arrays import require
from jaxlens.io._columns import Chunk, read_chunks
from jaxlens.io._files import reading
from jaxlens.io.catalogue_layouts import MOST_BINS, SHEARS, CatalogueLayout, per_bin

#: Noisy estimators give ellipticities beyond 1, but none near sentinels such as -9 and -99.
_LARGEST_SHAPE = 8
#: Metacalibration's responses of single galaxies reach 100.
_LARGEST_RESPONSE = 900


class Galaxies:
    """The rows of a chunk that have a bin and a weight, whose values are checked when used.

    Args:
        file: Where the chunk is from.
        chunk: Its rows.
        layout: How to select them.
        shear: One of metacalibration's shears, under which to select them.
    """

    def __init__(
        self, file: Path, chunk: Chunk, layout: CatalogueLayout, shear: str | None = None
    ) -> None:
        self.file, self.chunk, self.layout, self.shear = file, chunk, layout, shear
        self.rows = np.arange(len(self._stored(layout.e1)))
        with reading(file):
            for cut in layout.cuts:
                self.rows = self.rows[cut.passes(self._stored(cut.column))[self.rows]]
        self.bin = self._bins()
        self._keep(self.bin >= 0)
        if layout.weight is None:
            self.weight = np.ones(len(self.rows))
        else:
            self.weight = self.within(layout.weight, 0, 1e30, "a weight")
            self.weight = self.weight[self._keep(self.weight > 0)]

    def within(self, name: str, low: Any, high: Any, meaning: str) -> np.ndarray:
        """A column in float64, whose values must lie from `low` to `high`."""
        values = self._floats(name)
        self._require(
            (values >= low) & (values <= high), name, f"{meaning} from {low:g} to {high:g}"
        )
        return values

    def response(self, name: str) -> np.ndarray:
        """A column of responses, whose range holds two common marks of a missing value."""
        values = self.within(name, -_LARGEST_RESPONSE, _LARGEST_RESPONSE, "a response")
        self._require(abs(values) != 99, name, "a response, but the mark of a missing one")
        return values

    def shape(self, component: int) -> np.ndarray:
        """One component of the ellipticities, counted from 0."""
        name = (self.layout.e1, self.layout.e2)[component]
        return self.within(name, -_LARGEST_SHAPE, _LARGEST_SHAPE, "an ellipticity")

    def positions(self) -> tuple[np.ndarray, np.ndarray]:
        """Right ascension and declination, in radians."""
        turn = 2 * np.pi if self.layout.angle_unit == "rad" else 360
        # Rounded to float32, pi / 2 lies beyond the pole.
        limit = float(np.float32(turn))
        ra = self.within(self.layout.ra, -limit / 2, limit, "a right ascension")
        dec = self.within(self.layout.dec, -limit / 4, limit / 4, "a declination")
        return ra * (2 * np.pi / turn), np.clip(dec * (2 * np.pi / turn), -np.pi / 2, np.pi / 2)

    def total(self, values: Any) -> np.ndarray:
        """The weighted sum over each bin."""
        return np.bincount(self.bin, self.weight * values, MOST_BINS)

    def _bins(self) -> np.ndarray:
        layout = self.layout
        if layout.bin_index:
            return self.chunk.labels[self.shear][self.rows].astype(int)
        if layout.redshift is not None:
            with np.errstate(over="ignore"):
                z = self._floats(layout.redshift).astype(np.float32)
            beyond = np.greater if layout.closed == "right" else np.greater_equal
            edges = np.array(layout.edges, np.float32)
            passed = sum(beyond(z, edge).view(np.uint8) for edge in edges)
            return np.where(passed == len(edges), 0, passed).astype(int) - 1
        if layout.bin is None:
            return np.zeros(len(self.rows), int)
        label = self._floats(layout.bin)
        if layout.bin_values:
            matches = [label == value for value in layout.bin_values]
            return np.select(matches, range(len(matches)), -1)
        label = np.where(label >= 0, label, -1)
        good = (label == np.rint(label)) & (label < MOST_BINS)
        self._require(good, layout.bin, f"a whole number below {MOST_BINS}")
        return label.astype(int)

    def _stored(self, name: str) -> np.ndarray:
        return self.chunk.columns[self.layout.under(self.shear, name)]

    def _floats(self, name: str) -> np.ndarray:
        values = self._stored(name)
        values = values if len(values) == len(self.rows) else values[self.rows]
        return np.ma.filled(values.astype(float, copy=False), np.nan)

    def _keep(self, kept: np.ndarray) -> Any:
        index = slice(None) if kept.all() else np.flatnonzero(kept)
        self.rows, self.bin = self.rows[index], self.bin[index]
        return index

    def _require(self, good: np.ndarray, name: str, expected: str) -> None:
        if not good.all():
            first = np.argmin(good)
            raise ValueError(
                f"{self.file}: column {self.layout.under(self.shear, name)} holds "
                f"{self._floats(name)[first]:g} in row {self.chunk.start + self.rows[first]} "
                f"(from 0), not {expected}: correct the layout, or leave such rows out with select"
            )


class Calibration(NamedTuple):
    """What each bin's ellipticities are corrected by, and the rows of all the files."""

    response: np.ndarray
    selection_response: np.ndarray
    m: np.ndarray
    mean_shear: np.ndarray
    rows: int


def scan(
    files: Sequence[Path],
    layout: CatalogueLayout,
    extra: Sequence[str],
    shears: Sequence[str | None],
    rows: int,
) -> Iterator[list[Galaxies]]:
    """Yield each chunk's galaxies under each of `shears`, with shapes and `extra` columns."""
    usual = [layout.e1, layout.e2, *layout.selection_columns]
    names = [*(layout.under(shear, name) for shear in shears for name in usual), *extra]
    indices = {shear: [layout.under(shear, name) for name in layout.bin_index] for shear in shears}
    for file in files:
        for chunk in _chunks(file, layout.table, names, indices if layout.bin_index else {}, rows):
            yield [Galaxies(file, chunk, layout, shear) for shear in shears]


def check_columns(files: Sequence[Path], layout: CatalogueLayout) -> None:
    """Find a missing file or column before the long passes start."""
    names = [layout.e1, layout.e2, layout.ra, layout.dec, *layout.selection_columns]
    for file in files:
        next(_chunks(file, layout.table, names + layout.calibration_columns, {}, 1), None)


def _chunks(file: Path, *arguments: Any) -> Iterator[Chunk]:
    with reading(file):
        yield from read_chunks(file, *arguments)


def calibrate(files: Sequence[Path], layout: CatalogueLayout, rows: int) -> Calibration:
    """Take each bin's weighted means, in one pass through the files."""
    shears = SHEARS if layout.sheared else ()
    totals: defaultdict[Any, np.ndarray] = defaultdict(functools.partial(np.zeros, MOST_BINS))
    seen = 0
    for plain, *sheared in scan(files, layout, layout.calibration_columns, (None, *shears), rows):
        seen += len(plain.chunk.columns[layout.e1])
        for name, value in _bin_sums(plain, *sheared).items():
            totals[name] += value

    bins = layout.bins or 1 + int(np.flatnonzero(totals[None, "weight"]).max(initial=0))

    def mean(name: str, shear: str | None = None) -> np.ndarray:
        weight = totals[shear, "weight"][:bins]
        require(
            weight > 0,
            f"{source(files)}: none of {seen} rows is selected, with weight, in bins "
            f"{np.flatnonzero(weight == 0)[:8].tolist()} (from 0)"
            + (f" under shear {shear}" if shear else "")
            + ("; if they do not count from 0, give bin_values" if layout.bins is None else ""),
        )
        return totals[shear, name][:bins] / weight

    mean_shear = mean("e1") + 1j * mean("e2")
    change = np.zeros(bins)
    for shear in shears:
        change += (1 if shear.endswith("p") else -1) * mean("e", shear) / (4 * layout.shear_step)
    if layout.response_columns or layout.e1 in layout.sheared:
        response = mean("response") + change
    else:
        response = per_bin("response", layout.response, bins) + change
    m = mean("m") if isinstance(layout.m, str) else per_bin("m", layout.m, bins).copy()
    require(
        (response > 0) & (m > -1),
        f"{source(files)}: the response and 1 + m must be positive, not {response} and {1 + m}",
    )
    return Calibration(response, change, m, mean_shear, seen)


def _bin_sums(plain: Galaxies, *sheared: Galaxies) -> dict[Any, np.ndarray]:
    """A chunk's weighted sums over each bin, by shear and quantity."""
    layout = plain.layout
    values: dict[str, Any] = {"weight": 1, "e1": plain.shape(0), "e2": plain.shape(1)}
    if names := layout.response_columns:
        values["response"] = sum(map(plain.response, names)) / len(names)
    if isinstance(layout.m, str):
        values["m"] = plain.within(layout.m, -_LARGEST_SHAPE, _LARGEST_SHAPE, "a bias")
    sums: dict[Any, np.ndarray] = {(None, name): plain.total(x) for name, x in values.items()}
    for index, galaxies in enumerate(sheared):
        sums[galaxies.shear, "weight"] = galaxies.total(1)
        sums[galaxies.shear, "e"] = galaxies.total(galaxies.shape(index // 2))
    return sums


def source(files: Sequence[Path]) -> str:
    """Name a catalogue in an error."""
    return f"{files[0]}" + (f" and {len(files) - 1} more" if files[1:] else "")
