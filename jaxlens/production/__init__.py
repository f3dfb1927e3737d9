"""Sets of mocks: made on many devices and hosts, resumed after a kill, and read in pieces."""

from jaxlens.production.columns import Column
from jaxlens.production.produce import draw_mocks, produce_mocks
from jaxlens.production.sets import MockSet

__all__ = ["Column", "MockSet", "draw_mocks", "produce_mocks"]
