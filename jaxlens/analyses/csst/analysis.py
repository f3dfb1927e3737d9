"""From mocks to calibrated posteriors, for two-point statistics, moments and two networks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxlens import plot
from jaxlens.analyses import report
from jaxlens.analyses.csst import figures
from jaxlens.analyses.csst.mocks import FIDUCIAL, Mocks, Observation
from jaxlens.analyses.csst.sets import (
    draw_parameters,
    halved,
    prior,
    simulate,
    train_hybrid,
    train_transformer,
)
from jaxlens.analyses.csst.sizes import SIZES, Size
from jaxlens.analyses.runs import empty_folder, save_results
from jaxlens.analyses.s8 import InS8, to_s8
from jaxlens.io import Shells
from jaxlens.networks import HybridFit
from jaxlens.validation import LearntSummary, assess_typicality, compare_summaries

NAMES = ["Omega_m", "S8"]
#: The sky group of N-body shells that stands for the observation; it is on the equator.
OBSERVED_GROUP = 13

_SAMPLES = 40_000
#: Mock skies, each of as many groups as an N-body one, among which that is ranked.
_SKIES = 200
#: An observation whose p-value is at most this is flagged as out of distribution.
_ATYPICAL = 0.01


def run_csst(
    key: Array,
    out: str | Path,
    size: Size = SIZES["quick"],
    shells: Shells | None = None,
    *,
    progress: bool = True,
) -> dict[str, Any]:
    """Run the analysis of *The Shear-to-Cosmology Paradigm I* (arXiv:2511.22851).

    Args:
        key: Decides every mock and every training.
        out: A new or empty folder for the figures, the models and `results.json`.
        size: One of `SIZES`, or your own.
        shells: An N-body lightcone to observe, in place of a mock of the paper's
            test cosmology. Its cosmology sets its ray tracing and the truth, and
            never the training.
        progress: Whether to show progress bars.

    Returns:
        The contents of `results.json`.
    """
    out = empty_folder(out)
    keys = jax.random.split(key, 10)
    mocks = Mocks(size, shells)
    gamma, truth = _sky(keys[0], mocks, shells)
    group = 0 if shells is None else OBSERVED_GROUP
    noise_keys = jax.random.split(keys[1], len(gamma))
    figures.save_maps(out, noise_keys[group], mocks, gamma[group])

    def label(purpose: str) -> str | None:
        return f"simulating for {purpose}" if progress else None

    transformer, history, reused, reused_x = _transformer(keys[2], mocks, size, label)
    transformer.save(out / "transformer.npz")
    hybrid, histories = _hybrid(keys[3], mocks, size, label)
    hybrid.save(out / "hybrid.npz")

    def summarise(observation: Observation) -> tuple[dict[str, Any], Any]:
        head = transformer(observation.maps)
        learnt = hybrid(observation.modes, observation.fixed["cl"])
        return observation.fixed | {"transformer": head.features, "hybrid": learnt}, head

    parameters = draw_parameters(keys[4], size.flow + size.test)
    x, head = simulate(keys[5], mocks, parameters, summarise, label("the posteriors"))
    # The fixed summaries may also learn from the mocks that trained the Transformer.
    theta = np.concatenate([reused, parameters])[:, :2]
    rows: dict[str, Any] = {name: np.concatenate([reused_x[name], x[name]]) for name in reused_x}
    rows |= {n: LearntSummary(x[n], np.arange(len(reused))) for n in ("transformer", "hybrid")}
    test = np.arange(len(theta))[-size.test :]
    comparison = compare_summaries(
        keys[6],
        theta,
        rows,
        prior(),
        held_out=test,
        seeds=1,
        baseline="xi",
        view=InS8,
        progress=progress,
    )

    observed = summarise(_observe(noise_keys, mocks, gamma))[0]
    alike, skies = {name: values[-size.test :] for name, values in x.items()}, None
    if shells is not None:
        skies = np.repeat(np.arange(_SKIES), len(gamma))
        alike = simulate(keys[7], mocks, parameters[skies], summarise, label("typicality"))[0]
    histories = {"Transformer": history} | {f"hybrid, {n}": h for n, h in histories.items()}
    samples, summaries = {}, {}
    for name, (fitted,) in comparison.posteriors.items():
        fitted.save(out / f"posterior_{name}.npz")
        groups, drawn = _describe_groups(keys[8], InS8(fitted), observed[name], truth)
        typical = assess_typicality(keys[9], observed[name], alike[name], groups=skies).p_value
        summaries[name] = groups[group] | {"p_value": typical, "typical": typical > _ATYPICAL}
        summaries[name] |= {} if shells is None else {"groups": groups}
        samples[name] = drawn[group]

    results = {
        "parameters": NAMES,
        "truth": truth.tolist(),
        **report.describe_summaries(summaries, comparison),
        "prior": report.describe_posterior(to_s8(parameters[:, :2]))
        | {"log_prior": comparison["xi"].log_prior},
        "held_out": size.test,
    }
    if shells is not None:
        depth = float(mocks.z_edges[-1])
        results |= {"observed_group": group, "band_limit": mocks.band_limit, "z_max": depth}
    plot.losses(histories).savefig(out / "loss.png")
    plot.corner(samples, NAMES, truth).savefig(out / "corner.png")
    held_out = {name: runs[0] for name, runs in comparison.calibrations.items()}
    head = jax.tree.map(lambda values: values[-size.test :], head)
    figures.save_validation(out, NAMES, to_s8(theta[test]), head, held_out)
    return save_results(out, results, key, size)


def _transformer(key: Array, mocks: Mocks, size: Size, label: Callable) -> tuple[Any, ...]:
    """The network and its history, and the parameters and fixed summaries of its kept mocks."""
    keys, name = jax.random.split(key, 3), label("the Transformer")
    parameters = draw_parameters(keys[0], size.training + size.validation)
    kept = parameters if size.keep_maps else parameters[:256]
    maps, fixed = simulate(keys[1], mocks, kept, halved, name)
    # On the device, a whole epoch is one program, which reuses its memory.
    maps = jax.device_put(maps)
    progress = bool(name) and "training the Transformer"
    return (
        *train_transformer(keys[2], mocks, size, parameters, maps, progress=progress),
        kept,
        fixed,
    )


def _hybrid(key: Array, mocks: Mocks, size: Size, label: Callable) -> HybridFit:
    keys, name = jax.random.split(key, 3), label("the hybrid compressor")
    parameters = draw_parameters(keys[0], size.hybrid)
    signal = simulate(keys[1], mocks, parameters, label=name, draw=Mocks.draw_signal)
    progress = bool(name) and "training the hybrid compressor"
    return train_hybrid(keys[2], mocks, size, parameters, signal, progress=progress)


def _describe_groups(key: Array, posterior: InS8, x: Array, truth: Array) -> tuple[list, Any]:
    """The posterior of each sky group, and its samples."""
    drawn, density = map(np.asarray, posterior.sample_with_log_prob(key, x, _SAMPLES))
    credibility = np.mean(density > np.asarray(posterior.log_prob(truth, x))[:, None], axis=1)
    return list(map(report.describe_posterior, drawn, credibility)), drawn


def _sky(key: Array, mocks: Mocks, shells: Shells | None) -> tuple[Array, Array]:
    """The noise-free shear of each sky group to observe, and the true Omega_m and S8."""
    if shells is None:
        return jax.jit(Mocks.shear)(mocks, key, np.array(FIDUCIAL))[None], to_s8(FIDUCIAL[:2])
    truth = to_s8([shells.cosmology.Omega_m, shells.cosmology.sigma8])
    return mocks.shear_of_shells(key, shells), truth


@jax.jit
def _observe(keys: Array, mocks: Mocks, gamma: Array) -> Observation:
    return jax.vmap(mocks.observe)(keys, gamma)
