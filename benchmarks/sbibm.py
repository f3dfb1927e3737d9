"""C2ST and time of `fit_npe`, of `fit_nle` and of sbi's spline flow, on three sbibm tasks.

The tasks are those of "Benchmarking Simulation-Based Inference", arXiv:2101.04653.
JAXLENS_TEST_DATA names the folder that holds `sbibm/`. sbi takes minutes for each
task, so `--cache DIR` keeps its samples between runs. `--exact` instead tests the sampler
of `fit_nle` on SLCP's exact likelihood, for every observation in that folder.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import optional
from benchmarks.reference import likelihoods

SIMULATIONS = 10_000
OBSERVATIONS = (1, 2)


def gaussian_linear(rng, n):
    theta = rng.normal(0, 0.1**0.5, (n, 10))
    return theta, rng.normal(theta, 0.1**0.5)


def slcp(rng, n):
    theta = rng.uniform(-3, 3, (n, 5))
    mean_a, mean_b, root_a, root_b, slope = theta.T[:, :, None]
    u, v = rng.normal(size=(2, n, 4))
    a = mean_a + root_a**2 * u
    b = mean_b + root_b**2 * (np.tanh(slope) * u + v / np.cosh(slope))
    return theta, np.stack([a, b], axis=-1).reshape(n, 8)


def _arc(rng, n):
    return rng.normal(0.1, 0.01, n) * np.exp(1j * rng.uniform(-np.pi / 2, np.pi / 2, n))


def two_moons(rng, n):
    theta = rng.uniform(-1, 1, (n, 2))
    shift = (-abs(theta[:, 0] + theta[:, 1]) + 1j * (theta[:, 1] - theta[:, 0])) / 2**0.5
    x = 0.25 + _arc(rng, n) + shift
    return theta, np.stack([x.real, x.imag], axis=-1)


def sample_exact_two_moons(rng, x, n):
    """Undo the simulator for fresh noise, and keep what the prior allows."""
    kept = np.empty((0, 2))
    while len(kept) < n:
        shift = complex(*x) - 0.25 - _arc(rng, n)
        total, difference = rng.choice([-1, 1], n) * shift.real, shift.imag
        theta = np.column_stack([total - difference, total + difference]) / 2**0.5
        kept = np.vstack([kept, theta[(shift.real <= 0) & (abs(theta).max(axis=1) <= 1)]])
    return kept[:n]


# The simulator, and the name and arguments of the prior of each parameter.
TASKS = {
    "two_moons": (two_moons, "Uniform", (-1.0, 1.0)),
    "gaussian_linear": (gaussian_linear, "Normal", (0.0, 0.1**0.5)),
    "slcp": (slcp, "Uniform", (-3.0, 3.0)),
}


def read(task, name, numbers=OBSERVATIONS):
    """One table for each observation."""
    folder = Path(os.environ["JAXLENS_TEST_DATA"]) / "sbibm" / task
    files = [folder / f"num_observation_{number}" / name for number in numbers]
    return np.stack([np.loadtxt(file, delimiter=",", skiprows=1) for file in files])


def simulate(task):
    return [a.astype(np.float32) for a in TASKS[task][0](np.random.default_rng(0), SIMULATIONS)]


def run_jaxlens(task, method="fit_npe", observed=None):
    import jax
    import numpyro.distributions as dist

    from jaxlens import inference

    theta, x = simulate(task)
    _, family, arguments = TASKS[task]
    prior = getattr(dist, family)(*(np.full(theta.shape[1], a) for a in arguments))
    start = time.perf_counter(), time.process_time()
    posterior = getattr(inference, method)(jax.random.key(0), theta, x, prior)
    seconds = time.perf_counter() - start[0], time.process_time() - start[1]
    observed = read(task, "observation.csv") if observed is None else observed
    samples = posterior.sample(jax.random.key(1), observed, 10_000)
    return {"samples": np.asarray(samples), "seconds": seconds}


def sample_exact_slcp(x, chunks):
    """The evidence, and `chunks` times 512 samples, for the exact likelihood."""
    import jax
    import numpyro.distributions as dist

    from jaxlens.inference import Prior, importance

    def target(theta):
        return np.float32(likelihoods.slcp_log_likelihood(theta, x) - 5 * np.log(6))

    prior = Prior.from_numpyro(dist.Uniform(np.full(5, -3.0), 3.0))
    nodes = importance.standard_nodes(5, np.dtype("float32"))
    found = importance.integrate(target, prior, nodes, traced=False)
    arguments = target, prior, found.proposal, importance.CHUNK, False
    draws = [importance.resample(jax.random.key(0), k, *arguments)[0] for k in range(chunks)]
    return found, np.concatenate(draws)


def mode_shares(samples):
    """By symmetry, each of SLCP's four modes holds a quarter."""
    return np.bincount((samples[:, 2:4] > 0) @ [2, 1], minlength=4) / len(samples)


