"""What every layout shares: opening, streaming, rebinning and finding runs."""

import concurrent.futures
import os
import pickle
import re
import shutil
import tracemalloc

import healpy as hp
import numpy as np
import pytest

import jaxlens as jl
from benchmarks.reference import layouts
from jaxlens.io import find_runs, open_run, read_shells, run_from_arrays

EDGES = np.array([0.0, 0.1, 0.25, 0.5, 1.0])
COUNTS = np.random.default_rng(0).integers(20_000, 65_000, size=(3, 4, 192)).astype(np.uint16)
COMMON = {"h": 0.65, "Omega_b": 0.05, "n_s": 0.95, "m_nu": 0.09}
PARAMETERS = [{"Omega_m": 0.25, "sigma8": 0.9, "w0": -0.8, **COMMON}] * 2 + [
    {"Omega_m": 0.35, "sigma8": 0.7, "w0": -1.0, **COMMON}
]
SUITES = [
    ("gower_street", {}),
    ("gower_street", {"archive": True}),
    ("cosmogrid", {"order": [2, 0, 3, 1]}),
    ("cosmogrid", {"variant": "raw_h5", "params_in": "cosmology"}),
    ("cosmogrid", {"variant": "nside512", "params_in": None}),
    ("cosmogrid", {"variant": "baryonified", "order": [3, 2, 1, 0]}),
    ("cosmogrid", {"variant": "v11"}),
    ("gadget", {"parts": 2}),
    ("arrays", {}),
]


def write(folder, layout, **options):
    runs = zip(COUNTS, [EDGES] * 3, PARAMETERS, strict=True)
    return layouts.write_suite(folder, layout, runs, **options)


def overdensity(counts, nside):
    degraded = hp.ud_grade(counts.astype(float), nside)
    return degraded / degraded.mean(-1, keepdims=True) - 1


@pytest.mark.parametrize(("layout", "options"), SUITES)
def test_every_layout_gives_the_same_runs(tmp_path, layout, options):
    paths = write(tmp_path, layout, **options)
    runs = find_runs(tmp_path)
    assert [run.path for run in runs] == paths
    for run, counts, parameters in zip(runs, COUNTS, PARAMETERS, strict=True):
        assert (run.layout, run.native_nside, run.z_edges.dtype) == (layout, 4, np.float64)
        assert vars(run.cosmology) == pytest.approx(parameters, rel=1e-12)
        assert {type(value) for value in vars(run.cosmology).values()} == {float}
        np.testing.assert_allclose(run.z_edges, EDGES, rtol=2e-6)
        shells = read_shells(run.path, 2)
        assert shells.cosmology == run.cosmology
        np.testing.assert_allclose(shells.delta, overdensity(counts, 2), atol=1e-7)
        np.testing.assert_array_equal(list(run.stream(2)), shells.delta)

    run, new = pickle.loads(pickle.dumps(runs[0])), [0.0, 0.2, 0.2, 0.45]
    expected = jl.rebin_shells(run.cosmology, overdensity(COUNTS[0], 4), run.z_edges, new)
    shells = run.read(z_edges=new)
    assert (shells.delta.dtype, shells.z_edges.tolist()) == (np.float32, new)
    np.testing.assert_allclose(shells.delta, expected, atol=2e-7)
    np.testing.assert_array_equal(list(run.stream(z_edges=new)), shells.delta)


