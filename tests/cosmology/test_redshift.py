import jax
import numpy as np
import pytest

from jaxlens.cosmology import RedshiftDistribution

Z, WEIGHTS = np.array([0, 1, 2]), np.array([[1, 2, 1], [0, 1, 3]])


@pytest.mark.parametrize("dtype", [">f4", ">f8", ">i4"])
def test_any_byte_order_and_normalisation(dtype):
    nz = RedshiftDistribution(Z.astype(dtype), (10**6 * WEIGHTS).astype(dtype))
    np.testing.assert_array_equal(jax.jit(lambda nz: nz.weights)(nz), WEIGHTS / 4)
    np.testing.assert_array_equal(nz.mean_z, [1, 1.75])


def test_histogram_cells_count_at_their_centres():
    assert RedshiftDistribution.from_histogram([0.4, 0.6], [1]).mean_z == pytest.approx([0.5])
    with pytest.raises(ValueError, match="counts has shape"):
        RedshiftDistribution.from_histogram([0.4, 0.6], [1, 1])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_shift_and_truncate(wrap):
    nz = RedshiftDistribution(Z, WEIGHTS)
    shift, truncate = wrap(RedshiftDistribution.shift), wrap(RedshiftDistribution.truncate)
    np.testing.assert_allclose(shift(nz, 0.1).mean_z, [1.1, 1.85], rtol=1e-6)
    # A quarter of the first bin stops at z = 0.
    np.testing.assert_allclose(shift(nz, np.array([-0.2, 0.3])).mean_z, [0.85, 2.05], rtol=1e-6)
    np.testing.assert_allclose(truncate(nz, 1).mean_z, [2 / 3, 1], rtol=1e-6)


def test_each_mean_follows_its_own_shift():
    nz = RedshiftDistribution(Z, WEIGHTS)
    slopes = jax.jit(jax.jacrev(lambda dz: nz.shift(dz).mean_z))(np.zeros(2))
    np.testing.assert_allclose(slopes, np.eye(2), atol=1e-6)


@pytest.mark.parametrize(
    ("z", "weights", "message"),
    [
        (Z, [[1, 1, 1], [0, 0, 0]], "empty bin"),
        (Z[::-1], WEIGHTS, "sorted"),
        (Z - 1, WEIGHTS, "z must lie"),
        (Z, [[1, np.nan, 1]] * 2, "NaN"),
        (Z, [[1, -0.5, 1]] * 2, "negative"),
    ],
)
def test_bad_values_raise_or_give_nan(z, weights, message):
    with pytest.raises(ValueError, match=message):
        RedshiftDistribution(z, weights)
    traced = jax.jit(lambda *arguments: RedshiftDistribution(*arguments).mean_z)
    assert np.isnan(traced(np.float32(z), np.float32(weights))).all()


def test_bad_shapes_and_edits():
    for z, weights in ((Z, WEIGHTS.T), ([], [])):
        with pytest.raises(ValueError, match="shapes"):
            RedshiftDistribution(z, weights)
    with pytest.raises(ValueError, match="z_max leaves a bin empty"):
        RedshiftDistribution(Z, WEIGHTS).truncate(0.5)
    with pytest.raises(ValueError, match="2 bins"):
        RedshiftDistribution(Z, WEIGHTS).shift([0, 0, 0])


def test_slightly_negative_weights_are_kept():
    assert RedshiftDistribution(Z, [-0.01, 1, 0.01]).mean_z == pytest.approx([1.02])
