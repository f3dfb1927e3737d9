import math
import os

import numpy as np
import pytest
from astropy.io import fits

from jaxlens.io import read_correlation, read_nz, read_nz_realisations

DES = "des_y3/DES-Y3_xipm_and_KiDS-1000_COSEBIs_2.0_300.0.fits"
KIDS = "twopoint/xipm_KIDS1000_BlindC_with_m_bias.fits"
HSC = "twopoint/hsc_y3_real.fits"
CLEAN = "0.1 1 0\n0.3 3 2e0\n0.5 0 2\n"
WEIGHTS = [[0.25, 0.75, 0], [0, 0.5, 0.5]]


def text(tmp_path, content, name="nz.txt"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def table(name, columns, header, unit=None):
    units = {key: unit if key.startswith("ANG") else None for key in columns}
    hdu = fits.BinTableHDU.from_columns(
        [fits.Column(key, "D", units[key], array=np.array(row)) for key, row in columns.items()],
        name=name,
    )
    hdu.header.update(header)
    return hdu


def nz_table(name, first=(1, 3)):
    columns = {"Z_LOW": [0.4, 0.6], "Z_MID": [0.5, 0.8], "Z_HIGH": [0.6, 1.0]}
    return table(name, columns | {"BIN2": [0, 0.9], "BIN1": first}, {"NZDATA": True})


def save(tmp_path, *hdus):
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(tmp_path / "2pt.fits", overwrite=True)
    return tmp_path / "2pt.fits"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(" ", "\t").replace("\n", "\r\n\r\n"),
        "\ufeff" + CLEAN.replace(" ", ", "),
        "DES Y3, 2 bins\n;;\nz;1;2\n" + CLEAN.replace(" ", ";") + ";;\n",
        '"z","a","b"\n"0.1","1","0",\n0.3,3,2,\n0.5,0,2,',
        '"# DES, Y3","",""\n"z","n, low","n, high",""\n0.1,1,0,""\n0.3,3,2,""\n0.5,0,2,""\n',
        "# z n\n  .5 0  2 # last\n0.3 3 2\n0.1 1 0\n",
        "0.1 1e60 0\n0.3 3e60 2e-60\n0.5 0 2e-60\n",
        "r\xe9sum\xe9\n".encode("latin-1") + CLEAN.encode(),
    ],
)
def test_text_as_people_save_it(tmp_path, content):
    nz = read_nz(text(tmp_path, content), "centre")
    np.testing.assert_allclose(nz.z, [0.1, 0.3, 0.5], rtol=1e-6)
    np.testing.assert_allclose(nz.weights, WEIGHTS, rtol=1e-6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace(".", ","), "line 1.*decimal points"),
        (CLEAN.replace(" ", ";").replace(".", ","), "line 1.*decimal points"),
        (CLEAN.replace("0.1", "0.l"), "line 1"),
        (CLEAN.replace("0.1", "O.1"), "line 1"),
        ("n.a. 0.5 0.2\n" + CLEAN, "line 1"),
        ("N/A 0 0\n" + CLEAN, "line 1"),
        (CLEAN + "#REF! 1 1\n", "line 4"),
        (CLEAN.replace("3 3", "3 nan"), "line 2 holds NaN"),
        (CLEAN + "0.7 1\n", "line 4 has 2 columns"),
        (CLEAN + "total 4 4\n", "line 4"),
        (CLEAN + "0.5 1 1\n", "0.5 twice"),
        (CLEAN + "0.9 1 1\n", "unevenly spaced after 0.5"),
        (CLEAN.encode("utf-16"), "UTF-16"),
        (",z,n\n0,0.1,1\n1,0.3,2\n", "line 1"),
        ("id z n\n0 0.1 1\n1 0.3 2\n2 0.5 1\n3 0.7 1\n", "first column counts"),
        ("0 .1 1\n.2 .3 2\n.4 .5 1\n.6 .7 1\n", "column 2 holds redshifts"),
        ("50 1\n100 2\n", "not hold redshifts"),
        ("0.1 0\n0.2 0\n", "empty bin"),
        ("0.1\n0.2\n", "two columns"),
        ("z n\n", "no rows"),
        ('0.1,"1,200"\n0.3,"3,400"\n0.5,"2,100"\n', "line 1.*thousands separators"),
        ("z,a,b\n0.1,1,\n0.3,3,\n", "line 2 has an empty cell under 'z,a,b'"),
        ("# z\ta\tb\n\n0.1\t\t1\n0.3\t\t3\n", "line 3 has an empty cell"),
    ],
)
def test_damaged_text_names_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"nz.txt: .*{message}"):
        read_nz(text(tmp_path, content), "centre")


