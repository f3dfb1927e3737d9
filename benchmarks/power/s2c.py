"""Table 1 of *The Shear-to-Cosmology Paradigm I* (arXiv:2511.22851), with more baselines.

`python -m benchmarks.power.s2c` takes 25 minutes on two cores, and 17 GB.
"""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import jaxlens as jl
from jaxlens.analyses.csst import FIDUCIAL, SIZES, Mocks
from jaxlens.analyses.csst.networks import train_hybrid, train_transformer
from jaxlens.analyses.csst.skies import draw_parameters, uniform_prior

#: The paper's input but for its pixels, which are twice as wide: (2, 16, 4, 32, 32).
SIZE = dataclasses.replace(
    SIZES["quick"], subsets=8, training=7488, validation=512, epochs=6, hybrid_epochs=4
)
GROUPS, AREA_DEG2 = 4, 655.36
FLOW, TEST, OBSERVATIONS, SEEDS = 5000, 1500, 64, 2
#: The paper's figure of merit for each square degree.
PAPER = {
    "xi Avg": 7.31,
    "xi PCA": 7.20,
    "shear Avg": 7.93,
    "shear PCA": 9.97,
    "kappa Avg": 4.99,
    "kappa PCA": 5.01,
}


def measure(mocks, key, parameters):
    """Four sky groups of one cosmology: each group's maps, and the summaries of them all."""

    def one_group(key):
        sky_key, survey_key = jax.random.split(key)
        gamma = mocks.shear(sky_key, parameters)
        noisy, mask = mocks.noisy(survey_key, gamma)
        modes = mocks.observer.masked_modes(noisy, mask)
        maps, xi = {}, {"xi unsmoothed": mocks.observer.summaries.xi(noisy, mask)}
        for name, components in {"Avg": None, "PCA": 2}.items():
            shear = jl.denoise_shear(noisy, mocks.crop, mask, n_components=components)
            kappa = jl.convergence_from_shear(shear, mocks.crop).real
            kappa = jnp.where(mask[:, None], kappa, 0)
            xi[f"xi {name}"] = mocks.observer.summaries.xi(shear, mask)
            maps[f"shear {name}"] = jl.shear_to_channels(shear)
            maps[f"kappa {name}"] = jl.shear_to_channels(jax.lax.complex(kappa, kappa))
        return maps, xi, mocks.signal(gamma), modes, mask, mocks.observer.summaries.cl(modes, mask)

    maps, xi, signal, modes, mask, cl = jax.lax.map(one_group, jax.random.split(key, GROUPS))
    fixed = {name: x.mean(0) for name, x in xi.items()}
    fixed["cl"] = mocks.observer.summaries.cl(
        jax.lax.collapse(modes, 0, 2), jax.lax.collapse(mask, 0, 2)
    )
    return {"maps": maps, "fixed": fixed, "signal": signal, "hybrid": (modes, cl)}


def _for_training(made):
    maps = {name: x.astype(jnp.float16) for name, x in made["maps"].items()}
    return maps | {"hybrid": made["signal"]}, made["fixed"]


def train_networks(key, mocks, size, parameters, inputs):
    """For each input, the network of each seed. One sky group is one row."""
    parameters = np.repeat(parameters, GROUPS, axis=0)
    for name, maps in inputs.items():
        inputs[name] = jax.device_put(maps.reshape(-1, *maps.shape[2:])).block_until_ready()

    def fit(job):
        name, seed = job
        arguments = jax.random.fold_in(key, seed), mocks, size, parameters, inputs[name]
        if name == "hybrid":
            return train_hybrid(*arguments).compressor
        spin = 2 * name.startswith("shear")
        network, history = train_transformer(*arguments, spin, schedule="cosine")
        print(
            f"{name}, seed {seed}: validation loss {history.validation_loss.round(3)}", flush=True
        )
        return network

    jobs = [(name, seed) for seed in range(SEEDS) for name in inputs]
    with ThreadPoolExecutor(2) as pool:
        networks = dict(zip(jobs, pool.map(fit, jobs), strict=True))
    return {name: [networks[name, seed] for seed in range(SEEDS)] for name in inputs}


def main(size=SIZE, flow=FLOW, test=TEST):
    """Print the comparison in (Omega_m, sigma8), and the table beside the paper's."""
    assert size.keep_maps, "new mocks would be the PCA shear, whatever the row"
    keys, mocks = jax.random.split(jax.random.key(0), 7), Mocks(size)
    skies = (size.training + size.validation) // GROUPS
    parameters = draw_parameters(keys[0], skies + flow + test)
    early, late = np.split(parameters, [skies])
    simulate = jax.tree_util.Partial(measure, mocks)
    inputs, first = jl.draw_mocks(keys[1], simulate, early, then=[_for_training])
    networks = train_networks(keys[2], mocks, size, early, inputs)
    del inputs

    def summarise(made):
        """The features of the four groups are averaged."""
        learnt = {
            name: [network(maps).features.mean(0) for network in networks[name]]
            for name, maps in made["maps"].items()
        }
        learnt["hybrid"] = [network(*made["hybrid"]).mean(0) for network in networks["hybrid"]]
        return made["fixed"], learnt

    second, learnt = jl.draw_mocks(keys[3], simulate, late, then=[summarise])
    summaries = {name: np.concatenate([first[name], second[name]]) for name in first}
    summaries |= {name: jl.LearntSummary(x, np.arange(skies)) for name, x in learnt.items()}
    held_out, theta = np.arange(len(parameters))[-test:], parameters[:, :2]
    comparison = jl.compare_summaries(
        keys[4],
        theta,
        summaries,
        uniform_prior(),
        held_out=held_out,
        seeds=SEEDS,
        baseline="xi Avg",
    )
    print(comparison)
    pairs = [(f"{x} PCA", f"{x} Avg") for x in ("xi", "shear", "kappa")]
    pairs += [(f"shear {x}", f"kappa {x}") for x in ("Avg", "PCA")] + [("hybrid", "cl")]
    for name, over in pairs:
        print(f"{name} over {over}: {comparison.gain(name, over):.3f}")

    fiducial = np.tile(np.float32(FIDUCIAL), (OBSERVATIONS, 1))
    fixed, learnt = jl.draw_mocks(keys[5], simulate, fiducial, then=[summarise])
    print(f"\nAt the paper's test cosmology: medians of {OBSERVATIONS} skies, then of the seeds")
    for name, x in ({name: [x] * SEEDS for name, x in fixed.items()} | learnt).items():
        runs = zip(comparison.posteriors[name], x, strict=True)
        samples = np.stack([posterior.sample(keys[6], rows, 2000) for posterior, rows in runs])
        fom = np.median(jl.figure_of_merit(samples), axis=1) / AREA_DEG2
        errors = np.median(np.median(samples.std(axis=2), axis=1), axis=0)
        print(
            f"{name:14} errors {errors.round(4)}, FoM / deg^2 {np.median(fom):.2f} "
            f"({fom.min():.2f} to {fom.max():.2f}); paper {PAPER.get(name, '-')}"
        )


if __name__ == "__main__":
    main()
