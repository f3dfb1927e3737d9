"""Read a full-size N-body run, and find and read many small ones.

`python -m benchmarks.shells [cosmogrid] [gower_street] [many] [steps]` runs the parts named,
or all. The files go to the temporary folder, where CosmoGrid's takes 3 GB, and are read
from the page cache. Every shell of a run holds the same Poisson counts, to be quick to write.
"""

import concurrent.futures
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import zipfile
import zlib
from pathlib import Path
from types import SimpleNamespace

import healpy as hp
import jax
import numpy as np
from scipy.integrate import cumulative_trapezoid

import jaxlens as jl
from benchmarks.harness import compare, timed
from benchmarks.reference import layouts
from benchmarks.reference.cosmology import distance, expansion

NATIVE, NSIDE, SHELLS = 2048, 512, 69
#: The plain way costs the same for each shell, and is too slow and too large for all of them.
PLAIN_SHELLS = 2
MANY_RUNS = 2500


def edges(count):
    return np.expm1(np.linspace(0, np.log(4.5), count + 1))


def write_cosmogrid(folder, shell, count):
    """`numpy.savez_compressed`'s file, with the shell deflated once and its bytes repeated."""
    layouts.write_params_yml(folder, {})
    file = folder / "compressed_shells.npz"
    np.savez_compressed(file, shell_info=layouts.shell_info(edges(count), {}))
    deflater, blocks = zlib.compressobj(1, wbits=-15), {}

    def compress(data):
        if len(data) not in blocks:
            blocks[len(data)] = deflater.compress(data) + deflater.flush(zlib.Z_FULL_FLUSH)
        return blocks[len(data)]

    header = {"descr": shell.dtype.str, "fortran_order": False, "shape": (count, shell.size)}
    with (
        zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive,
        archive.open("shells.npy", "w", force_zip64=True) as member,
    ):
        member._compressor = SimpleNamespace(compress=compress, flush=deflater.flush)
        np.lib.format.write_array_header_1_0(member, header)
        for _ in range(count):
            member.write(shell.data)


def write_gower_street(folder, shell, count):
    """Every shell is a hard link to one file."""
    layouts.write_gower_street(folder, np.ones((count, 12), int), edges(count), {})
    first, *others = folder.glob("*.lightcone.npy")
    np.save(first, shell)
    for file in others:
        file.unlink()
        file.hardlink_to(first)


def read_ours(folder, nside=NSIDE):
    return jl.io.read_shells(folder, nside).delta


def read_plainly(folder, nside=NSIDE):
    if (folder / "compressed_shells.npz").exists():
        shells = np.load(folder / "compressed_shells.npz")["shells"]
    else:
        shells = map(np.load, sorted(folder.glob("*.lightcone.npy"), reverse=True))
    degraded = (hp.ud_grade(shell.astype(np.float32), nside) for shell in shells)
    return np.array([counts / counts.mean(dtype=float) - 1 for counts in degraded], np.float32)


def measure(read, folder):
    """The last shell, the seconds, and the peak resident GB of this process, on Linux."""
    delta, seconds = timed(lambda: read(folder))
    # Unlike getrusage, this forgets the parent's peak.
    kilobytes = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return delta[-1], seconds, int(kilobytes) * 1024 / 1e9


def particles(nside):
    # 832^3 particles in a 900 Mpc/h box put about 5 in a pixel of a shell at z = 1.
    return np.tile(np.random.default_rng(0).poisson(5, nside**2 + 1).astype(np.uint16), 12)[:-12]


def time_full_size(name, write, folder):
    shell, results = particles(NATIVE), []
    for read, count in ((read_ours, SHELLS), (read_plainly, PLAIN_SHELLS)):
        write(folder / read.__name__, shell, count)
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, context) as fresh:
            results.append(fresh.submit(measure, read, folder / read.__name__).result())
    (ours, seconds, peak), (plain, plain_seconds, plain_peak) = results
    each, plain_each = seconds / SHELLS, plain_seconds / PLAIN_SHELLS
    print(
        f"{name}, {SHELLS} shells from nside {NATIVE} to {NSIDE}: {seconds:.1f} s, "
        f"{each:.2f} s a shell, peak {peak:.2f} GB\n"
        f"  numpy.load and healpy.ud_grade, {PLAIN_SHELLS} shells: {plain_each:.2f} s a shell "
        f"({plain_each / each:.1f}x), peak {plain_peak:.2f} GB, "
        f"difference {abs(ours - plain).max():.1e}",
        flush=True,
    )


