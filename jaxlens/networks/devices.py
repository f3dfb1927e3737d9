"""Sharing the rows of a batch between devices, in one process or in several."""

import io
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxlens._arrays import require

_AXIS = "jaxlens_rows"


def share_rows(function: Callable, shared: Any, batch: Any) -> Any:
    """`function(shared, batch)`, with each of the `devices` of `train` computing only its own rows.

    The compiler splits most losses by itself. But it repeats on every device a `jax.lax.map`
    over the rows, and whatever follows a reshape that merges them into an earlier axis. Wrap
    such a part of a loss in this. Anywhere else it is a plain call.

    Args:
        function: Gives a pytree of arrays with rows first. A row of it must depend only on that
            row of `batch`, and not on its place: for noise, pass a key for each row.
        shared: A pytree of all else that is traced, such as the model and the context, which
            `function` must not close over. Changes to it are lost.
        batch: A pytree of arrays with rows first.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if _AXIS not in mesh.auto_axes:
        return function(shared, batch)
    rows, spec = len(jax.tree.leaves(batch)[0]), PartitionSpec(_AXIS)
    if spare := -rows % mesh.size:
        batch = jax.tree.map(lambda a: a[np.arange(rows + spare) % rows], batch)
    each = jax.shard_map(
        function, in_specs=(PartitionSpec(), spec), out_specs=spec, check_vma=False
    )
    return jax.tree.map(lambda a: a[:rows], each(shared, batch))


def split_batch(mesh: Mesh | None, batch: Any) -> Any:
    """Tell the compiler that each device holds a share of the rows."""
    return _constrain(mesh, PartitionSpec(_AXIS), batch)


def keep_whole(mesh: Mesh | None, tree: Any) -> Any:
    """Tell the compiler that each device holds all of every array."""
    return _constrain(mesh, PartitionSpec(), tree)


def is_key(leaf: Any) -> bool:
    """Whether this is an array of random keys, which NumPy cannot hold."""
    return isinstance(leaf, Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_numpy(leaf: Any) -> np.ndarray:
    """An array that this process holds whole, on the host. Keys become their data."""
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def from_numpy(values: Any, like: Any) -> Any:
    """Undo `to_numpy`."""
    return jax.random.wrap_key_data(values, impl=like.dtype) if is_key(like) else values


class Team:
    """The devices of one training, and the processes that own them.

    Attributes:
        mesh: None for the default device alone.
        alone: Whether this process owns all the devices.
        leads: Whether it is the first of those that own any.
    """

    def __init__(self, devices: Any) -> None:
        self.mesh, self.alone, self.leads = None, True, True
        if devices is None:
            return
        devices = list(np.ravel(devices))
        require(
            all(isinstance(d, jax.Device) for d in devices) and len(set(devices)) == len(devices),
            f"devices must be distinct devices, such as jax.devices(), not {devices}",
        )
        processes, own = {d.process_index for d in devices}, jax.process_index()
        require(own in processes, f"devices must hold one of this process ({own}), not {devices}")
        self.mesh = Mesh(np.array(devices), (_AXIS,), (jax.sharding.AxisType.Auto,))
        self.alone, self.leads = len(processes) == 1, own == min(processes)

    def replicate(self, tree: Any) -> Any:
        """Put on every device what each process holds a copy of."""
        if self.mesh is None:
            return jax.device_put(tree)
        whole = NamedSharding(self.mesh, PartitionSpec())
        if self.alone:
            return jax.device_put(tree, whole)
        # Across processes, device_put would send every array round to compare the copies.
        count = len(self.mesh.local_devices)
        return jax.tree.map(lambda a: _assemble(np.shape(a), whole, count * [a]), tree)

    def collect(self, tree: Any) -> Any:
        """Bring replicated arrays back to this process's default device."""
        if self.mesh is None:
            return tree
        return jax.device_put(jax.tree.map(lambda a: from_numpy(to_numpy(a), a), tree))

    def own_rows(self, batch_size: int) -> np.ndarray:
        """The places in a batch that each device of this process works on, `(device, row)`.

        Shares are equal, so the last place is repeated where the devices do not divide a batch.
        """
        if self.mesh is None:
            return np.arange(batch_size)[None]
        share = -(-batch_size // self.mesh.size)
        places = np.minimum(np.arange(share * self.mesh.size), batch_size - 1).reshape(-1, share)
        return places[[d in self.mesh.local_devices for d in self.mesh.devices]]

    def distribute(self, shares: Any) -> Array:
        """Join this process's `(device, batch, row, ...)` into everyone's `(batch, row, ...)`."""
        if self.mesh is None:
            return jax.device_put(shares[0])
        _, batches, share, *rest = shares.shape
        sharding = NamedSharding(self.mesh, PartitionSpec(None, _AXIS))
        return _assemble((batches, share * self.mesh.size, *rest), sharding, list(shares))

    def require_same(self, digests: dict[str, bytes]) -> None:
        """Raise in every process unless all of them hold the same digests, of equal lengths."""
        own = np.array([list(digest) for digest in digests.values()], np.uint8)
        highest, lowest = self._maximum(np.stack([own, ~own]))
        names = [name for name, a, b in zip(digests, highest, ~lowest, strict=True) if any(a != b)]
        require(
            not names,
            f"the processes differ in {' and '.join(names)}: each must make the same call. What "
            "they compute for themselves may differ in its last digits: load it from one file",
        )

    def from_leader(self, read: Callable[[], dict]) -> dict[str, np.ndarray]:
        """The arrays that `read` gives in the leading process. If it fails there, all raise."""
        if self.alone:
            return read()
        message = io.BytesIO()
        if self.leads:
            try:
                np.savez(message, **read())
            except (OSError, ValueError) as error:
                np.savez(message, failure=str(error))
        sent = np.frombuffer(message.getvalue(), np.uint8)
        size = int(self._maximum(np.array(len(sent), np.uint32)))
        received = self._maximum(np.pad(sent, (0, size - len(sent))))
        arrays = dict(np.load(io.BytesIO(received.tobytes())))
        require("failure" not in arrays, str(arrays.get("failure")))
        return arrays

    def _maximum(self, own: np.ndarray) -> np.ndarray:
        """The largest values over the processes, however late some arrive."""
        from jax.experimental.multihost_utils import live_devices

        assert self.mesh is not None
        shares = np.broadcast_to(own, (len(self.mesh.local_devices), 1, 1, *own.shape))
        # Collectives give up on a late process, after 30 s on a CPU. This barrier waits.
        with live_devices(list(self.mesh.devices)):
            everyone = self.distribute(shares)
        return np.asarray(_largest(self.mesh, everyone))


def _constrain(mesh: Mesh | None, spec: PartitionSpec, tree: Any) -> Any:
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, spec))


def _assemble(shape: tuple, sharding: NamedSharding, shares: list) -> Array:
    devices = sharding.mesh.local_devices
    arrays = [jax.device_put(*pair) for pair in zip(shares, devices, strict=True)]
    return jax.make_array_from_single_device_arrays(shape, sharding, arrays)


@partial(jax.jit, static_argnums=0)
def _largest(mesh: Mesh, everyone: Array) -> Array:
    return keep_whole(mesh, jnp.max(everyone, axis=(0, 1)))
