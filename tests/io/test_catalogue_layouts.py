"""Selection, tomographic bins and calibration, by name and by column."""

import h5py
import numpy as np
import pytest

from benchmarks.reference import catalogues as reference
from jaxlens.io import CatalogueLayout, _columns, _row_numbers, catalogue_layout, read_catalogue

SHAPES = {name: name for name in ("ra", "dec", "e1", "e2")} | {"convention": "treecorr"}


def galaxies(bins, rows=600):
    rng = np.random.default_rng(0)
    ra, dec = rng.uniform(0, 360, rows), rng.uniform(-90, 90, rows)
    e1, e2 = rng.normal([[0.05], [-0.03]], 0.3, (2, rows))
    return ra, dec, e1, e2, rng.uniform(1, 9, rows), rng.integers(bins, size=rows)


def assert_shear(maps, ra, dec, e1, e2, weight, label, response=1.0):
    assert len(maps.gamma) == label.max() + 1
    for n, r in enumerate(np.broadcast_to(response, len(maps.gamma))):
        own = label == n
        e = reference.corrected_shapes(e1[own], e2[own], weight[own], r)
        gamma, *_, count = reference.sphere_maps(2, ra[own], dec[own], e, weight[own])
        np.testing.assert_allclose(maps.gamma[n], gamma, rtol=1e-6, atol=2e-6)
        np.testing.assert_array_equal(maps.count[n], count)


def test_des_y3_by_name(tmp_path):
    columns = galaxies(4)
    columns[-1][::9] = -1
    maps = read_catalogue(reference.write_des_y3(tmp_path / "i.h5", *columns), "des_y3", nside=2)
    assert_shear(maps, *columns)
    np.testing.assert_allclose(maps.response, [0.7636, 0.7182, 0.6887, 0.6154])
    np.testing.assert_array_equal(maps.m, 0)


def test_des_y3_selection_response_from_unsorted_row_numbers(tmp_path, monkeypatch):
    for module, name, size in [
        (_columns, "WINDOW", 128),
        (_row_numbers, "WINDOW", 128),
        (_row_numbers, "_RUN", 50),
    ]:
        monkeypatch.setattr(module, name, size)
    *columns, label = galaxies(4)
    path = reference.write_des_y3(tmp_path / "i.h5", *columns, label, response=0.7)
    rng, change = np.random.default_rng(1), np.zeros(4)
    with h5py.File(path, "r+") as file:
        for shear, e, sign in zip(
            reference.SHEARS, np.repeat(columns[2:4], 2, 0), [1, -1] * 2, strict=True
        ):
            weight = columns[4] * (1 + 0.02 * sign * e)
            file[f"catalog/metacal/sheared_{shear}/weight"][:] = weight
            moved = np.where(rng.random(len(e)) < 0.01, (label + 1) % 4, label)
            for n in range(4):
                rows = rng.permutation(np.flatnonzero(moved == n))
                del file[f"index/select_{shear}_bin{n + 1}"]
                file[f"index/select_{shear}_bin{n + 1}"] = rows.astype(">u4")
                change[n] += sign * np.average(0.7 * e[rows], weights=weight[rows]) / 0.02 / 2
        file["index/select_bin2"][:] = file["index/select_bin2"][:][::-1]
    maps = read_catalogue(path, "des_y3", nside=2, chunk_rows=100)
    assert abs(change).min() > 1e-3
    np.testing.assert_allclose(maps.selection_response, change, rtol=1e-9)
    assert_shear(maps, *columns, label, (0.7 + change) / 0.7)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("index/select_bin2", np.arange(600) % 2, "select_bin2 lists row .* not masks"),
        ("index/select_bin2", np.ones(600, bool), "select_bin2 must be a vector of integer"),
        ("index/select_1m_bin3", [5, 600], r"select_1m_bin3\[1\] is 600, but the table has 600"),
        ("index/select_2p_bin1", None, "no column /index/select_2p_bin1"),
        ("catalog/metacal/unsheared/R22", np.full(600, -99.0), "column R22 holds -99 in row 0"),
        ("catalog/metacal/unsheared/R11", np.full(600, -2.0), "response .* must be positive"),
    ],
)
def test_des_y3_mistakes(tmp_path, name, values, message):
    path = reference.write_des_y3(tmp_path / "index.h5", *galaxies(4))
    with h5py.File(path, "r+") as file:
        del file[name]
        if values is not None:
            file[name] = values
    with pytest.raises(ValueError, match=f"index.h5: .*{message}"):
        read_catalogue(path, "des_y3", nside=2)


def test_kids_1000_by_name(tmp_path):
    columns = galaxies(5)
    path = reference.write_kids_1000(tmp_path / "gold.fits", *columns)
    maps = read_catalogue(path, "kids_1000", nside=2)
    assert_shear(maps, *columns)
    np.testing.assert_array_equal(maps.m, [-0.009, -0.011, -0.015, 0.002, 0.007])
    merged = read_catalogue(path, catalogue_layout("kids_1000", edges=[0.1, 1.2], m=0), nside=2)
    np.testing.assert_array_equal(merged.count[0], maps.count.sum(0))


