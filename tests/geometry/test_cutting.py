from functools import partial

import chex
import healpy as hp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import treecorr
from jax.test_util import check_grads
from scipy.special import eval_legendre, lpmv

from benchmarks.reference import patches as reference
from jaxlens.geometry import Patch
from jaxlens.geometry.blocks import sky_block_centres
from jaxlens.geometry.cutting import PatchCutter, cut_patches

NSIDE, PATCH = 64, Patch((41, 41), 45.0)
# Both poles, a pole off centre, both sides of ra = 0, and the edge of the polar cap.
RA = np.array([0, 77, 200, 359.9, -3, 123, 45, 290.0])
DEC = np.array([90, -90, 84, 0, -30, 41.8, -65, 20.0])
SMALL = Patch((3, 4), 700.0)
Y, X = np.radians(PATCH.pixel_arcmin / 60) * np.mgrid[-20:21, -20:21]


@pytest.fixture(scope="module")
def plan():
    return PatchCutter(NSIDE, PATCH, RA, DEC)


@pytest.fixture(scope="module")
def frames():
    return np.stack([reference.patch_frames(PATCH, *c) for c in zip(RA, DEC, strict=True)], 1)


@pytest.fixture(scope="module")
def lenses():
    """Convergence and shear of a lens at row 23 and column 16 of each patch."""
    lmax = 2 * NSIDE
    pixels = np.stack(hp.pix2vec(NSIDE, np.arange(12 * NSIDE**2)), -1)
    ell = hp.Alm.getlm(lmax)[0]
    factor = np.sqrt(np.maximum((ell + 2) * (ell - 1), 0) / np.maximum(ell * (ell + 1), 1))
    kappas, gammas = [], []
    for centre in zip(RA, DEC, strict=True):
        theta, phi, _ = reference.patch_frames(PATCH, *centre)
        u = (1 - pixels @ hp.ang2vec(theta[23, 16], phi[23, 16])) / np.radians(2.5) ** 2
        kappas.append((1 - u) * np.exp(-u))  # no net mass, so the shear ends inside the patch
        e_mode = hp.map2alm(kappas[-1], lmax) * factor
        q, u = hp.alm2map_spin([e_mode, 0 * e_mode], NSIDE, 2, lmax)
        gammas.append(q + 1j * u)
    return np.array(kappas), np.array(gammas)


def own_patches(maps, plan):
    """Patch i of map i."""
    return np.array(
        [cut_patches(one, plan, spin=2 * np.iscomplexobj(one))[i] for i, one in enumerate(maps)]
    )


def zonal_mode(ell, theta, phi):
    """Convergence P_ell about a tilted axis, and its shear in the (theta, phi) basis."""
    axis = np.array([0.36, -0.48, 0.8])
    point, south, east = reference.basis(theta, phi)
    radial = np.exp(2j * np.arctan2(east @ axis, south @ axis))
    return eval_legendre(ell, point @ axis), -lpmv(2, ell, point @ axis) / (ell**2 + ell) * radial


@pytest.mark.parametrize(("ell", "tolerance"), [(2, 1e-4), (32, 1e-3), (64, 2e-2)])
def test_cut_matches_closed_form(plan, frames, ell, tolerance):
    kappa, gamma = zonal_mode(ell, *hp.pix2ang(NSIDE, np.arange(12 * NSIDE**2)))
    exact_kappa, exact_gamma = zonal_mode(ell, *frames[:2])
    for maps, exact in [(kappa, exact_kappa), (gamma, exact_gamma * np.exp(-2j * frames[2]))]:
        error = np.linalg.norm(
            cut_patches(maps, plan, spin=2 * np.iscomplexobj(maps)) - exact, axis=(1, 2)
        )
        assert np.all(error < tolerance * np.linalg.norm(exact, axis=(1, 2)))