def write_many(folder, layout, count):
    """Hard links to eight runs of nside 16, with 62 to 69 shells and cosmologies of their own."""
    counts = np.random.default_rng(0).poisson(50, (SHELLS, 3072)).astype(np.uint16)
    kinds = [(counts[:n], edges(n), {"Omega_m": n / 200, "w0": -n / 70}) for n in range(62, 70)]
    models = layouts.write_suite(folder / "models", layout, kinds)
    lines = ["run,Omega_m,sigma8,w0"]
    for number in range(count):
        kind = number % len(kinds)
        shutil.copytree(models[kind], folder / f"runs/sim{number:05d}", copy_function=os.link)
        lines.append(f"{number},{kinds[kind][2]['Omega_m']},0.8,{kinds[kind][2]['w0']}")
    (folder / "runs/parameters.csv").write_text("\n".join(lines))
    return folder / "runs"


def time_many(folder):
    compilations, common = [], edges(30)[:-1]
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **__: compilations.append(event.endswith("backend_compile_duration"))
    )
    for layout in ("cosmogrid", "gower_street", "arrays", "gadget"):
        # Gadget-4 has an HDF5 file for each shell, which makes it the slowest to open.
        count = MANY_RUNS // 25 if layout == "gadget" else MANY_RUNS
        top = write_many(folder / layout, layout, count)
        jl.io.open_run(top / "sim00000").read(8, common)
        compilations.clear()
        runs, seconds = timed(lambda top=top: jl.io.find_runs(top))
        start = time.perf_counter()
        for run in runs[:16]:
            run.read(8, common)
        print(
            f"{layout}: find_runs of {len(runs)} runs {seconds:.1f} s; read, degrade and rebin one "
            f"{1e3 * (time.perf_counter() - start) / 16:.1f} ms; "
            f"{sum(compilations)} compilations after the first run",
            flush=True,
        )


def time_steps(cosmo, count):
    """Edges to z = 3.5 that are equally far apart in cosmic time."""
    log_a = np.linspace(0, -np.log(4.5), 2001)
    age = cumulative_trapezoid(1 / expansion(cosmo, np.expm1(-log_a)), -log_a, initial=0)
    return np.expm1(-np.interp(np.linspace(0, age[-1], count + 1), age, log_a))


def report_steps():
    """How much variances depend on a run's steps, for one universe that is white along each ray."""
    cosmo, sources = jl.Cosmology(), [0.5, 1.0, 2.0]
    suite = [jl.Cosmology(m, w0=w) for m in np.linspace(0.15, 0.45, 7) for w in (-1.5, -1, -0.5)]
    steps = [time_steps(other, SHELLS) for other in suite]
    print(f"Range of variances over the {SHELLS} time steps of {len(suite)} cosmologies:")
    for count in (None, 8, 16, 32, SHELLS):
        variances = []
        for own in steps:
            common = own if count is None else edges(count)
            shells = np.asarray(jl.rebin_shells(cosmo, np.eye(SHELLS), own, common))
            kappa = jl.born_convergence(cosmo, shells, common, sources)
            variances.append(np.vstack([kappa, shells]) ** 2 @ (1 / np.diff(distance(cosmo, own))))
        spread = 100 * np.ptp(variances, axis=0) / np.mean(variances, axis=0)
        print(
            f"  {f'{count} common shells' if count else 'own edges':<18}"
            f"convergence at z = {sources}: {np.round(spread[:3], 2)}%; "
            f"one shell: median {np.median(spread[3:]):.0f}%, worst {spread[3:].max():.0f}%"
        )


def main():
    """The rows of `python -m benchmarks`: runs of a sixteenth of the pixels, and fewer shells."""
    for name, write in {"CosmoGrid": write_cosmogrid, "Gower Street": write_gower_street}.items():
        with tempfile.TemporaryDirectory() as top:
            folder = Path(top, "run")
            write(folder, particles(512), 11)
            compare(
                f"Read 11 {name} shells, from nside 512 to 128",
                lambda folder=folder: read_ours(folder, 128),
                {"NumPy with healpy": lambda folder=folder: read_plainly(folder, 128)},
                budget_s=1,
            )


def study(parts):
    writers = {"cosmogrid": write_cosmogrid, "gower_street": write_gower_street}
    for part in parts or (*writers, "many", "steps"):
        with tempfile.TemporaryDirectory() as folder:
            if part == "steps":
                report_steps()
            elif part == "many":
                time_many(Path(folder))
            else:
                time_full_size(part, writers[part], Path(folder))


if __name__ == "__main__":
    study(sys.argv[1:])
