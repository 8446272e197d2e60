"""Write a twin or a trace as one HTML page, which works offline.

It has a timeline of every rank, time by operator and module, a roofline, and memory over the step.
"""

from argparse import ArgumentParser, Namespace

from torchtwin.cli.options import add_inputs, add_output, add_rank_option
from torchtwin.results.base import Result

EXAMPLE = "torchtwin report job.twin -o job.html"


def add_arguments(parser: ArgumentParser) -> None:
    add_inputs(parser)
    add_output(parser, "FILE.html", "the page to write")
    add_rank_option(parser, "the rank to break down (default: the first)")


def run(options: Namespace) -> Result:
    from torchtwin.api.report import report

    return report(
        options.inputs, options.output, rank=options.rank, salvage=options.salvage, force=options.force
    )
