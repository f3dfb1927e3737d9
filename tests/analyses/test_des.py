import dataclasses
import json

import jax
import numpy as np
import pytest
from scipy import stats

import jaxlens as jl
from jaxlens.analyses import cli, des
from jaxlens.analyses.des.design import Design
from jaxlens.analyses.des.sets import Skies

TINY = dataclasses.replace(
    des.SIZES["quick"],
    nside=16,
    shells=6,
    radii_arcmin=(221.0,),
    peak_bins=4,
    compressor_skies=96,
    likelihood_skies=128,
    test_skies=48,
    fiducial_skies=2,
)
COMBINATIONS = ["cl", "cl_peaks", "cl_moments", "cl_cnn"]


def run(out, *options):
    cli.main(["run", "des", "--out", str(out), *map(str, options)])
    return json.loads((out / "results.json").read_text())


def real_survey(data_dir):
    folder = data_dir / "des_y3"
    nz = [folder / f"desy3_nz_metacal_bin{i}.txt" for i in range(1, 5)]
    return "--mask", folder / "DESY3_Mask.fits", "--nz", *nz, "--z-column", "centre"


def test_the_design_follows_table_1_with_independent_parameters():
    priors, design = jl.des_y3_priors(), Design.draw(jax.random.key(0), 256, 2)
    table = design.table(tuple(priors))
    assert table.shape == (2048, 17)
    limits = table.min(0)[[0, 1, 2, 7, 8]], table.max(0)[[0, 1, 2, 7, 8]]
    expected = [0.15, 0.5, -1, -3, -5], [0.52, 1, -1 / 3, 3, 5]
    np.testing.assert_allclose(limits, expected, rtol=0.02)
    np.testing.assert_allclose(table[:, 9:13].mean(0), [-0.0063, -0.0198, -0.0241, -0.0369], 0.01)
    uniform = np.column_stack([p.cdf(x) for p, x in zip(priors.values(), table.T, strict=True)])
    assert abs(np.corrcoef(uniform.T) - np.eye(17)).max() < 0.12
    cells = np.histogram2d(uniform[:, 0], uniform[:, 7], 16)[0]
    assert stats.chisquare(cells.ravel()).pvalue > 0.01
    assert design.row(5, 1)["A_IA"][2] == table[5 * 8 + 6, 7]


def test_options_of_the_survey_are_checked(tmp_path, capsys):
    for arguments, message in (
        (["csst", "--mask", "mask.fits"], "unknown key 'mask'"),
        (["des", "--z-column", "centre"], "files of nz"),
        (["des", "--mask", str(tmp_path / "absent.fits")], "absent.fits"),
    ):
        with pytest.raises(SystemExit):
            cli.main(["run", *arguments, "--out", str(tmp_path)])
        assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.recipe
@pytest.mark.timeout(900)
def test_the_command_runs_every_stage_on_real_files(
    tmp_path, monkeypatch, capsys, data_dir, programs
):
    monkeypatch.setitem(des.SIZES, "quick", TINY)
    # So few skies do not span the paper's strongest alignments, and the report fails there.
    config, out = tmp_path / "survey.toml", tmp_path / "out"
    config.write_text("[priors]\neta_IA = [-2, 2]\n")
    observe = "--observe", data_dir / "nbody" / "run_a"
    results = run(out, "--config", config, *real_survey(data_dir), *observe)
    # Two models, with and without baryons; the maps, summaries and compressors; the observation.
    assert [name for name, *_ in programs()].count("jit__over_rows") <= 6
    assert des.table(results) in capsys.readouterr().out
    assert results["parameters"] == ["Omega_m", "S8", "w0"]
    np.testing.assert_allclose(results["truth"], [0.3, 0.8, -1], 1e-5)
    assert list(results["summaries"]) == COMBINATIONS
    assert results["footprint_overlap"] < 0.01
    for summary in results["summaries"].values():
        assert summary["log_posterior"] > summary["log_prior"] + 0.3
        covariance = np.array(summary["covariance"])
        np.testing.assert_allclose(summary["fom"], np.linalg.det(covariance[:2, :2]) ** -0.5, 1e-3)
        dark_energy = np.linalg.det(covariance[::2, ::2]) ** -0.5
        np.testing.assert_allclose(summary["fom_dark_energy"], dark_energy, 1e-3)
        assert summary["r_hat"] < 1.05
        excess = summary["log_posterior"] - results["summaries"]["cl"]["log_posterior"]
        np.testing.assert_allclose(summary["gain"], np.exp(excess))
        marginal = summary["validation"]["marginal"]
        assert summary["log_posterior"] == pytest.approx(marginal["log_posterior"])
        assert all(c["passed"] is not None for c in summary["validation"]["checks"].values())
    models = [
        f"{stem}_{name}.npz" for stem in ("likelihood", "alignments") for name in COMBINATIONS
    ]
    models += [f"compressor_{name}.npz" for name in ("cl", "peaks", "moments", "cnn")]
    others = ["alignments.png", "corner.png", "tarp.png", "results.json", "validation.txt"]
    others.append("job.npz")
    assert sorted(path.name for path in out.iterdir()) == sorted(models + others)


