"""Print densities and samples of a stored posterior, from the second of two devices."""

import json
import sys

import jax
import numpy as np

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_default_device", jax.devices("cpu")[1])


def refuse_pickles(event, arguments):
    if event == "pickle.find_class":
        raise RuntimeError(f"unpickled {arguments}")


if __name__ == "__main__":
    import jaxlens as jl

    sys.addaudithook(refuse_pickles)
    results = []
    for kind, path, points, observed in json.loads(sys.argv[1]):
        posterior, x = getattr(jl, kind).load(path), np.float32(observed)
        density = posterior.log_prob(np.float32(points), x)
        samples = posterior.sample(jax.random.key(0), x, 4)
        results.append([density.device.id, density.tolist(), samples.tolist()])
    print(json.dumps(results))
