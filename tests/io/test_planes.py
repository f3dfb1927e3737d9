"""Flat lens planes."""

import numpy as np
import pytest

import jaxlens as jl
from jaxlens.io import read_planes

COUNTS = np.random.default_rng(0).integers(1, 100, (3, 4, 6))
DELTA = COUNTS / COUNTS.mean((1, 2), keepdims=True) - 1
EDGES = np.array([0.0, 0.1, 0.3, 0.7])
STORED = {"Omega_m": 1.0, "sigma8": 0.8, "w0": -1.0, "pixel_arcmin": 2.0}
#: Slabs of 400 Mpc/h where Omega_m = 1, so that chi = 2 (c / H0) (1 - sqrt(a)).
CHI = 400 * np.arange(7) / 2
Z = (1 - CHI / (2 * 2997.92458)) ** -2 - 1
SIGMA = DELTA * (1.5 / 2997.92458**2 * CHI * (1 + Z) * 400)[1::2, None, None]
SLABS = {"sigma": SIGMA, "z": Z[1::2], "chi_mpc_h": CHI[1::2]}


def read(tmp_path, arrays, **options):
    present = {name: x for name, x in (STORED | arrays).items() if x is not None}
    np.savez(tmp_path / "planes.npz", **present)
    return read_planes(tmp_path / "planes.npz", **options)


@pytest.mark.parametrize(
    ("arrays", "edges"),
    [
        ({"counts": COUNTS, "z_edges": EDGES}, EDGES),
        ({"delta": DELTA, "z_edges": EDGES}, EDGES),
        (SLABS, Z[::2]),
    ],
)
def test_every_form_gives_the_overdensity(tmp_path, arrays, edges):
    planes = read(tmp_path, arrays)
    np.testing.assert_allclose(planes.delta, DELTA, atol=1e-6)
    np.testing.assert_allclose(planes.z_edges, edges, rtol=1e-6)
    assert (planes.patch.shape, planes.patch.sides_arcmin) == ((4, 6), (2.0, 2.0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sigma8": None}, "gives no sigma8"),
        ({"Omega_m": 0.3}, "check the cosmology"),
        ({name: array[::2] for name, array in SLABS.items()}, "one is missing"),
        ({"sigma": SIGMA[:2]}, "2 planes, but the redshifts of 3"),
        ({"sigma": SIGMA * np.nan}, "NaN"),
        ({"pixel_arcmin": None, "side_deg": 1.0}, "not square"),
        ({"pixel_arcmin": None}, "pixel_arcmin or side_deg"),
    ],
)
def test_bad_planes_are_named(tmp_path, change, message):
    with pytest.raises(ValueError, match=f"planes.npz.*{message}"):
        read(tmp_path, SLABS | change)


def test_oversize_planes_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"needs 8\.64e-07 GB"):
        read(tmp_path, SLABS, max_gigabytes=1e-7)


def test_lenstools_planes_give_the_published_convergence(data_dir):
    file, cosmo = data_dir / "lenstools" / "lens_planes_256.npz", jl.Cosmology(Omega_m=0.26)
    planes, sources = read_planes(file, cosmology=cosmo), np.array([2400.0, 3839.0])
    assert planes.patch.sides_arcmin == pytest.approx((3.5 * 60 / 256,) * 2)
    z = jl.redshift_at_distance(cosmo, sources)
    kappa = np.asarray(jl.born_convergence(cosmo, planes.delta, planes.z_edges, z))
    np.testing.assert_allclose(kappa.std((1, 2)), [0.011, 0.026], atol=2e-4)
    with np.load(file) as stored:
        weights = np.maximum(0, 1 - stored["chi_mpc_h"] / sources[:, None])
        expected = np.tensordot(weights, stored["sigma"], 1)
    assert np.all((kappa - expected).std((1, 2)) < 2e-3 * expected.std((1, 2)))
