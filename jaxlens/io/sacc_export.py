"""Write two-point results as sacc files."""

import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxlens._arrays import Values, require
from jaxlens.cosmology import RedshiftDistribution
from jaxlens.io._files import PathName
from jaxlens.io._sacc_tracers import density_cells
from jaxlens.storage import atomic
from jaxlens.summaries import CorrelationPlan, PseudoClPlan, ShearCorrelation, Spectra
from jaxlens.summaries.bands import SHEAR

#: What both FITS headers and HDF5 paths keep unchanged.
_TRACER_NAME = re.compile(r"\w[\w .+-]{0,49}(?<! )", re.ASCII)
#: A data point: its sacc type, its two bins, its value and its tags. None is one left out.
_Point = tuple[str, tuple[int, int], float, dict[str, Any]] | None


def write_sacc(
    path: PathName,
    result: Any,
    plan: Any,
    nz: RedshiftDistribution,
    *,
    covariance: Values | None = None,
    components: Sequence[str] | None = None,
    tracers: Sequence[str] | None = None,
    overwrite: bool = False,
) -> None:
    """Write one measurement of xi+ and xi-, or of shear spectra, with its n(z) and covariance.

    A point of xi has its mean separation as `theta`, in arcmin, its pair `weight`, and a
    top-hat window. A band power has `ell` and its window from the true spectrum of the
    same component, which includes the plan's beam. sacc has no place for the windows that
    mix E and B. Points that measure nothing are left out, with their rows of the
    covariance: empty or unresolved angular bins, and BE of a bin with itself, which is EB.

    Args:
        path: The file: HDF5 if it ends in `.hdf5` or `.h5`, and otherwise FITS.
        result: From `shear_correlation`, or from `pseudo_cl` with decoupling; not a batch.
        plan: The `CorrelationPlan` or `PseudoClPlan` that measured it.
        nz: The bins' redshifts, which are written as densities dn/dz.
        covariance: That of `result.vector` for xi, and of `result.values.ravel()` for
            spectra. With `components`, it is that of those alone, in their order.
        components: Which to write, such as `["ee", "bb"]` or `["xi_plus"]`; by default all.
        tracers: The name of each bin; by default "source_0", "source_1", and so on.
        overwrite: Whether an existing file may be replaced.

    Raises:
        FileExistsError: The file exists and `overwrite` is false.
        ValueError: The arguments do not belong together.
    """
    import sacc

    bins = len(nz.weights)
    names = [f"source_{i}" for i in range(bins)] if tracers is None else tracers
    require(
        not isinstance(names, str) and len(set(names)) == len(names) == bins,
        f"tracers must list a different name for each of the {bins} bins of nz, not {names!r}",
    )
    data, (z, densities) = sacc.Sacc(), _densities(nz)
    for name, density in zip(names, densities, strict=True):
        require(
            isinstance(name, str) and _TRACER_NAME.fullmatch(name),
            f"{name!r} is no tracer name: use up to 50 letters, digits, inner spaces and _.+-",
        )
        data.add_tracer("NZ", name, z, density, quantity="galaxy_shear")
    points = _points(result, plan, components, bins)
    for kind, (first, second), value, tags in filter(None, points):
        require(math.isfinite(value), f"result holds {value} in {kind} of bins {first}, {second}")
        data.add_data_point(kind, (names[first], names[second]), value, **tags)
    require(len(data) > 0, "result holds no measured point")
    if covariance is not None:
        data.add_covariance(_kept_covariance(covariance, np.array(list(map(bool, points)))))
    path = Path(path).expanduser()
    with atomic(path, overwrite=overwrite) as draft:
        (data.save_hdf5 if path.suffix.lower() in (".hdf5", ".h5") else data.save_fits)(str(draft))


