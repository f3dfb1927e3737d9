"""Pseudo-Cl and apodisation against NaMaster's benchmark files and stored results."""

from pathlib import Path

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits

from benchmarks.harness import peak_error
from benchmarks.reference.spectra import seeded_shear
from jaxlens.geometry import Patch, Sphere
from jaxlens.summaries.apodisation import apodise
from jaxlens.summaries.pseudo_cl_plan import PseudoClPlan
from jaxlens.summaries.spectra import cross_pseudo_cl, pseudo_cl

STORED = np.load(Path(__file__).parent / "references" / "namaster.npz")
NOISE_TT, NOISE_EE = 1.12008244e-8, 8.78144636e-10


def assert_matches_files(prefix, plan, t, gamma, tt_noise, ee_noise):
    results = {
        "00": pseudo_cl(t[None], plan, 3, **tt_noise),
        "02": cross_pseudo_cl(t[None], gamma[None], plan, 3),
        "22": pseudo_cl(gamma[None], plan, 3, **ee_noise),
    }
    for spins, result in results.items():
        assert result.values.dtype == np.float32
        assert peak_error(result.values[:, 0], np.loadtxt(f"{prefix}{spins}.txt").T[1:]) < 1e-4


def test_curved_benchmark(data_dir):
    folder = data_dir / "namaster"
    t, q, u = hp.read_map(folder / "mps.fits", field=(0, 1, 2))
    plan = PseudoClPlan(Sphere(64, 191), hp.read_map(folder / "msk.fits"), np.arange(2, 179, 16))
    noise = ({"coupled_noise": level} for level in (NOISE_TT, NOISE_EE))
    assert_matches_files(folder / "bm_nc_np_c", plan, t, q + 1j * u, *noise)
    np.testing.assert_allclose(plan.ell, np.loadtxt(folder / "bm_nc_np_c00.txt")[:, 0], rtol=1e-6)


def test_flat_benchmark(data_dir):
    mask, header = fits.getdata(data_dir / "namaster" / "msk_flat.fits", header=True)
    dy, dx = 60 * abs(header["CDELT2"]), 60 * abs(header["CDELT1"])
    patch = Patch(mask.shape, (dy, dx))
    with pytest.raises(ValueError, match="square pixels"):
        apodise(mask, patch, 600)
    # NaMaster's x axis points the other way.
    t, q, u = (fits.getdata(data_dir / "namaster" / "mps_flat.fits", i)[:, ::-1] for i in range(3))
    plan = PseudoClPlan(patch, mask[:, ::-1], np.arange(2, 503, 20))
    noise = ({"noise_variance": level / patch.pixel_area_sr} for level in (NOISE_TT, NOISE_EE))
    assert_matches_files(data_dir / "namaster" / "bm_f_nc_np_c", plan, t, q + 1j * u, *noise)


def test_des_footprint(data_dir):
    mask = hp.ud_grade(hp.read_map(data_dir / "des_y3" / "DESY3_Mask.fits", dtype=float), 32)
    sky, gamma = Sphere(32, spins=(2,)), seeded_shear(32, 2)
    plan = PseudoClPlan(sky, mask, STORED["edges"])
    assert peak_error(pseudo_cl(gamma, plan, 0).values, STORED["exact"]) < 1e-5
    windows = [plan.windows(name, "ee")[0, :, :65] for name in ("ee", "eb", "be", "bb")]
    assert peak_error(windows, STORED["windows"]) < 1e-5

    plan = PseudoClPlan(sky, mask, STORED["edges"], mask_lmax=95, mask_iterations=3)
    assert peak_error(pseudo_cl(gamma, plan, 0).values, STORED["default"]) < 1e-5


@pytest.mark.parametrize("taper", ["C1", "C2"])
def test_apodisation(taper):
    cases = ("sphere", Sphere(8, spins=()), 1500), ("patch", Patch((12, 17), 60), 210)
    for name, geometry, radius in cases:
        masks = np.stack([STORED[name], np.ones_like(STORED[name])]).astype(np.float32)
        tapered = apodise(masks, geometry, radius, taper)
        np.testing.assert_allclose(tapered[0], STORED[f"{name}_{taper}"], atol=1e-6)
        np.testing.assert_array_equal(tapered[1], 1)
        np.testing.assert_array_equal(masks[0], STORED[name])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((2.0,), "from one pixel"), ((np.nan,), "radius"), ((9, "c1"), "taper")],
)
def test_apodise_refuses(arguments, message):
    with pytest.raises(ValueError, match=message):
        apodise(np.eye(4), Patch((4, 4), 5.0), *arguments)
