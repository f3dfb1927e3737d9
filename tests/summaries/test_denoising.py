import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from benchmarks.harness import peak_error
from benchmarks.reference import summaries as reference
from jaxlens.geometry import Patch, Sphere, smooth
from jaxlens.summaries import (
    denoise_shear,
    pca_denoise,
    reduce_redshift,
    shear_from_channels,
    shear_to_channels,
)

PATCH = Patch((6, 8), 6.0)
SHAPE = (2, 8, *PATCH.shape)
WIDTHS = (12.2, 6.1, 3.1)


def draw(seed):
    """Two strong redshift modes, a mean and noise, in two blocks; and their masks."""
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=SHAPE) + 1j * rng.normal(size=SHAPE)
    depth = np.linspace(-1, 1, 8)[:, None, None]
    gamma = 0.01 * (noise + 5 * noise[:, :1] + 8 * depth * noise[:, 1:2] + 1)
    return gamma, rng.random((2, *PATCH.shape)) > 0.2


@pytest.mark.parametrize(("x64", "tolerance"), [(False, 1e-5), (True, 1e-12)])
def test_pca_matches_truncated_svd(x64, tolerance):
    gamma, mask = draw(0)
    with jax.enable_x64(x64):
        result = pca_denoise(gamma, PATCH, mask=mask)
    assert result.dtype == (np.complex128 if x64 else np.complex64)
    expected = np.stack([reference.pca_denoise(g, 2, m) for g, m in zip(gamma, mask, strict=True)])
    assert peak_error(result, expected) < tolerance


def test_pca_on_the_sphere():
    gamma = draw(1)[0][0].reshape(8, 48)
    assert peak_error(pca_denoise(gamma, Sphere(2)), reference.pca_denoise(gamma)) < 1e-5


def test_pca_commutes_with_rotating_the_shear():
    gamma, mask = draw(2)
    turn = np.exp(2j * np.random.default_rng(2).uniform(0, np.pi, PATCH.shape))
    expected = turn * np.asarray(pca_denoise(gamma, PATCH, mask=mask))
    assert peak_error(pca_denoise(turn * gamma, PATCH, mask=mask), expected) < 1e-5


def test_keeping_every_component_changes_nothing():
    gamma, _ = draw(3)
    kept, slope = jax.jvp(lambda g: pca_denoise(g, PATCH, 8), (gamma,), (gamma[::-1],))
    assert peak_error(kept, gamma) < 1e-5
    assert peak_error(slope, gamma[::-1]) < 1e-5


def squared_norm(matrix):
    return jnp.sum(pca_denoise(matrix[:, None], Patch((1, 4), 6.0)) ** 2)


@pytest.mark.parametrize(
    "derivative", [jax.jit(jax.grad(squared_norm)), jax.jit(jax.jacfwd(squared_norm))]
)
@pytest.mark.parametrize("diagonal", [(3, 2, 1, 1), (3, 3, 1, 1), (3, 0, 0, 0), (0, 0, 0, 0)])
def test_gradient_with_repeated_eigenvalues(derivative, diagonal):
    expected = np.diag([2 * diagonal[0], 2 * diagonal[1], 0, 0])
    np.testing.assert_allclose(derivative(np.diag(diagonal) * 1.0), expected, atol=1e-5)


def test_an_empty_patch_stays_empty():
    np.testing.assert_array_equal(pca_denoise(np.zeros((4, 1, 4)), Patch((1, 4), 6.0)), 0)


@jax.jit
def value_and_gradient(gamma, mask):
    result, pull_back = jax.vjp(lambda g: pca_denoise(g, PATCH, mask=mask), gamma)
    return result, pull_back(jnp.ones_like(result))


@pytest.mark.parametrize("filler", [np.nan, np.inf, -1.6375e30])
def test_masked_pixels_change_neither_values_nor_gradients(filler):
    gamma, mask = draw(4)
    mask[1] = False
    dirty = np.where(mask[:, None], gamma, filler)
    clean = value_and_gradient(gamma, mask)
    chex.assert_tree_all_finite(clean)
    chex.assert_trees_all_equal(clean, value_and_gradient(dirty, mask))
    assert not np.any(pca_denoise(dirty, PATCH, mask=mask)[1])


def test_derivatives_in_both_modes():
    gamma, mask = draw(5)
    with jax.enable_x64():
        denoise = jax.jit(lambda g: denoise_shear(g, PATCH, mask, bins=2))
        check_grads(denoise, (jnp.asarray(100 * gamma),), order=1)


