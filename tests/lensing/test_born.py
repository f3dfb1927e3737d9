import chex
import jax
import numpy as np
import pytest
from jax.test_util import check_grads

from benchmarks.reference import cosmology as reference
from jaxlens._arrays import require_good_pixels
from jaxlens.cosmology import Cosmology, RedshiftDistribution, redshift_at_distance
from jaxlens.lensing.born import born_convergence, lensing_weights

MATTER_ONLY, EDGES, UNIFORM = Cosmology(Omega_m=1), np.array([0, 0.5, 1]), np.ones((2, 3))


def uniform_convergence(z):
    """The closed form for Omega_m = 1 and delta = 1."""
    u = 2 * (1 - (1 + np.asarray(z)) ** -0.5)
    return 6 * ((1 - 4 / u) * np.log(1 - u / 2) - 2)


def test_uniform_shells_match_the_closed_form():
    sources = [0.5, 0.55, 0.75, 1]
    kappa = born_convergence(MATTER_ONLY, UNIFORM, EDGES, sources)
    assert kappa.shape == (4, 3)
    np.testing.assert_allclose(kappa[:, 0], uniform_convergence(sources), rtol=2e-6)
    np.testing.assert_allclose(kappa[:, 0], [0.041072, 0.047978, 0.078190, 0.119873], rtol=2e-5)


def test_only_matter_in_front_of_a_source_lenses_it():
    weights = lensing_weights(MATTER_ONLY, EDGES, [0, 0.4, 0.5, 0.75])
    np.testing.assert_allclose(weights[:, 1], [0, 0, 0, 0.014536], rtol=5e-5)


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 1e-4), ("float64", 1e-5)])
@pytest.mark.parametrize("seed", range(3))
def test_random_shells_match_fine_quadrature(seed, dtype, rtol):
    rng = np.random.default_rng(seed)
    cosmo = Cosmology(Omega_m=rng.uniform(0.15, 0.5), w0=rng.uniform(-1.3, -0.4))
    z_edges, sources = np.sort(rng.uniform(0, 3.5, 8)), np.append(rng.uniform(0, 4, 5), 1100)
    with jax.enable_x64(dtype == "float64"):
        weights = lensing_weights(cosmo, z_edges, sources, allow_missing_matter=True)
    assert weights.dtype == dtype
    expected = reference.lensing_weights(cosmo, z_edges, sources)
    np.testing.assert_allclose(weights, expected, rtol=rtol)


def test_a_spike_is_a_plane_and_shifts_reach_the_kernel():
    z = np.linspace(0, 1.5, 151)
    nz = RedshiftDistribution(z, 1e6 * np.eye(151)[[50, 100]])

    @jax.jit
    def kappa(dz):
        return born_convergence(MATTER_ONLY, np.ones(2), [0, 0.5, 1.2], nz.shift(dz))

    np.testing.assert_allclose(kappa(np.array([0.05, 0])), [0.047978, 0.119873], rtol=2e-5)
    slope = (uniform_convergence([0.5001, 1.0001]) - uniform_convergence([0.4999, 0.9999])) / 2e-4
    np.testing.assert_allclose(jax.jit(jax.jacrev(kappa))(np.zeros(2)), np.diag(slope), rtol=1e-4)


def test_padding_and_sources_at_the_observer_have_finite_gradients():
    padded, nz = np.array([0, 0, 0.5, 0.5, 1, 1]), RedshiftDistribution([0, 0.5, 1], [2, 1, 1])
    weights = np.asarray(lensing_weights(MATTER_ONLY, padded, nz))
    np.testing.assert_array_equal(weights[:, ::2], 0)
    assert weights.sum() == pytest.approx(uniform_convergence([0.5, 1]).sum() / 4, rel=1e-5)
    slopes = jax.jit(jax.grad(lambda args: lensing_weights(*args).sum()))((MATTER_ONLY, padded, nz))
    chex.assert_tree_all_finite(slopes)


def test_gradients():
    arguments = (
        jax.tree.map(np.asarray, Cosmology(m_nu=0.06)),
        UNIFORM,
        EDGES + 0.1,
        np.array([0.3, 0.9]),
    )
    with jax.enable_x64():
        check_grads(jax.jit(born_convergence), arguments, 1, eps=1e-6)


