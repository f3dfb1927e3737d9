"""Real processes: killed, with several devices, and two at once."""

import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlens as jl
from benchmarks.harness import peak_error

FOLDER = Path(__file__).parent
SCRIPT = runpy.run_path(str(FOLDER / "scripts" / "fit.py"))
CACHE = {
    "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir,
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
}


def start(*arguments, script="fit.py"):
    command = [sys.executable, FOLDER / "scripts" / script, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | CACHE)


def report(process):
    try:
        output = process.communicate(timeout=250)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return json.loads(output.splitlines()[-1])


def await_death(process):
    try:
        process.communicate(timeout=250)
    finally:
        process.kill()
    assert process.returncode == -signal.SIGKILL


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def on_two_hosts(*arguments, die=None):
    """The report of each. If the first dies, the other is killed, as a scheduler would do."""
    port = free_port()
    arguments += ("--devices", 2, *(("--die", die) if die else ()))
    hosts = [start(*arguments, "--hosts", port, process) for process in range(2)]
    try:
        return await_death(hosts[0]) if die else [report(host) for host in hosts]
    finally:
        hosts[1].kill()
        hosts[1].communicate()


def assert_agrees(actual, expected):
    _, history, summaries = expected
    assert peak_error(actual["losses"], history.validation_loss) < 1e-4
    assert peak_error(actual["summaries"], summaries) < 1e-4


@pytest.fixture(scope="module")
def alone():
    return SCRIPT["mlp"](np.asarray, resident_bytes=SCRIPT["RESIDENT"])


@pytest.mark.recipe
def test_a_job_killed_while_it_writes_ends_with_the_same_bytes(tmp_path, alone):
    await_death(start(tmp_path, "--die", 4))
    assert len(list(tmp_path.glob("checkpoints/.*.partial"))) == 1
    # The starting point and two of the five epochs were kept.
    assert report(start(tmp_path))["saves"] == 3
    metadata = jl.storage.describe(tmp_path / "model.npz")["metadata"]["user"]
    assert metadata == {"names": ["Ω_m", "w"], "seed": 0}
    alone[0].save(tmp_path / "alone.npz", metadata=metadata)
    assert (tmp_path / "model.npz").read_bytes() == (tmp_path / "alone.npz").read_bytes()


@pytest.mark.recipe
def test_two_hosts_share_the_rows_and_resume(tmp_path, alone):
    on_two_hosts(tmp_path, die=4)
    first, second = on_two_hosts(tmp_path)
    assert (first["saves"], second["saves"]) == (3, 0)
    # Of a batch of 14, four devices take 4, 4, 4 and 2 rows. An epoch has seven batches.
    assert (first["reads"].count(8), second["reads"].count(6)) == (3 * 7, 3 * 7)
    assert (first["losses"], first["summaries"]) == (second["losses"], second["summaries"])
    assert_agrees(first, alone)


@pytest.mark.recipe
def test_compressors_load_in_a_new_process_on_another_device(tmp_path, alone):
    alone[0].save(tmp_path / "new.npz", metadata={"seed": 0})
    np.savez(tmp_path / "new_output.npz", x=1.1 * SCRIPT["VECTORS"])
    old = [FOLDER / "references" / f"{name}_v1" for name in ("hybrid", "transformer")]
    paths = [f"{stem}{end}.npz" for stem in (tmp_path / "new", *old) for end in ("", "_output")]
    new, hybrid, transformer = report(start(*paths, script="load.py"))
    np.testing.assert_array_equal(new, alone[2])
    np.testing.assert_allclose(hybrid, np.load(paths[3])["summaries"], atol=1e-3)
    assert peak_error(transformer, np.load(paths[5])["features"]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlp", "cnn", "transformer"])
def test_three_devices_agree_with_one(tmp_path, name):
    actual = report(start(tmp_path, "--fit", name, "--devices", 3, "--resident", 1e9))
    assert_agrees(actual, SCRIPT[name](np.asarray, resident_bytes=SCRIPT["RESIDENT"]))


@pytest.mark.slow
def test_the_hybrids_joint_stage_on_two_hosts_agrees_with_one_device(tmp_path):
    """Both start from one head, whose training magnifies a last digit to 10% on so few rows."""
    folder = tmp_path / "checkpoints"
    expected = SCRIPT["hybrid"](np.asarray, resident_bytes=SCRIPT["RESIDENT"], checkpoint=folder)
    max(folder.iterdir(), key=os.path.getmtime).unlink()
    first, second = on_two_hosts(tmp_path, "--fit", "hybrid")
    assert (first["saves"], second["saves"]) == (5, 0)
    assert_agrees(second, expected)


@pytest.mark.slow
def test_two_hosts_resume_with_the_same_bytes(tmp_path):
    on_two_hosts(tmp_path / "killed", die=4)
    saves = [on_two_hosts(tmp_path / run)[0]["saves"] for run in ("killed", "whole")]
    assert saves == [3, 6]
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.npz")}) == 1


@pytest.mark.slow
def test_hosts_that_make_different_calls_both_stop(tmp_path, capfd):
    port = free_port()
    hosts = [start(tmp_path, "--epochs", 5 + host, "--hosts", port, host) for host in range(2)]
    try:
        assert all([host.wait(250) for host in hosts])
    finally:
        for host in hosts:
            host.kill()
            host.communicate()
    assert capfd.readouterr().err.count("ValueError: the processes differ in options:") == 2


@pytest.mark.slow
def test_a_job_moves_from_two_hosts_to_one_device(tmp_path, alone):
    on_two_hosts(tmp_path, die=4)
    resumed = report(start(tmp_path))
    assert resumed["saves"] == 3
    assert_agrees(resumed, alone)
