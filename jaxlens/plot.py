"""Figures of maps, training and posteriors.

Each function returns a Matplotlib figure that belongs to no window; call its
`savefig`. Matplotlib's global state is left alone.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxlens._arrays import Values
from jaxlens.geometry import Patch
from jaxlens.inference import Calibration
from jaxlens.networks import History
from jaxlens.validation import Tarp
from jaxlens.validation._inputs import as_names, as_vector, pooled
from jaxlens.validation.export import SYMBOLS
from jaxlens.validation.intervals import density_level, marginal_density

__all__ = ["corner", "coverage", "losses", "maps", "marginals", "pit_histograms", "predictions"]

#: From the palette of Okabe and Ito, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")


def _grid(rows: int, columns: int, width: float, height: float) -> tuple[Any, np.ndarray]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width * columns, height * rows), dpi=120, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def _symbol(name: str) -> str:
    return f"${SYMBOLS[name]}$" if name in SYMBOLS else name


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def maps(columns: Mapping[str, Values], rows: Sequence[str], patch: Patch, label: str = "") -> Any:
    """Show versions of the same real maps side by side, with one colour scale in each row.

    Args:
        columns: For each title, `(row, ny, nx)`. NaN is drawn in grey.
        rows: The name of each row.
        patch: The pixels.
        label: What the colours show.
    """
    stacks = np.stack([np.asarray(stack) for stack in columns.values()], axis=1)
    figure, axes = _grid(len(rows), len(columns), 2.9, 2.6)
    height, width = np.multiply(patch.shape, patch.sides_arcmin) / 60
    for name, images, line in zip(rows, stacks, axes, strict=True):
        limit = np.nanpercentile(abs(images), 99)
        for image, ax in zip(images, line, strict=True):
            ax.set_facecolor("0.6")
            extent = (0, width, 0, height)
            drawn = ax.imshow(
                image, "RdBu_r", vmin=-limit, vmax=limit, origin="lower", extent=extent
            )
        line[0].set_ylabel(f"{name}\ny [deg]")
        figure.colorbar(drawn, ax=line, label=label, shrink=0.9)
    for title, top, bottom in zip(columns, axes[0], axes[-1], strict=True):
        top.set_title(title)
        bottom.set_xlabel("x [deg]")
    return figure


def losses(histories: Mapping[str, History]) -> Any:
    """Show each model's training and validation loss, and the epoch that was kept."""
    figure, (axes,) = _grid(1, len(histories), 3.8, 3.1)
    for (title, history), ax in zip(histories.items(), axes, strict=True):
        epochs = np.arange(len(history.train_loss)) + 1
        ax.plot(epochs, history.train_loss, color=_colour(0), label="training")
        ax.plot(epochs, history.validation_loss, color=_colour(1), label="validation")
        ax.axvline(history.best_epoch + 1, color="0.5", linestyle=":", label="kept")
        ax.set(title=title, xlabel="epoch", ylabel="loss")
    axes[0].legend(frameon=False)
    return figure


def predictions(truth: Values, estimates: Mapping[str, Values], names: Sequence[str]) -> Any:
    """Plot each method's estimates `(row, parameter)` against the true parameters."""
    figure, axes = _grid(len(names), len(estimates), 3.3, 3.1)
    for column, (title, values) in enumerate(estimates.items()):
        axes[0, column].set_title(title)
        for row, name in enumerate(names):
            ax, x, y = axes[row, column], np.asarray(truth)[:, row], np.asarray(values)[:, row]
            ax.plot(x, y, ".", markersize=2.5, alpha=0.5, color=_colour(column))
            ax.plot([x.min(), x.max()], [x.min(), x.max()], color="k", linewidth=0.8)
            ax.text(0.05, 0.9, f"rms {np.sqrt(np.mean((y - x) ** 2)):.3f}", transform=ax.transAxes)
            ax.set(xlabel=f"true {_symbol(name)}", ylabel=f"estimated {_symbol(name)}")
    return figure


def pit_histograms(values: Mapping[str, Values], names: Sequence[str], bins: int = 10) -> Any:
    """Show each method's PIT `(row, parameter)`, over the 95% band of a uniform one."""
    figure, axes = _grid(len(names), len(values), 3.3, 2.5)
    for column, (title, pit) in enumerate(values.items()):
        axes[0, column].set_title(title)
        pit = np.asarray(pit)
        scatter = 1.96 * np.sqrt((bins - 1) / len(pit))
        for row, name in enumerate(names):
            ax, density = axes[row, column], np.histogram(pit[:, row], bins, (0, 1), density=True)
            ax.axhspan(1 - scatter, 1 + scatter, color="0.88")
            ax.stairs(*density, baseline=None, color=_colour(column), linewidth=2)
            ax.set(xlabel=f"PIT of {_symbol(name)}", ylabel="density", xlim=(0, 1))
            ax.set_ylim(0, max(2, 1.1 * density[0].max()))
    return figure