def test_cosmologies_and_edges_map_without_retracing():
    chex.clear_trace_counter()
    batched = jax.jit(jax.vmap(chex.assert_max_traces(lensing_weights, 1), (0, 0, None)))
    z_edges, sources = np.array([EDGES, 2 * EDGES, [0, 1.5, 1], EDGES / 2]), np.array([0.75])
    for Omega_m in (0.2, 0.4):
        weights = batched(Cosmology(Omega_m=np.full(4, Omega_m)), z_edges, sources)
        expected = reference.lensing_weights(Cosmology(Omega_m), z_edges[1], sources)
        np.testing.assert_allclose(weights[1], expected, rtol=1e-5)
        np.testing.assert_array_equal(np.isnan(weights).all((1, 2)), [False, False, True, True])


def test_sources_beyond_the_last_shell():
    nz = RedshiftDistribution([0.5, 1, 2], [0, 9, 1])
    with pytest.raises(ValueError, match=r"10\.0% of sources\[0\] lies beyond"):
        lensing_weights(MATTER_ONLY, EDGES, nz)
    with pytest.raises(ValueError, match=r"100\.0% of sources\[1\] lies beyond"):
        lensing_weights(MATTER_ONLY, EDGES, [1, 1.01])
    truncated = lensing_weights(MATTER_ONLY, EDGES, nz.truncate(1))
    assert truncated.sum() == pytest.approx(0.119873, rel=1e-5)
    tail = RedshiftDistribution(nz.z, [0, 199, 1])
    expected = tail.weights @ reference.lensing_weights(MATTER_ONLY, EDGES, np.float64(nz.z))
    np.testing.assert_allclose(lensing_weights(MATTER_ONLY, EDGES, tail), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("delta", "z_edges", "message"),
    [
        (np.ones((3, 3)), [0, 0.5, 0.4, 1], "z_edges must never decrease"),
        (UNIFORM, EDGES[::-1], "near to far"),
        (UNIFORM.T, EDGES, "2 shells"),
        (UNIFORM * np.nan, EDGES, "delta holds NaN"),
        (UNIFORM * 1j, EDGES, "delta must be real"),
    ],
)
def test_bad_shells(delta, z_edges, message):
    with pytest.raises(ValueError, match=message):
        born_convergence(MATTER_ONLY, delta, z_edges, [0.5, 0.55, 0.75, 1])


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, jax.device_put])
@pytest.mark.parametrize("unit", [1, 1j])
def test_one_bad_pixel_is_found_and_a_huge_one_is_not_bad(convert, unit):
    maps = np.ones((3, 50), np.complex64 if unit == 1j else np.float32)
    for value in (np.nan, np.inf, -1.6375e30):
        (maps.imag if unit == 1j else maps)[2, 48] = value
        with pytest.raises(ValueError, match="maps holds NaN"):
            require_good_pixels("maps", convert(maps[:, ::2]))
        require_good_pixels("maps", convert(maps[:, 1::2]))
    require_good_pixels("maps", convert(1e25 * maps[:2]))


def test_lenstools_planes(data_dir):
    planes = np.load(data_dir / "lenstools" / "lens_planes_256.npz")
    cosmo, sigma, chi = Cosmology(Omega_m=0.26), np.float32(planes["sigma"]), planes["chi_mpc_h"]
    per_delta = 1.5 * 0.26 / 2997.92458**2 * chi * (1 + planes["z"]) * 80
    z_edges = redshift_at_distance(cosmo, np.maximum(np.append(chi - 40, chi[-1] + 40), 0))
    chi_source = np.array([2400, 3840])
    delta, sources = sigma / per_delta[:, None, None], redshift_at_distance(cosmo, chi_source)
    # The planes end 0.6 Mpc/h short of the second source.
    kappa = born_convergence(cosmo, delta, z_edges, sources, allow_missing_matter=True)
    np.testing.assert_allclose(np.std(kappa, (1, 2)), [0.011, 0.026], atol=5e-4)
    thin = np.tensordot(np.maximum(1 - chi / chi_source[:, None], 0), sigma, 1)
    assert (np.std(kappa - thin, (1, 2)) < 0.01 * np.std(thin, (1, 2))).all()


def test_the_slope_in_the_last_edge_needs_no_jit():
    def kappa(edges):
        return born_convergence(Cosmology(), np.array([[1.0], [2.0]]), edges, [0.9]).sum()

    edges, step = np.array([0, 0.5, 1.0]), np.array([0, 0.01, 0])
    expected = (kappa(edges + step) - kappa(edges - step)) / 0.02
    np.testing.assert_allclose(jax.grad(kappa)(edges)[1:], [expected, 0], rtol=1e-3, atol=1e-8)
