"""Shear planes and DES-like mocks from shells, against NumPy with healpy."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxlens as jl
from benchmarks.harness import compare, timed
from benchmarks.reference import mocks as reference

KEY, COSMO = jax.random.key(0), jl.Cosmology()
NUISANCE = {"A_IA": 1.0, "m": np.full(4, -0.02), "source_bias": 1.0}
RIVAL = "NumPy with healpy"


def random_shells(*shape):
    return np.random.default_rng(0).random(shape, np.float32) - 0.5


def gradients(title, maps, cosmo, delta, plan):
    """Time the gradient of the power of `maps(cosmo, delta, plan)`, by both of its inputs."""

    def power(*arguments):
        gamma = maps(*arguments)
        return jnp.sum(gamma.real**2 + gamma.imag**2)

    forward, gradient = jax.jit(power), jax.jit(jax.grad(power, (0, 1)))
    compare(
        f"Gradient of {title}",
        lambda: gradient(cosmo, delta, plan),
        {"our forward pass": lambda: forward(cosmo, delta, plan)},
        error=None,
        budget_s=2,
        targets={"our forward": 1 / 3},
    )


def shear_planes(sphere, plan_s, shells, planes, *, targets=None):
    edges, sources = np.expm1(np.linspace(0, np.log(5), shells + 1)), np.linspace(0.2, 3.6, planes)
    delta = random_shells(shells, *sphere.pixel_shape)
    on_device = jax.device_put(delta)

    def shear(cosmo, delta, sphere):
        kappa = jl.born_convergence(cosmo, delta, edges, sources)
        return jl.shear_from_convergence(kappa, sphere, iterations=0)

    title = f"{shells} shells to {planes} shear planes, nside {sphere.nside}"
    compare(
        title,
        lambda: shear(COSMO, on_device, sphere),
        {RIVAL: lambda: reference.shear_planes(0.3, -1.0, delta, edges, sources, sphere.lmax)},
        plan_s=plan_s,
        targets=targets,
    )


def des_mocks(sphere, sphere_s, shells, *, redraw=False, gradient=False, skies=1):
    survey, mask = jl.des_y3_survey(), jl.des_like_mask(sphere.nside)
    plan, plan_s = timed(lambda: jl.MockPlan(sphere, survey, mask, footprints=4))
    # Edges between the cells of n(z) let the reference take each cell as a source plane.
    edges = 0.02 * np.rint(np.expm1(np.linspace(0, np.log(4), shells + 1)) / 0.02)
    delta = random_shells(skies, shells, mask.size)
    on_device = jax.device_put(delta[0] if skies == 1 else delta)
    pixels = np.asarray(plan.footprints.pixels).ravel()
    noise = np.hstack(np.asarray(jl.mock_noise(jax.random.split(KEY)[1], plan))[..., mask])
    nz = np.asarray(survey.nz.z, float), np.asarray(survey.nz.weights, float)
    options = NUISANCE | {"eta_IA": 0.0, "noise": noise, "pixels": pixels}

    def numpy():
        maps = np.zeros((skies, 4, 4, mask.size), np.complex64)
        for sky, own in zip(maps, delta, strict=True):
            seen = reference.mock_shear(0.3, -1.0, own, edges, *nz, sphere.lmax, **options)
            sky[..., mask] = seen.reshape(4, 4, -1).swapaxes(0, 1)
        return maps

    def mock(cosmo, delta, plan):
        return jl.mock_shear(KEY, cosmo, delta, edges, plan, **NUISANCE)

    ours = mock if skies == 1 else jax.jit(jax.vmap(mock, (None, 0, None)))
    size = f"{shells} shells, nside {sphere.nside}"
    compare(
        f"4 DES-like mocks from {size}" + (f", {skies} skies under vmap" if skies > 1 else ""),
        lambda: ours(COSMO, on_device, plan),
        {RIVAL: numpy},
        plan_s=sphere_s + plan_s,
        targets={RIVAL: 4},
    )
    if redraw:
        sky = jl.trace_sky(KEY, COSMO, on_device, edges, plan)
        compare(
            f"Redrawing noise and nuisances of 4 DES-like mocks, nside {sphere.nside}",
            lambda: jl.observe_sky(KEY, sky, plan, **NUISANCE),
            {"our first mock": lambda: mock(COSMO, on_device, plan)},
            error=None,
            budget_s=1,
        )
    if gradient:
        gradients(f"4 DES-like mocks from {size}", mock, COSMO, on_device, plan)


def sphere_and_seconds(nside):
    return timed(lambda: jl.Sphere(nside))


def main():
    untuned, small, large = map(sphere_and_seconds, (48, 64, 256))
    shear_planes(*untuned, 11, 5)
    shear_planes(*large, 68, 23, targets={RIVAL: 4})
    des_mocks(*untuned, 11, skies=3)
    des_mocks(*small, 12, gradient=True)
    des_mocks(*large, 33, redraw=True)


if __name__ == "__main__":
    main()
