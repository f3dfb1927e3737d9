"""From mocks to validated posteriors, for Cl alone and with peaks, moments or a CNN."""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from jaxlens import plot
from jaxlens.analyses import report
from jaxlens.analyses.des.config import Config
from jaxlens.analyses.des.design import Design
from jaxlens.analyses.des.mocks import Mocks
from jaxlens.analyses.des.posteriors import (
    COMBINATIONS,
    Fitted,
    Set,
    combine,
    design_densities,
    fit_combination,
)
from jaxlens.analyses.des.sets import PARTS, Skies, compress, fit_compressor, measure
from jaxlens.analyses.des.sizes import SIZES, Size
from jaxlens.analyses.des.summaries import Summaries
from jaxlens.analyses.job import Job, apply_stages, read_inputs
from jaxlens.analyses.trained import save_trained
from jaxlens.io import Shells
from jaxlens.networks import Compressor
from jaxlens.validation import compare_calibrations

_RANGE_SKIES = 3
_UNTESTED = (
    "The effect of baryons was not tested, as the runs have no other variant of their shells."
)


def run_des(
    key: Array,
    out: str | Path,
    size: Size = SIZES["quick"],
    shells: Shells | None = None,
    *,
    config: Any = None,
    runs: str | Path | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Run the DES Year 3 simulation-based analysis (arXiv:2403.02314) on a simulated sky.

    If it is killed, the same call resumes it.

    Args:
        key: Decides every mock and every training.
        out: A new or empty folder for the figures, the models and the reports.
        size: One of `SIZES`, or your own.
        shells: An N-body lightcone to observe, in place of a mock of `FIDUCIAL`. Its
            cosmology sets its ray tracing and the truth, and never the training.
        config: A TOML file that describes the survey, or its tables as a dict.
        runs: A folder of N-body runs to train and test on, in place of lognormal skies.
        progress: Whether to show progress bars.

    Returns:
        The contents of `results.json`.
    """
    config, keys = Config.read(config), jax.random.split(key, 8)
    size, suite = read_inputs(key, config, size, runs, shells)
    mocks = Mocks(size, shells, config, suite)
    skies = Skies(mocks, size, config.distributions(mocks.plan.bins, suite), suite)
    densities, contaminations = design_densities(skies), _contaminations(skies, config)
    survey = {"share": mocks.share, "noise": mocks.plan.variance, **vars(mocks.plan.nz)}
    job = Job(out, "des", key, size, config, survey, suite or shells, progress)
    if job.finished:
        return job.finish()

    truth, gamma = _observation(keys[0], skies, shells)
    typical = skies.draw(keys[1], skies.fiducial(_RANGE_SKIES))
    summaries = Summaries.fit(keys[2], mocks, size, typical, config.catalogue is not None)
    compressors = _train_compressors(keys[3], skies, summaries, job)
    then = Partial(measure, summaries), Partial(compress, compressors)

    def make(name: str, key: Array, design: Design, **options: Any) -> Set:
        made = skies.produce(job, name, key, design, then=then, **options)
        return Set(design, combine({part: made[part].merged()[:] for part in PARTS}))

    def fresh(part: str, key: Array, *counts: int) -> Set:
        design_key, mocks_key = jax.random.split(key)
        return make(part, mocks_key, skies.design(design_key, part, *counts))

    # One key for all, so that only the contamination differs.
    sets = {name: make(name, keys[4], **options) for name, options in contaminations.items()}
    sets["posteriors"] = fresh("posteriors", keys[5], size.likelihood_skies, size.likelihood_draws)
    sets["tests"] = fresh("tests", keys[6], size.test_skies)
    if not job.leads:
        return job.finish()

    observed = apply_stages(then, np.asarray(gamma)[None, None])
    sets["observed"] = Set(truth, combine({part: x[0] for part, x in observed.items()}))
    fits = {n: fit_combination(keys[7], n, sets, skies, densities, job) for n in COMBINATIONS}
    if config.catalogue is not None:
        arrays = summaries.describe() | {"probe": gamma[0]}
        arrays["band_limit"] = summaries.band_limit
        probe = {name: x[0] for name, x in sets["observed"].x.items()}
        tests, layout = sets["tests"], config.catalogue.columns()
        save_trained(job, layout, mocks.nz, arrays, probe, tests.x, tests.design.groups)
    return job.finish(_report(job, skies, summaries, sets, fits))


def _contaminations(skies: Skies, config: Config) -> dict[str, dict[str, Any]]:
    """The options of the sets that test for systematic errors."""
    design, variant = skies.fiducial(skies.size.fiducial_skies), config.runs.test_variant
    sets: dict[str, dict[str, Any]] = {"baseline": {"design": design}}
    for bias in (0.5, 1.5):
        sets[f"source bias {bias}"] = {"design": design.replace(source_bias=bias)}
    if skies.suite is None or design.runs is None:
        sets["baryons"] = {"design": design, "power": skies.mocks.baryonified_power(design.row(0))}
    elif variant := skies.suite.other_variant(
        int(design.runs[0]), variant, skies.mocks.sphere.nside
    ):
        sets["baryons"] = {"design": design, "variant": variant}
    return sets


def _observation(key: Array, skies: Skies, shells: Shells | None) -> tuple[Design, Any]:
    """The parameters and the footprints of one sky, of which the first is the observation."""
    mocks, truth = skies.mocks, skies.fiducial(1)
    if shells is None:
        return truth, skies.draw(key, truth)
    sky_key, noise_key = jax.random.split(key)
    gamma = mocks.observe(
        noise_key, mocks.sky_of_shells(sky_key, truth.row(0), shells), truth.row(0)
    )
    return truth.replace(**{n: getattr(shells.cosmology, n) for n in skies.names}), gamma


def _train_compressors(
    key: Array, skies: Skies, summaries: Summaries, job: Job
) -> dict[str, Compressor]:
    """Fit a compressor to each summary, on skies that serve nothing else."""
    keys, size, then = jax.random.split(key, 3), skies.size, [Partial(measure, summaries)]
    design = skies.design(keys[0], "compressors", size.compressor_skies, size.compressor_draws)
    x = skies.produce(job, "compressors", keys[1], design, then=then)

    def fit(name: str) -> Compressor:
        rows = design.table(skies.targets), design.groups, x[name].merged()
        training = job.training(f"compressor of {name}", shared=name == "cnn")
        return fit_compressor(keys[2], name, *rows, summaries.faces.sky_fraction, size, **training)

    return {
        name: job.compressor(
            f"compressor_{name}", Compressor, functools.partial(fit, name), skies.targets
        )
        for name in PARTS
    }


def _report(
    job: Job, skies: Skies, summaries: Summaries, sets: dict[str, Set], fits: dict[str, Fitted]
) -> dict[str, Any]:
    """Draw the figures, write the tests, and gather the results."""
    mocks, names, truth = skies.mocks, skies.names, sets["observed"].design
    entries, reports, chains, amplitudes = (
        dict(zip(fits, column, strict=True)) for column in zip(*fits.values(), strict=True)
    )
    theta, A_IA = truth.table(names)[0], truth.table(("A_IA",))[0]
    job.figure("corner", plot.corner(chains, names, theta))
    job.figure("alignments", plot.marginals(amplitudes, ["A_IA"], A_IA))
    job.figure("tarp", plot.coverage({name: r.tarp for name, r in reports.items()}))
    job.text("validation.txt", "\n\n".join(f"== {name} ==\n{r}" for name, r in reports.items()))
    calibrations = {name: r.calibration for name, r in reports.items()}
    comparison = compare_calibrations(calibrations, sets["tests"].design.groups, baseline="cl")
    prior = report.describe_posterior(sets["posteriors"].design.table(names))
    caveats, real = [_UNTESTED] * ("baryons" not in sets), summaries.of_catalogue
    results = {
        "parameters": list(names),
        "truth": theta.tolist(),
        "true_A_IA": A_IA.item(),
        **report.describe_summaries(entries, comparison, caveats, real and skies.suite is None),
        "prior": prior | {"log_prior": comparison["cl"].log_prior},
        "limits": {n: [skies.priors[n].low, skies.priors[n].high] for n in skies.targets},
        "held_out": len(sets["tests"].design.groups),
        "area_deg2": float(np.mean(mocks.share)) * 360**2 / np.pi,
        "footprint_overlap": float(np.max(mocks.plan.footprints.overlap)),
        "nside": mocks.sphere.nside,
        "band_limit": summaries.band_limit,
        "z_max": float(mocks.z_edges[-1]),
    }
    if skies.suite is not None:
        reach = float(mocks.z_edges[mocks.near]), results["band_limit"]
        results["runs"] = skies.suite.describe(*reach)
    return results
