"""Preparing rows for training: splitting by simulation, and standardising."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxlens._arrays import Values, as_floating, require
from jaxlens.networks.rows import count_rows, native, on_disk, prefetch

#: Standard deviations per interquartile range of a normal distribution.
_SIGMA_PER_IQR = 0.7413011
#: Linear fits use all rows up to the larger of these sizes, and a sample of that size beyond.
_MOST_ROWS_FITTED, _MOST_VALUES_FITTED = 2**14, 2**25


def host_rng(key: Array) -> np.random.Generator:
    """A NumPy generator seeded by a key, for shuffles that need no compilation."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def map_batches(
    function: Callable, data: Any, batch_size: int, keep: np.ndarray | None = None
) -> np.ndarray:
    """Join `function(batch, first_row)` over the rows of a pytree, reading a batch at a time.

    The last batch is padded to the size of the others, so that nothing compiles twice. If
    `keep` gives increasing rows, the results of all others are dropped.
    """
    rows, results = count_rows("data", data), []
    size = min(batch_size, rows)
    starts = range(0, rows, size)

    def read(start: int) -> Any:
        batch = jax.tree.map(lambda array: native(array[start : start + size]), data)
        if start + size <= rows:
            return batch
        return jax.tree.map(lambda array: array[np.arange(size) % (rows - start)], batch)

    each = prefetch if any(map(on_disk, jax.tree.leaves(data))) else map
    for start, batch in zip(starts, each(read, starts), strict=True):
        result = np.asarray(function(batch, start))[: rows - start]
        if keep is not None:
            result = result[keep[slice(*keep.searchsorted([start, start + size]))] - start]
        results.append(result)
    return np.concatenate(results)


