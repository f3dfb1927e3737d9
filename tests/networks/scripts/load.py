"""A user's script: it applies saved compressors on the second of two devices."""

import json
import sys

import jax
import numpy as np

import jaxlens as jl

jax.config.update("jax_num_cpu_devices", 2)
results = []
with jax.default_device(jax.devices()[1]):
    for path, example in zip(sys.argv[1::2], map(np.load, sys.argv[2::2]), strict=True):
        kind = jl.storage.describe(path)["kind"]
        if kind == "compressor":
            summaries = jl.Compressor.load(path)(example["x"])
        elif kind == "hybrid-compressor":
            summaries = jl.HybridCompressor.load(path)(example["maps"], example["fixed"])
        else:
            summaries = jl.ShearTransformer.load(path)(example["maps"]).features
        assert summaries.devices() == {jax.devices()[1]}
        results.append(summaries.tolist())
print(json.dumps(results))
