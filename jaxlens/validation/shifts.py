"""How far a posterior moves: from the mean mock's truth, between members, with systematics."""

from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array

from jaxlens._arrays import Values, require
from jaxlens.inference.calibration import finite_table
from jaxlens.inference.marginal import as_subset
from jaxlens.validation._inputs import as_real, pooled

#: Samples of one posterior. Its mean is then known to 0.011 standard deviations.
SAMPLES = 2**13


class Shift(eqx.Module):
    """How a posterior differs from a reference, in the reference's standard deviations.

    Attributes:
        each: The signed shift of each parameter's mean, (parameter,).
        plane: The Mahalanobis length of the shift in the marginal of the chosen parameters.
            It is at least as large as the shift of either.
        widths: The ratios of the standard deviations, (parameter,).
        samples: The posterior's samples, (sample, parameter).
    """

    each: np.ndarray
    plane: float
    widths: np.ndarray
    samples: Any

    @property
    def largest(self) -> float:
        """The largest shift, in the plane or of any one parameter."""
        return max(self.plane, float(abs(self.each).max()))


def mean_mock_shift(
    key: Array, posterior: Any, theta: Values, x: Values, *, plane: Sequence[int] | None = None
) -> Shift:
    """Infer from the mean of the mocks, and compare with the mean of their parameters.

    This is section 7.2.1 of arXiv:2403.02314. The shift is in the standard deviations of
    that posterior, so `widths` is 1. It is small only if the data are about linear in the
    parameters, as compressed data are.

    Args:
        key: Draws the samples.
        posterior: Has `sample`, as the results of `fit_npe` and `fit_nle` do.
        theta: The mocks' parameters, (row, parameter).
        x: Their data, (row, feature).
        plane: Indices of the parameters of most interest; by default the first two.
    """
    theta = finite_table("theta", theta)
    samples = draw(key, posterior, mean_data("x", x))
    require(
        theta.shape == (len(np.asarray(x)), samples.shape[1]),
        f"theta must have one row for each of x and {samples.shape[1]} columns, not {theta.shape}",
    )
    return _shift(samples, samples - samples.mean(axis=0) + theta.mean(axis=0, dtype=float), plane)


def ensemble_shifts(
    key: Array, posterior: Any, observed: Values, *, plane: Sequence[int] | None = None
) -> list[Shift]:
    """Compare the posterior of each member of an ensemble with that of the whole.

    This is section 7.4 of arXiv:2403.02314. The samples in the result are not blind.

    Args:
        key: Draws the samples.
        posterior: Has `sample`, `weights` and `member`, as the result of `fit_nle` does.
        observed: The data, (feature,).
        plane: Indices of the parameters of most interest; by default the first two.
    """
    require(count_members(posterior) > 1, "posterior must be an ensemble of two or more members")
    observed = np.atleast_1d(as_real("observed", observed))
    require(observed.ndim == 1, f"observed must have shape (feature,), not {observed.shape}")
    whole = draw(key, posterior, observed)
    members = map(posterior.member, range(count_members(posterior)))
    return [_shift(draw(key, member, observed), whole, plane) for member in members]


def systematic_shifts(
    key: Array,
    posterior: Any,
    baseline: Values,
    systematics: Mapping[str, Values],
    *,
    plane: Sequence[int] | None = None,
) -> dict[str, Shift]:
    """How far each contamination moves the posterior of the mean data.

    This is the 0.3 sigma test in section 7.3.1 of arXiv:2403.02314. Make every set from the
    same skies and noise. Otherwise n mocks differ by sqrt(2 / n) sigma by chance alone.

    Args:
        key: Draws the samples, with the same random numbers for each set.
        posterior: Has `sample`, as the results of `fit_npe` and `fit_nle` do.
        baseline: Compressed data of clean mocks of one cosmology, (row, feature).
        systematics: For each name, those of the contaminated mocks, (row, feature).
        plane: Indices of the parameters of most interest; by default the first two.

    Returns:
        The shift of each set, and under "baseline" the clean posterior, with no shift.
    """
    require("baseline" not in systematics, "systematics must not hold a set named 'baseline'")
    clean = mean_data("baseline", baseline)
    means = {
        name: mean_data(f"systematics[{name!r}]", x, len(clean)) for name, x in systematics.items()
    }
    drawn = {name: draw(key, posterior, x) for name, x in ({"baseline": clean} | means).items()}
    return {name: _shift(samples, drawn["baseline"], plane) for name, samples in drawn.items()}


def count_members(posterior: Any) -> int:
    """The size of an ensemble; 1 for any other posterior."""
    return len(posterior.weights) if hasattr(posterior, "member") else 1


def as_plane(plane: Sequence[int] | None, dimensions: int) -> list[int]:
    """The indices of the parameters of most interest."""
    return as_subset("plane", range(min(2, dimensions)) if plane is None else plane, dimensions)


def draw(key: Array, posterior: Any, x: np.ndarray) -> np.ndarray:
    """Samples for one observation, always of one shape, so that they compile once."""
    return pooled(posterior.sample(key, x, SAMPLES))


def mean_data(name: str, x: Values, features: int | None = None) -> np.ndarray:
    """The mean row of a set of mocks."""
    table = finite_table(name, x)
    require(
        features in (None, table.shape[1]),
        f"{name} must have shape (row, {features}), not {np.shape(x)}",
    )
    return table.mean(axis=0, dtype=float)


def _shift(samples: np.ndarray, reference: np.ndarray, plane: Sequence[int] | None) -> Shift:
    keep, sigma = as_plane(plane, samples.shape[1]), reference.std(axis=0)
    each = (samples.mean(axis=0) - reference.mean(axis=0)) / sigma
    correlation = np.atleast_2d(np.corrcoef(reference[:, keep].T))
    length = np.sqrt(each[keep] @ np.linalg.solve(correlation, each[keep]))
    return Shift(each, float(length), samples.std(axis=0) / sigma, samples)