def test_products_ask_for_full_precision():
    text = value_and_gradient.lower(*draw(0)).as_text()
    assert text.count("dot_general") == text.count("[HIGHEST, HIGHEST]") > 0


@pytest.mark.parametrize("n_components", [2, None])
def test_pipeline_matches_numpy(n_components):
    gamma, _ = draw(6)
    result = denoise_shear(gamma, PATCH, bins=2, n_components=n_components)
    expected = np.stack([reference.denoise_shear(g, 6.0, WIDTHS, 2, n_components) for g in gamma])
    assert peak_error(result, expected) < 1e-5


@pytest.mark.parametrize(("widths", "n_components"), [(WIDTHS, 2), (WIDTHS, None), (None, 2)])
def test_pipeline_masks_first(widths, n_components):
    gamma, mask = draw(7)
    dirty = np.where(mask[:, None], gamma, np.nan)
    result = denoise_shear(
        dirty, PATCH, mask, bins=2, sigma_arcmin=widths, n_components=n_components
    )
    steps = np.asarray(smooth(gamma, PATCH, widths, mask[:, None]) if widths else gamma)
    if n_components:
        steps = np.array(
            [
                np.concatenate([reference.pca_denoise(part, 2, m) for part in np.split(block, 2)])
                for block, m in zip(steps, mask, strict=True)
            ]
        )
    assert peak_error(result, (steps[:, ::2] + steps[:, 1::2]) / 2) < 1e-5


def test_vmap_without_retrace_and_bad_traced_mask():
    @jax.jit
    @chex.assert_max_traces(1)
    def denoise(gamma, mask):
        return jax.vmap(lambda g, m: denoise_shear(g, PATCH, m, bins=2))(gamma, mask)

    for seed in (8, 9):
        gamma, mask = draw(seed)
        expected = np.asarray(denoise_shear(gamma, PATCH, mask, bins=2))
        assert peak_error(denoise(gamma, 1.0 * mask), expected) < 1e-5
    result = denoise(gamma, mask * np.array([-1.0, 1.0])[:, None, None])
    assert np.isnan(result[0]).all()
    assert np.isfinite(result[1]).all()


def test_reduction_averages_neighbours():
    slices = np.arange(8)[:, None, None] * np.ones(PATCH.shape, int)
    np.testing.assert_allclose(reduce_redshift(slices, PATCH, 4)[:, 0, 0], [1.5, 5.5])


def test_layout_of_the_paper():
    gamma = draw(10)[0][None].astype(np.complex64)
    channels = shear_to_channels(gamma)
    assert channels.shape == (1, 2, 8, 2, 6, 8)
    np.testing.assert_array_equal(channels[0, 1, 5, 0], gamma[0, 0, 5].imag)
    np.testing.assert_array_equal(shear_from_channels(channels), gamma)

    def prepare(gamma, mask):
        return shear_to_channels(denoise_shear(gamma, Patch((64, 64), 6.0), mask))

    inputs = [
        jax.ShapeDtypeStruct((3, 4, 32, 64, 64), np.complex64),
        jax.ShapeDtypeStruct((3, 4, 64, 64), bool),
    ]
    assert jax.eval_shape(prepare, *inputs).shape == (3, 2, 16, 4, 64, 64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: pca_denoise(g, PATCH, 0), "n_components"),
        (lambda g: pca_denoise(g, PATCH, 9), "n_components"),
        (lambda g: pca_denoise(g[0, 0], PATCH), "axis of one or more"),
        (lambda g: pca_denoise(g * np.nan, PATCH), "gamma holds NaN"),
        (lambda g: pca_denoise(g * np.nan, PATCH, mask=np.ones((6, 8))), "gamma holds NaN"),
        (lambda g: pca_denoise(g, PATCH, mask=np.ones((8, 6, 8))), "without its slice axis"),
        (lambda g: pca_denoise(g, PATCH, mask=-np.ones((6, 8))), "mask must be finite"),
        (lambda g: reduce_redshift(g, PATCH, 3), "factor must divide"),
        (lambda g: denoise_shear(g, PATCH, bins=3), "bins must divide"),
        (lambda g: denoise_shear(g, PATCH, bins=2, reduction=8), "reduction must divide"),
        (lambda g: denoise_shear(g, PATCH, n_components=3), "n_components"),
        (lambda g: shear_to_channels(g.real), "gamma must be complex"),
        (lambda g: shear_from_channels(g.real), "channels must be real"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(draw(0)[0])
