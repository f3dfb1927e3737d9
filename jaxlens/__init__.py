"""Differentiable weak lensing, from lightcone shells to a validated posterior.

Every public name of the packages from `cosmology` to `validation` is also here.
"""

import importlib
from typing import TYPE_CHECKING, Any

_MODULES = ("io", "plot", "storage")
_PACKAGES = (
    "cosmology",
    "geometry",
    "lensing",
    "simulate",
    "survey",
    "summaries",
    "networks",
    "inference",
    "production",
    "validation",
)

if TYPE_CHECKING:
    from jaxlens import (
        cosmology,
        geometry,
        inference,
        io,
        lensing,
        networks,
        plot,
        production,
        simulate,
        storage,
        summaries,
        survey,
        validation,
    )
    from jaxlens.cosmology import *
    from jaxlens.geometry import *
    from jaxlens.inference import *
    from jaxlens.lensing import *
    from jaxlens.networks import *
    from jaxlens.production import *
    from jaxlens.simulate import *
    from jaxlens.summaries import *
    from jaxlens.survey import *
    from jaxlens.validation import *
else:
    # Names are imported at their first use, so that `jaxlens --help` does not wait for JAX.
    def __getattr__(name: str) -> Any:
        if name in _MODULES + _PACKAGES:
            return importlib.import_module(f"jaxlens.{name}")
        if name == "__all__":
            return [*_MODULES, *(n for own in map(__getattr__, _PACKAGES) for n in own.__all__)]
        for package in map(__getattr__, () if name.startswith("_") else _PACKAGES):
            if name in package.__all__:
                return globals().setdefault(name, getattr(package, name))
        raise AttributeError(f"module 'jaxlens' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