def _points(result: Any, plan: Any, components: Sequence[str] | None, bins: int) -> list[_Point]:
    """Every entry of the data vector, in its order."""
    if isinstance(result, ShearCorrelation) and isinstance(plan, CorrelationPlan):
        known, columns, build = ("xi_plus", "xi_minus"), plan.resolved.size, _correlation_points
    elif isinstance(result, Spectra) and isinstance(plan, PseudoClPlan):
        require(set(result.names) <= set(SHEAR), f"result must be of shear, not {result.names}")
        known, columns, build = result.names, plan.ell.size, _spectrum_points  # type: ignore[assignment]
    else:
        raise ValueError(
            "result and plan must be a ShearCorrelation and a CorrelationPlan, or Spectra and a "
            f"PseudoClPlan, not {type(result).__name__} and {type(plan).__name__}"
        )
    chosen = known if components is None else components
    require(
        set(chosen) <= set(known) and len(set(chosen)) == len(chosen),
        f"components must list some of {known} once each, not {chosen!r}",
    )
    pairs = list(itertools.combinations_with_replacement(range(bins), 2))
    shape = getattr(result, known[0]).shape
    require(
        shape == (len(pairs), columns),
        f"result has shape {shape}, but the {bins} bins of nz and the plan need "
        f"{(len(pairs), columns)}, with no batch axis",
    )
    return [point for name in chosen for point in build(result, plan, name, pairs)]


def _correlation_points(result: Any, plan: Any, name: str, pairs: list[Any]) -> list[_Point]:
    import sacc

    edges = np.asarray(plan.edges_arcmin, float)
    windows = list(map(sacc.TopHatWindow, edges[:-1], edges[1:]))
    fields = np.array([getattr(result, name), result.separation_arcmin, result.weight], float)
    points: list[_Point] = []
    for pair, rows in zip(pairs, fields.transpose(1, 2, 0).tolist(), strict=True):
        for window, resolved, (value, theta, weight) in zip(
            windows, np.asarray(plan.resolved), rows, strict=True
        ):
            tags = {"theta": theta, "weight": weight, "window": window}
            measured = resolved and weight != 0
            require(
                not (measured and (theta < 0.9 * window.min or theta > 1.1 * window.max)),
                f"result has a separation of {theta:g} arcmin where plan has the bin "
                f"{window.min:g} to {window.max:g}, so it is from another plan",
            )
            points.append((f"galaxy_shear_{name}", pair, value, tags) if measured else None)
    return points


def _spectrum_points(result: Any, plan: Any, name: str, pairs: list[Any]) -> list[_Point]:
    import sacc

    # On a patch the nodes are Fourier modes, many of which share a multipole.
    ell, node = np.unique(np.asarray(plan.window_ell, float), return_inverse=True)
    # EE, EB, BE and BB each have the same window from themselves.
    windows = [
        sacc.BandpowerWindow(ell, np.transpose([np.bincount(node, band) for band in bands]))
        for bands in np.asarray(plan.windows(), float)
    ]
    require(len(windows) in (1, len(pairs)), "plan and nz have different numbers of bins")
    values, centres = np.asarray(getattr(result, name)).tolist(), plan.ell.tolist()
    points: list[_Point] = []
    for index, (pair, row) in enumerate(zip(pairs, values, strict=True)):
        repeated = name == "be" and pair[0] == pair[1]
        for band, (centre, value) in enumerate(zip(centres, row, strict=True)):
            tags = {"ell": centre, "window": windows[index % len(windows)], "window_ind": band}
            points.append(None if repeated else (f"galaxy_shear_cl_{name}", pair, value, tags))
    return points


def _densities(nz: RedshiftDistribution) -> tuple[np.ndarray, np.ndarray]:
    """The distinct nodes, and each bin's mean dn/dz round them, even where cells overlap."""
    z, (low, high) = np.unique(np.asarray(nz.z, float)), np.asarray(nz.cells, float)
    weights = np.asarray(nz.weights, float)
    require(z.size > 1 and np.all(high > low), "nz has source planes, which have no density")
    cells = density_cells(z)
    below = [weights @ np.clip((edge - low) / (high - low), 0, 1) for edge in cells[0, 1:]]
    masses = np.diff([np.zeros(len(weights)), *below, weights.sum(1)], axis=0)
    return z, masses.T / (cells[1] - cells[0])


def _kept_covariance(covariance: Values, kept: np.ndarray) -> np.ndarray:
    matrix = np.asarray(covariance, float)
    require(
        matrix.shape == (kept.size, kept.size),
        f"covariance has shape {matrix.shape}, but the components hold {kept.size} points",
    )
    matrix = matrix[np.ix_(kept, kept)]
    variance = matrix.diagonal()
    require(
        np.all(np.isfinite(matrix))
        and (variance > 0) & ((matrix - matrix.T) ** 2 <= 1e-8 * np.outer(variance, variance)),
        "covariance must be finite and symmetric, with positive variances",
    )
    return matrix
