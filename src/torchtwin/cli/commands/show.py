"""Show where a step's time, FLOPs, bytes and memory go."""

from argparse import ArgumentParser, Namespace

from torchtwin.cli.options import add_inputs, add_rank_option
from torchtwin.results.base import Result

EXAMPLE = "torchtwin show job.twin"


def add_arguments(parser: ArgumentParser) -> None:
    add_inputs(parser)
    add_rank_option(parser, "the rank to show (default: the first)")


def run(options: Namespace) -> Result:
    from torchtwin.api.show import show

    return show(options.inputs, rank=options.rank, salvage=options.salvage)
