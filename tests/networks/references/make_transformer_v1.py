"""How the stored network was made. Its files stand for users' own: never write them again."""

from pathlib import Path

import jax
import numpy as np

import jaxlens as jl


def loss(network, batch, key, context):
    return jl.transformer_loss(network, *batch)


if __name__ == "__main__":
    folder, rng = Path(__file__).parent, np.random.default_rng(0)
    maps, theta = rng.standard_normal((64, 2, 3, 2, 8, 8), np.float32), rng.random((64, 2))
    sizes = {"slices": 3, "modes": 2, "scales": 3, "hidden": 4, "width": 8, "heads": 2, "depth": 1}
    network = jl.initialise(jax.random.key(0), jl.ShearTransformer, features=6, **sizes)
    network.adapt(maps, theta)
    rows = (maps, theta)
    jl.train(jax.random.key(1), network, loss, rows, rows, max_epochs=20, learning_rate=0.02)
    network.save(folder / "transformer_v1.npz")
    np.savez(folder / "transformer_v1_output", maps=maps[:2], features=network(maps[:2]).features)
