import itertools

import healpy as hp
import numpy as np
import pytest

from jaxlens.cosmology import Cosmology
from jaxlens.io import read_shells

EDGES = [0.0, 0.1, 0.25, 0.5, 1.0, 3.0, 49.0]
CONTROL = """import math
achOutName = "run"  # a comment
nSteps = 6
h = 0.65
dOmega0 = 0.25
dOmegaDE = 1 - dOmega0
w0 = math.cos(math.pi) * 0.79
dSigma8 = 0.9
dSpectral = 0.95
dHubble0 = math.sqrt(math.pi*8/3)
"""
COUNTS = np.random.default_rng(0).integers(20_000, 65_000, size=(4, 768)).astype(np.uint16)


def shell(folder, step):
    return folder / f"run.{step:05d}.lightcone.npy"


def write_redshifts(folder, columns=10):
    rows = [
        [step + 1, far, near or -0.0, far - near] + [1] * (columns - 4)
        for step, (far, near) in enumerate(itertools.pairwise(EDGES[::-1]))
    ]
    formats = ["%d"] + ["%.6f"] * (columns - 1)
    np.savetxt(folder / "z_values.txt", rows, formats, ",", header="Step,z_far,z_near")


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


@pytest.fixture
def run(tmp_path):
    """Steps 6 (nearest) to 3 are complete, 2 is incomplete and 1 has no file."""
    (tmp_path / "control.par").write_text(CONTROL)
    write_redshifts(tmp_path)
    for step, counts, dtype in zip((6, 5, 4, 3), COUNTS, ("u2", "i4", ">u2", "u2"), strict=True):
        np.save(shell(tmp_path, step), counts.astype(dtype))
    np.save(tmp_path / "run.00002.incomplete.npy", COUNTS[0])
    return tmp_path


@pytest.mark.parametrize("columns", [10, 12])
def test_reads_near_to_far(run, columns):
    write_redshifts(run, columns)
    shells = read_shells(str(run))
    assert (shells.delta.dtype, shells.nside, shells.native_nside) == (np.float32, 8, 8)
    np.testing.assert_allclose(shells.delta, COUNTS / COUNTS.mean(1, keepdims=True) - 1, atol=1e-7)
    np.testing.assert_array_equal(shells.z_edges, EDGES[:5])
    names = ("Omega_m", "sigma8", "w0", "h", "n_s", "Omega_b", "m_nu")
    values = [getattr(shells.cosmology, name) for name in names]
    np.testing.assert_allclose(values, [0.25, 0.9, -0.79, 0.65, 0.95, 0.02237 / 0.65**2, 0], 1e-6)


@pytest.mark.parametrize("nside", [1, 4])
def test_degrading_widens_the_counts(run, nside, monkeypatch):
    monkeypatch.setattr("jaxlens.io._degrade._CHUNK", 100)
    shells = read_shells(run, nside)
    expected = hp.ud_grade(COUNTS.astype(float), nside) / COUNTS.mean(1, keepdims=True) - 1
    np.testing.assert_allclose(shells.delta, expected, atol=1e-7)
    assert (shells.nside, shells.native_nside) == (nside, 8)


def test_large_counts_on_a_grid_that_is_no_power_of_two(run):
    parent = hp.ang2pix(2, *hp.pix2ang(6, np.arange(432)))
    for step in range(3, 7):
        np.save(shell(run, step), (10**9 + 10**7 * parent).astype(np.int32))
    expected = (100 + np.arange(48)) / 123.5 - 1
    np.testing.assert_allclose(read_shells(run, 2).delta[0], expected, atol=1e-7)


def test_without_the_incomplete_shell_the_farthest_file_ends_the_run(run):
    (run / "run.00002.incomplete.npy").unlink()
    shell(run, 3).unlink()
    np.testing.assert_array_equal(read_shells(run).z_edges, EDGES[:4])


@pytest.mark.parametrize("step", [6, 5, 3])
@pytest.mark.parametrize("keep", [None, 0, 50, 1000])
def test_missing_or_truncated_shell_is_named(run, step, keep):
    file = shell(run, step)
    if keep is None:
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(ValueError, match=f"{file.name} is (missing|truncated)"):
        read_shells(run)


@pytest.mark.parametrize(
    "counts",
    [np.zeros(768), np.ones(192), np.ones(100), np.ones((1, 768)), np.full(768, np.nan),
     np.full(768, np.inf), np.linspace(-1, 2, 768), np.full(768, None), np.full(768, "a")],
)  # fmt: skip
def test_shell_that_holds_no_counts_is_named(run, counts):
    np.save(shell(run, 6), counts)
    with pytest.raises(ValueError, match=shell(run, 6).name):
        read_shells(run)


