"""Lognormal shells for a new cosmology, against NumPy on a patch and GLASS on the sphere."""

import itertools

import jax
import numpy as np

from benchmarks.cosmology import ccl_cosmology
from benchmarks.harness import compare, optional
from benchmarks.reference import simulate as reference
from jaxlens.cosmology import Cosmology, shell_spectra
from jaxlens.geometry import Patch, Sphere
from jaxlens.simulate import lognormal_model, lognormal_shells

Z_EDGES = np.expm1(np.linspace(0, np.log1p(3.6), 13))


def on_patches(key, cosmo):
    patch = Patch((128, 128), 6.0)
    pixel = patch.pixel_area_sr**0.5
    ell = np.maximum(reference.multipoles(128, pixel), np.pi / (128 * pixel) - 0.5)
    spectra = np.asarray(shell_spectra(cosmo, ell.ravel(), Z_EDGES)).reshape(-1, *ell.shape)
    noise = np.asarray(jax.random.normal(key, (12, 128, 128)), float)
    shift = lognormal_model(cosmo, Z_EDGES, patch).shift
    compare(
        "12 lognormal shells, 128 x 128",
        lambda: lognormal_shells(key, cosmo, Z_EDGES, patch),
        {"NumPy, given C and noise": lambda: reference.lognormal(noise, spectra, shift, pixel)},
    )
    batch = Cosmology(Omega_m=np.linspace(0.15, 0.45, 32))
    models = jax.jit(jax.vmap(lambda cosmo: lognormal_model(cosmo, Z_EDGES, patch)))
    compare("their models for 32 cosmologies", lambda: models(batch), {})


def on_the_sphere(key, cosmo):
    glass, ccl = optional("glass"), optional("pyccl")
    sky = Sphere(256, spins=(0,))
    shift = np.asarray(lognormal_model(cosmo, Z_EDGES, sky).shift, float)

    def with_glass():
        peer, spectra = ccl_cosmology(ccl, cosmo), []
        ell, few = np.arange(sky.lmax + 1), np.geomspace(1, sky.lmax, 48)
        edges = peer.comoving_radial_distance(1 / (1 + Z_EDGES))
        for i, (near, far) in enumerate(itertools.pairwise(edges)):
            chi, shell = np.linspace(near, far, 100), ccl.Tracer()
            shell.add_tracer(peer, kernel=(chi, 3 * chi**2 / (far**3 - near**3)))
            spectra += [np.interp(ell, few, ccl.angular_cl(peer, shell, shell, few))]
            spectra += [np.zeros(0)] * i
        fields = [glass.grf.Lognormal(value) for value in shift]
        gaussian = glass.solve_gaussian_spectra(fields, spectra)
        rng = np.random.default_rng(0)
        return np.array(list(glass.generate(fields, gaussian, sky.nside, ncorr=0, rng=rng)))

    compare(
        "12 lognormal shells, nside 256 (difference in rms, between independent draws)",
        lambda: lognormal_shells(key, cosmo, Z_EDGES, sky),
        {"GLASS with CCL": with_glass} if glass and ccl else {},
        error=lambda ours, theirs: np.abs(np.std(ours, -1) / np.std(theirs, -1) - 1).max(),
        budget_s=10,
    )


def main():
    on_patches(jax.random.key(0), Cosmology())
    on_the_sphere(jax.random.key(0), Cosmology())


if __name__ == "__main__":
    main()
