"""The Transformer's forward pass."""

import jax
import numpy as np

import jaxlens as jl
from benchmarks.harness import compare
from benchmarks.reference import transformer as reference


def rows(shape):
    rng = np.random.default_rng(0)
    maps = rng.standard_normal(shape, np.float32)
    network = jl.initialise(jax.random.key(0), jl.ShearTransformer, slices=shape[2])
    network.adapt(maps, rng.random((100, 2)))
    arrays, config = jl.storage.module_arrays(network), dict(network.config)
    compare(
        f"features of {shape}",
        lambda: network(maps).features,
        {"NumPy": lambda: reference.predict(arrays, config, maps)[0]},
    )


def main():
    rows((16, 2, 16, 4, 64, 64))
    rows((7, 2, 8, 3, 30, 44))


if __name__ == "__main__":
    main()
