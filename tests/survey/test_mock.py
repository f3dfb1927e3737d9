from pathlib import Path

import chex
import healpy as hp
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlens as jl
from benchmarks.reference import mocks as reference

KEY = jax.random.key(0)
NSIDE, NPIX = 8, 768
EDGES = np.array([0, 0.1, 0.25, 0.4, 0.5, 0.7, 0.8, 1.0, 1.2, 1.5])
Z = np.arange(0.0025, 1.5, 0.005)
NZ = jl.RedshiftDistribution(Z, [np.exp(-(((Z - c) / 0.2) ** 2)) for c in (0.4, 0.9)])
SURVEY = jl.Survey(NZ, [1.0, 2.0], [0.25, 0.3])
COSMO = jl.Cosmology(Omega_m=0.28, sigma8=0.85, w0=-0.7)
DELTA = np.expm1(0.5 * np.random.default_rng(0).normal(size=(9, NPIX)) - 0.125).astype("f4")
NUISANCE = {"A_IA": 1.5, "eta_IA": 2.0, "m": [-0.1, 0.05], "dz": [0.02, -0.03], "source_bias": 1.2}
CCL = np.load(Path(__file__).parent / "references" / "ccl_mocks.npz")


@pytest.fixture(scope="module")
def sphere():
    return jl.Sphere(NSIDE)


@pytest.fixture(scope="module")
def plan(sphere):
    return jl.MockPlan(sphere, SURVEY)


@pytest.fixture(scope="module")
def sky(plan):
    return jl.trace_sky(KEY, COSMO, DELTA, EDGES, plan)


def assert_close(actual, expected, share):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * abs(expected).max())


def test_a_mock_is_equation_14(plan):
    noise = np.asarray(jl.mock_noise(jax.random.split(KEY)[1], plan))[0]
    actual = jl.mock_shear(KEY, COSMO, DELTA, EDGES, plan, **NUISANCE)
    for b, dz in enumerate(NUISANCE["dz"]):
        z, nz = np.maximum(Z + dz, 1e-6), NZ.weights[b : b + 1]
        options = (1.5, 2.0, NUISANCE["m"][b : b + 1], 1.2, noise[b])
        expected = reference.mock_shear(0.28, -0.7, DELTA.astype(float), EDGES, z, nz, 16, *options)
        assert_close(actual[0, b], expected[0], 5e-4)
    assert abs(noise).std() > 0.02 * abs(actual).std()


def test_without_clustering_it_is_born_and_kaiser_squires(sphere, plan, sky):
    kappa = jl.born_convergence(COSMO, DELTA, EDGES, NZ)
    expected = jl.shear_from_convergence(kappa, sphere, iterations=0)
    assert_close(jl.observe_sky(None, sky, plan, source_bias=0)[0], expected, 1e-5)


@pytest.mark.filterwarnings("ignore:3 footprints")
def test_ragged_footprints_that_overlap_hold_their_part_of_the_whole_sky(sphere, sky):
    mask = np.random.default_rng(1).random(NPIX) < np.linspace(0.5, -0.3, NPIX)
    plan = jl.MockPlan(sphere, SURVEY, mask, footprints=3)
    assert plan.footprints.overlap.any()
    cut = jl.trace_sky(KEY, COSMO, DELTA, EDGES, plan)
    for part, whole in zip(jax.tree.leaves(cut), jax.tree.leaves(sky), strict=True):
        assert_close(part, np.asarray(whole)[0][:, plan.footprints.pixels].swapaxes(0, 1), 1e-5)


