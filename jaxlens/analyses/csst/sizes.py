"""How large the analysis is."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Size:
    """The sizes of the mocks, of their sets and of the training.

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
