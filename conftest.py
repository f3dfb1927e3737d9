"""Settings shared by the tests and the doctests."""

import gc
import os
from pathlib import Path

import jax
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parent / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_runtest_teardown(item, nextitem):
    """Each compiled program holds memory maps, and Linux ends a process at 65,530 of them."""
    maps, last = Path("/proc/self/maps"), nextitem is None or nextitem.path != item.path
    due = last or item.get_closest_marker("recipe") or item.get_closest_marker("slow")
    if due and maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def data_dir():
    """The folder of outside data; tests that need it skip without it."""
    folder = os.environ.get("JAXLENS_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("JAXLENS_TEST_DATA does not name a folder")
    return Path(folder)
