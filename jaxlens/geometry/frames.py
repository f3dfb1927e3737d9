"""Named coordinate frames, and the rotations between them."""

from typing import Any

import numpy as np
from jaxtyping import Float

from jaxlens._arrays import is_traced, require

#: The letter by which healpy, and the COORDSYS of a FITS header, name each frame.
FRAMES = {"equatorial": "C", "galactic": "G", "ecliptic": "E"}


def frame_letter(frame: Any) -> str:
    """Check the name of a frame, and give its letter."""
    require(frame in FRAMES, f"a frame must be one of {', '.join(FRAMES)}, not {frame!r}")
    return FRAMES[frame]


def frame_rotation(source: str, target: str) -> Float[np.ndarray, "3 3"]:
    """The matrix that takes a direction's unit vector from one frame to another.

    Args:
        source: "equatorial", "galactic" or "ecliptic", at J2000, as healpy defines them.
        target: Likewise.

    Example:
        >>> pole = frame_rotation("galactic", "equatorial") @ [0, 0, 1]
        >>> round(float(np.degrees(np.arcsin(pole[2]))), 3)
        27.128
    """
    import healpy

    return np.array(healpy.Rotator(coord=[frame_letter(source), frame_letter(target)]).mat, float)


def as_rotation(rotation: Any) -> Any:
    """Convert a matrix, or the names of two frames, to SciPy's `Rotation`."""
    from scipy.spatial.transform import Rotation

    require(not is_traced(rotation), "rotation is traced: build the plan outside jit")
    matrix = np.asarray(rotation)
    if matrix.shape == (2,) and matrix.dtype.kind == "U":
        matrix = frame_rotation(*matrix.tolist())
    require(
        matrix.shape == (3, 3) and matrix.dtype.kind in "iuf",
        "rotation must be a 3 x 3 matrix, or two frames, as in ('galactic', 'equatorial'), "
        f"not {rotation!r}",
    )
    matrix = matrix.astype(float)
    require(abs(matrix @ matrix.T - np.eye(3)) < 1e-5, "rotation must be an orthogonal matrix")
    require(np.linalg.det(matrix) > 0, "rotation is a reflection, which would negate B modes")
    return Rotation.from_matrix(matrix)
