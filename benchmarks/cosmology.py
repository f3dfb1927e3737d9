"""Distances, growth, halofit, Limber spectra, xi+- and Born convergence, against NumPy and CCL."""

import jax
import numpy as np

from benchmarks.gradients import compare_gradient
from benchmarks.harness import compare, optional, timed
from benchmarks.reference import cosmology as reference
from jaxlens.cosmology import (
    Cosmology,
    RedshiftDistribution,
    comoving_distance,
    convergence_spectra,
    growth_factor,
    matter_power,
)
from jaxlens.lensing.born import born_convergence
from jaxlens.summaries.theory import TheoryCorrelationPlan, theory_correlation


def relative_error(actual, expected):
    return float(np.max(np.abs(np.asarray(actual) / expected - 1)))


def ccl_cosmology(ccl, cosmo):
    """A fresh object, so that CCL is timed for a new cosmology, as jaxlens is."""
    return ccl.Cosmology(
        Omega_c=cosmo.Omega_m - cosmo.Omega_b,
        Omega_b=cosmo.Omega_b,
        h=cosmo.h,
        n_s=cosmo.n_s,
        sigma8=cosmo.sigma8,
        w0=cosmo.w0,
        Omega_g=0,
        Neff=0,
        transfer_function="eisenstein_hu",
    )


def correlation_functions(ccl, cosmo, nz):
    """Time only the step from spectra to xi+-; each method gets the multipoles that it needs."""
    edges = np.geomspace(2.5, 250, 21)
    plan, seconds = timed(lambda: TheoryCorrelationPlan(edges))
    spectra = convergence_spectra(cosmo, plan.ell, nz)
    rivals = {}
    if ccl:
        peer, ell = ccl_cosmology(ccl, cosmo), np.geomspace(2, 6e4, 300)
        e_mode = np.float64(convergence_spectra(cosmo, ell, nz)) * (1 - 2 / (ell * (ell + 1)))
        t, dt = np.polynomial.legendre.leggauss(3)
        theta = edges[:-1, None] + np.diff(edges)[:, None] * (t + 1) / 2
        area = theta * dt / (theta @ dt)[:, None]

        def fftlog():
            xi = [
                peer.correlation(ell=ell + 0.5, C_ell=row, theta=theta.ravel() / 60, type=kind)
                for kind in ("GG+", "GG-")
                for row in e_mode
            ]
            return (np.reshape(xi, (-1, *theta.shape)) * area).sum(-1).ravel()

        rivals["CCL, flat sky"] = fftlog
    compare(
        "xi+- from spectra, 10 pairs x 20 bins",
        lambda: theory_correlation(spectra, plan).vector,
        rivals,
        error=relative_error,
        budget_s=0.5,
        plan_s=seconds,
    )

    # A sum over every multipole is affordable only if the spectra end early.
    ell = np.arange(2.0, 1000)
    every = np.float64(convergence_spectra(cosmo, ell, nz)) * np.exp(-((ell / 250) ** 2))
    smoothed = spectra * np.exp(-((plan.ell[None] / 250) ** 2))
    compare(
        "xi+- from spectra smoothed at ell = 250, 10 pairs x 20 bins",
        lambda: theory_correlation(smoothed, plan).vector,
        {"NumPy": lambda: np.ravel(reference.bin_averaged_correlation(every, edges, 16))},
        budget_s=0.5,
        plan_s=seconds,
    )


