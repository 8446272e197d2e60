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


def amount(text: str) -> float:
    try:
        if 0 <= (value := float(text.removesuffix("%"))) < float("inf"):
            return value
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number of 0 or more")


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        try:
            if int(text) >= least:
                return int(text)
        except ValueError:
            pass
        raise ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")

    return whole_number


def add_part_options(parser: ArgumentParser) -> None:
    parser.add_argument("--only", metavar="LABEL", help="keep one label or module (a name, class or glob)")
    parser.add_argument("--ops", metavar="GLOB", help="keep the operators that match, such as 'aten::*mm'")
    parser.add_argument(
        "--phase", choices=["forward", "backward", "optimizer", "loading"], help="keep one phase"
    )


def add_rank_option(parser: ArgumentParser, help: str) -> None:
    parser.add_argument("--rank", type=at_least(0), metavar="N", help=help)


def add_anonymize_option(parser: ArgumentParser) -> None:
    parser.add_argument("--anonymize", action="store_true", help="remove names, paths and telling constants")


def add_import_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="load custom operators from a module, a .py file or a shared library",
    )


def add_dtype_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        dest="dtypes",
        action="append",
        default=[],
        type=_dtype_swap,
        metavar="OLD=NEW",
        help="swap a type that is slow or missing here, such as float16=float32",
    )


def _dtype_swap(text: str) -> tuple[str, str]:
    old, equals, new = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"{text!r} is not of the form OLD=NEW, such as float16=float32")
    return old, new
