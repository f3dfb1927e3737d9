"""The harness, the report and the one command. Nothing here depends on a measured time."""

import dataclasses
import itertools
import json

import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import harness, plot, report
from benchmarks.harness import Rival, Row

TRANSFORM = Row(
    "Shear | nside 8",
    0.002,
    first_s=1.5,
    plan_s=0.25,
    peak_mb=12.3,
    rivals={
        "ducc0, slow mode": Rival(0.01, 1e-3),
        "ducc0, fast mode": Rival(0.003, 1e-3),
        "NumPy": Rival(4.0, 2e-7),
        "our old way": Rival(0.001),
    },
    targets={"ducc0": 2, "NumPy": 1000, "NaMaster": 4},
)
GRADIENT = Row(
    "Gradient of f",
    0.004,
    None,
    None,
    None,
    {"our forward pass": Rival(0.001)},
    {"our forward": 1 / 3},
)
PLAIN = Row("band_powers of *maps*", 0.001, rivals={"healpy": Rival(0.0005, 0.0)})


def run_of(*rows, exit_code=0, machine="An abacus."):
    entries = [dataclasses.asdict(row) if isinstance(row, Row) else row for row in rows]
    return {"entries": entries, "seconds": 3.0, "exit_code": exit_code, "machine": machine}


def test_the_harness_records_differences_targets_and_missing_peers(tmp_path, monkeypatch):
    monkeypatch.setenv(harness.ROWS_FILE, str(tmp_path / "rows"))
    assert harness.optional("no_such_peer") is None
    rivals = {"NumPy": lambda: np.array([1.0, 4.0])}
    harness.compare("Work", lambda: np.array([1.0, 3.0]), rivals, plan_s=2.0, targets={"NumPy": 3})
    entries = list(map(json.loads, (tmp_path / "rows").read_text().splitlines()))
    (row,) = report.rows_of({"entries": entries})
    assert entries[0] == {"skipped": "no_such_peer"}
    assert (row.title, row.plan_s, row.targets) == ("Work", 2.0, {"NumPy": 3})
    assert row.rivals["NumPy"].difference == 0.25


def test_rivals_take_turns():
    order = []
    harness.take_turns({name: lambda name=name: order.append(name) for name in "ab"}, 3, np.inf)
    assert "".join(name for name, _ in itertools.groupby(order)) == "ababab"


def test_a_target_is_held_against_the_fastest_mode_and_a_missing_peer_meets_none():
    page = report.markdown({"harmonic": run_of(TRANSFORM, {"skipped": "pymaster"})})
    assert (
        r"| Shear \| nside 8 | 2.00 ms | 250 ms | 1.50 s | 12 | 2.0e-07 | ducc0, slow mode 5.00; "
        "ducc0, fast mode 1.50 (target 2, **missed**); NumPy 2,000 (target 1,000, met); "
        "our old way 0.50; NaMaster (target 4, skipped) |"
    ) in page
    assert "Of 3 targets, 1 met, 1 missed, 1 skipped." in page
    assert "Skipped in harmonic, for lack of pymaster." in page


def test_losses_gradients_failures_and_each_machine_are_shown():
    page = report.markdown({"a": run_of(PLAIN, GRADIENT), "b": run_of(exit_code=-9, machine="X.")})
    assert r"| band_powers of \*maps\* | 1.00 ms | 0 (healpy) | healpy 0.50 |" in page
    assert "| Gradient of f | 4.00 ms | 4.00 (target 3, **missed**) |" in page
    for words in "**The topic b failed** (exit code -9)", "\n\nAn abacus.", "For b: X.":
        assert words in page


def test_the_plot_has_each_target_and_each_fastest_peer_but_not_our_own_code():
    axes = plot.ratio_figure({"a": run_of(TRANSFORM, PLAIN, GRADIENT)}).axes
    targets, rows = ([x for dots in ax.collections for x, _ in dots.get_offsets()] for ax in axes)
    assert targets == pytest.approx([1.5, 2000])
    assert rows == pytest.approx([1.5, 0.5])


def test_running_a_topic_again_replaces_only_its_rows(tmp_path):
    command.update(tmp_path, {"harmonic": run_of(TRANSFORM), "peaks": run_of(PLAIN)})
    command.update(tmp_path, {"harmonic": run_of(GRADIENT)})
    runs = json.loads((tmp_path / "rows.json").read_text())
    assert list(map(report.rows_of, runs.values())) == [[GRADIENT], [PLAIN]]
    assert (tmp_path / "table.md").read_text() == report.markdown(runs)
    assert (tmp_path / report.PLOT).read_bytes().startswith(b"\x89PNG")


def test_every_topic_exists_and_an_unknown_one_is_refused(capsys):
    for topic in command.TOPICS:
        assert "\ndef main(" in (command.ROOT / "benchmarks" / f"{topic}.py").read_text()
    with pytest.raises(SystemExit):
        command.main(["peeks"])
    assert "no topic is named peeks" in capsys.readouterr().err


TOPIC = """
import os
def main():
    assert "JAX_COMPILATION_CACHE_DIR" not in os.environ
    with open(os.environ[{variable!r}], "a") as file:
        print({row!r}, file=file)
    raise SystemExit({code})
"""


@pytest.mark.recipe
def test_the_command_goes_on_past_a_failure_and_says_so(tmp_path, monkeypatch, capsys):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks" / "__init__.py").touch()
    row = json.dumps(dataclasses.asdict(PLAIN))
    for topic, code in {"harmonic": 3, "peaks": 0}.items():
        source = TOPIC.format(variable=harness.ROWS_FILE, row=row, code=code)
        (tmp_path / "benchmarks" / f"{topic}.py").write_text(source)
    monkeypatch.setattr(command, "ROOT", tmp_path)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    assert command.main(["harmonic", "peaks"]) == 1
    assert capsys.readouterr().out.count("FAILED with exit code 3") == 1
    runs = json.loads((tmp_path / "build" / "benchmarks" / "rows.json").read_text())
    assert [(run["exit_code"], report.rows_of(run)) for run in runs.values()] == [
        (3, [PLAIN]),
        (0, [PLAIN]),
    ]
