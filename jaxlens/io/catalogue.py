"""Read a shape catalogue of any size into shear, weight and noise maps."""

import dataclasses
import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from jaxlens import storage
from jaxlens._arrays import Values, require, whole_number
from jaxlens.geometry.base import ARCMIN
from jaxlens.geometry.patch import Patch
from jaxlens.geometry.projection import sky_positions
from jaxlens.io._files import PathName
from jaxlens.io._galaxies import Calibration, calibrate, check_columns, scan, source
from jaxlens.io.catalogue_layouts import CatalogueLayout, catalogue_layout
from jaxlens.survey.catalogue import convention_signs
from jaxlens.survey.placing import Placed, on_patches, on_sphere, phase

_KIND = "catalogue_maps"
#: The float64 sums and the results of one pixel of one bin, without and with `noise`.
_PIXEL_BYTES = (44, 60)


class CatalogueMaps(eqx.Module):
    """A catalogue as maps, in NumPy arrays.

    Maps are `(bin, npix)` in RING order, or `(centre, bin, ny, nx)`, and are 0 in empty
    pixels. Below, e is a galaxy's corrected ellipticity and w its weight. The corrections
    come from every selected galaxy. The densities and dispersions come from those on the
    maps, once for each patch that holds them.

    Attributes:
        gamma: sum(w e) / sum(w), in jaxlens's convention: eq. 10 of arXiv:2403.02314.
        weight: sum(w). `weight > 0` is the mask.
        variance: Of each component of `gamma`'s shape noise: sum(w^2 abs(e)^2) / (2 sum(w)^2).
        count: The number of galaxies.
        noise: `gamma` with every galaxy turned at random, or None without a key.
        response: `(bin,)` R, with its selection term and without 1 + m.
        selection_response: The part of R that comes from the layout's `sheared`.
        m: The multiplicative bias that was removed.
        mean_shear: The weighted mean of the file's e1 + i e2, in the file's own convention
            and before any correction.
        density_arcmin2: sum(w)^2 / (sum(w^2) area), the effective density of *CFHTLenS: The
            Canada-France-Hawaii Telescope Lensing Survey*, arXiv:1210.0032.
        sigma_e: The dispersion of each component that goes with that density:
            sqrt(sum(w^2 abs(e)^2) / (2 sum(w^2))).
        galaxies: `(bin,)` sums of `count`.
        area_deg2: The area of the pixels that hold a galaxy of any bin. It is the survey's
            area only if pixels hold several galaxies, and few straddle an edge.
        rows: How many rows the files have, selected or not.
        centres_deg: `(centre, 2)` right ascension and declination, or None on the sphere.
        patch: The pixels of each patch, or None on the sphere.
        layout: How the files were read.
        files: Their names.
        key_data: `jax.random.key_data` of the key that drew `noise`, or None.
    """

    gamma: np.ndarray
    weight: np.ndarray
    variance: np.ndarray
    count: np.ndarray
    noise: np.ndarray | None
    response: np.ndarray
    selection_response: np.ndarray
    m: np.ndarray
    mean_shear: np.ndarray
    density_arcmin2: np.ndarray
    sigma_e: np.ndarray
    galaxies: np.ndarray
    centres_deg: np.ndarray | None
    patch: Patch | None
    area_deg2: float = eqx.field(static=True)
    rows: int = eqx.field(static=True)
    layout: CatalogueLayout = eqx.field(static=True)
    files: tuple[str, ...] = eqx.field(static=True, default=())
    key_data: np.ndarray | None = None

    def save(self, path: PathName, *, overwrite: bool = False) -> None:
        """Write the maps, and how they were made, to one file."""
        arrays = {k: v for k, v in vars(self).items() if isinstance(v, np.ndarray | Array)}
        metadata = {
            "area_deg2": self.area_deg2,
            "rows": self.rows,
            "files": self.files,
            "patch": self.patch and [self.patch.shape, self.patch.pixel_arcmin],
            # As text, because an edge may be infinite.
            "layout": json.dumps(dataclasses.asdict(self.layout)),
        }
        storage.save(path, _KIND, arrays, metadata, overwrite=overwrite)

    @classmethod
    def load(cls, path: PathName) -> "CatalogueMaps":
        """Read a file written by `save`."""
        stored = storage.load(path, _KIND)
        arrays: dict[str, Any] = {"noise": None, "centres_deg": None} | stored.arrays
        patch, layout = stored.metadata["patch"], json.loads(stored.metadata["layout"])
        return cls(
            **arrays,
            area_deg2=stored.metadata["area_deg2"],
            rows=stored.metadata["rows"],
            patch=patch and Patch(*patch),
            layout=CatalogueLayout(**layout),
            files=tuple(stored.metadata.get("files", ())),
        )


