"""Figures of maps, training and posteriors.

Each function returns a Matplotlib figure that belongs to no window; call its
`savefig`. Matplotlib's global state is left alone.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxlens._arrays import Values
from jaxlens.geometry import Patch
from jaxlens.networks import History

__all__ = ["corner", "losses", "maps", "pit_histograms", "predictions"]

#: From the palette of Okabe and Ito, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_SYMBOLS = {"Omega_m": r"$\Omega_m$", "sigma8": r"$\sigma_8$", "S8": "$S_8$", "w0": "$w_0$"}


def _grid(rows: int, columns: int, width: float, height: float) -> tuple[Any, np.ndarray]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width * columns, height * rows), dpi=120, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def _symbol(name: str) -> str:
    return _SYMBOLS.get(name, name)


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
    height, width = np.array(patch.shape) * patch.pixel_arcmin / 60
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


def corner(samples: Mapping[str, Values], names: Sequence[str], truth: Values | None = None) -> Any:
    """Show the marginals of each posterior `(sample, parameter)`, with 68% and 95% contours."""
    from scipy.ndimage import gaussian_filter

    figure, axes = _grid(len(names), len(names), 3.0, 3.0)
    points = {title: np.asarray(values) for title, values in samples.items()}
    bounds = np.concatenate([np.percentile(x, [0.02, 99.98], axis=0) for x in points.values()])
    marker = np.empty((0, len(names))) if truth is None else np.asarray(truth)[None]
    bounds = np.concatenate([bounds, marker])
    edges = np.linspace(bounds.min(0), bounds.max(0), 61).T
    centres = (edges[:, 1:] + edges[:, :-1]) / 2
    for (row, column), ax in np.ndenumerate(axes):
        if column > row:
            ax.set_axis_off()
            continue
        for index, (title, x) in enumerate(points.items()):
            if row == column:
                density = np.histogram(x[:, row], edges[row], density=True)[0]
                ax.plot(
                    centres[row], gaussian_filter(density, 1), color=_colour(index), label=title
                )
            else:
                counts = np.histogram2d(x[:, row], x[:, column], (edges[row], edges[column]))[0]
                counts = gaussian_filter(counts, 0.7)
                ranked = np.sort(counts, axis=None)[::-1]
                levels = ranked[
                    np.searchsorted(ranked.cumsum(), np.array([0.95, 0.68]) * ranked.sum())
                ]
                ax.contour(centres[column], centres[row], counts, levels, colors=_colour(index))
        for point in marker:
            ax.axvline(point[column], color="k", linestyle=":", linewidth=1, label="truth")
            if row != column:
                ax.axhline(point[row], color="k", linestyle=":", linewidth=1)
        ax.set_xlim(edges[column, [0, -1]])
        if row == column:
            ax.set(yticks=[], ylim=(0, None))
        elif column == 0:
            ax.set_ylabel(_symbol(names[row]))
        if row == len(names) - 1:
            ax.set_xlabel(_symbol(names[column]))
    axes[0, -1].legend(*axes[0, 0].get_legend_handles_labels(), frameon=False, loc="center")
    return figure
