"""How large the analysis is."""

import dataclasses

from jaxlens._arrays import require, whole_number
from jaxlens.analyses.checks import require_count

#: The blocks of a sample, and the side of each.
BLOCKS, CROP_ARCMIN = 4, 384.0


@dataclasses.dataclass(frozen=True)
class Size:
    """The sizes of the mocks, of their sets and of the training.

    Each N-body run gives 27 mocks for each of as many draws, from 1 to 8, as come nearest to a
    set's size. Their maps are always kept.

    Attributes:
        crop_pixels: Pixels along the 6.4 degree side of an observed block.
        field_pixels: Pixels along the periodic field whose quarters the blocks are
            cropped from: an even number, at least twice `crop_pixels`.
        shells: Lognormal shells along the line of sight.
        subsets: Redshift slices in each of the four photo-z bins.
        training: Cosmologies that train the Transformer.
        validation: Those that set its learning rate and choose its weights.
        hybrid: Further ones that train the hybrid compressor.
        flow: Further ones that train the posteriors.
        test: Further ones that nothing is trained on.
        epochs: The most passes of the Transformer over its cosmologies.
        hybrid_epochs: Those of the hybrid compressor, each with new noise and masks.
        batch: Mocks in each step.
        keep_maps: Whether the Transformer's mocks are made once and kept, or anew in every step.
        multiplane: Whether rays are traced through the shells, in place of the Born approximation.
    """

    crop_pixels: int
    field_pixels: int
    shells: int
    subsets: int
    training: int
    validation: int
    hybrid: int
    flow: int
    test: int
    epochs: int
    hybrid_epochs: int
    batch: int
    keep_maps: bool
    multiplane: bool = False

    def __post_init__(self) -> None:
        whole_number("size.shells", self.shells, 2, 256)
        pixels = self.crop_pixels
        require(
            pixels in range(16, 257, 8),
            f"size.crop_pixels must be a multiple of 8 from 16 to 256, not {pixels}",
        )
        require(
            self.field_pixels % 2 == 0 and self.field_pixels >= 2 * pixels,
            f"size.field_pixels must be even and at least {2 * pixels}, not {self.field_pixels}",
        )
        for name in ("training", "hybrid", "flow", "test"):
            require_count(name, getattr(self, name))


#: "quick" suits two CPU cores. "full" has the paper's shapes, and needs a GPU.
SIZES = {
    "quick": Size(
        crop_pixels=32,
        field_pixels=96,
        shells=8,
        subsets=4,
        training=4800,
        validation=320,
        hybrid=6144,
        flow=6144,
        test=2048,
        epochs=4,
        hybrid_epochs=2,
        batch=16,
        keep_maps=True,
    ),
    "full": Size(
        crop_pixels=64,
        field_pixels=256,
        shells=24,
        subsets=8,
        training=16384,
        validation=2048,
        hybrid=65536,
        flow=32768,
        test=4096,
        epochs=30,
        hybrid_epochs=12,
        batch=64,
        keep_maps=False,
    ),
}
