import runpy
from pathlib import Path

import jax
import numpy as np
import pytest


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / "des_y3_real_sky.py"))


def test_best_fit_matches_ccl(example, data_dir):
    analysis = example["load"](data_dir / "des_y3")
    assert analysis.observed.size == 227
    best = example["best_fit"](analysis)
    assert best["Omega_m"] == pytest.approx(0.281, abs=0.01)
    assert best["S8"] == pytest.approx(0.808, abs=0.004)
    assert best["chi^2"] == pytest.approx(251, abs=1.5)


def test_report_measures_offsets_in_the_papers_deviations(example):
    noise = np.asarray(jax.random.normal(jax.random.key(0), (4000, 3)))
    samples = [0.303 + 0.0455, 0.813, -0.8] + 0.02 * noise
    np.testing.assert_allclose(example["report"]({"a": samples})["a"], [1, 0], atol=0.05)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.filterwarnings("error::jaxlens.inference.ConvergenceWarning")
def test_both_posteriors_agree_and_lie_where_the_manual_says(example, data_dir, tmp_path):
    posteriors, offsets = example["main"](data_dir / "des_y3", tmp_path)
    for matter, amplitude in offsets.values():
        assert abs(matter) < 0.5
        # Without the neutrinos' free streaming, S8 is just over half a deviation high.
        assert amplitude == pytest.approx(0.55, abs=0.2)
    exact, learnt = posteriors["NUTS"], posteriors["NLE"]
    np.testing.assert_allclose((learnt.mean(0) - exact.mean(0)) / exact.std(0), 0, atol=0.3)
    np.testing.assert_allclose(learnt.std(0), exact.std(0), rtol=0.25)
    assert (tmp_path / "des_y3_real_sky.png").is_file()
