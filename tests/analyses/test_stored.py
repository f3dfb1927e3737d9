"""Folders that earlier commits wrote. Never regenerate them.

They are those of `test_own_data.py`. That of `csst` lacks its models, which other tests cover,
and most of its held-out rows; the samples are thinned.
"""

from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlens as jl
from jaxlens.analyses import csst, des, report

REFERENCES = Path(__file__).parent / "references"


@pytest.mark.recipe
def test_a_trained_folder_of_des_repeats_its_summaries():
    trained = des.TrainedDes(REFERENCES / "des_v1")
    for name, x in trained.summarise(trained.arrays["probe"]).items():
        np.testing.assert_allclose(x, trained.arrays[f"probe/{name}"], atol=1e-3)
    assert trained.layout == jl.io.catalogue_layout("des_y3")
    assert "120 of 120 runs" in des.table(trained.results)


@pytest.mark.recipe
def test_a_trained_folder_of_csst_repeats_its_summaries():
    trained = csst.TrainedCsst(REFERENCES / "csst_v1")
    observe = jax.jit(type(trained.observer).__call__)
    for name, x in observe(trained.observer, trained.arrays["probe"], trained.seen).fixed.items():
        scatter = trained.arrays[f"tests/{name}"].std(0)
        assert np.all(abs(x - trained.arrays[f"probe/{name}"]) <= 1e-3 * scatter)
    assert "120 of 120 runs" in report.table(trained.results)


def test_a_job_and_samples_open():
    job = jl.storage.load(REFERENCES / "des_v1" / "job.npz", "job")
    assert (job.arrays["cosmologies"].shape, job.metadata["analysis"]) == ((120, 7), "des")
    samples = jl.storage.load(REFERENCES / "samples_v1.npz", "samples")
    assert samples.metadata["parameters"] == ["Omega_m", "S8", "w0"]
    assert (samples.arrays["cl"].shape, samples.arrays["cl/A_IA"].shape) == ((100, 3), (100, 1))
