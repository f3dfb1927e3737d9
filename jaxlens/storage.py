"""One file format for everything that jaxlens saves: arrays plus JSON, never pickle.

A file is an uncompressed ZIP archive, which `numpy.load` also opens. It holds one
`arrays/<name>.npy` for each array, little-endian, and `header.json`::

    {"format": "jaxlens", "format_version": 1, "release": "0.1.0", "kind": "npe_posterior",
     "kind_version": 1, "arrays": ["<name>", ...], "metadata": {...}}

`format_version` describes this container, and `kind_version` the meaning of the
contents of one kind of file. Every member has a checksum. No module path, device or
date is recorded, so equal contents give equal bytes.
"""

import functools
import importlib.metadata
import json
import os
import struct
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

__all__ = [
    "Stored",
    "atomic",
    "describe",
    "load",
    "load_module",
    "module_arrays",
    "restore_module",
    "save",
    "save_module",
]

_FORMAT_VERSION = 1
_HEADER = "header.json"


class Stored(NamedTuple):
    """The contents of a file.

    Attributes:
        arrays: NumPy arrays by name.
        metadata: JSON values by name; tuples have become lists.
        version: The version of this kind of file that was written.
    """

    arrays: dict[str, np.ndarray]
    metadata: dict[str, Any]
    version: int


