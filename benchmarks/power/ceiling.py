"""How much of the information in masked, noisy shear do summaries keep?

Gaussian mocks are compared with their exact posterior, and lognormal ones with NUTS over every
pixel of every shell. Each stage keeps its results in --out, and is not run again
until its file there is deleted.
"""

import argparse
import functools
import sys
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist

import jaxlens as jl
from jaxlens.analyses.csst import PRIOR as RANGES
from jaxlens.analyses.csst.summaries import Summaries
from jaxlens.analyses.lightcone import shell_edges

PATCH = jl.Patch((32, 32), 12.0)
SURVEY = jl.csst_survey(bins=4, subsets=1)
Z_EDGES = shell_edges(5, 3.6)
PRIORS = {name: dist.Uniform(*RANGES[name]) for name in ("Omega_m", "sigma8")}
PRIOR = list(PRIORS.values())
MASK = np.asarray(jl.random_mask(jax.random.key(0), PATCH))
SHELLS = {"gaussian": jl.gaussian_shells, "lognormal": jl.lognormal_shells}
#: The seed and the size of each set of mocks.
TEST, FLOW, NETWORK = (1, 2500), (2, 24_000), (3, 20_000)
NAMES = "spectra", "spectra + moments", "hybrid"


def sky(shells, key, theta):
    sky_key, noise_key = jax.random.split(key)
    cosmo = jl.Cosmology(*theta)
    kappa = jl.born_convergence(cosmo, shells(sky_key, cosmo, Z_EDGES, PATCH), Z_EDGES, SURVEY.nz)
    gamma = jl.shear_from_convergence(kappa, PATCH)
    return gamma, jl.add_shape_noise(noise_key, gamma, SURVEY, PATCH) * MASK[None]


def mocks(kind, seed, count, then=lambda *shear: shear):
    """Parameters, and `then` of clean and observed shear. A longer set extends a shorter one."""
    design_key, key = jax.random.split(jax.random.key(seed))
    theta = jl.quasi_random_design(design_key, PRIOR, count).astype(np.float32)
    simulate = functools.partial(sky, SHELLS[kind])
    return theta, *jl.draw_mocks(key, simulate, theta, then=[lambda shear: then(*shear)])


@functools.cache
def model(kind):
    return jl.FieldModel(PATCH, SURVEY, Z_EDGES, PRIORS, mask=MASK, lognormal=kind == "lognormal")


def cached(path, make):
    if not path.exists():
        start = time.process_time()
        np.savez(path, **make())
        print(f"{path.stem}: {time.process_time() - start:.0f} CPU-s", file=sys.stderr)
    return dict(np.load(path))


def nuts(row, gamma):
    """Run one mock, and again for longer until it converges, so that none is dropped."""
    start, gradients = time.process_time(), 0
    for attempt in range(4):
        key = jax.random.fold_in(jax.random.key(row), attempt)
        options = {"chains": 2, "warmup": 100 << attempt, "target_acceptance": 1 - 0.2 / 2**attempt}
        with warnings.catch_warnings(action="ignore", category=jl.ConvergenceWarning):
            result = jl.sample_field(key, model("lognormal"), gamma, 600 << attempt, **options)
        gradients += result.gradients
        if result.chains.converged:
            cost = {"gradients": gradients, "seconds": time.process_time() - start}
            return vars(result.chains) | cost | {"attempts": attempt + 1}
    raise RuntimeError(f"NUTS did not converge for mock {row}")


def observed(summaries, modes):
    """One block of masked redshift modes, and its spectra."""
    maps = (modes * MASK[None])[None]
    return maps, summaries.cl(maps, MASK[None])


def observe(plans, key, signal):
    return observed(plans[1], plans[0].add_noise(key, signal, PATCH))


def seen(plans, gamma):
    return observed(plans[1], plans[0].project(gamma, PATCH))


def measure(plans, _, gamma):
    maps, cl = seen(plans, gamma)
    return cl, plans[1].moments(maps, MASK[None])


def joined(kind, sets, then):
    return tuple(map(np.concatenate, zip(*(mocks(kind, *s, then) for s in sets), strict=True)))


@functools.cache
def plans():
    return jl.RedshiftModes(jl.Cosmology(), SURVEY), Summaries(PATCH)


@functools.cache
def fixed(kind):
    """The fixed summaries train their flows on the network's mocks too."""
    return joined(kind, (NETWORK, FLOW, TEST), functools.partial(measure, plans()))


def hybrid(key, kind):
    built = plans()
    theta, signal = mocks(kind, *NETWORK, lambda clean, _: [built[0].project(clean, PATCH)])
    fresh = jax.tree_util.Partial(observe, built)
    network = jl.fit_hybrid_compressor(key, theta, signal, observe=fresh).compressor
    return joined(kind, (FLOW, TEST), lambda _, gamma: [network(*seen(built, gamma))])