@pytest.mark.recipe
def test_multiplane_lensing_is_that_of_raytrace_and_the_rest_stays_first_order(sphere):
    window = np.exp(-np.arange(17) / 16)
    options = {"mask": np.arange(NPIX) < 300, "footprints": 2, "window": window}
    born, plan = (jl.MockPlan(sphere, SURVEY, multiplane=x, **options) for x in (False, True))
    first, traced = (jl.trace_sky(KEY, COSMO, DELTA, EDGES, x) for x in (born, plan))
    for name in "alignment", "overdensity", "clustered_alignment":
        assert_close(getattr(traced, name), getattr(first, name), 1e-5)

    # Each shell's galaxies are a bin of their own, so that its overdensity can weight them.
    holds = np.digitize(Z, EDGES) - 1 == np.arange(9)[:, None]
    weights = (NZ.weights[:, None] * holds).reshape(18, -1)
    lenses = jl.filter_maps(DELTA, sphere, window[sphere.degree], iterations=0)
    gamma = jl.raytrace(COSMO, lenses, EDGES, jl.RedshiftDistribution(Z, weights), sphere).gamma
    gamma = np.reshape(np.asarray(gamma) * weights.sum(1)[:, None], (2, 9, NPIX))
    for name, factor in ("lensing", 1), ("clustered_lensing", DELTA):
        expected = np.asarray(
            plan.footprints.gather(jnp.asarray((gamma * factor).sum(1)))
        ).swapaxes(0, 1)
        change = np.std(expected - getattr(first, name))
        assert np.std(getattr(traced, name) - expected) < 0.05 * change


def test_spectra_of_lensing_and_alignments_match_ccl():
    """Each shell holds one wave of its own, so the mock shows the weight that it gives to each."""
    patch, edges = jl.Patch((1, 128), 10.0), np.expm1(np.linspace(0, np.log(4), 61))
    waves = np.cos(2 * np.pi * np.outer(np.arange(1, 61), np.arange(128)) / 128)
    plan = jl.MockPlan(patch, jl.des_y3_survey())
    sky = jl.trace_sky(KEY, COSMO, waves[:, None], edges, plan, eta_IA=2.0)
    weights = np.concatenate([sky.lensing[0].real, 1.5 * sky.alignment[0].real]) @ waves.T / 64
    spectra = np.einsum(
        "as,bs,sl->abl", weights, weights, jl.shell_spectra(COSMO, CCL["ell"], edges)
    )
    np.testing.assert_allclose(spectra, CCL["spectra"], rtol=0.03)


def test_baryons_match_ccl():
    suppression = jl.baryon_suppression(CCL["k"], CCL["z"][:, None])
    np.testing.assert_allclose(suppression, CCL["baryons"], rtol=1e-5)
    with pytest.raises(ValueError, match="log10_mass"):
        jl.baryon_suppression(1.0, 0.0, log10_mass=1e14)


