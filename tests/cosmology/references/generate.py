"""Store CCL's and CAMB's results for the tests. Needs the `benchmark` extra."""

import itertools
from pathlib import Path

import camb
import numpy as np
import pyccl as ccl

HERE = Path(__file__).parent
FIDUCIAL = (0.3, 0.8, -1.0, 0.7, 0.047, 0.965)


def prior_corners():
    """(Omega_m, sigma8, w0, h, Omega_b, n_s) for arXiv:2511.22851 and arXiv:2403.02314."""
    for Omega_m, sigma8, w0 in itertools.product((0.15, 0.45), (0.5, 1.3), (-1.25, -0.75)):
        yield Omega_m, sigma8, w0, 0.65, 0.05, 0.93
        yield Omega_m, sigma8, w0, 0.75, 0.04, 1.0
    for Omega_m, S8, w0, h in itertools.product((0.15, 0.52), (0.5, 1), (-1, -1 / 3), (0.63, 0.77)):
        yield Omega_m, S8 * (0.3 / Omega_m) ** 0.5, w0, h, 0.02237 / h**2, 0.965


def ccl_cosmology(Omega_m, sigma8, w0, h, Omega_b, n_s):
    return ccl.Cosmology(
        Omega_c=Omega_m - Omega_b,
        Omega_b=Omega_b,
        h=h,
        n_s=n_s,
        sigma8=sigma8,
        w0=w0,
        Omega_g=0,
        Neff=0,
        transfer_function="eisenstein_hu",
    )


def store_power():
    k, z = np.geomspace(1e-3, 50, 32), np.array([0, 0.5, 1, 2, 3.6, 4])
    parameters, a = np.array([FIDUCIAL, *prior_corners()]), 1 / (1 + z)
    rows = []
    for row in parameters:
        cosmo, h = ccl_cosmology(*row), row[3]
        rows.append(
            {
                "chi": cosmo.comoving_radial_distance(a) * h,
                "growth": cosmo.growth_factor(a),
                "linear": cosmo.linear_matter_power(k * h, a) * h**3,
                "halofit": cosmo.nonlin_matter_power(k * h, a) * h**3,
            }
        )
    results = {name: np.float32([row[name] for row in rows]) for name in rows[0]}
    np.savez_compressed(HERE / "ccl_power.npz", parameters=parameters, k=k, z=z, **results)


def store_limber():
    cosmo, h = ccl_cosmology(*FIDUCIAL), FIDUCIAL[3]
    ell = np.geomspace(20, 5000, 8).round()

    def convergence(tracers, **options):
        pairs = zip(*np.triu_indices(len(tracers)), strict=True)
        return [ccl.angular_cl(cosmo, tracers[i], tracers[j], ell, **options) for i, j in pairs]

    z = np.linspace(0, 3, 301)
    nz = np.array([z**2 * np.exp(-((z / scale) ** 1.5)) for scale in (0.3, 0.6)])
    bins = [ccl.WeakLensingTracer(cosmo, dndz=(z, row)) for row in nz]
    # CCL returns the E mode of the shear.
    spin_factor = (ell + 2) * (ell + 1) * ell * (ell - 1) / (ell + 0.5) ** 4
    z_planes = np.array([0.3, 1100.0])
    planes = [ccl.CMBLensingTracer(cosmo, z_source=source, n_samples=2000) for source in z_planes]

    z_edges, shells = np.array([0, 0.2, 0.6, 0.65, 1.6, 3.6]), []
    for near, far in itertools.pairwise(cosmo.comoving_radial_distance(1 / (1 + z_edges))):
        chi, tracer = np.linspace(near, far, 400), ccl.Tracer()
        tracer.add_tracer(cosmo, kernel=(chi, 3 * chi**2 / (far**3 - near**3)))
        shells.append(ccl.angular_cl(cosmo, tracer, tracer, ell))

    settings = camb.set_params(H0=100 * h, ombh2=0.047 * h**2, omch2=0.253 * h**2, mnu=0, ns=0.965)
    settings.set_matter_power(redshifts=np.linspace(3, 0, 16), kmax=40)
    settings.InitPower.As *= (0.8 / camb.get_results(settings).get_sigma8_0()) ** 2
    settings.NonLinear = camb.model.NonLinear_pk
    settings.NonLinearModel.set_params(halofit_version="takahashi")
    table_k, table_z, table = camb.get_results(settings).get_matter_power_spectrum(1e-4, 50, 160)
    spline = ccl.Pk2D(
        a_arr=1 / (1 + np.array(table_z[::-1])),
        lk_arr=np.log(table_k * h),
        pk_arr=np.log(table[::-1] / h**3),
    )
    np.savez_compressed(
        HERE / "ccl_limber.npz",
        ell=ell,
        z=z,
        nz=nz,
        bins=convergence(bins) / spin_factor,
        z_planes=z_planes,
        planes=convergence(planes) / (ell * (ell + 1) / (ell + 0.5) ** 2) ** 2,
        z_edges=z_edges,
        shells=shells,
        camb_k=table_k,
        camb_z=table_z,
        camb_power=np.float32(table),
        camb_bins=convergence(bins, p_of_k_a=spline) / spin_factor,
    )


