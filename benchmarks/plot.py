"""Every ratio of a run on one logarithmic axis."""

from matplotlib.figure import Figure

from benchmarks.report import is_gradient, ratio, rows_of

AHEAD, BEHIND = "#1f6fb2", "#d55e00"


def ratio_figure(runs):
    """A line for each target, and then one for each topic with a dot for each of its rows."""
    topics = {topic: rows_of(run) for topic, run in runs.items()}
    targets = [
        (f"{row.title} [{prefix}]", [ratio(row, prefix)], wanted)
        for rows in topics.values()
        for row in rows
        for prefix, wanted in row.targets.items()
        if not is_gradient(row) and ratio(row, prefix)
    ]
    strips = [(topic, list(filter(None, map(ratio, rows))), None) for topic, rows in topics.items()]
    panels = {
        "Targets (black), against the peer in brackets; misses are orange": targets,
        "Every row, against its fastest peer; losses are orange": [x for x in strips if x[1]],
    }
    heights = [len(lines) + 1 for lines in panels.values()]
    figure = Figure((10.5, 1.1 + 0.18 * sum(heights)), dpi=100, layout="constrained")
    axes = figure.subplots(2, sharex=True, height_ratios=heights)
    for ax, (title, lines) in zip(axes, panels.items(), strict=True):
        for y, (_, found, wanted) in enumerate(lines):
            colours = [AHEAD if x >= (wanted or 1) else BEHIND for x in found]
            ax.scatter(found, [y] * len(found), 26, colours, alpha=0.8, linewidths=0, zorder=3)
            if wanted:
                ax.plot(wanted, y, "k|", markersize=10, markeredgewidth=1.5)
        ax.axvline(1, color="0.3", linewidth=0.8)
        ax.axvline(2, color="0.3", linewidth=0.8, linestyle=":")
        ax.set_yticks(range(len(lines)), [line[0] for line in lines], fontsize=8, parse_math=False)
        ax.set(xscale="log", ylim=(len(lines), -1))
        ax.set_title(title, fontsize=9)
        ax.grid(color="0.92")
    ax.xaxis.set_major_formatter("{x:,g}")
    ax.tick_params("x", which="minor", labelbottom=False)
    ax.set_xlabel("Times as fast as the peer; the lines are at 1 and 2", fontsize=9)
    return figure
