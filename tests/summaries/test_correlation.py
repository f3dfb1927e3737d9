import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import treecorr
from jax.test_util import check_grads

from benchmarks.harness import peak_error
from benchmarks.reference import summaries as reference
from jaxlens.geometry import Patch
from jaxlens.summaries import CorrelationPlan, shear_correlation

PATCH = Patch((12, 17), 6.0)
EDGES = np.geomspace(6, 60, 4)
SHAPE = (3, *PATCH.shape)


@pytest.fixture(scope="module")
def plan():
    return CorrelationPlan(PATCH, EDGES)


def draw(seed, shape=SHAPE):
    rng = np.random.default_rng(seed)
    gamma = 0.1 * (rng.normal(size=shape) + 1j * rng.normal(size=shape))
    return gamma, rng.uniform(0.5, 2, shape) * (rng.random(shape) > 0.2)


def assert_matches(result, expected, tolerance=1e-5):
    for actual, wanted in zip(jax.tree.leaves(result), expected, strict=True):
        assert actual.shape == wanted.shape
        assert peak_error(actual, wanted) < tolerance


@pytest.mark.parametrize("which", [None, 0, slice(None)], ids=["none", "shared", "per bin"])
def test_matches_treecorr_exact_sums(plan, which):
    gamma, weights = draw(0)
    weights = None if which is None else weights[which]
    result = shear_correlation(gamma, plan, weights)
    assert result.xi_plus.dtype == np.float32
    assert_matches(
        result, reference.treecorr_correlation(treecorr, gamma, 6.0, EDGES, weights, brute=True)
    )


def test_float64_matches_treecorr_on_fifty_points(plan):
    # TreeCorr stores weighted shears in single precision, which holds these exactly.
    gamma, weights = (np.round(256 * x) / 256 for x in draw(1))
    weights *= np.random.default_rng(1).permutation(12 * 17).reshape(12, 17) < 50
    with jax.enable_x64():
        result = shear_correlation(gamma, CorrelationPlan(PATCH, EDGES), weights)
        with pytest.raises(ValueError, match="plan was built without float64"):
            shear_correlation(gamma, plan)
    expected = reference.treecorr_correlation(treecorr, gamma, 6.0, EDGES, weights, brute=True)
    assert_matches(result, expected, 1e-10)


def test_paper_configuration_on_pure_noise():
    gamma, weights = draw(2, (8, 64, 64))
    edges = np.geomspace(6, 120, 6)
    result = shear_correlation(gamma, CorrelationPlan(Patch((64, 64), 6.0), edges), weights[0])
    expected = reference.shear_correlation(gamma, 6.0, edges, weights[0])
    assert_matches(result, expected)
    assert result.vector.shape == (360,)
    assert peak_error(result.vector, expected[:2].ravel()) < 1e-5


@pytest.mark.parametrize("shape", [(9, 6), (1, 7)])
def test_odd_sides_and_single_rows_match_direct_sums(shape):
    gamma, weights = draw(12, (2, *shape))
    result = shear_correlation(gamma, CorrelationPlan(Patch(shape, 6.0), EDGES), weights)
    assert_matches(result, reference.shear_correlation(gamma, 6.0, EDGES, weights))


@pytest.mark.parametrize("sign", [1, -1])
def test_one_oblique_pair_fixes_the_sign_of_g2(plan, sign):
    weights = np.zeros(SHAPE)
    weights[:, 0, 0] = weights[:, 2, 5] = 1
    result = shear_correlation(np.full(SHAPE, 0.1 + 0.1j * sign), plan, weights)
    minus = sign * 0.02 * np.sin(4 * np.arctan2(2, 5))
    np.testing.assert_allclose(result.xi_plus[0], [0, 0, 0.02], rtol=1e-5)
    np.testing.assert_allclose(result.xi_minus[0], [0, 0, minus], rtol=1e-5)
    np.testing.assert_allclose(result.weight[:2], [[0, 0, 1], [0, 0, 2]], rtol=1e-5)
    np.testing.assert_allclose(result.separation_arcmin[0], [0, 0, 6 * 29**0.5], rtol=1e-5)


@pytest.mark.parametrize("nudge", [-2e-7, 0, 2e-7])
def test_separations_on_an_edge_belong_to_the_bin_above(nudge):
    # 0.3 / 0.1 rounds below 3, and offsets (3, 4) and (0, 5) both lie on an edge.
    plan = CorrelationPlan(Patch(PATCH.shape, 0.1), np.array([0.1, 0.3, 0.5, 1.0]) * (1 + nudge))
    gamma, weights = draw(3)
    expected = reference.shear_correlation(gamma, 1.0, [1, 3, 5, 10], weights)
    np.testing.assert_allclose(
        shear_correlation(gamma, plan, weights).weight, expected[2], rtol=1e-5
    )


def test_bins_from_zero_to_beyond_the_patch():
    edges = [0, 3, 50, 200, 1000]
    gamma, weights = draw(4)
    result = shear_correlation(gamma, CorrelationPlan(PATCH, edges), weights)
    assert_matches(result, reference.shear_correlation(gamma, 6.0, edges, weights))
    assert not np.any(np.array(jax.tree.leaves(result))[..., [0, 3]])


@pytest.mark.parametrize("seed", range(8))
def test_sparse_masks_have_exactly_the_empty_bins_of_direct_sums(plan, seed):
    gamma, weights = draw(seed)
    weights[0, 2:], weights[0, :, 3:], weights[1, :, :14] = 0, 0, 0
    weights[2] *= np.random.default_rng(seed).random(PATCH.shape) < 0.005 * seed
    result = shear_correlation(gamma, plan, weights)
    expected = reference.shear_correlation(gamma, 6.0, EDGES, weights)
    np.testing.assert_array_equal(result.weight == 0, expected[2] == 0)
    assert_matches(result, expected, 1e-4)


