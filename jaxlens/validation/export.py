"""Samples for GetDist and ArviZ, neither of which jaxlens installs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlens._arrays import require
from jaxlens.inference import Prior
from jaxlens.validation._inputs import as_chains, as_names
from jaxlens.validation.blinding import Blinded

#: The LaTeX of the usual parameters.
SYMBOLS = {
    "Omega_m": r"\Omega_m",
    "Omega_b": r"\Omega_b",
    "Omega_DE": r"\Omega_{\rm DE}",
    "sigma8": r"\sigma_8",
    "S8": "S_8",
    "w": "w",
    "w0": "w_0",
    "h": "h",
    "n_s": "n_s",
    "m_nu": r"m_\nu",
    "A_IA": r"A_{\rm IA}",
    "eta_IA": r"\eta_{\rm IA}",
}


def to_getdist(
    samples: Any,
    names: Sequence[str],
    prior: Any,
    *,
    labels: Sequence[str] | None = None,
    label: str | None = None,
) -> Any:
    """Convert one observation's samples to a `getdist.MCSamples`.

    Args:
        samples: (sample, parameter), `Chains` or `Blinded`.
        names: The name of each parameter.
        prior: Gives the ranges, without which GetDist smooths across hard edges. They are
            left out if it is None or the samples are blind.
        labels: LaTeX for each parameter, without dollars. The usual names have defaults.
        label: The posterior's name in legends.
    """
    from getdist import MCSamples

    chains = as_chains(samples)
    names, ranges = as_names(names, chains.shape[-1]), {}
    labels = [SYMBOLS.get(name, name) for name in names] if labels is None else labels
    require(len(labels) == len(names), f"labels must number {len(names)}, not {len(labels)}")
    if prior is not None and not isinstance(samples, Blinded):
        prior = Prior.from_numpyro(prior)
        require(
            np.isfinite(prior.log_prob(chains)),
            "samples lie outside the prior: check the order of the parameters",
        )
        edges = np.column_stack([prior.low, prior.high]).tolist()
        ranges = {n: e for n, e in zip(names, edges, strict=True) if np.isfinite(e).all()}
    return MCSamples(
        samples=list(chains) if len(chains) > 1 else chains[0],
        names=list(names),
        labels=list(labels),
        ranges=ranges,
        label=label,
    )


def to_arviz(samples: Any, names: Sequence[str]) -> Any:
    """Convert one observation's samples to an `xarray.Dataset` over chain and draw.

    It is ArviZ's `posterior` group, which `arviz.summary` and the like take as it is.

    Args:
        samples: (sample, parameter), `Chains` or `Blinded`.
        names: The name of each parameter.
    """
    from arviz import dict_to_dataset

    chains = as_chains(samples)
    names = as_names(names, chains.shape[-1])
    return dict_to_dataset(dict(zip(names, np.moveaxis(chains, -1, 0), strict=True)))
