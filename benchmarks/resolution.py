"""Memory, time and error against nside: `python -m benchmarks.resolution [TASK [NSIDE]]`.

Each row comes from a fresh process, so that its peak memory is its own. The peak is read
before the reference is computed.
"""

import argparse
import resource
import subprocess
import sys
import time

import healpy as hp
import jax
import jax.numpy as jnp
import numpy as np

import jaxlens as jl
from benchmarks.harness import THREADS, optional, peak_error
from benchmarks.reference.harmonic import shear_factor

TASKS = ("transforms", "kaiser_squires", "gradient", "pseudo_cl")


def measured(title, call):
    """Run a call, and print its time and the process's peak memory so far."""
    wall, cpu = time.perf_counter(), time.process_time()
    result = jax.block_until_ready(call())
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
    print(f"  {title:<28}{wall:>7.1f} s{cpu:>7.1f} CPU s   peak {peak:.2f} GB", flush=True)
    return result


def run(title, function, *arguments):
    compiled = measured(f"compile {title}", lambda: jax.jit(function).lower(*arguments).compile())
    return np.asarray(measured(title, lambda: compiled(*arguments)))


class Ducc:
    """The reference, in float64."""

    def __init__(self, ducc, sky):
        self.sht, self.area = ducc.sht, sky.pixel_area_sr
        self.options = ducc.healpix.Healpix_Base(sky.nside, "RING").sht_info()
        self.options |= {"lmax": sky.lmax, "nthreads": THREADS}

    def synthesize(self, alm, spin):
        maps = self.sht.synthesis(alm=np.atleast_2d(alm).astype(complex), spin=spin, **self.options)
        return maps[0] + 1j * maps[1] if spin else maps[0]

    def analyse(self, maps, spin, iterations=0):
        parts = np.array([maps.real, maps.imag] if spin else [maps], float)
        alm = self.sht.adjoint_synthesis(map=parts, spin=spin, **self.options) * self.area
        if iterations:
            alm += self.analyse(maps - self.synthesize(alm, spin), spin, iterations - 1)
        return alm


def white_shear(sky):
    return np.random.default_rng(0).standard_normal(2 * 12 * sky.nside**2, "f4").view("c8")


def transforms(sky, _):
    gamma, results = white_shear(sky), {}
    for spin, maps in ((0, gamma.real), (2, gamma)):
        alm = run(
            f"map_to_alm, spin {spin}", lambda x, s, n=spin: jl.map_to_alm(x, s, n, 0), maps, sky
        )
        back = run(
            f"alm_to_map, spin {spin}", lambda x, s, n=spin: jl.alm_to_map(x, s, n), alm, sky
        )
        results[spin] = maps, alm, back
    return lambda ducc: [
        error
        for spin, (maps, alm, back) in results.items()
        for error in (
            peak_error(alm, ducc.analyse(maps, spin)),
            peak_error(back, ducc.synthesize(alm, spin)),
        )
    ]


def kaiser_squires(sky, iterations):
    gamma = white_shear(sky)
    kappa = run(
        "Kaiser-Squires", lambda g, s: jl.convergence_from_shear(g, s, iterations), gamma, sky
    )

    def errors(ducc):
        factor = shear_factor(sky.lmax)
        e, b = ducc.analyse(gamma, 2, iterations) / np.where(factor > 0, factor, np.inf)
        return [peak_error(kappa, ducc.synthesize(e, 0) + 1j * ducc.synthesize(b, 0))]

    return errors


def gradient(sky, iterations):
    def power(gamma, sky):
        return jnp.sum(jl.convergence_from_shear(gamma, sky, iterations).real ** 2)

    run("its gradient", jax.grad(power), white_shear(sky), sky)


def pseudo_cl(sky, iterations):
    gamma = white_shear(sky)
    mask = np.zeros(gamma.size, "f4")
    mask[hp.query_disc(sky.nside, hp.ang2vec(2.3, 0.5), 0.7)] = 1
    edges = np.linspace(2, sky.lmax + 1, 33).astype(int)
    plan = measured("PseudoClPlan", lambda: jl.PseudoClPlan(sky, mask, edges))

    def estimate(gamma, plan):
        return jl.pseudo_cl(gamma, plan, iterations, decouple=False).ee

    coupled = run("pseudo_cl", estimate, gamma[None], plan)[0]

    def errors(ducc):
        spectrum = hp.alm2cl(ducc.analyse(gamma * mask, 2, iterations)[0])
        return [peak_error(coupled, np.add.reduceat(spectrum, edges[:-1]) / np.diff(edges))]

    return errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", choices=TASKS)
    parser.add_argument("nside", nargs="?", type=int, default=1024)
    parser.add_argument("--iterations", type=int, default=5)
    parser.add_argument("--no-reference", action="store_true")
    options = parser.parse_args()
    if options.task is None:
        for nside in (256, 512, 1024, 2048):
            for task in TASKS:
                command = [sys.executable, "-m", "benchmarks.resolution", task, str(nside)]
                subprocess.run(command + sys.argv[1:], check=True)
        return
    print(f"{options.task}, nside {options.nside}", flush=True)
    sky = measured("Sphere", lambda: jl.Sphere(options.nside))
    print(f"  it holds {sky.nbytes / 1e9:.2g} GB")
    errors = globals()[options.task](sky, options.iterations)
    if errors and not options.no_reference and (ducc := optional("ducc0")):
        print("  errors against ducc0:", *(f"{x:.1e}" for x in errors(Ducc(ducc, sky))))


if __name__ == "__main__":
    main()