@pytest.mark.parametrize(("layout", "options"), SUITES)
def test_a_truncated_or_missing_file_is_named(tmp_path, layout, options):
    path = write(tmp_path, layout, **options)[1]
    patterns = ("*5.lightcone.npy", "*shells*", "*1/*.1.hdf5", "counts.npy")
    [file] = [file for pattern in patterns for file in path.glob(pattern)] or [path]
    content = file.read_bytes()
    for size in (len(content) - 5, len(content) // 2, 20, 0):
        file.write_bytes(content[:size])
        with pytest.raises(ValueError, match=re.escape(str(file)) + ".* truncated"):
            find_runs(tmp_path)
    if file != path:
        file.unlink()
        with pytest.raises(ValueError, match=re.escape(str(path))):
            find_runs(tmp_path)


def test_bad_requests_are_refused_before_any_shell_is_read(tmp_path):
    run = open_run(write(tmp_path, "arrays")[0])
    shutil.rmtree(run.path)
    for read in (run.read, run.stream):
        with pytest.raises(ValueError, match=r"run_1: .* 0 to 1\.01, but the shells only 0 to 1"):
            read(z_edges=[0.0, 0.2, 0.5, 1.01])
        with pytest.raises(ValueError, match="divisor"):
            read(3)
        with pytest.raises(ValueError, match=r"need .* GB"):
            read(max_gigabytes=1e-6)


@pytest.mark.parametrize("backwards", [False, True])
def test_streaming_holds_few_shells_where_the_order_allows(tmp_path, backwards):
    counts, order = np.ones((64, 12288), np.uint8), np.arange(64)[:: -1 if backwards else 1]
    run = open_run(layouts.write_cosmogrid(tmp_path, counts, np.arange(65) / 50, {}, order=order))
    whole = 4 * counts.size
    if backwards:
        with pytest.raises(ValueError, match="64 shells"):
            run.stream(max_gigabytes=whole / 4e9)
        return
    tracemalloc.start()
    count = sum(1 for _ in run.stream(max_gigabytes=whole / 4e9))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < whole / 4) == (64, True)


@pytest.mark.parametrize(("layout", "options"), [SUITES[i] for i in (0, 1, 2, 7, 8)])
def test_reading_takes_no_more_memory_than_a_refusal_states(tmp_path, layout, options):
    counts = np.ones((4, 12 * 128**2))
    [path] = layouts.write_suite(tmp_path, layout, [(counts, EDGES, {})], **options)
    run = open_run(path)
    with pytest.raises(ValueError, match="GB") as refusal:
        run.read(max_gigabytes=0)
    tracemalloc.start()
    run.read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    stated = 1e9 * float(re.search(r"need (\S+) GB", str(refusal.value))[1])
    assert stated / 2 < peak <= stated


def test_threads_share_runs_and_tables(tmp_path):
    write(tmp_path, "cosmogrid")
    jobs = [(run, counts, nside) for run, counts in zip(find_runs(tmp_path), COUNTS, strict=True)
            for nside in (1, 2, 4, 2)]  # fmt: skip
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda job: job[0].read(job[2]).delta, jobs))
    for (_, counts, nside), delta in zip(jobs, results, strict=True):
        np.testing.assert_allclose(delta, overdensity(counts, nside), atol=1e-7)


