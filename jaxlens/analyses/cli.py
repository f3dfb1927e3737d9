"""The arguments of the `jaxlens` command. They are checked before JAX is imported."""

import argparse
from collections.abc import Sequence
from pathlib import Path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jaxlens", description="Weak lensing, from lightcone shells to a validated posterior."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="simulate, train and validate; run it again to resume")
    run.add_argument(
        "analysis", choices=["csst", "des"], help="csst: arXiv:2511.22851; des: arXiv:2403.02314"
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
        choices=["quick", "full"],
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


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, or the given arguments."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if not 0 <= options.seed < 2**32:
        parser.error(f"--seed must be from 0 to 2**32 - 1, not {options.seed}")
    if options.command == "run" and options.distributed and not options.out:
        parser.error("--distributed needs --out, a folder that every process sees")

    from jaxlens.analyses.commands import execute

    execute(parser, options)
