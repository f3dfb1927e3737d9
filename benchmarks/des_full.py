"""One mock and one training step of `jaxlens run des --size full`: seconds and peak memory."""

import resource
import time

import jax
import numpy as np

import jaxlens as jl
from jaxlens.analyses import des
from jaxlens.analyses.des.sets import TARGETS, Design


def step(title, call):
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{title}: {time.perf_counter() - start:.1f} s, peak so far {peak:.1f} GB", flush=True)
    return result


def main():
    size, key = des.SIZES["full"], jax.random.key(0)
    mocks, design = step("plan", lambda: des.Mocks(size)), Design.draw(key, 3)
    p = design.row(0)
    sky = step("sky, compiling", lambda: mocks.sky(key, p))
    gamma = step("four footprints, compiling", lambda: mocks.observe(key, sky, p))
    summaries = step("plans of the summaries", lambda: des.Summaries(key, mocks, size, gamma[:1]))
    x = []
    for row, sky_key in enumerate(jax.random.split(key, 3)):
        p = design.row(row)
        sky = step("sky", lambda k=sky_key, p=p: mocks.sky(k, p))
        gamma = step("four footprints", lambda k=sky_key, p=p, s=sky: mocks.observe(k, s, p))
        x.append(step("their summaries", lambda g=gamma: jax.device_get(summaries(g))))
    x = jax.tree.map(lambda *parts: np.concatenate(parts), *x)
    print({name: values.shape[1:] for name, values in x.items()})

    options = {"groups": design.groups, "validation": design.groups == 2, "max_epochs": 1}
    theta, fraction = design.table(TARGETS), summaries.faces.sky_fraction
    for name, fit, data, given in (
        ("peaks", jl.fit_mlp_compressor, [x["peaks"]], size.mlp),
        ("maps", jl.fit_cnn_compressor, [x["cnn"], fraction], size.cnn),
    ):
        trained = step(
            f"an epoch of 8 mocks for the compressors of {name}, compiling",
            lambda f=fit, d=data, g=given: f(key, theta, *d, **g | options),
        )
        losses = trained.history.train_loss
        print(f"  {len(losses)} networks, mean loss {losses.mean():.3g}")


if __name__ == "__main__":
    main()
