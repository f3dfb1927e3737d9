"""From mocks to calibrated posteriors, for two-point statistics, moments and two networks."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from jaxlens import plot
from jaxlens.analyses import report
from jaxlens.analyses.csst import figures
from jaxlens.analyses.csst.config import Config
from jaxlens.analyses.csst.mocks import Mocks
from jaxlens.analyses.csst.networks import train_hybrid, train_transformer
from jaxlens.analyses.csst.observer import FIXED, LEARNT, Observation
from jaxlens.analyses.csst.sizes import SIZES, Size
from jaxlens.analyses.csst.skies import OBSERVED_GROUP, LognormalSkies, RunSkies, Set, observing
from jaxlens.analyses.job import Job, apply_stages, read_inputs
from jaxlens.analyses.s8 import InS8, to_s8
from jaxlens.analyses.trained import save_trained
from jaxlens.io import Shells
from jaxlens.networks import HybridCompressor, ShearTransformer
from jaxlens.networks.data import number_simulations
from jaxlens.validation import Comparison, LearntSummary, assess_typicality, compare_summaries

NAMES = ["Omega_m", "S8"]
SAMPLES = 40_000

#: The variables of the flows and of the hybrid compressor.
_FITTED = ["Omega_m", "sigma8"]
#: Mock skies, each of as many groups as an N-body one, among which that is ranked.
_SKIES = 200
_OMITTED = (
    "This analysis models no intrinsic alignments, shear bias or errors of n(z), and does not test "
    "for baryons. Its errors leave them out."
)


def run_csst(
    key: Array,
    out: str | Path,
    size: Size = SIZES["quick"],
    shells: Shells | None = None,
    *,
    config: Any = None,
    runs: str | Path | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Run the analysis of *The Shear-to-Cosmology Paradigm I* (arXiv:2511.22851).

    If it is killed, the same call resumes it.

    Args:
        key: Decides every mock and every training.
        out: A new or empty folder for the figures, the models and `results.json`.
        size: One of `SIZES`, or your own.
        shells: An N-body lightcone to observe, in place of a mock of the paper's
            test cosmology. Its cosmology sets its ray tracing and the truth, and
            never the training.
        config: A TOML file that describes the survey, or its tables as a dict.
        runs: A folder of N-body runs to train and test on, in place of lognormal skies.
        progress: Whether to show progress bars.

    Returns:
        The contents of `results.json`.
    """
    config, keys = Config.read(config), jax.random.split(key, 10)
    size, suite = read_inputs(key, config, size, runs, shells, config.priors.given())
    size = size if suite is None else dataclasses.replace(size, keep_maps=True)
    mocks = Mocks(size, shells, config, suite)
    skies = RunSkies(mocks, size, suite) if suite else LognormalSkies(mocks, size, config.limits())
    survey: dict[str, Any] = {
        "density": mocks.survey.density_arcmin2,
        "sigma_e": mocks.survey.sigma_e,
    }
    survey |= {"bins": mocks.survey.bins, "seen": mocks.seen, "variance": mocks.variance}
    arrays = survey | vars(mocks.survey.nz)
    job = Job(out, "csst", key, size, config, arrays, suite or shells, progress)
    if job.finished:
        return job.finish()

    gamma, truth = _sky(keys[0], skies, shells)
    summarise, reused = _train_networks(keys[2:4], skies, job)
    made, count = skies.for_posteriors(job, keys[4:6], summarise)
    test = alike = jax.tree.map(lambda values: values[-count:], made)
    if shells is not None and isinstance(skies, LognormalSkies):
        parameters = made.parameters[:_SKIES].repeat(len(gamma), axis=0)
        alike = skies.summarised(job, "typicality", keys[7], parameters, summarise)
    if not job.leads:
        return job.finish()

    group, noise_keys = OBSERVED_GROUP * (shells is not None), jax.random.split(keys[1], len(gamma))
    figures.save_maps(job, noise_keys[group], mocks, gamma[group])
    observed = apply_stages([observing(mocks), summarise], (noise_keys, gamma))
    comparison = _compare(keys[6], skies.prior, reused, made, count, job)
    labels, samples, summaries = number_simulations(None, alike.parameters[:, :2]), {}, {}
    for name, (fitted,) in comparison.posteriors.items():
        job.save(f"posterior_{name}", fitted, _FITTED)
        groups, drawn = _describe_groups(keys[8], InS8(fitted), observed[name], truth)
        typical = assess_typicality(keys[9], observed[name], alike.x[name], groups=labels)
        summaries[name] = groups[group] | report.describe_typicality(typical.p_value, labels)
        summaries[name] |= {} if shells is None else {"groups": groups}
        samples[name] = drawn[group]
    job.figure("corner", plot.corner(samples, NAMES, truth))
    held_out = {name: runs[0] for name, runs in comparison.calibrations.items()}
    figures.save_validation(job, NAMES, to_s8(test.parameters[:, :2]), test.x, held_out)

    real = config.catalogue is not None
    if config.catalogue is not None:
        noisy, _ = jax.jit(Mocks.noisy)(mocks, noise_keys[0], gamma[0])
        arrays = survey | {"modes": mocks.observer.modes.weights, "probe": noisy}
        probe, tests = ({n: x[n] for n in summaries} for x in (observed, test.x))
        probe = {name: x[0] for name, x in probe.items()}
        save_trained(job, config.catalogue.columns(), mocks.survey.nz, arrays, probe, tests, labels)
    prior = report.describe_posterior(to_s8(made.parameters[:, :2]))
    results = {
        "parameters": NAMES,
        "truth": truth.tolist(),
        **report.describe_summaries(summaries, comparison, [_OMITTED] * real, real and not suite),
        "prior": prior | {"log_prior": comparison["xi"].log_prior},
        "held_out": count,
    }
    if shells is not None:
        depth = float(mocks.z_edges[-1])
        results |= {"observed_group": group, "band_limit": mocks.band_limit, "z_max": depth}
    if suite is not None:
        results["runs"] = suite.describe(float(mocks.z_edges[mocks.near]), mocks.band_limit)
    return job.finish(results)