def read_catalogue(
    paths: PathName | Iterable[PathName],
    layout: CatalogueLayout | str,
    *,
    nside: Any = None,
    patch: Patch | None = None,
    centres_deg: Values | None = None,
    key: Array | None = None,
    chunk_rows: Any = 2**16,
    max_gigabytes: Any = 8,
) -> CatalogueMaps:
    """Bin a FITS, HDF5 or Parquet shape catalogue on the sphere, or on patches.

    The files are read twice, in chunks: once for each bin's response and mean shear, and once
    for the maps. Sums are in float64, and memory does not grow with the number of galaxies.
    Shear is spin 2: each galaxy is parallel-transported to the centre of its HEALPix pixel, or
    turned into the frame of `PatchCutter`.

    Args:
        paths: One file, or several that form one catalogue, such as tiles.
        layout: What the columns mean, or a name for `catalogue_layout`.
        nside: The resolution of HEALPix maps.
        patch: Instead of `nside`, the pixels of flat maps.
        centres_deg: `(centre, 2)` right ascension and declination of each patch. Patches may
            overlap, and some may be empty.
        key: Draws the rotations of `noise`. A galaxy's rotation depends only on the key and
            on its place among the selected galaxies.
        chunk_rows: How many rows are held at a time. It changes nothing but the rounding
            of float64 sums.
        max_gigabytes: Refuse maps that need more memory than this.

    Raises:
        ValueError: A file is damaged or lacks a column, a bin is empty, or a selected galaxy
            of nonzero weight has a value that is NaN, null, a sentinel or out of range. The
            message names the file, the column and the row.
    """
    layout = catalogue_layout(layout) if isinstance(layout, str) else layout
    files = _files(paths)
    chunk_rows = whole_number("chunk_rows", chunk_rows)
    grid = _grid(nside, patch, centres_deg)
    key_data = None if key is None else np.asarray(jax.random.key_data(key))
    rng = None if key is None else np.random.default_rng(key_data)

    def require_room(bins: int) -> None:
        gigabytes = bins * grid.maps * math.prod(grid.shape) * _PIXEL_BYTES[key is not None] / 1e9
        require(
            gigabytes <= max_gigabytes,
            f"maps of shape {(bins, *grid.shape)} need {gigabytes:.3g} GB"
            f"{f' for {grid.maps} patches' * (grid.maps > 1)}: "
            f"use fewer pixels, or raise max_gigabytes from {max_gigabytes}",
        )

    require_room(layout.bins or 1)
    check_columns(files, layout)
    calibration = calibrate(files, layout, chunk_rows)
    require_room(len(calibration.m))
    sums = _Sums(grid, len(calibration.m), rng is not None)
    _add_galaxies(sums, files, layout, calibration, rng, chunk_rows)
    require(
        sums.count.any(axis=(0, 2)),
        f"{source(files)}: a bin has no galaxy in any patch: check centres_deg, and the units",
    )
    return CatalogueMaps(
        **sums.finish(),
        **calibration._asdict(),
        centres_deg=None if patch is None else np.array(centres_deg, float),
        patch=patch,
        layout=layout,
        files=tuple(file.name for file in files),
        key_data=key_data,
    )


@dataclasses.dataclass
class _Grid:
    """Some maps of one shape, and how galaxies are placed on each."""

    maps: int
    shape: tuple[int, ...]
    pixel_area_sr: float
    place: Callable[[np.ndarray, np.ndarray], Iterable[Placed]]


def _grid(nside: Any, patch: Patch | None, centres_deg: Any) -> _Grid:
    require(
        (nside is None) != (patch is None) and (patch is None) == (centres_deg is None),
        "give either nside, or patch and centres_deg",
    )
    if patch is None:
        nside = whole_number("nside", nside, 1, 8192)
        npix = 12 * nside**2
        return _Grid(
            1, (npix,), 4 * np.pi / npix, lambda ra, dec: [on_sphere(nside, ra, dec, np.float32)]
        )
    shape = np.shape(centres_deg)
    require(
        shape[1:] == (2,) and shape[0] > 0,
        f"centres_deg must be a list of (ra, dec) pairs, but has shape {shape}",
    )
    ra_deg, dec_deg = np.transpose(centres_deg)
    centres = np.stack(sky_positions(ra_deg, dec_deg, "centre_"), -1)
    area = (patch.pixel_arcmin * ARCMIN) ** 2
    return _Grid(shape[0], patch.shape, area, lambda *at: on_patches(patch, centres, *at))


