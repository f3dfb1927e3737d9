import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from benchmarks.reference import patches as reference
from jaxlens.geometry.symmetry import apply_symmetry, random_symmetry

KAPPA = np.random.default_rng(0).normal(size=(2, 5, 5)).astype(np.float32)
GAMMA = KAPPA + 1j * KAPPA[::-1]
REFLECTIONS = (1, 2, 4, 7)


def kaiser_squires(gamma):
    ky, kx = (np.fft.fftfreq(n) for n in gamma.shape[-2:])
    kernel = np.exp(-2j * np.arctan2(ky[:, None], kx))
    kernel[0, 0] = 0
    return np.fft.ifft2(np.fft.fft2(gamma) * kernel)


@pytest.mark.parametrize(("rows", "index"), [(5, i) for i in range(8)] + [(3, i) for i in range(4)])
def test_symmetries_commute_with_kaiser_squires(rows, index):
    gamma = GAMMA[:, :rows]
    before, after = kaiser_squires(gamma), kaiser_squires(apply_symmetry(gamma, index, spin=2))
    parity = -1 if index in REFLECTIONS else 1
    np.testing.assert_allclose(after.real, apply_symmetry(before.real, index), atol=1e-5)
    np.testing.assert_allclose(after.imag, parity * apply_symmetry(before.imag, index), atol=1e-5)


def test_numbering():
    for index, turns in [(0, 0), (5, 1), (3, 2), (6, 3)]:
        expected = np.rot90(GAMMA, turns, (1, 2)) * (-1) ** turns
        np.testing.assert_array_equal(apply_symmetry(GAMMA, index, spin=2), expected)
    np.testing.assert_array_equal(apply_symmetry(KAPPA > 0, 1), KAPPA[..., ::-1] > 0)
    np.testing.assert_array_equal(apply_symmetry(KAPPA.astype(">f4"), 2), KAPPA[:, ::-1])


def test_transformations():
    batched = jax.jit(
        jax.vmap(chex.assert_max_traces(lambda *a: apply_symmetry(*a, spin=2), n=1), (None, 0))
    )
    expected = [reference.apply_symmetry(GAMMA, index) for index in range(8)]
    np.testing.assert_array_equal(batched(GAMMA, np.arange(8)), expected)
    assert np.isnan(batched(GAMMA, np.array([-1, 8] * 4))).all()
    check_grads(lambda g: apply_symmetry(g, 5, spin=2), (jnp.asarray(GAMMA),), order=1, eps=0.1)


@pytest.mark.parametrize(("rows", "count"), [(5, 8), (3, 4)])
def test_random_symmetry_is_uniform_and_moves_map_and_mask_together(rows, count):
    gamma, keys = GAMMA[0, :rows], jax.random.split(jax.random.key(0), 800)
    mask = abs(gamma) > 1
    draw = jax.jit(
        jax.vmap(
            lambda key: [
                random_symmetry(key, m, spin=2 * np.iscomplexobj(m)) for m in (gamma, mask)
            ]
        )
    )
    moved, masks = map(np.asarray, draw(keys))
    np.testing.assert_array_equal(abs(moved) > 1, masks)
    hits = [(moved == reference.apply_symmetry(gamma, i)).all((1, 2)).sum() for i in range(count)]
    assert sum(hits) == 800
    np.testing.assert_allclose(hits, 800 / count, atol=4 * np.sqrt(800 / count))


def test_turning_a_rectangle_is_refused():
    with pytest.raises(ValueError, match=r"0 to 3 .*\(3, 5\)"):
        apply_symmetry(KAPPA[:, :3], 5)
    assert np.isnan(jax.jit(apply_symmetry)(KAPPA[:, :3], 5)).all()


@pytest.mark.parametrize(
    ("maps", "index", "message"),
    [
        (KAPPA, 8, "0 to 7"),
        (KAPPA, 1.5, "one integer"),
        (KAPPA, [1, 2], "one integer"),
        ([1], 0, "maps"),
    ],
)
def test_bad_input(maps, index, message):
    with pytest.raises(ValueError, match=message):
        apply_symmetry(maps, index)
