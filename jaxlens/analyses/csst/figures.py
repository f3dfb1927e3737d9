"""The figures of the analysis."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxlens import plot
from jaxlens.analyses.csst.mocks import Mocks
from jaxlens.analyses.job import Folder
from jaxlens.inference import Calibration, gaussian_pit
from jaxlens.summaries import reduce_redshift


@jax.jit
def _stages(key: Array, mocks: Mocks, gamma: Array) -> tuple[list[Array], Array]:
    noisy, mask = mocks.noisy(key, gamma)
    denoise = partial(mocks.observer.denoise, mask=mask)
    stages = [
        reduce_redshift(noisy, mocks.crop, mocks.observer.reduction),
        denoise(noisy, n_components=None),
        denoise(noisy),
        denoise(gamma, n_components=None),
    ]
    return [stage[0].real for stage in stages], mask[0]


def save_maps(out: Folder, key: Array, mocks: Mocks, gamma: Any) -> None:
    """Draw one block of the observation that `key` makes of `gamma`, at each step of denoising."""
    stages, mask = jax.device_get(_stages(key, mocks, gamma))
    mean_z = np.asarray(mocks.survey.nz.mean_z).reshape(len(stages[0]), -1).mean(1)
    slices = np.array([1, len(mean_z) // 2, len(mean_z) - 1])
    titles = ["observed", "smoothed", "smoothed, then PCA", "smoothed, with no noise"]
    columns = {t: np.where(mask, x[slices], np.nan) for t, x in zip(titles, stages, strict=True)}
    rows = [f"mean z = {z:.2f}" for z in mean_z[slices]]
    out.figure("maps", plot.maps(columns, rows, mocks.crop, r"$\gamma_1$"))


def save_validation(
    out: Folder, names: list[str], truth: Any, head: Any, held_out: Mapping[str, Calibration]
) -> None:
    """Draw the held-out estimates and PITs of the Gaussian head beside those of each posterior."""
    means = {"Gaussian head": head["mean"]} | {f"NPE, {s}": c.mean for s, c in held_out.items()}
    out.figure("predictions", plot.predictions(truth, means, names))
    pits: dict[str, Any] = {"Gaussian head": gaussian_pit(truth, head["mean"], head["sigma"])}
    pits |= {f"NPE, {summary}": c.pit for summary, c in held_out.items()}
    out.figure("pit", plot.pit_histograms(pits, names))
