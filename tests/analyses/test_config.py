"""The TOML file, and the priors and surveys that follow from it."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxlens as jl
from jaxlens.analyses import cli, csst, des
from jaxlens.analyses.csst.galaxies import read_galaxies as csst_galaxies
from jaxlens.analyses.des.design import Design
from jaxlens.analyses.des.galaxies import read_galaxies as des_galaxies
from jaxlens.analyses.job import read_inputs

NZ = '[survey]\nnz = "nz.txt"\nz_column = "centre"\n'
KIDS = '[catalogue]\nfiles = "nz.txt"\nlayout = "kids_1000"\n'


@pytest.fixture
def write(tmp_path):
    def write(text, bins=4):
        z = np.arange(0.05, 2, 0.1)
        curves = [np.exp(-(((z - 0.3 - 0.1 * i) / 0.2) ** 2)) for i in range(bins)]
        np.savetxt(tmp_path / "nz.txt", np.column_stack([z, *curves]))
        (tmp_path / "survey.toml").write_bytes(text.encode())
        return tmp_path / "survey.toml"

    return write


@pytest.mark.parametrize(
    ("analysis", "text", "message"),
    [
        ("des", "[survy]\n", "unknown key 'survy': did you mean survey?"),
        ("des", "[survey]\nsigmae = 0.3\n", "survey: unknown key 'sigmae': did you mean sigma_e?"),
        ("des", "[survey]\nbins = 4\n", "survey: unknown key 'bins'"),
        ("csst", "[survey]\nfootprints = 4\n", "survey: unknown key 'footprints'"),
        ("csst", "[priors]\nS8 = [0.5, 1]\n", "priors: unknown key 'S8'"),
        ("csst", "[size]\nnside = 64\n", "size: unknown key 'nside'"),
        ("des", "[size.cnn]\nepochs = 3\n", "size.cnn: unknown key epochs"),
        ("des", NZ + KIDS + "wieght = 'w'\n", "catalogue: unknown key 'wieght'"),
        ("des", "[runs]\nvariant = 'raw'\n", "--runs, which is not given"),
        ("des", "[survey\n", "line 1"),
        ("des", "[size]\nnside = '64'\n", "size.nside: input should be a valid integer, not '64'"),
        ("des", "[size]\nnside = 48\n", "power of two"),
        ("des", "[size]\ntest_skies = 10\n", "test_skies must be from 40"),
        ("csst", "[size]\nflow = 1_000_000_000\n", "flow must be from 40 to 10,000,000"),
        ("des", "[priors]\nS8 = [1, 0.5]\n", "priors.S8: must be [low, high]"),
        ("des", "[priors]\nw0 = [-1, 0.333]\n", "priors.w0 must lie within"),
        ("des", "[survey]\nm_sigma = [0.01, 0.01]\n", "one for each of the 4 bins"),
        ("des", "[survey]\nmask = 'absent.fits'\n", "absent.fits does not exist"),
        ("des", KIDS, "set survey.nz"),
        ("des", NZ + "sigma_e = 0.3\n" + KIDS, "remove survey.sigma_e"),
        (
            "des",
            NZ + "[catalogue]\nfiles = 'nz.txt'\nra = 'x'\n",
            "or else dec, e1, e2, convention",
        ),
        ("csst", NZ, "a multiple of eight"),
        ("csst", NZ + KIDS, "give both or neither"),
        ("csst", "[survey]\ncentres_deg = [[0, 0], [359, 5], [20, 0], [40, 0]]\n", "would overlap"),
    ],
)
def test_a_bad_file_is_explained_and_leaves_nothing(write, capsys, analysis, text, message):
    path = write(text)
    with pytest.raises(SystemExit) as stop:
        cli.main(["run", analysis, "--config", str(path), "--out", str(path.parent / "out")])
    assert stop.value.code == 1
    assert message in capsys.readouterr().err
    assert not (path.parent / "out").exists()


def test_a_file_from_windows_is_read_from_its_own_folder(write):
    text = NZ + "[size]\nradii_arcmin = [100, 200.5]\n[size.cnn]\nmembers = 3\n"
    clean = des.Config.read(write(text))
    assert des.Config.read(write("\ufeff" + text.replace("\n", "\r\n"))) == clean
    assert clean.survey.read_nz().weights.shape == (4, 20)
    quick = des.SIZES["quick"]
    expected = dataclasses.replace(
        quick, radii_arcmin=(100.0, 200.5), cnn=quick.cnn | {"members": 3}
    )
    assert clean.resize(quick) == expected


def test_mocks_of_real_galaxies_get_fine_shells_unless_told_otherwise(write):
    def shells(text):
        config = des.Config.read(write(text))
        return read_inputs(jax.random.key(0), config, des.SIZES["quick"], None, None)[0].shells

    assert (shells(NZ), shells(NZ + KIDS), shells(NZ + KIDS + "[size]\nshells = 9")) == (12, 32, 9)


def test_the_default_priors_are_the_papers():
    ours, theirs = des.Config().distributions(4), jl.des_y3_priors()
    assert list(ours) == list(theirs)
    for name, prior in theirs.items():
        assert (ours[name].mean, ours[name].variance) == (prior.mean, prior.variance)


@pytest.mark.parametrize("catalogue", [KIDS, KIDS.replace("kids_1000", "des_y3") + "m = 0.01\n"])
def test_another_catalogue_never_gets_the_calibration_of_des(write, catalogue):
    with pytest.raises(ValueError, match=r"set survey\.m_sigma, survey\.dz_sigma"):
        des.Config.read(write(NZ + catalogue)).distributions(4)
    config = des.Config.read(write(NZ + "m_sigma = 0.02\ndz_sigma = 0\n" + catalogue))
    priors = config.distributions(4)
    assert (priors["m_4"].loc, priors["m_4"].scale, priors["dz_1"]) == (0, 0.02, 0)


def test_a_catalogues_shear_bias_counts_once(write):
    widths = "m_sigma = 0.02\ndz_sigma = 0\n"
    with pytest.raises(ValueError, match="removes its m already"):
        des.Config.read(write(NZ + widths + "m_mean = -0.01\n" + KIDS)).distributions(5)
    with pytest.raises(ValueError, match=r"set survey\.m_mean"):
        des.Config.read(write(NZ + widths + KIDS + "m = 0\n")).distributions(5)


def test_a_survey_of_two_bins_with_its_own_priors(write):
    keys = "density_arcmin2 = [3, 5]\nsigma_e = 0.3\nm_sigma = [0, 0.02]\ndz_sigma = 0.01\n"
    config = des.Config.read(write(NZ + keys + "[priors]\nS8 = [0.6, 0.7]\n", bins=2))
    survey = des_galaxies(config, 16, None).survey
    np.testing.assert_allclose([survey.density_arcmin2, survey.sigma_e], [[3, 5], [0.3, 0.3]])
    priors = config.distributions(2)
    table = Design.draw(jax.random.key(0), 256, priors=priors).table(("S8", "m_1", "m_2"))
    np.testing.assert_allclose(table.std(0), [0.1 / 12**0.5, 0, 0.02], rtol=0.02)
    assert Design.fiducial(1, priors=priors).table(("Omega_m", "S8"))[0] == pytest.approx(
        [0.29, 0.65]
    )


def test_one_curve_is_a_photometric_distribution_and_eight_are_slices(write):
    crop = jl.Patch((16, 16), 24.0)
    config = csst.Config.read(write(NZ + "density_arcmin2 = 10\n", bins=1))
    survey = csst_galaxies(config, 2, crop, None).survey
    assert (survey.slices, survey.density_arcmin2.sum()) == (8, pytest.approx(10))
    mean_z = np.average(survey.nz.mean_z, weights=survey.density_arcmin2)
    assert mean_z == pytest.approx(0.31, abs=0.02)
    config = csst.Config.read(write(NZ + "density_arcmin2 = 2\nsigma_e = 0.3\n", bins=8))
    survey = csst_galaxies(config, 4, crop, None).survey
    assert survey.nz.mean_z[-1] == pytest.approx(1.0, abs=1e-3)
