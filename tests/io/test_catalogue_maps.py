"""The signs, noise and storage of maps made from catalogues."""

import tracemalloc
from pathlib import Path

import healpy as hp
import jax
import numpy as np
import pytest
import treecorr
from astropy.io import fits

import jaxlens as jl
from benchmarks.reference import catalogues as reference
from benchmarks.reference import patches
from jaxlens.io import CatalogueLayout, CatalogueMaps, read_catalogue

DEGREES = {"ra_units": "deg", "dec_units": "deg"}
#: From TreeCorr's (g1, g2), whose axes are (west, north).
SIGNS = {"treecorr": (1, 1), "healpix": (-1, 1), "iau": (-1, -1), "dorian": (1, -1)}


@pytest.fixture
def read(tmp_path):
    def write_and_read(ra, dec, e1, e2, weight=1.0, layout=(), **grid):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.h5"
        reference.write_generic(path, *np.broadcast_arrays(ra, dec, e1, e2, weight, 0))
        fields = {"subtract_mean": False, "angle_unit": "deg"} | dict(layout)
        return read_catalogue(path, CatalogueLayout(**reference.GENERIC_LAYOUT | fields), **grid)

    return write_and_read


def lensed(ra, dec, lens, width):
    """TreeCorr's g1 and g2 round a Gaussian lens of central convergence 1; TreeCorr confirms it."""
    point, south, east = patches.basis(np.radians(90 - dec), np.radians(ra))
    centre = patches.basis(np.radians(90 - lens[1]), np.radians(lens[0]))[0]
    x = (np.arccos(point @ centre) / np.radians(width)) ** 2 / 2
    tangential = -np.expm1(-x) / x - np.exp(-x)
    g = -tangential * np.exp(2j * np.arctan2(-south @ centre, -east @ centre))
    ng = treecorr.NGCorrelation(min_sep=1e-6, max_sep=2.1, nbins=1, brute=True)
    ng.process(
        treecorr.Catalog(ra=[lens[0]], dec=[lens[1]], **DEGREES),
        treecorr.Catalog(ra=ra, dec=dec, g1=g.real, g2=g.imag, **DEGREES),
        num_threads=1,
    )
    np.testing.assert_allclose([ng.xi[0], ng.xi_im[0]], [tangential.mean(), 0], atol=1e-6)
    return g.real, g.imag


@pytest.fixture(scope="module")
def sky():
    return jl.Sphere(16)


@pytest.mark.parametrize(("convention", "pixel"), [*zip(SIGNS, [1500, 2, 2700, 500], strict=True)])
def test_a_mass_is_a_positive_e_mode_on_the_sphere(read, sky, convention, pixel):
    ra, dec = hp.pix2ang(32, np.arange(12 * 32**2), lonlat=True)
    g1, g2 = lensed(ra, dec, np.add(hp.pix2ang(16, pixel, lonlat=True), 0.01), 10)
    e1, e2 = SIGNS[convention][0] * g1, SIGNS[convention][1] * g2
    maps = read(ra, dec, e1, e2, layout={"convention": convention}, nside=16)
    kappa = np.asarray(jl.convergence_from_shear(maps.gamma[0], sky))
    assert kappa.real.argmax() == pixel
    # The pixel window, the lost monopole and dipole, and curvature take a few per cent.
    assert 0.9 < kappa.real.max() < 1
    assert abs(kappa.imag).max() < 0.01
    binned = jl.bin_catalogue(ra, dec, e1, e2, sky, convention=convention)
    np.testing.assert_allclose(binned.gamma, maps.gamma[0], atol=1e-6)
    np.testing.assert_array_equal(binned.weight, maps.weight[0])


@pytest.mark.parametrize(
    ("convention", "centre"),
    [*zip(SIGNS, [(359, 60), (40, 0), (200, -88), (120, -45)], strict=True)],
)
def test_a_mass_is_a_positive_e_mode_on_a_patch(read, convention, centre):
    def positions(patch):
        theta, phi, _ = patches.patch_frames(patch, *centre)
        return np.degrees([phi, np.pi / 2 - theta])

    patch = jl.Patch((32, 40), 20.0)
    ra, dec = positions(jl.Patch((64, 80), 10.0)).reshape(2, -1)
    g1, g2 = lensed(ra, dec, positions(patch)[:, 18, 16], 0.8)
    e1, e2 = SIGNS[convention][0] * g1, SIGNS[convention][1] * g2
    grid = {"patch": patch, "centres_deg": [centre]}
    maps = read(ra, dec, e1, e2, layout={"convention": convention}, **grid)
    kappa = np.asarray(jl.convergence_from_shear(maps.gamma[0, 0], patch))
    assert np.unravel_index(kappa.real.argmax(), patch.shape) == (18, 16)
    assert 0.9 < kappa.real.max() < 1
    assert abs(kappa.imag[6:-6, 6:-6]).max() < 0.02


