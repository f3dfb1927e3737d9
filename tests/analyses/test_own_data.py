"""From a folder of runs and a TOML file to the posterior of a catalogue, in real processes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import healpy
import numpy as np
import pytest
import sacc

import jaxlens as jl
from benchmarks import stand_ins
from jaxlens.analyses import cli

DES_SIZE = """
[size]
nside = 16
shells = 6
radii_arcmin = [221]
peak_bins = 4
compressor_skies = 40
likelihood_skies = 80
test_skies = 40
fiducial_skies = 2
mlp = { members = 1, width = 4, depth = 1 }
cnn = { members = 1, filters = 4, width = 4 }
nle = { members = [[1, 8]] }
"""
CSST_SIZE = """
[size]
crop_pixels = 16
field_pixels = 32
shells = 6
training = 128
hybrid = 128
flow = 128
test = 128
epochs = 1
"""
TRUTH = [stand_ins.TRUTH["Omega_m"], 0.78]
pytestmark = [pytest.mark.recipe, pytest.mark.timeout(1500)]


def start(folder, *arguments, **variables):
    command = [sys.executable, "-m", "jaxlens", *map(str, arguments)]
    return subprocess.Popen(command, cwd=folder, env=os.environ | variables)


def complete(*processes):
    try:
        assert [process.wait(1000) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()


def kill_at(process, folder, pattern):
    while not any(folder.glob(pattern)) and process.poll() is None:
        time.sleep(0.005)
    process.kill()
    assert process.wait() == -signal.SIGKILL


def results(folder):
    return json.loads((folder / "results.json").read_text())


def assert_finds_the_truth(found, least_gain):
    assert found["summaries"][found["default"]]["log_posterior"] > (
        found["prior"]["log_prior"] + least_gain
    )
    for summary in found["summaries"].values():
        offset = np.subtract(summary["mean"][:2], TRUTH)
        assert offset @ np.linalg.solve(np.array(summary["covariance"])[:2, :2], offset) < 9.2
        assert summary["typical"]


@pytest.fixture(scope="module")
def des(tmp_path_factory):
    """A folder with the user's files, and the arguments that train on them."""
    folder = tmp_path_factory.mktemp("des")
    stand_ins.write_runs(folder / "runs", "gower_street", 120, 16)
    with stand_ins.write_des_survey(folder, 300_000, 64).open("a") as file:
        file.write(DES_SIZE)
    command = "run", "des", "--config", "survey.toml", "--runs", "runs"
    complete(start(folder, *command, "--out", "whole"))
    return folder, command


def test_a_job_that_is_killed_in_each_stage_ends_with_the_same_bytes(des):
    folder, command = des
    out, whole = folder / "jaxlens-des", folder / "whole"
    for pattern in ("mocks/compressors/rows_*9.npz", "checkpoints/train*", "likelihood_cl_p*"):
        kill_at(start(folder, *command), out, pattern)
    complete(start(folder, *command))
    names = sorted(path.relative_to(whole) for path in whole.rglob("*") if path.is_file())
    assert names == sorted(path.relative_to(out) for path in out.rglob("*") if path.is_file())
    assert [n for n in names if (out / n).read_bytes() != (whole / n).read_bytes()] == []
    assert len(jl.MockSet(out / "mocks" / "tests").metadata["runs"]) == 40


def test_the_trained_folder_alone_analyses_the_catalogue(des, tmp_path, capsys, programs):
    folder, out = des[0], tmp_path / "out"
    moved = shutil.copytree(
        folder / "whole", tmp_path / "a", ignore=shutil.ignore_patterns("mocks")
    )
    arguments = ["infer", str(moved), str(folder / "catalogue.h5"), "--out", str(out)]
    cli.main(arguments)
    assert [name for name, *_ in programs()].count("jit__measure") <= 1
    depth = min(run.z_edges[-1] for run in jl.io.find_runs(folder / "runs"))
    assert f"N-body to z = {depth:.3g} and to a multipole of 24" in capsys.readouterr().out
    found = results(out)
    assert_finds_the_truth(found, 0.3)
    samples = jl.storage.load(out / "samples.npz", "samples").arrays
    np.testing.assert_allclose(samples["cl"].mean(0), found["summaries"]["cl"]["mean"], 1e-3)
    assert healpy.read_map(out / "shear.fits", field=None, partial=True).shape == (8, 3072)
    assert len(sacc.Sacc.load_fits(str(out / "spectra.sacc")).tracers) == 4

    with pytest.raises(SystemExit):
        cli.main(arguments)
    assert "is not empty" in capsys.readouterr().err
    stored = jl.storage.load(moved / "compressor_cl.npz", "compressor")
    stored.arrays["parameters/centre"] += 0.05
    jl.storage.save(moved / "compressor_cl.npz", "compressor", *stored[:2], overwrite=True)
    with pytest.raises(SystemExit):
        cli.main([*arguments[:-1], str(tmp_path / "other")])
    assert "do not belong together" in capsys.readouterr().err


def test_two_tasks_of_slurm_share_a_job(des):
    folder, command = des
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    slurm = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": "2"}
    slurm |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    options = "--out", "shared", "--distributed"
    tasks = ({"SLURM_PROCID": task, "SLURM_LOCALID": task} for task in "01")
    complete(*[start(folder, *command, *options, **slurm, **task) for task in tasks])
    alone, shared = (jl.MockSet(folder / out / "mocks/compressors") for out in ("whole", "shared"))
    np.testing.assert_array_equal(alone["cnn"], shared["cnn"])
    for name, summary in results(folder / "shared")["summaries"].items():
        expected = results(folder / "whole")["summaries"][name]
        assert summary["log_posterior"] == pytest.approx(expected["log_posterior"], abs=0.02)


def test_blocks_of_a_parquet_catalogue(tmp_path):
    stand_ins.write_runs(tmp_path / "runs", "cosmogrid", 120, 16)
    with stand_ins.write_csst_survey(tmp_path, 300_000, 256).open("a") as file:
        file.write(CSST_SIZE)
    command = "run", "csst", "--config", "survey.toml", "--runs", "runs"
    kill_at(start(tmp_path, *command), tmp_path / "jaxlens-csst", "transformer.npz")
    complete(start(tmp_path, *command))
    complete(start(tmp_path, "infer", "jaxlens-csst", "catalogue.parquet"))
    found = results(tmp_path / "jaxlens-posterior")
    assert_finds_the_truth(found, 1.0)
    assert found["runs"]["cosmologies"] == {"compressors": 40, "posteriors": 40, "tests": 40}
    assert len(sacc.Sacc.load_fits(str(tmp_path / "jaxlens-posterior" / "xi.sacc")).tracers) == 8
