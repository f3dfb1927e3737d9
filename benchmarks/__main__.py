"""Run the benchmark of every kernel, each in a process of its own: `python -m benchmarks`."""

import subprocess
import sys

TOPICS = (
    "cosmology",
    "harmonic",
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
    "validation",
    "field",
    "shells",
)

if __name__ == "__main__":
    for topic in TOPICS:
        print(f"\n== {topic} ==", flush=True)
        subprocess.run([sys.executable, "-m", f"benchmarks.{topic}"], check=True)
