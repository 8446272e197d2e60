"""Parses the command line, runs one command, and turns its outcome into text and an exit status."""

import gc
import os
import pkgutil
import signal
import sys
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module

from torchtwin import __version__, progress
from torchtwin.api.page_file import check_page
from torchtwin.cli import commands
from torchtwin.cli.console import ProgressLine, print_message, print_result
from torchtwin.errors import TorchtwinError
from torchtwin.results.base import Result

DONE, THRESHOLD_MISSED, BAD_INPUT, INTERRUPTED, PIPE_CLOSED = 0, 1, 2, 130, 141

_COMMANDS_WITH_PAGES = (
    "show",
    "replay",
    "verify",
    "estimate",
    "emulate",
    "plan",
    "diagnose",
    "fix",
    "fleet",
    "compare",
)


def main(arguments: Sequence[str]) -> int:
    try:
        options = _parse(list(arguments))
        page = _take_page_option(options)
        result = _run_command(options)
        if not result.is_printed_elsewhere:
            _deliver(result, page, options)
    except TorchtwinError as error:
        print_message("error", str(error))
        return BAD_INPUT
    except KeyboardInterrupt:
        print_message("stopped", "interrupted before the command had finished.")
        return INTERRUPTED
    return THRESHOLD_MISSED if result.threshold_missed else DONE


def run() -> None:
    # A scheduler's kill or a closed terminal cleans up as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        status = main(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = PIPE_CLOSED
    gc.freeze()  # The last collection would walk all of a large trace, only to exit.
    sys.exit(status)


def _parse(arguments: list[str]) -> Namespace:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    own, user_command = arguments[:split], arguments[split + 1 :]
    parser = _parser(own[0] if own else "")
    options, extra = parser.parse_known_args(own or ["--help"])
    takes_command = getattr(options, "takes_command", False)
    if takes_command and not user_command and not getattr(options, "command_is_optional", False):
        example = " ".join(extra) or "python train.py"
        raise TorchtwinError(f"put your command after `--`, as in: torchtwin {own[0]} ... -- {example}")
    if not takes_command:
        extra += user_command
    if extra:
        raise TorchtwinError(f"{own[0]} does not take {' '.join(extra)}. See `torchtwin {own[0]} --help`.")
    options.command = user_command
    return options


def _parser(chosen: str) -> ArgumentParser:
    parser = ArgumentParser(
        prog="torchtwin", description="Record one step of a PyTorch job as a twin, and put the twin to work."
    )
    parser.add_argument("--version", action="version", version=f"torchtwin {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in [chosen] if chosen in names else names:
        module = import_module(f"{commands.__name__}.{name}")
        description = module.__doc__ or ""
        subparser = subparsers.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            epilog=f"example:\n  {module.EXAMPLE}",
            formatter_class=RawDescriptionHelpFormatter,
            allow_abbrev=False,
            conflict_handler="resolve" if name in _COMMANDS_WITH_PAGES else "error",
        )
        module.add_arguments(subparser)
        if name in _COMMANDS_WITH_PAGES:
            subparser.add_argument("--html", metavar="FILE", help="also write the result as one offline page")
            subparser.add_argument("--force", action="store_true", help="replace outputs that exist")
        subparser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
        subparser.set_defaults(run=module.run)
    return parser


def _take_page_option(options: Namespace) -> str | None:
    """Commands know nothing of `--html`. Its file is checked here, before their long work."""
    page: str | None = vars(options).pop("html", None)
    if page is not None:
        given = [
            each
            for value in vars(options).values()
            for each in (value if isinstance(value, list) else [value])
        ]
        check_page(page, [word for word in given if isinstance(word, str)], force=options.force)
    return page


def _deliver(result: Result, page: str | None, options: Namespace) -> None:
    """A closed pipe does not lose the page, and a page that cannot be written does not lose the result."""
    try:
        if page is not None:
            result.save_html(page, force=options.force)
    finally:
        print_result(result, as_json=options.json)
    if page is not None:
        sys.stdout.flush()
        print_message("page", page)


def _run_command(options: Namespace) -> Result:
    progress_line = ProgressLine()
    try:
        with progress.listening(progress_line), _stdout_to_stderr() if options.json else nullcontext():
            result: Result = options.run(options)
            return result
    finally:
        progress_line.clear()


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Done on the descriptor, so that it also holds for the user's script and for native libraries."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
