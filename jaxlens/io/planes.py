"""Read flat lens planes."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import require
from jaxlens.cosmology import Cosmology, comoving_distance, redshift_at_distance
from jaxlens.cosmology.background import lensing_kernel
from jaxlens.geometry import Patch
from jaxlens.io._files import PathName, existing, naming
from jaxlens.io._npy import Arrays
from jaxlens.io._parameters import Lookup, as_number
from jaxlens.io.arrays import lightcone_edges, stored_cosmology
from jaxlens.io.run import overdensity

#: How far a plane may be from its place, as a fraction of its distance.
_MISPLACEMENT = 0.005


class Planes(eqx.Module):
    """A lightcone of flat slabs that all subtend one patch of sky, near to far.

    Attributes:
        delta: The overdensity, float32.
        z_edges: The slabs' redshift edges, from 0.
        cosmology: The run's cosmology.
        patch: The geometry of every plane.
    """

    delta: Float[np.ndarray | Array, "shell ny nx"]
    z_edges: Float[np.ndarray | Array, " edge"]
    cosmology: Cosmology
    patch: Patch


def read_planes(
    path: PathName,
    *,
    cosmology: Cosmology | None = None,
    table: PathName | None = None,
    max_gigabytes: Any = 8,
) -> Planes:
    """Read lens planes from a `.npz` file, or a folder with a `.npy` file for each array.

    The planes, `(plane, ny, nx)` from near to far, are one of:

    - `counts` or `delta`, with `z_edges` from 0, as for `run_from_arrays`.
    - `sigma`, each plane's convergence for a source at infinity, as LensTools makes it:
      1.5 Omega_m (H0/c)^2 chi (1 + z) delta times the slab's thickness. `z` holds the
      redshifts of the middles of the slabs, which are equally thick and start at the
      observer. Distances are recomputed from `z`, and must agree with any `chi_mpc_h`.

    Their size is `pixel_arcmin`, or `side_deg` for square planes.

    Args:
        path: The file or folder.
        cosmology: Replaces any parameters that are stored as scalars.
        table: As for `open_run`.
        max_gigabytes: Refuse to allocate more than this.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If a file is damaged or inconsistent; the message names it.
    """
    arrays = Arrays(existing(path))
    name = arrays.one_of("counts", "delta", "sigma")
    label, shape, dtype = arrays.header(name)
    require(
        len(shape) == 3 and min(shape) > 0 and dtype.kind in "iuf",
        f"{label} must be real with shape (plane, ny, nx), but is {dtype} of shape {shape}",
    )
    gigabytes = (4 * shape[0] + 24) * math.prod(shape[1:]) / 1e9
    require(
        gigabytes <= max_gigabytes,
        f"{label} needs {gigabytes:.3g} GB: raise max_gigabytes from {max_gigabytes}",
    )
    cosmology = stored_cosmology(arrays, Lookup(arrays.path.parent, cosmology, table))
    redshifts = arrays.record("z" if name == "sigma" else "z_edges")
    distances = arrays.record("chi_mpc_h") if "chi_mpc_h" in arrays.names else None
    unit = arrays.one_of("pixel_arcmin", "side_deg")
    size = arrays.record(unit)
    with naming(arrays.path):
        if unit == "side_deg":
            require(shape[1] == shape[2], "its planes are not square: store pixel_arcmin")
            size = np.array(60 * as_number(unit, size.squeeze().tolist()) / shape[2])
        patch = Patch(shape[1:], size.squeeze())
        if name == "sigma":
            z_edges, strength = _slabs(cosmology, redshifts.astype(float), distances)
        else:
            z_edges, strength = lightcone_edges(redshifts), np.ones(shape[0])
        require(
            len(z_edges) - 1 == shape[0],
            f"it has {shape[0]} planes, but the redshifts of {len(z_edges) - 1}",
        )
    delta = np.empty(shape, np.float32)
    holds = "counts" if name == "counts" else "delta"
    for index, plane in enumerate(arrays.rows(name)):
        delta[index] = overdensity(f"{label} plane {index},", plane, None, holds) / strength[index]
    return Planes(delta, z_edges, cosmology, patch)


def _slabs(cosmology: Cosmology, z: np.ndarray, stored: Any) -> tuple[np.ndarray, np.ndarray]:
    """The edges of equal slabs centred on `z`, and their convergence per unit overdensity."""
    require(z.ndim == 1 and z.size > 0 and np.all(z > 0), "z must list positive redshifts")
    chi = np.asarray(comoving_distance(cosmology, z), float)
    require(
        stored is None or (stored.shape == z.shape and np.allclose(stored, chi, _MISPLACEMENT)),
        f"chi_mpc_h is not the distance to z for Omega_m = {cosmology.Omega_m:g} "
        f"and w0 = {cosmology.w0:g}: check the cosmology",
    )
    thickness = chi[-1] / (z.size - 0.5)
    require(
        np.allclose(chi / thickness, np.arange(z.size) + 0.5, _MISPLACEMENT),
        "its planes are not evenly spaced in distance from the observer: one is missing, the "
        "cosmology is wrong, or their thicknesses differ, which needs delta and z_edges",
    )
    far = np.append((chi[:-1] + chi[1:]) / 2, chi[-1] + thickness / 2)
    kernel = lensing_kernel(cosmology, jnp.asarray(z), jnp.asarray(chi))
    z_edges = np.append(np.zeros(1), redshift_at_distance(cosmology, far))
    return z_edges, np.asarray(kernel) * thickness
