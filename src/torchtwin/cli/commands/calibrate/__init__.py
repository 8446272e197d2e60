"""Measure hardware, and write the file that describes it."""

import pkgutil
from argparse import SUPPRESS, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from importlib import import_module

from torchtwin.results.base import Result

EXAMPLE = "torchtwin calibrate network -o cluster.toml one_node.log many_nodes.log"


def add_arguments(parser: ArgumentParser) -> None:
    """Each module of this package is a subcommand, and is written as a command is."""
    subparsers = parser.add_subparsers(title="what to measure", metavar="WHAT", required=True)
    for entry in pkgutil.iter_modules(__path__):
        module = import_module(f"{__name__}.{entry.name}")
        description = module.__doc__ or ""
        subparser = subparsers.add_parser(
            entry.name,
            help=description.partition("\n")[0],
            description=description,
            epilog=f"example:\n  {module.EXAMPLE}",
            formatter_class=RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(subparser)
        # With no default of its own, it leaves a --json before the subcommand in force.
        subparser.add_argument(
            "--json", action="store_true", default=SUPPRESS, help="print one JSON object and nothing else"
        )
        subparser.set_defaults(calibrate=module.run)


def run(options: Namespace) -> Result:
    result: Result = options.calibrate(options)
    return result
