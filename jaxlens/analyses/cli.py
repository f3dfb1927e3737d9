"""The `jaxlens` command."""

import argparse
import dataclasses
import itertools
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jaxlens import io
from jaxlens.analyses import csst, des, job, report
from jaxlens.analyses.csst.mocks import LARGEST_NSIDE
from jaxlens.analyses.trained import recipe_of
from jaxlens.inference import ConvergenceError

#: Each analysis's package, its function, the table of its results, and what applies it.
_RECIPES: dict[str, Any] = {
    "csst": (csst, csst.run_csst, report.table, csst.TrainedCsst),
    "des": (des, des.run_des, des.table, des.TrainedDes),
}
#: What the library's words mean on the command line.
_HINTS = {
    "max_gigabytes|memory_gb": "To need less, lower size.nside in the file of --config.",
    "cosmology=": "Put parameters.csv or gower_street_runs.csv beside the runs, or set runs.table.",
    r"differs in .*\bkey\b": "The key is that of --seed.",
    r"differs in .*\b(noise|share|variance|seen)\b": "The catalogue or the mask has changed.",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jaxlens", description="Weak lensing, from lightcone shells to a validated posterior."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="simulate, train and validate; run it again to resume")
    run.add_argument(
        "analysis", choices=_RECIPES, help="csst: arXiv:2511.22851; des: arXiv:2403.02314"
    )
    run.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="a new or empty folder, or that of a job to resume "
        "(default: jaxlens-ANALYSIS, with a number if that is taken)",
    )
    run.add_argument("--config", type=Path, metavar="FILE", help="a TOML file of your survey")
    run.add_argument(
        "--runs",
        type=Path,
        metavar="DIR",
        help="a folder of N-body runs to train and test on (default: lognormal skies)",
    )
    run.add_argument(
        "--observe",
        type=Path,
        metavar="PATH",
        help="one N-body run to observe (default: observe a mock)",
    )
    run.add_argument(
        "--size",
        choices=csst.SIZES,
        default="quick",
        help="quick (default) takes minutes on a CPU; full has the paper's shapes and needs a GPU",
    )
    run.add_argument(
        "--multiplane",
        action="store_true",
        help="trace rays through the shells, in place of the Born approximation",
    )
    run.add_argument(
        "--distributed",
        action="store_true",
        help="be one of several processes that SLURM or Open MPI started, through jax.distributed",
    )
    survey = run.add_argument_group("keys of [survey], which replace those of --config")
    survey.add_argument(
        "--mask", type=_absolute, metavar="FILE", help="a HEALPix FITS footprint, for des"
    )
    survey.add_argument(
        "--nz", type=_absolute, nargs="+", metavar="FILE", help="2point FITS, sacc, or text files"
    )
    survey.add_argument("--nz-name", metavar="NAME", help="the FITS table, if there are several")
    survey.add_argument(
        "--z-column", choices=["centre", "lower_edge"], help="what the redshifts in text files are"
    )

    infer = commands.add_parser("infer", help="apply a finished run to a shape catalogue")
    infer.add_argument("trained", type=Path, metavar="DIR", help="the folder of that run")
    infer.add_argument("catalogue", type=Path, nargs="+", metavar="FILE", help="the catalogue")
    infer.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="a new or empty folder (default: jaxlens-posterior, with a number if that is taken)",
    )
    for command in run, infer:
        command.add_argument(
            "--seed", type=int, default=0, help="decides every random draw (default: 0)"
        )
    return parser


def _absolute(name: str) -> Path:
    return Path(name).expanduser().absolute()


def _free_folder(stem: str) -> Path:
    """The first that is absent, or that holds an unfinished job."""

    def is_free(folder: Path) -> bool:
        started, finished = ((folder / name).exists() for name in (job.DESCRIPTION, job.RESULTS))
        return not folder.exists() or (started and not finished)

    names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return next(filter(is_free, map(Path, names)))


def _each_kind_once() -> Any:
    """A `warnings.showwarning` that skips a warning whose figures alone are new."""
    shown = set()

    def show(message: Any, *_: Any) -> None:
        if (kind := re.sub(r"[\d.]+", "", str(message))) not in shown:
            shown.add(kind)
            print(f"jaxlens: warning: {message}", file=sys.stderr)

    return show


def _hint(message: str) -> str:
    return "".join(f"\n{hint}" for words, hint in _HINTS.items() if re.search(words, message))


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, or the given arguments."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if not 0 <= options.seed < 2**32:
        parser.error(f"--seed must be from 0 to 2**32 - 1, not {options.seed}")
    running = options.command == "run"
    if running and options.distributed and not options.out:
        parser.error("--distributed needs --out, a folder that every process sees")
    out = options.out or _free_folder(f"jaxlens-{options.analysis if running else 'posterior'}")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _each_kind_once()
            text = _run(options, out) if running else _infer(options, out)
    except (OSError, ValueError, ConvergenceError) as error:
        parser.exit(1, f"jaxlens: {error}{_hint(str(error))}\n")
    if jax.process_index() == 0:
        print(f"\n{text}\n\nThe figures and results.json are in {out}")


def _run(options: argparse.Namespace, out: Path) -> str:
    package, run, table, _ = _RECIPES[options.analysis]
    survey = {n: x for n in ("mask", "nz", "nz_name", "z_column") if (x := getattr(options, n))}
    config = package.Config.read(options.config, survey)
    if options.distributed:
        jax.distributed.initialize()
    shells = options.observe and io.read_shells(options.observe, max_nside=LARGEST_NSIDE)
    key, size = jax.random.key(options.seed), package.SIZES[options.size]
    size = dataclasses.replace(size, multiplane=options.multiplane)
    return table(run(key, out, size, shells, config=config, runs=options.runs))


def _infer(options: argparse.Namespace, out: Path) -> str:
    trained = _RECIPES[recipe_of(options.trained)][-1](options.trained)
    return report.table(trained.infer(jax.random.key(options.seed), options.catalogue, out))
