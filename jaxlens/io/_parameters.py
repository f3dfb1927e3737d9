"""A run's cosmology, from its own files and from a table with a row for each run."""

import functools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxlens._arrays import require
from jaxlens.cosmology import Cosmology
from jaxlens.cosmology.parameters import check_cosmology
from jaxlens.io._files import PathName, existing, naming, read_named_table, reading

#: The name under which a table for any layout is found without being asked for.
TABLE_NAME = "parameters.csv"

#: Each quantity's names, in lower case and without punctuation.
_ALIASES = {
    "Omega_m": ("omegam", "omegam0", "omegamatter", "omega0", "om", "om0"),
    "sigma8": ("sigma8", "sig8"),
    "S8": ("s8",),
    "w0": ("w0", "w", "wde"),
    "h": ("h", "littleh", "hubbleparam"),
    "H0": ("h0", "hubble"),
    "Omega_b": ("omegab", "omegab0", "omegabaryon", "ob", "ob0"),
    "Omega_b h^2": ("omegabh2", "omegablittleh2", "ombh2", "obh2"),
    "n_s": ("ns",),
    "m_nu": ("mnu", "summnu"),
    "wa": ("wa",),
    "Omega_k": ("omegak", "omk"),
    "Omega_de": ("omegade", "omegal", "omegalambda", "ol"),
}
_QUANTITIES = {alias: name for name, aliases in _ALIASES.items() for alias in aliases}
#: Spellings with two meanings in common use: what makes each redundant, and the choice.
_AMBIGUOUS = {
    "s8": ("sigma8", "sigma8 or S8"),
    "s_8": ("sigma8", "sigma8 or S8"),
    "omega_b": ("Omega_b", "Omega_b or ombh2"),
}
#: The names of the column that identifies a run; the first that is present is used.
_KEYS = ("path", "folder", "serialnumber", "run", "name", "sim", "simulation", "id")
#: Labels and distances depend on these, so they have no default.
_REQUIRED = ("Omega_m", "sigma8", "w0")
#: Two records of a parameter may differ by rounding to two decimals, or by the neutrinos.
AGREEMENT = 0.006
#: The same for two records of n_s that have five decimals or more. Its prior is narrow,
#: and it is all that ties a pkdgrav3 run that starts from CLASS to its row.
_CLOSE_AGREEMENT = 1e-5

_GREEK = {0x3A9: "Omega", 0x3C3: "sigma", 0x3BD: "nu", 0x39B: "Lambda"}
_SUFFIX = re.compile(r"\.(npz|tar\.gz)$")


def is_parameter(name: str) -> bool:
    """Whether a column or an array is named after a cosmological parameter."""
    return _plain(name) in _QUANTITIES


def standard_parameters(named: Iterable[tuple[str, Any]]) -> dict[str, float]:
    """Fields of `Cosmology`, from values under any of their names. Other names are ignored."""
    given = [(name, value) for name, value in named if is_parameter(name)]
    values: dict[str, float] = {}
    for name, value in given:
        if name not in _AMBIGUOUS:
            quantity = _QUANTITIES[_plain(name)]
            require(quantity not in values, f"{quantity} is given twice, once as {name}")
            values[quantity] = as_number(name, value)
    for name in _AMBIGUOUS.keys() & dict(given):
        clear, choice = _AMBIGUOUS[name]
        require(clear in values, f"{name} has two meanings: name it {choice}")
    for name in ("wa", "Omega_k"):
        value = values.pop(name, 0.0)
        require(value == 0, f"{name} is {value:g}, but only flat wCDM is supported")
    if (dark := values.pop("Omega_de", None)) is not None and "Omega_m" in values:
        total = dark + values["Omega_m"]
        require(abs(total - 1) <= AGREEMENT, f"matter and dark energy sum to {total:g}, not 1")
    if hubble := values.pop("H0", None):
        # CosmoSIS's h0 is h. The two ranges are far apart.
        values.setdefault("h", hubble / 100 if hubble > 2 else hubble)
    if (S8 := values.pop("S8", None)) and values.get("Omega_m", 0) > 0:
        values.setdefault("sigma8", S8 / math.sqrt(values["Omega_m"] / 0.3))
    if (baryons := values.pop("Omega_b h^2", None)) and "Omega_b" not in values:
        require(values.get("h", 0) > 0, "Omega_b h^2 is given without h")
        values["Omega_b"] = baryons / values["h"] ** 2
    return values


