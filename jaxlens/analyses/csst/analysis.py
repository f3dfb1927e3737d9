"""From mocks to calibrated posteriors, for xi+- and for the Transformer's features."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxlens import plot
from jaxlens.analyses import report
from jaxlens.analyses.csst import figures
from jaxlens.analyses.csst.mocks import FIDUCIAL, PRIOR, Mocks, Observation
from jaxlens.analyses.csst.sets import draw_parameters, simulate, train_transformer
from jaxlens.analyses.csst.sizes import SIZES, Size
from jaxlens.analyses.runs import empty_folder, save_results
from jaxlens.analyses.s8 import InS8, to_s8
from jaxlens.inference import calibrate, fit_npe
from jaxlens.io import Shells
from jaxlens.validation import compare_calibrations

#: The other four parameters vary in the mocks, and so are marginalised over.
NAMES = ["Omega_m", "S8"]
#: The sky group of N-body shells that stands for the observation; it is on the equator.
OBSERVED_GROUP = 13

_SAMPLES = 40_000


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
    import numpyro.distributions as dist

    out = empty_folder(out)
    keys = jax.random.split(key, 8)
    mocks = Mocks(size, shells)
    gamma, truth = _sky(keys[0], mocks, shells)
    group = 0 if shells is None else OBSERVED_GROUP
    noise_keys = jax.random.split(keys[1], len(gamma))
    figures.save_maps(out, noise_keys[group], mocks, gamma[group])

    network, history, reused, reused_xi = train_transformer(keys[2], mocks, size, progress)
    network.save(out / "transformer.npz")

    def summarise(observation: Observation) -> dict[str, Any]:
        head = network(observation.maps)
        return {"xi": observation.xi, "transformer": head.features, "head": head}

    # The flow must not see the features of mocks that the network has been fitted to.
    parameters = draw_parameters(keys[3], size.flow + size.test)
    label = "simulating for the posteriors" if progress else None
    x = simulate(keys[4], mocks, parameters, summarise, size.batch, label)
    flow, test = (
        jax.tree.map(lambda a, r=r: a[r], x) for r in (np.s_[: size.flow], np.s_[size.flow :])
    )
    theta, test_theta = parameters[: size.flow, :2], to_s8(parameters[size.flow :, :2])
    training = {
        "xi": (np.concatenate([theta, reused[:, :2]]), np.concatenate([flow["xi"], reused_xi])),
        "transformer": (theta, flow["transformer"]),
    }
    observed = summarise(_observe(noise_keys, mocks, gamma))

    prior = dist.Uniform(*np.array([PRIOR["Omega_m"], PRIOR["sigma8"]]).T)
    histories, held_out, samples, summaries = {"Transformer": history}, {}, {}, {}
    for name, rows in training.items():
        fitted = fit_npe(keys[5], *rows, prior, progress=progress and f"posterior of {name}")
        fitted.save(out / f"posterior_{name}.npz")
        histories[f"NPE, {name}"], posterior = fitted.history, InS8(fitted)
        held_out[name] = calibrate(keys[6], posterior, test_theta, test[name])
        drawn, density = posterior.sample_with_log_prob(keys[7], observed[name], _SAMPLES)
        at_truth = posterior.log_prob(truth, observed[name])
        credibility = np.mean(np.asarray(density) > np.asarray(at_truth)[:, None], axis=1)
        groups = list(map(report.describe_posterior, np.asarray(drawn), credibility))
        samples[name] = np.asarray(drawn)[group]
        summaries[name] = dict(groups[group])
        if shells is not None:
            summaries[name]["groups"] = groups

    results = {
        "parameters": NAMES,
        "truth": truth.tolist(),
        **report.describe_summaries(summaries, compare_calibrations(held_out)),
        "prior": report.describe_posterior(to_s8(parameters[:, :2]))
        | {"log_prior": held_out["xi"].log_prior},
        "held_out": size.test,
    }
    if shells is not None:
        depth = float(mocks.z_edges[-1])
        results |= {"observed_group": group, "band_limit": mocks.band_limit, "z_max": depth}
    plot.losses(histories).savefig(out / "loss.png")
    plot.corner(samples, NAMES, truth).savefig(out / "corner.png")
    figures.save_validation(out, NAMES, test_theta, test["head"], held_out)
    return save_results(out, results, key, size)


def _sky(key: Array, mocks: Mocks, shells: Shells | None) -> tuple[Array, Array]:
    """The noise-free shear of each sky group to observe, and the true Omega_m and S8."""
    if shells is None:
        return jax.jit(Mocks.shear)(mocks, key, np.array(FIDUCIAL))[None], to_s8(FIDUCIAL[:2])
    truth = to_s8([shells.cosmology.Omega_m, shells.cosmology.sigma8])
    return mocks.shear_of_shells(key, shells), truth


@jax.jit
def _observe(keys: Array, mocks: Mocks, gamma: Array) -> Observation:
    return jax.vmap(mocks.observe)(keys, gamma)
