"""Run a distributed script among ranks that are emulated.

It runs for real as one rank, or a few. Collectives take the time that the cluster would need,
and overlap with compute as they would there. Losses and weights from such a run mean nothing.
"""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from torchtwin.cli.options import (
    add_allow_writes_option,
    add_step_options,
    add_user_command,
    at_least,
    figure,
    list_of,
    ranks,
)
from torchtwin.results.base import Result

EXAMPLE = "torchtwin emulate --world-size 64 --cluster dgx-h100 -- python train.py"


def add_arguments(parser: ArgumentParser) -> None:
    add_user_command(parser)
    parser.add_argument(
        "--world-size",
        required=True,
        type=list_of(ranks),
        metavar="N[,N...]",
        help="ranks in all; one run for each",
    )
    parser.add_argument("--cluster", required=True, metavar="FILE", help="a cluster file, or a preset's name")
    parser.add_argument(
        "--real-ranks", type=_rank_list, default=[0], metavar="LIST", help="such as 0,1 or 0-3 (default: 0)"
    )
    parser.add_argument(
        "--peers", action="append", metavar="TWIN", help="a capture of the job, for a pipeline's other stages"
    )
    what_if = parser.add_argument_group("what if")
    what_if.add_argument(
        "--bandwidth",
        type=list_of(str),
        default=[],
        metavar="RATE[,RATE...]",
        help="each GPU's bandwidth between nodes (inside one, if the world fits there), such as 100Gbit/s",
    )
    what_if.add_argument(
        "--straggler",
        type=figure("x"),
        default=1.0,
        metavar="FACTOR",
        help="one rank computes this many times as long",
    )
    what_if.add_argument(
        "--jitter",
        type=figure("%"),
        default=0.0,
        metavar="PERCENT",
        help="how much each rank's compute varies",
    )
    parser.add_argument("--steps", type=at_least(1), metavar="N", help="stop the script after timing N steps")
    parser.add_argument(
        "--seconds",
        type=figure("s"),
        default=60,
        metavar="N",
        help="or after N seconds of steps (default: 60)",
    )
    add_step_options(parser)
    parser.add_argument(
        "--timeout",
        type=figure("s"),
        default=30,
        metavar="SECONDS",
        help="how long a real rank waits for another (default: 30)",
    )
    add_allow_writes_option(parser)


def run(options: Namespace) -> Result:
    from torchtwin.api.emulate import emulate

    return emulate(
        options.command,
        world_size=options.world_size,
        cluster=options.cluster,
        real_ranks=options.real_ranks,
        peers=options.peers,
        bandwidth=options.bandwidth,
        straggler=options.straggler,
        jitter=options.jitter,
        steps=options.steps,
        seconds=options.seconds,
        skip=options.skip,
        step_on=options.step_on,
        timeout=options.timeout,
        allow_writes=options.allow_writes,
    )


def _rank_list(text: str) -> list[int]:
    listed: list[int] = []
    for item in text.replace(" ", "").split(","):
        span = re.fullmatch(r"(\d{1,7})(?:-(\d{1,7}))?", item)
        if not span or int(span[2] or span[1]) < int(span[1]):
            raise ArgumentTypeError(f"{text!r} is not a list of ranks such as 0,1 or 0-3")
        listed += range(int(span[1]), int(span[2] or span[1]) + 1)
    return listed
