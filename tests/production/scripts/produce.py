"""A user's script: python produce.py FOLDER DEVICES BATCH [--die ROW] [--hosts PORT PROCESS]."""

import argparse
import os
import signal

import jax
import numpy as np
from jax.tree_util import Partial

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("devices", type=int)
parser.add_argument("batch", type=int)
parser.add_argument("--die", type=int)
parser.add_argument("--hosts", type=int, nargs=2)
options = parser.parse_args()
jax.config.update("jax_num_cpu_devices", options.devices)
if options.hosts:
    address = f"127.0.0.1:{options.hosts[0]}"
    jax.distributed.initialize(address, 2, options.hosts[1], coordinator_bind_address=address)

import jaxlens as jl  # noqa: E402

ROWS, loaded = 23, set()


def load(row):
    if row == options.die:
        os.kill(os.getpid(), signal.SIGKILL)
    loaded.add(row)
    return np.random.default_rng(row).normal(0, 0.1, (3, 8, 8)).astype(np.float32)


def simulate(plan, key, omega, delta):
    gamma = jl.mock_shear(key, jl.Cosmology(Omega_m=omega), delta, [0, 0.4, 0.8, 1.2], plan)
    return {"gamma": gamma, "device": jax.lax.axis_index("mocks")}


survey = jl.Survey(jl.RedshiftDistribution([0.5, 1.0], [[1, 0], [1, 3]]), 10, 0.26)
plan = jl.MockPlan(jl.Patch((8, 8), 10.0), survey)
omega = np.linspace(0.2, 0.4, ROWS, dtype=np.float32)
made = jl.produce_mocks(
    jax.random.key(0),
    options.folder,
    Partial(simulate, plan),
    omega,
    load=load,
    batch_size=options.batch,
)
print(made.rows, *sorted(loaded))
