"""Record a step of an unchanged script as a twin."""

from argparse import ArgumentParser, Namespace

from torchtwin.cli.options import (
    add_allow_writes_option,
    add_output,
    add_step_options,
    add_user_command,
    at_least,
    ranks,
)
from torchtwin.results.base import Result

EXAMPLE = "torchtwin capture -o job.twin -- python train.py --batch 32"


def add_arguments(parser: ArgumentParser) -> None:
    add_user_command(parser)
    add_output(parser, "FILE", "the twin to write")
    add_step_options(parser)
    parser.add_argument(
        "--steps", type=at_least(1), default=1, metavar="N", help="steps to record (default: 1)"
    )
    parser.add_argument(
        "--fake", action="store_true", help="run a CUDA script with no GPU and no memory for its tensors"
    )
    parser.add_argument(
        "--world-size", type=ranks, metavar="N", help="record a job of N ranks (implies --fake)"
    )
    parser.add_argument(
        "--keep-running", action="store_true", help="let the script run to its end, and write for real"
    )
    add_allow_writes_option(parser)


def run(options: Namespace) -> Result:
    from torchtwin.api.capture import capture

    return capture(
        options.command,
        options.output,
        skip=options.skip,
        steps=options.steps,
        step_on=options.step_on,
        fake=options.fake,
        world_size=options.world_size,
        keep_running=options.keep_running,
        force=options.force,
        allow_writes=options.allow_writes,
    )
