"""Catalogue files as people save them, and as they break."""

import gzip

import h5py
import jax
import numpy as np
import pyarrow
import pytest
from astropy.io import fits
from astropy.table import Table
from pyarrow import parquet

from benchmarks.reference import catalogues as reference
from jaxlens.geometry import Patch
from jaxlens.io import CatalogueLayout, read_catalogue

FORMATS = ("fits", "h5", "parquet")
MAPS = ("gamma", "weight", "variance", "count")
ROWS = 300


def galaxies(rows=ROWS):
    rng = np.random.default_rng(0)
    e1, e2 = rng.normal(0.05, 0.3, (2, rows))
    columns = (rng.uniform(0, 360, rows), rng.uniform(-90, 90, rows), e1, e2)
    columns += (rng.uniform(1, 9, rows), rng.integers(2, size=rows))
    return dict(zip(reference.COLUMNS, columns, strict=True))


def layout(**changes):
    return CatalogueLayout(**reference.GENERIC_LAYOUT | changes)


def assert_holds(maps, columns, kept=slice(None)):
    ra, dec, e1, e2, weight, label = (np.array(columns[n], float)[kept] for n in reference.COLUMNS)
    assert len(maps.gamma) == label.max() + 1
    for n in range(len(maps.gamma)):
        own = label == n
        e = reference.corrected_shapes(e1[own], e2[own], weight[own])
        expected = reference.sphere_maps(2, ra[own], dec[own], e, weight[own])
        for name, values in zip(MAPS, expected, strict=True):
            np.testing.assert_allclose(getattr(maps, name)[n], values, rtol=1e-6, atol=2e-6)


@pytest.fixture
def read(tmp_path):
    def write_and_read(columns, suffix="fits", **changes):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}_shapes.{suffix}"
        reference.write_columns(path, columns)
        return read_catalogue(path, layout(**changes), nside=2, chunk_rows=128)

    return write_and_read


def test_formats_give_the_same_maps(read):
    first, *others = (read(galaxies(), suffix) for suffix in (*FORMATS, "fits.gz"))
    assert_holds(first, galaxies())
    assert first.rows == first.galaxies.sum() == ROWS
    for other in others:
        for name in MAPS:
            np.testing.assert_array_equal(getattr(other, name), getattr(first, name))


@pytest.mark.parametrize("suffix", FORMATS)
def test_chunks_and_tiles_change_nothing(tmp_path, suffix):
    columns = galaxies()
    columns["weight"][40:80] = 0
    whole = reference.write_columns(tmp_path / f"whole.{suffix}", columns)
    tiles = [
        reference.write_columns(tmp_path / f"{n}.{end}", {k: v[rows] for k, v in columns.items()})
        for n, (rows, end) in enumerate(
            [(np.s_[:99], "h5"), (np.s_[:0], suffix), (np.s_[99:], "fits")]
        )
    ]
    patches = {"patch": Patch((3, 4), 900.0), "centres_deg": [(0, 0), (10, 80)]}
    for grid in ({"nside": 2}, patches):
        expected, *others = (
            read_catalogue(paths, layout(), key=jax.random.key(0), chunk_rows=rows, **grid)
            for paths, rows in ((whole, 10**6), (whole, 13), (tiles, 50))
        )
        for other in others:
            for name in (*MAPS, "noise", "mean_shear", "sigma_e", "density_arcmin2", "rows"):
                np.testing.assert_allclose(getattr(other, name), getattr(expected, name), 2e-7)


@pytest.mark.parametrize("suffix", ["fits", "h5"])
def test_big_endian_and_integer_columns(read, suffix):
    types = {"ra": ">i4", "dec": ">f4", "e1": ">f8", "e2": "<f4", "weight": ">u2", "bin": "u1"}
    columns = galaxies()
    columns["weight"] *= 7000
    columns["ra"] -= 180
    columns["ra"][0] = -99
    columns = {name: column.astype(types[name]) for name, column in columns.items()}
    maps = read(columns, suffix)
    assert_holds(maps, columns)
    assert all(getattr(maps, name).dtype.isnative for name in MAPS)


