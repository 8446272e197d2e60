"""Score parallel strategies on speed, memory, energy and code.

Each strategy's script is checked against the baseline's loss and gradient norm. It runs for real where this
machine allows, and is emulated or estimated beyond that. `torchtwin compare reference` needs no code.
"""

from argparse import ArgumentParser, Namespace

from torchtwin.cli.options import add_allow_writes_option, at_least
from torchtwin.results.base import Result

EXAMPLE = "torchtwin compare suite.toml -o scores.csv -o scores.md"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("suite", metavar="SUITE.toml", help="a suite file, or `reference` for the ready one")
    parser.add_argument(
        "-o",
        "--output",
        action="append",
        default=[],
        metavar="FILE",
        help="also write a .json, .csv or .md file",
    )
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")
    parser.add_argument("--cluster", metavar="FILE", help="a cluster file or preset, in place of the suite's")
    parser.add_argument(
        "--devices",
        type=at_least(1),
        metavar="N",
        help="ranks to run for real (default: the GPUs, or the cores)",
    )
    parser.add_argument("--fresh", action="store_true", help="do not resume an unfinished compare")
    parser.add_argument(
        "--strict", action="store_true", help="exit with 1 unless every strategy passes the gate"
    )
    add_allow_writes_option(parser)


def run(options: Namespace) -> Result:
    from torchtwin.api.compare import compare

    return compare(
        options.suite,
        output=options.output,
        force=options.force,
        cluster=options.cluster,
        devices=options.devices,
        fresh=options.fresh,
        strict=options.strict,
        allow_writes=options.allow_writes,
    )
