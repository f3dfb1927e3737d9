"""Peak counts, against healpy on the sphere and SciPy on a patch.

The footprint is that of `benchmarks.spectra`. The difference is the share of the counted peaks
that fall in another bin. Counts have no gradient.
"""

import healpy as hp
import jax
import numpy as np

from benchmarks.harness import compare, timed
from benchmarks.reference import peaks as reference
from benchmarks.spectra import footprint
from jaxlens.geometry import Patch, Sphere
from jaxlens.summaries.peaks import PeakPlan, fit_peak_ranges, peak_counts


def moved(counts, expected):
    return float(np.abs(np.asarray(counts) - expected).sum() / expected.sum())


def run(title, build, heights, *, batch=1, bins=4, eager=False, targets=None):
    """Time mocks of noisy shear against `heights(gamma, plan, radii)`."""
    plan, plan_s = timed(build)
    shape = (batch, bins, *plan.geometry.pixel_shape, 2)
    gamma = (np.random.default_rng(0).normal(0, 0.01, shape) @ [1, 1j]).astype(np.complex64)
    plan = fit_peak_ranges(gamma[0], plan, iterations=0)
    on_device, edges = jax.device_put(gamma), np.asarray(plan.edges)
    radii = np.asarray(plan.radii_arcmin, float)

    def count(gamma, plan):
        return peak_counts(gamma, plan, iterations=0)

    def rival():
        return np.array([reference.histograms(heights(g, plan, radii), edges) for g in gamma])

    ours = count if eager else jax.jit(count)
    peer = "SciPy" if isinstance(plan.geometry, Patch) else "healpy"
    compare(
        f"Peaks, {title}, {bins} bin{'s' * (bins > 1)}, {radii.size} radii{', eager' * eager}",
        lambda: ours(on_device, plan),
        {peer: rival},
        error=moved,
        budget_s=4,
        plan_s=plan_s,
        targets=targets,
    )


def sphere(nside, **options):
    finer, sky = 2 ** (nside - 1).bit_length(), Sphere(nside)
    mask = footprint(finer)[hp.ang2pix(finer, *hp.pix2ang(nside, np.arange(12 * nside**2)))] > 0.5
    radii = {"radii_arcmin": [30, 60, 120, 221]} if nside <= 64 else {}
    neighbours = reference.sphere_neighbours(mask)
    run(
        f"DES mask, nside {nside}",
        lambda: PeakPlan(sky, mask, **radii),
        lambda gamma, _, radii: reference.sphere_heights(gamma, mask, radii, 2 * nside, neighbours),
        **options,
    )


def patch(shape, masked=False, batch=1, **options):
    mask = np.random.default_rng(1).random(shape) > 0.01 if masked else None
    patches = f"{batch} {'masked ' * masked}patch{'es' * (batch > 1)}"
    run(
        f"{patches} of {shape[0]} x {shape[1]}",
        lambda: PeakPlan(Patch(shape, 6.0), mask),
        lambda g, plan, radii: reference.patch_heights(g, 6.0, radii, mask, plan.padded_shape),
        batch=batch,
        **options,
    )


def patches():
    patch((256, 256), targets={"SciPy": 3})
    patch((100, 176), masked=True, batch=3, eager=True)
    patch((512, 512), bins=1)


def main():
    patches()
    sphere(48, eager=True)
    sphere(64, targets={"healpy": 3})
    sphere(256, targets={"healpy": 3})


if __name__ == "__main__":
    main()