def npe(kind, name):
    keys = jax.random.split(jax.random.key(4))
    theta, *parts = hybrid(keys[0], kind) if name == "hybrid" else fixed(kind)
    x = {name: parts[0] if name == "spectra" else np.hstack(parts)}
    held_out = np.arange(len(theta))[-TEST[1] :]
    comparison = jl.compare_summaries(keys[1], theta, x, PRIOR, held_out=held_out, seeds=1)
    return comparison.calibrations[name][0]


def exact(kind, _):
    theta, _, gamma = mocks(kind, *TEST)
    posterior = jl.GaussianFieldPosterior(model(kind))
    return jl.calibrate(jax.random.key(5), posterior, theta, posterior.summarise(gamma))


def compared(out, kind, methods):
    def fields(name):
        return {k: v for k, v in vars(methods[name](kind, name)).items() if v is not None}

    stored = {n: cached(out / f"{kind} {n}.npz", functools.partial(fields, n)) for n in methods}
    comparison = jl.compare_calibrations(
        {n: jl.Calibration(**{k: v[()] for k, v in each.items()}) for n, each in stored.items()}
    )
    print(f"\n{kind.capitalize()} shells, in (Omega_m, sigma8)\n{comparison}")
    return comparison


def gaussian(out):
    comparison = compared(out, "gaussian", {"exact": exact} | dict.fromkeys(NAMES, npe))
    for name in NAMES:
        print(f"{name}: median FoM over the exact one {comparison.fom_ratio(name):.3f}")
    fisher = jl.masked_field_fisher(model("gaussian"), [0.3, 0.8])
    print(f"FoM of the exact Fisher matrix at (0.3, 0.8), without the prior: {fisher.fom():.0f}")


def field_level(out, count):
    """The field-level FoM of the first test mocks."""
    from scipy.stats import kstest

    theta, _, gamma = mocks("lognormal", TEST[0], count)
    runs = [
        cached(out / f"nuts_{row}.npz", functools.partial(nuts, row, gamma[row]))
        for row in range(count)
    ]
    each = {name: np.array([run[name] for run in runs]) for name in runs[0] if name != "samples"}
    pooled, ess = [run["samples"].reshape(-1, 2) for run in runs], each["ess"].min(1)
    fom = np.array([jl.figure_of_merit(samples) for samples in pooled])
    print(
        f"\nNUTS on {count} lognormal mocks, {np.sum(each['attempts'] > 1)} of them run again: "
        f"R-hat <= {each['r_hat'].max():.3f}, ESS >= {ess.min():.0f} (median {np.median(ess):.0f})"
        f", {each['divergences'].sum()} divergences\nMedians, with warm-up: "
        f"{np.median(each['seconds']):.0f} CPU-s a mock, {np.median(each['gradients'] / ess):.0f} "
        f"gradients an effective draw\nFoM: median {np.median(fom):.0f}, least {fom.min():.0f}"
    )
    ranks = np.array([jl.pit(*map(with_s8, pair)) for pair in zip(theta, pooled, strict=True)])
    for name, column in zip([*PRIORS, "S8"], ranks.T, strict=True):
        inside, p = np.sum(abs(column - 0.5) < 0.34), kstest(column, "uniform").pvalue
        print(f"{name}: {inside} truths in the 68% interval; uniform ranks have p = {p:.2f}")
    return fom


def with_s8(theta):
    return np.stack([*theta.T, jl.Cosmology(*theta.T).S8], -1)


def lognormal(out, fom):
    comparison = compared(out, "lognormal", dict.fromkeys(NAMES, npe))
    for name, (run,) in comparison.calibrations.items():
        logs = np.log(run.fom[: len(fom)] / fom)
        share, error = np.exp(logs.mean()), logs.std(ddof=1) / len(logs) ** 0.5
        print(f"{name}: FoM over the field's, geometric mean {share:.3f} +- {share * error:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("ceiling"))
    parser.add_argument("--mocks", type=int, default=40, help="how many get NUTS")
    parser.add_argument("--only", choices=["gaussian", "nuts", "lognormal"])
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    prior_fom = 1 / np.sqrt(np.prod([each.variance for each in PRIOR]))
    print(f"{MASK.mean():.1%} of {PATCH.shape} pixels seen; the prior's FoM is {prior_fom:.0f}")
    if options.only in (None, "gaussian"):
        gaussian(options.out)
    if options.only != "gaussian":
        fom = field_level(options.out, options.mocks)
        if options.only != "nuts":
            lognormal(options.out, fom)


if __name__ == "__main__":
    main()
