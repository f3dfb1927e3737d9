"""What both kinds of posterior store: a design's prior, and the user's metadata."""

import json
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import numpyro.distributions as dist
import pytest

import jaxlens as jl
from jaxlens import storage

HERE = Path(__file__).parent
POINTS = np.float32([[0.3, 0.8], [0.28, 0.75], [0.33, 0.85]])
OBSERVED = np.float32([3e-7, 8e-7, 2.4e-7])
STORED = {
    "posterior_v2": [4.954981327056885, 3.15242338180542, 2.5365400314331055],
    "likelihood_v2": [4.975914001464844, 3.4863739013671875, 2.8448486328125],
}
STORED_PRIOR = [3.243877410888672, 3.0269415378570557, 3.0777320861816406]
KINDS = {
    "posterior": jl.NeuralPosterior,
    "likelihood": jl.LikelihoodPosterior,
    "linear": jl.LinearCompressor,
}


def path_of(name):
    return HERE / "references" / f"{name}.npz"


def load(name):
    return KINDS[name.split("_")[0]].load(path_of(name))


@pytest.mark.parametrize(("name", "error"), [("posterior_v2", 1e-6), ("likelihood_v2", 0.01)])
def test_the_second_format_still_gives_its_densities(name, error):
    posterior, header = load(name), storage.describe(path_of(name))
    np.testing.assert_allclose(posterior.log_prob(POINTS, OBSERVED), STORED[name], 1e-6, error)
    np.testing.assert_allclose(posterior.prior.log_prob(POINTS), STORED_PRIOR, 1e-6)
    assert header["kind_version"] == 2
    assert header["metadata"]["user"] == {"parameters": ["Omega_m", "S8"], "seed": 0}


@pytest.mark.parametrize("name", [*STORED, "posterior_v1", "likelihood_v1", "linear_v1"])
def test_saving_keeps_the_version_the_arrays_and_the_metadata(name, tmp_path):
    plain = {"parameters": ["Ω_m", 'w "0"\n'], "configuration": {"mask": None, "rate": 1e-3}}
    original, path = load(name), tmp_path / "again.npz"
    original.save(path, metadata=plain | {"seeds": np.uint64([1, 2**63 + 1])})
    header = storage.describe(path)
    assert header["metadata"]["user"] == plain | {"seeds": [1, 2**63 + 1]}
    assert (header["release"], header["kind_version"]) == (storage.release(), int(name[-1]))
    chex.assert_trees_all_equal(type(original).load(path), original)
    with pytest.raises(ValueError, match=r"metadata.*'prior'"):
        original.save(tmp_path / "bad.npz", metadata={"prior": dist.Normal()})
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["posterior", "likelihood"])
def test_a_newer_version_is_refused(name, tmp_path):
    path = path_of(f"{name}_v2")
    kind = storage.describe(path)["kind"]
    arrays, metadata, _ = storage.load(path, kind, version=2)
    storage.save(tmp_path / "newer.npz", kind, arrays, metadata, version=3)
    with pytest.raises(ValueError, match=r"newer jaxlens.*upgrade"):
        KINDS[name].load(tmp_path / "newer.npz")


@pytest.mark.recipe
def test_a_new_process_gives_the_same_results_on_another_device_without_pickle():
    cases = dict.fromkeys(STORED, (POINTS.tolist(), OBSERVED.tolist()))
    cases["posterior_v1"] = [[0.3, -1.0], [0.25, -1.1], [0.35, -0.8]], [3e-7, -1e-6, -3e-7]
    jobs = [[type(load(name)).__name__, str(path_of(name)), *case] for name, case in cases.items()]
    command = [sys.executable, HERE / "scripts" / "evaluate.py", json.dumps(jobs)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=200, check=True)
    for name, (device, density, samples) in zip(cases, json.loads(output.stdout), strict=True):
        posterior, (points, x) = load(name), map(np.float32, cases[name])
        assert device == 1
        np.testing.assert_allclose(density, posterior.log_prob(points, x), 1e-6, 1e-6)
        np.testing.assert_allclose(samples, posterior.sample(jax.random.key(0), x, 4), 1e-6)
