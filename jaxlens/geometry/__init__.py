"""The sphere and the flat patch, and what is done to maps on either."""

from jaxlens.geometry.base import Geometry
from jaxlens.geometry.harmonic import alm_to_map, filter_maps, map_to_alm
from jaxlens.geometry.patch import Patch
from jaxlens.geometry.smoothing import smooth
from jaxlens.geometry.sphere import Sphere

__all__ = ["Geometry", "Patch", "Sphere", "alm_to_map", "filter_maps", "map_to_alm", "smooth"]
