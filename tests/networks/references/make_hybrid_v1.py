"""How the stored hybrid compressor was made. It stands for users' own: never write it again."""

from pathlib import Path

import jax
import numpy as np

from jaxlens.networks import fit_hybrid_compressor

if __name__ == "__main__":
    folder, rng = Path(__file__).parent, np.random.default_rng(0)
    theta = rng.uniform(1, 2, (200, 1))
    kappa = rng.gamma(theta[..., None, None, None] ** 3, size=(200, 2, 2, 6, 9))
    maps = np.complex64((1 + 0.5j) * kappa * (rng.random((2, 1, 6, 9)) < 0.8))
    fixed = np.float32(theta + rng.normal(size=(200, 2)))
    sizes = {"octaves": 2, "units": 7, "width": 4, "summaries": 2}
    compressor, _ = fit_hybrid_compressor(jax.random.key(0), theta, (maps, fixed), **sizes)
    compressor.save(folder / "hybrid_v1.npz")
    sample = {"maps": maps[:3], "fixed": fixed[:3]}
    np.savez(folder / "hybrid_v1_output", **sample, summaries=compressor(**sample))
