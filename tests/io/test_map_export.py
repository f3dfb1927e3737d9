import healpy
import numpy as np
import pytest
from astropy.io import fits

from benchmarks.harness import peak_error
from benchmarks.reference.rotation import random_alm
from jaxlens.geometry import RegridPlan, regrid_maps
from jaxlens.io import read_map, read_mask, read_shear, write_map

G1, G2 = np.random.default_rng(0).normal(size=(2, 3, 48))
GAMMA, SEEN = G1 + 1j * G2, np.arange(48) % 5 > 0


@pytest.fixture
def path(tmp_path):
    return tmp_path / "map.fits"


def foreign(path, names=("Q_POLARISATION", "U_POLARISATION"), **header):
    maps = [G1[1], G1[0], G2[0]]
    healpy.write_map(
        path, maps, column_names=["T", *names], extra_header=header.items(), overwrite=True
    )
    return path


@pytest.mark.parametrize("ordering", ["RING", "NESTED"])
@pytest.mark.parametrize("partial", [False, True])
def test_healpy_reads_masked_tomographic_shear(path, ordering, partial):
    gamma = GAMMA.copy()
    gamma[1, 7] = complex(0.1, np.nan)
    write_map(path, gamma, spin=2, mask=SEEN, partial=partial, ordering=ordering)
    good = SEEN & np.isfinite(gamma)
    columns, header = healpy.read_map(path, None, h=True)
    np.testing.assert_array_equal(columns[::2], np.where(good, G1, healpy.UNSEEN))
    np.testing.assert_array_equal(columns[1::2], np.where(good, G2, healpy.UNSEEN))
    expected = {"POLCCONV": "COSMO", "COORDSYS": "C", "ORDERING": ordering}
    assert expected.items() <= dict(header).items()
    assert dict(header)["NAXIS2"] == (SEEN.sum() if partial else 48)
    np.testing.assert_array_equal(read_shear(path), np.where(good, GAMMA, np.nan))
    np.testing.assert_array_equal(read_shear(path, ["q_3", 5])[SEEN], GAMMA[2, SEEN])
    assert gamma[0, 0] == GAMMA[0, 0]


@pytest.mark.parametrize(
    ("dtype", "stored"), [("?", "f4"), ("u1", "f4"), (">f4", "f4"), (">i4", "f8"), ("f8", "f8")]
)
def test_scalars_keep_every_digit(tmp_path, dtype, stored):
    maps = (np.arange(96).reshape(2, 48) * 16_777_217).astype(dtype)
    path = tmp_path / "map.fits.gz"
    write_map(path, np.ma.array(maps, mask=[~SEEN, SEEN]), names=["near", "far"], frame=None)
    assert path.read_bytes().startswith(b"\x1f\x8b")
    np.testing.assert_array_equal(healpy.read_map(path, 1)[~SEEN], maps[1, ~SEEN])
    actual = read_map(path, ["far", "near"])
    assert actual.dtype == stored
    np.testing.assert_array_equal(actual, np.where([~SEEN, SEEN], maps[::-1], np.nan))


def test_text_in_headers_stays_text(path):
    texts = ["007", "T", "1e3", "it's / 'so'", "=1+1", "x" * 200 + "'", "", "seed: 1", "R&"]
    header = {f"note{i}": text for i, text in enumerate(texts)}
    header |= {
        "simulation_name": "12",
        "seed": np.int64(3),
        "omega_m": 0.3,
        "noisy": True,
    }
    write_map(path, SEEN, header=header)
    stored = fits.getheader(path, 1)
    assert {key: stored[key] for key in header} == header
    assert [isinstance(stored[key], str) for key in header] == [True] * 10 + [False] * 3
    np.testing.assert_array_equal(read_mask(path), SEEN)


def test_nothing_is_replaced_silently(path):
    write_map(path, G1[0])
    with pytest.raises(FileExistsError):
        write_map(path, G2[0])
    np.testing.assert_array_equal(read_map(path), G1[0])
    write_map(path, G2[0], overwrite=True)
    np.testing.assert_array_equal(read_map(path), G2[0])
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("maps", "options", "message"),
    [
        (GAMMA, {}, "pass spin=2"),
        (G1.T, {}, "12 nside"),
        (G1[None], {}, "12 nside"),
        (np.ones(108), {"ordering": "NESTED"}, "no nside 3"),
        (G1, {"mask": np.ones(12)}, "48 pixels"),
        (G1, {"mask": np.full(48, np.nan)}, "mask must be finite"),
        (G1, {"names": ["a", "A", "b"]}, "3 different words"),
        (G1[0], {"names": ["pixel"]}, "other than PIXEL"),
        (G1, {"frame": "G"}, "frame must be"),
        (G1, {"header": {"ordering": "NESTED"}}, "cannot set ORDERING"),
        (G1, {"header": {"TZERO1": 5}}, "cannot set TZERO1"),
        (G1, {"header": {"a=b": 5}}, "keywords"),
        (G1, {"header": {"note": "\u03ba"}}, "ASCII"),
        (G1, {"header": {"note": "two\nlines"}}, "ASCII"),
        (G1, {"header": {"note": "space "}}, "trailing space"),
        (G1, {"header": {"note": np.nan}}, "finite"),
        (G1, {"header": {"note": [1]}}, "cannot be stored"),
    ],
)
def test_what_cannot_be_written_leaves_no_file(path, maps, options, message):
    with pytest.raises(ValueError, match=message):
        write_map(path, maps, **options)
    assert not list(path.parent.iterdir())


