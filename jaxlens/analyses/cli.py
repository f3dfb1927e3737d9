"""The `jaxlens` command."""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

import jax

from jaxlens.analyses import report
from jaxlens.analyses.csst import SIZES, run_csst
from jaxlens.io import read_shells

#: The paper's resolution. Finer shells are degraded to it as they are read.
_LARGEST_NSIDE = 512


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jaxlens", description="Weak lensing, from lightcone shells to a validated posterior."
    )
    run = parser.add_subparsers(dest="command", required=True).add_parser(
        "run", help="simulate, train, infer and validate"
    )
    run.add_argument("analysis", choices=["csst"], help="csst: the analysis of arXiv:2511.22851")
    run.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="a new or empty folder (default: jaxlens-csst, or jaxlens-csst-2, ... if that exists)",
    )
    run.add_argument(
        "--observe",
        type=Path,
        metavar="PATH",
        help="a folder of N-body shells in the Gower Street layout (default: observe a mock)",
    )
    run.add_argument(
        "--size",
        choices=SIZES,
        default="quick",
        help="quick (default) takes minutes on a CPU; full has the paper's shapes and needs a GPU",
    )
    run.add_argument("--seed", type=int, default=0, help="decides every random draw (default: 0)")
    return parser


def _unused_folder(stem: str) -> Path:
    names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return next(Path(name) for name in names if not Path(name).exists())


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, or the given arguments."""
    parser = _parser()
    options = parser.parse_args(arguments)
    out = options.out or _unused_folder(f"jaxlens-{options.analysis}")
    if not 0 <= options.seed < 2**32:
        parser.error(f"--seed must be from 0 to 2**32 - 1, not {options.seed}")
    try:
        shells = options.observe and read_shells(options.observe, max_nside=_LARGEST_NSIDE)
        results = run_csst(jax.random.key(options.seed), out, SIZES[options.size], shells)
    except (OSError, ValueError) as error:
        parser.exit(1, f"jaxlens: {error}\n")
    print(f"\n{report.table(results)}\n\nFigures, models and results.json are in {out}")