@pytest.mark.parametrize("filler", [np.nan, np.inf, -1.6375e30])
def test_masked_pixels_change_neither_values_nor_gradients(plan, filler):
    gamma, weights = draw(5)
    weights[1] = 0
    dirty = np.where(weights > 0, gamma, filler)
    chex.assert_trees_all_equal(*(shear_correlation(g, plan, weights) for g in (gamma, dirty)))
    clean, other = (gradients(g, weights, plan) for g in (gamma, dirty))
    chex.assert_tree_all_finite(clean)
    chex.assert_trees_all_equal(clean, other)


@jax.jit
def gradients(gamma, weights, plan):
    def total(gamma, weights):
        return sum(x.sum() for x in jax.tree.leaves(shear_correlation(gamma, plan, weights)))

    return jax.grad(total, (0, 1))(gamma, weights)


def test_pooling_equals_one_field_with_a_wide_gap(plan):
    gamma, weights = draw(6, (2, *SHAPE))
    weights[1, :, 4:] = 0
    gap = np.zeros((3, 11, 17))
    joined = [np.concatenate([x[0], gap, x[1]], axis=1) for x in (gamma, weights)]
    result = shear_correlation(gamma, plan, weights)
    assert_matches(result.pool(), reference.shear_correlation(joined[0], 6.0, EDGES, joined[1]))
    with pytest.raises(ValueError, match="1 batch axes"):
        result.pool(1)


def test_noise_variance_is_two_sigma_to_the_fourth_per_pair(plan):
    gamma, _ = draw(7, (10_000, 1, *PATCH.shape))
    result = shear_correlation(gamma, plan)
    for xi in (result.xi_plus, result.xi_minus):
        np.testing.assert_allclose(np.var(xi, 0), 2 * 0.1**4 / result.weight[0], rtol=0.06)


def test_vmap_without_retrace_and_bad_traced_weights(plan):
    @jax.jit
    @chex.assert_max_traces(1)
    def measure(gamma, plan, weights):
        return jax.vmap(shear_correlation, (0, None, 0))(gamma, plan, weights).vector

    for seed in (8, 9):
        gamma, weights = draw(seed, (2, *SHAPE))
        expected = shear_correlation(gamma, plan, weights).vector
        assert peak_error(measure(gamma, plan, weights), np.asarray(expected)) < 1e-5
    weights[0, :, 3, 3] = -1
    result = measure(gamma, plan, weights)
    assert np.isnan(result[0]).all()
    assert np.isfinite(result[1]).all()


def test_derivatives_in_both_modes():
    gamma, weights = draw(10)
    with jax.enable_x64():
        plan = CorrelationPlan(PATCH, EDGES)
        measure = jax.jit(lambda g, w: shear_correlation(g, plan, w))
        check_grads(measure, (jnp.asarray(gamma), jnp.asarray(weights + 0.1)), order=1)


def test_products_ask_for_full_precision(plan):
    text = jax.jit(shear_correlation).lower(draw(0)[0], plan).as_text()
    assert text.count("dot_general") == text.count("[HIGHEST, HIGHEST]") > 0


def test_a_pair_half_an_arcminute_apart_is_resolved_in_float32():
    weights = np.zeros((4, 4))
    weights[1, 1:3] = 1
    plan = CorrelationPlan(Patch((4, 4), 0.5), [0.2, 0.4, 0.6, 1.2])
    result = shear_correlation(np.full((1, 4, 4), 0.1, np.complex64), plan, weights)
    np.testing.assert_allclose(result.weight, [[0, 1, 0]], rtol=1e-5)
    np.testing.assert_allclose(result.separation_arcmin, [[0, 0.5, 0]], rtol=1e-5)


def test_big_endian_and_boolean_input(plan):
    gamma, weights = draw(11)
    result = shear_correlation(gamma.astype(">c16"), plan, weights > 0)
    assert_matches(result, reference.shear_correlation(gamma, 6.0, EDGES, weights > 0))


@pytest.mark.parametrize("edges", [[6], [6, 6], [12, 6], [-1, 6], [6, np.inf], [[6, 12]]])
def test_bad_edges(edges):
    with pytest.raises(ValueError, match="edges_arcmin"):
        CorrelationPlan(PATCH, edges)


@pytest.mark.parametrize(
    ("gamma", "weights", "message"),
    [
        (np.ones(SHAPE), None, "gamma must be complex"),
        (np.ones((12, 17), complex), None, "axis of one or more"),
        (np.ones((3, 17, 12), complex), None, "gamma has shape"),
        (np.full(SHAPE, np.nan, complex), None, "gamma holds NaN"),
        (np.ones(SHAPE, complex), -np.ones(SHAPE), "weights must be finite and non-negative"),
        (np.ones(SHAPE, complex), np.ones((2, 12, 17)), "does not broadcast"),
        (np.ones((3, *SHAPE), complex), np.ones(SHAPE), "per bin or one per batch"),
    ],
)
def test_bad_maps(plan, gamma, weights, message):
    with pytest.raises(ValueError, match=message):
        shear_correlation(gamma, plan, weights)


@pytest.mark.parametrize("scale", [1e-20, 1e18])
def test_weights_whose_products_leave_float32_are_refused(scale):
    plan = CorrelationPlan(Patch((4, 4), 1.0), [1, 2])
    with pytest.raises(ValueError, match="rescale them"):
        shear_correlation(np.ones((1, 4, 4), complex), plan, np.full((4, 4), scale))