def main():
    ccl, cosmo = optional("pyccl"), Cosmology(w0=-0.9)
    z, k, ell = np.geomspace(1e-3, 3.6, 32), np.geomspace(1e-4, 1e4, 800), np.geomspace(50, 3e3, 32)
    a, h, shown = 1 / (1 + z), cosmo.h, slice(100, 560)
    linear = np.asarray(matter_power(cosmo, k, 0, linear=True), float)
    nodes = np.linspace(0, 3.6, 300)
    nz = RedshiftDistribution(nodes, [nodes**2 * np.exp(-nodes / s) for s in (0.1, 0.2, 0.3, 0.4)])

    def row(title, ours, with_numpy, with_ccl):
        rivals = {"NumPy": with_numpy}
        if ccl:
            rivals["CCL"] = lambda: with_ccl(ccl_cosmology(ccl, cosmo))
        compare(title, ours, rivals, error=relative_error, budget_s=0.5)

    def aligned(z):
        density = [np.interp(z, nodes, w) / nodes[1] for w in nz.weights]
        return density * reference.alignment_amplitude(cosmo, z, 1, 0)

    def numpy_limber(aligned=None):
        from scipy.interpolate import RectBivariateSpline

        grid = np.expm1(np.linspace(0, np.log1p(3.6), 32))
        spline = RectBivariateSpline(
            grid, np.log(k), np.log(reference.halofit(cosmo, k, linear, grid))
        )

        def power(k, z):
            return np.exp(spline(z, np.log(k), grid=False))

        return reference.convergence_spectra(
            cosmo, ell, nodes[1:], nz.weights[:, 1:], power, (0, 3.6), aligned
        )

    def ccl_limber(peer, **options):
        tables = [(nodes, np.float64(w)) for w in nz.weights]
        bins = [ccl.WeakLensingTracer(peer, dndz=table, **options) for table in tables]
        pairs = zip(*np.triu_indices(len(bins)), strict=True)
        return np.array([ccl.angular_cl(peer, bins[i], bins[j], ell) for i, j in pairs])

    row(
        "Comoving distance, 32 redshifts",
        lambda: comoving_distance(cosmo, z),
        lambda: reference.distance(cosmo, z),
        lambda peer: peer.comoving_radial_distance(a) * h,
    )
    row(
        "Growth factor, 32 redshifts",
        lambda: growth_factor(cosmo, z),
        lambda: reference.growth(cosmo, z),
        lambda peer: peer.growth_factor(a),
    )
    row(
        "Halofit, 32 redshifts x 460 wavenumbers",
        lambda: matter_power(cosmo, k[shown], z[:, None]),
        lambda: reference.halofit(cosmo, k, linear, z)[:, shown],
        lambda peer: peer.nonlin_matter_power(k[shown] * h, a) * h**3,
    )
    row(
        "Limber spectra, 10 pairs x 32 multipoles",
        lambda: convergence_spectra(cosmo, ell, nz),
        numpy_limber,
        ccl_limber,
    )

    row(
        "Limber spectra with alignments, 10 pairs x 32 multipoles",
        lambda: convergence_spectra(cosmo, ell, nz, A_IA=1),
        lambda: numpy_limber(aligned),
        lambda peer: ccl_limber(peer, ia_bias=(nodes, np.ones_like(nodes))),
    )
    correlation_functions(ccl, cosmo, nz)

    batch = Cosmology(Omega_m=np.linspace(0.2, 0.4, 7), w0=-0.9)
    mapped = jax.jit(jax.vmap(lambda cosmo: convergence_spectra(cosmo, ell, nz)))
    each = [Cosmology(Omega_m=value, w0=-0.9) for value in batch.Omega_m]
    compare(
        "Limber spectra of 7 cosmologies, 10 pairs x 32 multipoles",
        lambda: mapped(batch),
        {"CCL": lambda: [ccl_limber(ccl_cosmology(ccl, one)) for one in each]} if ccl else {},
        error=relative_error,
        budget_s=0.5,
    )
    compare_gradient(
        "halofit, 32 redshifts x 460 wavenumbers",
        lambda cosmo, points: matter_power(cosmo, *points),
        cosmo,
        (k[shown], z[:, None]),
    )

    z_edges, sources = np.linspace(0, 3.6, 25), np.array([0.5, 1.0, 2.0, 3.6])
    delta = np.random.default_rng(0).standard_normal((24, 12 * 256**2), np.float32)
    on_device = jax.device_put(delta)
    compare(
        "Born convergence, 24 shells to 4 planes, nside 256",
        lambda: born_convergence(cosmo, on_device, z_edges, sources),
        {"NumPy": lambda: np.float32(reference.lensing_weights(cosmo, z_edges, sources)) @ delta},
        budget_s=1,
    )


if __name__ == "__main__":
    main()
