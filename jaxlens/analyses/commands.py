"""What `jaxlens run` and `jaxlens infer` do."""

import argparse
import dataclasses
import itertools
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import jax

from jaxlens import io
from jaxlens.analyses import csst, des, job, report
from jaxlens.analyses.cache import compilation_cache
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


def execute(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    """Print a command's results, or end with the cause of its failure."""
    running = options.command == "run"
    out = options.out or _free_folder(f"jaxlens-{options.analysis if running else 'posterior'}")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _each_kind_once()
            with compilation_cache():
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
