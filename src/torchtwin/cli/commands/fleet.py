"""Find where a fleet's time goes, and pick the jobs that represent it.

Reads every trace and twin under a folder, side by side, and goes on where an earlier run stopped.
"""

from argparse import ArgumentParser, Namespace

from torchtwin.cli.options import add_anonymize_option, add_output, at_least
from torchtwin.results.base import Result

EXAMPLE = "torchtwin fleet traces/ --pick 8 -o suite/"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a folder of traces and twins, searched to any depth")
    parser.add_argument("--pick", type=at_least(1), default=5, metavar="N", help="jobs to pick (default: 5)")
    add_output(parser, "SUITE_DIR", "write the picked jobs as a suite for `replay`", required=False)
    add_anonymize_option(parser)
    parser.add_argument(
        "--weight-by",
        choices=("time", "devices", "jobs"),
        default="time",
        help="what a job counts for: the operator time of its step (default), its world size, or one",
    )
    parser.add_argument(
        "--workers", type=at_least(1), metavar="N", help="processes (default: one for each core)"
    )
    parser.add_argument(
        "--cache", metavar="DIR", help="where to keep progress (default: ~/.cache/torchtwin/fleet)"
    )
    parser.add_argument("--salvage", action="store_true", help="read what is whole of damaged traces")


def run(options: Namespace) -> Result:
    from torchtwin.api.fleet import fleet

    return fleet(
        options.folder,
        pick=options.pick,
        output=options.output,
        anonymize=options.anonymize,
        weight_by=options.weight_by,
        workers=options.workers,
        cache=options.cache,
        salvage=options.salvage,
        force=options.force,
    )