def exact_slcp(folds):
    folders = Path(os.environ["JAXLENS_TEST_DATA"]).glob("sbibm/slcp/num_observation_*")
    numbers = sorted(int(folder.name.rpartition("_")[2]) for folder in folders)
    files = "observation.csv", "reference_posterior_samples.csv.bz2"
    print("slcp, exact likelihood, 10,000 samples (the first row includes compilation)")
    for number, x, exact in zip(numbers, *(read("slcp", f, numbers) for f in files), strict=True):
        start = time.process_time()
        found, samples = sample_exact_slcp(x, 20)
        seconds, error = time.process_time() - start, -likelihoods.slcp_log_evidence(x)
        print(
            f"  {number:<3}C2ST {c2st(exact, samples[: len(exact)], folds):.3f}   "
            f"modes {mode_shares(samples).round(3)}   log evidence off by "
            f"{error + found.log_value:+.3f}   {seconds:.1f} s of CPU",
            flush=True,
        )


def train_sbi(method, prior, theta, x, **options):
    """A trainer that has run with its defaults, and leaves no logs behind."""
    import torch
    from sbi.utils.tracking import TensorBoardTracker
    from torch.utils.tensorboard import SummaryWriter

    with tempfile.TemporaryDirectory() as logs, SummaryWriter(logs) as writer:
        tracker = TensorBoardTracker(writer)
        trainer = method(prior, tracker=tracker, show_progress_bars=False, **options)
        trainer.append_simulations(torch.from_numpy(theta), torch.from_numpy(x)).train()
    return trainer


def run_sbi(task, observed=None):
    import torch
    from sbi.inference import NPE
    from sbi.neural_nets import posterior_nn

    torch.manual_seed(0)
    theta, x = simulate(task)
    _, family, arguments = TASKS[task]
    marginals = getattr(torch.distributions, family)(
        *(torch.full((theta.shape[1],), a) for a in arguments), validate_args=False
    )
    prior = torch.distributions.Independent(marginals, 1)
    start = time.perf_counter(), time.process_time()
    trainer = train_sbi(NPE, prior, theta, x, density_estimator=posterior_nn("nsf"))
    seconds = time.perf_counter() - start[0], time.process_time() - start[1]
    posterior = trainer.build_posterior()
    samples = [
        posterior.sample((10_000,), torch.tensor(row).float(), show_progress_bars=False)
        for row in (read(task, "observation.csv") if observed is None else observed)
    ]
    return {"samples": np.stack(samples), "seconds": seconds}


def cached_sbi(task, cache):
    if cache is None:
        return run_sbi(task)
    file = cache / f"sbi_{task}.npz"
    if not file.exists():
        np.savez(file, **run_sbi(task))
    return np.load(file)


def c2st(reference, samples, folds=5):
    """The paper's test: five-fold accuracy of two ReLU layers of 10 units per dimension."""
    from sklearn.model_selection import KFold, cross_val_score
    from sklearn.neural_network import MLPClassifier

    points = (np.concatenate([reference, samples]) - reference.mean(0)) / reference.std(0)
    labels = np.arange(len(points)) >= len(reference)
    classifier = MLPClassifier((10 * points.shape[1],) * 2, max_iter=10_000, random_state=1)
    splits = list(KFold(5, shuffle=True, random_state=1).split(points))[:folds]
    return cross_val_score(classifier, points.astype(np.float32), labels, cv=splits).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--folds", type=int, default=5, help="how many of the five to evaluate")
    parser.add_argument("--exact", action="store_true")
    options = parser.parse_args()
    if optional("sklearn") is None:
        return
    if options.exact:
        exact_slcp(options.folds)
        return
    for task in options.tasks:
        runs = {method: run_jaxlens(task, method) for method in ("fit_npe", "fit_nle")}
        if optional("sbi"):
            runs["sbi nsf"] = cached_sbi(task, options.cache)
        references = read(task, "reference_posterior_samples.csv.bz2")
        print(task)
        for name, run in runs.items():
            scores = " ".join(
                f"{c2st(*pair, options.folds):.3f}"
                for pair in zip(references, run["samples"], strict=True)
            )
            wall, cpu = run["seconds"]
            print(f"  {name:<10}C2ST {scores}   fit {wall:.1f} s ({cpu:.1f} s of CPU)", flush=True)


if __name__ == "__main__":
    main()
