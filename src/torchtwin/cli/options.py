"""Arguments that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable


def add_inputs(parser: ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="twins, traces, or folders of them")
    parser.add_argument("--salvage", action="store_true", help="read what is whole of a damaged trace")


def add_output(parser: ArgumentParser, metavar: str, help: str, *, required: bool = True) -> None:
    parser.add_argument("-o", "--output", required=required, metavar=metavar, help=help)
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")


def add_user_command(parser: ArgumentParser) -> None:
    """The words after `--`, which arrive as `options.command`."""
    parser.set_defaults(takes_command=True)
    parser.usage = "%(prog)s [options] -- COMMAND"


def add_step_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--skip", type=at_least(0), metavar="N", help="warm-up steps to let pass (default: 2)"
    )
    parser.add_argument(
        "--step-on",
        metavar="MODULE",
        help="begin a step at each call of this module (a class name or a dotted path), "
        "or 'optimizer' to wait for optimizer steps",
    )


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        try:
            if int(text) >= least:
                return int(text)
        except ValueError:
            pass
        raise ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")

    return whole_number
