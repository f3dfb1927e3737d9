"""Moments and wavelet scattering, against NumPy, healpy and Kymatio.

The references sum over every pixel. The difference is what the coarse grids cost: the
root mean square over the coefficients, in units of their scatter between skies. Kymatio
has no masks and gets the convergence, padded periodically; its difference is relative.
"""

import jax
import numpy as np

from benchmarks.gradients import compare_gradient
from benchmarks.harness import compare, optional, timed
from benchmarks.reference import moments as reference
from benchmarks.reference.harmonic import patch_shear
from jaxlens.geometry import Patch, Sphere
from jaxlens.summaries.moments import MomentPlan, map_moments
from jaxlens.summaries.scattering import ScatteringPlan, wavelet_scattering
from jaxlens.survey import des_like_mask

OCTAVES = 2.0 ** np.arange(5)


def in_scatters(result, expected):
    return float(np.sqrt(np.mean(((result - expected) / np.std(expected, 0)) ** 2)))


def run(title, summary, build, gamma, mask, name, one_sample):
    """Time `summary` against `one_sample(gamma, mask)` of a reference."""
    plan, seconds = timed(build)
    inputs = jax.device_put((gamma.astype(np.complex64), plan, mask.astype(np.float32)))
    measure = jax.jit(lambda *inputs: summary(*inputs, iterations=0).vector)
    compare(
        title,
        lambda: measure(*inputs),
        {name: lambda: np.array([one_sample(*x) for x in zip(gamma, mask, strict=True)])},
        error=in_scatters,
        budget_s=1,
        plan_s=seconds,
    )
    return inputs


def patch(rng):
    """Noisy shear of lognormal maps, with a fifth of each block masked."""
    geometry, shape = Patch((64, 64), 12.0), (32, 4, 64, 64)
    amplitude = (0.02 + np.hypot.outer(*[np.fft.fftfreq(64)] * 2)) ** -0.7
    field = np.fft.ifft2(np.fft.fft2(rng.normal(size=shape)) * amplitude).real
    gamma = patch_shear(np.exp(0.6 * field / field.std())) + rng.normal(0, 0.5, (*shape, 2)) @ [
        1,
        1j,
    ]
    mask = np.roll(np.kron(rng.random((32, 1, 16, 16)) > 0.2, np.ones((4, 4))), (1, 1), (2, 3))
    title, wavelets = "32 blocks of 4 bins, 64x64", reference.morlets((64, 64), 4)
    shear, *rest = run(
        f"Moments, 5 scales, {title}",
        *(map_moments, lambda: MomentPlan(geometry, 6 * OCTAVES), gamma, mask, "NumPy"),
        lambda gamma, mask: reference.patch_moments(gamma, 12.0, 6 * OCTAVES, mask),
    )
    compare_gradient(f"moments, {title}", lambda x, rest: map_moments(x, *rest), shear, rest)
    _, plan, _ = run(
        f"Scattering, 4 scales, {title}",
        *(wavelet_scattering, lambda: ScatteringPlan(geometry), gamma, mask, "NumPy"),
        lambda gamma, mask: reference.patch_scattering(gamma, wavelets, mask),
    )
    if peer := optional("kymatio.scattering2d.frontend.numpy_frontend"):
        kappa = np.float32(reference.flat_convergence(gamma))
        transform = peer.ScatteringNumPy2D(4, (64, 64), L=4, pre_pad=True, out_type="list")
        on_device = jax.device_put(kappa)
        compare(
            f"Scattering of real maps, {title}",
            lambda: wavelet_scattering(on_device, plan).vector,
            {"Kymatio": lambda: kymatio_vector(transform, kappa)},
            error=lambda result, expected: float(np.sqrt(np.mean((result / expected - 1) ** 2))),
            budget_s=1,
        )


def kymatio_vector(transform, kappa):
    paths = transform(np.pad(kappa, [(0, 0), (0, 0), (16, 16), (16, 16)], "wrap"))
    parts = []
    for scales in ([(j,) for j in range(4)], zip(*np.triu_indices(4, 1), strict=True)):
        means = [np.mean([p["coef"] for p in paths if p["j"] == j], (0, 3, 4)) for j in scales]
        parts.append(np.stack(means, -1).reshape(len(kappa), -1))
    return np.concatenate(parts, 1)


def sphere(rng, nside=48):
    """Noise in the outline of the DES footprint."""
    sky, scales, title = Sphere(nside), 30 * OCTAVES, f"7 skies of 4 bins, nside {nside}"
    gamma = rng.normal(size=(7, 4, *sky.pixel_shape, 2)) @ [1, 1j]
    mask = np.tile(des_like_mask(nside) > 0.5, (7, 1, 1))
    run(
        f"Moments, 5 scales, {title}",
        *(map_moments, lambda: MomentPlan(sky, scales), gamma, mask, "healpy"),
        lambda gamma, mask: reference.sphere_moments(gamma, sky.lmax, scales, mask),
    )
    run(
        f"Scattering, 4 scales, {title}",
        *(wavelet_scattering, lambda: ScatteringPlan(sky), gamma, mask, "healpy"),
        lambda gamma, mask: reference.sphere_scattering(gamma, sky.lmax, 4, mask),
    )


def main():
    patch(np.random.default_rng(0))
    sphere(np.random.default_rng(1))


if __name__ == "__main__":
    main()
