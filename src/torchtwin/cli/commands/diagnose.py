"""Find what slows a step, and the lines to blame.

Give a command, to run it for a few steps; or Python files, for what the source alone shows; or traces,
with the Python files whose lines they name.
"""

from argparse import ArgumentParser, Namespace

from torchtwin.cli.options import add_allow_writes_option, add_rank_option, add_step_options, figure
from torchtwin.results.base import Result

EXAMPLE = "torchtwin diagnose -- python train.py"


def add_arguments(parser: ArgumentParser) -> None:
    parser.set_defaults(takes_command=True, command_is_optional=True)
    parser.usage = "%(prog)s [options] (-- COMMAND | INPUT... | FILE.py...)"
    parser.add_argument(
        "inputs", nargs="*", metavar="INPUT", help="Python files, twins, traces, or folders of them"
    )
    parser.add_argument(
        "--against",
        action="append",
        metavar="INPUT",
        help="another run, to compare line by line; repeat it for a run in several files",
    )
    parser.add_argument(
        "--fail-over",
        type=figure("ms"),
        metavar="MS",
        help="exit with status 1 if a finding costs more; 0 allows none",
    )
    parser.add_argument("--target", metavar="NAME", help="the GPU on which to price transfers")
    parser.add_argument("--salvage", action="store_true", help="read what is whole of a damaged trace")
    add_rank_option(parser, "the rank of a trace to look at (default: the first)")
    add_step_options(parser)
    add_allow_writes_option(parser)


def run(options: Namespace) -> Result:
    from torchtwin.api.diagnose import diagnose

    return diagnose(
        options.inputs,
        command=options.command,
        against=options.against,
        fail_over=options.fail_over,
        target=options.target,
        rank=options.rank,
        skip=options.skip,
        step_on=options.step_on,
        salvage=options.salvage,
        allow_writes=options.allow_writes,
    )
