"""Checks on the arguments that the tests share. They all work on the host, in float64."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlens._arrays import Values, as_floating, require
from jaxlens.inference import Chains
from jaxlens.networks.data import number_simulations, require_simulations

#: With fewer simulations, a test at the 5% level on half of them could never fail.
FEWEST_SIMULATIONS = 40


def as_real(name: str, value: Values) -> np.ndarray:
    """A finite, real array in float64."""
    as_floating(name, value)
    array = np.asanyarray(value)
    require(not np.iscomplexobj(array), f"{name} must be real")
    array = np.asarray(np.ma.filled(array.astype(float), np.nan))
    require(np.isfinite(array), f"{name} holds NaN or infinite values")
    return array


def as_vector(name: str, value: Values, size: int) -> np.ndarray:
    """One set of parameters, or one observation."""
    array = np.atleast_1d(as_real(name, value))
    require(array.shape == (size,), f"{name} must have shape ({size},), not {array.shape}")
    return array


def as_chains(samples: Any) -> np.ndarray:
    """One posterior's samples as (chain, draw, parameter), from an array or its holder."""
    array = as_real("samples", getattr(samples, "samples", samples))
    # The first of a bare array's three axes is usually the observation.
    has_chains = isinstance(samples, Chains) or hasattr(samples, "unblind")
    require(
        array.ndim in (2, 2 + has_chains) and array.shape[-2] > array.shape[-1] > 0,
        "samples must be those of one observation, as Chains or with shape (sample, parameter), "
        f"and more samples than parameters, not {array.shape}",
    )
    return array.reshape(-1, *array.shape[-2:])


def pooled(samples: Any) -> np.ndarray:
    """The result of `as_chains` as (sample, parameter)."""
    return np.concatenate(as_chains(samples))


def as_names(names: Sequence[str], dimensions: int) -> tuple[str, ...]:
    """One distinct name for each parameter."""
    require(
        not isinstance(names, str) and len(set(names)) == len(names) == dimensions,
        f"names must hold {dimensions} distinct names, one for each parameter, not {names!r}",
    )
    return tuple(names)


def enough_groups(groups: Values | None, table: np.ndarray) -> np.ndarray:
    """Number the simulations from 0, and refuse too few for a test to mean anything."""
    labels = number_simulations(groups, table)
    require_simulations("a test", labels, FEWEST_SIMULATIONS)
    return labels
