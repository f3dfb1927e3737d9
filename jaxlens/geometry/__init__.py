"""The sphere and the flat patch, and what is done to maps on either."""

from jaxlens.geometry.base import Geometry
from jaxlens.geometry.blocks import sky_block_centres
from jaxlens.geometry.cutting import PatchCutter, cut_patches
from jaxlens.geometry.faces import FacePlan, from_faces, from_ring, to_faces, to_ring
from jaxlens.geometry.frames import frame_rotation
from jaxlens.geometry.grid_sphere import GridSphere
from jaxlens.geometry.harmonic import alm_to_map, filter_maps, map_to_alm
from jaxlens.geometry.patch import Patch
from jaxlens.geometry.projection import sky_to_pixel
from jaxlens.geometry.regridding import RegridPlan, regrid_maps
from jaxlens.geometry.rotation import RotationPlan, rotate_alm, rotate_maps
from jaxlens.geometry.s2fft_layout import alm_from_s2fft, alm_to_s2fft
from jaxlens.geometry.smoothing import smooth
from jaxlens.geometry.sphere import Sphere
from jaxlens.geometry.symmetry import apply_symmetry, random_symmetry
from jaxlens.geometry.windows import (
    apply_pixel_window,
    healpix_window,
    pixel_window,
    remove_pixel_window,
)

__all__ = [
    "FacePlan",
    "Geometry",
    "GridSphere",
    "Patch",
    "PatchCutter",
    "RegridPlan",
    "RotationPlan",
    "Sphere",
    "alm_from_s2fft",
    "alm_to_map",
    "alm_to_s2fft",
    "apply_pixel_window",
    "apply_symmetry",
    "cut_patches",
    "filter_maps",
    "frame_rotation",
    "from_faces",
    "from_ring",
    "healpix_window",
    "map_to_alm",
    "pixel_window",
    "random_symmetry",
    "regrid_maps",
    "remove_pixel_window",
    "rotate_alm",
    "rotate_maps",
    "sky_block_centres",
    "sky_to_pixel",
    "smooth",
    "to_faces",
    "to_ring",
]