def test_scaled_fits_columns_and_tables_of_any_case(tmp_path):
    columns = galaxies()
    stored = np.int16(columns["e1"] * 1e4)
    columns["e1"] = stored * 1e-4 + 0.5
    table = Table({name.upper(): column for name, column in (columns | {"e1": stored}).items()})
    table["NAME"], table["STAMP"] = "galaxy", np.zeros((ROWS, 2, 3))
    other = fits.BinTableHDU(table[:7], name="STARS")
    path = tmp_path / "two.fits"
    fits.HDUList([fits.PrimaryHDU(), other, fits.BinTableHDU(table, name="GAL")]).writeto(path)
    fits.setval(path, "TSCAL3", value=1e-4, ext=2)
    fits.setval(path, "TZERO3", value=0.5, ext=2)
    for table in (2, "gal"):
        assert_holds(read_catalogue(path, layout(table=table), nside=2), columns)
    with pytest.raises(ValueError, match=r"two.fits.*must pick one.*STARS.*GAL"):
        read_catalogue(path, layout(), nside=2)


def test_compressed_and_linked_hdf5(tmp_path):
    with h5py.File(tmp_path / "data.h5", "x") as file:
        for name, column in galaxies().items():
            file.create_dataset(f"shear/{name}", data=column, chunks=(70,), compression="gzip")
    with h5py.File(tmp_path / "index.h5", "x") as file:
        file["linked"] = h5py.ExternalLink("data.h5", "shear")
    # A file that the user has open can still be read.
    with h5py.File(tmp_path / "index.h5"):
        maps = read_catalogue(tmp_path / "index.h5", layout(table="linked"), nside=2, chunk_rows=32)
    assert_holds(maps, galaxies())
    (tmp_path / "data.h5").unlink()
    with pytest.raises(ValueError, match=r"index.h5.*no table linked.*missing"):
        read_catalogue(tmp_path / "index.h5", layout(table="linked"), nside=2)


@pytest.mark.parametrize("suffix", FORMATS)
def test_vector_columns_and_flags(read, suffix):
    columns = galaxies()
    flags = np.random.default_rng(1).choice(np.uint64([0, 1, 4, 2**63, 2**63 + 4]), ROWS)
    extra = {"e": np.stack([columns["e1"], columns["e2"]], 1), "flags": flags}
    extra["good"] = np.arange(ROWS) % 3 > 0
    select = [f"flags & {2**63 + 1} == 0", "good == 1", "weight >= 2.5"]
    maps = read(columns | extra, suffix, e1="e[0]", e2="e[1]", select=select)
    assert_holds(maps, columns, np.isin(flags, [0, 4]) & extra["good"] & (columns["weight"] >= 2.5))
    with pytest.raises(ValueError, match=r"column e has 2 values in each row"):
        read(columns | extra, suffix, e1="e")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("e1", value) for value in (np.nan, np.inf, -9, -99, 9999, -1.6375e30)),
        *(("weight", value) for value in (np.nan, np.inf, -1)),
        ("e2", -9.99),
        ("ra", np.nan),
        ("ra", -999),
        ("dec", -99),
    ],
)
def test_bad_values_are_named_unless_their_rows_are_left_out(read, name, value):
    columns = galaxies() | {"row": np.arange(ROWS)}
    columns[name][200] = value
    with pytest.raises(ValueError, match=rf"shapes.h5: column {name} holds \S+ in row 200"):
        read(columns, "h5")
    kept = columns["row"] != 200
    assert_holds(read(columns, "h5", select=["row != 200"]), columns, kept)
    columns["weight"][200] = 0
    assert_holds(read(columns, "h5"), columns, kept)


def write_with_nulls(path, columns, writer):
    if writer == "arrow":
        arrays = {
            k: pyarrow.array(np.ma.getdata(v), mask=np.ma.getmaskarray(v))
            for k, v in columns.items()
        }
        parquet.write_table(pyarrow.table(arrays), path, row_group_size=110)
    else:
        Table(columns).write(
            path, **{"path": "t", "serialize_meta": True} if writer == "h5" else {}
        )


@pytest.mark.parametrize("writer", [*FORMATS, "arrow"])
def test_nulls_are_never_numbers(tmp_path, writer):
    row = np.arange(ROWS)
    columns = galaxies() | {"flags": np.ma.masked_array(0 * row, row % 5 == 0)}
    columns["bin"] = np.ma.masked_array(columns["bin"], row % 7 == 0)
    columns["e1"] = np.ma.masked_array(columns["e1"], row == 10)
    path = tmp_path / f"null.{writer}"
    write_with_nulls(path, columns, writer)
    table = "t" if writer == "h5" else None
    maps = read_catalogue(path, layout(table=table, select=["flags != 1"]), nside=2)
    assert_holds(maps, columns, (row % 5 > 0) & (row % 7 > 0))
    with pytest.raises(ValueError, match="column e1 holds nan in row 10"):
        read_catalogue(path, layout(table=table), nside=2)


@pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyWarning")
@pytest.mark.parametrize("suffix", [*FORMATS, "fits.gz"])
def test_truncated_files_and_missing_columns_are_named(tmp_path, suffix):
    path = reference.write_columns(tmp_path / f"cut.{suffix}", galaxies(2000))
    with pytest.raises(ValueError, match=rf"cut.{suffix}: it has no column wieght.*\['weight'"):
        read_catalogue(path, layout(weight="wieght"), nside=2)
    data = path.read_bytes()
    for size in (0, 100, 3000, len(data) // 2, len(data) - (2881 if suffix == "fits" else 3)):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=rf"cut.{suffix}: .*(truncated|not a FITS, HDF5)"):
            read_catalogue(path, layout(), nside=2)


@pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyWarning")
def test_checksums_are_verified(tmp_path):
    plain = reference.write_columns(tmp_path / "plain.fits", galaxies(2000))
    (tmp_path / "a.gz").write_bytes(gzip.compress(plain.read_bytes(), 0))
    parquet.write_table(pyarrow.table(galaxies(2000)), tmp_path / "a.pq", write_page_checksum=True)
    for path in (tmp_path / "a.gz", tmp_path / "a.pq"):
        data = bytearray(path.read_bytes())
        weight = galaxies(2000)["weight"][1000]
        data[
            data.index(np.array(weight, ">f8" if path.suffix == ".gz" else "<f8").tobytes()) + 4
        ] ^= 1
        path.write_bytes(data)
        with pytest.raises(ValueError, match=rf"{path.name}: .*(truncated|damaged)"):
            read_catalogue(path, layout(), nside=2)


def test_other_mistakes_in_files(tmp_path, read):
    columns = galaxies()
    with pytest.raises(ValueError, match=r"shapes.h5: its columns differ in length.*'e2': 299"):
        read(columns | {"e2": columns["e2"][1:]}, "h5")
    for suffix in FORMATS:
        with pytest.raises(ValueError, match=r"column bin .* not (real )?numbers"):
            read(columns | {"bin": np.full(ROWS, b"low")}, suffix)
    with pytest.raises(ValueError, match=r"in bins \[0\].*bin_values"):
        read(columns | {"bin": columns["bin"] + 1})
    with pytest.raises(ValueError, match="not a whole number"):
        read(columns | {"bin": columns["bin"] / 2})
    radians = columns | {name: np.radians(columns[name]) for name in ("ra", "dec")}
    with pytest.raises(ValueError, match="could be radians"):
        read(radians)
    assert_holds(read(radians, angle_unit="rad"), columns)
    with pytest.raises(ValueError, match="not a right ascension"):
        read(columns, angle_unit="rad")
    with pytest.raises(FileNotFoundError, match=r"absent\.fits"):
        read_catalogue(tmp_path / "absent.fits", layout(), nside=2)
    with pytest.raises(ValueError, match="2 times"):
        read_catalogue([tmp_path / "0_shapes.h5"] * 2, layout(), nside=2)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"nside": 8192}, r"\(4, 805306368\) need 142 GB"),
        (
            {"patch": Patch((4000, 4000), 0.1), "centres_deg": [(0, 0)] * 10},
            "28.2 GB for 10 patches",
        ),
        ({"nside": 2, "patch": Patch((4, 4), 1.0)}, "either nside"),
        ({"patch": Patch((4, 4), 1.0), "centres_deg": (0, 0)}, "list of .ra, dec. pairs"),
    ],
)
def test_bad_maps_are_refused_before_any_file_is_opened(grid, message):
    with pytest.raises(ValueError, match=message):
        read_catalogue("absent.h5", "des_y3", **grid)


def test_size_is_checked_again_once_the_bins_are_known(tmp_path):
    path = reference.write_columns(tmp_path / "a.h5", galaxies() | {"bin": np.arange(ROWS) % 100})
    with pytest.raises(ValueError, match=r"need 13\.8 GB"):
        read_catalogue(path, layout(), nside=512)
