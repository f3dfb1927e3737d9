"""CosmoGrid's variants, parameter files and metainfo."""

import h5py
import numpy as np
import pytest

from benchmarks.reference import layouts
from jaxlens.io import find_runs, open_run, read_shells

EDGES = np.array([0.0, 0.125, 0.25, 0.5, 1.0])
COUNTS, OTHER = np.random.default_rng(0).integers(1, 65_000, (2, 4, 48)).astype(np.uint16)
HOME = "CosmoGrid/raw/grid/cosmo_000001"
#: The first cosmology of the grid.
YML = """As: 3.0e-09
H0: 73.0
O_cdm: 0.2538
O_nu: 0.0012
Ob: 0.045
ns: 0.97
s8: 0.9
w0: -1.1665
wa: 0.0
"""


def overdensity(counts):
    return counts / counts.mean(-1, keepdims=True) - 1


@pytest.fixture
def run(tmp_path):
    return layouts.write_cosmogrid(tmp_path / HOME / "run_0", COUNTS, EDGES, {}, params_in=None)


@pytest.mark.parametrize("more", ["", "Om: 0.3\nOl: 0.69992\nm_nu: 0.02\n"])
@pytest.mark.parametrize("level", [".", ".."])
def test_parameters_at_either_level_count_the_neutrinos(run, level, more):
    (run / level / "params.yml").write_text(YML + more, "utf-8-sig", newline="\r\n")
    cosmology = vars(open_run(run).cosmology)
    assert cosmology.pop("m_nu") == pytest.approx(0.06, rel=0.01)
    assert cosmology == pytest.approx(
        {"Omega_m": 0.3, "sigma8": 0.9, "w0": -1.1665, "h": 0.73, "Omega_b": 0.045, "n_s": 0.97}
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("s8: 0.9\n", "", "does not set s8"),
        ("s8: 0.9", "s8: 0,9", "s8 is '0,9'"),
        ("s8: 0.9", "s8: 0.9\ns8: 0.8", "s8 twice"),
        ("s8: 0.9", "s8: !!python/object/apply:math.sqrt [0.81]", "s8 is .* not a number"),
        ("wa: 0.0", "wa: 0.2", "only flat wCDM"),
        ("wa: 0.0", "Ol: 0.6", "must be 1"),
        ("H0: 73.0", "H0 73.0", "not YAML"),
        (YML, "", "name: value"),
    ],
)
def test_bad_parameters_are_named(run, old, new, message):
    (run / "params.yml").write_text(YML.replace(old, new))
    with pytest.raises(ValueError, match=f"params.yml.*{message}"):
        open_run(run)


def test_metainfo_stands_in_for_parameters_and_must_agree(run, tmp_path):
    with pytest.raises(ValueError, match=r"no params\.yml, gives no Omega_m, sigma8, w0"):
        open_run(run)
    layouts.write_metainfo(tmp_path / "renamed.h5", {HOME: (EDGES, {"sigma8": 0.7})})
    assert open_run(run, table=tmp_path / "renamed.h5").cosmology.sigma8 == 0.7
    (tmp_path / "renamed.h5").rename(tmp_path / "CosmoGridV1_metainfo.h5")
    assert open_run(run).cosmology.sigma8 == 0.7
    layouts.write_params_yml(run, {"sigma8": 0.75})
    with pytest.raises(ValueError, match=r"params\.yml has sigma8 = 0\.75, but .*metainfo.* 0\.7"):
        open_run(run)


def test_each_variant_is_its_own_file(run, tmp_path):
    small, displaced = OTHER[:, :12], COUNTS - np.float32(2000.5)
    layouts.write_cosmogrid(run, small, EDGES, {}, variant="nside512")
    layouts.write_cosmogrid(run, displaced, EDGES, {}, variant="baryonified")
    assert displaced.min() < 0
    for variant, counts in {None: small, "raw": COUNTS, "baryonified": displaced}.items():
        shells = read_shells(run, variant=variant)
        np.testing.assert_allclose(shells.delta, overdensity(counts), atol=3e-7)
    assert open_run(run / "baryonified_shells.npz").variant == "baryonified"
    with pytest.raises(ValueError, match="only nside512, raw, baryonified"):
        open_run(run, variant="dmb")
    layouts.write_cosmogrid(run.with_name("run_1"), COUNTS, EDGES, {})
    with pytest.raises(ValueError, match="pass a variant="):
        find_runs(tmp_path)
    assert len(find_runs(tmp_path, variant="raw")) == 2


