"""Rays change each recipe's mocks at second order, and at no other."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxlens as jl
from jaxlens.analyses import csst, des
from jaxlens.analyses.des.design import Design
from jaxlens.analyses.lightcone import shell_edges

KEY = jax.random.key(0)
BLOCKS = dataclasses.replace(csst.SIZES["quick"], crop_pixels=16, field_pixels=32, shells=4)
pytestmark = pytest.mark.recipe


def assert_quadratic(size, build, shear):
    """`shear(mocks, amplitude)` departs from Born by a share that halves with the amplitude."""
    both = [build(dataclasses.replace(size, multiplane=rays)) for rays in (False, True)]
    shares = []
    for amplitude in (1.0, 0.5):
        born, traced = (np.asarray(shear(mocks, amplitude)) for mocks in both)
        shares.append(np.std(traced - born) / np.std(born))
    assert 1e-3 < shares[0] < 0.1
    assert 0.3 < shares[1] / shares[0] < 0.6


def test_des():
    p, size = Design.fiducial(1).row(0), dataclasses.replace(des.SIZES["quick"], nside=16, shells=4)

    def shear(mocks, amplitude):
        return mocks.observe(None, mocks.sky(KEY, p | {"S8": amplitude * p["S8"]}), p)

    assert_quadratic(size, des.Mocks, shear)


def test_csst():
    def shear(mocks, amplitude):
        parameters = np.float32(csst.FIDUCIAL) * np.float32([1, amplitude, 1, 1, 1, 1])
        return jax.jit(csst.Mocks.shear)(mocks, KEY, parameters)

    assert_quadratic(BLOCKS, csst.Mocks, shear)


def test_csst_on_shells():
    cosmo, z_edges = jl.Cosmology(), shell_edges(4, 2.0)
    delta = jl.lognormal_shells(KEY, cosmo, z_edges, jl.Sphere(32, 48, spins=(0,)))

    def shear(mocks, amplitude):
        return mocks.shear_of_shells(KEY, jl.io.Shells(amplitude * delta, z_edges, cosmo, 32))

    like = jl.io.Shells(delta, z_edges, cosmo, 32)
    assert_quadratic(BLOCKS, lambda size: csst.Mocks(size, like), shear)
