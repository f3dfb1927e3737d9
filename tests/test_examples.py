import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxlens as jl
from benchmarks import stand_ins
from jaxlens.analyses import cli, csst, des

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.recipe
def test_quickstart():
    names = runpy.run_path(str(EXAMPLES / "quickstart.py"))
    assert names["recovered"].imag.std() < 1e-4 * names["recovered"].real.std()
    np.testing.assert_allclose(names["slope"][1], (names["xi"][2] - names["xi"][0]) / 0.02, 0.01)


@pytest.mark.recipe
def test_des_analysis():
    report = runpy.run_path(str(EXAMPLES / "des_analysis.py"))["main"](128)
    assert report.checks["information"].value > 0.5
    assert report.checks["TARP"].passed


@pytest.mark.recipe
@pytest.mark.filterwarnings("ignore::jaxlens.inference.OutOfRangeWarning")
def test_csst_analysis():
    scores = runpy.run_path(str(EXAMPLES / "csst_analysis.py"))["main"](256)
    assert scores.keys() == {"xi", "transformer"}
    assert min(scores.values()) > 0.5


@pytest.mark.recipe
def test_hybrid_compressor():
    comparison = runpy.run_path(str(EXAMPLES / "hybrid_compressor.py"))["main"](1500)
    assert comparison["hybrid"].log_posterior.value > comparison["hybrid"].log_prior + 1
    assert comparison["hybrid"].calibrated
    gain = comparison.gain("hybrid")
    assert gain.value > 1 - 3 * gain.error


@pytest.mark.recipe
def test_born_convergence_of_nbody_shells_matches_limber(data_dir):
    ratios = runpy.run_path(str(EXAMPLES / "nbody_limber.py"))["main"](data_dir / "nbody" / "run_a")
    np.testing.assert_allclose(ratios, 1, atol=0.05)


@pytest.mark.recipe
def test_own_simulations(tmp_path):
    stand_ins.write_runs(tmp_path / "runs", "gadget", 60, 16)
    main = runpy.run_path(str(EXAMPLES / "own_simulations.py"))["main"]
    posterior, again = (main(tmp_path / "runs", tmp_path) for _ in range(2))
    mocks = jl.MockSet(tmp_path / "mocks")
    rows = mocks.parameters[:, :2], mocks["cl"][:][:, 0]
    np.testing.assert_array_equal(posterior.log_prob(*rows), again.log_prob(*rows))
    assert np.mean(posterior.log_prob(*rows) - posterior.prior.log_prob(rows[0])) > 0.3


@pytest.mark.recipe
def test_own_survey(tmp_path):
    stand_ins.write_des_survey(tmp_path, 1_000_000)
    spectra, plan, nz = runpy.run_path(str(EXAMPLES / "own_survey.py"))["main"](tmp_path)
    edges = np.asarray(plan.bands.ell_edges, float)
    theory = jl.convergence_spectra(jl.Cosmology(**stand_ins.TRUTH), edges[1:] - 8, nz)
    assert np.mean(spectra.ee[-2:, 1:] / theory[-2:, 1:]) == pytest.approx(1, abs=0.25)
    assert jl.io.read_shear(tmp_path / "shear.fits").shape == (4, 12 * 64**2)

    config = des.Config.read(shutil.copy(EXAMPLES / "des_survey.toml", tmp_path))
    assert des.Mocks(config.resize(des.SIZES["quick"]), None, config).share.size == 12 * 32**2
    assert config.distributions(4)["Omega_m"].low == 0.17


@pytest.mark.recipe
def test_the_file_of_a_survey_in_blocks(tmp_path):
    stand_ins.write_csst_survey(tmp_path, 500_000, 64)
    config = csst.Config.read(shutil.copy(EXAMPLES / "csst_survey.toml", tmp_path))
    seen = csst.Mocks(csst.SIZES["quick"], None, config).seen
    # The stand-in has one hole, of a radius of 1 degree.
    np.testing.assert_allclose(seen.mean((1, 2)), [1, 1 - np.pi / 6.4**2, 1, 1], atol=0.015)


def test_the_slurm_script_runs_a_valid_command():
    script = 'srun() { printf "%s\\n" "${*:2}"; }; SCRATCH=/scratch; source "$0"'
    shell = ["bash", "-c", script, EXAMPLES / "slurm.sh"]
    program, *arguments = shlex.split(subprocess.check_output(shell, text=True))
    options = cli._parser().parse_args(arguments)
    assert (program, options.distributed, options.out) == ("jaxlens", True, Path("/scratch/des"))


@pytest.mark.recipe
def test_raytrace():
    rays, born = runpy.run_path(str(EXAMPLES / "raytrace.py"))["main"](32)
    assert 1e-4 < np.std(rays.kappa - born) / np.std(born) < 0.1
    assert 0 < np.std(rays.omega) < np.std(rays.kappa - born)


def test_importing_changes_no_setting_and_loads_no_optional_weight():
    script = """
import sys, jax, flax.nnx, equinox
before = dict(jax.config.values)
import jaxlens
assert before == jax.config.values
print(sorted({"healpy", "astropy", "jax_cosmo", "matplotlib", "numpyro"} & sys.modules.keys()))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert result.stdout.strip() == b"[]"
