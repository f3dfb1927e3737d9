"""What the columns of a shape catalogue mean, and the layouts of public surveys."""

import copy
import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxlens._arrays import require
from jaxlens.survey.catalogue import convention_signs

#: The most tomographic bins that a catalogue may have.
MOST_BINS = 127
#: Metacalibration's artificial shears: each component, plus and minus.
SHEARS = ("1p", "1m", "2p", "2m")

_COMPARISONS: dict[str, Callable[..., np.ndarray]] = {
    "==": np.equal,
    "!=": np.not_equal,
    "<=": np.less_equal,
    ">=": np.greater_equal,
    "<": np.less,
    ">": np.greater,
}
_CUT = re.compile(
    r"\s*([^&<>=!]*[^&<>=!\s])\s*(?:&\s*(\d+)\s*)?(==|!=|<=|>=|<|>)\s*"
    r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*"
)


class Cut(NamedTuple):
    """One condition of `CatalogueLayout.select`."""

    column: str
    bits: int | None
    comparison: str
    limit: int | float

    @classmethod
    def parse(cls, text: str) -> Any:
        """Read a condition, which is never executed."""
        if not (match := _CUT.fullmatch(text)):
            raise ValueError(
                f"select holds {text!r}: write one comparison of a column with a number, "
                "such as 'snr > 10' or 'flags & 28 == 0'"
            )
        column, bits, comparison, limit = match.groups()
        number = int(limit) if limit.lstrip("+-").isdigit() else float(limit)
        return cls(column, None if bits is None else int(bits), comparison, number)

    def passes(self, values: np.ndarray) -> np.ndarray:
        """Compare in the column's own precision. NaN and null never pass."""
        data = np.ma.getdata(values)
        known = ~np.ma.getmaskarray(values) & (data == data)
        if self.bits is not None:
            require(data.dtype.kind in "biu", f"column {self.column} has no bits: {data.dtype}")
            data = data.astype(np.uint64) & self.bits
        return known & _COMPARISONS[self.comparison](data, self.limit)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CatalogueLayout:
    """Which columns of a catalogue to read, and how to select and calibrate its galaxies.

    Every field is a plain TOML value. `"e[0]"` names one element of a vector column. In HDF5,
    a name that starts with `/` is a path from the file's root. Give at most one of `bin`,
    `redshift` and `bin_index`; with none, all galaxies form one bin.

    Each bin's shear is (e - c) / (R (1 + m)), with one R, m and c for the whole bin.

    Attributes:
        ra: The column of right ascensions.
        dec: The column of declinations.
        e1: The column of the ellipticity's first component.
        e2: The column of its second component.
        convention: The axes to which they refer, as in `bin_catalogue`. There is no default.
        weight: The column of weights; equal by default. Rows of zero weight are left out.
        table: The FITS HDU, by name or number, or the HDF5 group or compound dataset. By
            default, the one FITS table that has the columns, or the root of an HDF5 file.
        angle_unit: `"deg"` or `"rad"`. By default degrees, but a catalogue whose positions
            could all be radians is refused.
        select: Conditions that a galaxy must all meet, such as `"snr > 10"` or
            `"flags & 28 == 0"`. NaN and null fail every condition.
        bin: A column that numbers the bins from 0. A negative, NaN or null value is in no bin.
        bin_values: The value of `bin` for each bin, if they are not 0, 1, 2 and so on.
            Galaxies with other values are left out.
        redshift: A column to cut at `edges`. Both are rounded to float32, so that a
            redshift tabulated as 0.3 is on the edge 0.3 however it is stored.
        edges: The increasing edges of the bins.
        closed: Which edge belongs to a bin: `"left"` is [lo, hi) and `"right"` is (lo, hi].
        bin_index: For each bin, an HDF5 dataset of its row numbers, in any order.
        response: R, as one number or one for each bin.
        response_columns: Columns whose weighted mean is R instead, such as `("R11", "R22")`.
        sheared: Metacalibration's counterparts of columns, with `{shear}` standing for 1p,
            1m, 2p and 2m, such as `{"snr": "snr_{shear}"}`. The selection, bins and weights
            are redone with them, and the change in the mean ellipticity is added to R: the
            selection response of *Practical Weak Lensing Shear Measurement with
            Metacalibration*, arXiv:1702.02601. If `e1` and `e2` are among them, the change
            is all of R.
        shear_step: The artificial shear, each way.
        m: The multiplicative bias: one number, one for each bin, or a column to average.
        subtract_mean: Whether c is the bin's weighted mean ellipticity, or 0.

    Example:
        >>> layout = CatalogueLayout(
        ...     ra="RA", dec="DEC", e1="g1", e2="g2", convention="treecorr",
        ...     redshift="z", edges=[0.2, 0.6, 1.2], select=["flags == 0"],
        ... )
        >>> layout.bins
        2
    """

    ra: str
    dec: str
    e1: str
    e2: str
    convention: str
    weight: str | None = None
    table: str | int | None = None
    angle_unit: str | None = None
    select: tuple[str, ...] | list[str] = ()
    bin: str | None = None
    bin_values: tuple[int, ...] | list[int] = ()
    redshift: str | None = None
    edges: tuple[float | int, ...] | list[float | int] = ()
    closed: str = "left"
    bin_index: tuple[str, ...] | list[str] = ()
    response: float | int | tuple[float | int, ...] | list[float | int] = 1.0
    response_columns: tuple[str, ...] | list[str] = ()
    sheared: dict[str, str] = dataclasses.field(default_factory=dict, hash=False)
    shear_step: float = 0.01
    m: float | int | str | tuple[float | int, ...] | list[float | int] = 0.0
    subtract_mean: bool = True

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
            object.__setattr__(self, name, tuple(value) if isinstance(value, list) else value)
        for name in ("select", "bin_values", "edges", "bin_index", "response_columns"):
            require(isinstance(getattr(self, name), tuple), f"{name} must be a list")
        convention_signs(self.convention)
        require(self.angle_unit in (None, "deg", "rad"), "angle_unit must be 'deg' or 'rad'")
        require(isinstance(self.subtract_mean, bool), "subtract_mean must be true or false")
        shape = (self.ra, self.dec, self.e1, self.e2)
        names = [*shape, *self.selection_columns, *self.calibration_columns]
        require(all(isinstance(n, str) and n for n in names), f"columns need names, not {names}")
        require(len(set(shape)) == 4, f"ra, dec, e1 and e2 must be four columns, not {shape}")
        self._check_bins()
        self._check_calibration()

    @property
    def bins(self) -> int | None:
        """The number of tomographic bins, or None if only the file can tell."""
        if self.bin is not None:
            return len(self.bin_values) or None
        return len(self.edges[1:]) or len(self.bin_index) or 1

    @property
    def cuts(self) -> list[Cut]:
        """The conditions of `select`."""
        return [Cut.parse(text) for text in self.select]

    @property
    def selection_columns(self) -> list[str]:
        """The columns that decide each galaxy's bin and weight."""
        names = (self.weight, self.bin, self.redshift, *(cut.column for cut in self.cuts))
        return [name for name in names if name is not None]

    @property
    def calibration_columns(self) -> list[str]:
        """The columns that are averaged into R and m."""
        return [*self.response_columns, *([self.m] if isinstance(self.m, str) else [])]

    def under(self, shear: str | None, name: str) -> str:
        """The name of a column's counterpart under one of metacalibration's shears, if any."""
        return name if shear is None else self.sheared.get(name, name).replace("{shear}", shear)

    def _check_bins(self) -> None:
        require(
            sum(map(bool, (self.bin, self.redshift, self.bin_index))) <= 1,
            "give only one of bin, redshift and bin_index",
        )
        require(bool(self.redshift) == bool(self.edges), "redshift and edges go together")
        require(
            len(self.edges) != 1 and np.all(np.diff(np.array(self.edges, np.float32)) > 0),
            f"edges must be two or more increasing numbers, not {self.edges}",
        )
        require(self.closed in ("left", "right"), "closed must be 'left' or 'right'")
        require(bool(self.bin) or not self.bin_values, "bin_values needs bin")
        require(len(set(self.bin_values)) == len(self.bin_values), "bin_values repeats a value")
        require((self.bins or 1) <= MOST_BINS, f"there may be at most {MOST_BINS} bins")

    def _check_calibration(self) -> None:
        require(not isinstance(self.response, str), "name columns in response_columns")
        for name, lowest in (("response", 0), ("m", -1)):
            if not isinstance(value := getattr(self, name), str):
                values = per_bin(name, value, self.bins or np.size(value))
                require(
                    (values > lowest) & (values < np.inf),
                    f"{name} must be finite and above {lowest}, not {value}",
                )
        require(0 < self.shear_step < 1, "shear_step must lie between 0 and 1")
        require(isinstance(self.sheared, Mapping), "sheared must map columns to names")
        known = [self.e1, self.e2, *self.selection_columns, *self.bin_index]
        for name, counterpart in self.sheared.items():
            require(name in known, f"sheared names {name!r}, which is not one of {known}")
            require("{shear}" in counterpart, f"sheared[{name!r}] must contain {{shear}}")
        for group in ((self.e1, self.e2), self.bin_index):
            require(
                len({name in self.sheared for name in group}) < 2,
                f"sheared must name all of {group}, or none",
            )
        sources = (np.any(np.array(self.response) != 1), self.response_columns)
        given = sum(map(bool, (*sources, self.e1 in self.sheared)))
        require(
            given <= 1,
            "the response would count twice: give only one of response, response_columns, "
            "and sheared ellipticities",
        )
        require(
            bool(given) or not self.sheared,
            "sheared gives only the selection's response: add response_columns",
        )