def test_streams_give_the_same_sky(plan, sky, tmp_path):
    np.save(tmp_path / "shells.npy", DELTA.astype(">f4"))

    def one_buffer():
        # JAX adopts a buffer that is aligned, and does not copy it.
        memory = np.empty(NPIX + 16, "f4")
        buffer = memory[-memory.ctypes.data % 64 // 4 :][:NPIX]
        for shell in DELTA:
            buffer[:] = shell
            yield buffer

    for shells in (np.load(tmp_path / "shells.npy", mmap_mode="r"), one_buffer()):
        streamed = jl.trace_sky(KEY, COSMO, shells, EDGES, plan)
        chex.assert_trees_all_close(streamed, sky, rtol=0, atol=1e-7)
    for count in (0, 4, 8, 10, 11):
        with pytest.raises(ValueError, match=f"holds {count} maps"):
            jl.trace_sky(KEY, COSMO, iter(DELTA[np.arange(count) % 9]), EDGES, plan)


def test_streamed_lognormal_shells_and_their_memory():
    patch, edges = jl.Patch((64, 64), 20.0), np.linspace(0, 1.5, 17)
    # With few nodes of n(z), the maps set the peak of memory, and not the shells' weights.
    survey = jl.Survey(jl.RedshiftDistribution(Z[::5], NZ.weights[:, ::5]), [1.0, 2.0], [0.25, 0.3])
    plan, model = jl.MockPlan(patch, survey), jl.lognormal_model(COSMO, edges, patch)
    stream = jl.stream_lognormal(KEY, model, patch)
    delta = np.asarray(jax.vmap(stream)(np.arange(16)))
    variance = model.shift**2 * np.expm1(model.variance)
    np.testing.assert_allclose(delta[2:].var((1, 2)), variance[2:], rtol=0.25)
    assert abs(np.corrcoef(delta.reshape(16, -1)) - np.eye(16)).max() < 0.15

    with pytest.raises(ValueError, match="holds 16 maps"):
        jl.trace_sky(KEY, COSMO, stream, edges[::2], plan)

    def compiled(copies):
        longer = jax.tree.map(lambda x: np.repeat(x, copies, 0), model)
        arguments = jl.stream_lognormal(KEY, longer, patch), np.linspace(0, 1.5, 16 * copies + 1)
        return jax.jit(jl.trace_sky).lower(KEY, COSMO, *arguments, plan).compile()

    short, long = compiled(1), compiled(3)
    expected = jl.trace_sky(KEY, COSMO, delta, edges, plan)
    chex.assert_trees_all_close(short(KEY, COSMO, stream, edges, plan), expected, atol=1e-6)
    growth = long.memory_analysis().temp_size_in_bytes - short.memory_analysis().temp_size_in_bytes
    assert growth < 0.25 * 32 * delta[0].nbytes


def test_padded_runs_batch_under_jit_and_bad_traced_values_give_nan(plan):
    short = np.append(EDGES[:6], 1.5)
    runs = [(DELTA, EDGES), jl.pad_shells(DELTA[:6], short, 9), (DELTA, EDGES[::-1])]
    delta, edges = (np.stack(x) for x in zip(*runs, strict=True))

    @jax.jit
    @chex.assert_max_traces(1)
    def batch(cosmo, plan):
        return jax.vmap(jl.mock_shear, (None, 0, 0, 0, None))(KEY, cosmo, delta, edges, plan)

    batch(jl.Cosmology(Omega_m=[0.3, 0.3, 0.3]), plan)
    actual = batch(jl.Cosmology(Omega_m=[0.25, 0.35, 0.3]), plan)
    assert_close(actual[0], jl.mock_shear(KEY, jl.Cosmology(0.25), DELTA, EDGES, plan), 1e-5)
    assert_close(actual[1], jl.mock_shear(KEY, jl.Cosmology(0.35), DELTA[:6], short, plan), 1e-5)
    assert np.isnan(actual[2]).all()


def test_derivatives_in_both_modes_match_differences():
    with jax.enable_x64():
        plan = jl.MockPlan(jl.Patch((4, 4), 30.0), SURVEY)
        delta, edges = jl.pad_shells(DELTA[:, :16].reshape(9, 4, 4).astype(float), EDGES, 10)

        def power(p):
            nuisance = dict(zip(NUISANCE, p[3:], strict=True))
            cosmo = jl.Cosmology(Omega_m=p[0], w0=p[1])
            return jnp.sum(
                abs(jl.mock_shear(KEY, cosmo, p[2] * delta, edges, plan, **nuisance)) ** 2
            )

        forward = jax.jit(lambda p: jax.jvp(power, [p], [jnp.ones(8)]))
        p = np.array([0.3, -0.8, 1.0, 1.5, 1.0, 0.02, 0.0111, 1.0])
        expected = [(forward(p + h)[0] - forward(p - h)[0]) / 2e-6 for h in 1e-6 * np.eye(8)]
        assert forward(p)[0].dtype == np.float64
        np.testing.assert_allclose(jax.jit(jax.grad(power))(p), expected, rtol=1e-5)
        np.testing.assert_allclose(forward(p)[1], sum(expected), rtol=1e-5)


def test_each_sky_draws_one_realisation(sphere, plan):
    shifts = (0.0, -0.05, -0.1)
    several = jl.MockPlan(sphere, SURVEY, realisations=[NZ.shift(dz) for dz in shifts])
    options = [jl.trace_sky(KEY, COSMO, DELTA, EDGES, plan, dz=dz).lensing for dz in shifts]
    drawn = [
        jl.trace_sky(k, COSMO, DELTA, EDGES, several).lensing for k in jax.random.split(KEY, 16)
    ]
    distance = abs(np.array(drawn)[:, None] - np.array(options)).max((2, 3, 4))
    assert distance.min(1).max() < 1e-7
    assert set(distance.argmin(1)) == {0, 1, 2}


def test_gaussian_noise_follows_the_density_and_the_observed_share(sphere):
    share = np.repeat([1, 0.25, 0], [200, 100, 468])
    plan = jl.MockPlan(sphere, SURVEY, share, footprints=2)
    noise = np.asarray(jax.vmap(jl.mock_noise, (0, None))(jax.random.split(KEY, 50), plan))
    area = hp.nside2pixarea(NSIDE, degrees=True) * 3600
    expected = np.outer([0.25**2 / 1, 0.3**2 / 2], 1 / (area * share[:300]))
    np.testing.assert_allclose(plan.unclustered_variance[:, :300], expected, rtol=1e-5)
    white = noise[..., :300] / np.sqrt(expected)
    rows = np.concatenate([white.real, white.imag], 1).transpose(1, 2, 0, 3).reshape(8, -1)
    np.testing.assert_allclose(np.cov(rows), np.eye(8), atol=0.04)
    assert not noise[..., 300:].any()


@pytest.mark.parametrize("steady", [False, True])
def test_clustered_noise_has_the_stated_variance(sphere, sky, steady):
    plan = jl.MockPlan(sphere, SURVEY, np.linspace(0.2, 1, NPIX), steady_noise=steady)
    observe = jax.vmap(lambda key: jl.observe_sky(key, sky, plan, source_bias=1.5))
    noise = (
        observe(jax.random.split(KEY, 200)) - jl.observe_sky(None, sky, plan, source_bias=1.5)[None]
    )
    variance = np.asarray(jl.mock_noise_variance(sky, plan, source_bias=1.5))
    ratio = np.mean(abs(np.asarray(noise)) ** 2 / 2, 0) / variance
    np.testing.assert_allclose(ratio.mean(-1), 1, atol=0.01)
    assert ratio.std() < 1.1 / np.sqrt(200)
    # Inverse-variance weights w give a noise level of the mean of w**2 times the variance.
    plain = np.asarray(plan.unclustered_variance)
    level = (variance / plain**2).sum(-1) / (1 / plain).sum(-1)
    assert np.allclose(level, 1, rtol=1e-5) if steady else (level > 1.05).all()


def test_source_planes_do_not_cluster(sphere):
    planes = jl.RedshiftDistribution([0.453125, 1.359375], np.eye(2))
    plan = jl.MockPlan(sphere, jl.Survey(planes, 1.0, 0.3))
    sky = jl.trace_sky(KEY, COSMO, DELTA, EDGES, plan)
    clustered, plain = (jl.observe_sky(None, sky, plan, A_IA=[1, 2], source_bias=b) for b in (1, 0))
    assert_close(clustered, plain, 1e-4)


@pytest.mark.filterwarnings("ignore:8 footprints")
def test_footprints_are_rotations_of_the_sky_and_of_its_shear(sphere):
    cap = np.asarray(hp.pix2vec(NSIDE, np.arange(NPIX))).T @ [0.6, 0.0, 0.8] > 0.8
    footprints = jl.Footprints(sphere, cap, 8)
    kappa = jl.Footprints(sphere, count=8).cut(DELTA[0])
    turned = jl.shear_from_convergence(kappa, sphere, iterations=0)
    cut = footprints.cut(jl.shear_from_convergence(DELTA[0], sphere, iterations=0))
    assert_close(cut, turned * cap[None], 1e-5)
    copies = [set(row) for row in np.asarray(footprints.pixels)]
    shared = [[len(a & b) / len(a) * (a is not b) for b in copies] for a in copies]
    np.testing.assert_allclose(footprints.overlap, shared)
    assert footprints.overlap.max() > 0.1
    assert not jl.Footprints(sphere, cap, 4).overlap.any()
    with pytest.warns(UserWarning, match="two share 100%"):
        jl.Footprints(sphere, count=2)


def test_four_des_footprints_fit_on_the_sky_and_the_stand_ins_are_close(data_dir):
    real = hp.ud_grade(hp.read_map(data_dir / "des_y3/DESY3_Mask.fits").astype(float), 32) > 0.5
    sphere, like = jl.Sphere(32, 2, spins=()), jl.des_like_mask(32)
    assert (real & like).sum() > 0.9 * (real | like).sum()
    for mask in (real, like):
        assert jl.Footprints(sphere, mask, 4).overlap.max() < 0.005
    tables = [np.loadtxt(data_dir / f"des_y3/desy3_nz_metacal_bin{i}.txt").T for i in range(1, 5)]
    means = [np.average(z, weights=n) for z, n in tables]
    np.testing.assert_allclose(jl.des_y3_survey().nz.mean_z, means, atol=0.01)


def test_catalogue_noise_is_the_weighted_mean_of_turned_shapes(sphere, sky):
    ra, dec = hp.pix2ang(NSIDE, np.array([5, 5, 9, 9, 7]), lonlat=True)
    shapes = [0.3, 0.0, 0.5, 0.2, np.nan], [0.4, 0.2, 0.0, 0.0, 0.0]
    catalogue = jl.ShapeCatalogue(
        sphere, ra, dec, *shapes, [0, 0, 0, 1, 1], [1, 3, 2, 2, 0], correction=([0.9, 1], [0.4, 0])
    )
    plan = jl.MockPlan(sphere, SURVEY, catalogue=catalogue, footprints=2)
    assert np.argwhere(plan.mask).tolist() == [[0, 5], [0, 9], [1, 9]]
    noise = np.asarray(jax.vmap(jl.mock_noise, (0, None))(jax.random.split(KEY, 2000), plan))
    np.testing.assert_allclose(abs(noise[..., 0, 9]), 0.5 * 0.9 * np.sqrt(1 - 0.4 * 0.25), 1e-5)
    np.testing.assert_allclose(abs(noise[..., 1, 9]), 0.2, 1e-5)
    variance = 0.125**2 + 0.15**2
    variance *= 0.81 * (1 - 0.4 * variance)
    np.testing.assert_allclose(plan.unclustered_variance[0, 5], variance / 2, 1e-5)
    pair = noise[..., 0, 5]
    rows = np.concatenate([pair.real, pair.imag], 1).T
    np.testing.assert_allclose(rows @ rows.T / 1000 / variance, np.eye(4), atol=0.08)
    gamma = jl.mock_shear(KEY, COSMO, DELTA, EDGES, plan)
    np.testing.assert_array_equal(gamma[1] != 0, plan.mask)


def test_a_void_keeps_a_few_galaxies(plan):
    gamma = jl.mock_shear(KEY, COSMO, np.minimum(DELTA, -0.9), EDGES, plan, source_bias=1.5)
    assert np.isfinite(gamma).all()


def test_bad_input_is_named(sphere, plan, sky):
    def catalogue(dec=0.0, e=0.1, label=0, correction=(1, 0)):
        return jl.ShapeCatalogue(sphere, [0], [dec], [e], [0], [label], correction=correction)

    for message, call in {
        "holds 8 maps": lambda: jl.mock_shear(KEY, COSMO, DELTA[:8], EDGES, plan),
        "shells holds NaN": lambda: jl.mock_shear(KEY, COSMO, DELTA * np.nan, EDGES, plan),
        "one real map": lambda: jl.mock_shear(KEY, COSMO, DELTA[:, None], EDGES, plan),
        "of shape \\(5,\\)": lambda: jl.mock_shear(KEY, COSMO, lambda i: jnp.ones(5), EDGES, plan),
        "beyond the last shell": lambda: jl.mock_shear(KEY, COSMO, DELTA, EDGES / 2, plan),
        "dz has shape": lambda: jl.mock_shear(KEY, COSMO, DELTA, EDGES, plan, dz=[0, 0, 0]),
        "m has shape": lambda: jl.observe_sky(KEY, sky, plan, m=[0, 0, 0]),
        "source_bias must lie": lambda: jl.observe_sky(KEY, sky, plan, source_bias=np.nan),
        "cannot exceed 1": lambda: jl.MockPlan(sphere, SURVEY, np.full(NPIX, 30)),
        "mask is empty": lambda: jl.MockPlan(sphere, SURVEY, np.zeros(NPIX)),
        "from 1 to 8": lambda: jl.MockPlan(sphere, SURVEY, footprints=9),
        "realisations": lambda: jl.MockPlan(sphere, SURVEY, realisations=[]),
        "catalogue has": lambda: jl.MockPlan(sphere, SURVEY, catalogue=catalogue()),
        "dec_deg": lambda: catalogue(dec=120),
        "e1 holds NaN": lambda: catalogue(e=np.nan),
        "count from 0": lambda: catalogue(label=1),
        "correction": lambda: catalogue(correction=(1, 1000)),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
