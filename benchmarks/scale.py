"""The whole of a user's job, for 200 runs in each public layout and for 2,000 in one.

`python -m benchmarks.scale FOLDER` writes the runs and a catalogue there, and runs the commands
in fresh processes. At 200 runs it also kills each job twice. It takes about 20 minutes.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

import jaxlens as jl
from benchmarks import stand_ins
from jaxlens.analyses import des

NSIDE = 32
#: Each run then gets two draws of four footprints, however many runs there are.
SIZE = f"""
[size]
nside = {NSIDE}
compressor_skies = 40
compressor_draws = 2
likelihood_skies = 40
likelihood_draws = 2
test_skies = 40
"""
JOBS = ("cosmogrid:200", "gower_street:200", "gadget:200", "cosmogrid:2000")


def command(folder, *arguments, until=None):
    """Run jaxlens, or kill it when a file appears: wall and CPU seconds, and peak GB."""
    start, quiet = time.perf_counter(), subprocess.DEVNULL
    line = [sys.executable, "-m", "jaxlens", *map(str, arguments)]
    process = subprocess.Popen(line, cwd=folder, stdout=quiet, stderr=quiet)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        if until and any(folder.glob(until)):
            os.kill(process.pid, 9)
        time.sleep(0.02)
    _, status, usage = ended
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == (-9 if until else 0), line
    seconds = usage.ru_utime + usage.ru_stime
    return (
        f"{time.perf_counter() - start:.0f} s ({seconds:.0f} CPU-s), {usage.ru_maxrss / 1e6:.2f} GB"
    )


def job(folder, layout, count):
    name = f"{layout}_{count}"
    if not (folder / name).exists():
        stand_ins.write_runs(folder / name, layout, count, NSIDE)
    run, out = ("run", "des", "--config", "survey.toml", "--runs", name), f"{name}_trained"
    if layout == "cosmogrid":
        print(f"{name}: run {command(folder, *run, '--out', out)}", flush=True)
    if count <= 200:
        whole, out = out, f"{name}_killed"
        for file in ("mocks/compressors/rows_00000040_*", "compressor_cl.npz", None):
            command(folder, *run, "--out", out, until=file and f"{out}/{file}")
        if layout == "cosmogrid":
            same = len({(folder / x / "results.json").read_bytes() for x in (whole, out)}) == 1
            print(f"{name}: results after two kills are identical: {same}")
    cost = command(folder, "infer", out, "catalogue.h5", "--out", f"{name}_posterior")
    results = json.loads((folder / f"{name}_posterior" / "results.json").read_text())
    print(f"{name}: infer {cost}")
    for summary, entry in results["summaries"].items():
        mean, error = np.round([entry["mean"], np.diag(entry["covariance"]) ** 0.5], 3)[:, :2]
        scores = (entry[key] for key in ("log_posterior", "coverage_68", "coverage_95", "p_value"))
        print(f"  {summary}: Omega_m, S8 = {mean} +- {error}; score, 68%, 95%, p:", end=" ")
        print(*(f"{x:.3f}" for x in scores), entry["failed"], entry["undecided"], flush=True)


def other_skies(folder, name, skies=48):
    """The posteriors of Cl for more skies like the catalogue's, from averaged fine maps."""
    trained, rng = des.TrainedDes(folder / f"{name}_trained"), np.random.default_rng(0)
    sigma = jl.io.CatalogueMaps.load(folder / f"{name}_posterior" / "maps.npz").variance ** 0.5
    fine, plan = jl.Sphere(4 * NSIDE), jl.RegridPlan(4 * NSIDE, NSIDE)

    def summary(seed):
        kappa = stand_ins.convergence(seed, fine, trained.nz) * stand_ins.DES_GAIN[:, None]
        gamma = jl.regrid_maps(jl.shear_from_convergence(kappa, fine, 0), plan, spin=2)
        noise = sigma * (rng.normal(size=sigma.shape) + 1j * rng.normal(size=sigma.shape))
        return trained.summarise(gamma + noise.astype(np.complex64))["cl"][:3]

    posterior = jl.LikelihoodPosterior.load(trained.folder / "likelihood_cl.npz")
    x = np.array([summary(seed) for seed in range(1, skies + 1)])
    S8 = np.asarray(posterior.sample(jax.random.key(0), x, 500))[..., 1]
    means, errors = S8.mean(1), S8.std(1)
    print(f"{name}: {skies} other skies give S8 = {means.mean():.3f}, with a scatter of", end=" ")
    print(f"{means.std():.3f} and a mean error of {errors.mean():.3f}")


def main(folder, jobs):
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "survey.toml").exists():
        with stand_ins.write_des_survey(folder, 4_000_000).open("a") as file:
            file.write(SIZE)
    print(f"The catalogue's sky has {stand_ins.TRUTH}")
    for layout, count in (name.split(":") for name in jobs):
        job(folder, layout, int(count))
        if layout == "cosmogrid":
            other_skies(folder, f"{layout}_{count}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", nargs="+", default=JOBS, metavar="LAYOUT:RUNS")
    main(**vars(parser.parse_args()))
