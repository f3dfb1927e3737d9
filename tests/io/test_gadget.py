"""Gadget-4's mass maps, and those that DORIAN writes."""

import shutil

import h5py
import jax
import numpy as np
import pytest

import jaxlens as jl
from benchmarks.reference import layouts
from benchmarks.reference.cosmology import distance
from jaxlens.io import open_run

EDGES = np.array([0.0, 0.2, 0.5, 1.0, 2.0])
MASS = np.random.default_rng(0).uniform(1, 100, (4, 48)).astype(np.float32)
COSMO = jl.Cosmology(w0=-0.7)


@pytest.mark.parametrize("w0", [-1.0, -0.7])
def test_files_written_by_dorian(tmp_path, w0):
    gadget = pytest.importorskip("dorian.gadget")
    cosmo = jl.Cosmology(w0=w0)
    chi = distance(cosmo, EDGES)
    for near, mass in enumerate(MASS):
        gadget.write_massmap(tmp_path, 3 - near, mass, chi[near + 1], chi[near], 0.3, 0.7, 0.7, 500)
    shells = open_run(tmp_path, cosmology=cosmo).read()
    np.testing.assert_allclose(shells.delta, MASS / MASS.mean(1, keepdims=True) - 1, atol=3e-7)
    # DORIAN's speed of light has four digits.
    np.testing.assert_allclose(shells.z_edges, EDGES, rtol=1e-4)


@pytest.mark.parametrize("dorian", [False, True])
def test_redshifts_are_those_of_the_distances_for_the_run_s_w(tmp_path, dorian):
    layouts.write_gadget(tmp_path, MASS, EDGES, {"w0": -0.7}, dorian=dorian, parts=3)
    np.testing.assert_allclose(open_run(tmp_path, cosmology=COSMO).z_edges, EDGES, rtol=2e-6)


def test_what_the_files_lack_is_never_invented(tmp_path):
    run = layouts.write_gadget(tmp_path / "a", MASS, EDGES, {"w0": -0.7}, dorian=False)
    with pytest.raises(ValueError, match=r"maps_000\.0\.hdf5 gives no sigma8, w0"):
        open_run(run)
    with pytest.raises(ValueError, match=r"Omega_m = 0\.3, but cosmology has 0\.25"):
        open_run(run, cosmology=jl.Cosmology(Omega_m=0.25))
    with pytest.raises(ValueError, match="check w0"):
        open_run(run, cosmology=jl.Cosmology())
    with h5py.File(run / "mapsdir_000/maps_000.0.hdf5", "a") as file:
        file["Parameters"].attrs["OmegaBaryon"] = 0.0486
    (tmp_path / "parameters.csv").write_text("run,sigma8,w0\na,0.85,-0.7")
    assert open_run(run).cosmology == jl.Cosmology(sigma8=0.85, w0=-0.7, Omega_b=0.0486)


@pytest.mark.parametrize("number", [0, 1, 3])
def test_a_missing_map_is_named(tmp_path, number):
    shutil.rmtree(layouts.write_gadget(tmp_path, MASS, EDGES, {}) / f"mapsdir_{number:03d}")
    with pytest.raises(ValueError, match=f"mapsdir_{number:03d}.* is missing"):
        open_run(tmp_path, cosmology=jl.Cosmology())


def test_runs_of_any_depth_and_cosmology_share_their_compilations(tmp_path, caplog):
    for count, w0 in ((4, -0.7), (3, -1.2)):
        folder = layouts.write_gadget(
            tmp_path / str(count), MASS[:count], EDGES[: count + 1], {"w0": w0}
        )
        with jax.log_compiles(count == 3):
            open_run(folder, cosmology=jl.Cosmology(w0=w0)).read(1, [0, 0.3, 0.9])
    assert not caplog.records