class Located(NamedTuple):
    """Where the C-ordered values of an array start in its file, and its checksum."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    checksum: int


@functools.cache
def release() -> str:
    """The version of jaxlens."""
    return importlib.metadata.version("jaxlens-wl")


def save(
    path: str | os.PathLike,
    kind: str,
    arrays: Mapping[str, Any],
    metadata: Mapping[str, Any] | None = None,
    *,
    version: int = 1,
    overwrite: bool = False,
) -> None:
    """Write arrays and metadata, so that the file is either complete or unchanged.

    Args:
        path: The file, used as given; `.npz` is a good suffix. Its folder must exist.
        kind: What the file holds, checked by `load`.
        arrays: Boolean or numerical arrays by name.
        metadata: JSON values by name. NumPy scalars and arrays become numbers and
            lists. NaN and infinity belong in `arrays`.
        version: Raise it whenever the contents of this kind change their meaning.
        overwrite: Whether an existing file may be replaced.

    Raises:
        FileExistsError: The file exists and `overwrite` is false.
        ValueError: Something cannot be stored faithfully.
    """
    header = {
        "format": "jaxlens",
        "format_version": _FORMAT_VERSION,
        "release": release(),
        "kind": kind,
        "kind_version": version,
        "arrays": list(arrays),
        "metadata": as_json("metadata", metadata or {}),
    }
    with atomic(path, overwrite=overwrite) as draft, zipfile.ZipFile(draft, "x") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header, indent=1))
        for name, value in arrays.items():
            with archive.open(zipfile.ZipInfo(f"arrays/{name}.npy"), "w", force_zip64=True) as file:
                np.save(file, _as_portable(name, value), allow_pickle=False)


@contextmanager
def atomic(path: str | os.PathLike, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield the name of a draft to write, which becomes `path` in one step if the block succeeds.

    A process that is killed leaves at most a hidden `.partial` file, which nothing reads.

    Raises:
        FileExistsError: The file exists and `overwrite` is false.
    """
    path = Path(path)
    exists = FileExistsError(f"{path} exists: pass overwrite=True to replace it")
    if not overwrite and path.exists():
        raise exists
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        if not overwrite:
            try:
                # Unlike a rename, this fails if another process took the name meanwhile.
                return os.link(draft, path)
            except OSError:  # Some file systems have no links.
                if path.exists():
                    raise exists from None
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def claim_folder(
    path: Path, kind: str, arrays: Mapping[str, Any], metadata: Mapping[str, Any]
) -> Stored:
    """`save` the file that says what a folder's job is, or check that it says the same already.

    Several processes may do so at once. Arrays may differ by rounding, as between devices.

    Raises:
        FileExistsError: The folder holds another job, or other files.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    require_empty(path.parent, unless=path.name)
    with suppress(FileExistsError):
        save(path, kind, arrays, metadata)
    stored = load(path, kind)
    new = {name: np.asarray(x) for name, x in arrays.items()} | as_json("metadata", metadata)
    if changed := _differences(stored.arrays | stored.metadata, new):
        raise FileExistsError(
            f"{path.parent} holds a job that differs in {', '.join(changed)}: repeat its "
            "settings to resume it, or choose another folder"
        )
    return stored


def require_empty(folder: Path, unless: str | None = None) -> None:
    """Raise if a folder holds any visible file, unless it holds one of this name."""
    names = [path.name for path in folder.glob("[!.]*")]
    if names and not (unless and (folder / unless).exists()):
        raise FileExistsError(f"{folder} is not empty: choose another folder, or clear it")


def _differences(old: Any, new: Any, name: str = "") -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = ((old.get(key), new.get(key), f"{name}.{key}") for key in old | new)
        return [found.lstrip(".") for pair in pairs for found in _differences(*pair)]
    arrays = [x for x in (old, new) if isinstance(x, np.ndarray)]
    if not arrays:
        return [] if old == new else [name]
    if len(arrays) == 1 or (old.shape, old.dtype) != (new.shape, new.dtype):
        return [name]
    # Columns of parameters have units of their own.
    rounding = 1e-6 * abs(np.atleast_1d(old)).max(0, initial=0) if old.dtype.kind in "fc" else 0
    return [] if np.allclose(old, new, rtol=0, atol=rounding) else [name]


def remove_drafts(folder: Path) -> None:
    """Delete what killed processes left of `atomic` writes, once nothing else is being written."""
    for draft in folder.glob(f".{'[0-9a-f]' * 32}.partial"):
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike, kind: str, *, version: int = 1) -> Stored:
    """Read a file written by `save`.

    Args:
        path: The file.
        kind: What it must hold.
        version: The newest version of this kind that the caller understands.

    Raises:
        ValueError: The file is damaged, foreign, of another kind or too new.
    """
    with _opened(path, kind, version) as (archive, header):
        arrays = {name: _read_array(archive, name) for name in header["arrays"]}
        return Stored(arrays, header["metadata"], header["kind_version"])


def describe(path: str | os.PathLike) -> dict[str, Any]:
    """The header of any jaxlens file: its `kind`, the `release` that wrote it, its `metadata`."""
    with _opened(path) as (_, header):
        return header


def locate(path: str | os.PathLike, kind: str, *, version: int = 1) -> dict[str, Located]:
    """Find the arrays of a file without reading them, for those who read a few rows at a time."""
    found = {}
    with _opened(path, kind, version) as (archive, header):
        file: Any = archive.fp
        for name in header["arrays"]:
            member = archive.getinfo(f"arrays/{name}.npy")
            # A ZIP member starts with 26 bytes, the lengths of two fields, and those fields.
            file.seek(member.header_offset + 26)
            file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
            np.lib.format.read_magic(file)
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            found[name] = Located(file.tell(), shape, dtype, member.CRC)
    return found


def verify(path: str | os.PathLike, name: str) -> None:
    """Raise unless an array matches its checksum. It is read in pieces."""
    with _opened(path) as (archive, _), archive.open(f"arrays/{name}.npy") as member:
        while member.read(2**22):
            pass


@contextmanager
def _opened(
    path: str | os.PathLike, kind: str | None = None, version: int = 1
) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
    with Path(path).open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                header = json.loads(archive.read(_HEADER))
                problem = _problem(header, kind, version)
                if problem is None:
                    yield archive, header
                    return
        except (zipfile.BadZipFile, EOFError, KeyError, OSError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is truncated, damaged or not a jaxlens file: {error}"
            ) from error
    raise ValueError(f"{path} {problem}")


def field_arrays(module: Any, *names: str) -> dict[str, Any]:
    """The leaves of some fields of a module, named by their paths joined with "/"."""
    return {
        "/".join([name, *(step.name for step in where)]): leaf
        for name in names
        for where, leaf in jax.tree.leaves_with_path(getattr(module, name))
    }


def read_field(arrays: dict[str, np.ndarray], part: Any, prefix: str, **given: Any) -> Any:
    """Rebuild a module of class `part` from `field_arrays`, and the `given` submodules."""
    names = [field.name for field in fields(part) if field.name not in given]
    return part(**{name: arrays[f"{prefix}/{name}"] for name in names}, **given)


def module_arrays(model: nnx.Module, prefix: str = "") -> dict[str, np.ndarray]:
    """Every variable of a model, named by its path of attributes joined with "/"."""
    return {
        name: np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        for name, leaf in _named_leaves(nnx.state(model), prefix).items()
    }


def restore_module[Module: nnx.Module](
    build: Callable[[], Module], arrays: Mapping[str, np.ndarray], prefix: str = ""
) -> Module:
    """Rebuild a model from `module_arrays`.

    Args:
        build: Constructs a model of the right structure. It is only traced, so no
            weights are drawn.
        arrays: Its variables. Names that do not start with `prefix` are ignored.
        prefix: As given to `module_arrays`.

    Raises:
        ValueError: The names or shapes are not those of the model.
    """
    graph, state = nnx.split(nnx.eval_shape(build))
    expected = _named_leaves(state, prefix)
    if unmatched := expected.keys() ^ {name for name in arrays if name.startswith(prefix)}:
        raise ValueError(f"the stored arrays and the model do not share {sorted(unmatched)}")
    leaves = []
    for name, like in expected.items():
        leaf = jax.device_put(arrays[name])
        leaf = jax.random.wrap_key_data(leaf) if _is_key(like) else leaf
        if leaf.shape != like.shape:
            raise ValueError(f"{name} has shape {leaf.shape}, but the model needs {like.shape}")
        leaves.append(leaf)
    return nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), leaves))


def save_module(
    path: str | os.PathLike,
    kind: str,
    model: nnx.Module,
    config: Mapping[str, Any],
    *,
    version: int = 1,
    overwrite: bool = False,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Save a model's variables with `config`, the keyword arguments that construct it.

    `config` leaves out `rngs`. `metadata` is stored under "user". The other arguments are
    those of `save`.
    """
    entries = {"config": config} | ({"user": metadata} if metadata else {})
    save(path, kind, module_arrays(model), entries, version=version, overwrite=overwrite)


