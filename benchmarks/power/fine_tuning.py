"""Lognormal pre-training, then fine-tuning on a few N-body runs; and flagging those runs.

Usage: python -m benchmarks.power.fine_tuning

The N-body runs are low-resolution particle-mesh runs: 64^3 particles in 384 Mpc/h. A row is the
spectra and moments of one noisy, unmasked convergence map of 6.4 x 6.4 square degrees in two bins.
"""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxlens as jl
from benchmarks.reference import particle_mesh
from jaxlens.analyses.csst import PRIOR
from jaxlens.analyses.lightcone import shell_edges
from jaxlens.analyses.s8 import InS8, to_s8

LOW, HIGH = np.transpose([PRIOR["Omega_m"], PRIOR["sigma8"]])
DEPTH, BOX, SLABS, PARTICLES = 1.25, 384.0, 8, 64
PATCH, FIELD = jl.Patch((32, 32), 12.0), jl.Patch((96, 96), 12.0)
SURVEY = jl.csst_survey(bins=2, subsets=1, z_max=DEPTH)
PLANS = jl.BandPlan(PATCH, [50, 150, 280, 450, 650, 900]), jl.MomentPlan(PATCH, [6, 12, 24])
MOCKS, RUNS, ROWS, SEEDS = 1500, 128, 64, 3


@jax.jit
def summarise(key, kappa, plans):
    """`(row, feature)` for noise-free maps `(bin, row, ny, nx)`."""
    sigma = SURVEY.sigma_e / jnp.sqrt(SURVEY.galaxies_per_pixel(PATCH))
    maps = (kappa + sigma[:, None, None, None] * jax.random.normal(key, kappa.shape)).swapaxes(0, 1)
    maps -= maps.mean((2, 3), keepdims=True)
    spectra = jl.band_powers(maps, plans[0]).tt.reshape(len(maps), -1)
    return jnp.hstack([spectra, jl.map_moments(maps, plans[1]).vector])


def lognormal_field(keys, _, row):
    cosmo, z_edges = jl.Cosmology(*row["theta"]), shell_edges(8, DEPTH)
    sky_key, noise_key = jax.random.split(keys[row["index"]])
    delta = jl.lognormal_shells(sky_key, cosmo, z_edges, FIELD)
    kappa = jl.born_convergence(cosmo, delta, z_edges, SURVEY.nz)
    crops = kappa.reshape(2, 3, 32, 3, 32).swapaxes(2, 3).reshape(2, 9, 32, 32)
    return summarise(noise_key, crops, PLANS)


def lognormal(seed, theta):
    """`(cosmology, 9, feature)`: the nine patches of a field."""
    key, rows = jax.random.key(seed), {"theta": theta, "index": np.arange(len(theta))}
    field = jax.tree_util.Partial(lognormal_field, jax.random.split(key, len(theta)))
    return jl.draw_mocks(key, field, rows)


def n_body(seed, parameters):
    """`(row, feature)`: lightcones through one run."""
    rng, cosmo = np.random.default_rng([1, seed]), jl.Cosmology(*parameters)
    projected, z_edges = particle_mesh.slabs(rng, cosmo, SLABS, PARTICLES, BOX)
    delta = particle_mesh.lightcones(rng, projected, BOX, PATCH, ROWS)
    kappa = jl.born_convergence(cosmo, delta, z_edges, SURVEY.nz)
    return np.asarray(summarise(jax.random.key(1000 + seed), kappa, PLANS))


def rows_of(theta, x):
    """Parameters, data and groups, for data `(simulation, row, feature)`."""
    groups = np.repeat(np.arange(len(x)), x.shape[1])
    return theta[groups], np.concatenate(x), groups


def simulate():
    """The parameters and data of the mocks, of 400 skies of 27 mocks, and of the runs."""
    rng = np.random.default_rng(0)
    mocks, skies, runs = (rng.uniform(LOW, HIGH, (count, 2)) for count in (MOCKS, 400, RUNS))
    return (
        (mocks, lognormal(0, mocks)[:, ::2]),
        (skies, lognormal(1, np.repeat(skies, 3, axis=0)).reshape(400, 27, -1)),
        (runs, np.stack([n_body(*run) for run in enumerate(runs)])),
    )


def compare(mocks, skies, runs):
    """Train on some of the first half of the runs, and test on the second half."""
    prior, mock_rows, results = dist.Uniform(LOW, HIGH), rows_of(*mocks), {}
    unseen = rows_of(runs[0][RUNS // 2 :], runs[1][RUNS // 2 :, :16])

    def test(posterior, theta, x, groups):
        return jl.calibrate(jax.random.key(0), InS8(posterior), to_s8(theta), x, 200, groups)

    for seed in range(SEEDS):
        key, order = jax.random.key(seed), np.random.default_rng(seed).permutation(RUNS // 2)
        pretrained = jl.fit_npe(key, *mock_rows[:2], prior, mock_rows[2])
        fits = {"pre-trained only": pretrained}
        for count in (8, 32):
            theta, x, groups = rows_of(*(values[order[:count]] for values in runs))
            fits[f"from scratch, {count} runs"] = jl.fit_npe(
                key, theta, x, prior, groups, move_mocks=False
            )
            fits[f"fine-tuned, {count} runs"] = jl.fine_tune_npe(
                key, pretrained, theta, x, groups, *mock_rows[:2], mock_groups=mock_rows[2]
            )
        for name, posterior in fits.items():
            results.setdefault(name, []).append(test(posterior, *unseen))
    print(f"On {RUNS // 2} unseen particle-mesh runs, 16 rows each, in (Omega_m, S8):")
    print(jl.compare_calibrations(results, unseen[2]))
    for name, seeds in results.items():
        each = (
            f"{c.log_posterior:.2f} {c.coverage(0.68):.0%} {c.coverage(0.95):.0%}" for c in seeds
        )
        print(f"  each seed, {name}: " + "; ".join(each))
    own = test(pretrained, *rows_of(skies[0], skies[1][:, ::9]))
    print(
        f"The last pre-trained posterior on lognormal mocks: {own.log_posterior:.2f}, "
        f"covering {own.coverage(0.68):.1%} and {own.coverage(0.95):.1%}"
    )


def flag(skies, runs):
    """Half the skies are the reference; the others give the false alarms."""
    print("\nThe share of skies of 27 rows with p <= 0.05, against 200 lognormal skies:")
    unseen = runs[1][RUNS // 2 :, :27]
    for size in (27, 1):
        _, x, groups = rows_of(skies[0][:200], skies[1][:200, :size])
        for name, tested in [("lognormal", skies[1][200:]), ("particle-mesh", unseen)]:
            found = [
                jl.assess_typicality(jax.random.key(seed), sky, x, groups=groups)
                for seed, sky in enumerate(tested)
            ]
            together = np.mean([each.p_value <= 0.05 for each in found])
            alone = np.mean([each.row_p_values <= 0.05 for each in found])
            print(
                f"  reference skies of {size:>2} rows, {len(tested)} {name} skies: "
                f"{together:.1%} together, {alone:.1%} of single rows"
            )


def main():
    warnings.simplefilter("ignore", jl.OutOfRangeWarning)
    mocks, skies, runs = simulate()
    compare(mocks, skies, runs)
    flag(skies, runs)


if __name__ == "__main__":
    main()