def test_order_does_not_depend_on_the_file_system(tmp_path, monkeypatch):
    names = ["a/run_2.npz", "a/run_10.npz", "b/c/run_1", "linked/run_3"]
    for name in names:
        layouts.write_arrays(tmp_path / "top" / name, COUNTS[0], EDGES, PARAMETERS[0])
    (tmp_path / "top/linked").rename(tmp_path / "elsewhere")
    (tmp_path / "top/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "top/b/loop").symlink_to(tmp_path / "top")
    (tmp_path / "top/logs").mkdir()
    np.savez(tmp_path / "top/halos.npz", mass=[1.0])
    listdir = os.listdir
    for reverse in (False, True):
        monkeypatch.setattr(os, "listdir", lambda p, r=reverse: sorted(listdir(p), reverse=r))
        assert [r.path for r in find_runs(tmp_path / "top")] == [
            tmp_path / "top" / n for n in names
        ]


def test_nothing_is_skipped_or_mixed_silently(tmp_path):
    with pytest.raises(ValueError, match="holds no runs"):
        find_runs(tmp_path)
    paths = write(tmp_path, "gower_street", archive=True)
    (tmp_path / "sim00002").mkdir()
    with pytest.raises(ValueError, match="sim00002 is named like a run"):
        find_runs(tmp_path)
    layouts.write_gower_street(tmp_path / "sim00002", COUNTS[1], EDGES, PARAMETERS[1])
    assert [run.path for run in find_runs(tmp_path)] == [paths[0], tmp_path / "sim00002", paths[2]]
    (tmp_path / "sim00004").symlink_to(tmp_path / "nowhere")
    with pytest.raises(ValueError, match="sim00004 is named like a run"):
        find_runs(tmp_path)
    (tmp_path / "sim00004").unlink()
    with pytest.raises(ValueError, match="only CosmoGrid"):
        find_runs(tmp_path, variant="baryonified")
    layouts.write_arrays(tmp_path / "z.npz", COUNTS[0], EDGES, PARAMETERS[0])
    with pytest.raises(ValueError, match=r"z\.npz has arrays"):
        find_runs(tmp_path)


@pytest.mark.parametrize("name", ["counts", "delta"])
def test_arrays_in_a_file_and_in_memory(tmp_path, name):
    # An overdensity keeps its mean.
    maps = COUNTS[0].astype(">i4") if name == "counts" else overdensity(COUNTS[0], 4) + 0.01
    expected = overdensity(COUNTS[0], 2) + 0.01 * (name == "delta")
    stored = open_run(
        layouts.write_arrays(tmp_path / "a.npz", maps, EDGES, PARAMETERS[0], name=name)
    )
    assert vars(stored.cosmology) == PARAMETERS[0]
    for run in (stored, run_from_arrays(stored.cosmology, EDGES.tolist(), **{name: maps})):
        np.testing.assert_allclose(run.read(2).delta, expected, atol=1e-7)
        np.testing.assert_array_equal(run.z_edges, EDGES)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"z_edges": EDGES[::-1]}, "starts at 0"),
        ({"z_edges": EDGES + 0.1}, "starts at 0"),
        ({"z_edges": [0, 0.5, 0.4, 0.6, 1]}, "never decrease"),
        ({"z_edges": EDGES[:-1]}, "those of 3 shells"),
        ({"counts": COUNTS[0, :, :100]}, "not a HEALPix"),
        ({"counts": COUNTS[0] * 1j}, "not real"),
        ({"counts": COUNTS[0] - 40_000.0}, r"counts\[0\].* negative"),
        ({"counts": None, "delta": COUNTS[0]}, "a density and not"),
        ({"counts": None, "delta": np.full((4, 192), hp.UNSEEN)}, "UNSEEN"),
        ({"delta": COUNTS[0]}, "counts or delta"),
    ],
)
def test_bad_arrays(tmp_path, change, message):
    arrays = {k: v for k, v in ({"counts": COUNTS[0], "z_edges": EDGES} | change).items()
              if v is not None}  # fmt: skip
    with pytest.raises(ValueError, match=message):
        run_from_arrays(jl.Cosmology(), **arrays).read()
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(ValueError, match=f"bad.npz.*{message}"):
        read_shells(tmp_path / "bad.npz", cosmology=jl.Cosmology())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"counts": np.asfortranarray(COUNTS[0])}, "Fortran"),
        ({"ordering": "NESTED"}, "RING"),
        ({"nest": True}, "RING"),
        ({"z_edges": np.array([None])}, "pickled"),
        ({"sigma8": [0.8, 0.9]}, "not a number"),
        ({"counts": COUNTS}, "read_planes"),
    ],
)
def test_bad_files_of_arrays(tmp_path, change, message):
    np.savez(
        tmp_path / "bad.npz", **{"counts": COUNTS[0], "z_edges": EDGES} | PARAMETERS[0] | change
    )
    with pytest.raises(ValueError, match=f"bad.npz.*{message}"):
        open_run(tmp_path / "bad.npz")
