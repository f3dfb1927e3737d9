"""Time and peak memory of reading a catalogue into maps, each run in a fresh process.

    python -m benchmarks.catalogues [--formats fits h5 parquet] [--galaxies 1e6 3e7 1e8]

The galaxies lie in random order over 5,000 deg^2, in four bins, and the maps have nside 512.
The files take 30 bytes a galaxy in the temporary folder, and are read from the page cache.
Memory is the resident peak, mapped pages included, above that of the finished imports.
It is read from /proc, so this needs Linux. The first call pays for memory that the process has
never touched, which is slow in a virtual machine, so the best of three calls is given too.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pyarrow
from astropy.io import fits
from pyarrow import parquet

from benchmarks.reference import catalogues as reference

NSIDE, BINS, BLOCK = 512, 4, 10**6
#: The peer holds whole columns, so it runs only up to this size.
LARGEST_FOR_PEER = 3 * 10**7
ROW = np.dtype({"names": list(reference.COLUMNS), "formats": ["f8", "f8", "f4", "f4", "f4", "i2"]})


def blocks(galaxies):
    rng = np.random.default_rng(0)
    block = np.empty(BLOCK, ROW)
    block["bin"] = rng.integers(BINS, size=BLOCK)
    block["e1"], block["e2"] = rng.normal(1e-3, 0.26, (2, BLOCK))
    block["weight"] = rng.uniform(10, 80, BLOCK)
    for start in range(0, galaxies, BLOCK):
        block["ra"], block["dec"] = rng.uniform(0, 125, BLOCK), rng.uniform(-60, -10, BLOCK)
        yield block[: galaxies - start]


def write(path, galaxies):
    """Write a catalogue a block at a time, with each library's default settings."""
    if path.suffix == ".fits":
        header = fits.BinTableHDU(np.empty(0, ROW)).header
        header["NAXIS2"] = galaxies
        with path.open("xb") as file:
            file.write((fits.PrimaryHDU().header.tostring() + header.tostring()).encode())
            for block in blocks(galaxies):
                file.write(block.astype(ROW.newbyteorder(">")))
            file.write(bytes(-file.tell() % 2880))
    elif path.suffix == ".h5":
        with h5py.File(path, "x") as file:
            columns = {name: file.create_dataset(name, galaxies, ROW[name]) for name in ROW.names}
            for index, block in enumerate(blocks(galaxies)):
                for name, column in columns.items():
                    column[index * BLOCK : index * BLOCK + len(block)] = block[name]
    else:
        schema = pyarrow.schema([(n, pyarrow.from_numpy_dtype(ROW[n])) for n in ROW.names])
        with parquet.ParquetWriter(path, schema) as file:
            for block in blocks(galaxies):
                file.write_table(pyarrow.table({name: block[name] for name in ROW.names}))


def megabytes(field):
    status = Path("/proc/self/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def measure(reader, path, calls):
    """Read one file in this process; print the cost, and sums by which to compare the maps."""
    if reader == "jaxlens":
        from jaxlens.io import CatalogueLayout, read_catalogue

        def read():
            layout = CatalogueLayout(**reference.GENERIC_LAYOUT)
            maps = read_catalogue(path, layout, nside=NSIDE)
            return maps.gamma, maps.weight, maps.variance, maps.count
    else:

        def read():
            return reference.whole_column_maps(path, NSIDE, BINS)

    imports, seconds = megabytes("VmRSS"), []
    for _ in range(int(calls)):
        start = np.array([time.perf_counter(), time.process_time()])
        maps = read()
        seconds.append(([time.perf_counter(), time.process_time()] - start).tolist())
        if len(seconds) == 1:
            memory = megabytes("VmHWM") - imports
        sums = [float(abs(x).sum(dtype=float)) for x in maps]
        del maps
    print(json.dumps([seconds[0][0], *min(seconds), memory, imports, sums]))


def run(reader, path, calls):
    command = ["-m", "benchmarks.catalogues", "--measure", reader, str(path), str(calls)]
    output = subprocess.run([sys.executable, *command], check=True, stdout=subprocess.PIPE).stdout
    first, best, cpu, memory, imports, sums = json.loads(output)
    print(
        f"  {reader:<8} first {first:5.2f} s, best of {calls} {best:5.2f} s ({cpu:5.2f} s of CPU), "
        f"{memory:4.0f} MB over {imports:.0f} MB of imports",
        flush=True,
    )
    return np.array([first, best]), np.array(sums)


def main(galaxies=2 * BLOCK, nside=256):
    """The rows of `python -m benchmarks`. The difference is that of the maps of weight."""
    # Imported here, so that the peer's own processes do not hold JAX.
    from benchmarks.harness import compare
    from jaxlens.io import CatalogueLayout, read_catalogue

    layout = CatalogueLayout(**reference.GENERIC_LAYOUT)
    for name, suffix in {"FITS": "fits", "HDF5": "h5", "Parquet": "parquet"}.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / f"catalogue.{suffix}"
            write(path, galaxies)
            whole_columns = partial(reference.whole_column_maps, path, nside, BINS)
            compare(
                f"Read {galaxies:,} galaxies from {name} into {BINS} bins, nside {nside}",
                partial(read_catalogue, path, layout, nside=nside),
                {"NumPy with healpy": whole_columns},
                error=lambda maps, theirs: abs(maps.weight - theirs[1]).max() / theirs[1].max(),
                budget_s=1.5,
            )


def study(formats, galaxies):
    for suffix in formats:
        for size in map(int, galaxies):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / f"catalogue.{suffix}"
                write(path, size)
                print(f"{suffix}, {size:.0e} galaxies")
                ours, sums = run("jaxlens", path, 3 if size <= LARGEST_FOR_PEER else 1)
                if size <= LARGEST_FOR_PEER:
                    theirs, expected = run("peer", path, 3)
                    first, best = theirs / ours
                    difference = abs(sums / expected - 1).max()
                    print(f"  speed {first:.2f}x first, {best:.2f}x best; sums to {difference:.0e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    suffixes = ["fits", "h5", "parquet"]
    parser.add_argument("--formats", nargs="+", choices=suffixes, default=suffixes)
    parser.add_argument("--galaxies", nargs="+", type=float, default=[1e6, 3e7, 1e8])
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(*options.measure)
    else:
        study(options.formats, options.galaxies)
