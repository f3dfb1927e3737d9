"""A catalogue of a sky, and a mock of that sky's shells, give the same maps."""

import dataclasses
from types import SimpleNamespace

import healpy as hp
import jax
import numpy as np
import pytest

import jaxlens as jl
from benchmarks import stand_ins
from benchmarks.reference import catalogues
from jaxlens.analyses import csst, des
from jaxlens.analyses.catalogue import footprint, require_e_modes, require_same_noise
from jaxlens.analyses.des.depth import clustering_spectra, without_clustering
from jaxlens.analyses.des.design import Design
from jaxlens.analyses.lightcone import shell_edges
from jaxlens.analyses.suite import Suite

KEY = jax.random.key(0)
pytestmark = pytest.mark.recipe


class StandInSuite(Suite):
    """The mocks ask a suite only for its resolution and its depth."""

    def __init__(self, nside, depth):
        self.runs, self.depth = [SimpleNamespace(native_nside=nside)], depth


def one_lens(nside, lmax):
    """An overdensity with power on every scale, and healpy's shear of it."""
    rng, (ell, m) = np.random.default_rng(0), hp.Alm.getlm(lmax)
    alm = (rng.normal(size=ell.size) + 1j * (m > 0) * rng.normal(size=ell.size)) * (ell > 1)
    alm *= 1e-3 * (ell + 10.0) ** -0.55
    e_mode = alm * np.sqrt(np.maximum((ell + 2) * (ell - 1), 0) / np.maximum(ell * (ell + 1), 1))
    return hp.alm2map(alm, nside), hp.alm2map_spin([e_mode, 0 * e_mode], nside, 2, lmax)


def survey_files(folder, nz, pixels, nside, shear, weights, bias=0.0, **keys):
    """One noise-free galaxy of each bin in each pixel, with an additive bias."""
    bins, pixels = np.repeat(np.arange(len(weights)), len(pixels)), np.tile(pixels, len(weights))
    ra, dec = hp.pix2ang(nside, pixels, lonlat=True)
    e1, e2 = -weights[bins] * shear[0][pixels] + bias, weights[bins] * shear[1][pixels] - bias
    catalogues.write_generic(folder / "cat.h5", ra, dec, e1, e2, np.ones(len(ra)), bins)
    np.savetxt(folder / "nz.txt", np.column_stack([nz.z, np.transpose(nz.weights)]))
    survey = {"nz": folder / "nz.txt", "z_column": "centre"} | keys
    return {"survey": survey, "catalogue": {"files": folder / "cat.h5"} | catalogues.GENERIC_LAYOUT}


def test_on_the_sphere(tmp_path):
    size = dataclasses.replace(des.SIZES["quick"], nside=32, shells=4, radii_arcmin=(221.0,))
    (delta, shear), nz, p = one_lens(256, 512), jl.des_y3_survey().nz, Design.fiducial(1).row(0)
    p |= {name: 0 * x for name, x in p.items() if name.startswith(("A_IA", "m_", "source"))}
    z_edges = des.Mocks(size).z_edges
    weights = np.asarray(jl.lensing_weights(jl.des_y3_cosmology(p), z_edges, nz))[:, 1]
    inside = np.flatnonzero(hp.ud_grade(jl.des_like_mask(32), 256))
    config = des.Config.read(survey_files(tmp_path, nz, inside, 256, shear, weights, 1e-3))

    mocks = des.Mocks(size, None, config, StandInSuite(32, 9.0))
    shells = np.outer([0, 1, 0, 0], hp.ud_grade(delta, 32)).astype(np.float32)
    mock = mocks.observe(None, mocks.sky_of_run(KEY, p, jax.numpy.asarray(shells)), p)[0]
    real = jl.io.read_catalogue(tmp_path / "cat.h5", config.catalogue.columns(), nside=32)
    both = jax.numpy.stack([mock, real.gamma])
    summaries = des.Summaries.fit(KEY, mocks, size, both, of_catalogue=True)
    ee = np.asarray(jl.pseudo_cl(summaries.prepare(both), summaries.spectra, 0).ee)
    np.testing.assert_allclose(ee[0], ee[1], rtol=0.04)
    faces = np.asarray(summaries(both)["cnn"], float)
    # Up to 2% of the power of each is aliased, in its own way.
    assert np.std(faces[0] - faces[1]) < 0.04**0.5 * np.std(faces[1])

    require_same_noise(real, footprint(real, 4), real.variance * 1.01)
    with pytest.raises(ValueError, match=r"noise variance of this catalogue differs by -9\.1%"):
        require_same_noise(real, footprint(real, 4), real.variance * 1.1)
    with pytest.raises(ValueError, match="pixels empty"):
        require_same_noise(real, np.roll(footprint(real, 4), 1), real.variance)


@pytest.mark.parametrize("sphere", [True, False])
def test_a_mirrored_catalogue_is_refused_and_noise_is_not(sphere):
    geometry, survey = jl.Sphere(64) if sphere else jl.Patch((32, 32), 12.0), jl.des_y3_survey()
    share = jl.des_like_mask(64) if sphere else np.asarray(jl.random_mask(KEY, geometry))
    survey, z_edges = survey if sphere else jl.csst_survey(subsets=1), shell_edges(6, 3.6)
    for key in jax.random.split(KEY, 5):
        delta = jl.lognormal_shells(key, jl.Cosmology(), z_edges, geometry)
        kappa = jl.born_convergence(jl.Cosmology(), delta, z_edges, survey.nz)
        gamma = jl.shear_from_convergence(kappa, geometry)
        noisy, noise = (
            jl.add_shape_noise(jax.random.fold_in(key, 9), x, survey, geometry) * share[None]
            for x in (gamma, 0 * gamma)
        )
        require_e_modes(noisy, share, geometry)
        require_e_modes(noise, share, geometry)
        with pytest.raises(ValueError, match=r"check catalogue\.convention"):
            require_e_modes(-noisy.conj(), share, geometry)


