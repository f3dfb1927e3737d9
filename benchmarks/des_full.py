"""One mock and one training step of `jaxlens run des --size full`: seconds and peak memory."""

import resource
import time

import jax
import numpy as np

import jaxlens as jl
from jaxlens.analyses import des
from jaxlens.analyses.des.design import Design


def step(title, call):
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{title}: {time.perf_counter() - start:.1f} s, peak so far {peak:.1f} GB", flush=True)
    return result


def main():
    size, key = des.SIZES["full"], jax.random.key(0)
    mocks, design = step("plan", lambda: des.Mocks(size)), Design.draw(key, 4)
    firsts = []
    for row, sky_key in enumerate(jax.random.split(key, 4)):
        p, note = design.row(row), "" if row else ", compiling"
        sky = step(f"sky{note}", lambda k=sky_key, p=p: mocks.sky(k, p))
        mock = step(f"four footprints{note}", lambda k=sky_key, p=p, s=sky: mocks.observe(k, s, p))
        firsts.append(mock[:1])
    gamma = np.concatenate(firsts)
    summaries = step(
        "plans of the summaries", lambda: des.Summaries.fit(key, mocks, size, gamma[:1])
    )
    x = step("summaries of four mocks", lambda: jax.device_get(summaries(gamma)))
    print({name: values.shape[1:] for name, values in x.items()})

    options = {"validation_rows": np.arange(4) == 3, "max_epochs": 1}
    theta = design.table(("Omega_m", "S8", "w0", "A_IA"))[::4]
    fraction = summaries.faces.sky_fraction
    for name, fit, data, given in (
        ("peaks", jl.fit_mlp_compressor, [x["peaks"]], size.mlp),
        ("maps", jl.fit_cnn_compressor, [x["cnn"], fraction], size.cnn),
    ):
        trained = step(
            f"a step of the compressors of {name}, compiling",
            lambda f=fit, d=data, g=given: f(key, theta, *d, **g | options),
        )
        losses = trained.history.train_loss
        print(f"  {len(losses)} networks, mean loss {losses.mean():.3g}")


if __name__ == "__main__":
    main()
