"""Settings shared by the tests and the doctests."""

import gc
import logging
import os
import re
from collections import Counter
from pathlib import Path

import jax
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")
# The processes that tests start get these too, so the command leaves the user's cache alone.
for name, value in {
    "jax_compilation_cache_dir": str(Path(__file__).parent / ".jax_cache"),
    "jax_persistent_cache_min_compile_time_secs": 0,
}.items():
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)


def pytest_runtest_teardown(item, nextitem):
    """Each compiled program holds memory maps, and Linux ends a process at 65,530 of them."""
    maps, last = Path("/proc/self/maps"), nextitem is None or nextitem.path != item.path
    due = last or item.get_closest_marker("recipe") or item.get_closest_marker("slow")
    if due and maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def programs(caplog):
    """A function that lists `(name, key, was stored)` of the programs made since its last call.

    It fails if one was made twice, unless it only places an array or gives it its type.
    """
    caplog.set_level(logging.DEBUG, "jax._src.compiler")
    pattern = re.compile(r"cache (hit|miss) for '(.*?)' with key '(.*?)'", re.IGNORECASE)

    def since_last_call():
        found = [match for line in caplog.messages if (match := pattern.search(line))]
        caplog.clear()
        trivial = "jit_stage", "jit_convert_element_type"
        counts = Counter(match[3] for match in found if match[2] not in trivial)
        assert [key for key, count in counts.items() if count > 1] == []
        return [(match[2], match[3], match[1] == "hit") for match in found]

    return since_last_call


@pytest.fixture(scope="session")
def data_dir():
    """The folder of outside data; tests that need it skip without it."""
    folder = os.environ.get("JAXLENS_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("JAXLENS_TEST_DATA does not name a folder")
    return Path(folder)
