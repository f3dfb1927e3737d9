"""The TOML file that describes a user's survey: the tables that both recipes take."""

import dataclasses
import difflib
import os
import tomllib
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from jaxlens import io
from jaxlens._arrays import require
from jaxlens.cosmology import RedshiftDistribution
from jaxlens.io._files import existing, naming


def _located(name: Any, info: Any) -> Path:
    require(isinstance(name, str | os.PathLike), f"must be the name of a file, not {name!r}")
    return existing(info.context["folder"] / Path(name).expanduser())


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


def _increasing(ends: list[float]) -> list[float]:
    require(len(ends) == 2 and ends[0] < ends[1], f"must be [low, high], not {ends}")
    return ends


# Only its name is recorded, so that a job may be resumed where the disks are mounted elsewhere.
File = Annotated[Path, BeforeValidator(_located), PlainSerializer(lambda path: path.name)]
Files = Annotated[list[File], BeforeValidator(_listed), Field(min_length=1)]
Number = Annotated[float, Field(allow_inf_nan=False)]
PerBin = Annotated[list[Number], BeforeValidator(_listed), Field(min_length=1)]
Range = Annotated[list[Number], AfterValidator(_increasing)]


class Table(pydantic.BaseModel):
    """A TOML table, which has no keys but its fields."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, frozen=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _require_known(cls, given: Any) -> Any:
        known = list(cls.model_fields)
        for key in given if isinstance(given, Mapping) else ():
            if key not in known:
                close = difflib.get_close_matches(key, known, 1)
                hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
                raise ValueError(f"unknown key {key!r}: {hint}")
        return given

    def given(self) -> dict[str, Any]:
        """The keys that the file sets."""
        return {name: value for name, value in self if name in self.model_fields_set}


def optional_table(name: str, types: Mapping[str, Any]) -> Any:
    """A `Table` whose keys may all be left out."""
    fields: Any = {key: (kind, None) for key, kind in types.items()}
    return pydantic.create_model(name, __base__=Table, **fields)


def size_table(size: type) -> Any:
    """The table that overrides the fields of a recipe's `Size`."""
    in_toml = {int: pydantic.PositiveInt, tuple[float, ...]: PerBin}
    hints = typing.get_type_hints(size)
    return optional_table("Size", {name: in_toml.get(kind, kind) for name, kind in hints.items()})


class Sources(Table):
    """The keys of `[survey]` that describe the source galaxies."""

    nz: Files | None = None
    z_column: Literal["centre", "lower_edge"] | None = None
    nz_name: str | None = None
    nz_is_density: bool | None = None
    nz_tracers: list[str] | None = None
    density_arcmin2: PerBin | None = None
    sigma_e: PerBin | None = None

    def read_nz(self) -> RedshiftDistribution | None:
        """The n(z), if there are files."""
        if self.nz is None:
            return None
        options: Any = {"name": self.nz_name, "density": self.nz_is_density}
        return io.read_nz(self.nz, self.z_column, tracers=self.nz_tracers, **options)


_LAYOUT_FIELDS = dataclasses.fields(io.CatalogueLayout)
_Layout: Any = optional_table("Layout", {field.name: Any for field in _LAYOUT_FIELDS})


class Catalogue(_Layout):
    """`[catalogue]`: its files, and a named layout, the fields of `CatalogueLayout`, or both."""

    files: Files
    layout: str | None = None

    def columns(self) -> io.CatalogueLayout:
        """What the columns mean."""
        fields = {k: v for k, v in self.given().items() if k not in ("files", "layout")}
        if self.layout is not None:
            return io.catalogue_layout(self.layout, **fields)
        absent = [name for name in ("ra", "dec", "e1", "e2", "convention") if name not in fields]
        require(not absent, f"give layout, or else {', '.join(absent)}")
        return io.CatalogueLayout(**fields)

    @pydantic.model_validator(mode="after")
    def _require_layout(self) -> Any:
        try:
            self.columns()
        except TypeError as error:
            raise ValueError(f"a value has the wrong type: {error}") from None
        return self


class Runs(Table):
    """`[runs]`: how to read the folder of N-body runs."""

    variant: str | None = None
    table: File | None = None
    per_cosmology: pydantic.PositiveInt | None = None
    threads: pydantic.PositiveInt = 2


class Config(Table):
    """A whole file. Each recipe adds the tables `priors` and `size`, and keys of its own."""

    survey: Sources = Sources()
    catalogue: Catalogue | None = None
    runs: Runs = Runs()
    priors: Any = None
    size: Any = None

    @classmethod
    def read(cls, source: Any = None, survey: Mapping[str, Any] | None = None) -> Any:
        """Check a TOML file, whose paths start from its folder, or the same tables as a dict.

        Args:
            source: The file, the dict, a result of this method, or None for the defaults.
            survey: Keys that replace those of `[survey]`.
        """
        if isinstance(source, cls):
            return source
        is_file = isinstance(source, str | os.PathLike)
        folder = existing(source).parent if is_file else Path()
        with naming(source if is_file else "the configuration"):
            text = existing(source).read_text("utf-8-sig") if is_file else None
            tables = dict(source or {}) if text is None else tomllib.loads(text)
            if survey and isinstance(own := tables.get("survey", {}), dict):
                tables["survey"] = own | dict(survey)
            try:
                return cls.model_validate(tables, context={"folder": folder})
            except pydantic.ValidationError as error:
                raise ValueError("; ".join(map(_describe, error.errors()))) from None

    def resize(self, size: Any, shells: int = 0) -> Any:
        """A recipe's `Size` with at least so many shells, and then with the keys of `[size]`."""
        given = {k: tuple(v) if isinstance(v, list) else v for k, v in self.size.given().items()}
        given = {k: getattr(size, k) | v if isinstance(v, dict) else v for k, v in given.items()}
        return dataclasses.replace(size, **{"shells": max(size.shells, shells)} | given)

    def ranges(self, widest: Mapping[str, tuple[float, float]]) -> dict[str, list[float]]:
        """The keys of `[priors]`, each of which must lie within its widest range."""
        own = self.priors.given()
        for name, (low, high) in own.items():
            least, most = widest[name]
            message = f"priors.{name} must lie within [{least:.3g}, {most:.3g}]"
            require(least <= low and high <= most, message)
        return own

    def require_fit(self, *, has_runs: bool, has_shells: bool) -> None:
        """Refuse keys that the rest of the command would leave unused."""
        require(has_runs or not self.runs.given(), "[runs] describes --runs, which is not given")
        require(
            not has_shells or not (has_runs or self.catalogue),
            "--observe makes the mocks imitate one run, so it excludes --runs and [catalogue]",
        )

    @pydantic.model_validator(mode="after")
    def _require_consistent(self) -> Any:
        given = self.survey.given()
        unused = [key for key in given if key.startswith(("nz_", "z_column", "realisations"))]
        require("nz" in given or not unused, f"{', '.join(unused)} would describe the files of nz")
        if self.catalogue is not None:
            require("nz" in given, "a catalogue needs the n(z) of its bins: set survey.nz")
            for key in ("density_arcmin2", "sigma_e"):
                require(key not in given, f"the catalogue gives the noise: remove survey.{key}")
        return self


def _describe(error: Any) -> str:
    place = ".".join(part for part in error["loc"] if isinstance(part, str))
    own = error["type"] == "value_error"
    cause = str(error["ctx"]["error"]) if own else error["msg"].lower()
    if not own and error["type"] != "missing":
        cause += f", not {error['input']!r}"
    return f"{place}: {cause}" if place else cause
