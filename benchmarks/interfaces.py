"""Every public kernel under `jit`, against itself called eagerly, under `vmap` and under `grad`.

`python -m benchmarks.interfaces [NAME ...]` times the cases whose titles hold one of the names.
"all" adds those that compile slowly. Differences are between the ways of calling.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import harness
from benchmarks.cases.case import gradient_of
from benchmarks.cases.catalogue import LEARNING, PHYSICS, by_title
from benchmarks.cases.inputs import Inputs
from benchmarks.harness import Rival, Row

BATCH = 3
EAGER, MAPPED, FORWARD = "our eager call", "our vmap, per item", "our forward pass"


def difference(actual, expected):
    """The worst `peak_error` of two trees' leaves. A batch is held against one item."""
    pairs = zip(*map(jax.tree.leaves, jax.device_get((actual, expected))), strict=True)
    errors = [np.max(abs(1.0 * a - b)) / (np.max(abs(1.0 * b)) or 1) for a, b in pairs]
    return float(np.max(errors))


def stacked(leaf):
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jnp.stack([leaf] * BATCH)
    return jax.device_put(np.stack([leaf] * BATCH))


def measure(title, case, inputs):
    function, varied, data = case.bind(inputs)
    resident = jax.device_put((varied, data))
    batch = jax.tree.map(stacked, varied), resident[1]
    jitted, mapped = jax.jit(function), jax.jit(jax.vmap(function, (0, None)))
    differentiated = jax.jit(lambda *arguments: gradient_of(function)(*arguments)[0])
    calls = {
        "jit": lambda: jitted(*resident),
        EAGER: lambda: function(varied, data),
        MAPPED: lambda: mapped(*batch),
    }
    if case.gradient:
        calls["grad"] = lambda: differentiated(*resident)
    first = {name: harness.timed(call) for name, call in calls.items()}
    peak = {name: harness.peak_mb(calls[name]) for name in calls.keys() & {"jit", "grad"}}
    seconds = harness.take_turns(calls, rounds=21, budget_s=0.3)
    seconds[MAPPED] /= BATCH

    def report(title, name, rivals, targets):
        harness.report(Row(title, seconds[name], first[name][1], None, peak[name], rivals, targets))

    errors = {name: difference(first[name][0], first["jit"][0]) for name in (EAGER, MAPPED)}
    report(title, "jit", {name: Rival(seconds[name], errors[name]) for name in errors}, {})
    if case.gradient:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(first["grad"][0])):
            raise FloatingPointError(f"the gradient of {title} is not finite")
        rivals = {FORWARD: Rival(seconds["jit"])}
        report(f"Gradient of {title}", "grad", rivals, {"our forward": 1 / 3})


def main(*names):
    inputs = Inputs()
    for title, case in (by_title(PHYSICS) | by_title(LEARNING)).items():
        if any(name == "all" or name in title for name in names) if names else case.routine:
            measure(title, case, inputs)


if __name__ == "__main__":
    main(*sys.argv[1:])