@pytest.mark.parametrize("own_response", [True, False])
def test_metacalibration_recovers_a_known_shear_through_a_biased_selection(tmp_path, own_response):
    """Shapes respond as e + 0.7 g. The cut and the weights favour round galaxies."""
    line = np.linspace(-1, 1, 401)
    intrinsic = (line + 1j * line[:, None]).ravel()
    shear, step = 0.03 - 0.02j, 0.05
    columns = {"ra": np.zeros(intrinsic.size), "dec": np.zeros(intrinsic.size)}
    columns["R"] = np.full(intrinsic.size, 0.7)
    for name, extra in {"": 0, "1p": step, "1m": -step, "2p": 1j * step, "2m": -1j * step}.items():
        e = intrinsic + 0.7 * (shear + extra)
        columns |= {f"e1{name}": e.real, f"e2{name}": e.imag, f"snr{name}": 20 - 10 * abs(e)}
        columns[f"w{name}"] = np.exp(-(abs(e) ** 2)) * np.exp(-4 * abs(intrinsic) ** 2)
    sheared = ["snr", "w"] + ["e1", "e2"] * (not own_response)
    layout = CatalogueLayout(
        **SHAPES | {"convention": "healpix"},
        weight="w",
        angle_unit="deg",
        select=["snr > 13"],
        response_columns=["R"] * own_response,
        sheared={name: name + "{shear}" for name in sheared},
        shear_step=step,
        subtract_mean=False,
    )
    maps = read_catalogue(reference.write_columns(tmp_path / "a.h5", columns), layout, nside=1)
    assert maps.response[0] < 0.5
    np.testing.assert_allclose(maps.gamma[0, 4], shear, rtol=0.01)


def test_columns_of_any_name_with_mean_response_and_bias(tmp_path):
    ra, dec, e1, e2, weight, label = galaxies(3)
    r11, r22, m = np.random.default_rng(2).normal([[0.7], [0.9], [-0.1]], 0.3, (3, 600))
    columns = {"A": ra, "D": dec, "g1": e1, "g2": e2, "w": weight, "r": r11, "s": r22, "m": m}
    path = reference.write_columns(tmp_path / "a.parquet", columns | {"tomo": 3 - label})
    names = {"ra": "A", "dec": "D", "e1": "g1", "e2": "g2", "weight": "w", "bin": "tomo"}
    names |= {"bin_values": [3, 2], "convention": "treecorr"}

    def means(x):
        return np.array([np.average(x[label == n], weights=weight[label == n]) for n in (0, 1)])

    response = means(r11 + r22) / 2
    for calibration in (
        {"response_columns": ["r", "s"], "m": "m"},
        {"response": response.tolist(), "m": means(m).tolist()},
    ):
        maps = read_catalogue(path, CatalogueLayout(**names, **calibration), nside=2)
        kept = np.where(label < 2, label, -1)
        assert_shear(maps, ra, dec, e1, e2, weight, kept, response * (1 + means(m)))
        np.testing.assert_allclose(maps.mean_shear, means(e1 + 1j * e2))
        np.testing.assert_allclose([maps.response, maps.m], [response, means(m)])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_redshifts_on_an_edge(tmp_path, dtype):
    z = np.array([0.1, 0.3, 0.7, 0.2, 0.5, 0.05, 0.8, np.nan, -99], dtype)
    columns = dict.fromkeys(("ra", "dec", "e1"), np.zeros(9)) | {"z": z, "w": 2 ** np.arange(9)}
    path = reference.write_columns(tmp_path / "a.h5", columns | {"e2": np.zeros(9)})
    for closed, expected in (("left", [1 + 8, 2 + 16]), ("right", [2 + 8, 4 + 16])):
        layout = CatalogueLayout(
            **SHAPES,
            weight="w",
            angle_unit="deg",
            redshift="z",
            edges=[0.1, 0.3, 0.7],
            closed=closed,
        )
        assert read_catalogue(path, layout, nside=1).weight.sum(1).tolist() == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"convention": "des"}, "convention must be one of"),
        ({"e2": "e1"}, "four columns"),
        ({"select": ["10 < snr < 100"]}, "one comparison"),
        ({"bin": "b", "redshift": "z", "edges": [0, 1]}, "only one of"),
        ({"redshift": "z", "edges": [1, 0.5]}, "increasing"),
        ({"edges": [0, 1]}, "go together"),
        ({"response": [0.7, 0.8]}, "each of the 1 bins"),
        ({"response": 0}, "above 0"),
        ({"response": 0.7, "response_columns": ["R"]}, "count twice"),
        ({"weight": "w", "sheared": {"w": "w_{shear}"}}, "add response_columns"),
        ({"sheared": {"e1": "e1_{shear}"}}, "all of"),
        ({"sheared": {"size": "size_{shear}"}}, "not one of"),
    ],
)
def test_bad_layouts(changes, message):
    with pytest.raises(ValueError, match=message):
        CatalogueLayout(**SHAPES | changes)


def test_unknown_names():
    with pytest.raises(ValueError, match="des_y3, kids_1000, not 'hsc'"):
        catalogue_layout("hsc")
    with pytest.raises(ValueError, match="no field wieght"):
        catalogue_layout("des_y3", wieght="w")