def coverage(curves: Mapping[str, Tarp | Calibration]) -> Any:
    """Show how often each test's regions hold the truth, and below it the excess.

    An exact posterior follows the diagonal. The dashed lines around zero are the limits
    beyond which a TARP curve of the same colour fails.
    """
    figure, ((top,), (bottom,)) = _grid(2, 1, 4.2, 2.7)
    top.get_gridspec().set_height_ratios([2.2, 1])
    levels = np.linspace(0, 1, 101)
    top.plot(levels, levels, color="k", linewidth=0.8)
    bottom.axhline(0, color="k", linewidth=0.8)
    for index, (title, curve) in enumerate(curves.items()):
        covered = curve.coverage(levels)
        top.plot(levels, covered, color=_colour(index), label=title)
        bottom.plot(levels, covered - levels, color=_colour(index))
        if isinstance(curve, Tarp):
            bottom.hlines([-curve.limit, curve.limit], 0, 1, _colour(index), "--", linewidth=0.8)
    top.set(ylabel="coverage", xlim=(0, 1), ylim=(0, 1), xticklabels=[])
    bottom.set(xlabel="credibility", ylabel="excess", xlim=(0, 1))
    top.legend(frameon=False, loc="upper left")
    return figure


def marginals(samples: Mapping[str, Any], names: Sequence[str], truth: Values | None = None) -> Any:
    """Overlay the one-dimensional marginals of posteriors. The arguments are those of `corner`."""
    points, marker, limits = _posteriors(samples, names, truth)
    figure, (axes,) = _grid(1, len(names), 3.6, 3.1)
    for column, ax in enumerate(axes):
        _densities(ax, points, marker, column)
        ax.set(xlabel=_symbol(names[column]), xlim=limits[column])
    handles, titles = axes[0].get_legend_handles_labels()
    figure.legend(handles, titles, frameon=False, loc="outside upper center", ncols=2 * len(names))
    return figure


def corner(samples: Mapping[str, Any], names: Sequence[str], truth: Values | None = None) -> Any:
    """Show the marginals of each posterior, with 68% and 95% contours.

    Densities and contours keep their height right up to a hard edge of the samples.

    Args:
        samples: For each title, `(sample, parameter)`, `Chains` or `Blinded`.
        names: The name of each parameter.
        truth: A point to mark.
    """
    points, marker, limits = _posteriors(samples, names, truth)
    size = 3.0 if len(names) < 3 else 2.4
    figure, axes = _grid(len(names), len(names), size, size)
    for (row, column), ax in np.ndenumerate(axes):
        if column > row:
            ax.set_axis_off()
            continue
        if row == column:
            _densities(ax, points, marker, column)
        else:
            _contours(ax, points, marker, [column, row])
            ax.set(ylim=limits[row], ylabel="" if column else _symbol(names[row]))
        last = row == len(names) - 1
        ax.set(xlim=limits[column], xlabel=_symbol(names[column]) if last else "")
        ax.tick_params(labelbottom=last, labelleft=column == 0)
    axes[0, -1].legend(*axes[0, 0].get_legend_handles_labels(), frameon=False, loc="center")
    return figure


def _posteriors(
    samples: Mapping[str, Any], names: Sequence[str], truth: Values | None
) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """The checked samples, none or one point to mark, and each parameter's axis limits."""
    points = {title: pooled(values) for title, values in samples.items()}
    for values in points.values():
        as_names(names, values.shape[1])
    marker = np.empty((0, len(names)))
    if truth is not None:
        marker = as_vector("truth", truth, len(names))[None]
    bounds = np.concatenate([np.percentile(x, [0.05, 99.95], axis=0) for x in points.values()])
    margin = 0.02 * np.ptp(bounds, axis=0)
    bounds = np.concatenate([bounds, marker - margin, marker + margin])
    return points, marker, np.column_stack([bounds.min(axis=0), bounds.max(axis=0)])


def _densities(ax: Any, points: dict[str, np.ndarray], marker: np.ndarray, column: int) -> None:
    for index, (title, x) in enumerate(points.items()):
        (grid,), density = marginal_density(x[:, [column]])
        ax.plot(grid, density, color=_colour(index), label=title)
    for point in marker:
        ax.axvline(point[column], color="k", linestyle=":", linewidth=1, label="truth")
    ax.set(yticks=[], ylim=(0, None))


def _contours(ax: Any, points: dict[str, np.ndarray], marker: np.ndarray, pair: list[int]) -> None:
    for index, x in enumerate(points.values()):
        grids, density = marginal_density(x[:, pair])
        levels = [density_level(density, mass) for mass in (0.95, 0.68)]
        colour = _colour(index)
        ax.contourf(*grids, density.T, [levels[1], np.inf], colors=colour, alpha=0.2)
        ax.contour(*grids, density.T, levels, colors=colour, linewidths=[0.9, 1.5])
    for across, up in marker[:, pair]:
        ax.axvline(across, color="k", linestyle=":", linewidth=1)
        ax.axhline(up, color="k", linestyle=":", linewidth=1)
