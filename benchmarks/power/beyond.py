"""Summaries of CSST-like mocks at the paper's resolution, against two-point baselines.

`python -m benchmarks.power.beyond` takes about 40 minutes on one core, and 12 GB.
"""

import dataclasses
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxlens as jl
from jaxlens.analyses.csst import SIZES, Mocks
from jaxlens.analyses.csst.networks import train_hybrid
from jaxlens.analyses.csst.skies import draw_parameters, uniform_prior
from jaxlens.analyses.s8 import InS8

#: The paper's blocks and pixels, and the eight slices that its correlation functions use.
SIZE = dataclasses.replace(
    SIZES["quick"], crop_pixels=64, field_pixels=192, subsets=2, hybrid=20_000, hybrid_epochs=3
)
FLOW, TEST, SEEDS = 6000, 2500, 3


def measure(mocks, key, parameters):
    """A sample's noise-free signal, its observed modes, and its fixed summaries."""
    sky_key, survey_key = jax.random.split(key)
    gamma = mocks.shear(sky_key, parameters)
    noisy, mask = mocks.noisy(survey_key, gamma)
    modes, summaries = mocks.observer.masked_modes(noisy, mask), mocks.observer.summaries
    smoothed = jl.denoise_shear(noisy, mocks.crop, mask, n_components=None, reduction=1)
    scattering = jl.wavelet_scattering(modes[:, :3], jl.ScatteringPlan(mocks.crop), mask[:, None])
    fixed = {
        "xi": summaries.xi(smoothed, mask),
        "cl": summaries.cl(modes, mask),
        "moments": summaries.moments(modes, mask),
        "scattering": jnp.log(scattering.vector.mean(0)),
    }
    return mocks.signal(gamma), modes, fixed


def scale_free(xi):
    """Correlations over their amplitude, and its logarithm: what `normalised_spectra` is to Cl."""
    scaled = xi / xi.std(axis=0)
    amplitude = np.sqrt(np.mean(scaled**2, axis=1, keepdims=True))
    return np.hstack([scaled / amplitude, np.log(amplitude)])


def main(size=SIZE, flow=FLOW, test=TEST):
    """Print the comparison."""
    keys, mocks = jax.random.split(jax.random.key(0), 5), Mocks(size)
    parameters = draw_parameters(keys[0], size.hybrid + flow + test)
    early, late = np.split(parameters, [size.hybrid])
    simulate = jax.tree_util.Partial(measure, mocks)
    signal, first = jl.draw_mocks(keys[1], simulate, early, then=[lambda m: (m[0], m[2])])
    signal = jax.device_put(signal)

    def fit(seed, **options):
        start = time.perf_counter()
        key = jax.random.fold_in(keys[2], seed)
        compressor, histories = train_hybrid(key, mocks, size, early, signal, **options)
        losses = {name: history.best_loss.round(3).item() for name, history in histories.items()}
        print(f"{seed=} {options}: {time.perf_counter() - start:.0f} s, {losses}", flush=True)
        return compressor

    # The control has the hybrid's training and fresh noise, but no maps.
    compressors = [fit(seed) for seed in range(SEEDS)] + [fit(0, octaves=0)]

    def compress(made):
        _, modes, fixed = made
        return fixed, [compressor(modes, fixed["cl"]) for compressor in compressors]

    second, (*hybrid, control) = jl.draw_mocks(keys[3], simulate, late, then=[compress])
    x = {name: np.concatenate([first[name], second[name]]) for name in first}
    linear = jl.fit_cca(early[:, :2], np.hstack([first["cl"], first["moments"]]))
    trained_on = np.arange(size.hybrid)
    summaries = {
        "xi": x["xi"],
        "xi, scale-free": scale_free(x["xi"]),
        "cl": x["cl"],
        "cl, VMIM": jl.LearntSummary(control, trained_on),
        "cl + moments, CCA": jl.LearntSummary(
            linear(np.hstack([second["cl"], second["moments"]])), trained_on
        ),
        "cl + scattering": np.hstack([x["cl"], x["scattering"]]),
        "cl + moments": np.hstack([x["cl"], x["moments"]]),
        "hybrid": jl.LearntSummary(hybrid, trained_on),
    }
    held_out = np.arange(len(parameters))[-test:]
    comparison = jl.compare_summaries(
        keys[4],
        parameters[:, :2],
        summaries,
        uniform_prior(),
        held_out=held_out,
        seeds=SEEDS,
        view=InS8,
    )
    print(comparison)
    for name, over in [*((name, "cl") for name in summaries), ("hybrid", "cl, VMIM")]:
        gain, ratio = comparison.gain(name, over), comparison.fom_ratio(name, over)
        print(f"{name} over {over}: gain {gain:.3f}, ratio of FoM {ratio:.3f}")


if __name__ == "__main__":
    main()