def test_shells_at_the_level_of_the_cosmology(run, tmp_path):
    layouts.write_cosmogrid(run.parent, OTHER, EDGES, {}, variant="nside512")
    assert [r.path for r in find_runs(tmp_path)] == [run]
    assert [r.path for r in find_runs(tmp_path, variant="nside512")] == [run.parent]


def test_version_1_1_adds_its_differences(tmp_path):
    home = HOME.replace("raw", "bary")
    run, changed = tmp_path / home / "run_0", COUNTS.astype(float)
    changed[:, 7] += 1000.25
    layouts.write_cosmogrid(run, changed, EDGES, {}, variant="v11", plain=COUNTS)
    with pytest.raises(ValueError, match=r"v11\.h5 does not store its redshifts"):
        open_run(run)
    layouts.write_metainfo(tmp_path / "CosmoGridV1_bary_metainfo.h5", {home: (EDGES, {})})
    for variant, counts in {None: changed, "v11_plain": COUNTS}.items():
        shells = read_shells(run, variant=variant)
        np.testing.assert_allclose(shells.delta, overdensity(counts), atol=1e-7)
        np.testing.assert_array_equal(shells.z_edges, EDGES)
    with h5py.File(run / "baryonified_shells_v11.h5", "a") as file:
        assert file["diff_shell_vals/shell001"][:].tolist() == [1000.25]
        file["diff_shell_inds/shell001"][0] = 48
    with pytest.raises(ValueError, match=r"v11\.h5.*diff_shell_inds/shell001"):
        read_shells(run)
    with h5py.File(run / "baryonified_shells_v11.h5", "a") as file:
        del file["nobaryon_shells/shell003"]
    with pytest.raises(ValueError, match=r"v11\.h5.*no nobaryon_shells/shell003"):
        open_run(run)


def test_other_spellings_of_the_makers(run):
    layouts.write_params_yml(run, {})
    order, file = [1, 3, 0, 2], run / "compressed_shells.npz"
    np.savez(file, shells=COUNTS[order], shell_infos=layouts.shell_info(EDGES, {})[None, order])
    np.testing.assert_allclose(read_shells(run).delta, overdensity(COUNTS), atol=1e-7)
    file.unlink()
    layouts.write_cosmogrid(run, COUNTS, EDGES, {}, variant="raw_h5")
    with h5py.File(file.with_suffix(".h5"), "a") as opened:
        for row in range(4):
            opened.move(f"shells/{row}", f"shells/{row:03d}")
    np.testing.assert_allclose(read_shells(run).delta, overdensity(COUNTS), atol=1e-7)


@pytest.mark.parametrize(
    ("rows", "records", "message"),
    [
        ([0, 1, 3], [0, 1, 3], "missing or repeated.* whole to z = 0.25"),
        ([1, 2, 3], [1, 2, 3], "missing or repeated.* whole to z = 0,"),
        ([0, 1, 1, 2], [0, 1, 1, 2], "missing or repeated"),
        ([0, 1, 2], [0, 1, 2, 3], "those of 4 shells"),
    ],
)
def test_a_missing_shell_is_named(run, rows, records, message):
    info = layouts.shell_info(EDGES, {})[records]
    np.savez(run / "compressed_shells.npz", shells=COUNTS[rows], shell_info=info)
    with pytest.raises(ValueError, match=f"compressed_shells.npz.*{message}"):
        open_run(run)


def test_a_changed_byte_fails_the_checksum_even_in_a_shell_that_is_not_wanted(run):
    layouts.write_params_yml(run, {})
    file, counts = run / "compressed_shells.npz", np.tile(COUNTS, 256)
    np.savez(file, shell_info=layouts.shell_info(EDGES, {}), shells=counts)
    content = bytearray(file.read_bytes())
    content[-1000] ^= 1
    file.write_bytes(content)
    opened = open_run(run)
    for read in (opened.read, opened.stream):
        with pytest.raises(ValueError, match=r"compressed_shells\.npz.*CRC"):
            list(read(z_edges=[0, 0.1]))
