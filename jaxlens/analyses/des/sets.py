"""Sets of mocks, of lognormal skies or of N-body runs, and the compressors that they train."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from jaxlens.analyses.des.config import NAMES
from jaxlens.analyses.des.design import Design
from jaxlens.analyses.des.mocks import Mocks, Parameters
from jaxlens.analyses.des.sizes import Size
from jaxlens.analyses.des.summaries import Summaries
from jaxlens.analyses.job import Job
from jaxlens.analyses.suite import Suite
from jaxlens.cosmology import PowerTable
from jaxlens.networks import Compressor, fit_cnn_compressor, fit_mlp_compressor
from jaxlens.production import MockSet, draw_mocks

#: The summaries that are compressed.
PARTS = ("cl", "cnn", "moments", "peaks")


class Skies:
    """Where the mocks come from.

    Attributes:
        names: The cosmological parameters that are inferred.
        targets: Those that each compressor estimates.
    """

    def __init__(
        self, mocks: Mocks, size: Size, priors: Mapping[str, Any], suite: Suite | None = None
    ) -> None:
        self.mocks, self.size, self.priors, self.suite = mocks, size, priors, suite
        self.names = tuple(name for name in NAMES if not isinstance(priors[name], float))
        self.targets = (*self.names, "A_IA")

    def design(self, key: Array, part: str, skies: int, draws: int = 1) -> Design:
        """Parameters from the priors, or else the runs of one of the suite's parts."""
        suite, rest = self.suite, (self.mocks.footprints, self.priors)
        if suite is None:
            return Design.draw(key, skies, draws, *rest)
        runs, draws = suite.parts[part], max(draws, suite.draws(part, skies * draws))
        return Design.draw(key, len(runs), draws, *rest).of_runs(suite, runs)

    def fiducial(self, skies: int) -> Design:
        """`Design.fiducial`, or else the held-out run that is nearest to it, again and again."""
        design = Design.fiducial(skies, self.mocks.footprints, self.priors)
        if self.suite is None:
            return design
        run = self.suite.nearest({name: float(design.skies[name][0]) for name in self.names})
        return design.of_runs(self.suite, np.full(skies, run))

    def simulation(
        self,
        design: Design,
        then: Sequence[Callable] = (),
        power: PowerTable | None = None,
        variant: str | None = None,
    ) -> dict[str, Any]:
        """The arguments of `draw_mocks` that pass each `(draw, footprint, bin, npix)` to `then`."""
        mocks, rows = self.mocks, {"parameters": design.skies | design.mocks}
        if self.suite is None or design.runs is None:
            # The model is a stage of its own, so that another `power` changes no other program.
            stages = {"simulate": Partial(_model, mocks, power), "threads": self.size.threads}
            return rows | stages | {"then": [Partial(_draw_model, mocks), *then]}
        z_edges = mocks.z_edges[: mocks.near + 1]
        reading = self.suite.reading(design.runs, mocks.sphere.nside, z_edges, variant)
        return rows | reading | {"simulate": Partial(_draw_run, mocks), "then": then}

    def draw(self, key: Array, design: Design) -> np.ndarray:
        """The maps of a few mocks, in memory, in the rows of `design.table`."""
        maps = draw_mocks(key, **self.simulation(design))
        return maps.reshape(-1, *maps.shape[3:])

    def produce(self, job: Job, name: str, key: Array, design: Design, **options: Any) -> MockSet:
        """A set in the folder of a job. The options are those of `simulation`."""
        suite, runs = self.suite, design.runs
        origins = None if suite is None or runs is None else suite.origins(runs)
        return job.mocks(name, key, origins, **self.simulation(design, **options))


def _model(mocks: Mocks, power: PowerTable | None, key: Array, row: Parameters) -> tuple[Any, ...]:
    return key, row, mocks.model(row, power)


def _draw_model(mocks: Mocks, inputs: tuple[Any, ...]) -> Array:
    return _draw(mocks, mocks.sky, *inputs)


def _draw_run(mocks: Mocks, key: Array, row: Parameters, delta: Array) -> Array:
    return _draw(mocks, mocks.sky_of_run, key, row, delta)


def _draw(mocks: Mocks, trace: Callable, key: Array, row: Parameters, matter: Any) -> Array:
    own = {name: x for name, x in row.items() if x.ndim}
    keys = jax.random.split(key, 1 + len(own["A_IA"]))
    sky = trace(keys[0], row, matter)
    return jax.lax.map(lambda x: mocks.observe(x[0], sky, {**row, **x[1]}), (keys[1:], own))


def measure(summaries: Summaries, gamma: Array) -> dict[str, Array]:
    """The summaries `(mock, ...)` of one sky's draws, which take turns to save memory."""
    measured = jax.lax.map(lambda maps: summaries(maps), gamma)
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), measured)


def compress(compressors: Mapping[str, Compressor], x: Mapping[str, Array]) -> dict[str, Array]:
    """Each compressor's estimates of the targets."""
    return {name: compressor(x[name]) for name, compressor in compressors.items()}


def fit_compressor(
    key: Array,
    name: str,
    theta: np.ndarray,
    groups: np.ndarray,
    x: Any,
    sky_fraction: Array,
    size: Size,
    **training: Any,
) -> Compressor:
    """Fit a compressor to one of the `PARTS`. One key serves them all."""
    key = jax.random.split(key, len(PARTS))[PARTS.index(name)]
    if name != "cnn":
        return fit_mlp_compressor(key, theta, x, groups, **training | size.mlp)
    options = training | size.cnn
    if options.get("modes"):
        options["modes"] = min(options["modes"], x.shape[2])
    return fit_cnn_compressor(key, theta, x, sky_fraction, groups, **options)
