"""DES-like mocks from shells, against NumPy with healpy, and the cost of redrawing one."""

import healpy as hp
import jax
import numpy as np

import jaxlens as jl
from benchmarks.harness import compare
from benchmarks.reference import mocks as reference

KEY = jax.random.key(0)
NUISANCE = {"A_IA": 1.0, "m": np.full(4, -0.02), "source_bias": 1.0}


def time_mocks(nside, shells):
    sphere, survey, cosmo = jl.Sphere(nside), jl.des_y3_survey(), jl.Cosmology()
    plan = jl.MockPlan(sphere, survey, jl.des_like_mask(nside), footprints=4)
    # Edges between the cells of n(z) let the reference take each cell as a source plane.
    edges = 0.02 * np.rint(np.expm1(np.linspace(0, np.log(4), shells + 1)) / 0.02)
    delta = np.random.default_rng(0).uniform(-0.5, 0.5, (shells, 12 * nside**2)).astype("f4")
    on_device, mask = jax.device_put(delta), np.asarray(plan.mask)
    noise = np.asarray(jl.mock_noise(jax.random.split(KEY)[1], plan)[0])

    def numpy():
        nz = np.asarray(survey.nz.z, float), np.asarray(survey.nz.weights, float)
        return mask * reference.mock_shear(
            0.3, -1.0, delta, edges, *nz, sphere.lmax, eta_IA=0.0, noise=noise, **NUISANCE
        )

    title = f"nside {nside}, {shells} shells"
    first = compare(
        f"mock, {title}",
        lambda: jl.mock_shear(KEY, cosmo, on_device, edges, plan, **NUISANCE),
        {f"NumPy, healpy {hp.__version__}": numpy},
        error=lambda ours, theirs: abs(ours[0] - theirs).max() / abs(theirs).max(),
        rounds=3,
    )
    sky = jl.trace_sky(KEY, cosmo, on_device, edges, plan)
    again = compare(f"redraw, {title}", lambda: jl.observe_sky(KEY, sky, plan, **NUISANCE), {})
    print(f"  {first['jaxlens'] / again['jaxlens']:.0f} times cheaper than the first mock")


def main():
    time_mocks(64, 12)
    time_mocks(256, 33)


if __name__ == "__main__":
    main()
