import healpy
import numpy as np
import pytest
from astropy.io import fits

from jaxlens._arrays import require_good_pixels
from jaxlens.cosmology import Cosmology
from jaxlens.io import degrade_mask, read_map, read_mask, run_from_arrays
from jaxlens.io._degrade import list_subpixels, sum_subpixels


def height(nest=False):
    return healpy.pix2vec(4, np.arange(192), nest=nest)[2]


def write(path, values, **options):
    healpy.write_map(path, values, overwrite=True, **{"dtype": np.float32, **options})
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "map.fits"


@pytest.mark.parametrize("nest", [False, True])
@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_header_is_obeyed_and_bad_pixels_become_nan(path, nest, partial, dtype):
    values = np.where(height(nest) < -0.5, healpy.UNSEEN, height(nest))
    actual = read_map(write(path, values, nest=nest, partial=partial, dtype=dtype))
    assert actual.dtype == dtype
    assert actual.dtype.isnative
    np.testing.assert_array_equal(actual, dtype(np.where(height() < -0.5, np.nan, height())))
    with pytest.raises(ValueError, match="UNSEEN"):
        require_good_pixels("map", actual)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.int64, bool])
def test_integers_are_exact(path, dtype):
    values = (np.arange(192) * 16_777_217 % 2**31).astype(dtype)
    np.testing.assert_array_equal(read_map(write(path, values, dtype=dtype)), values)


def test_columns_nulls_and_compression(tmp_path):
    path = write(tmp_path / "maps.fits.gz", [height(), 2 * height()], column_names=["g1", "g2"])
    for column in (1, "G2"):
        np.testing.assert_allclose(read_map(path, column), 2 * height(), rtol=1e-6)
    for column in (2, -1, "kappa"):
        with pytest.raises(ValueError, match="none of its maps"):
            read_map(path, column)
    path = write(tmp_path / "hits.fits", np.arange(12), dtype=np.int16)
    fits.setval(path, "TNULL1", value=3, ext=1)
    fits.setval(path, "BAD_DATA", value=5, ext=1)
    assert np.flatnonzero(np.isnan(read_map(path))).tolist() == [3, 5]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("ORDERING", "rnig", "rnig"),
        ("NSIDE", 8, "192 pixels, but NSIDE 8"),
        ("NSIDE", 8192, "max_gigabytes"),
        ("NSIDE", 2**20, "NSIDE must be"),
    ],
)
def test_bad_headers(path, key, value, message):
    fits.setval(write(path, height()), key, value=value, ext=1)
    with pytest.raises(ValueError, match=f"map.fits: .*{message}"):
        read_map(path)


def test_ordering_is_never_guessed(path):
    with pytest.raises(ValueError, match="header says 'NESTED'"):
        read_map(write(path, height(True), nest=True), ordering="RING")
    fits.delval(path, "ORDERING", ext=1)
    with pytest.raises(ValueError, match="no ORDERING"):
        read_map(path)
    np.testing.assert_allclose(read_map(path, ordering="nested"), height(), rtol=1e-6)


@pytest.mark.parametrize(("pixel", "message"), [(1, "more than once"), (-1, "from 0 to 191")])
def test_bad_pixel_numbers(path, pixel, message):
    with fits.open(write(path, height(), partial=True), mode="update") as hdus:
        hdus[1].data["PIXEL"][0] = pixel
    with pytest.raises(ValueError, match=message):
        read_map(path)


@pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyUserWarning")
def test_damaged_files(path):
    with pytest.raises(FileNotFoundError):
        read_map(path)
    whole = write(path, height()).read_bytes()
    for content in (whole[:5900], whole[:3000], b"", b"0.1 0.2"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"map\.fits: it (is truncated|has no table)"):
            read_map(path)


@pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyUserWarning")
def test_damage_to_a_compressed_file_is_never_read_as_values(tmp_path):
    path = write(tmp_path / "map.fits.gz", np.random.default_rng(0).random(12 * 32**2))
    whole = path.read_bytes()
    for place in (20, len(whole) // 2, len(whole) - 6):
        for content in (whole[:place], whole[:place] + b"??" + whole[place + 2 :]):
            path.write_bytes(content)
            with pytest.raises(ValueError, match=r"map\.fits\.gz: "):
                read_map(path)


def test_masks_degrade_to_fractions_without_overflow(path):
    np.testing.assert_array_equal(degrade_mask(np.ones(3072, np.uint8), 1), np.ones(12))
    covered = np.random.default_rng(0).random(3072) < 0.6
    expected = healpy.ud_grade(covered.astype(float), 2)
    np.testing.assert_array_equal(degrade_mask(covered.astype(">i4"), 2), expected)
    np.testing.assert_array_equal(
        degrade_mask(np.ma.array(np.ones(3072), mask=~covered), 2), expected
    )
    nested = healpy.reorder(np.where(covered, 1, healpy.UNSEEN), r2n=True)
    np.testing.assert_array_equal(read_mask(write(path, nested, nest=True), 2), expected)
    np.testing.assert_array_equal(read_mask(path), covered)


def test_counts_are_summed_without_overflow():
    sums = sum_subpixels(np.full(48, 20_000, np.int16), list_subpixels(2, 1))
    assert sums.tolist() == [80_000] * 12
    run = run_from_arrays(Cosmology(), [0.0, 0.1], counts=np.full((1, 3072), 10**6, np.int32))
    np.testing.assert_array_equal(run.read().delta, np.zeros((1, 3072)))


def test_bad_masks():
    for mask in (np.full(48, 2), np.full(48, np.nan), np.ones(100), np.ones((4, 12))):
        with pytest.raises(ValueError, match="mask must"):
            degrade_mask(mask, 1)
    with pytest.raises(ValueError, match="divisor of the mask's nside 2"):
        degrade_mask(np.ones(48), 4)


def test_des_footprint(data_dir):
    mask = read_mask(data_dir / "des_y3" / "DESY3_Mask.fits", 16)
    assert mask.mean() * 41253 == pytest.approx(4842, abs=1)
    assert mask[healpy.ang2pix(16, [40, 180], [-40, 40], lonlat=True)].round().tolist() == [1, 0]
