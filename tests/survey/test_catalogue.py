import runpy
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import treecorr
from jax.test_util import check_grads

from benchmarks.reference import patches as reference
from benchmarks.reference.catalogues import sphere_maps
from jaxlens.geometry import Patch, Sphere
from jaxlens.geometry.projection import sky_to_pixel
from jaxlens.survey.catalogue import bin_catalogue

PATCH = Patch((5, 7), 120.0)
E1, E2, WEIGHTS = np.random.default_rng(0).uniform(0.1, 1, size=(3, 35)).astype(np.float32)


def one_per_pixel(ra_deg, dec_deg):
    theta, phi, _ = reference.patch_frames(PATCH, ra_deg, dec_deg)
    return np.degrees(phi).ravel(), 90 - np.degrees(theta).ravel()


def binned(centre=(359, 60), **changes):
    ra, dec = one_per_pixel(*centre)
    arguments = {"ra_deg": ra, "dec_deg": dec, "e1": E1, "e2": E2, "weights": WEIGHTS}
    arguments |= {"centre_ra_deg": centre[0], "centre_dec_deg": centre[1], "convention": "healpix"}
    return bin_catalogue(geometry=PATCH, **arguments | changes)


@pytest.mark.parametrize("centre", [(359, 60), (30, 90), (200, -87)])
def test_matches_reference(centre):
    rng = np.random.default_rng(1)
    ra = centre[0] + rng.uniform(-30, 30, 35)
    dec = np.clip(centre[1] + rng.uniform(-7, 7, 35), -89.9, 89.9)
    actual = binned(centre, ra_deg=ra, dec_deg=dec, e1=E1.astype(">f8"))
    gamma, weight = reference.bin_catalogue(ra, dec, E1 + 1j * E2, WEIGHTS, PATCH, *centre)
    assert 0 < weight.sum() < 0.99 * WEIGHTS.sum()
    np.testing.assert_allclose(actual.gamma, gamma, atol=1e-6)
    np.testing.assert_allclose(actual.weight, weight, rtol=1e-6)


def test_sky_to_pixel_inverts_the_projection():
    found = sky_to_pixel(*one_per_pixel(1, -88), PATCH, centre_ra_deg=1, centre_dec_deg=-88)
    np.testing.assert_allclose(found, np.indices(PATCH.shape).reshape(2, -1), atol=1e-10)


def test_treecorr_convention_keeps_tangential_and_cross_shear():
    ra, dec = one_per_pixel(359, 60)
    units = {"ra_units": "deg", "dec_units": "deg"}
    ng = treecorr.NGCorrelation(min_sep=1, max_sep=20, nbins=1, sep_units="deg", brute=True)
    ng.process(
        treecorr.Catalog(ra=[359], dec=[60], **units),
        treecorr.Catalog(ra=ra, dec=dec, g1=E1, g2=E2, **units),
        num_threads=1,
    )
    y, x = np.mgrid[-2:3, -3:4]
    tangential = -np.asarray(binned(convention="treecorr").gamma) * np.exp(-2j * np.arctan2(y, x))
    # TreeCorr looks out at the sky, which mirrors the cross component.
    expected = ng.xi[0] - 1j * ng.xi_im[0]
    np.testing.assert_allclose(tangential[(x != 0) | (y != 0)].mean(), expected, atol=1e-6)


def test_iau_position_angles_run_from_north_to_east():
    angle = np.full(35, np.radians(22.5))
    gamma = binned(e1=np.cos(2 * angle), e2=np.sin(2 * angle), convention="iau").gamma[2, 3]
    np.testing.assert_allclose(gamma, np.exp(2j * np.radians(90 - 22.5)), atol=1e-6)