def _train_networks(keys: Array, skies: LognormalSkies | RunSkies, job: Job) -> tuple[Any, Set]:
    """The function that gives an observation's summaries, and the Transformer's kept mocks."""
    mocks, (first, second) = skies.mocks, (jax.random.split(key, 3) for key in keys)
    maps, training, signal = skies.for_networks(job, first, second)
    size = dataclasses.replace(skies.size, training=training)

    def transformer() -> ShearTransformer:
        rows, options = (maps.parameters, maps.x["maps"]), job.training("Transformer", shared=True)
        network, history = train_transformer(first[2], mocks, size, *rows, **options)
        job.figure("loss_transformer", plot.losses({"Transformer": history}))
        return network

    def hybrid() -> HybridCompressor:
        rows, options = (signal.parameters, signal.x["signal"]), job.training("hybrid", shared=True)
        network, histories = train_hybrid(second[2], mocks, size, *rows, **options)
        job.figure("loss_hybrid", plot.losses({f"hybrid, {n}": h for n, h in histories.items()}))
        return network

    networks = {
        "transformer": job.compressor("transformer", ShearTransformer, transformer, NAMES),
        "hybrid": job.compressor("hybrid", HybridCompressor, hybrid, _FITTED),
    }
    fixed = {name: maps.x[name][:] for name in FIXED}
    kept = Set(maps.parameters[: len(fixed["xi"])], fixed)
    return Partial(Observation.summarise, **networks), kept


def _compare(key: Array, prior: Any, reused: Set, made: Set, test: int, job: Job) -> Comparison:
    """Fit and score a posterior for each summary, holding out the last `test` mocks."""
    # The fixed summaries may also learn from the mocks that trained the Transformer.
    theta = np.concatenate([reused.parameters, made.parameters])[:, :2]
    rows: dict[str, Any] = {name: np.concatenate([reused.x[name], made.x[name]]) for name in FIXED}
    rows |= {n: LearntSummary(made.x[n], np.arange(len(reused.parameters))) for n in LEARNT}
    options: Any = job.training("posteriors") | {"progress": job.progress}
    held_out = np.arange(len(theta))[-test:]
    return compare_summaries(
        key, theta, rows, prior, held_out=held_out, seeds=1, baseline="xi", view=InS8, **options
    )


def _describe_groups(key: Array, posterior: InS8, x: np.ndarray, truth: Array) -> tuple[list, Any]:
    """The posterior of each sky group, and its samples."""
    drawn, density = map(np.asarray, posterior.sample_with_log_prob(key, x, SAMPLES))
    credibility = np.mean(density > np.asarray(posterior.log_prob(truth, x))[:, None], axis=1)
    return list(map(report.describe_posterior, drawn, credibility)), drawn


def _sky(key: Array, skies: LognormalSkies | RunSkies, shells: Shells | None) -> tuple[Any, Array]:
    """The noise-free shear of each sky group to observe, and the true Omega_m and S8."""
    if shells is None:
        gamma, parameters = skies.fiducial(key)
        return gamma[None], to_s8(parameters[:2])
    truth = to_s8([shells.cosmology.Omega_m, shells.cosmology.sigma8])
    return skies.mocks.shear_of_shells(key, shells), truth
