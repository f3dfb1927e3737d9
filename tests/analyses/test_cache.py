"""The command's cache of compiled programs. `test_csst.py` runs a whole job from one."""

import os
import subprocess
import sys
import warnings

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache as jax_cache

from jaxlens.analyses import cache

DEFAULTS = {
    "jax_compilation_cache_dir": None,
    "jax_enable_compilation_cache": True,
    "jax_persistent_cache_min_compile_time_secs": 1,
    "jax_persistent_cache_enable_xla_caches": "xla_gpu_per_fusion_autotune_cache_dir",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The cache of a new user, who has set nothing."""
    before = {name: jax.config.values[name] for name in DEFAULTS}
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    for name, value in DEFAULTS.items():
        monkeypatch.delenv(name.upper(), raising=False)
        jax.config.update(name, value)
    yield tmp_path / ".cache" / "jaxlens" / "compiled"
    for name, value in before.items():
        jax.config.update(name, value)
    jax_cache.reset_cache()


def job():
    """Compile two programs anew in the command's cache, and return the warnings shown."""
    shown, given = [], jax.config.jax_compilation_cache_dir
    jax_cache.reset_cache()
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: shown.append(str(message))
        with cache.compilation_cache():
            assert jax.jit(lambda x: x + 1)(np.float32(2)).item() == 3
            assert jax.jit(lambda x: x * 4)(np.float32(2)).item() == 8
    jax.config.update("jax_compilation_cache_dir", given)
    return shown


def test_programs_are_reused_and_half_written_ones_are_replaced(folder, programs):
    def stored():
        assert job() == []
        return [found for _, _, found in programs()]

    assert [stored(), stored()] == [[False, False], [True, True]]
    assert folder.stat().st_mode & 0o077 == 0
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:100])
    assert stored() == [False, False]
    stored()
    assert stored() == [True, True]


def test_the_users_settings_are_kept(folder, tmp_path, monkeypatch):
    jax.config.update("jax_enable_compilation_cache", False)
    job()
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "own"))
    job()
    assert len(list((tmp_path / "own").glob("jit_*"))) == 2
    assert not folder.exists()

    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "1")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 1)
    job()
    assert jax.config.jax_persistent_cache_min_compile_time_secs == 1


def test_a_place_that_cannot_be_written_gives_one_warning(folder, tmp_path, monkeypatch):
    def no_room(*_):
        raise OSError("Disk quota exceeded")

    monkeypatch.setattr("jax._src.lru_cache.LRUCache.put", no_room)
    (warning,) = job()
    assert "cannot be kept (OSError: Disk quota exceeded)" in warning

    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    (warning,) = job()
    assert "set JAX_COMPILATION_CACHE_DIR" in warning


def test_the_files_unused_for_longest_go_first(folder, monkeypatch):
    folder.mkdir(parents=True)
    for name, times in {"unused": (2, 2), "read": (4, 1), "written": (3, 3)}.items():
        (folder / name).write_bytes(bytes(100))
        os.utime(folder / name, times)
    monkeypatch.setattr(cache, "LARGEST_BYTES", 250)
    with cache.compilation_cache():
        assert sorted(path.name for path in folder.iterdir()) == ["read", "written"]


@pytest.mark.recipe
def test_the_command_keeps_its_programs_in_the_users_cache(folder, tmp_path):
    # This job finds no runs, but has compiled its keys by then.
    (tmp_path / "runs").mkdir()
    command = [sys.executable, "-m", "jaxlens", "run", "des", "--runs", "runs"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 1
    assert list(folder.glob("jit__threefry_split-*"))