def test_the_signs_of_shear_are_named_or_in_the_header(path):
    gamma = GAMMA[0]
    for keyword in ("POLCCONV", "POLCONV"):
        np.testing.assert_array_equal(read_shear(foreign(path, **{keyword: "IAU"})), gamma.conj())
    np.testing.assert_array_equal(read_shear(foreign(path, POLCCONV="COSMO")), gamma)
    with pytest.raises(ValueError, match=r"map\.fits: convention is 'treecorr', but its POLCCONV"):
        read_shear(path, convention="treecorr")
    for names in (("e_1", "e_2"), ("g1", "g2"), ("GAMMA1_BIN1", "GAMMA2_BIN1")):
        actual = read_shear(foreign(path, names), convention="treecorr")
        np.testing.assert_array_equal(actual, -gamma.conj())
    for options, message in [
        ({}, "no POLCCONV"),
        ({"convention": "cosmo"}, "convention must be one of"),
        ({"convention": "iau"}, "columns must say"),
        ({"convention": "iau", "columns": [0, 1, 2]}, "g1 and g2 of each bin"),
        ({"convention": "iau", "columns": [1, "a"]}, "each column once"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_shear(foreign(path, ("a", "b")), **options)


def test_only_numbered_pairs_of_columns_are_bins(path):
    columns = np.stack([G1[1], G2[1], G1[0], G2[0]])
    write_map(path, columns, names=["g1_10", "g2_10", "g1_9", "g2_9"])
    np.testing.assert_array_equal(read_shear(path, convention="healpix"), GAMMA[:2])
    write_map(path, columns, names=["g1", "g2", "g1_err", "g2_err"], overwrite=True)
    with pytest.raises(ValueError, match="columns must say"):
        read_shear(path, convention="healpix")


@pytest.mark.parametrize("nest", [False, True])
def test_galactic_shear_reaches_the_equatorial_frame_as_in_healpy(path, nest):
    alm = random_alm(3)
    _, q, u = healpy.alm2map(alm, 32)
    stored = np.float32(healpy.reorder([q, -u], r2n=True) if nest else [q, -u])
    healpy.write_map(path, stored, nest=nest, coord="G", extra_header=[("POLCCONV", "IAU")])
    plan = RegridPlan(32, 8, rotation=("galactic", "equatorial"))
    actual = regrid_maps(read_shear(path, frame="galactic"), plan, spin=2)
    _, q, u = healpy.alm2map([healpy.Rotator(coord="GC").rotate_alm(one) for one in alm], 8)
    # The pixel window alone takes 0.6% at ell = 3.
    assert peak_error(actual, q + 1j * u) < 0.02


@pytest.mark.parametrize(
    ("label", "frame"), [("G", "galactic"), ("E", "ecliptic"), ("Galactic", "galactic")]
)
def test_another_frame_is_not_taken_for_the_surveys(path, label, frame):
    healpy.write_map(path, SEEN, coord=label, dtype=np.uint8)
    with pytest.raises(ValueError, match=f"in {frame} coordinates, not equatorial"):
        read_mask(path)
    np.testing.assert_array_equal(read_mask(path, frame=frame), read_map(path))
    with pytest.raises(ValueError, match=f"in {frame} coordinates"):
        read_shear(foreign(path, COORDSYS=label, POLCCONV="COSMO"))
    assert read_shear(foreign(path, COORDSYS="EQUATORIAL", POLCCONV="COSMO")).shape == (48,)


def test_the_null_of_unsigned_integers(path):
    column = fits.Column("HITS", "I", null=-(2**15) + 3, bzero=2**15, array=np.uint16(range(12)))
    table = fits.BinTableHDU.from_columns([column])
    table.header.update(NSIDE=1, ORDERING="RING")
    table.writeto(path)
    np.testing.assert_array_equal(read_map(path), np.where(np.arange(12) == 3, np.nan, range(12)))