@pytest.mark.parametrize(
    ("nside", "order", "dtype", "atol"),
    [
        (1, 2, "float32", 1e-5),
        (3, 8, "float64", 1e-7),
        (300, 6, "complex64", 1e-5),
        (3, 8, "complex128", 1e-7),
    ],
)
def test_cut_matches_reference(nside, order, dtype, atol):
    noise = np.random.default_rng(0).normal(size=(2, 2, 12 * nside**2))
    maps = (noise[0] + 1j * noise[1] if "complex" in dtype else noise[0]).astype(dtype)
    with jax.enable_x64(atol < 1e-6):
        plan = PatchCutter(nside, SMALL, RA.reshape(2, 4), DEC.reshape(2, 4), order)
        actual = cut_patches(maps, plan, spin=2 * np.iscomplexobj(maps))
    assert actual.dtype == dtype
    expected = reference.cut_patches(maps, SMALL, RA, DEC, order).reshape(2, 2, 4, 3, 4)
    np.testing.assert_allclose(actual, expected, atol=atol, rtol=0)


def test_columns_run_east_and_rows_north(plan):
    _, east, north = hp.pix2vec(NSIDE, np.arange(12 * NSIDE**2))
    scale = 1 / (1 + (X**2 + Y**2) / 4)
    np.testing.assert_allclose(cut_patches(north, plan)[3], Y * scale, atol=1e-5)
    np.testing.assert_allclose(cut_patches(east, plan)[3], X * scale, atol=2e-3)  # ra is -0.1


def test_uniform_shear_at_the_pole_stays_uniform():
    gamma = np.exp(-2j * hp.pix2ang(16, np.arange(3072))[1])
    cut = cut_patches(gamma, PatchCutter(16, Patch((5, 5), 100.0), 0, 90), spin=2)
    np.testing.assert_allclose(cut, -np.ones((5, 5)), atol=1e-3)


def test_shear_is_tangential_round_a_peak(plan, lenses):
    offset = (X - X[23, 16]) + 1j * (Y - Y[23, 16])
    ring = (abs(offset) > np.radians(2)) & (abs(offset) < np.radians(6))
    tangential = -(own_patches(lenses[1], plan) * np.exp(-2j * np.angle(offset)))[:, ring]
    assert tangential.real.min() > 0.1
    assert abs(tangential.imag).max() < 0.01 * tangential.real.max()


@pytest.mark.parametrize("mode", [1, 1j], ids=["E", "B"])
def test_flat_kaiser_squires_recovers_the_cut_convergence(plan, lenses, mode):
    kappa, gamma = own_patches(lenses[0], plan), own_patches(mode * lenses[1], plan)
    k = np.fft.fftfreq(41)
    recovered = np.fft.ifft2(np.fft.fft2(gamma) * np.exp(-2j * np.arctan2(k[:, None], k)))
    np.testing.assert_allclose(recovered, mode * kappa, atol=5e-3)


def test_flat_correlations_match_those_on_the_sphere(plan, frames, lenses):
    def correlate(gamma, **positions):
        # No separation of the grid lies near an edge, where the projection could move it.
        gg = treecorr.GGCorrelation(min_sep=0.034, max_sep=0.124, nbins=2, brute=True)
        gg.process(treecorr.Catalog(g1=gamma.real, g2=gamma.imag, **positions), num_threads=1)
        return np.array([gg.xip, gg.xim])

    cut = np.asarray(cut_patches(lenses[1][2], plan, spin=2))[2]
    gamma, x, y, theta, phi = (a[::2, ::2].ravel() for a in (cut, X, Y, *frames[:2, 2]))
    flat = correlate(gamma, x=x, y=y)
    # The same lens in closed form, in TreeCorr's (west, north) basis.
    point, south, east = reference.basis(theta, phi)
    peak = hp.ang2vec(*frames[:2, 2, 23, 16])
    u = (1 - point @ peak) / np.radians(2.5) ** 2
    exact = u * np.exp(-u) * np.exp(-2j * np.arctan2(east @ peak, south @ peak))
    curved = correlate(exact, ra=phi, dec=np.pi / 2 - theta, ra_units="rad", dec_units="rad")
    np.testing.assert_allclose(flat, curved, atol=0.02 * curved[1].max())


