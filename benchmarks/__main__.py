"""Run the benchmarks, each topic in a process of its own, and write a table and a plot."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks import harness, plot, report

ROOT = Path(__file__).parents[1]
TOPICS = (
    "cosmology",
    "harmonic",
    "flat",
    "rotation",
    "raytrace",
    "simulate",
    "patches",
    "survey",
    "mocks",
    "summaries",
    "spectra",
    "peaks",
    "moments",
    "transformer",
    "compressors",
    "training",
    "flows",
    "likelihood",
    "posteriors",
    "validation",
    "field",
    "shells",
    "catalogues",
    "interfaces",
    "command",
    "accelerator",
)
PACKAGES = (
    "jax flax numpy scipy healpy ducc0 pymaster treecorr glass pyccl sbi dorian-astro kymatio"
)


def installed(packages):
    for name in packages:
        try:
            yield f"{name} {metadata.version(name)}"
        except metadata.PackageNotFoundError:
            continue


def describe_machine():
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    # This process must not open an accelerator, whose memory the topics need.
    command = [sys.executable, "-c", "import jax; print(jax.devices()[0].device_kind)"]
    device = subprocess.check_output(command, text=True).strip()
    return (
        f"{named[1] if named else platform.machine()}, {harness.THREADS} threads, "
        f"{psutil.virtual_memory().total / 1e9:.0f} GB; JAX's device: {device}. "
        f"Python {platform.python_version()}, {', '.join(installed(PACKAGES.split()))}."
    )


def run(module):
    """What a module's `main()` records. With no compilation cache, first calls compile."""
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows")
        rows.touch()
        environment = os.environ | {harness.ROWS_FILE: str(rows)}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        command = [sys.executable, "-c", f"from {module} import main; main()"]
        start = time.perf_counter()
        code = subprocess.call(command, cwd=ROOT, env=environment)
        seconds = time.perf_counter() - start
        entries = list(map(json.loads, rows.read_text().splitlines()))
    return {"seconds": seconds, "exit_code": code, "entries": entries}


def update(folder, new):
    """Replace some topics' records in a folder, and write its page and plot again."""
    path, draft = folder / "rows.json", folder / "rows.json.part"
    runs = (json.loads(path.read_text()) if path.exists() else {}) | new
    runs = {topic: runs[topic] for topic in TOPICS if topic in runs} | runs
    draft.write_text(json.dumps(runs, indent=1) + "\n")
    draft.replace(path)
    (folder / "table.md").write_text(report.markdown(runs), encoding="utf-8")
    plot.ratio_figure(runs).savefig(folder / report.PLOT)


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("topics", nargs="*", help=f"by default all: {', '.join(TOPICS)}")
    parser.add_argument(
        "--out",
        type=Path,
        default=ROOT / "build" / "benchmarks",
        metavar="DIR",
        help="where the results go, beside those of other topics; by default build/benchmarks",
    )
    options = parser.parse_args(arguments)
    if unknown := [topic for topic in options.topics if topic not in TOPICS]:
        parser.error(f"no topic is named {', '.join(unknown)}; choose from {', '.join(TOPICS)}")
    options.out.mkdir(parents=True, exist_ok=True)
    machine, runs = describe_machine(), {}
    for topic in options.topics or TOPICS:
        print(f"\n== {topic} ==", flush=True)
        runs[topic] = run(f"benchmarks.{topic}") | {"machine": machine}
        update(options.out, {topic: runs[topic]})
    print()
    for topic, done in runs.items():
        failure = f"  FAILED with exit code {done['exit_code']}" if done["exit_code"] else ""
        print(f"{topic:<14}{done['seconds']:6.0f} s{len(report.rows_of(done)):5} rows{failure}")
    print(f"The table is {options.out / 'table.md'}")
    return int(any(done["exit_code"] for done in runs.values()))


if __name__ == "__main__":
    sys.exit(main())