@pytest.mark.recipe
def test_mocks_have_the_spectra_of_the_nbody_sky(data_dir):
    shells = jl.io.read_shells(data_dir / "nbody" / "run_a")
    mocks, design = des.Mocks(des.SIZES["quick"], shells), Design.fiducial(24)
    for name, value in {"Omega_m": 0.3, "S8": 0.8, "w0": -1.0}.items():
        design.skies[name][:] = value
    bands = jl.PseudoClPlan(mocks.sphere, mocks.share, [8, 40, 80, 129])

    def spectra(sky):
        gamma = mocks.observe(None, sky, design.row(0))
        return np.asarray(jl.pseudo_cl(gamma, bands, 0).ee).mean(0)[:, 1:]

    keys = jax.random.split(jax.random.key(0), 24)
    expected = np.array([spectra(mocks.sky(key, design.row(0))) for key in keys])
    observed = spectra(mocks.sky_of_shells(keys[0], design.row(0), shells))
    # The run is known to be within 5% of halofit on these scales.
    allowed = 0.05 * expected.mean(0) + 2 * expected.std(0)
    np.testing.assert_array_less(abs(observed - expected.mean(0)), allowed)


@pytest.mark.recipe
def test_a_sky_depends_on_its_row_alone():
    mocks, key = des.Mocks(TINY), jax.random.key(1)
    skies = Skies(mocks, TINY, jl.des_y3_priors())
    many, few = (skies.draw(key, Design.fiducial(count)) for count in (5, 3))
    np.testing.assert_array_equal(many[:12], few)
    assert len(np.unique(many[..., np.argmax(mocks.share)])) == 5 * 4 * 4


@pytest.mark.recipe
@pytest.mark.parametrize("edge", [1.0, 0.6])
def test_the_shared_transform_gives_each_summary_of_the_public_functions(edge):
    sphere, rng = jl.Sphere(16), np.random.default_rng(0)
    share = jl.des_like_mask(16) * rng.choice([edge, 1.0], 3072)
    gamma = ((share > 0) * (rng.normal(size=(2, 4, 3072, 2)) @ [0.01, 0.01j])).astype(np.complex64)
    arrays = {"share": share, "variance": np.full((4, 3072), 1e-5), "noise_peaks": np.zeros(40)}
    ranges = jl.fit_peak_ranges(gamma, des.Summaries(sphere, TINY, arrays, False).peaks).ranges
    summaries = des.Summaries(sphere, TINY, arrays | {"peak_ranges": ranges}, False)
    found = jax.device_get(summaries(jax.numpy.asarray(gamma)))

    cl = jl.pseudo_cl(gamma, summaries.spectra, 0, noise_variance=1e-5)
    expected = np.stack([cl.ee, cl.bb], axis=-1).reshape(2, -1)
    np.testing.assert_allclose(found["cl"], expected, atol=1e-5 * abs(expected).max())
    peaks = np.reshape(jl.peak_counts(gamma, summaries.peaks, iterations=0), (2, -1))
    assert peaks.sum() > 50
    np.testing.assert_array_equal(found["peaks"], peaks)
    kappa = np.asarray(jl.convergence_from_shear(gamma, sphere, 0)) * (share > 0)
    faces = jl.to_faces(100 * np.concatenate([kappa.real, kappa.imag], axis=1), summaries.faces)
    np.testing.assert_allclose(found["cnn"], faces.swapaxes(1, 2), 1e-3, 1e-5)


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("nbody", [False, True])
def test_the_quick_size_is_calibrated_and_informative(tmp_path, request, nbody):
    folder = request.getfixturevalue("data_dir") / "nbody" / "run_a" if nbody else None
    results = run(tmp_path, *(["--observe", folder] if nbody else []))
    for summary in results["summaries"].values():
        assert summary["calibrated"]
        assert summary["log_posterior"] > summary["log_prior"] + 1
        assert summary["footprints"][0]["credibility"] < 0.95
