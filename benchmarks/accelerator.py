"""The work that has targets in absolute time on a GPU. A CPU skips it."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxlens as jl
from benchmarks.harness import THREADS, compare, optional, record, timed

KEY, COSMO = jax.random.key(0), jl.Cosmology()
NUISANCE = {"A_IA": 1.0, "m": np.full(4, -0.02), "source_bias": 1.0}


def synthesis(nside=512, lmax=1535, count=32):
    sky, plan_s = timed(lambda: jl.Sphere(nside, lmax, spins=(2,)))
    alm = jax.random.normal(KEY, (count, 2, sky.degree.size), jnp.complex64)
    rivals = {}
    if ducc := optional("ducc0"):
        rings = ducc.healpix.Healpix_Base(nside, "RING").sht_info()
        on_host, gamma = np.array(alm), np.empty((count, 12 * nside**2), np.complex64)
        parts = gamma.view(np.float32).reshape(count, -1, 2).swapaxes(1, 2)

        def peer():
            ducc.sht.synthesis(alm=on_host, map=parts, spin=2, lmax=lmax, nthreads=THREADS, **rings)
            return gamma

        rivals["ducc0, on the host"] = peer
    ours = jax.jit(lambda alm, sky: jl.alm_to_map(alm, sky, spin=2))
    title = f"Spin-2 synthesis, nside {nside}, lmax {lmax}, {count} maps (target: {count} ms)"
    compare(title, lambda: ours(alm, sky), rivals, plan_s=plan_s)


def des_inputs(nside, shells, footprints):
    sky, mask = jl.Sphere(nside), jl.des_like_mask(nside)
    edges = np.expm1(np.linspace(0, np.log(4), shells + 1))
    delta = jax.random.uniform(KEY, (shells, mask.size), minval=-0.5, maxval=0.5)
    plan = jl.MockPlan(sky, jl.des_y3_survey(), mask, footprints=footprints)
    bands = np.rint(np.linspace(8**0.5, (sky.lmax + 1) ** 0.5, 29) ** 2)
    noise = jl.mock_noise(KEY, plan)
    peaks = jl.fit_peak_ranges(noise[:1], jl.PeakPlan(sky, mask), iterations=0)
    return delta, edges, plan, jl.PseudoClPlan(sky, mask, bands), peaks


@jax.jit
def des_summaries(cosmo, delta, edges, plan, spectra, peaks):
    gamma = jl.mock_shear(KEY, cosmo, delta, edges, plan, **NUISANCE)
    return jl.pseudo_cl(gamma, spectra, iterations=0), jl.peak_counts(gamma, peaks, iterations=0)


def des_mocks(footprints, nside=512, shells=69):
    inputs, plan_s = timed(lambda: des_inputs(nside, shells, footprints))
    what = "A DES-like mock" if footprints == 1 else f"{footprints} DES-like mocks of one sky"
    title = f"{what} from {shells} shells, with spectra and peaks, nside {nside}"
    target = " (target: 150 ms)" * (footprints == 1)
    compare(title + target, lambda: des_summaries(COSMO, *inputs), {}, plan_s=plan_s)


def main():
    if jax.default_backend() == "cpu":
        print("  skipped: no accelerator")
        record({"skipped": "an accelerator"})
        return
    synthesis()
    des_mocks(1)
    des_mocks(4)


if __name__ == "__main__":
    main()
