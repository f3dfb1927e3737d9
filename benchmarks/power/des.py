"""What peaks, moments and a CNN add to the spectra of DES-like mocks, for three training seeds.

The mocks' summaries are cached in the system's temporary folder. Delete them after any change
to the forward model.
"""

import argparse
import dataclasses
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxlens as jl
from jaxlens.analyses import des
from jaxlens.analyses.des.analysis import COMBINATIONS
from jaxlens.analyses.des.sets import Design, fit_compressors, on_disk, simulate

SEEDS = 3
PLANE = ("Omega_m", "S8")


def measure(key, size, design, cache):
    """The summaries of every mock, and the weight of each face."""
    if not cache.exists():
        keys, mocks = jax.random.split(key, 3), des.Mocks(size)
        typical = simulate(keys[0], mocks, Design.fiducial(3), lambda maps: maps)
        summaries = des.Summaries(keys[1], mocks, size, typical)
        options = {"threads": size.threads, "allocate": on_disk(cache.parent)}
        x = simulate(keys[2], mocks, design, summaries, "simulating", **options)
        unfinished = Path(tempfile.mkdtemp(dir=cache.parent))
        for name, values in (x | {"sky_fraction": summaries.faces.sky_fraction}).items():
            np.save(unfinished / name, values)
        unfinished.rename(cache)
    x = {path.stem: np.load(path, mmap_mode="r") for path in sorted(cache.iterdir())}
    return x, jax.device_put(np.array(x.pop("sky_fraction")))


def main(nside, skies):
    radii = jl.DES_RADII_ARCMIN[3:6:2]
    size = dataclasses.replace(des.SIZES["quick"], nside=nside, radii_arcmin=radii)
    keys = jax.random.split(jax.random.key(0), 4)
    design = Design.draw(keys[0], skies)
    cache = Path(tempfile.gettempdir()) / f"jaxlens_des_power_{nside}_{skies}"
    x, sky_fraction = measure(keys[1], size, design, cache)

    # Three eighths of the skies train the compressors, as many the likelihoods, and the rest test.
    first = Design(*jax.tree.map(lambda a: a[: skies * 3 // 8], tuple(design)))
    rows, estimates = len(first.groups), []
    for key in jax.random.split(keys[2], SEEDS):
        seen = {name: values[:rows] for name, values in x.items()}
        compressors = fit_compressors(key, first, seen, sky_fraction, size, progress=True)
        estimates.append({n: c.summarise(x[n][rows:])[:, :2] for n, c in compressors.items()})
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
