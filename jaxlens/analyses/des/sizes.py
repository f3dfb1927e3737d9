"""How large the analysis is."""

import dataclasses
from typing import Any

from jaxlens._arrays import require, whole_number
from jaxlens.analyses.checks import require_count, require_options
from jaxlens.inference import fit_nle
from jaxlens.networks import fit_cnn_compressor, fit_mlp_compressor
from jaxlens.summaries import DES_RADII_ARCMIN


@dataclasses.dataclass(frozen=True)
class Size:
    """The sizes of the mocks, of their sets and of the networks.

    Every sky has its own cosmology, and gives a mock for each footprint in each draw of the
    noise. N-body runs get as many draws, up to 8, as make up for any shortage of skies.

    Attributes:
        nside: The resolution, a power of two. The band limit is twice this.
        shells: Lognormal shells along the line of sight.
        bands: Bands of each spectrum.
        radii_arcmin: The top-hats of the peak counts.
        peak_bins: Bins in each histogram of peaks.
        compressor_skies: Skies that train the compressors.
        compressor_draws: Draws of noise, alignments and shear bias on each of them.
        likelihood_skies: Further skies, which train the likelihoods.
        likelihood_draws: Draws on each of them.
        test_skies: Further skies, which nothing is trained on.
        fiducial_skies: Skies of one cosmology, for the tests of systematic errors.
        mlp: Options of `fit_mlp_compressor`.
        cnn: Options of `fit_cnn_compressor`.
        nle: Options of `fit_nle`.
        threads: Skies in the making at a time.
        moment_scales: The standard deviations of the moments' Gaussians, in pixels.
        multiplane: Whether rays are traced through the shells, in place of the Born approximation.
    """

    nside: int
    shells: int
    bands: int
    radii_arcmin: tuple[float, ...]
    peak_bins: int
    compressor_skies: int
    compressor_draws: int
    likelihood_skies: int
    likelihood_draws: int
    test_skies: int
    fiducial_skies: int
    mlp: dict[str, Any]
    cnn: dict[str, Any]
    nle: dict[str, Any]
    threads: int
    moment_scales: tuple[float, ...] = (0.0, 1.0, 2.0)
    multiplane: bool = False

    def __post_init__(self) -> None:
        whole_number("size.shells", self.shells, 2, 256)
        require(
            self.nside in [2**power for power in range(4, 12)],
            f"size.nside must be a power of two from 16 to 2048, not {self.nside}",
        )
        for name in ("compressor_skies", "likelihood_skies", "test_skies"):
            require_count(name, getattr(self, name))
        fits: dict[str, Any] = {
            "mlp": fit_mlp_compressor,
            "cnn": fit_cnn_compressor,
            "nle": fit_nle,
        }
        for name, fit in fits.items():
            require_options(name, getattr(self, name), fit)


#: "quick" suits two CPU cores. "full" has the paper's shapes, and needs a GPU.
SIZES = {
    "quick": Size(
        nside=64,
        shells=12,
        bands=8,
        radii_arcmin=DES_RADII_ARCMIN[4::3],
        peak_bins=8,
        compressor_skies=1024,
        compressor_draws=1,
        likelihood_skies=1024,
        likelihood_draws=1,
        test_skies=256,
        fiducial_skies=16,
        mlp={},
        cnn={"members": 2, "shared_trunk": True, "modes": 3, "max_epochs": 3},
        nle={},
        threads=2,
    ),
    "full": Size(
        nside=512,
        shells=32,
        bands=28,
        radii_arcmin=DES_RADII_ARCMIN,
        peak_bins=14,
        compressor_skies=791,
        compressor_draws=3,
        likelihood_skies=791,
        likelihood_draws=1,
        test_skies=256,
        fiducial_skies=100,
        mlp={
            "width": 256,
            "depth": 10,
            "all_features": True,
            "noise": 1e-3,
            "learning_rate": 1e-4,
            "max_epochs": 200,
        },
        cnn={"modes": 8, "noise": 1e-3, "max_epochs": 200},
        nle={},
        threads=1,
        moment_scales=(0.0, 1.0, 2.0, 4.0, 8.0, 16.0),
    ),
}