def test_huge_tables_are_refused_before_they_are_read(tmp_path):
    path = text(tmp_path, CLEAN)
    os.truncate(path, 10**8)
    with pytest.raises(ValueError, match="100 MB of text would need 5 GB"):
        read_nz(path, "centre")
    path = save(tmp_path, nz_table("nz_source"))
    path.write_bytes(path.read_bytes().replace(b"NAXIS2  =%21d" % 2, b"NAXIS2  =%21d" % 10**8))
    os.truncate(path, 2880 * (2 + math.ceil(40 * 10**8 / 2880)))
    with pytest.raises(ValueError, match="rows of NZ_SOURCE would need 8 GB"):
        read_nz(path)


def test_the_caller_says_what_the_columns_mean(tmp_path):
    path = text(tmp_path, CLEAN)
    np.testing.assert_allclose(read_nz(str(path), "lower_edge").mean_z, [0.35, 0.5], rtol=1e-6)
    for z_column in (None, "middle"):
        with pytest.raises(ValueError, match="z_column must"):
            read_nz(path, z_column)
    path = text(tmp_path, "0 1\n0.1 1\n0.4 0\n")
    for density, mean in ((True, 0.2), (False, 0.15)):
        assert read_nz(path, "lower_edge", density=density).mean_z == pytest.approx([mean])


def test_one_file_for_each_bin(tmp_path):
    paths = [text(tmp_path, "0.1 1\n0.3 3\n.5 0", "b"), text(tmp_path, "0.1 0\n0.3 1\n.5 1", "a")]
    np.testing.assert_allclose(read_nz(paths, "centre").weights, WEIGHTS)
    with pytest.raises(ValueError, match="redshifts differ"):
        read_nz([*paths, text(tmp_path, "0.2 1\n0.4 1\n0.6 1")], "centre")
    with pytest.raises(ValueError, match="no files"):
        read_nz([])


def test_fits_tables_are_found_by_their_mark(tmp_path):
    draws = [nz_table(f"nz_source_realisation_{i}", (1, i)) for i in (2, 0, 1)]
    path = save(tmp_path, nz_table("nz_source"), *draws)
    nz = read_nz(path)
    np.testing.assert_allclose(nz.mean_z, [0.725, 0.8], rtol=1e-6)
    np.testing.assert_allclose(nz.cells, [[0.4, 0.6], [0.6, 1.0]], rtol=1e-6)
    means = [draw.mean_z[0] for draw in read_nz_realisations(path)]
    np.testing.assert_allclose(means, [0.5, 0.65, 0.7], rtol=1e-6)
    assert read_nz(path, name="NZ_SOURCE_realisation_1").mean_z[0] == pytest.approx(0.65)

    path = save(tmp_path, nz_table("nz_source"), nz_table("nz_lens", (1, 0)), draws[0])
    assert read_nz(path, name="nz_lens").mean_z[0] == pytest.approx(0.5)
    for name in (None, "nz"):
        with pytest.raises(ValueError, match="nz_source, nz_lens"):
            read_nz(path, name=name)
    with pytest.raises(ValueError, match="numbered from 0"):
        read_nz_realisations(path)


