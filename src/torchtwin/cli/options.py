"""Arguments, and kinds of value, that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from typing import TypeVar

from torchtwin.errors import TorchtwinError
from torchtwin.typed import units

T = TypeVar("T")


def parsed_by(parse: Callable[[str], T]) -> Callable[[str], T]:
    """A `type=` whose refusal comes out with the name of its flag."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except TorchtwinError as error:
            raise ArgumentTypeError(str(error)) from None

    return convert


def at_least(least: int) -> Callable[[str], int]:
    return parsed_by(lambda text: units.parse_count(text, least))


def figure(unit: str) -> Callable[[str], float]:
    """A number of 0 or more, in `unit` or in another of its kind."""
    return parsed_by(lambda text: units.parse_number(text, unit))


def list_of(convert: Callable[[str], T]) -> Callable[[str], list[T]]:
    return parsed_by(lambda text: [convert(item) for item in units.split_list(text)])


ranks = parsed_by(units.parse_ranks)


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


def add_allow_writes_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--allow-writes",
        action="append",
        default=[],
        metavar="PATH",
        help="let the script's writes under PATH reach the real files; may be repeated",
    )


def add_step_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--skip", type=at_least(0), metavar="N", help="take the step after N others, whatever follows it"
    )
    parser.add_argument(
        "--step-on",
        metavar="MODULE",
        help="begin a step at each call of this module (a class name or a dotted path), "
        "or 'optimizer' to wait for optimizer steps",
    )


def add_part_options(parser: ArgumentParser) -> None:
    parser.add_argument("--only", metavar="LABEL", help="keep one label or module (a name, class or glob)")
    parser.add_argument("--ops", metavar="GLOB", help="keep the operators that match, such as 'aten::*mm'")
    parser.add_argument(
        "--phase",
        type=str.lower,
        choices=["forward", "backward", "optimizer", "loading"],
        help="keep one phase",
    )


def add_without_option(parser: ArgumentParser) -> None:
    parser.add_argument("--without", metavar="GLOB", help="leave out the operators that match")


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
