"""Sum HEALPix maps on the host into coarser pixels, without overflow."""

import functools
import threading
from typing import Any

import numpy as np

from jaxlens._arrays import require

#: The finest grid whose pixel numbers fit in int32.
LARGEST_NSIDE = 8192
#: Pixels handled at once while degrading, few enough to stay in the processor's cache.
_CHUNK = 2**16
_TABLE_LOCK = threading.Lock()


def as_divisor(nside: Any, native: int, owner: str) -> int:
    """Check that a map can be degraded from `native` to `nside`."""
    require(
        1 <= nside <= native and nside == int(nside) and native % nside == 0,
        f"nside must be a divisor of the {owner}'s nside {native}, not {nside}",
    )
    return int(nside)


def list_subpixels(native: int, nside: int) -> list[np.ndarray] | None:
    """The RING numbers of the native pixels in each coarser one, a column each, in chunks."""
    if nside == native:
        return None
    import healpy

    factor, npix = native // nside, 12 * nside**2
    dx, dy = np.indices((factor, factor)).reshape(2, -1, 1)
    width = max(_CHUNK // factor**2, 1)
    chunks = []
    for start in range(0, npix, width):
        x, y, face = healpy.pix2xyf(nside, np.arange(start, min(start + width, npix)))
        chunks.append(
            healpy.xyf2pix(native, x * factor + dx, y * factor + dy, face).astype(np.int32)
        )
    return chunks


_recent_subpixels = functools.lru_cache(maxsize=2)(list_subpixels)


def shared_subpixels(native: int, nside: int) -> list[np.ndarray] | None:
    """`list_subpixels`, built once for all runs and threads. The last two tables are kept."""
    with _TABLE_LOCK:
        return _recent_subpixels(native, nside)


def sum_subpixels(values: np.ndarray, subpixels: list[np.ndarray] | None) -> np.ndarray:
    """A new float64 map of the sums over the result of `list_subpixels`."""
    if subpixels is None:
        return np.array(values, np.float64)
    return np.concatenate([values.take(chunk).sum(0, np.float64) for chunk in subpixels])
