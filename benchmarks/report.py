"""The records of a run as a Markdown page.

`runs` maps each topic to its "entries" from the harness, "seconds", "exit_code" and "machine".
"""

import math
import re

from benchmarks.harness import OURS, Rival, Row

PLOT = "ratios.png"
#: The rival of a gradient.
FORWARD = OURS + "forward"
MEASURES = "Work", "Time", "Plan", "First call", "Peak MB", "Difference"
HEADING = "# Benchmarks\n\nThis page is written by `python -m benchmarks --out DIR`."
LEGEND = (
    "Time is the median once compiled, and the first call includes compilation. The peak is the "
    "rise in resident memory during a call. The difference is from the NumPy reference, unless "
    "another is named. A ratio is the rival's time over ours, so above 1 jaxlens is faster."
)


def rows_of(run):
    return [
        Row(**entry | {"rivals": {name: Rival(**x) for name, x in entry["rivals"].items()}})
        for entry in run["entries"]
        if "title" in entry
    ]


def ratio(row, prefix=None):
    """Our speed over the fastest rival's whose name starts so, or the fastest peer's; or None."""
    chosen = [
        rival.seconds
        for name, rival in row.rivals.items()
        if (not name.startswith(OURS) if prefix is None else name.startswith(prefix))
    ]
    return min(chosen) / row.seconds if chosen else None


def is_gradient(row):
    return list(row.targets) == [FORWARD]


def verdict(row, prefix):
    found = ratio(row, prefix)
    return "skipped" if found is None else "met" if found >= row.targets[prefix] else "**missed**"


def figure(x):
    """Three significant digits, or two below 1, with no exponent."""
    if not 0 < x < math.inf:
        return f"{x:g}"
    return f"{x:,.{max(0, (2 if x >= 1 else 1) - math.floor(math.log10(x)))}f}"


def duration(seconds):
    if seconds is None:
        return ""
    return f"{figure(seconds)} s" if seconds >= 1 else f"{figure(1e3 * seconds)} ms"


def text(words):
    return re.sub(r"([\\|*`<\[$]|(?<!\w)_|_(?![^\W_]))", r"\\\1", words)


def difference(row):
    known = [(name, x.difference) for name, x in row.rivals.items() if x.difference is not None]
    if not known:
        return ""
    name, value = min(known, key=lambda pair: not pair[0].startswith("NumPy"))
    source = "" if name.startswith("NumPy") else f" ({text(name)})"
    return (f"{value:.1e}" if value else "0") + source


def ratios(row):
    """Each rival's ratio. A target stands beside the fastest rival that it applies to."""
    parts = {name: figure(rival.seconds / row.seconds) for name, rival in row.rivals.items()}
    for prefix, wanted in row.targets.items():
        named = [name for name in row.rivals if name.startswith(prefix)]
        name = min(named, key=lambda name: row.rivals[name].seconds, default=prefix)
        target = f"(target {float(f'{wanted:.3g}'):,g}, {verdict(row, prefix)})"
        parts[name] = f"{parts[name]} {target}" if named else target
    return "; ".join(f"{text(name)} {part}" for name, part in parts.items())


def cells(row):
    times = map(duration, (row.seconds, row.plan_s, row.first_s))
    peak = "" if row.peak_mb is None else f"{row.peak_mb:,.0f}"
    return text(row.title), *times, peak, difference(row), ratios(row)


def gradient_cells(row):
    found = ratio(row, FORWARD)
    cost = "" if found is None else figure(1 / found)
    target = f"(target {1 / row.targets[FORWARD]:.3g}, {verdict(row, FORWARD)})"
    return *cells(row)[:-1], f"{cost} {target}"


def table(header, lines):
    """Columns that are empty throughout are left out."""
    columns = [column for column in zip(header, *lines, strict=True) if any(column[1:])]
    first, *rest = (f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
    return "\n".join([first, "|" + "---|" * len(columns), *rest])


def tally(rows):
    verdicts = [verdict(row, prefix) for row in rows for prefix in row.targets]
    counts = ((verdicts.count(word), word.strip("*")) for word in ("**missed**", "skipped"))
    others = "".join(f", {count} {word}" for count, word in counts if count)
    return f"Of {len(verdicts)} targets, {verdicts.count('met')} met{others}."


def circumstances(runs):
    """Where the topics ran, which failed, and which peers were missing."""
    machines = {}
    for topic, run in runs.items():
        machines.setdefault(run["machine"], []).append(topic)
    usual, *others = sorted(machines, key=lambda machine: -len(machines[machine]))
    yield text(usual)
    for machine in others:
        yield text(f"For {', '.join(machines[machine])}: {machine}")
    for topic, run in runs.items():
        if run["exit_code"]:
            yield f"**The topic {topic} failed** (exit code {run['exit_code']}), so it lacks rows."
        if skipped := sorted({entry["skipped"] for entry in run["entries"] if "skipped" in entry}):
            yield f"Skipped in {topic}, for lack of {text(', '.join(skipped))}."


def markdown(runs):
    topics = {topic: rows_of(run) for topic, run in runs.items()}
    every = [row for rows in topics.values() for row in rows]
    blocks = [HEADING, *circumstances(runs), LEGEND, f"![Speed relative to the peers]({PLOT})"]
    if rows := [row for row in every if row.targets and not is_gradient(row)]:
        blocks += ["## Targets", tally(rows), table([*MEASURES, "Ratios"], map(cells, rows))]
    blocks.append("## Other work")
    for topic, rows in topics.items():
        command = f"`python -m benchmarks {topic}` took {duration(runs[topic]['seconds'])}."
        blocks += [f"### {topic}", command]
        if lines := [cells(row) for row in rows if not row.targets]:
            blocks.append(table([*MEASURES, "Ratios"], lines))
    if rows := list(filter(is_gradient, every)):
        header = [*MEASURES, "Time over the forward pass"]
        blocks += ["## Gradients", tally(rows), table(header, map(gradient_cells, rows))]
    return "\n\n".join(blocks) + "\n"
