"""Run a script and its replay in turns, and show how close they are."""

from argparse import ArgumentParser, Namespace

from torchtwin.cli.options import (
    add_allow_writes_option,
    add_import_option,
    add_step_options,
    add_user_command,
    add_without_option,
    at_least,
    figure,
)
from torchtwin.results.base import Result

EXAMPLE = "torchtwin verify --max-error 5 -- python train.py"


def add_arguments(parser: ArgumentParser) -> None:
    add_user_command(parser)
    parser.add_argument(
        "--max-error", type=figure("%"), metavar="PERCENT", help="exit with status 1 above this error"
    )
    parser.add_argument("--twin", metavar="INPUT", help="check this twin, instead of capturing a new one")
    parser.add_argument(
        "--seconds", type=figure("s"), default=10.0, metavar="S", help="time to take (default: 10)"
    )
    parser.add_argument("--threads", type=at_least(1), metavar="N", help="CPU threads for both sides")
    parser.add_argument(
        "--compile", action="store_true", help="leave torch.compile on, and compile the replay"
    )
    add_step_options(parser)
    add_import_option(parser)
    add_without_option(parser)
    add_allow_writes_option(parser)


def run(options: Namespace) -> Result:
    from torchtwin.api.verify import verify

    return verify(
        options.command,
        max_error=options.max_error,
        twin=options.twin,
        seconds=options.seconds,
        threads=options.threads,
        skip=options.skip,
        step_on=options.step_on,
        compile=options.compile,
        imports=options.imports,
        without=options.without,
        allow_writes=options.allow_writes,
    )
