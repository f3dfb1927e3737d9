"""A trained ensemble that turns data into one summary for each parameter."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens import storage
from jaxlens._arrays import as_floating, is_traced, require
from jaxlens.networks.cnn import FaceNetworks, Pyramid
from jaxlens.networks.data import Standardiser, map_batches
from jaxlens.networks.ensembles import initialise_ensemble, map_members
from jaxlens.networks.mlp import LinearStem, VectorNetwork
from jaxlens.networks.rows import RowSubset
from jaxlens.networks.training import History

_KIND = "compressor"
_ARCHITECTURES: dict[str, Any] = {
    "mlp": (LinearStem, VectorNetwork),
    "cnn": (Pyramid, FaceNetworks),
}
_MOST_ROWS = 1024
_MOST_PIXELS = 2**18


class Compressor(eqx.Module):
    """The result of `fit_mlp_compressor` or `fit_cnn_compressor`.

    A summary is an estimate of a parameter's posterior mean under the training design, in
    that parameter's units; an average over faces lies closer to the design's mean than that.
    It is data for a density estimator, and not itself a result.

    Attributes:
        stem: The fixed first stage, which all networks share.
        networks: The stacked networks. With a network for each parameter, that of member
            `m` and parameter `p` has the index `m * parameters + p`.
        weights: The weight of each face; a single 1 for vectors.
        parameters: Takes the range of each parameter in training to [-1, 1].
        history: The training of each network. Losses are mean squared errors over the
            parameter's variance, so 1 means that nothing was learnt. Those of faces are
            averaged with `weights`, and the ensemble as a whole does better.
        fingerprints: Eight bytes that identify each row of training or validation.
        half_precision: Whether those rows were float16.
    """

    stem: LinearStem | Pyramid
    networks: VectorNetwork | FaceNetworks
    weights: np.ndarray | Array
    parameters: Standardiser
    history: History
    fingerprints: np.ndarray | Array = eqx.field(repr=False)
    half_precision: bool = eqx.field(static=True)

    def __call__(self, x: Any) -> Float[Array, "... parameter"]:
        """Compress data with any leading axes, all at once; this can be traced."""
        array = as_floating("x", x)
        self._check_shape(array, max(array.ndim - len(self.stem.shape), 0))
        return self._compress(array)

    def summarise(self, x: Any) -> Float[np.ndarray, "row parameter"]:
        """Compress the rows that a density estimator is to learn from, or be tested on.

        A compressor does better on the rows that it was fitted to than on an observation,
        so a posterior learnt from those would be too narrow. Such rows are refused. Only
        exact copies can be recognised: draw these rows with keys of their own.

        Args:
            x: Rows first. They are read a batch at a time, so they may be on disk.

        Raises:
            ValueError: Some rows were used for training or validation.
        """
        x = floating_rows("x", x)
        self._check_shape(x, 1)
        require_unseen(self, x)
        return map_batches(lambda batch, _: self._compress(batch), x, rows_at_once(x))

    def save(
        self,
        path: str | os.PathLike,
        *,
        overwrite: bool = False,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Write everything in the format of `jaxlens.storage`.

        Args:
            path: The file.
            overwrite: Whether an existing one may be replaced.
            metadata: JSON values to record, such as the names of the parameters, the seeds and
                the configuration. `storage.describe` gives them back, under "user".
        """
        arrays = storage.field_arrays(self, "weights", "fingerprints", "parameters", "history")
        arrays |= storage.module_arrays(self.stem, "stem/")
        arrays |= storage.module_arrays(self.networks, "networks/")
        entries = {
            "architecture": "cnn" if isinstance(self.stem, Pyramid) else "mlp",
            "stem": dict(self.stem.config),
            "networks": dict(self.networks.config),
            "half_precision": self.half_precision,
        } | ({"user": metadata} if metadata else {})
        storage.save(path, _KIND, arrays, entries, overwrite=overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike) -> "Compressor":
        """Read a file written by `save`."""
        arrays, metadata, _ = storage.load(path, _KIND)
        stem, network = _ARCHITECTURES[metadata["architecture"]]
        history = storage.read_field(arrays, History, "history")
        count, sizes = len(history.train_loss), metadata["networks"]
        return cls(
            storage.restore_module(lambda: stem(**metadata["stem"]), arrays, "stem/"),
            storage.restore_module(
                lambda: initialise_ensemble(jax.random.key(0), count, network, **sizes),
                arrays,
                "networks/",
            ),
            arrays["weights"],
            storage.read_field(arrays, Standardiser, "parameters"),
            history,
            arrays["fingerprints"],
            metadata["half_precision"],
        )

    def _check_shape(self, x: Any, leading: int) -> None:
        if x.shape[leading:] != self.stem.shape or x.dtype.kind == "c" or 0 in x.shape:
            raise ValueError(
                f"x must be real rows of shape {self.stem.shape}, not {x.dtype} of shape {x.shape}"
            )

    def _compress(self, x: Any) -> Array:
        summaries = _compress(self.stem, self.networks, self.weights, self.parameters, x)
        if not is_traced(summaries):
            require_usable("x", np.asarray(summaries))
        return summaries


