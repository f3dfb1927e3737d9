"""Run the functions of one mock over many rows, sharded over this process's devices."""

import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import Partial
from jaxtyping import Array
from tqdm.auto import tqdm

from jaxlens._arrays import as_callable_tree, require, whole_number
from jaxlens._device import memory_budget
from jaxlens.inference.sampling import in_threads

_ROWS = PartitionSpec("mocks")
#: The default batch of a device holds at most this many rows, and between stages at most these
#: bytes, or this share of an accelerator's memory.
_BATCH_ROWS, _BATCH_MEMORY = 64, (2**26, 1 / 100)


def as_rows(parameters: Any) -> Any:
    """Native NumPy arrays with equally many rows: one, or several by name."""
    named = isinstance(parameters, Mapping)
    arrays = {
        name: np.asarray(x) for name, x in (parameters if named else {"": parameters}).items()
    }
    shapes = {name: x.shape for name, x in arrays.items()}
    lengths = {shape[:1] for shape in shapes.values()}
    require(
        len(lengths) == 1 and lengths.isdisjoint({(), (0,)}),
        f"parameters must have one row for each mock, but have shapes {shapes}",
    )
    for name, x in arrays.items():
        require(
            x.dtype.kind in "biufc" and np.isfinite(x).all(),
            f"parameters {name} must be finite numbers: keep names and paths in `load`",
        )
        arrays[name] = x.astype(x.dtype.newbyteorder("="), copy=False)
    return arrays if named else arrays[""]


class Pipeline:
    """Makes any rows of a set. The arguments are those of `produce_mocks`."""

    def __init__(
        self,
        key: Array,
        simulate: Callable,
        parameters: Any,
        load: Callable | None,
        then: Sequence[Callable],
        batch_size: int | None,
        devices: Sequence[Any] | None,
    ) -> None:
        local = [d for d in devices or jax.devices() if d.process_index == jax.process_index()]
        require(bool(local), f"devices has none of process {jax.process_index()}")
        self.mesh = Mesh(np.array(local), ("mocks",))
        self.parameters, self.load = parameters, load
        self.count = len(jax.tree.leaves(parameters)[0])
        stages = [Partial(_first, key, _as_pytree(simulate)), *map(_as_pytree, then)]
        # Plans go to each device once, and stay arguments of the compiled programs.
        self.stages = jax.device_put(stages, NamedSharding(self.mesh, PartitionSpec()))
        if batch_size is None:
            batch_size = self._default_batch(len(devices or jax.devices()))
        self.batch_size = whole_number("batch_size", batch_size)

    def batches(self) -> list[range]:
        """The rows of each batch."""
        starts = range(0, self.count, self.batch_size)
        return [range(start, min(start + self.batch_size, self.count)) for start in starts]

    def run(
        self,
        batches: Sequence[range],
        store: Callable[[range, Any], None],
        threads: int,
        progress: bool | str,
    ) -> None:
        """Make a batch on each device at a time, and hand each to `store` on the host."""
        slots, size = threading.Semaphore(whole_number("threads", threads)), self.mesh.size

        def work(first: int) -> None:
            group = batches[first : first + size]
            with slots:
                for rows, made in zip(group, self.make(group), strict=True):
                    store(rows, made)
                    bar.update(len(rows))

        label = progress if isinstance(progress, str) else "simulating"
        total = sum(map(len, batches))
        with tqdm(total=total, desc=label, unit="sky", disable=not (progress and total)) as bar:
            in_threads(work, range(0, len(batches), size))

    def make(self, batches: Sequence[range]) -> list[Any]:
        """The results of up to one batch for each device."""
        # A CPU gains nothing from a batch. One row to a call also keeps its program, and so
        # its rounding, the same for every size of batch.
        step = 1 if self.mesh.devices[0].platform == "cpu" else self.batch_size
        # Spare places repeat a row, so that there is one shape to compile for.
        filled = [*batches, *[batches[-1]] * (self.mesh.size - len(batches))]
        places = np.arange(max(step, *map(len, batches)))
        table = np.array([np.minimum(rows.start + places, rows[-1]) for rows in filled])
        calls = []
        for rows in np.split(table, len(places) // step, axis=1):
            made = jax.device_put(self._inputs(rows.ravel()), NamedSharding(self.mesh, _ROWS))
            for stage in self.stages:
                made = _over_rows(self.mesh, stage, made)
            calls.append(made)
        calls = jax.device_get(calls)

        def gather(device: int, *parts: np.ndarray) -> np.ndarray:
            own = [part[device * step : (device + 1) * step] for part in parts]
            return np.concatenate(own)[: len(batches[device])]

        return [jax.tree.map(functools.partial(gather, d), *calls) for d in range(len(batches))]

    def _inputs(self, rows: np.ndarray) -> tuple[Any, ...]:
        inputs = rows.astype(np.uint32), jax.tree.map(lambda x: x[rows], self.parameters)
        if self.load is None:
            return inputs
        distinct, places = np.unique(rows, return_inverse=True)
        with ThreadPoolExecutor(self.mesh.size) as pool:
            loaded = list(pool.map(self.load, distinct.tolist()))
        return *inputs, jax.tree.map(lambda *x: _stack([x[place] for place in places]), *loaded)

    @functools.cached_property
    def row_bytes(self) -> list[int]:
        """The size of a row's inputs, and of its result after each stage."""
        shapes = [self._inputs(np.zeros(self.mesh.size, int))]
        for stage in self.stages:
            shapes.append(
                jax.eval_shape(functools.partial(_over_rows, self.mesh), stage, shapes[-1])
            )
        sizes = (sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(s)) for s in shapes)
        return [size // self.mesh.size for size in sizes]

    def _default_batch(self, devices: int) -> int:
        fitting = int(memory_budget(*_BATCH_MEMORY) // sum(self.row_bytes))
        # With eight batches or more for each device, a kill loses little and none waits long.
        return max(1, min(fitting, _BATCH_ROWS, math.ceil(self.count / devices / 8)))


def _stack(arrays: list[Any]) -> np.ndarray:
    stacked = np.stack(arrays) if len(arrays) > 1 else np.asarray(arrays[0])[None]
    return stacked.astype(stacked.dtype.newbyteorder("="), copy=False)


def _as_pytree(function: Callable) -> Any:
    require(callable(function), f"simulate and each of then must be functions, not {function!r}")
    return as_callable_tree(function)


def _first(key: Array, simulate: Callable, inputs: tuple[Any, ...]) -> Any:
    row, *rest = inputs
    return simulate(jax.random.fold_in(key, row), *rest)


@functools.partial(jax.jit, static_argnums=0)
def _over_rows(mesh: Mesh, stage: Callable, rows: Any) -> Any:
    @jax.shard_map(mesh=mesh, in_specs=(PartitionSpec(), _ROWS), out_specs=_ROWS, check_vma=False)
    def on_device(stage: Callable, rows: Any) -> Any:
        if len(jax.tree.leaves(rows)[0]) > 1:
            return jax.vmap(stage)(rows)
        made = stage(jax.tree.map(lambda x: x[0], rows))
        return jax.tree.map(lambda x: jnp.asarray(x)[None], made)

    return on_device(stage, rows)
