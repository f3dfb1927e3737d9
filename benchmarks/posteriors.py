"""Posteriors against sbi's, at equal quality: the training of NPE and the sampling of NLE.

sbi trains with its defaults, and nothing is scaled up from a smaller run. For these three
parameters its fastest sampler is importance sampling from the prior, whose weighted points are
taken as they are. With the argument `slice`, its default sampler is timed instead.
"""

import sys
import time
from dataclasses import replace

import jax
import numpy as np
import numpyro.distributions as dist

from benchmarks import sbibm
from benchmarks.harness import Rival, Row, optional, report, take_turns, timed
from benchmarks.reference import likelihoods as survey
from jaxlens.inference import fit_nle, quasi_random_design

KEY = jax.random.key(0)
PRIOR = dist.Uniform(survey.LOW, survey.HIGH)
#: C2ST is the mean over this many observations, each tested on 4,000 points: good to 0.004.
SCORED = 4
SIMULATIONS, OBSERVATIONS, SAMPLES = 4000, 200, 1000
#: sbi's flow costs no less for each point in larger batches.
SBI_BATCH = 8192


def npe_training(sbi):
    """Both train until they stop by themselves. Call this first, while nothing is compiled."""
    rng = np.random.default_rng(1)
    observed = sbibm.two_moons(rng, SCORED)[1]
    exact = [sbibm.sample_exact_two_moons(rng, x, 10_000) for x in observed]

    def measure(run):
        result = run("two_moons", observed=observed)
        scores = [sbibm.c2st(*pair, folds=1) for pair in zip(exact, result["samples"], strict=True)]
        return result["seconds"][0], np.mean(scores)

    (seconds, score), rivals = measure(sbibm.run_jaxlens), {}
    print(f"jaxlens reaches a C2ST of {score:.3f}; 0.5 is perfect")
    if sbi:
        their_seconds, theirs = measure(sbibm.run_sbi)
        if score > theirs:
            raise RuntimeError(f"the times do not compare: sbi's C2ST, {theirs:.3f}, is better")
        rivals[f"sbi (C2ST {theirs:.3f}, ours {score:.3f})"] = Rival(their_seconds)
    title = "NPE training with compilation, two moons, 10,000 simulations"
    report(Row(title, seconds, seconds, rivals=rivals, targets={"sbi": 8}))


def effective(weights):
    """Kish's effective number of distinct points. A point drawn twice has a weight of two."""
    return weights.sum() ** 2 / (weights**2).sum()


def as_weighted(samples):
    return np.unique(samples, axis=0, return_counts=True)


def survey_mocks():
    """Parameters and data to train on, and observations."""
    rng = np.random.default_rng(0)
    theta = rng.uniform(survey.LOW, survey.HIGH, (SIMULATIONS + OBSERVATIONS, 3))
    x = survey.simulate(rng, theta)
    return map(np.float32, (theta[:SIMULATIONS], x[:SIMULATIONS], x[SIMULATIONS:]))


def sbi_likelihood(theta, x):
    import torch
    from sbi.inference import NLE
    from sbi.utils import BoxUniform

    torch.manual_seed(0)
    prior = BoxUniform(torch.tensor(survey.LOW), torch.tensor(survey.HIGH))
    return sbibm.train_sbi(NLE, prior, theta, x)


def sbi_weighted(posterior, x, wanted):
    """Points and weights, drawn until they have the `wanted` effective number."""
    import torch

    parts, size = [], SBI_BATCH
    while True:
        with torch.no_grad():
            parts.append(posterior.sample((size,), torch.from_numpy(x), method="importance"))
        points, logs = (torch.cat(column).numpy() for column in zip(*parts, strict=True))
        # A point that is rounded onto the prior's upper edge gets NaN.
        weights = np.nan_to_num(np.exp(logs - np.nanmax(logs), dtype=float))
        if (shortfall := wanted / effective(weights) - 1) <= 0:
            return points, weights
        size = min(int(shortfall * len(points)) + 256, SBI_BATCH)


def describe(name, posteriors, observed):
    """Print how weighted points compare with the exact posteriors."""
    mean, width = survey.exact_moments(quasi_random_design(KEY, PRIOR, 2**14), observed)
    means = np.array([np.average(points, 0, weights) for points, weights in posteriors])
    variances = [np.diag(np.cov(points.T, aweights=weights)) for points, weights in posteriors]
    error = np.sqrt(np.mean(((means - mean) / width) ** 2))
    print(
        f"  {name}: {np.mean([effective(weights) for _, weights in posteriors]):.0f} effective "
        f"samples; means off by {error:.3f} sigma rms; "
        f"widths {np.mean(np.sqrt(variances) / width):.3f} of the exact ones"
    )


def nle_sampling(sbi):
    """Training is not counted. sbi matches our effective samples for each observation."""
    theta, x, observed = survey_mocks()
    fit = fit_nle(KEY, theta, x, PRIOR)

    def ours():
        # A copy has not seen these observations, so it must adapt to each afresh.
        return replace(fit).sample(KEY, observed, SAMPLES)

    samples, first_s = timed(ours)
    drawn, rivals = {"jaxlens": list(map(as_weighted, np.asarray(samples)))}, {}
    seconds = take_turns({"jaxlens": ours}, 3, 10)["jaxlens"]
    if sbi:
        posterior = sbi_likelihood(theta, x).build_posterior(sample_with="importance")
        wanted = [effective(weights) for _, weights in drawn["jaxlens"]]

        def theirs():
            drawn["sbi"] = [
                sbi_weighted(posterior, *pair) for pair in zip(observed, wanted, strict=True)
            ]

        rivals["sbi, importance sampling"] = Rival(take_turns({"sbi": theirs}, 1, 0)["sbi"])
    title = f"NLE posteriors of 3 parameters, {OBSERVATIONS} observations, {SAMPLES:,} samples"
    report(Row(title, seconds, first_s, rivals=rivals, targets={"sbi": 10}))
    for name, posteriors in drawn.items():
        describe(name, posteriors, observed)


def slice_sampling(draws=100):
    """One vectorised chain for each observation, with no warm-up beyond the sampler's tuning."""
    import torch
    from numpyro.diagnostics import effective_sample_size

    theta, x, observed = survey_mocks()
    posterior, start = sbi_likelihood(theta, x).build_posterior(), time.perf_counter()
    options = {"num_chains": 1, "thin": 1, "warmup_steps": 0, "init_strategy": "proposal"}
    chains = posterior.sample_batched((draws,), torch.from_numpy(observed), **options).numpy()
    seconds, size = time.perf_counter() - start, np.median(effective_sample_size(chains[None]))
    print(f"sbi's slice sampler, {len(observed)} observations: {seconds:.0f} s")
    print(f"  {size:.0f} effective samples of each, by autocorrelation")


def main():
    jax.config.update("jax_enable_compilation_cache", False)
    sbi = optional("sbi")
    if optional("sklearn"):
        npe_training(sbi)
    nle_sampling(sbi)


if __name__ == "__main__":
    {"slice": slice_sampling}[sys.argv[1]]() if sys.argv[1:] else main()
