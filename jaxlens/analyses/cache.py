"""The command's persistent cache of compiled programs.

JAX's key for a program covers its code, the version of jaxlib, XLA's flags and the devices,
including a CPU's instruction sets. So unlike hosts and releases can share one folder.
"""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax

#: JAX's own limit needs a lock on the folder, which not every cluster's file system has.
LARGEST_BYTES = 500 * 10**6

_FOLDER = "jax_compilation_cache_dir"
_FAILURE = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(.*?)': ")


@contextmanager
def compilation_cache() -> Iterator[None]:
    """Keep every compiled program, in the user's cache folder unless JAX was given another."""
    settings = jax.config.values
    # Most programs of a job compile in less than JAX's threshold.
    _replace_default("jax_persistent_cache_min_compile_time_secs", 1, 0)
    with warnings.catch_warnings():
        if settings["jax_enable_compilation_cache"] and settings[_FOLDER] is None:
            _use_own_folder()
        yield


def _replace_default(name: str, default: Any, value: Any) -> None:
    if name.upper() not in os.environ and jax.config.values[name] == default:
        jax.config.update(name, value)


def _use_own_folder() -> None:
    try:
        base = Path(os.environ.get("XDG_CACHE_HOME", ""))
        folder = (base if base.is_absolute() else Path.home() / ".cache") / "jaxlens" / "compiled"
        # Whoever can write there can make the command run their code.
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:
        _warn_unkept(error, warnings.showwarning)
        return
    _trim(folder)
    jax.config.update(_FOLDER, str(folder))
    # XLA would write there too, and JAX catches only its own failures to do so.
    autotuning = "xla_gpu_per_fusion_autotune_cache_dir"
    _replace_default("jax_persistent_cache_enable_xla_caches", autotuning, "none")
    warnings.showwarning = _mending(folder, warnings.showwarning)


def _warn_unkept(cause: Any, show: Any) -> None:
    advice = f"set {_FOLDER.upper()} to a folder that can hold them"
    show(UserWarning(f"compiled programs cannot be kept ({cause}): {advice}"), UserWarning, "", 0)


def _trim(folder: Path) -> None:
    """Remove the files that were used longest ago. Other processes may be doing so too."""
    files = []
    for path in folder.rglob("*"):
        with suppress(OSError):
            status = path.stat()
            files.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        if (total := total + size) > LARGEST_BYTES:
            with suppress(OSError):
                path.unlink()


def _mending(folder: Path, show: Any) -> Any:
    """A `warnings.showwarning` that removes damaged programs, and reports one failure to write.

    A kill or a full disk can leave half of a file. JAX finds that by its checksum, warns, and
    compiles the program, but would never replace the file.
    """
    reported = False

    def handle(message: Any, *details: Any) -> None:
        nonlocal reported
        if not (failure := _FAILURE.match(str(message))):
            show(message, *details)
        elif failure[1] == "reading":
            for path in folder.glob(f"{failure[2]}-*"):
                with suppress(OSError):
                    path.unlink()
        elif not reported:
            reported = True
            _warn_unkept(str(message)[failure.end() :], show)

    return handle
