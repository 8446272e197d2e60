"""Write any input as a twin, as Chakra files or as a Perfetto timeline."""

from argparse import ArgumentParser, Namespace

from torchtwin.cli.options import (
    add_anonymize_option,
    add_inputs,
    add_output,
    add_part_options,
    add_rank_option,
)
from torchtwin.results.base import Result

EXAMPLE = "torchtwin convert et.json kineto.json -o job.twin --anonymize"


def add_arguments(parser: ArgumentParser) -> None:
    add_inputs(parser)
    add_output(parser, "OUT", "the file to write; for Chakra, a folder or a name that ends in .et")
    parser.add_argument(
        "--to", choices=["twin", "chakra", "perfetto"], help="default: by OUT's suffix, or twin"
    )
    add_anonymize_option(parser)
    add_part_options(parser)
    add_rank_option(parser, "keep this one rank")


def run(options: Namespace) -> Result:
    from torchtwin.api.convert import convert

    return convert(
        options.inputs,
        options.output,
        to=options.to,
        anonymize=options.anonymize,
        only=options.only,
        ops=options.ops,
        phase=options.phase,
        rank=options.rank,
        salvage=options.salvage,
        force=options.force,
    )
