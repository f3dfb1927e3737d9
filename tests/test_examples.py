import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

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