def test_the_noise_of_a_mock_is_as_clustered_as_the_catalogues():
    sky, nz, rng = jl.Sphere(64, spins=(0,)), jl.des_y3_survey().nz, np.random.default_rng(0)
    z_edges, share = shell_edges(12, 3.1), jl.des_like_mask(64).astype(np.float32)
    counts = np.array([np.histogram(nz.z, z_edges, weights=w)[0] for w in nz.weights])
    depth = 1 + 0.1 * np.cos(5 * hp.pix2ang(64, np.arange(share.size))[1])
    first, second = (
        1 + counts @ np.asarray(jl.lognormal_shells(key, jl.Cosmology(), z_edges, sky))
        for key in jax.random.split(KEY)
    )
    real = (1 / rng.poisson(1000 * depth * first)).astype(np.float32)
    smooth = without_clustering(real, share, sky, clustering_spectra(nz, z_edges, sky.lmax))

    def scatter(variance):
        return np.log(variance * depth)[:, share > 0].var(1)

    np.testing.assert_array_less(1.5 * scatter(real), scatter(real / second))
    np.testing.assert_allclose(scatter(np.where(share, smooth, 1) / second), scatter(real), 0.2)
    np.testing.assert_allclose(smooth @ share, real @ share, 1e-4)
    assert np.corrcoef(smooth[3, share > 0], 1 / depth[share > 0])[0, 1] > 0.8


def test_in_blocks(tmp_path):
    """The blocks are far from the equator, where north turns within each."""
    size = dataclasses.replace(csst.SIZES["quick"], crop_pixels=16, field_pixels=32, shells=4)
    shear = one_lens(1024, 80)[1]
    nz = jl.csst_survey(subsets=2, z=np.linspace(0.05, 3.65, 37)).nz
    cosmo, z_edges = jl.Cosmology(), np.array([0.0, 0.1])
    weights = np.asarray(jl.lensing_weights(cosmo, z_edges, nz, allow_missing_matter=True))[:, 0]
    centres = np.stack(jl.sky_block_centres(), -1)[1]
    discs = [hp.query_disc(1024, hp.ang2vec(*c, lonlat=True), np.radians(4.6)) for c in centres]
    keys = {"centres_deg": centres.tolist()}
    tables = survey_files(tmp_path, nz, np.concatenate(discs), 1024, shear, weights, **keys)
    config = csst.Config.read(tables)

    mocks = csst.Mocks(size, None, config, StandInSuite(64, 1.0))
    averaged = hp.ud_grade(one_lens(512, 80)[0], 64)[None].astype(np.float32)
    mock = mocks.blocks()(cosmo, averaged, z_edges, mocks.survey)[1, ..., 8:24, 8:24]
    layout = dataclasses.replace(config.catalogue.columns(), subtract_mean=False)
    real = jl.io.read_catalogue(tmp_path / "cat.h5", layout, patch=mocks.crop, **keys).gamma
    assert np.std(real - mock) < 0.04 * np.std(mock)


def test_runs_and_their_lognormal_rest_have_the_power_of_averaged_pixels(tmp_path):
    size = dataclasses.replace(csst.SIZES["quick"], crop_pixels=16, field_pixels=32, shells=8)
    config = csst.Config.read(stand_ins.write_csst_survey(tmp_path, 200_000, 64))
    mocks, p = csst.Mocks(size, None, config, StandInSuite(64, 0.7)), np.float32(csst.FIDUCIAL)
    cosmo, bands = jl.Cosmology(*p), jl.BandPlan(mocks.crop, [50, 110, 220, 330, 450, 640])

    def power(gamma):
        spectra = jl.band_powers(gamma[..., -1:, :, :], bands)
        return np.asarray(spectra.ee + spectra.bb).reshape(-1, 5).mean(0)

    sky, near = jl.Sphere(64, spins=(0,)), mocks.z_edges[: mocks.near + 1]
    window = jl.healpix_window(64, sky.spectrum_ell)
    delta = jl.lognormal_shells(KEY, cosmo, near, sky, window=window)
    run = mocks.blocks()(cosmo, delta, near, mocks.survey)
    keys, model = jax.random.split(KEY, 6 * 27), mocks.model(p)
    rest = jax.lax.map(lambda key: mocks.shear(key, p, model), keys)
    crops = np.concatenate([jl.random_crop(k, run, (16, 16)) for k in keys[:6]])

    fine, sinc = jl.Patch((256, 256), 3.0), np.sinc(np.fft.fftfreq(256))

    def averaged(key):
        delta = jl.gaussian_shells(key, cosmo, mocks.z_edges, fine)
        kappa = jl.born_convergence(cosmo, delta, mocks.z_edges, mocks.survey.nz)
        gamma = jl.shear_from_convergence(kappa[-1], fine)
        # Each fine pixel is an average too.
        gamma = jax.numpy.fft.ifft2(jax.numpy.fft.fft2(gamma) * np.outer(sinc, sinc))
        return gamma.reshape(2, 16, 8, 2, 16, 8).mean((2, 5)).swapaxes(1, 2).reshape(4, 1, 16, 16)

    np.testing.assert_allclose(power(crops + rest), power(jax.lax.map(averaged, keys)), rtol=0.04)
