"""The import, and the command with an empty and with a full compilation cache.

By default the job is the smallest CSST-like one, which is mostly compilation.
`python -m benchmarks.command des --quick` times a recipe at its default size.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import Rival, Row, report

SMALL = {
    "csst": """
[size]
crop_pixels = 16
field_pixels = 32
training = 128
validation = 16
hybrid = 256
flow = 384
test = 128
""",
    "des": """
[priors]
eta_IA = [-2, 2]
[size]
nside = 16
shells = 6
radii_arcmin = [221]
peak_bins = 4
compressor_skies = 96
likelihood_skies = 128
test_skies = 48
fiducial_skies = 2
""",
}
IMPORT = """
import time
start = time.perf_counter()
import jax, flax.nnx
middle = time.perf_counter()
from jaxlens import *
print(middle - start, time.perf_counter() - middle)
"""


def command(*arguments, **variables):
    """The seconds and peak megabytes of `jaxlens`, for a user who has set no cache."""
    inherited = {k: v for k, v in os.environ.items() if not (k[:4] == "JAX_" and "CACHE" in k)}
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        line = [sys.executable, "-m", "jaxlens", *map(str, arguments)]
        process = subprocess.Popen(line, env=inherited | variables, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(log.read()[-2000:])
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def start_up(rounds=3):
    lines = [subprocess.check_output([sys.executable, "-c", IMPORT]) for _ in range(rounds)]
    base, extra = np.median([list(map(float, line.split())) for line in lines], axis=0).tolist()
    report(Row("Import of JAX and Flax", base))
    report(Row("Import of all of jaxlens, after JAX and Flax (target: 0.5 s)", extra))
    report(Row("jaxlens --help", float(np.median([command("--help")[0] for _ in range(rounds)]))))


def twice(analysis="csst", quick=False):
    """Two jobs with different seeds, of which the second has the first one's cache."""
    with tempfile.TemporaryDirectory() as name:
        folder, runs, stored = Path(name), [], []
        (folder / "size.toml").write_text("" if quick else SMALL[analysis])
        for seed in 0, 1:
            options = "--config", folder / "size.toml", "--seed", seed, "--out", folder / str(seed)
            runs.append(command("run", analysis, *options, XDG_CACHE_HOME=name))
            stored.append([p.stat().st_size for p in (folder / "jaxlens").rglob("jit*")])
    (cold, cold_mb), (warm, warm_mb) = runs
    title = f"jaxlens run {analysis}, {'quick' if quick else 'smallest'} size"
    report(Row(f"{title}, empty compilation cache", cold, peak_mb=cold_mb))
    rivals = {"our first run": Rival(cold)}
    report(Row(f"{title}, second run, another seed", warm, peak_mb=warm_mb, rivals=rivals))
    first, second = map(len, stored)
    print(f"  {first} programs in {sum(stored[0]) / 1e6:.0f} MB; {second - first} more for seed 1")


def main(analysis="csst", quick=False):
    start_up()
    twice(analysis, quick)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("analysis", nargs="?", choices=SMALL, default="csst")
    parser.add_argument("--quick", action="store_true", help="the default size: ten minutes or so")
    main(**vars(parser.parse_args()))
