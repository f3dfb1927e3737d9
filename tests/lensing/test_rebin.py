"""Rebinning shells, and how much of a run's time steps it hides."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxlens as jl
from benchmarks.reference.cosmology import distance
from jaxlens.lensing.rebin import rebinning_weights

OLD, NEW = np.array([0.0, 0.1, 0.4, 0.9, 2.0, 2.0]), np.array([0.0, 0.25, 0.25, 0.3, 1.7])
DELTA = np.random.default_rng(0).normal(size=(5, 2, 3))
COSMO = jl.Cosmology(w0=-0.7)


def averaged(old_chi, new_chi):
    """Differences of the integral of `DELTA` along each ray."""
    reached = np.clip(new_chi[:, None] - old_chi[:-1], 0, np.diff(old_chi))
    thickness = np.where(np.diff(new_chi) > 0, np.diff(new_chi), np.inf)
    return np.tensordot(np.diff(reached, axis=0) / thickness[:, None], DELTA, 1)


@pytest.mark.parametrize(("dtype", "atol"), [("float32", 1e-6), ("float64", 1e-12)])
def test_closed_form_without_dark_energy(dtype, atol):
    with jax.enable_x64(dtype == "float64"):
        rebinned = jl.rebin_shells(jl.Cosmology(Omega_m=1.0), DELTA, OLD, NEW)
    assert rebinned.dtype == dtype
    expected = averaged(-((1 + OLD) ** -0.5), -((1 + NEW) ** -0.5))
    np.testing.assert_allclose(rebinned, expected, atol=atol)


def test_jit_and_vmap_over_cosmologies_and_their_edges():
    cosmos, olds = jl.Cosmology(Omega_m=[0.2, 0.4], w0=[-0.5, -1.5]), np.outer([1, 0.9], OLD)
    batched = jax.jit(jax.vmap(jl.rebin_shells, (0, None, 0, None)))
    for i, rebinned in enumerate(batched(cosmos, DELTA, olds, NEW)):
        cosmo = jl.Cosmology(Omega_m=cosmos.Omega_m[i], w0=cosmos.w0[i])
        expected = averaged(distance(cosmo, olds[i]), distance(cosmo, NEW))
        np.testing.assert_allclose(rebinned, expected, atol=1e-6)
    short = batched(cosmos, DELTA, np.outer([1, 0.8], OLD), NEW)
    assert np.isnan(short[1]).all()
    assert np.isfinite(short[0]).all()


def test_gradients_with_shells_of_zero_width():
    @jax.jit
    def rebinned(Omega_m, w0, delta, stretch):
        return jl.rebin_shells(jl.Cosmology(Omega_m, w0=w0), delta, stretch * OLD, NEW)

    with jax.enable_x64():
        check_grads(rebinned, (0.3, -0.8, jnp.asarray(DELTA), 1.0), 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((DELTA, OLD, [0, 2.1]), "but the shells only 0 to 2"),
        ((DELTA, OLD + 0.1, NEW), "but the shells only 0.1 to"),
        ((DELTA, OLD, NEW[::-1]), "never decrease"),
        ((DELTA[1:], OLD, NEW), "the 5 shells"),
        ((DELTA * np.nan, OLD, NEW), "NaN"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        jl.rebin_shells(COSMO, *arguments)


def steps(count):
    return np.expm1(np.linspace(0, np.log(4.5), count + 1))


def padded(edges):
    return np.pad(edges, (0, 81 - len(edges)), "edge")


def test_one_universe_in_different_steps_gives_the_same_shells_where_the_edges_nest():
    fine, rng = steps(80), np.random.default_rng(1)
    universe, common = rng.normal(size=(80, 6)), fine[::20]
    results = [
        jl.rebin_shells(COSMO, jl.rebin_shells(COSMO, universe, fine, own), own, common)
        for own in (padded(fine[::4]), padded(fine[::5]))
    ]
    np.testing.assert_allclose(*results, atol=1e-6)


def test_what_remains_of_the_steps_where_they_do_not_nest():
    """Exact variances of matter that is white along the ray, as shot noise also is."""
    common, sources, shells, kappas, unbinned = steps(16), [0.5, 1.0, 2.0], [], [], []
    thickness = np.diff(distance(COSMO, common))
    lensing = jl.born_convergence(COSMO, np.eye(16), common, sources)
    for count in (60, 69, 80):
        own = padded(steps(count))
        weights = np.asarray(rebinning_weights(COSMO, own, common), float)[:, :count]
        variance = 1 / np.diff(distance(COSMO, own[: count + 1]))
        shells.append(weights**2 @ variance * thickness)
        kappas.append((np.asarray(lensing) @ weights) ** 2 @ variance)
        direct = np.asarray(jl.born_convergence(COSMO, np.eye(80), own, sources))
        unbinned.append(direct[:, :count] ** 2 @ variance)
        assert np.all((shells[-1] < 1 + 1e-5) & (shells[-1] > 1 - 0.5 * 16 / count))
    # Single shells still tell the steps apart; the convergence hardly, and least on its own edges.
    assert np.ptp(shells, axis=0).max() > 0.1
    assert np.all(np.ptp(kappas, axis=0) < 0.02 * kappas[-1])
    assert np.all(np.ptp(unbinned, axis=0) < 0.002 * unbinned[-1])
