"""Neural likelihoods: their densities against NumPy, their bias, and their samplers against sbi.

JAXLENS_TEST_DATA names the folder that holds `gower_street/`. sbi is slow, so the samplers
are compared only with `--sbi`, which skips the rest. sbi's chains advance together, so its cost
for each observation would fall in a larger batch.
"""

import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist

from benchmarks.harness import compare, optional
from benchmarks.reference import likelihoods as reference
from jaxlens import storage
from jaxlens.inference import ExtrapolationWarning, calibrate, fit_nle, quasi_random_design
from jaxlens.networks import initialise
from jaxlens.networks.flows import MaskedAutoregressiveFlow
from jaxlens.networks.mixture import MixtureDensity

KEY = jax.random.key(0)
DRAWS, HELD_OUT = 5, 1000
OBSERVATIONS, CHAINS, SAMPLES = 4, 20, 500


def clocked(label, call):
    """Print the seconds of one call; return its result and those seconds."""
    start = np.array([time.perf_counter(), time.process_time()])
    result = jax.block_until_ready(call())
    seconds = np.array([time.perf_counter(), time.process_time()]) - start
    print(f"{label}: {seconds[0]:.3g} s ({seconds[1]:.3g} s of CPU)", flush=True)
    return result, seconds


def density(kind, plain):
    rng = np.random.default_rng(0)
    model = initialise(KEY, kind, dimensions=6, conditions=3)
    active = model.active[...]
    model = jax.tree.map(lambda w: w + np.float32(rng.normal(0, 0.02, w.shape)), model)
    model.active[...] = active
    weights = storage.module_arrays(model)
    rows = [np.float32(rng.normal(size=(512, n))) for n in (6, 3)]
    rivals = {"NumPy": lambda: np.array([plain(weights, *row) for row in zip(*rows, strict=True)])}
    compare(f"{kind.__name__}, 512 rows", lambda: model.log_prob(*rows), rivals, rounds=3)


def effective_cost(label, sample):
    """Seconds and CPU seconds for 1,000 effective samples of one observation."""
    from numpyro.diagnostics import effective_sample_size

    drawn, seconds = clocked(f"{label}, {OBSERVATIONS} observations of {SAMPLES} samples", sample)
    chains = np.asarray(drawn, float).reshape(OBSERVATIONS, CHAINS, -1, 3)
    effective = min(np.mean([effective_sample_size(each) for each in chains]), SAMPLES)
    cost = 1000 * seconds / (OBSERVATIONS * effective)
    print(f"  {effective:.0f} effective; 1,000 cost {cost[0]:.3g} s ({cost[1]:.3g} s of CPU)")
    return cost


def sbi_sampler(theta, x, observed):
    """One default MAF, briefly trained, and sbi's vectorised slice sampler.

    Its default start, which weighs 10,000 points for each of 20 chains, and its 200 steps of
    warm-up would take minutes. The shorter ones here favour it.
    """
    import torch
    from sbi.inference import NLE
    from sbi.utils import BoxUniform
    from sbi.utils.tracking import TensorBoardTracker
    from torch.utils.tensorboard import SummaryWriter

    theta, x, observed, low, high = (
        torch.tensor(a, dtype=torch.float32)
        for a in (theta, x, observed, reference.LOW, reference.HIGH)
    )
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as logs, SummaryWriter(logs) as writer:
        tracker = TensorBoardTracker(writer)
        trainer = NLE(BoxUniform(low, high), tracker=tracker, show_progress_bars=False)
        trainer.append_simulations(theta, x).train(max_num_epochs=10)
    posterior = trainer.build_posterior()
    chains = {"num_chains": CHAINS, "thin": 1, "warmup_steps": 10, "init_strategy": "proposal"}

    def sample():
        drawn = posterior.sample_batched((SAMPLES,), observed, show_progress_bars=False, **chains)
        return drawn.numpy().swapaxes(0, 1)

    return sample


def gower_street(folder):
    """The arguments of `fit_nle`, then held-out parameters and their data."""
    rng, prior = np.random.default_rng(0), dist.Uniform(reference.LOW, reference.HIGH)
    groups = np.repeat(np.arange(791), DRAWS)
    theta = reference.gower_street_design(folder)[groups]
    x = reference.simulate(rng, theta)
    truth = rng.uniform(reference.LOW, reference.HIGH, (HELD_OUT, 3))
    return theta, x, prior, groups, truth, reference.simulate(rng, truth)


def accuracy(theta, x, prior, groups, truth, held_out):
    nodes = quasi_random_design(KEY, prior, 2**14)
    for state in ("with compilation", "compiled"):
        fit, _ = clocked(
            f"fit_nle, {len(x)} rows, {state}", lambda: fit_nle(KEY, theta, x, prior, groups)
        )
        result, _ = clocked(
            f"  calibrate, {HELD_OUT} observations of 300 samples",
            lambda fit=fit: calibrate(KEY, fit, truth, held_out, 300),
        )
        chains, _ = clocked("  NUTS, 4 x 500", lambda fit=fit: fit.nuts(KEY, held_out[0], 500))
    print(f"  R-hat {chains.r_hat.max():.3f}, effective samples {chains.ess.min():.0f}")
    print(f"  68% and 95% regions cover {result.coverage([0.68, 0.95])}")
    mean, width = reference.exact_moments(nodes, held_out)
    offsets = (result.mean - mean) / width
    ratios = np.sqrt(np.diagonal(result.covariance, 0, 1, 2)) / width
    print(f"  (Omega_m, S8, w) against the exact posterior: bias {offsets.mean(0).round(3)} sigma,")
    print(f"  scatter {offsets.std(0).round(3)} sigma, ratio of widths {ratios.mean(0).round(3)}")


def samplers(theta, x, prior, groups, _, held_out):
    fit, observed = fit_nle(KEY, theta, x, prior, groups), held_out[:OBSERVATIONS]
    # Other observations compile the sampler, since a posterior remembers those it has seen.
    fit.sample(KEY, held_out[-OBSERVATIONS:], SAMPLES)
    ours = effective_cost("sample", lambda: fit.sample(KEY, observed, SAMPLES))
    if optional("sbi"):
        ratio = effective_cost("sbi", sbi_sampler(theta, x, observed)) / ours
        print(f"  at equal effective samples: {ratio[0]:.3g}x ({ratio[1]:.3g}x by CPU time)")


def main(against_sbi=False):
    if not against_sbi:
        density(MaskedAutoregressiveFlow, reference.maf_log_prob)
        density(MixtureDensity, reference.mdn_log_prob)
    if folder := os.environ.get("JAXLENS_TEST_DATA"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ExtrapolationWarning)
            (samplers if against_sbi else accuracy)(*gower_street(Path(folder)))
    else:
        print("  Gower Street design: skipped, JAXLENS_TEST_DATA is not set")


if __name__ == "__main__":
    main("--sbi" in sys.argv)