def test_absurd_sizes_are_refused(run):
    with pytest.raises(ValueError, match="lower nside"):
        read_shells(run, max_gigabytes=1e-6)
    with shell(run, 4).open("wb") as file:
        header = {"descr": "<u2", "fortran_order": False, "shape": (12 * 2**40,)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ValueError, match=shell(run, 4).name):
        read_shells(run)


@pytest.mark.parametrize("nside", [0, 3, 2.5, 16, 2**20])
def test_bad_nside(run, nside):
    with pytest.raises(ValueError, match="divisor of the run's nside 8"):
        read_shells(run, nside)


def test_wrong_folder(run):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        read_shells(run / "nowhere")
    for path in (run.parent, shell(run, 6)):
        with pytest.raises(ValueError, match="folder of one Gower Street run"):
            read_shells(path)
    np.save(run / "other.00003.lightcone.npy", COUNTS[0])
    with pytest.raises(ValueError, match="other, run"):
        read_shells(run)


def test_control_file_is_not_executed(run):
    with (run / "control.par").open("a") as file:
        file.write(f"marker = open({str(run / 'marker')!r}, 'w')\n")
    assert read_shells(run).cosmology.h == pytest.approx(0.65)
    assert not (run / "marker").exists()


def test_class_runs_need_a_cosmology(run):
    (run / "control.par").write_text("nSteps = 6\nbClass = 1\ndOmega0 = 0.0\ndSpectral = 0.95\n")
    with pytest.raises(ValueError, match="Omega_m, sigma8, w0: pass cosmology="):
        read_shells(run)
    cosmology = Cosmology(Omega_m=0.4)
    assert read_shells(run, cosmology=cosmology).cosmology is cosmology


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("control.par", "h = 0.65", "h = 0,65", "line 4: h"),
        ("control.par", "h = 0.65", "h = 65", "h = 65"),
        ("control.par", "h = 0.65", "h = 9**9**9", "line 4: h"),
        ("control.par", "h = 0.65", "h: = 0.65", "not a pkdgrav3"),
        ("control.par", "dSigma8 = 0.9", "dSigma8 = 0.9\nif h: dSigma8 *= 2", "line 9: dSigma8"),
        ("control.par", "dSigma8 = 0.9", "dSigma8 = -0.9", "sigma8"),
        ("control.par", "1 - dOmega0", "0.7", "not flat"),
        ("control.par", "dOmegaDE = 1 - dOmega0", "dLambda = 0.7", "not flat"),
        ("control.par", "dSigma8 = 0.9", "", "gives no sigma8"),
        ("control.par", "nSteps = 6", "nSteps = 6\nwa = 0.1", "not flat wCDM"),
        ("control.par", "nSteps = 6", "nSteps = 6\nbClass = 1", "CLASS"),
        ("control.par", "nSteps = 6", "nSteps = 7", "nSteps = 7"),
        ("z_values.txt", "\n6,", "\n#6,", "step 5"),
        ("z_values.txt", "\n4,", "\n#4,", "one row for each step"),
        ("z_values.txt", "4,0.500000", "4,nan", "line 5"),
        ("z_values.txt", ",1.000000\n", "\n", "9 columns"),
        ("z_values.txt", ".", ",", "19 columns"),
    ],
)
def test_bad_settings_are_named(run, name, old, new, message):
    edit(run / name, old, new)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_shells(run)


def test_a_cosmological_constant_overrides_w0(run):
    edit(run / "control.par", "dOmegaDE", "dLambda")
    assert read_shells(run).cosmology.w0 == -1


def test_files_saved_on_windows(run):
    for path in (run / "control.par", run / "z_values.txt"):
        path.write_text(path.read_text() + "\n", "utf-8-sig", newline="\r\n")
    np.testing.assert_array_equal(read_shells(run).z_edges, EDGES[:5])


def test_nbody_run(data_dir):
    folder = data_dir / "nbody" / "run_a"
    shells = read_shells(folder, nside=32)
    assert (shells.delta.shape, shells.native_nside) == ((33, 12288), 128)
    np.testing.assert_allclose(shells.z_edges[[0, 1, -1]], [0, 0.019276147314, 1.309067], 4e-7)
    cosmology = shells.cosmology
    np.testing.assert_allclose([cosmology.Omega_m, cosmology.sigma8, cosmology.w0], [0.3, 0.8, -1])
    farthest = hp.ud_grade(np.load(shell(folder, 18)).astype(float), 32)
    np.testing.assert_allclose(shells.delta[-1], farthest / farthest.mean() - 1, atol=1e-7)