def test_overlapping_and_empty_patches(read):
    rng = np.random.default_rng(0)
    ra, dec, e1, e2, w = rng.uniform([-25, 55, -1, -1, 1], [25, 80, 1, 1, 2], (2000, 5)).T
    patch, centres = jl.Patch((5, 7), 100.0), [(359, 66), (4, 70), (180, -60)]
    maps = read(ra, dec, e1, e2, w, patch=patch, centres_deg=centres)
    assert maps.gamma.shape == (3, 1, 5, 7)
    assert maps.count[:2].all()
    for n, centre in enumerate(centres):
        gamma, weight = patches.bin_catalogue(ra, dec, -e1 + 1j * e2, w, patch, *centre)
        np.testing.assert_allclose(maps.gamma[n, 0], gamma, atol=1e-6)
        np.testing.assert_allclose(maps.weight[n, 0], weight, rtol=1e-6)
    with pytest.raises(ValueError, match="no galaxy in any patch"):
        read(ra, dec, e1, e2, patch=patch, centres_deg=centres[2:])


@pytest.mark.parametrize("nside", [1, 3, 6, 256])
def test_transport_to_pixel_centres(read, nside):
    rng = np.random.default_rng(nside)
    ra, dec, e1, e2 = rng.uniform([-180, -90, -1, -1], [360, 90, 1, 1], (500, 4)).T
    dec[:20] = np.repeat([89.8, -89.8], 10)
    gamma, *_ = reference.sphere_maps(nside, ra, dec, -e1 + 1j * e2, np.ones(500))
    np.testing.assert_allclose(read(ra, dec, e1, e2, nside=nside).gamma[0], gamma, atol=5e-6)


def test_weighted_mean_and_empty_pixels(read):
    maps = read(
        0, 0, [0.1, 0.3], 0, [1, 3], {"convention": "healpix"}, nside=1, key=jax.random.key(0)
    )
    one = np.arange(12) == 4
    np.testing.assert_allclose(maps.gamma[0], 0.25 * one, rtol=1e-6)
    np.testing.assert_array_equal(maps.weight[0], 4 * one)
    np.testing.assert_allclose(maps.variance[0], (0.1**2 + 0.9**2) / 32 * one, rtol=1e-6)
    np.testing.assert_array_equal(maps.noise[0] != 0, one)
    np.testing.assert_allclose(maps.area_deg2, 41252.96 / 12, rtol=1e-6)
    np.testing.assert_allclose(maps.density_arcmin2 * maps.area_deg2 * 3600, 16 / 10)
    np.testing.assert_allclose(maps.sigma_e, np.sqrt((0.1**2 + 0.9**2) / 20))


def test_float32_poles_and_seam(read):
    ra = np.float32([-1e-7, 2 * np.pi, 1, 1])
    dec = np.float32([0, 0, np.pi / 2, -np.pi / 2])
    maps = read(ra, dec, 0.1, 0, layout={"angle_unit": "rad"}, nside=1)
    assert maps.count[0].tolist() == [1, 0, 0, 0, 2, 0, 0, 0, 1, 0, 0, 0]
    np.testing.assert_allclose(abs(maps.gamma[0, [0, 4, 8]]), 0.1, rtol=1e-6)


def test_sums_keep_small_weights_and_memory_is_that_of_a_chunk(tmp_path):
    peaks = []
    for rows in (2**14, 2**19):
        weight = np.float32(np.r_[2**24, np.ones(rows)])
        path = tmp_path / f"{rows}.h5"
        reference.write_generic(path, *np.broadcast_arrays(90, 0, 0.1, 0, weight, 0))
        tracemalloc.start()
        layout = CatalogueLayout(**reference.GENERIC_LAYOUT)
        maps = read_catalogue(path, layout, nside=1, chunk_rows=2**12)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert maps.weight.sum() == 2**24 + rows
    assert peaks[1] < peaks[0] + 2**18


def test_nine_galaxies_of_sigma_0_3_give_noise_of_0_1(read, sky):
    ra, dec = np.repeat(hp.pix2ang(16, np.arange(3072), lonlat=True), 9, 1)
    e1, e2 = np.random.default_rng(0).normal(0, 0.3 * 0.7, (2, len(ra)))
    options = {"layout": {"response": 0.7, "subtract_mean": True}, "nside": 16}
    maps, other = (read(ra, dec, e1 + 0.2, e2, key=jax.random.key(n), **options) for n in (0, 1))
    np.testing.assert_allclose([maps.sigma_e[0], 3 * maps.variance.mean() ** 0.5], 0.3, rtol=0.01)
    parts = np.concatenate(
        [f(x) for x in (maps.gamma, maps.noise, other.noise) for f in (np.real, np.imag)]
    )
    np.testing.assert_allclose(parts.std(1), 0.1, rtol=0.04)
    np.testing.assert_allclose(np.corrcoef(parts), np.eye(6), atol=0.07)
    np.testing.assert_allclose(np.mean(abs(maps.noise) ** 2 / (2 * maps.variance)), 1, rtol=0.05)
    np.testing.assert_allclose(maps.density_arcmin2, 9 / hp.nside2pixarea(16, True) / 3600)
    e = reference.corrected_shapes(e1, e2, None, 0.7)
    shapes = jl.ShapeCatalogue(sky, ra, dec, e.real, e.imag, 0 * ra, correction=(1, 0))
    np.testing.assert_allclose(shapes.variance, maps.variance, rtol=1e-5)


