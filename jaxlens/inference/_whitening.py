"""The inverse square root of covariances whose entries have unlike units."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlens._arrays import is_traced, nan_unless, require

_ASYMMETRY = 1e-4
#: A correlation matrix built from single-precision data resolves no smaller eigenvalue.
_LEAST_EIGENVALUE = 1e-10


def precise(values: Any) -> Any:
    """Concrete values as float64 on the host; a tracer unchanged."""
    return values if is_traced(values) else np.asarray(values, float)


def namespace(*values: Any) -> Any:
    """`jax.numpy` if anything is traced, and otherwise NumPy."""
    return jnp if is_traced(values) else np


def whitening(matrices: Any, message: str) -> Any:
    """The lower-triangular W with W C W^T = 1, for C of shape `(..., size, size)`.

    A C that is not symmetric and positive definite, to the precision that it is given in,
    raises `ValueError(message)`, or gives NaN if it is traced.
    """
    least = max(100 * float(np.finfo(matrices.dtype).eps), _LEAST_EIGENVALUE)
    xp, matrices = namespace(matrices), precise(matrices)
    variances = xp.diagonal(matrices, axis1=-2, axis2=-1)
    valid = require(xp.isfinite(matrices), message) & require(variances > 0, message)
    scale = xp.sqrt(variances)
    correlation = matrices / scale[..., None] / scale[..., None, :]
    valid &= require(abs(correlation - correlation.swapaxes(-1, -2)) <= _ASYMMETRY, message)
    valid &= require(xp.linalg.eigvalsh(correlation) > least, message)
    root = xp.linalg.inv(xp.linalg.cholesky(correlation)) / scale[..., None, :]
    return nan_unless(valid, root) if is_traced(root) else root
