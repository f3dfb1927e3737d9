"""Posterior samples whose location is hidden until it is asked for."""

from typing import Any, NoReturn

import numpy as np

from jaxlens._arrays import Values, require
from jaxlens.inference import Prior
from jaxlens.validation._inputs import as_chains, as_vector, pooled


class Blinded:
    """Samples moved to a fiducial mean, as `blind` returns them.

    Plots, exports and `numpy.asarray` see the moved samples. The real ones are no attribute,
    and cannot be pickled. This guards against accidents, not against someone who looks.

    Attributes:
        samples: The moved samples, in the shape of the real ones.
    """

    def __init__(self, samples: np.ndarray, real: Any) -> None:
        self.samples = samples
        self._reveal = lambda: real

    def unblind(self) -> Any:
        """Return what was blinded, unchanged."""
        return self._reveal()

    def __repr__(self) -> str:
        return f"Blinded(shape={self.samples.shape})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.samples, dtype, copy=copy)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Blinded holds the real samples: save its .samples, or unblind() it")


def blind(samples: Any, fiducial: Values, prior: Any) -> Blinded:
    """Move a posterior's mean to `fiducial`, as in section 7.5 of arXiv:2403.02314.

    A prior's edge would move with the samples and show the shift. So the marginal of a
    parameter that reaches an edge is also made normal, keeping its width and the samples'
    order. Widths and correlations remain, and with them whatever they say of the location.

    Args:
        samples: (sample, parameter), or `Chains`.
        fiducial: The new mean, (parameter,).
        prior: The posterior's prior, for its edges.
    """
    require(not isinstance(samples, Blinded), "samples are blind already")
    return blind_with(samples, pooled(samples), fiducial, prior)


def blind_with(samples: Any, reference: np.ndarray, fiducial: Values, prior: Any) -> Blinded:
    """Blind `samples` by the shift that takes the mean of `reference` to `fiducial`."""
    from scipy.special import ndtri

    prior, chains = Prior.from_numpyro(prior), as_chains(samples)
    dimensions, count = chains.shape[-1], chains.shape[1]
    require(
        prior.dimensions == dimensions,
        f"prior must have the samples' {dimensions} parameters, not {prior.dimensions}",
    )
    mean, sigma = chains.mean(axis=1, keepdims=True), chains.std(axis=1, keepdims=True)
    gaps = np.minimum(chains - np.asarray(prior.low), np.asarray(prior.high) - chains)
    at_edge = np.mean(gaps < sigma / 4, axis=(0, 1)) > 1e-3
    normal = ndtri((np.arange(count) + 0.5) / count)
    rounded = mean + sigma * normal[chains.argsort(axis=1).argsort(axis=1)] / normal.std()
    shift = as_vector("fiducial", fiducial, dimensions) - reference.mean(axis=0)
    moved = np.where(at_edge, rounded, chains) + shift
    return Blinded(moved.reshape(np.shape(getattr(samples, "samples", samples))), samples)