def test_weighted_mean_and_empty_pixels():
    def bin_three(e1, weights):
        place = {"ra_deg": [10] * 3, "dec_deg": [0] * 3, "convention": "treecorr"}
        return binned((10, 0), e1=e1, e2=[0, 0, 0], weights=weights, **place)

    for ignored in (0.0, np.nan, np.inf, -1.6375e30):
        e1, weights = jnp.array([0.1, 0.3, ignored]), jnp.array([1.0, 3.0, 0.0])
        maps = bin_three(e1, weights)
        np.testing.assert_allclose(maps.gamma, np.pad([[0.25]], ((2, 2), (3, 3))), atol=1e-7)
        np.testing.assert_array_equal(maps.weight, np.pad([[4]], ((2, 2), (3, 3))))
        slopes = jax.grad(lambda *a: bin_three(*a).gamma.real.sum(), (0, 1))(e1, weights)
        np.testing.assert_allclose(slopes[0], [0.25, 0.75, 0], atol=1e-7)
        assert np.isfinite(slopes[1]).all()


def test_sphere_matches_reference():
    ra, dec = np.random.default_rng(1).uniform([0, -90], [360, 90], (35, 2)).T
    actual = bin_catalogue(ra, dec, [E1, E2], E2, Sphere(1), weights=WEIGHTS, convention="iau")
    for n, e1 in enumerate([E1, E2]):
        gamma, weight, *_ = sphere_maps(1, ra, dec, e1 - 1j * E2, WEIGHTS)
        np.testing.assert_allclose(actual.gamma[n], gamma, atol=1e-6)
        np.testing.assert_allclose(actual.weight[n], weight, rtol=1e-6)


def test_empty_pixels_of_the_sphere_have_finite_gradients():
    sky, one = Sphere(1), np.arange(12) == 4

    def gamma(e1, weights):
        maps = bin_catalogue([0, 0], [0, 0], e1, [0, 0], sky, weights=weights, convention="healpix")
        return maps.gamma.real

    e1, weights = jnp.array([0.1, 0.3]), jnp.array([1.0, 3.0])
    np.testing.assert_allclose(gamma(e1, weights), 0.25 * one, rtol=1e-6)
    slopes = jax.jit(jax.grad(lambda *a: gamma(*a).sum(), (0, 1)))(e1, weights)
    np.testing.assert_allclose(slopes, [[0.25, 0.75], [-0.0375, 0.0125]], rtol=1e-5)
    with pytest.raises(ValueError, match="a Sphere takes neither"):
        bin_catalogue([0], [0], [0], [0], sky, centre_ra_deg=0, convention="iau")


def test_transformations():
    def gamma(e1, weights):
        return binned(e1=e1, weights=weights).gamma

    batched = jax.jit(jax.vmap(chex.assert_max_traces(gamma, n=1)))
    e1, weights = np.stack([E1, E2]), np.stack([WEIGHTS, E1])
    np.testing.assert_allclose(batched(e1, weights), gamma(e1, weights), atol=1e-6)
    assert np.isnan(batched(e1, -weights)).all()
    check_grads(jax.jit(gamma), (jnp.asarray(E1), jnp.asarray(WEIGHTS)), order=1, eps=1e-2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"convention": "treecor"}, "convention must be one of .*treecorr"),
        ({"e1": E1[:-1]}, "e1 must be real and end in 35"),
        ({"e2": np.ma.masked_greater(E2, 0.9)}, "e2 holds NaN"),
        ({"weights": -WEIGHTS}, "weights"),
        ({"dec_deg": np.full(35, 150.0)}, "dec_deg"),
        ({"centre_ra_deg": 179, "centre_dec_deg": -60}, "no galaxy"),
        ({"centre_dec_deg": None}, "a Patch needs"),
        ({"centre_ra_deg": [1, 2]}, "single numbers"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        binned(**change)


def test_cosmos_has_mass_at_its_xray_groups(data_dir, tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "cosmos_mass_map.py"))
    stacked, error = example["main"](data_dir / "cosmos_hst", tmp_path)
    assert stacked.real > 5 * error
    assert abs(stacked.imag) < 3 * error
    assert (tmp_path / "cosmos_mass_map.png").is_file()