def store_alignments():
    """NLA spectra and xi+- for four overlapping bins like those of DES, each one shifted."""
    centre, width = np.array([[0.49, 0.66, 0.83, 0.93], [0.14, 0.13, 0.1, 0.14]])[..., None]

    def density(z):
        core = np.exp(-(((np.sqrt(z) - centre) / width) ** 2) / 2) * z / (z + 0.02)
        return core * (1 + 0.2 * np.sin(40 * z)) + 0.2 * z**2 * np.exp(-z / 0.4)

    z, dz = np.arange(0.005, 3, 0.01), np.array([0.018, 0.0, 0.007, 0.033])
    fine, ell = np.linspace(0, 3, 3001), np.geomspace(10, 1e4, 7).round()
    every_ell, edges = np.geomspace(2, 3e5, 400), np.geomspace(2.5, 250, 6)
    t, dt = np.polynomial.legendre.leggauss(8)
    theta = edges[:-1, None] + np.diff(edges)[:, None] * (t + 1) / 2
    area = theta * dt / (theta @ dt)[:, None]
    pairs = list(zip(*np.triu_indices(4), strict=True))
    spin_factor = (ell + 2) * (ell + 1) * ell * (ell - 1) / (ell + 0.5) ** 4
    parameters = np.array([FIDUCIAL, (0.22, 0.95, -0.55, 0.73, 0.042, 0.96)])
    alignments = np.array([(1.0, 0.0), (-2.0, 3.0)])
    ccl.spline_params.ELL_MAX_CORR, ccl.spline_params.K_MAX = 3e5, 1e4
    rows = []
    for row, (A_IA, eta_IA) in zip(parameters, alignments, strict=True):
        cosmo = ccl_cosmology(*row)

        def spectra(left, right, at, cosmo=cosmo):
            options = {"limber_integration_method": "spline"}
            return np.array(
                [ccl.angular_cl(cosmo, left[i], right[j], at, **options) for i, j in pairs]
            )

        lensed, aligned, both = [], [], []
        for nodes, values in zip(fine + dz[:, None], density(fine), strict=True):
            dndz, bias = (nodes, values), (nodes, A_IA * ((1 + nodes) / 1.62) ** eta_IA)
            lensed.append(ccl.WeakLensingTracer(cosmo, dndz=dndz))
            aligned.append(ccl.WeakLensingTracer(cosmo, dndz=dndz, has_shear=False, ia_bias=bias))
            both.append(ccl.WeakLensingTracer(cosmo, dndz=dndz, ia_bias=bias))
        # CCL's E mode has one more factor than the map's: 8% at ell = 2, and 0.5% at 10.
        total = spectra(both, both, every_ell) / (1 - 0.25 / (every_ell + 0.5) ** 2) ** 2
        # CCL's transform is for the flat sky, where the wavenumber of ell is ell + 1/2.
        xi = [
            cosmo.correlation(
                ell=every_ell + 0.5, C_ell=values, theta=theta.ravel() / 60, type=kind
            )
            for kind in ("GG+", "GG-")
            for values in total
        ]
        rows.append(
            {
                "gg": spectra(lensed, lensed, ell) / spin_factor,
                "gi": (spectra(lensed, aligned, ell) + spectra(aligned, lensed, ell)) / spin_factor,
                "ii": spectra(aligned, aligned, ell) / spin_factor,
                "flat_xi": (np.reshape(xi, (2, len(pairs), *theta.shape)) * area).sum(-1),
            }
        )
    np.savez_compressed(
        HERE / "ccl_alignments.npz",
        parameters=parameters,
        alignments=alignments,
        z=z,
        nz=np.float32(density(z)),
        dz=dz,
        ell=ell,
        edges_arcmin=edges,
        **{name: np.float32([row[name] for row in rows]) for name in rows[0]},
    )


if __name__ == "__main__":
    store_power()
    store_limber()
    store_alignments()