def test_transformations():
    rng = np.random.default_rng(1)
    gamma = jnp.asarray(rng.standard_normal((2, 1536), np.float32).view(np.complex64))
    plans = [PatchCutter(8, SMALL, [ra, 9], [dec, -5], 4) for ra, dec in [(50, 10), (0, 80)]]
    traced_once = jax.jit(
        chex.assert_max_traces(
            lambda *a: jax.vmap(partial(cut_patches, spin=2), (0, None))(*a), n=1
        )
    )
    expected = reference.cut_patches(np.asarray(gamma), SMALL, [50, 9], [10, -5], 4)
    np.testing.assert_allclose(traced_once(gamma, plans[0]), expected, atol=1e-5)
    polar = traced_once(gamma, plans[1])

    def cut(maps):
        return cut_patches(maps, plans[1], spin=2)

    check_grads(cut, (gamma,), order=1, modes=("fwd", "rev"), eps=0.1)
    (back,) = jax.linear_transpose(cut, gamma)(polar.conj())
    np.testing.assert_allclose((back * gamma).sum(), (abs(polar) ** 2).sum(), rtol=1e-5)


@pytest.mark.parametrize("dtype", [">f4", ">f8", ">i4", "uint8"])
def test_other_dtypes(plan, dtype):
    np.testing.assert_allclose(
        cut_patches(np.full(12 * NSIDE**2, 200, dtype), plan), 200, rtol=1e-5
    )


@pytest.mark.parametrize("value", [np.nan, np.inf, hp.UNSEEN])
def test_bad_pixels_raise(plan, value):
    maps = np.zeros(12 * NSIDE**2)
    maps[7] = value
    with pytest.raises(ValueError, match="maps holds NaN"):
        cut_patches(maps, plan)


def test_map_of_another_resolution_raises(plan):
    with pytest.raises(ValueError, match=r"\(768,\).*nside 64"):
        cut_patches(np.zeros(768), plan)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nside": 2.5}, "nside"),
        ({"order": 3}, "order"),
        ({"dec_deg": 91}, "dec_deg"),
        ({"ra_deg": np.nan}, "ra_deg"),
        ({"ra_deg": [[1], [2]], "dec_deg": [1, 2]}, "one shape"),
        ({"ra_deg": []}, "empty"),
        ({"patch": Patch((100, 100), 60.0)}, "100 degrees"),
    ],
)
def test_bad_plans_raise(change, message):
    with pytest.raises(ValueError, match=message):
        PatchCutter(**{"nside": 4, "patch": SMALL, "ra_deg": 0, "dec_deg": 0} | change)


def test_blocks_come_in_groups_and_do_not_overlap():
    ra, dec = sky_block_centres()
    assert ra.shape == dec.shape == (27, 4)
    assert np.all(dec == dec[:, :1])
    outline = Patch((33, 33), 24.0)  # pixel centres out to the edges of 12.8 degrees
    theta, phi, _ = np.stack(
        [reference.patch_frames(outline, *c) for c in zip(ra.flat, dec.flat, strict=True)], 1
    )
    points = reference.basis(theta, phi)[0].reshape(108, -1, 3)
    axes = reference.basis(np.radians(90 - dec.ravel()), np.radians(ra.ravel()))
    for block, (centre, south, east) in enumerate(zip(*axes, strict=True)):
        reach = 2 * np.maximum(abs(points @ south), abs(points @ east))
        touched = (reach <= np.radians(6.6) * (1 + points @ centre)) & (points @ centre > 0)
        assert np.flatnonzero(touched.any(1)).tolist() == [block]