def test_pixel_pairs_match_treecorr(read):
    """With one galaxy at the centre of each pixel, the map's correlation is the catalogue's."""
    patch = jl.Patch((7, 7), 2.0)
    theta, phi, _ = patches.patch_frames(patch, 10, -80)
    ra, dec = np.degrees([phi, np.pi / 2 - theta]).reshape(2, -1)
    e1, e2, w = np.random.default_rng(0).uniform([-1, -1, 1], [1, 1, 3], (49, 3)).T
    maps = read(ra, dec, e1, e2, w, patch=patch, centres_deg=[(10, -80)])
    gg = treecorr.GGCorrelation(min_sep=1.5, max_sep=13.5, nbins=2, sep_units="arcmin", brute=True)
    gg.process(treecorr.Catalog(ra=ra, dec=dec, g1=e1, g2=e2, w=w, **DEGREES), num_threads=1)
    plan = jl.CorrelationPlan(patch, [1.5, 4.5, 13.5])
    xi = jl.shear_correlation(maps.gamma[0], plan, maps.weight[0])
    np.testing.assert_allclose([xi.xi_plus[0], xi.xi_minus[0]], [gg.xip, gg.xim], atol=1e-6)


def test_cosmos_groups_have_treecorrs_tangential_shear(data_dir, read):
    folder = data_dir / "cosmos_hst"
    ra, dec, e1, e2, w = (
        fits.getdata(folder / f"{name}.fits") for name in ("ra", "dec", "e1", "e2", "nhweight_int")
    )
    groups = np.loadtxt(folder / "xray.txt", usecols=(1, 2))
    ng = treecorr.NGCorrelation(
        min_sep=0.3, max_sep=3, nbins=1, sep_units="arcmin", bin_slop=0, angle_slop=0
    )
    ng.process(
        treecorr.Catalog(ra=groups[:, 0], dec=groups[:, 1], **DEGREES),
        treecorr.Catalog(ra=ra, dec=dec, g1=e1, g2=e2, w=w, **DEGREES),
        num_threads=1,
    )
    maps = read(ra, dec, e1, e2, w, patch=jl.Patch((128, 128), 0.05), centres_deg=groups)
    y, x = 0.05 * (np.indices((128, 128)) - 63.5)
    weight = maps.weight * (np.hypot(x, y) >= 0.3) * (np.hypot(x, y) < 3)
    stacked = np.average(-maps.gamma * np.exp(-2j * np.arctan2(y, x)), weights=weight)
    assert stacked.real > 0.006
    # The shape noise is 9e-4; pixels move a few galaxies across the edges of the ring.
    np.testing.assert_allclose(stacked, ng.xi[0] - 1j * ng.xi_im[0], atol=1.5e-4)


@pytest.mark.parametrize(("name", "pixel", "sign"), [("sphere", 4, 1), ("patch", 1, -1)])
def test_version_1_opens_and_saves_again(tmp_path, name, pixel, sign):
    path = Path(__file__).parent / "references" / f"catalogue_maps_{name}_v1.npz"
    first = CatalogueMaps.load(path)
    first.save(tmp_path / "maps.npz")
    with pytest.raises(FileExistsError):
        first.save(tmp_path / "maps.npz")
    for maps in (first, CatalogueMaps.load(tmp_path / "maps.npz")):
        np.testing.assert_allclose(
            maps.gamma[..., pixel].ravel(), sign * np.array([-0.25, 0.6j]), 1e-6
        )
        np.testing.assert_allclose(maps.variance[..., pixel].ravel(), [0.025625, 0.1], 1e-6)
        assert maps.weight[..., pixel].ravel().tolist() == [4, 4]
        assert (maps.response.tolist(), maps.galaxies.tolist()) == ([1, 0.5], [2, 2])
        assert (maps.rows, maps.files) == (4, ("four.fits",))
        assert (maps.layout.edges, maps.layout.select) == ((0, 0.5, np.inf), ("w > 0",))
        if name == "sphere":
            assert (maps.patch, maps.centres_deg, maps.key_data.tolist()) == (None, None, [0, 7])
            assert np.flatnonzero(maps.noise).tolist() == [4, 16]
        else:
            assert (maps.patch.shape, maps.patch.pixel_arcmin, maps.noise) == ((1, 3), 10, None)
            assert maps.centres_deg.tolist() == [[0, 0]]