def _files(paths: Any) -> list[Path]:
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    files = [Path(path).expanduser() for path in paths]
    require(bool(files), "paths names no file")
    file, times = Counter(file.resolve() for file in files).most_common(1)[0]
    require(times == 1, f"paths names {file} {times} times, which would repeat its galaxies")
    return files


class _Sums:
    """Running sums in each `(map, bin, pixel)`, added in the order of the rows."""

    def __init__(self, grid: _Grid, bins: int, noisy: bool) -> None:
        self.grid = grid
        shape = (grid.maps, bins, math.prod(grid.shape))
        self.count = np.zeros(shape, np.int32)
        self.weight, self.square = np.zeros(shape), np.zeros(shape)
        self.gamma = np.zeros(shape, complex)
        self.noise = np.zeros(shape, complex) if noisy else None
        self.square_weight = np.zeros(bins)

    def add(
        self, index: int, placed: Placed, bins: Any, weight: Any, weighted: Any, turn: Any
    ) -> None:
        """Add the placed galaxies to one map, given w, w e and a random phase for all."""
        bins, weight, weighted = (x[placed.galaxies] for x in (bins, weight, weighted))
        cell = bins * self.count.shape[-1] + placed.pixel
        terms: list[tuple[np.ndarray, Any]] = [
            (self.count, np.int32(1)),
            (self.weight, weight),
            (self.square, weighted.real**2 + weighted.imag**2),
            (self.gamma, weighted := weighted * placed.rotation),
        ]
        if self.noise is not None:
            terms.append((self.noise, weighted * turn[placed.galaxies]))
        for total, term in terms:
            np.add.at(total[index].reshape(-1), cell, term)
        self.square_weight += np.bincount(bins, weight**2, len(self.square_weight))

    def finish(self) -> dict[str, Any]:
        """Turn the sums into fields of `CatalogueMaps`, freeing each as it is used."""
        area_arcmin2 = np.count_nonzero(self.count.any(1)) * self.grid.pixel_area_sr / ARCMIN**2
        fields = {
            "area_deg2": float(area_arcmin2 / 3600),
            "galaxies": self.count.sum((0, 2), np.int64),
            "density_arcmin2": self.weight.sum((0, 2)) ** 2 / self.square_weight / area_arcmin2,
            "sigma_e": np.sqrt(self.square.sum((0, 2)) / (2 * self.square_weight)),
        }
        filled = self.count > 0
        np.divide(self.square, self.weight, out=self.square, where=filled)
        self.square /= 2
        maps = {"count": self.count}
        for name, total, dtype in (
            ("variance", "square", np.float32),
            ("gamma", "gamma", np.complex64),
            ("noise", "noise", np.complex64),
        ):
            if (sums := vars(self).pop(total)) is not None:
                maps[name] = np.divide(sums, self.weight, out=sums, where=filled).astype(dtype)
        maps["weight"] = self.weight.astype(np.float32)
        shape = self.count.shape[2 - len(self.grid.shape) : 2] + self.grid.shape
        return fields | {"noise": None} | {name: x.reshape(shape) for name, x in maps.items()}


def _add_galaxies(
    sums: _Sums,
    files: list[Path],
    layout: CatalogueLayout,
    calibration: Calibration,
    rng: Any,
    chunk_rows: int,
) -> None:
    sign1, sign2 = convention_signs(layout.convention)
    gain = 1 / (calibration.response * (1 + calibration.m))
    mean = calibration.mean_shear * layout.subtract_mean
    could_be_radians = layout.angle_unit is None
    for (galaxies,) in scan(files, layout, (layout.ra, layout.dec), (None,), chunk_rows):
        bins, (ra, dec) = galaxies.bin, galaxies.positions()
        if could_be_radians:
            could_be_radians = bool(np.all(np.degrees([abs(ra), 4 * abs(dec)]) < 6.2832))
        scale = galaxies.weight * gain[bins]
        weighted = np.empty(len(bins), complex)
        weighted.real = sign1 * scale * (galaxies.shape(0) - mean.real[bins])
        weighted.imag = sign2 * scale * (galaxies.shape(1) - mean.imag[bins])
        turn = rng and phase((2 * np.pi * rng.random(len(bins))).astype(np.float32))
        for index, placed in enumerate(sums.grid.place(ra, dec)):
            sums.add(index, placed, bins, galaxies.weight, weighted, turn)
    require(
        not could_be_radians,
        f"{source(files)}: columns {layout.ra} and {layout.dec} could be radians in every row: "
        "set angle_unit to 'rad' or 'deg'",
    )
