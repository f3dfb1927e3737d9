"""Peak counts, against healpy on the sphere and SciPy on a patch.

The footprint is that of `benchmarks.spectra`. Arguments choose the nside: `64 256` by
default. The difference is the share of the counted peaks that fall in another bin.
"""

import sys

import jax
import numpy as np

from benchmarks.harness import compare
from benchmarks.reference import peaks as reference
from benchmarks.spectra import footprint
from jaxlens.geometry import Patch, Sphere
from jaxlens.summaries.peaks import PeakPlan, fit_peak_ranges, peak_counts


def moved(counts, expected):
    return float(np.abs(np.asarray(counts) - expected).sum() / expected.sum())


def run(title, plan, heights):
    """Time four bins of noisy shear against `heights(gamma, radii)`."""
    noise = np.random.default_rng(0).normal(0, 0.01, (4, *plan.geometry.pixel_shape, 2))
    gamma = (noise @ [1, 1j]).astype(np.complex64)
    plan = fit_peak_ranges(gamma, plan, iterations=0)
    on_device, edges = jax.device_put(gamma), np.asarray(plan.edges)
    radii = np.asarray(plan.radii_arcmin, float)
    count = jax.jit(lambda gamma, plan: peak_counts(gamma, plan, iterations=0))
    peer = "SciPy" if isinstance(plan.geometry, Patch) else "healpy"
    compare(
        f"peaks, {title}, 4 shear bins, {radii.size} radii",
        lambda: count(on_device, plan),
        {f"NumPy and {peer}": lambda: reference.histograms(heights(gamma, radii), edges)},
        error=moved,
        budget_s=8,
    )


def sphere(nside):
    mask = footprint(nside) > 0.5
    options = {"radii_arcmin": [30, 60, 120, 221]} if nside <= 64 else {}
    neighbours = reference.sphere_neighbours(mask)
    run(
        f"nside {nside}",
        PeakPlan(Sphere(nside), mask, **options),
        lambda gamma, radii: reference.sphere_heights(gamma, mask, radii, 2 * nside, neighbours),
    )


def patch():
    plan = PeakPlan(Patch((256, 256), 3.0))
    run("256 x 256", plan, lambda gamma, radii: reference.patch_heights(gamma, 3.0, radii))


def main(nsides=(64, 256)):
    patch()
    for nside in nsides:
        sphere(nside)


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]] or (64, 256))