def sample_split(key: Array, split: tuple, values: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Bound the memory of what is fitted in one piece, to rows of so many values each.

    Returns:
        The increasing rows to use, which are all unless there are very many, and the places
        among them of those from each side of the split.
    """
    most, rng = max(_MOST_ROWS_FITTED, _MOST_VALUES_FITTED // values), host_rng(key)
    sides = [np.sort(rng.choice(s, most, replace=False)) if len(s) > most else s for s in split]
    used = np.sort(np.concatenate(sides))
    return used, [used.searchsorted(side) for side in sides]


def equal_batches(rows: np.ndarray, most: int) -> tuple[int, np.ndarray]:
    """A batch size, and the rows that fill whole batches of it, so that one program serves.

    Fewer rows than there are batches are left over.
    """
    batches = -(-len(rows) // most)
    size = len(rows) // batches
    return size, rows[: batches * size]


def as_table(name: str, value: Values) -> np.ndarray:
    """A real (row, column) array on the host; a vector is one column."""
    table = np.asarray(as_floating(name, value))
    if table.ndim not in (1, 2) or table.size == 0 or np.iscomplexobj(table):
        raise ValueError(
            f"{name} must be real and of shape (row, column), not {table.dtype} of shape "
            f"{table.shape}"
        )
    return table.reshape(len(table), -1)


def number_simulations(groups: Values | None, table: np.ndarray) -> np.ndarray:
    """Number the simulation behind each row from 0. Without `groups`, equal rows share one.

    Independent rows on a grid are then joined too, which wastes some but never leaks.
    """
    if groups is None:
        _, first, labels = np.unique(table, axis=0, return_index=True, return_inverse=True)
        return first.argsort().argsort()[labels.ravel()]
    labels, rows = np.asarray(groups), len(table)
    require(labels.shape == (rows,), f"groups must have shape ({rows},), not {labels.shape}")
    require(labels == labels, "groups holds NaN")
    return np.unique(labels, return_inverse=True)[1]


def require_simulations(purpose: str, labels: np.ndarray, least: int) -> int:
    """Count the simulations, and raise if there are too few."""
    count = len(np.unique(labels))
    require(
        count >= least,
        f"{purpose} needs at least {least} simulations (distinct groups), not {count}. By default "
        "rows with equal theta are one: if all are independent, pass groups=numpy.arange(rows)",
    )
    return count


def split_rows(
    key: Array,
    groups: Values,
    validation_fraction: float = 0.1,
    validation_rows: Values | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Split rows, keeping each simulation on one side.

    Rows that share a simulation share its cosmic variance, so a split by row would
    hide overfitting.

    Args:
        key: Decides the split.
        groups: The label of the simulation behind each row; `numpy.arange(rows)` if
            all are independent.
        validation_fraction: The share of the simulations to hold out. Each side gets
            at least one.
        validation_rows: The indices of the rows to hold out, or a boolean mask, in place of
            a random share.

    Returns:
        The sorted indices of the training rows and of the validation rows.

    Example:
        >>> training, validation = split_rows(jax.random.key(0), np.arange(40) // 4)
        >>> len(training), len(validation)
        (36, 4)
    """
    labels = np.asarray(groups)
    if labels.ndim != 1:
        raise ValueError(f"groups must have one label for each row, not shape {labels.shape}")
    require(labels == labels, "groups holds NaN")
    if not 0 < validation_fraction < 1:
        raise ValueError(f"validation_fraction must be between 0 and 1, not {validation_fraction}")
    count = require_simulations("a split", labels, 2)
    if validation_rows is None:
        held_out = np.clip(round(validation_fraction * count), 1, count - 1)
        chosen = host_rng(key).permutation(count)[number_simulations(labels, labels)] < held_out
    else:
        chosen = as_row_mask("validation_rows", validation_rows, len(labels))
        require(0 < chosen.sum() < len(labels), "validation_rows must hold some rows, but not all")
        require(~np.isin(labels[~chosen], labels[chosen]), "validation_rows splits a simulation")
    return np.flatnonzero(~chosen), np.flatnonzero(chosen)


def as_row_mask(name: str, rows: Values, size: int) -> np.ndarray:
    """Indices of rows, or a boolean mask, as a mask."""
    require(np.ndim(rows) == 1, f"{name} must list indices of rows, or be a boolean mask")
    try:
        counts = np.bincount(np.arange(size)[np.asarray(rows)].ravel(), minlength=size)
    except IndexError as error:
        raise ValueError(f"{name} must index the {size} rows: {error}") from error
    require(counts <= 1, f"{name} repeats an index: a mask must be boolean, not 0 and 1")
    return counts > 0


class Standardiser(eqx.Module):
    """Shifts and scales each feature to about zero mean and unit spread.

    Call it on an array whose last axes are those of `centre`.

    Attributes:
        centre: What is subtracted.
        scale: What the difference is divided by.

    Example:
        >>> rows = np.array([[0.1, 1e-10], [0.1, 3e-10]])
        >>> np.asarray(Standardiser.fit(rows)(rows)).round(3)
        array([[ 0., -1.],
               [ 0.,  1.]], dtype=float32)
    """

    centre: np.ndarray | Array
    scale: np.ndarray | Array

    @classmethod
    def fit(cls, rows: Values) -> "Standardiser":
        """Measure each feature over the first axis; give it the training rows only.

        These are the mean and standard deviation, after values more than five robust
        deviations from the median are pulled in, so that outliers do not squash the
        rest. No scale is too small. A constant feature becomes exactly 0, and its
        scale is the larger of 1 and its size.
        """
        values = np.asarray(as_floating("rows", rows))
        if values.ndim == 0 or len(values) == 0 or np.iscomplexobj(values):
            raise ValueError(f"rows must be real and not empty, not {values.dtype}{values.shape}")
        require(np.isfinite(values), "rows holds NaN or infinite values")
        dtype, values = values.dtype, values.astype(float)
        ordered = np.sort(values, axis=0)
        lower, median, upper = ordered[np.rint(np.arange(1, 4) / 4 * (len(values) - 1)).astype(int)]
        # A feature that mostly takes one value, like a rarely filled bin, has no outliers.
        reach = np.where(upper > lower, 5 * _SIGMA_PER_IQR * (upper - lower), np.inf)
        offsets = np.clip(values - median[None], -reach[None], reach[None])
        spread = offsets.std(axis=0).astype(dtype)
        scale = np.where(spread >= np.finfo(dtype).tiny, spread, np.maximum(abs(median), 1))
        return cls(np.asarray(median + offsets.mean(axis=0), dtype), np.asarray(scale, dtype))

    def __call__(self, values: Values) -> Float[Array, "..."]:
        """`(values - centre) / scale`."""
        return _standardise(self, self._checked(values))

    def invert(self, values: Values) -> Float[Array, "..."]:
        """`values * scale + centre`."""
        return _restore(self, self._checked(values))

    def _checked(self, values: Values) -> Any:
        array, shape = as_floating("values", values), self.centre.shape
        if array.shape[max(array.ndim - len(shape), 0) :] != shape:
            raise ValueError(f"values must end in axes {shape}, but has shape {array.shape}")
        return array


@jax.jit
def _standardise(scaling: Standardiser, values: Array) -> Array:
    values, centre, scale = jnp.broadcast_arrays(values, scaling.centre, scaling.scale)
    return (values - centre) / scale


@jax.jit
def _restore(scaling: Standardiser, values: Array) -> Array:
    values, centre, scale = jnp.broadcast_arrays(values, scaling.centre, scaling.scale)
    return values * scale + centre
