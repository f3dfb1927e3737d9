"""Fitting a posterior to each of several summaries of one set of mocks, to compare them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array
from tqdm.auto import tqdm

from jaxlens._arrays import Values, require, whole_number
from jaxlens.inference import Prior, fit_npe
from jaxlens.inference.calibration import finite_table
from jaxlens.inference.design import unlike_prior
from jaxlens.inference.sampling import in_threads
from jaxlens.networks.data import as_row_mask, as_table, number_simulations, split_rows
from jaxlens.validation._inputs import FEWEST_SIMULATIONS, enough_groups
from jaxlens.validation.comparison import Comparison, HeldOut, check_options, check_scoring

_HELD_OUT_SHARE = 0.2


class LearntSummary(eqx.Module):
    """The output of a compressor that was trained on some of the mocks being compared.

    It fits those mocks too well, so `compare_summaries` keeps them from its posterior, along
    with every other row of the same simulations.

    Attributes:
        x: (row, feature), or a list with one such array for each seed. It has either every row,
            or in order only those that are not in `trained_on`.
        trained_on: The indices of the rows that trained the compressor or decided when it
            stopped, or a boolean mask.
    """

    x: Any
    trained_on: Any


def compare_summaries(
    key: Array,
    theta: Values,
    summaries: Mapping[str, Any],
    prior: Any,
    groups: Values | None = None,
    *,
    held_out: Values | None = None,
    seeds: int | np.integer = 3,
    baseline: str | None = None,
    fit: Callable[..., Any] = fit_npe,
    marginal: Sequence[int] | np.ndarray | None = None,
    view: Callable[[Any], Any] | None = None,
    tolerance: float | int | np.floating = 0.03,
    n_samples: int | np.integer = 500,
    progress: bool = False,
    **training: Any,
) -> Comparison:
    """Fit a posterior to each summary of one set of mocks, and score all on the same test rows.

    Summaries are ranked by their mean log posterior density at the true parameters, which
    overconfidence lowers, and never by their figure of merit (FoM), which it raises.

    A FoM has failed unless, for most seeds, both the 68% and the 95% region cover to within
    `tolerance`. A small test set would often miss that by chance, so the limit is never
    below 2.5 standard errors. For 3 points to be the limit takes 1,500 test simulations. With
    fewer, a pass says less, and the table states the limits that were applied.

    Args:
        key: Decides the trainings, the samples and the default test set. Each seed has one key
            for all the summaries, so no summary's scores depend on its place among them.
        theta: The parameters of each mock, (row, parameter).
        summaries: For each name, its data (row, feature), or a list with one such array for
            each seed, as from compressors trained with different seeds. If a compressor was
            trained on any of these mocks, give a `LearntSummary`.
        prior: A NumPyro distribution, or a list of them; see `Prior.from_numpyro`.
        groups: The simulation behind each row. By default, rows with equal `theta` are one.
        held_out: The indices of the test rows, or a boolean mask. They must be 40 or more whole
            simulations that follow the prior. By default they are a random fifth of those that
            trained no compressor, or 40 of them if that is more, but at most half.
        seeds: Trainings of each posterior.
        baseline: The name that gains are over; by default the first.
        fit: Called as `fit(key, theta, x, prior, groups, **training)`: `fit_npe`, `fit_nle`, or a
            `functools.partial` of one. The calls share the cores, in threads.
        marginal: Indices of the parameters to score; by default all. See `calibrate`.
            It cannot be combined with `view`.
        view: Turns a fitted posterior into one over other variables, as
            `jaxlens.analyses.s8.InS8` does. Its result's `convert(theta)` must give those
            variables. `Comparison.rescore` gives a second view of the same fits.
        tolerance: How far a coverage may lie from its level.
        n_samples: Posterior samples for each test row.
        progress: Whether to show a progress bar.
        **training: Options for every fit, such as `checkpoint`, a folder that they all share.
            With `devices`, the fits take turns.
    """
    baseline = check_options(summaries, baseline, tolerance)
    seeds, prior = whole_number("seeds", seeds), Prior.from_numpyro(prior)
    theta = prior.as_parameters(finite_table("theta", theta))
    check_scoring(view, marginal, n_samples, prior.dimensions)
    labels = number_simulations(groups, theta)
    versions = {name: _for_each_seed(name, x, labels, seeds) for name, x in summaries.items()}
    split_key, fit_key, test_key = jax.random.split(key, 3)

    unseen = np.all([usable for runs in versions.values() for _, usable in runs], axis=0)
    test = _test_rows(split_key, held_out, labels, unseen)
    test_labels = enough_groups(labels[test], theta[test])
    suspects = unlike_prior(theta[test], np.full(test.sum(), 1 / test.sum()), prior, test_labels)
    require(
        not suspects and np.isfinite(prior.log_prob(theta[test])).all(),
        "the held-out theta does not follow the prior, so no score would mean anything",
    )
    data = {
        name: [finite_table(f"the held-out part of {name!r}", x[test]) for x, _ in runs]
        for name, runs in versions.items()
    }

    posteriors: dict[str, list[Any]] = {name: [None] * seeds for name in versions}

    def fit_one(job: tuple[str, int]) -> None:
        name, seed = job
        x, usable = versions[name][seed]
        rows, seed_key = usable & ~test, jax.random.fold_in(fit_key, seed)
        require(rows.any(), f"no rows of {name!r} are left to train its posterior")
        posteriors[name][seed] = fit(
            seed_key, theta[rows], x[rows], prior, labels[rows], **training
        )
        bar.update()

    jobs = [(name, seed) for seed in range(seeds) for name in versions]
    with tqdm(total=len(jobs), desc="fitting posteriors", disable=not progress) as bar:
        if (getattr(fit, "keywords", {}) | training).get("devices") is None:
            in_threads(fit_one, jobs)
        else:
            # Every device must meet the fits in the same order.
            for job in jobs:
                fit_one(job)
    tests = HeldOut(np.flatnonzero(test), theta[test], data)
    fitted = Comparison({}, test_labels, baseline, float(tolerance), posteriors, tests)
    return fitted.rescore(test_key, view=view, marginal=marginal, n_samples=int(n_samples))


def _for_each_seed(
    name: str, summary: Any, labels: np.ndarray, seeds: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each seed's table with all its rows, and which of them may be used."""

    def unpack(x: Any, seen: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        if isinstance(x, LearntSummary):
            return unpack(
                x.x, seen | as_row_mask(f"trained_on of {name!r}", x.trained_on, len(seen))
            )
        if isinstance(x, list | tuple) and any(
            isinstance(item, LearntSummary) or np.ndim(item) > 1 for item in x
        ):
            require(len(x) == seeds, f"{name!r} has {len(x)} arrays, but seeds is {seeds}")
            return [version for item in x for version in unpack(item, seen)]
        whole = table = as_table(repr(name), x)
        if len(table) != len(seen):
            require(
                len(table) == np.sum(~seen),
                f"{name!r} has {len(table)} rows, but theta has {len(seen)}, of which "
                f"{seen.sum()} are marked by a LearntSummary as having trained it",
            )
            whole = np.full((len(seen), table.shape[1]), np.nan, table.dtype)
            whole[~seen] = table
        return [(whole, ~np.isin(labels, labels[seen]))]

    versions = unpack(summary, np.zeros(len(labels), bool))
    require(len(versions) in (1, seeds), f"{name!r} must not hold lists of lists of arrays")
    return versions * (seeds // len(versions))


def _test_rows(
    key: Array, held_out: Values | None, labels: np.ndarray, unseen: np.ndarray
) -> np.ndarray:
    """A mask of whole simulations that trained nothing."""
    require(unseen.any(), "every simulation trained a compressor, so none can be held out")
    if held_out is None:
        share = np.clip(FEWEST_SIMULATIONS / len(np.unique(labels[unseen])), _HELD_OUT_SHARE, 0.5)
        held_out = np.flatnonzero(unseen)[split_rows(key, labels[unseen], share)[1]]
    test = as_row_mask("held_out", held_out, len(labels))
    require(test.any(), "held_out has no rows")
    require(
        ~np.isin(labels[~test], labels[test]),
        "held_out splits a simulation, whose other rows would leak into the training",
    )
    require(unseen[test], "held_out has simulations that a LearntSummary was trained on")
    return test