def concatenate_summaries(
    pairs: Iterable[tuple[Any, Any]],
) -> Float[np.ndarray, "row summary"]:
    """Join several compressors' summaries of the same mocks, by `Compressor.summarise`.

    This makes the Cl x peaks and Cl x CNN of arXiv:2403.02314. For one observation, pass
    it as a single row.

    Args:
        pairs: Each `Compressor` or `LinearCompressor` with its data, such as
            `[(mlp, spectra), (cnn, faces)]`.
    """
    summaries = [compressor.summarise(x) for compressor, x in pairs]
    rows = [len(part) for part in summaries]
    require(len(set(rows)) == 1, f"pairs must hold data with equally many rows, not {rows}")
    return np.concatenate(summaries, axis=1)


class _Floating(RowSubset):
    """Integer rows on disk, converted as they are read."""

    @property
    def dtype(self) -> Any:
        return jax.dtypes.canonicalize_dtype(float)

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(index).astype(self.dtype)


def floating_rows(name: str, x: Any) -> Any:
    """Floating rows. Those that are float16 or on disk stay so."""
    kind = getattr(x, "dtype", np.dtype(object)).kind
    in_memory = isinstance(x, Array | np.ndarray) and not isinstance(x, np.memmap)
    if kind in "biu" and not in_memory and x.shape:
        return _Floating(x, slice(None))
    if np.ma.isMaskedArray(x) or kind != "f":
        x = as_floating(name, x)
    require(x.dtype.kind == "f", f"{name} must be real, not {x.dtype}")
    return x


def at_least_single(x: Array) -> Array:
    """Raise half precision to float32."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def rows_at_once(x: Any) -> int:
    """A batch size for evaluating networks, which shrinks as the faces grow."""
    pixels = np.prod(x.shape[1:]) // x.shape[2] if len(x.shape) > 2 else 1
    return int(np.clip(_MOST_PIXELS // pixels, 1, _MOST_ROWS))


def require_usable(name: str, results: np.ndarray) -> None:
    """Raise if what was computed from some data is not finite."""
    message = f"{name} holds NaN, infinite or UNSEEN values, or a face that is zero everywhere"
    require(np.isfinite(results), message)


def require_unseen(compressor: Any, x: Any) -> None:
    """Raise if any row is among a compressor's `fingerprints`."""
    ours, theirs = np.asarray(compressor.fingerprints), fingerprint(x, compressor.half_precision)
    if seen := np.isin(theirs.view("u8"), ours.view("u8")).sum():
        raise ValueError(
            f"{seen} rows of x were used to fit this compressor: a density estimator "
            "needs other simulations, or at least other noise"
        )


def fingerprint(x: Any, half_precision: bool) -> np.ndarray:
    """Eight bytes for each row, which do not depend on how it is stored."""

    def digests(batch: Any, _: int) -> np.ndarray:
        rows = np.ascontiguousarray(batch, "<f2" if half_precision else "<f4")
        joined = b"".join(hashlib.sha256(row.data).digest()[:8] for row in rows)
        return np.frombuffer(joined, np.uint8).reshape(-1, 8)

    return map_batches(digests, x, rows_at_once(x))


@jax.jit
def _compress(
    stem: Any, networks: Any, weights: Array, parameters: Standardiser, x: Array
) -> Array:
    leading = x.shape[: x.ndim - len(stem.shape)]
    inputs = stem(at_least_single(x).reshape(-1, *stem.shape))
    each = map_members(lambda network: network(inputs), networks)
    each = jnp.einsum("f,nfbo->bno", weights, each, precision="highest")
    return parameters.invert(each.reshape(*leading, -1, len(parameters.centre)).mean(axis=-2))
