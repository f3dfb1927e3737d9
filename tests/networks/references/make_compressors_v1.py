"""How the stored compressors were made. They stand for users' own: never write them again."""

from pathlib import Path

import jax
import numpy as np

from jaxlens.networks import fit_cnn_compressor, fit_mlp_compressor

if __name__ == "__main__":
    folder, rng, key = Path(__file__).parent, np.random.default_rng(0), jax.random.key(0)
    theta = rng.uniform(1, 2, (80, 2))
    x = np.float32(theta @ rng.normal(size=(2, 5)) + 0.1 * rng.normal(size=(80, 5)))
    faces = rng.normal(size=(80, 2, 3, 7, 10)) * theta[:, [0, 1, 0]][:, None, :, None, None]
    faces = np.float16(faces * (rng.random((2, 1, 7, 10)) < 0.7))
    options = {"members": 2, "width": 4, "max_epochs": 5, "learning_rate": 0.02}
    mlp = fit_mlp_compressor(key, theta, x, **options)
    layers = {"modes": 2, "levels": 2, "kernel": 4, "filters": 4, "shared_trunk": True}
    cnn = fit_cnn_compressor(key, theta, faces, [3, 1], **layers, **options)
    for name, compressor, rows in (("mlp", mlp, x[:3]), ("cnn", cnn, faces[:3])):
        compressor.save(folder / f"{name}_compressor_v1.npz")
        np.savez(folder / f"{name}_compressor_v1_output", x=rows, summaries=compressor(rows))
