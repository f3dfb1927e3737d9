"""Checks on the sizes of a recipe, made before any time is spent."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from jaxlens._arrays import require
from jaxlens.networks import train
from jaxlens.validation._inputs import FEWEST_SIMULATIONS

#: The tables of parameters of a set alone would then take gigabytes.
_MOST_SKIES = 10**7
#: Options that the recipes set.
_OWN = {"groups", "context", "progress", "checkpoint", "devices", "stacked"}


def require_count(name: str, skies: int) -> None:
    """Refuse a set too small to learn from or to test on, or too large to list."""
    require(
        FEWEST_SIMULATIONS <= skies <= _MOST_SKIES,
        f"size.{name} must be from {FEWEST_SIMULATIONS} to {_MOST_SKIES:,}, not {skies:,}",
    )


def require_options(name: str, options: Mapping[str, Any], fit: Callable) -> None:
    """Refuse a key that neither a fit nor `train` takes."""
    parameters = [p for f in (fit, train) for p in inspect.signature(f).parameters.values()]
    known = {p.name for p in parameters if p.default is not p.empty} - _OWN
    unknown = sorted(options.keys() - known)
    require(not unknown, f"size.{name}: unknown key {', '.join(unknown)}: see {fit.__name__}")