def correlation_hdus():
    """Shuffled points whose value is their place in the result, and variance its square."""
    layout = {"BIN1": [2, 1, 1], "BIN2": [1, 1, 1], "ANG": [0.1, 0.3, 0.1]}
    layout |= {"ANGLEMIN": [0.05, 0.2, 0.05], "ANGLEMAX": [0.2, 0.4, 0.2]}
    hdus = [
        table(name, layout | {"VALUE": values}, {"QUANT1": code, "QUANT2": code}, "deg")
        for name, code, values in (("xiP", "G+R", [3, 2, 1]), ("xiM", "G-R", [6, 5, 4]))
    ]
    stored = np.array([6.0, 5, 4, 99, 3, 2, 1])
    matrix = fits.ImageHDU(np.outer(stored, stored), name="COVMAT")
    for i, (name, start) in enumerate((("xiM", 0), ("gammat", 3), ("xiP", 4))):
        matrix.header.update({f"NAME_{i}": name, f"STRT_{i}": start})
    return [*hdus, matrix]


def test_points_and_covariance_are_sorted_together(tmp_path):
    data = read_correlation(save(tmp_path, *correlation_hdus()))
    np.testing.assert_array_equal(data.vector, [1, 2, 3, 4, 5, 6])
    np.testing.assert_array_equal(data.covariance, np.outer(data.vector, data.vector))
    assert data.bins.tolist() == [[0, 0], [0, 0], [0, 1]] * 2
    np.testing.assert_allclose(data.edges_arcmin[:2], [[3, 12], [12, 24]])
    cut = data.select(data.is_minus & (data.angle_arcmin < 10))
    np.testing.assert_array_equal(cut.covariance, [[16, 24], [24, 36]])
    with pytest.raises(ValueError, match="6 booleans"):
        data.select([0, 1, 1, 0, 0, 0])


def test_inconsistent_correlation_files(tmp_path):
    plus, minus, matrix = correlation_hdus()
    with pytest.raises(ValueError, match="one table of xi-"):
        read_correlation(save(tmp_path, plus, matrix))
    with pytest.raises(ValueError, match="no covariance"):
        read_correlation(save(tmp_path, plus, minus))
    matrix.data[0, 1] = 0
    with pytest.raises(ValueError, match="symmetric"):
        read_correlation(save(tmp_path, plus, minus, matrix))
    matrix.header["STRT_2"] = 5
    with pytest.raises(ValueError, match="2 rows for the 3 points"):
        read_correlation(save(tmp_path, plus, minus, matrix))


def test_published_redshift_distributions(data_dir):
    des = read_nz(data_dir / DES, name="nz_source_des")
    np.testing.assert_allclose(des.mean_z, [0.336, 0.521, 0.741, 0.936], atol=1e-3)
    as_text = read_nz(sorted((data_dir / "des_y3").glob("*_bin?.txt")), "centre")
    np.testing.assert_allclose(as_text.weights, des.weights, atol=1e-8)
    kids = read_nz(data_dir / "twopoint" / "K1000_TOMO1_Nz.asc", "lower_edge")
    np.testing.assert_allclose(kids.mean_z, read_nz(data_dir / KIDS).mean_z[:1], rtol=1e-6)
    with pytest.raises(ValueError, match="nz_source_kids, nz_source_des"):
        read_nz(data_dir / DES)
    with pytest.raises(ValueError, match=r"no table is marked NZDATA.*NZ_SAMPLE"):
        read_nz(data_dir / HSC)


@pytest.mark.parametrize(("file", "points"), [(DES, 400), (KIDS, 270), (HSC, 230)])
def test_published_correlations(data_dir, file, points):
    data = read_correlation(data_dir / file)
    stored = fits.getdata(data_dir / file, "COVMAT")[:points, :points]
    np.testing.assert_array_equal(data.covariance, (stored + stored.T) / 2)
    assert (data.edges_arcmin is None) == (file != DES)
