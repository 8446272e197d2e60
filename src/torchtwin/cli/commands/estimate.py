"""Estimate a step's time, power, energy and memory on a GPU that is not here.

`torchtwin targets` lists the GPUs. Give several to compare them.
"""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path

from torchtwin.cli.options import add_inputs, at_least
from torchtwin.results.base import Result

EXAMPLE = "torchtwin estimate step.twin --target h100-sxm --sweep"


def add_arguments(parser: ArgumentParser) -> None:
    add_inputs(parser)
    parser.add_argument(
        "--target",
        action="append",
        required=True,
        metavar="NAME|FILE",
        help="a GPU, a target file or 'all'; repeat it, or separate names with commas",
    )
    parser.add_argument("--clock", type=_figure("MHz"), metavar="MHZ", help="lock the clock")
    parser.add_argument("--power-limit", type=_figure("W"), metavar="W", help="lower the power limit")
    parser.add_argument(
        "--host-us",
        type=_figure("us"),
        metavar="US",
        help="the host's time for each operator, in place of the target's and the twin's own (0: CUDA graphs)",
    )
    parser.add_argument("--sweep", action="store_true", help="show time against energy over the clocks")
    parser.add_argument(
        "--max-slowdown",
        type=_figure("%"),
        metavar="PERCENT",
        help="sweep, and allow the cheapest clock this slowdown (default: 5)",
    )
    parser.add_argument(
        "--price", action="append", type=_price, metavar="NAME=COST", help="what an hour of a target costs"
    )
    parser.add_argument(
        "--rank", type=at_least(0), metavar="N", help="the rank to estimate (default: the first)"
    )


def run(options: Namespace) -> Result:
    from torchtwin.api.estimate import estimate

    lists = ([given] if Path(given[:255]).is_file() else given.split(",") for given in options.target)
    return estimate(
        options.inputs,
        [name.strip() for names in lists for name in names if name.strip()],
        clock=options.clock,
        power_limit=options.power_limit,
        host_us=options.host_us,
        sweep=options.sweep,
        max_slowdown=options.max_slowdown,
        prices=dict(options.price or ()),
        rank=options.rank,
        salvage=options.salvage,
    )


def _figure(unit: str) -> Callable[[str], float]:
    def number(text: str) -> float:
        try:
            return float(text.strip().lower().removesuffix(unit.lower()))
        except ValueError:
            raise ArgumentTypeError(f"{text!r} is not a number of {unit}") from None

    return number


def _price(text: str) -> tuple[str, float]:
    name, _, cost = text.rpartition("=")
    try:
        if name:
            return name, float(cost.strip().lstrip("$€£"))
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a price such as h100-sxm=2.50")
