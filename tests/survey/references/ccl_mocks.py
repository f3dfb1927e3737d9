"""Write CCL's lensing, cross and alignment spectra of the built-in DES-like bins, and baryons."""

from pathlib import Path

import numpy as np
import pyccl as ccl

import jaxlens as jl

ELL = np.array([60.0, 200, 600, 1500])
K, Z = np.geomspace(0.05, 30, 9), np.array([0, 0.7, 2.0])

cosmo = ccl.Cosmology(
    Omega_c=0.233,
    Omega_b=0.047,
    h=0.7,
    sigma8=0.85,
    n_s=0.965,
    w0=-0.7,
    transfer_function="eisenstein_hu",
)
nz = jl.des_y3_survey().nz
z = np.asarray(nz.z, float)
amplitude = 1.5 * ((1 + z) / 1.62) ** 2.0
lensed, aligned = (
    [ccl.WeakLensingTracer(cosmo, dndz=(z, np.asarray(n, float)), **kind) for n in nz.weights]
    for kind in ({}, {"has_shear": False, "ia_bias": (z, amplitude)})
)
tracers = lensed + aligned
spectra = [[ccl.angular_cl(cosmo, a, b, ELL) for b in tracers] for a in tracers]
baryons = ccl.BaryonsSchneider15(log10Mc=14.079, eta_b=0.5, k_s=55.0)
np.savez(
    Path(__file__).with_suffix(".npz"),
    ell=ELL,
    spectra=spectra,
    k=K,
    z=Z,
    baryons=baryons.boost_factor(cosmo, K * 0.7, 1 / (1 + Z)),
)