def per_bin(name: str, value: Any, bins: Any) -> np.ndarray:
    """One number, or one for each bin, as one for each bin."""
    require(
        np.shape(value) in ((), (bins,)) and bins > 0,
        f"{name} must be one number, or one for each of the {bins} bins, not {value}",
    )
    return np.broadcast_to(np.asarray(value, float), (bins,))


_NAMED: dict[str, dict[str, Any]] = {
    "des_y3": {
        "table": "catalog/metacal/unsheared",
        "ra": "ra",
        "dec": "dec",
        "e1": "e_1",
        "e2": "e_2",
        "weight": "weight",
        "convention": "treecorr",
        "bin_index": [f"/index/select_bin{n}" for n in range(1, 5)],
        "response_columns": ["R11", "R22"],
        "sheared": {"weight": "/catalog/metacal/sheared_{shear}/weight"}
        | {f"/index/select_bin{n}": f"/index/select_{{shear}}_bin{n}" for n in range(1, 5)},
    },
    "kids_1000": {
        "ra": "ALPHA_J2000",
        "dec": "DELTA_J2000",
        "e1": "e1",
        "e2": "e2",
        "weight": "weight",
        "convention": "treecorr",
        "select": ["SG_FLAG == 1"],
        "redshift": "Z_B",
        "edges": [0.1, 0.3, 0.5, 0.7, 0.9, 1.2],
        "closed": "right",
        "m": [-0.009, -0.011, -0.015, 0.002, 0.007],
    },
}


def catalogue_layout(name: str, **overrides: Any) -> CatalogueLayout:
    """The layout of a public catalogue, with any of its fields changed.

    `"des_y3"` reads `DESY3_indexcat.h5`: four bins of row numbers, and metacalibration's
    response with its selection term. As in arXiv:2403.02314, m is left to the analysis.

    `"kids_1000"` reads the gold catalogue: five bins of `Z_B`, each (lo, hi], divided by the
    survey's 1 + m. The analysis must then centre its prior of m on zero.

    Example:
        >>> catalogue_layout("kids_1000", edges=[0.1, 1.2], m=0.0).bins
        1
    """
    require(name in _NAMED, f"layout must be one of {', '.join(_NAMED)}, not {name!r}")
    known = [field.name for field in dataclasses.fields(CatalogueLayout)]
    unknown = [key for key in overrides if key not in known]
    require(not unknown, f"a layout has no field {', '.join(unknown)}, only {', '.join(known)}")
    return CatalogueLayout(**copy.deepcopy(_NAMED[name]) | overrides)
