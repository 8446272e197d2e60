"""What commands are declared with: kinds of value, and the options that several share."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import click

from torchtwin.errors import TorchtwinError
from torchtwin.files import units

COMPLETING = "_TORCHTWIN_COMPLETE"
_PATH_WORDS = re.compile("FILE|DIR|PATH|INPUT|TWIN|OUT")


class Command(click.Command):
    """It calls the public function of its name. Options that are not given keep that function's defaults."""

    def __init__(self, name: str, about: str, example: str, *params: click.Parameter) -> None:
        epilog = f"\b\nExample:\n  torchtwin {name} {example}".rstrip()
        shared = [
            flag("--json", "print one JSON object and nothing else"),
            flag("-h --help", "show this help"),
        ]
        super().__init__(name, help=about, epilog=epilog, params=[*params, *shared], add_help_option=False)
        self.words, self.summary = name.split(), about.partition("\n")[0]
        self.example = f"torchtwin {name} {example}".rstrip()


def option(
    names: str, metavar: str, help: str, parse: Callable[[str], object] = str, **more: Any
) -> click.Option:
    """`names` are its flags, and then its argument's name if that differs."""
    return click.Option(names.split(), metavar=metavar, help=help, type=_Parsed(parse), **more)


def flag(names: str, help: str, **more: Any) -> click.Option:
    return click.Option(names.split(), is_flag=True, default=None, help=help, **more)


def count(names: str, help: str, least: int = 1, **more: Any) -> click.Option:
    return option(names, "N", help, partial(units.parse_count, least=least), **more)


def number(names: str, unit: str, help: str) -> click.Option:
    """0 or more, in `unit` or in another of its kind."""
    return option(
        names,
        {"%": "PERCENT", "x": "FACTOR"}.get(unit, unit.upper()),
        help,
        partial(units.parse_number, unit=unit),
    )


def choice(names: str, choices: str, help: str) -> click.Option:
    return click.Option(names.split(), type=click.Choice(choices.split(), case_sensitive=False), help=help)


def pairs(
    names: str,
    metavar: str,
    help: str,
    key: Callable[[str], object] = str,
    value: Callable[[str], object] = str,
    bare: bool = False,
) -> click.Option:
    """A repeated KEY=VALUE, which arrives as a mapping. A `bare` value has the key ""."""

    def pair(text: str) -> tuple[object, object]:
        before, _, after = text.rpartition("=")
        if not before and not bare:
            raise TorchtwinError(f"{text!r} is not of the form {metavar}.")
        return key(before), value(after)

    return option(names, metavar, help, pair, multiple=True, callback=lambda _, __, given: dict(given))


def list_of(parse: Callable[[str], object]) -> Callable[[str], list[object]]:
    return lambda text: list(map(parse, units.split_list(text)))


def words(name: str, metavar: str, *, required: bool = False) -> click.Argument:
    return click.Argument([name], metavar=metavar, nargs=-1, required=required, type=_Parsed(str))


def output(metavar: str, help: str, **more: Any) -> click.Option:
    return option("-o --output", metavar, help, **{"required": True, **more})


class _Parsed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    name = "value"

    def __init__(self, parse: Callable[[str], object]) -> None:
        self._parse = parse

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> object:
        try:
            return self._parse(value)
        except TorchtwinError as error:
            self.fail(str(error), param, ctx)

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[Any]:
        from click.shell_completion import CompletionItem

        before, comma, last = incomplete.rpartition(",")
        if names := [name for name in _names_for(param) if name.startswith(last.lower())]:
            return [CompletionItem(before + comma + name) for name in names]
        is_path = isinstance(param, click.Argument) or _PATH_WORDS.search(param.metavar or "")
        return [CompletionItem(incomplete, type="file")] if is_path else []


def _names_for(param: click.Parameter) -> Iterable[str]:
    if param.name == "cluster":
        from torchtwin.hardware.cluster_files import preset_names

        return preset_names()
    if param.name == "target":
        from torchtwin.hardware.gpus import catalog

        return catalog.boards()
    return ()


FORCE = flag("--force", "replace outputs that exist")
PAGE = (option("--html", "FILE", "also write the result as one offline page"), FORCE)
SALVAGE = flag("--salvage", "read what is whole of a damaged trace")
INPUTS = (words("inputs", "INPUT...", required=True), SALVAGE)
ANONYMIZE = flag("--anonymize", "remove names, paths and telling constants")
CLUSTER = option("--cluster", "FILE", "a cluster file, or a preset's name", required=True)
MODEL = click.Argument(["config"], metavar="MODEL", type=_Parsed(str))
USER_COMMAND = words("command", "-- COMMAND")
ALLOW_WRITES = option(
    "--allow-writes", "PATH", "let the script's writes under PATH reach the real files", multiple=True
)
SCRIPT = (
    USER_COMMAND,
    count("--skip", "take the step after N others, whatever follows it", least=0),
    option(
        "--step-on",
        "MODULE",
        "begin a step at each call of this module (a class name or a dotted path), or 'optimizer'",
    ),
    ALLOW_WRITES,
)
PART = (
    option("--only", "LABEL", "keep one label or module (a name, class or glob)"),
    option("--ops", "GLOB", "keep the operators that match, such as 'aten::*mm'"),
    choice("--phase", "forward backward optimizer loading", "keep one phase"),
)
AGAINST = option(
    "--against", "INPUT", "the earlier or other run; repeat it for a run in several files", multiple=True
)
