"""Linear compression to one summary for each parameter: CCA and MOPED."""

import os
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from jaxlens import storage
from jaxlens._arrays import Values, as_floating, is_traced, require, whole_number
from jaxlens.cosmology.parameters import as_real
from jaxlens.inference._whitening import whitening
from jaxlens.networks.compressor import fingerprint, floating_rows, require_unseen, rows_at_once
from jaxlens.networks.data import (
    Standardiser,
    as_table,
    map_batches,
    number_simulations,
    require_simulations,
)
from jaxlens.networks.ridge import affine, linear_summaries

_KIND = "linear_compressor"
_LEAST_SIMULATIONS = 20


class LinearCompressor(eqx.Module):
    """An affine map from a data vector to a few summaries, from `fit_cca` or `moped`.

    The summaries have about unit variance. They are data for a density estimator, and not
    estimates of the parameters.

    Attributes:
        scaling: Standardises the features.
        projection: `(feature + 1, summary)`, for standardised features and then a constant.
        correlations: For `fit_cca`, the cross-validated canonical correlation of each
            summary. One near 0 carries no information. Empty for `moped`.
        fingerprints: Eight bytes that identify each row that was fitted.
        half_precision: Whether those rows were float16.
    """

    scaling: Standardiser
    projection: np.ndarray | Array
    correlations: np.ndarray | Array
    fingerprints: np.ndarray | Array = eqx.field(repr=False)
    half_precision: bool = eqx.field(static=True)

    def __call__(self, x: Values) -> Float[Array, "... summary"]:
        """Compress data with any leading axes; this can be traced."""
        array, shape = as_floating("x", x), self.scaling.centre.shape
        if array.shape[-1:] != shape or array.dtype.kind == "c":
            raise ValueError(
                f"x must be real rows of shape {shape}, not {array.dtype} of shape {array.shape}"
            )
        require(is_traced(array) or np.isfinite(array), "x holds NaN or infinite values")
        return _project(self.scaling, self.projection, array)

    def summarise(self, x: Any) -> Float[np.ndarray, "row summary"]:
        """Compress the rows that a density estimator is to learn from, or be tested on.

        As in `Compressor.summarise`, exact copies of the fitted rows are refused, because a
        posterior learnt from those would be too narrow.

        Raises:
            ValueError: Some rows were used to fit this compressor.
        """
        x = _as_rows(x)
        require_unseen(self, x)
        return map_batches(lambda batch, _: self(batch), x, rows_at_once(x))

    def save(
        self,
        path: str | os.PathLike,
        *,
        metadata: Mapping[str, Any] | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write everything in the format of `jaxlens.storage`.

        `metadata` holds JSON values, such as the parameters' names, seeds and configuration. It
        is stored under "user" in the file's own.
        """
        arrays = storage.field_arrays(self, "scaling", "projection", "correlations", "fingerprints")
        header = {"half_precision": self.half_precision, "user": metadata or {}}
        storage.save(path, _KIND, arrays, header, overwrite=overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike) -> "LinearCompressor":
        """Read a file written by `save`."""
        arrays, metadata, _ = storage.load(path, _KIND)
        return cls(
            storage.read_field(arrays, Standardiser, "scaling"),
            arrays["projection"],
            arrays["correlations"],
            arrays["fingerprints"],
            metadata["half_precision"],
        )


def fit_cca(
    theta: Values,
    x: Any,
    groups: Values | None = None,
    components: int | np.integer | None = None,
) -> LinearCompressor:
    """Find the combinations of the data that correlate best with the parameters.

    This is canonical correlation analysis of simulations across the prior, as in Park, Gatti
    and Jain, "Dimensionality reduction techniques for statistical inference in cosmology"
    (arXiv:2409.02102). Each combination is a ridge regression whose penalty is chosen by
    cross-validation, so there may be more features than rows. Rows far from the centre get
    less weight. What shows only in the scatter of the data is lost.

    Args:
        theta: The parameters to be summarised, `(row, parameter)`.
        x: Their data, `(row, feature)`, in any units. Keep other rows for the density.
        groups: The simulation behind each row; cross-validation never splits one. By
            default, rows with equal `theta` are one simulation.
        components: How many summaries to keep, best first. By default there is one for
            each parameter, or for each feature if those are fewer.

    Example:
        >>> theta, noise = np.random.default_rng(0).normal(size=(2, 2000, 1))
        >>> fit_cca(theta, np.hstack([theta + noise, noise])).correlations.round(2).tolist()
        [1.0]
    """
    x, table = _as_rows(x), as_table("theta", theta).astype(float)
    values = as_table("x", x)
    require(len(table) == len(values), f"theta must have {len(values)} rows, not {len(table)}")
    require(np.isfinite(table), "theta holds NaN or infinite values")
    require(np.isfinite(values), "x holds NaN or infinite values")
    require(np.ptp(table, axis=0) > 0, "theta has a parameter that never varies")
    require(np.ptp(values, axis=0).any(), "x never varies")
    most = min(table.shape[1], values.shape[1])
    components = whole_number("components", most if components is None else components, 1, most)
    labels = number_simulations(groups, table)
    require_simulations("fit_cca", labels, _LEAST_SIMULATIONS)

    table -= table.mean(axis=0)
    message = "theta has a parameter that is a linear combination of the others"
    white = table @ whitening(table.T @ table / len(table), message).T
    scaling = Standardiser.fit(values)
    scaled = (values.astype(float) - scaling.centre) / scaling.scale

    def regress(targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients, and the covariance of the cross-validated residuals."""
        projection, left_out = linear_summaries(scaled, targets, labels, np.arange(len(table)))
        residuals = left_out[:, : targets.shape[1]] - targets
        return projection[:, : targets.shape[1]], residuals.T @ residuals / len(table)

    # Regress twice, so that each canonical direction gets the penalty that suits it.
    axes = np.linalg.eigh(regress(white)[1])[1][:, :components]
    axes *= np.sign(axes[abs(axes).argmax(axis=0), np.arange(components)])
    projection, unexplained = regress(white @ axes)
    projection /= (scaled @ projection[:-1]).std(axis=0)
    correlations = np.sqrt(np.maximum(1 - np.diag(unexplained), 0))
    half = x.dtype.itemsize == 2
    return LinearCompressor(
        scaling, projection.astype(values.dtype), correlations, fingerprint(x, half), half
    )


def moped(derivatives: Values, covariance: Values, mean: Values | None = None) -> LinearCompressor:
    """Compress so as to keep the Fisher matrix at one point of parameter space.

    This is Heavens, Jimenez and Lahav, "Massive lossless data compression and multiple
    parameter estimation from galaxy spectra" (arXiv:astro-ph/9911102). At that point the
    summaries are uncorrelated and of unit variance, and summary `i` does not respond to the
    parameters before `i`. Nothing is lost there if the data are Gaussian with a constant
    covariance. Across a wide prior, prefer `fit_cca`. `SummaryFisher.moped` calls this with
    simulated derivatives.

    Args:
        derivatives: Those of the mean of the data, `(feature, parameter)`.
        covariance: That of the data, `(feature, feature)`.
        mean: The data that are to give summaries of 0; zero by default. Give it if it is
            far larger than the scatter, or float32 loses digits.

    Example:
        >>> moped([[3.0], [4.0]], np.eye(2))([1.0, 0.5]).round(3).tolist()
        [1.0]
    """
    slopes = as_table("derivatives", derivatives)
    size = len(slopes)
    # A covariance may be too small for float32, or too nearly singular.
    matrix = np.asarray(covariance)
    matrix = matrix if matrix.dtype.kind == "f" else np.asarray(as_real("covariance", matrix))
    centre = np.zeros(size) if mean is None else np.asarray(as_real("mean", mean))
    if matrix.shape != (size, size) or centre.shape != (size,):
        raise ValueError(
            f"derivatives is (feature, parameter) = {slopes.shape}, so covariance must be "
            f"{(size, size)} and mean {(size,)}, not {matrix.shape} and {centre.shape}"
        )
    require(np.isfinite(slopes), "derivatives holds NaN or infinite values")
    require(np.isfinite(centre), "mean holds NaN or infinite values")
    root = whitening(matrix, "covariance must be finite, symmetric and positive definite")
    white = root @ slopes
    message = "derivatives has a column that is zero, or a linear combination of the others"
    vectors = root.T @ white @ whitening(white.T @ white, message).T
    scale, dtype = np.sqrt(np.diag(matrix)), slopes.dtype
    projection = np.pad(vectors * scale[:, None], [(0, 1), (0, 0)]).astype(dtype)
    scaling = Standardiser(centre.astype(dtype), scale.astype(dtype))
    return LinearCompressor(scaling, projection, np.empty(0), np.empty((0, 8), np.uint8), False)


def _as_rows(x: Any) -> Any:
    x = floating_rows("x", x)
    require(len(x.shape) == 2 and 0 not in x.shape, f"x must be (row, feature), not {x.shape}")
    return x


@jax.jit
def _project(scaling: Standardiser, projection: Array, x: Array) -> Array:
    return affine(scaling(x), projection)