def as_number(name: str, value: Any) -> float:
    """One finite number."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    require(math.isfinite(number), f"{name} is {value!r}, not a number with a decimal point")
    return number


def require_agreement(
    first: Mapping[str, float], first_label: Any, second: Mapping[str, float], second_label: Any
) -> None:
    """Check that two records describe one run."""
    for name in sorted(first.keys() & second.keys()):
        one, other = first[name], second[name]
        precise = name == "n_s" and all(abs(x - round(x, 4)) > 1e-7 for x in (one, other))
        require(
            abs(one - other) <= (_CLOSE_AGREEMENT if precise else AGREEMENT),
            f"{first_label} has {name} = {one:g}, but {second_label} has {other:g}",
        )


class Table:
    """A text table of parameters, whose rows are matched to runs by name or by number."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[str | int, int] = {}
        self._numbered: dict[int, Path] = {}
        with reading(path):
            self._names, self._rows = read_named_table(path, _is_header)
            require(
                bool(self._names),
                "no row names its columns: one must be run, for each run's name or number, "
                "and the others parameters, such as Omega_m, sigma8 and w0",
            )
            plain = [_plain(name) for name in self._names]
            self._key = next(key for key in _KEYS if key in plain)
            column = plain.index(self._key)
            for line, cells in self._rows.items():
                require(bool(cells[column]), f"line {line} has no {self._names[column]}")
                key = _as_key(cells[column])
                first = self._lines.setdefault(key, line)
                require(first == line, f"lines {first} and {line} are both for run {key!r}")

    def row(self, run: Path) -> tuple[str, dict[str, float]] | None:
        """Where a run is listed, and its parameters."""
        line = self._line_by_name(run) or self._line_by_number(run)
        if line is None:
            return None
        label = f"{self.path}, line {line}"
        with naming(label):
            return label, standard_parameters(zip(self._names, self._rows[line], strict=True))

    def _line_by_name(self, run: Path) -> int | None:
        """The row with the longest ending of the run's path, or else of its parent's."""
        for parts in (run.with_name(_SUFFIX.sub("", run.name)).parts, run.parent.parts):
            for start in range(len(parts)):
                if line := self._lines.get(Path(*parts[start:]).as_posix()):
                    return line
        return None

    def _line_by_number(self, run: Path) -> int | None:
        named = run if re.search(r"\d", run.name) else run.parent
        if not (line := self._numbered_line(named)):
            return None
        # In cosmo_5/run_1, either number could be meant.
        if self._key != "serialnumber" and not self.path.is_relative_to(named.parent):
            require(
                self._numbered_line(named.parent) in (None, line),
                f"{self.path} has rows for the numbers of both {named.parent.name} and "
                f"{named.name} in {run}: list runs by their names or paths",
            )
        first = self._numbered.setdefault(line, named)
        require(
            first == named,
            f"{self.path}, line {line}, matches both {first} and {named}: list runs by their paths",
        )
        return line

    def _numbered_line(self, path: Path) -> int | None:
        numbers = re.findall(r"\d+", path.name)
        return self._lines.get(int(numbers[0])) if len(numbers) == 1 else None


class Lookup:
    """Finds the cosmologies of runs, and reads each table once.

    Args:
        top: The highest folder in which to look for a text table.
        cosmology: Replaces whatever the files say.
        table: A table that must list every run.
    """

    def __init__(self, top: Path, cosmology: Any, table: PathName | None) -> None:
        require(cosmology is None or table is None, "pass cosmology= or table=, not both")
        if cosmology is not None:
            check_cosmology(cosmology)
        self.top, self.given = top, cosmology
        self.table = None if table is None else existing(table)
        self._results: dict[tuple[Any, ...], Any] = {}

    def once(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function, unless it has been called with these arguments."""
        key = (function, *arguments)
        if key not in self._results:
            self._results[key] = function(*arguments)
        return self._results[key]

    def text_table(self, run: Path, *names: str) -> Table | None:
        """The table that was asked for, or else the nearest with one of the usual names."""
        if self.table is not None:
            return self.once(Table, self.table)
        for folder in run.parents:
            if not folder.is_relative_to(self.top):
                break
            for name in (*names, TABLE_NAME):
                if self.once(Path.is_file, folder / name):
                    return self.once(Table, folder / name)
        return None

    def cosmology(
        self,
        run: Path,
        label: Any,
        stored: Mapping[str, float],
        table: Any,
        defaults: Callable[[Mapping[str, float]], Mapping[str, float]] = lambda _: {},
    ) -> Cosmology:
        """Complete what the file `label` stores with a run's row, which must agree with it."""
        row = table and table.row(run)
        values = dict(stored)
        if row:
            require_agreement(stored, label, row[1], row[0])
            label, values = f"{label} with {row[0]}", row[1] | values
        absent = [name for name in _REQUIRED if name not in values]
        if table and not row and (absent or self.table):
            raise ValueError(f"{table.path} has no row for {run}")
        require(
            not absent,
            f"{label} gives no {', '.join(absent)}: pass cosmology=, "
            "or a table= that has these columns and a row for each run",
        )
        with naming(str(label)):
            return Cosmology(**{**defaults(values), **values})


@functools.lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    """A name without its unit in brackets, its case and its punctuation."""
    name = unicodedata.normalize("NFKC", name).translate(_GREEK)
    return re.sub(r"\s[(\[].*|[^a-z0-9]", "", name.lower())


def _is_header(names: list[str]) -> bool:
    return any(_plain(name) in _KEYS for name in names) and any(map(is_parameter, names))


def _as_key(cell: str) -> str | int:
    if re.fullmatch(r"\d+(\.0*)?(e\+\d+)?|\d\.\d+e\+\d+", cell) and float(cell).is_integer():
        return int(float(cell))
    return Path(_SUFFIX.sub("", cell)).as_posix()
