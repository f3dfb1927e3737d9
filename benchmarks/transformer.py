"""The Transformer's forward pass, and the gradient of its loss."""

import jax
import numpy as np

import jaxlens as jl
from benchmarks.flows import against_forward
from benchmarks.harness import compare
from benchmarks.reference import transformer as reference


def rows(shape, gradient=False):
    rng = np.random.default_rng(0)
    maps = rng.standard_normal(shape, np.float32)
    network = jl.initialise(jax.random.key(0), jl.ShearTransformer, slices=shape[2])
    network.adapt(maps, rng.random((100, 2)))
    arrays, config = jl.storage.module_arrays(network), dict(network.config)
    size = "{} x {} slices x {} blocks of {}x{}".format(shape[0], *shape[2:])
    compare(
        f"Transformer features, {size}",
        lambda: network(maps).features,
        {"NumPy": lambda: reference.predict(arrays, config, maps)[0]},
        budget_s=1,
    )
    if gradient:
        theta = rng.random((len(maps), 2), np.float32)
        against_forward(f"Transformer gradient, {size}", jl.transformer_loss, network, maps, theta)


def main():
    rows((16, 2, 16, 4, 64, 64), gradient=True)
    rows((7, 2, 8, 3, 30, 44))


if __name__ == "__main__":
    main()
