"""The sphere and the flat patch, and what is done to maps on either."""

from jaxlens.geometry.base import Geometry
from jaxlens.geometry.patch import Patch

__all__ = ["Geometry", "Patch"]
