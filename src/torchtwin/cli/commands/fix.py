"""Rewrite slow patterns, and prove that the results stay the same.

It prints a diff. Your files change only with --write.
"""

from argparse import ArgumentParser, Namespace

from torchtwin.cli.options import add_allow_writes_option, add_step_options, add_user_command, figure
from torchtwin.results.base import Result

EXAMPLE = "torchtwin fix --write -- python train.py"


def add_arguments(parser: ArgumentParser) -> None:
    add_user_command(parser)
    parser.add_argument("--write", action="store_true", help="change the files: all of them, or none")
    parser.add_argument(
        "--seconds", type=figure("s"), default=4.0, metavar="S", help="time for the timing (default: 4)"
    )
    parser.add_argument("--target", metavar="NAME", help="the GPU on which to price transfers")
    add_step_options(parser)
    add_allow_writes_option(parser)


def run(options: Namespace) -> Result:
    from torchtwin.api.fix import fix

    return fix(
        options.command,
        write=options.write,
        seconds=options.seconds,
        target=options.target,
        skip=options.skip,
        step_on=options.step_on,
        allow_writes=options.allow_writes,
    )
