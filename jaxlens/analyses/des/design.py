"""The parameters of a set of mocks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxlens.analyses.des.mocks import FIDUCIAL
from jaxlens.analyses.suite import Suite
from jaxlens.inference import quasi_random_design
from jaxlens.networks.data import host_rng
from jaxlens.survey import des_y3_priors


class Design(NamedTuple):
    """Parameters by name: `(sky,)`, or `(sky, draw, footprint)` for those of a mock.

    Skies of N-body runs also have the index of each one's run, and the number of its cosmology.
    """

    skies: dict[str, np.ndarray]
    mocks: dict[str, np.ndarray]
    runs: np.ndarray | None = None
    labels: np.ndarray | None = None

    @classmethod
    def draw(
        cls,
        key: Array,
        skies: int,
        draws: int = 1,
        footprints: int = 4,
        priors: Mapping[str, Any] | None = None,
    ) -> "Design":
        """Spread the parameters evenly over the priors: by default, those of the paper."""
        (shared, own), keys = _split(priors), jax.random.split(key, 3)
        rows = _spread(keys[1], own, skies * draws * footprints)
        # Two such sequences are correlated row by row, until one is shuffled.
        columns = host_rng(keys[2]).permutation(rows).T.reshape(-1, skies, draws, footprints)
        shared_columns = _spread(keys[0], shared, skies).T
        return cls(
            dict(zip(shared, shared_columns, strict=True)), dict(zip(own, columns, strict=True))
        )

    @classmethod
    def fiducial(
        cls, skies: int, footprints: int = 4, priors: Mapping[str, Any] | None = None
    ) -> "Design":
        """The same parameters for every mock: `FIDUCIAL` if the priors allow, or their means."""

        def value(name: str, prior: Any) -> float:
            if name in FIDUCIAL and not isinstance(prior, float) and prior.support(FIDUCIAL[name]):
                return FIDUCIAL[name]
            return prior if isinstance(prior, float) else float(prior.mean)

        shapes = (skies,), (skies, 1, footprints)
        shared, own = (
            {name: np.full(shape, value(name, prior), np.float32) for name, prior in part.items()}
            for part, shape in zip(_split(priors), shapes, strict=True)
        )
        return cls(shared, own)

    @property
    def shape(self) -> tuple[int, ...]:
        """`(sky, draw, footprint)`."""
        return self.mocks["A_IA"].shape

    @property
    def groups(self) -> np.ndarray:
        """The cosmology behind each mock."""
        return self._sky if self.labels is None else self.labels[self._sky]

    @property
    def _sky(self) -> np.ndarray:
        return np.indices(self.shape)[0].ravel()

    def of_runs(self, suite: Suite, runs: np.ndarray) -> "Design":
        """The same, with the cosmology of one run for each sky."""
        own = {name: suite[name][runs] for name in ("Omega_m", "S8", "w0", "n_s", "h")}
        own["Omega_b_h2"] = suite["Omega_b"][runs] * own["h"] ** 2
        return Design(self.skies | own, self.mocks, runs, suite.labels[runs])

    def replace(self, **values: Any) -> "Design":
        """The same, with one value of some parameters for every sky."""
        own = {name: np.full(self.shape[0], x, np.float32) for name, x in values.items()}
        return self._replace(skies=self.skies | own)

    def row(self, sky: Any, draw: int = 0) -> dict[str, Any]:
        """The parameters of one draw on one sky."""
        return {name: x[sky] for name, x in self.skies.items()} | {
            name: x[sky, draw] for name, x in self.mocks.items()
        }

    def table(self, names: tuple[str, ...]) -> np.ndarray:
        """`(mock, name)`."""
        columns = {name: x[self._sky] for name, x in self.skies.items()} | self.mocks
        return np.column_stack([columns[name].ravel() for name in names])


def _split(priors: Mapping[str, Any] | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The priors of a sky, and of what is drawn anew for every mock."""
    priors = {**(priors or des_y3_priors()), "source_bias": 1.0}
    own = {name: p for name, p in priors.items() if name.startswith(("A_IA", "m_"))}
    return {name: p for name, p in priors.items() if name not in own}, own


def _spread(key: Array, priors: dict[str, Any], count: int) -> np.ndarray:
    varied = [prior for prior in priors.values() if not isinstance(prior, float)]
    drawn = iter(quasi_random_design(key, varied, count).T)
    columns = [np.full(count, p) if isinstance(p, float) else next(drawn) for p in priors.values()]
    return np.column_stack(columns).astype(np.float32)
