"""Lognormal shells for a new cosmology, against NumPy on a patch and GLASS on the sphere.

GLASS draws other phases, so its difference is that of the maps' dispersion.
"""

import functools
import itertools

import jax
import numpy as np

import jaxlens as jl
from benchmarks.cosmology import ccl_cosmology
from benchmarks.harness import compare, optional, timed
from benchmarks.reference import mocks
from benchmarks.reference import simulate as reference

KEY, COSMO = jax.random.key(0), jl.Cosmology()


def shell_edges(shells):
    return np.expm1(np.linspace(0, np.log(4), shells + 1))


def on_a_patch(shape, batch):
    patch, edges = jl.Patch(shape, 6.0), shell_edges(12)
    pixel = patch.pixel_area_sr**0.5
    ell = np.maximum(reference.multipoles(shape, pixel), np.pi / (max(shape) * pixel) - 0.5)
    spectra = np.asarray(jl.shell_spectra(COSMO, ell.ravel(), edges)).reshape(-1, *ell.shape)
    noise = np.asarray(jax.random.normal(KEY, (batch, 12, *shape)), float)
    model, plan_s = timed(lambda: jl.lognormal_model(COSMO, edges, patch))

    def numpy():
        return reference.lognormal(noise, spectra, model.shift, pixel).swapaxes(0, 1)

    compare(
        f"{batch} draws of 12 lognormal shells, {shape[0]}x{shape[1]}",
        lambda: jl.draw_lognormal(KEY, model, patch, (batch,)),
        {"NumPy, given the noise": numpy},
        plan_s=plan_s,
    )


def gradient():
    patch = jl.Patch((128, 128), 6.0)

    def variance(cosmo):
        return (jl.lognormal_shells(KEY, cosmo, shell_edges(12), patch) ** 2).mean()

    forward, slopes = jax.jit(variance), jax.jit(jax.grad(variance))
    compare(
        "Gradient of 12 lognormal shells by the cosmology, 128x128",
        lambda: slopes(COSMO),
        {"our forward pass": lambda: forward(COSMO)},
        error=None,
        targets={"our forward": 1 / 3},
    )


def glass_shells(glass, ccl, z_edges, shift, sky):
    """Yield independent shells, whose spectra CCL computes at 48 multipoles."""
    peer, spectra = ccl_cosmology(ccl, COSMO), []
    ell, few = np.arange(sky.lmax + 1), np.geomspace(1, sky.lmax, 48)
    edges = peer.comoving_radial_distance(1 / (1 + z_edges))
    for i, (near, far) in enumerate(itertools.pairwise(edges)):
        chi, shell = np.linspace(near, far, 100), ccl.Tracer()
        shell.add_tracer(peer, kernel=(chi, 3 * chi**2 / (far**3 - near**3)))
        spectra += [np.interp(ell, few, ccl.angular_cl(peer, shell, shell, few))]
        spectra += [np.zeros(0)] * i
    fields = [glass.grf.Lognormal(value) for value in shift]
    gaussian = glass.solve_gaussian_spectra(fields, spectra)
    return glass.generate(fields, gaussian, sky.nside, ncorr=0, rng=np.random.default_rng(0))


def on_the_sphere(nside, targets=None):
    glass, ccl = optional("glass"), optional("pyccl")
    (sky, plan_s), edges = timed(lambda: jl.Sphere(nside)), shell_edges(24)
    nz = jl.des_y3_survey().nz

    def ours():
        kappa = jl.born_convergence(COSMO, jl.lognormal_shells(KEY, COSMO, edges, sky), edges, nz)
        return jl.shear_from_convergence(kappa, sky, iterations=0)

    @functools.cache
    def shift():
        return np.asarray(jl.lognormal_model(COSMO, edges, sky).shift, float)

    def with_glass():
        # GLASS's own step to shear would iterate, and download healpy's pixel weights.
        weights = np.asarray(nz.weights) @ mocks.plane_weights(0.3, -1.0, edges, np.asarray(nz.z))
        kappa = weights @ np.array(list(glass_shells(glass, ccl, edges, shift(), sky)))
        return np.stack([mocks.shear_of(one, sky.lmax) for one in kappa])

    compare(
        f"A new cosmology to 4 shear maps by 24 lognormal shells, nside {nside}",
        ours,
        {"GLASS with CCL": with_glass} if glass and ccl else {},
        error=lambda ours, theirs: np.abs(np.std(ours, -1) / np.std(theirs, -1) - 1).max(),
        budget_s=3,
        plan_s=plan_s,
        targets=targets,
    )


def main():
    on_a_patch((100, 176), 7)
    gradient()
    on_the_sphere(256, {"GLASS": 6})


if __name__ == "__main__":
    main()
