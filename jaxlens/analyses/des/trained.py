"""The trained analysis, applied to a catalogue."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlens import io
from jaxlens.analyses.des.posteriors import ALIGNMENT_NAMES, DRAWS, combine, select
from jaxlens.analyses.des.sets import PARTS, compress
from jaxlens.analyses.des.sizes import SIZES
from jaxlens.analyses.des.summaries import Summaries
from jaxlens.analyses.trained import Trained
from jaxlens.geometry import Sphere
from jaxlens.inference import LikelihoodPosterior
from jaxlens.networks import Compressor
from jaxlens.summaries import PseudoClPlan, pseudo_cl


class TrainedDes(Trained):
    """The folder of `run_des`, if its configuration had a catalogue."""

    def __init__(self, folder: str | Path) -> None:
        super().__init__(folder)
        self.share = self.arrays["share"]
        nside = math.isqrt(self.share.size // 12)
        self.geometry = Sphere(nside, int(self.arrays["band_limit"]))
        self.summaries = Summaries(self.geometry, self.size(SIZES["quick"]), self.arrays, True)
        self.compressors = {n: Compressor.load(self.folder / f"compressor_{n}.npz") for n in PARTS}

    def read(self, files: Sequence[str | Path]) -> io.CatalogueMaps:
        """A catalogue in the HEALPix pixels of the analysis."""
        return io.read_catalogue(files, self.layout, nside=self.geometry.nside)

    def prepare(self, maps: io.CatalogueMaps) -> Array:
        """The shear as it is measured: masked, and without its mean."""
        return self.summaries.prepare(jnp.asarray(maps.gamma))

    def summarise(self, gamma: Any) -> dict[str, Any]:
        """The data of each combination, for maps `(bin, npix)`."""
        estimates = compress(self.compressors, self.summaries(jnp.asarray(gamma)[None]))
        return combine({part: x[0] for part, x in estimates.items()})

    def sample(self, key: Array, name: str, x: np.ndarray) -> dict[str, np.ndarray]:
        """Checked NUTS samples of the cosmology, and under "A_IA" those of the alignments."""
        names = tuple(self.results["parameters"])

        def draw(stem: str, wanted: tuple[str, ...]) -> np.ndarray:
            posterior = LikelihoodPosterior.load(self.folder / f"{stem}_{name}.npz")
            return posterior.nuts(key, select(x, (*names, "A_IA"), wanted), 4 * DRAWS).pooled

        return {"": draw("likelihood", names), "A_IA": draw("alignments", ALIGNMENT_NAMES)[:, 2:]}

    def export(self, folder: Path, maps: io.CatalogueMaps) -> None:
        """Write `shear.fits`, and `spectra.sacc`, without the noise and the pixel window."""
        share, gamma = self.share, self.prepare(maps)
        io.write_map(folder / "shear.fits", gamma, spin=2, mask=share, partial=True)
        edges = self.summaries.spectra.bands.ell_edges
        plan = PseudoClPlan(self.geometry, share, edges, pixel_window=True)
        spectra = pseudo_cl(gamma, plan, 0, noise_variance=maps.variance)
        io.write_sacc(folder / "spectra.sacc", spectra, plan, self.nz)
