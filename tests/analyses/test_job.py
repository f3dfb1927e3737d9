"""The folder of an analysis."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlens as jl
from jaxlens.analyses import cli, commands, des
from jaxlens.analyses.job import Job

SIZE, KEY = des.SIZES["quick"], jax.random.key(0)


def start(out, key=KEY, size=SIZE, tables=None, share=(0.0, 1.0)):
    return Job(out, "des", key, size, des.Config.read(tables), {"share": share}, None, False)


def draw(key, x):
    return {"x": x + jax.random.normal(key)}


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"key": jax.random.key(1)}, "key"),
        ({"size": dataclasses.replace(SIZE, bands=7)}, "size.bands"),
        ({"tables": {"priors": {"S8": [0.6, 0.9]}}}, "config.priors"),
        ({"share": (1.0, 1.0)}, "share"),
    ],
)
def test_only_the_same_job_resumes(tmp_path, change, name):
    start(tmp_path)
    assert not start(tmp_path, size=dataclasses.replace(SIZE, threads=7, nle={"bins": 4})).finished
    with pytest.raises(FileExistsError, match=f"differs in {name}: repeat its settings"):
        start(tmp_path, **change)


def test_a_compressor_is_fitted_once_and_results_are_written_once(tmp_path):
    rng = np.random.default_rng(0)
    theta = rng.normal(size=(200, 1))
    fitted = jl.fit_cca(theta, theta + rng.normal(size=(200, 3)))
    job = start(tmp_path)
    job.mocks("some", KEY, simulate=draw, parameters=np.zeros(3))
    job.compressor("cca", jl.LinearCompressor, lambda: fitted, ["S8"])
    loaded = start(tmp_path).compressor("cca", jl.LinearCompressor, pytest.fail, ["S8"])
    np.testing.assert_array_equal(loaded(np.ones(3)), fitted(np.ones(3)))
    recorded = jl.storage.describe(tmp_path / "cca.npz")["metadata"]["user"]
    assert (recorded["parameters"], recorded["size"]["nside"]) == (["S8"], 64)

    results = job.finish({"answer": 1})
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "cca.npz",
        "job.npz",
        "results.json",
    ]
    with pytest.raises(FileExistsError):
        job.finish({"answer": 2})
    assert start(tmp_path).finished
    with pytest.raises(FileExistsError, match=r"another size\.nle"):
        start(tmp_path, size=dataclasses.replace(SIZE, nle={"density": "mdn"}))
    (tmp_path / "mocks").mkdir()
    assert start(tmp_path).finish() == results
    assert (tmp_path / "mocks").exists()


def test_the_default_folder_is_the_first_unfinished_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start("job").finish({})
    Path("job-2").mkdir()
    assert commands._free_folder("job") == Path("job-3")
    start("job-3")
    assert commands._free_folder("job") == Path("job-3")


def test_only_a_finished_run_with_a_catalogue_is_applied(tmp_path, capsys):
    job = start(tmp_path)
    for message in ("holds no finished run", "trained without a catalogue"):
        with pytest.raises(SystemExit):
            cli.main(["infer", str(tmp_path), "catalogue.fits"])
        assert message in capsys.readouterr().err
        job.finish(None if job.finished else {})
