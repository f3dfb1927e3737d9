"""What peaks, moments and a CNN add to the spectra of DES-like mocks, for three training seeds.

The mocks' summaries are kept in the system's temporary folder, and a second run reuses them.
"""

import argparse
import dataclasses
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxlens as jl
from jaxlens.analyses import des
from jaxlens.analyses.des.design import Design
from jaxlens.analyses.des.posteriors import COMBINATIONS
from jaxlens.analyses.des.sets import PARTS, Skies, fit_compressor, measure

SEEDS = 3
PLANE = ("Omega_m", "S8")


def simulate(key, skies, design, folder):
    """The summaries of every mock, and the weight of each face."""
    keys = jax.random.split(key, 3)
    typical = skies.draw(keys[0], skies.fiducial(3))
    summaries = des.Summaries.fit(keys[1], skies.mocks, skies.size, typical)
    then = [jax.tree_util.Partial(measure, summaries)]
    made = jl.produce_mocks(keys[2], folder, progress=True, **skies.simulation(design, then))
    return {name: made[name].merged() for name in PARTS}, summaries.faces.sky_fraction


def main(nside, skies):
    radii = jl.DES_RADII_ARCMIN[3:6:2]
    size = dataclasses.replace(des.SIZES["quick"], nside=nside, radii_arcmin=radii)
    keys = jax.random.split(jax.random.key(0), 4)
    source, design = Skies(des.Mocks(size), size, jl.des_y3_priors()), Design.draw(keys[0], skies)
    folder = Path(tempfile.gettempdir()) / f"jaxlens_des_power_{nside}_{skies}"
    x, sky_fraction = simulate(keys[1], source, design, folder)

    # Three eighths of the skies train the compressors, as many the likelihoods, and the rest test.
    rows = int(np.sum(design.groups < skies * 3 // 8))
    first = design.table(source.targets)[:rows], design.groups[:rows]

    def estimate(key, name):
        seen, unseen = (jl.RowSubset(x[name], part) for part in (slice(rows), slice(rows, None)))
        compressor = fit_compressor(key, name, *first, seen, sky_fraction, size, progress=True)
        return compressor.summarise(unseen)[:, :2]

    estimates = [{n: estimate(key, n) for n in PARTS} for key in jax.random.split(keys[2], SEEDS)]
    summaries = {
        name: jl.LearntSummary(
            [np.hstack([seed[part] for part in parts]) for seed in estimates], np.arange(rows)
        )
        for name, parts in COMBINATIONS.items()
    }
    comparison = jl.compare_summaries(
        keys[3],
        design.table(PLANE),
        summaries,
        [jl.des_y3_priors()[name] for name in PLANE],
        design.groups,
        held_out=design.groups >= skies * 3 // 4,
        seeds=SEEDS,
        fit=jl.fit_nle,
        n_samples=200,
        progress=True,
    )
    print(f"(Omega_m, S8) at nside {nside}, from {skies} skies of four mocks each\n\n{comparison}")
    print("\nFoM over that of cl; the paper has 2.26 for cl_cnn at nside 512")
    for name in list(COMBINATIONS)[1:]:
        print(f"{name}: {comparison.fom_ratio(name):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nside", type=int, default=64)
    parser.add_argument("--skies", type=int, default=768)
    main(**vars(parser.parse_args()))
