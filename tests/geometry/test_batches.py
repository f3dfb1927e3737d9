import chex
import jax
import numpy as np
import pytest

from jaxlens.geometry._batches import in_slices

RNG = np.random.default_rng(0)


def weigh(maps, weights, nothing):
    assert nothing is None
    return maps * weights, (maps * weights).sum(-1)


@pytest.mark.parametrize(
    ("batch", "shared", "entries"),
    [((12,), (1,), 5), ((7,), (7,), 3), ((1, 3, 5), (1, 3, 1), 2), ((3, 4), (1, 4), 0)],
)
def test_slices_are_small_and_change_nothing(batch, shared, entries):
    maps, weights = (RNG.normal(size=(*shape, 6)).astype("f") for shape in (batch, shared))

    def small(maps, *others):
        assert maps.size <= 6 * max(entries, 1)
        return weigh(maps, *others)

    sliced = jax.jit(lambda x, w: in_slices(small, x, w, None, axes=1, most_bytes=24 * entries))
    chex.assert_trees_all_close(sliced(maps, weights), weigh(maps, weights, None), atol=1e-6)


def test_a_linear_function_keeps_its_transpose():
    maps = RNG.normal(size=(7, 6)).astype("f")
    transposed = jax.linear_transpose(
        lambda x: in_slices(lambda y: y.cumsum(1), x, axes=1, most_bytes=72), maps
    )
    np.testing.assert_allclose(transposed(maps)[0], maps[:, ::-1].cumsum(1)[:, ::-1], atol=1e-6)
