"""Real processes: killed, with several devices, and two at once."""

import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxlens as jl

SCRIPT = Path(__file__).parent / "scripts" / "produce.py"
pytestmark = pytest.mark.recipe


def start(*arguments):
    command = [sys.executable, SCRIPT, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def rows_made(process):
    try:
        total, *rows = map(int, process.communicate(timeout=200)[0].splitlines()[-1].split())
    finally:
        process.kill()
    assert (process.returncode, total) == (0, 23)
    return set(rows)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    assert len(rows_made(start(folder, 1, 1))) == 23
    return jl.MockSet(folder)["gamma"][:]


def test_a_killed_job_resumes_on_more_devices(tmp_path, alone):
    killed = start(tmp_path, 1, 5, "--die", 16)
    killed.communicate(timeout=200)
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(ValueError, match="run its production again"):
        jl.MockSet(tmp_path)
    # Rows 0 and 1 are made again, to check that the simulation is the same.
    assert rows_made(start(tmp_path, 3, 2)).isdisjoint({2, 3})
    mocks = jl.MockSet(tmp_path)
    np.testing.assert_array_equal(mocks["gamma"], alone)
    assert set(mocks["device"][:]) == {0, 1, 2}


def test_two_hosts_share_the_rows(tmp_path, alone):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    hosts = [start(tmp_path, 2, 3, "--hosts", port, process) for process in range(2)]
    try:
        first, second = map(rows_made, hosts)
    finally:
        hosts[1].kill()
    # The later one may find a first batch to check.
    assert first & second <= set(range(6))
    assert min(len(first), len(second)) >= 11
    np.testing.assert_array_equal(jl.MockSet(tmp_path)["gamma"], alone)
