"""Time single operators on this machine's GPU or CPU, and write a target for `estimate`.

It takes about a minute. Keep the machine otherwise idle.
"""

from argparse import ArgumentParser, Namespace

from torchtwin.cli.options import add_output, at_least
from torchtwin.results.base import Result

EXAMPLE = "torchtwin calibrate device -o here.toml"


def add_arguments(parser: ArgumentParser) -> None:
    add_output(parser, "FILE", "the target file to write")
    parser.add_argument("--device", metavar="D", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument("--threads", type=at_least(1), metavar="N", help="for a CPU (default: PyTorch's own)")
    parser.add_argument("--quick", action="store_true", help="time small operators only, to try things out")


def run(options: Namespace) -> Result:
    from torchtwin.api.calibrate_device import calibrate_device

    return calibrate_device(
        output=options.output,
        device=options.device,
        threads=options.threads,
        quick=options.quick,
        force=options.force,
    )
