"""The `jaxlens` command."""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

import jax

from jaxlens import io
from jaxlens.analyses import csst, des, report
from jaxlens.inference import ConvergenceError

#: The papers' resolution. Finer shells are degraded to it as they are read.
_LARGEST_NSIDE = 512


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jaxlens", description="Weak lensing, from lightcone shells to a validated posterior."
    )
    run = parser.add_subparsers(dest="command", required=True).add_parser(
        "run", help="simulate, train, infer and validate"
    )
    run.add_argument(
        "analysis", choices=["csst", "des"], help="csst: arXiv:2511.22851; des: arXiv:2403.02314"
    )
    run.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="a new or empty folder (default: jaxlens-ANALYSIS, with a number if that exists)",
    )
    run.add_argument(
        "--observe",
        type=Path,
        metavar="PATH",
        help="a folder of N-body shells in the Gower Street layout (default: observe a mock)",
    )
    run.add_argument(
        "--size",
        choices=csst.SIZES,
        default="quick",
        help="quick (default) takes minutes on a CPU; full has the paper's shapes and needs a GPU",
    )
    run.add_argument("--seed", type=int, default=0, help="decides every random draw (default: 0)")
    survey = run.add_argument_group("the survey, for des")
    survey.add_argument(
        "--mask", type=Path, metavar="FILE", help="a HEALPix FITS footprint (default: DES-like)"
    )
    survey.add_argument(
        "--nz",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="the n(z) of four bins: a 2point FITS file, or text files (default: DES-like)",
    )
    survey.add_argument("--nz-name", metavar="NAME", help="the FITS table, if there are several")
    survey.add_argument(
        "--z-column", choices=["centre", "lower_edge"], help="what the redshifts in text files are"
    )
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
    if options.analysis != "des" and (options.mask or options.nz):
        parser.error("--mask and --nz apply only to des")
    if not options.nz and (options.nz_name or options.z_column):
        parser.error("--nz-name and --z-column describe the files of --nz")
    try:
        text = _run(options, out)
    except (OSError, ValueError, ConvergenceError) as error:
        parser.exit(1, f"jaxlens: {error}\n")
    print(f"\n{text}\n\nFigures, models and results.json are in {out}")


def _run(options: argparse.Namespace, out: Path) -> str:
    key = jax.random.key(options.seed)
    shells = options.observe and io.read_shells(options.observe, max_nside=_LARGEST_NSIDE)
    if options.analysis == "csst":
        return report.table(csst.run_csst(key, out, csst.SIZES[options.size], shells))
    mask = options.mask and io.read_mask(options.mask)
    nz = options.nz and io.read_nz(options.nz, options.z_column, name=options.nz_name)
    return des.table(des.run_des(key, out, des.SIZES[options.size], shells, mask=mask, nz=nz))
