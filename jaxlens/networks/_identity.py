"""Digests that tell one training from another."""

import hashlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from jaxtyping import Array

from jaxlens.networks.devices import to_numpy
from jaxlens.networks.rows import RowSubset, on_disk, pieces, row_dtype, source


def digest(tree: Any, *, read_disk: bool = True) -> bytes:
    """Identify the leaves of a pytree by their shapes, types and values.

    A leaf that has a `digest` of its own is not read. Without `read_disk`, nor is any other
    that may be on disk.
    """
    hashed = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        for part in _describe(leaf, read_disk):
            hashed.update(part.encode() if isinstance(part, str) else _as_bytes(part))
    return hashed.digest()


def digest_code(traced: Any) -> bytes:
    """Identify a traced program, with the arrays that it closes over."""
    return digest([traced.lower().as_text(), *_constants(traced.jaxpr)])


def _describe(leaf: Any, read_disk: bool) -> Iterator[Any]:
    if isinstance(leaf, str | bytes):
        yield repr(leaf)
    elif isinstance(leaf, RowSubset) and (_is_named(leaf) or (on_disk(leaf) and not read_disk)):
        yield from _describe(leaf.array, read_disk)
        yield from _describe(leaf.rows, read_disk)
    elif _is_named(leaf):
        yield repr(leaf.digest)
    elif isinstance(leaf, Array) or not getattr(leaf, "shape", ()):
        values = to_numpy(leaf)
        yield from (f"{values.dtype}{values.shape}", values)
    else:
        yield f"{row_dtype(leaf)}{tuple(map(int, leaf.shape))}"
        if read_disk or not on_disk(leaf):
            yield from (values for _, values in pieces(leaf))


def _is_named(leaf: Any) -> bool:
    return isinstance(getattr(source(leaf), "digest", None), str)


def _as_bytes(values: Any) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def _constants(node: Any) -> Iterator[Any]:
    """The arrays within a jaxpr. Newer JAX passes these as arguments, so the text lacks them."""
    if isinstance(node, Literal):
        yield np.asarray(node.val) if not isinstance(node.val, Array) else node.val
    elif isinstance(node, tuple | list):
        for item in node:
            yield from _constants(item)
    elif hasattr(node, "eqns"):
        yield from getattr(node, "consts", ())
        for equation in node.eqns:
            yield from _constants([*equation.invars, *equation.params.values()])
        yield from _constants(node.outvars)
