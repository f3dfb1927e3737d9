"""Tables of parameters: Gower Street's own, and those that users write."""

import csv

import numpy as np
import pytest

import jaxlens as jl
from benchmarks.reference import layouts
from benchmarks.reference.cosmology import distance
from jaxlens.io import find_runs, open_run

EDGES, COUNTS = [0.0, 0.5, 1.0], np.arange(1, 25).reshape(2, 12)
TABLE = "run,Omega_m,sigma8,w0\nrun_1,0.25,0.9,-0.8\nrun_2,0.35,0.7,-1.1\n"


@pytest.fixture
def suite(tmp_path):
    for number in (1, 2):
        layouts.write_arrays(tmp_path / f"run_{number}", COUNTS, EDGES, {})
    return tmp_path


def labels(runs):
    return [(r.cosmology.Omega_m, r.cosmology.sigma8, r.cosmology.w0) for r in runs]


def test_the_published_table_labels_both_kinds_of_run(data_dir, tmp_path):
    table = data_dir / "gower_street" / "gower_street_runs.csv"
    rows = list(csv.reader(table.read_text().splitlines()))[2:]
    names, expected = ("Omega_m", "sigma8", "w0", None, "h", "n_s", "m_nu", "Omega_b"), []
    for number in (1, 192, 193, 791):
        row = zip(names, map(float, rows[number - 1][3:11]), strict=True)
        expected.append({name: value for name, value in row if name})
        folder = tmp_path / f"sim{number:05d}"
        layouts.write_gower_street(folder, COUNTS, EDGES, expected[-1], uses_class=number > 192)
    runs = find_runs(tmp_path, table=table)
    assert [vars(run.cosmology) for run in runs] == expected
    assert labels(runs)[-1] == (0.264, 0.9369610429, -0.5325565156)

    # Run 793 does not exist, and run 193 differs from 791 by only 0.0017 in n_s.
    with pytest.raises(ValueError, match=r"has no row for .*sim00793"):
        open_run(folder.rename(tmp_path / "sim00793"), table=table)
    with pytest.raises(ValueError, match=r"CLASS, has n_s = 0\.962705, but .* line 195"):
        open_run((tmp_path / "sim00793").rename(tmp_path / "run193"), table=table)


def test_distances_follow_w_and_not_the_file(tmp_path):
    run = open_run(layouts.write_gower_street(tmp_path, COUNTS, EDGES, {"w0": -0.5}))
    chi = jl.comoving_distance(run.cosmology, run.z_edges)
    np.testing.assert_allclose(chi, distance(jl.Cosmology(w0=-0.5), EDGES), rtol=1e-6)
    assert np.loadtxt(tmp_path / "z_values.txt", delimiter=",")[-2, 4] > 1.1 * chi[-1]


@pytest.mark.parametrize(
    "text",
    [
        TABLE.replace(",", "\t").replace("\n", "\r\n"),
        TABLE.replace(",", ";").replace("\n", ";;\n\n"),
        "# " + TABLE.replace(",", "   "),
        "\ufeffMy runs, second batch,,\n\n" + TABLE.replace("run_", "") + ",,,\n",
        TABLE.replace("-", "\N{MINUS SIGN}").replace("Omega_", "Ω").replace("sigma8", "\u03c3₈"),
        '"","id","w","sigma_8","Om","note"\n0,2.0,-1.1,0.7,0.35,"a, b"\n1,1e+00,-.8,0.9,0.25,\n',
        "path,Omega_m,S8,w0\n./run_1/,0.25,0.8215838362577,-0.8\nrun_2,0.35,0.7560864148143,-1.1",
    ],
)
def test_tables_as_people_save_them(suite, text):
    (suite / "parameters.csv").write_bytes(text.encode())
    np.testing.assert_allclose(labels(find_runs(suite)), [(0.25, 0.9, -0.8), (0.35, 0.7, -1.1)])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sigma8", "A_s", "gives no sigma8"),
        ("sigma8", "s8", "two meanings"),
        ("w0", "wa", "only flat wCDM"),
        ("w0", "Omega_Lambda", "sum to -0.55"),
        ("0.9", "", "line 2: sigma8 is ''"),
        ("0.9", "0,9", "line 2.* 5 cells under 4"),
        ("0.35", "35", "line 3: Omega_m must lie between"),
        ("run_2", "run_1", "lines 2 and 3"),
        ("run_2", "run_3", "no row for .*run_2"),
        ("run_2", "", "line 3 has no run"),
        ("run,", "", "no row names its columns"),
    ],
)
def test_bad_tables_are_named(suite, old, new, message):
    (suite / "parameters.csv").write_text(TABLE.replace(old, new))
    with pytest.raises(ValueError, match=f"parameters.csv.*{message}"):
        find_runs(suite)


def test_a_table_of_absurd_size_is_not_read(suite):
    with (suite / "parameters.csv").open("wb") as file:
        file.truncate(10**9)
    with pytest.raises(ValueError, match=r"parameters\.csv: .* would need .* GB"):
        find_runs(suite)


def test_a_rounded_table_does_not_replace_a_run_s_own_digits(tmp_path):
    run = layouts.write_arrays(tmp_path / "run_1", COUNTS, EDGES, {"Omega_m": 0.2534})
    (tmp_path / "parameters.csv").write_text(TABLE)
    assert labels([open_run(run)]) == [(0.2534, 0.9, -0.8)]
    with pytest.raises(ValueError, match=r"Omega_m = 0\.2534, but .*line 3 has 0\.35"):
        open_run(run.rename(tmp_path / "run_2"))


def test_a_number_that_could_mean_two_rows_is_refused(tmp_path):
    table = tmp_path / "parameters.csv"
    run = layouts.write_arrays(tmp_path / "cosmo_2/seed_1", COUNTS, EDGES, {})
    table.write_text(TABLE.replace("run_", ""))
    with pytest.raises(ValueError, match="both cosmo_2 and seed_1"):
        open_run(run, table=table)
    table.write_text(TABLE.replace("run_", "cosmo_"))
    assert labels([open_run(run, table=table)]) == [(0.35, 0.7, -1.1)]
