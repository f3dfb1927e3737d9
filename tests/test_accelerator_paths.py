"""What an accelerator computes in its own way, checked on whatever device there is."""

import functools
from types import SimpleNamespace

import healpy as hp
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlens as jl
from benchmarks.harness import peak_error
from jaxlens.geometry import sphere_transform
from jaxlens.networks.rows import fits_device
from jaxlens.summaries import _peak_search


def test_the_transform_in_one_piece_matches_healpy(monkeypatch):
    whole = functools.partial(sphere_transform._evaluate, cpu=False)
    bind = jax.jit(whole, static_argnames=sphere_transform._STATIC)
    monkeypatch.setattr(sphere_transform, "_transform", SimpleNamespace(bind=bind))
    sky, rng = jl.Sphere(65, 70, spins=(2,)), np.random.default_rng(0)
    q, u = rng.normal(size=(2, *sky.pixel_shape))
    expected = hp.map2alm_spin([q, u], 2, 70)
    alm = sky.to_harmonic(jnp.asarray(q + 1j * u), 2, 0)
    assert peak_error(alm, expected) < 1e-5
    q, u = hp.alm2map_spin(expected, 65, 2, 70)
    assert peak_error(sky.from_harmonic(alm, 2), q + 1j * u) < 1e-5


def test_the_search_for_peaks_matches_numpy(monkeypatch):
    monkeypatch.setattr(_peak_search, "on_cpu", lambda: False)
    rng, edges = np.random.default_rng(1), np.linspace(-1, 3, 6, dtype=np.float32)
    values, rows = rng.normal(size=(300, 2)).astype(np.float32), rng.integers(300, size=(9, 700))
    heights = _peak_search.peak_heights(jax.device_put(values), jax.device_put(rows))
    counts = _peak_search.histogram(
        heights[:, :, None, None], jax.device_put(np.tile(edges, (2, 1, 1)))
    )
    for x, found in zip(values.T, counts[:, 0], strict=True):
        peaks = x[rows[0]][x[rows[0]] > x[rows[1:]].max(0)]
        np.testing.assert_array_equal(found, np.histogram(peaks, edges)[0])


@pytest.mark.parametrize(("stats", "fits"), [(None, False), ({"bytes_limit": 6e10}, True)])
def test_a_large_memory_holds_a_large_set(monkeypatch, stats, fits):
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(memory_stats=lambda: stats)])
    rows = np.broadcast_to(np.float32(0), (2**16, 2**16))
    assert fits_device(rows, None) == fits
    assert not fits_device(rows, 2**30)
