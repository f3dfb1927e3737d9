"""Readers of other people's file formats."""

from jaxlens.io.shells import Shells, read_shells

__all__ = ["Shells", "read_shells"]