def load_module[Module: nnx.Module](
    path: str | os.PathLike, kind: str, constructor: Callable[..., Module], *, version: int = 1
) -> Module:
    """Load a file of `save_module` into `constructor(**config, rngs=...)`.

    Sequences in the configuration arrive as tuples.
    """
    stored = load(path, kind, version=version)
    config = {name: as_tuples(value) for name, value in stored.metadata["config"].items()}
    return restore_module(lambda: constructor(**config, rngs=nnx.Rngs(0)), stored.arrays)


def _problem(header: Any, kind: str | None, version: int) -> str | None:
    """Why a file with this header cannot be read, if it cannot."""
    newer = "was written by a newer jaxlens ({} version {}; this one reads up to {}): upgrade"
    if header["format"] != "jaxlens":
        return "is not a jaxlens file"
    if header["format_version"] > _FORMAT_VERSION:
        return newer.format("format", header["format_version"], _FORMAT_VERSION)
    if kind is None:
        return None
    if header["kind"] != kind:
        return f"is of kind {header['kind']!r}, not {kind!r}"
    if header["kind_version"] > version:
        return newer.format(kind, header["kind_version"], version)
    return None


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"arrays/{name}.npy") as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        # The checksum is only verified at the end of the member.
        member.read()
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _as_portable(name: str, value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "biufc" or np.ma.is_masked(value):
        raise ValueError(f"arrays[{name!r}] must hold plain, unmasked numbers, not {array.dtype}")
    return array.astype(array.dtype.newbyteorder("<"), order="C", copy=False)


def as_json(name: str, value: Any) -> Any:
    """`value` as it will be read back from a header."""
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        value = value.tolist()
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: as_json(f"{name}[{key!r}]", item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(name, item) for item in value]
    if isinstance(value, str | int | None) or (isinstance(value, float) and np.isfinite(value)):
        return value
    raise ValueError(f"{name} must be finite numbers, text, lists or text-keyed dicts: {value!r}")


def as_tuples(value: Any) -> Any:
    """A value of a header, with its lists as tuples."""
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _named_leaves(state: Any, prefix: str) -> dict[str, Any]:
    paths, _ = jax.tree.flatten_with_path(nnx.to_pure_dict(state))
    return {prefix + jax.tree_util.keystr(p, simple=True, separator="/"): leaf for p, leaf in paths}
