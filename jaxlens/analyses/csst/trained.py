"""The trained analysis, applied to a catalogue."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens import io
from jaxlens.analyses.csst.analysis import SAMPLES
from jaxlens.analyses.csst.observer import FIXED, LEARNT, Observer
from jaxlens.analyses.csst.sizes import CROP_ARCMIN
from jaxlens.analyses.s8 import to_s8
from jaxlens.analyses.trained import Trained
from jaxlens.geometry import Patch
from jaxlens.inference import NeuralPosterior
from jaxlens.networks import HybridCompressor, ShearTransformer
from jaxlens.summaries import shear_correlation
from jaxlens.survey import Survey


class TrainedCsst(Trained):
    """The folder of `run_csst`, if its configuration had a catalogue."""

    def __init__(self, folder: str | Path) -> None:
        super().__init__(folder)
        arrays, self.keys = self.arrays, self.settings["config"]["survey"]
        self.share, self.seen = arrays["seen"], jnp.asarray(arrays["seen"])
        pixels = self.share.shape[-1]
        survey = Survey(self.nz, arrays["density"], arrays["sigma_e"], arrays["bins"].item())
        self.geometry = Patch((pixels, pixels), CROP_ARCMIN / pixels)
        observer = Observer(self.geometry, survey, True)
        self.observer = eqx.tree_at(lambda x: x.modes.weights, observer, arrays["modes"])

    def read(self, files: Sequence[str | Path]) -> io.CatalogueMaps:
        """A catalogue on the four blocks of the analysis."""
        place = {"patch": self.geometry, "centres_deg": self.keys["centres_deg"]}
        return io.read_catalogue(files, self.layout, **place)

    def prepare(self, maps: io.CatalogueMaps) -> Array:
        """The shear as it is measured: masked, and without its mean."""
        return self.observer.masked(jnp.asarray(maps.gamma), self.seen)

    @functools.cached_property
    def networks(self) -> tuple[ShearTransformer, HybridCompressor]:
        """The two that were trained."""
        transformer = ShearTransformer.load(self.folder / "transformer.npz")
        return transformer, HybridCompressor.load(self.folder / "hybrid.npz")

    def summarise(self, gamma: Any) -> dict[str, Any]:
        """The five summaries of maps `(block, slice, ny, nx)`."""
        observation = jax.jit(Observer.__call__)(self.observer, gamma, self.seen)
        x = observation.summarise(*self.networks)
        return {name: np.asarray(x[name]) for name in FIXED + LEARNT}

    def sample(self, key: Array, name: str, x: np.ndarray) -> dict[str, np.ndarray]:
        """Samples of Omega_m and S8."""
        posterior = NeuralPosterior.load(self.folder / f"posterior_{name}.npz")
        return {"": np.asarray(to_s8(posterior.sample(key, x, SAMPLES)))}

    def export(self, folder: Path, maps: io.CatalogueMaps) -> None:
        """Write `xi.sacc`: the correlations of the unsmoothed slices, pooled over the blocks."""
        plan = self.observer.summaries.correlations
        xi = shear_correlation(self.prepare(maps), plan, self.seen[:, None]).pool()
        io.write_sacc(folder / "xi.sacc", xi, plan, self.nz)
